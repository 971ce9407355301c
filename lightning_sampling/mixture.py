"""All sources, opened, and the plan that draws from them."""

from collections import Counter
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.forms import Forms
from lightning_sampling.lm.notes import NoteWarnings
from lightning_sampling.lm.packed import WindowPacker, nothing_to_train, pack
from lightning_sampling.lm.tokenizer import open_tokenizer
from lightning_sampling.plan.counts import Counts
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.order import EpochOrder
from lightning_sampling.plan.steps import Cursor, MixedSteps, PerSourceSteps, Steps
from lightning_sampling.sources.functions import resolve
from lightning_sampling.sources.lane_reader import opening_tally
from lightning_sampling.sources.rows import Samples, Selection
from lightning_sampling.sources.source import Source, open_source
from lightning_sampling.sources.stream import Stream

_SMALLEST_PACKING_WINDOW = 256
_DOCUMENTS_TO_WEIGH = 20_000
"""A mean of this many lengths is within 2%, for lengths that spread about as far as their mean."""


class Mixture:
    """Sources are numbered in the order of their names."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.collate_fn = resolve(config.collate_fn, "collate_fn")
        self.tokenizer = open_tokenizer(config.lm) if config.lm else None
        self.names = list(config.sources)
        self.sources = [open_source(source, config) for source in config.sources.values()]
        self.selected = [source.train for source in self.sources]
        """Each source's training rows before any packing."""
        self.tallies: list[dict[str, Counter[str]]] = [{} for _ in self.sources]
        """What packing made of each source's `train`, `val` and `test` rows."""
        self.encoders: dict[str, Encoder] = {}
        self.note_warnings = NoteWarnings()
        self._openings: dict[int, Counter[str]] = {}
        self._order: EpochOrder | None = None
        if config.lm:
            for source, tallies in zip(self.sources, self.tallies, strict=True):
                self._pack(source, tallies)
                for tally in tallies.values():
                    self.note_warnings.give(source.config.where, tally)

    @cached_property
    def counts(self) -> Counts:
        """Asked for only by training, so that a module may be all evaluation."""
        counts = Counts(
            self.config, {own.config.name: own.train_rows for own in self.sources}, self._worth
        )
        for message in dict.fromkeys(counts.warnings):
            warn(message)
        return counts

    def opening_tally(self, index: int) -> Counter[str] | None:
        """What packing makes of a stream's start, if one reader can see that."""
        stream = self.sources[index].train
        if isinstance(stream, Stream) and not stream.self_sharding and index not in self._openings:
            documents = 1 if self.config.weigh_by == "samples" else _DOCUMENTS_TO_WEIGH
            self._openings[index] = opening_tally(stream, documents)
            self.note_warnings.give(stream.where, self._openings[index])
        return self._openings.get(index)

    def tokens_per_sample(self, index: int) -> dict[str, Fraction] | None:
        """The mean `tokens` and `trained_tokens` of a source's training samples, if known."""
        tally = self.opening_tally(index) or self.tallies[index].get("train")
        if not (tally and tally["rows"]):
            return None
        totals = {"tokens": tally["kept_tokens"], "trained_tokens": tally["trained_tokens"]}
        return {unit: Fraction(total, tally["rows"]) for unit, total in totals.items()}

    def _worth(self, name: str) -> Fraction:
        if self.config.weigh_by == "samples":
            return Fraction(1)
        if self.config.sources[name].self_sharding:
            raise SamplingError(
                f"weigh_by: {self.config.weigh_by!r} needs the length of sources.{name}'s samples, "
                "and under self_sharding no reader sees all of them. Weigh by samples."
            )
        means = self.tokens_per_sample(self.names.index(name))
        # A source with no rows gets its own error from the counts.
        return (means and means[self.config.weigh_by]) or Fraction(1)

    def order(self, epoch: int) -> EpochOrder:
        if self._order is None or self._order.epoch != epoch:
            self._order = EpochOrder(self.config, self.counts, epoch)
        return self._order

    def steps(self, layout: Layout, cursor: Cursor, order_epoch: int | None = None) -> Steps:
        kind = PerSourceSteps if self.config.batching == "per_source" else MixedSteps
        return kind(
            self.order(cursor.epoch if order_epoch is None else order_epoch), layout, cursor
        )

    def samples(self, part: str) -> dict[int, Samples | Stream]:
        """The sources that have anything for `train`, `val` or `test`."""
        if part == "train":
            drawn = np.any([self.counts.of_epoch(era) for era in self.counts.eras()], axis=0)
            trained = ((index, own.train) for index, own in enumerate(self.sources))
            return {index: own for index, own in trained if own is not None and drawn[index]}
        held_out = ((index, own.held_out.get(part)) for index, own in enumerate(self.sources))
        return {index: own for index, own in held_out if own}

    def deals(self, order: EpochOrder) -> dict[int, int]:
        """Sources are packed anew only in epochs that take them whole. Otherwise a document could
        move into a row that has been drawn already, or out of one that has not."""
        lm, config = self.config.lm, self.config
        if lm is None or lm.packing == "none" or not config.shuffle:
            return {}
        return {
            index: make_key(config.seed, "deal", own.config.name, order.epoch) or 1
            for index, own in enumerate(self.sources)
            if own.train_rows and order.counts[index] % own.train_rows == 0
        }

    def _pack(self, source: Source, tallies: dict[str, Counter[str]]) -> None:
        config, lm, own = self.config, self.config.lm, source.config
        assert lm is not None
        forms = Forms(own.as_chat, source.is_table)
        encoder = self.encoders[own.name] = Encoder(own.where, own.fields, forms, self.tokenizer)
        for part, rows in source.held_out.items():
            if len(rows):
                source.held_out[part] = packed = pack(rows, encoder, lm, None, keeps_tail=True)
                tallies[part] = packed.tally
                if not len(packed):
                    warn(f"{own.where}.{part}_split: none of its rows has a token to evaluate.")
        if isinstance(source.train, Stream):
            window = source.train.window
            if lm.packing != "none":
                # Enough documents for several rows, even short ones: the last row is not full.
                window = max(window, _SMALLEST_PACKING_WINDOW, lm.max_length // 2)
                source.train_rows = None
                if own.fraction or own.num_rows:
                    raise SamplingError(
                        f"{own.where}.{'fraction' if own.fraction else 'num_rows'}: counts "
                        "documents, but how many packed rows a stream makes is not known. Use "
                        "max_samples, or a weight and epoch_size."
                    )
            # Fails now, and not in a worker.
            _, notes = encoder(source.first_row, [0] * len(source.first_row))
            self.note_warnings.give(own.where, notes)
            packer = WindowPacker(encoder, replace(lm, tokenizer=None))
            source.train = replace(source.train, window=window, packer=packer)
        elif isinstance(source.train, Selection) and len(source.train) and not own.is_off:
            key = make_key(config.seed, "pack", own.name) if config.shuffle else None
            source.train = packed = pack(source.train, encoder, lm, key, keeps_tail=False)
            source.train_rows, tallies["train"] = len(packed), packed.tally
            if not len(packed):
                raise nothing_to_train(own.where, packed.tally, lm)
