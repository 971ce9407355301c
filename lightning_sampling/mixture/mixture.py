"""All sources, opened, and how many samples each gives."""

from fractions import Fraction
from functools import cached_property

import numpy as np

from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.lm.tokenizer import open_tokenizer
from lightning_sampling.mixture.numbering import Numbering
from lightning_sampling.mixture.opening import Opened, open_source, warn_of_leaks
from lightning_sampling.mixture.recipe import Recipe
from lightning_sampling.plan.counts import Counts
from lightning_sampling.plan.order import EpochOrder
from lightning_sampling.sources.functions import resolve
from lightning_sampling.sources.source import Source

_MOST_WARNINGS = 12
"""Each stage of a long schedule may have one. The preview holds them all."""


class Mixture:
    """Sources are numbered in the order of their names."""

    def __init__(self, config: Config) -> None:
        self.config, self.names = config, list(config.sources)
        collate_fn = resolve(config.collate_fn, "collate_fn")
        self.tokenizer = open_tokenizer(config.lm) if config.lm else None
        self.opened: dict[str, Opened] = {}
        uses = []
        for name, source in config.sources.items():
            self.opened[name], used = open_source(
                Recipe(source, config, self.tokenizer, collate_fn)
            )
            uses += used
        self.notes, self._classified = warn_of_leaks(uses), [] if config.lm else uses
        # A split by itself has nothing to agree with, and asking it may take a request.
        if len(self._classified) > 1:
            self.notes += self.numbering.notes
        self._order: EpochOrder | None = None

    @cached_property
    def numbering(self) -> Numbering:
        uses, self._classified = self._classified, []
        return Numbering(uses)

    @cached_property
    def counts(self) -> Counts:
        """Asked for only by training, so that a module may be all evaluation."""
        sizes = {name: opened.training_samples for name, opened in self.opened.items()}
        counts = Counts(self.config, sizes, self._worth)
        for message in list(dict.fromkeys(counts.warnings))[:_MOST_WARNINGS]:
            warn(message)
        return counts

    def order(self, epoch: int) -> EpochOrder:
        if self._order is None or self._order.epoch != epoch:
            self._order = EpochOrder(self.config, self.counts, epoch)
        return self._order

    def sources(self, role: str) -> dict[int, Source]:
        """Those that have anything for `train`, `val` or `test`, by number."""
        numbered = enumerate(opened.sources.get(role) for opened in self.opened.values())
        if role != "train":
            return {number: source for number, source in numbered if source and source.size}
        drawn = np.any([self.counts.of_epoch(era) for era in self.counts.eras()], axis=0)
        return {number: source for number, source in numbered if source and drawn[number]}

    def tokens_per_sample(self, name: str) -> dict[str, Fraction] | None:
        """The mean `tokens` and `trained_tokens` of a source's training samples, if known."""
        source = self.opened[name].sources.get("train")
        tally = (source.opening_tally() or source.tally()) if source else None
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
        means = self.tokens_per_sample(name)
        # A source with no rows gets its own error from the counts.
        return (means and means[self.config.weigh_by]) or Fraction(1)
