"""Batches that hold a set number of rows of each source, on every rank."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from lightning_sampling.plan.batchers import Block, Cursor, TrainingBatcher
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.plan.layout import Layout, spread
from lightning_sampling.plan.order import EpochOrder


class QuotaBatcher(TrainingBatcher):
    """A round is one rank's batch. The epoch is a row of those, and a step takes one for each rank.

    A last step that lacks some is filled up with the first rows of the next epoch.
    """

    def __init__(self, order: EpochOrder, layout: Layout, cursor: Cursor) -> None:
        super().__init__(order, layout, cursor)
        (stage,), ranks = order.course.terms.stages, layout.world_size
        self._quotas = order.course.numbered(list(map(int, stage.weights.values())))
        self._round = int(self._quotas.sum())
        self._first = (cursor.position - order.start) // self._round
        rounds = -(-(order.size - cursor.position) // self._round)
        self.count = rounds // ranks if layout.drop_last else -(-rounds // ranks)
        self.steps_before = -(-cursor.position // (self._round * ranks))
        self.left_out = max(rounds - self.count * ranks, 0) * self._round
        self.samples = np.maximum(order.counts, self.drawn(self.count))

    def block(self, steps: Ints, rank: int | None) -> Block:
        ranks = self.layout.world_size
        own = np.arange(ranks) if rank is None else ints([rank])
        rounds = (self._first + steps[:, None] * ranks + own).ravel()
        # In the order of their names. Their numbers change when a source leaves the config.
        numbers = self.order.course.numbers
        quotas = self._quotas[numbers]
        sizes = np.tile(quotas, len(rounds))
        sources = np.tile(numbers, len(rounds)).repeat(sizes)
        draws = spread((self.order.drawn[numbers] + rounds[:, None] * quotas).ravel(), sizes)
        beyond = draws - self.order.counts[sources]
        rows, deals = np.empty_like(draws), np.empty(len(draws), np.uint64)
        if (own := np.flatnonzero(beyond < 0)).size:
            rows[own], deals[own] = self.order.grants.locate(sources[own], draws[own])
        if (later := np.flatnonzero(beyond >= 0)).size:
            rows[later], deals[later] = self._next.grants.locate(sources[later], beyond[later])
        sizes = np.full(len(steps), len(draws) // len(steps))
        return Block(sources, draws, rows, sizes, later.tolist(), deals)

    def drawn(self, done: int) -> Ints:
        return ints(self.order.drawn + (self._first + done * self.layout.world_size) * self._quotas)

    @cached_property
    def _next(self) -> EpochOrder:
        return EpochOrder(self.order.course, self.epoch + 1)

    def _cursor_within(self, done: int) -> Cursor:
        passed = done * self.layout.world_size * self._round
        return replace(self.cursor, position=self.cursor.position + passed)
