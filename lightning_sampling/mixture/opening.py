"""Open one source of the config: a `Source` for each role that it has rows for."""

from collections.abc import Mapping
from dataclasses import dataclass

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import warn
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.mixture.carving import Carved, Split
from lightning_sampling.mixture.recipe import Recipe
from lightning_sampling.mixture.splits import Splits
from lightning_sampling.sources.source import Source


@dataclass(frozen=True)
class Opened:
    config: SourceConfig
    sources: Mapping[str, Source]
    """By role."""
    loaded_rows: int | None
    """Of the training split."""
    unused: Mapping[str, int]
    encoder: Encoder
    """Of the training rows, under `lm`."""

    @property
    def training_samples(self) -> int | None:
        """What the counts are based on. None for a stream of unknown length."""
        return self.sources["train"].size if "train" in self.sources else 0


def open_source(recipe: Recipe) -> Opened:
    source, splits = recipe.source, Splits(recipe.source, recipe.config)
    # Test rows go first, so that they stay the same when the validation share is changed.
    wanted = {role: held for role in ("test", "val") if (held := source.hold_out(role)[0])}
    if source.split is None and not wanted:
        wanted = {"val": splits.only("validation")}
    amounts = {role: held for role, held in wanted.items() if not isinstance(held, str)}
    (by_role, loaded_rows), is_table = Carved({}, None), False
    if source.split is not None or amounts:
        split = splits.open(source.split or splits.only("train"), "split")
        (by_role, loaded_rows), is_table = split.carve(recipe, amounts), split.is_table
    for role, name in wanted.items():
        if isinstance(name, str):
            by_role[role] = _evaluated(splits.open(name, f"{role}_split"), recipe, role)
    if source.split is None:
        by_role.pop("train", None)
    return Opened(source, by_role, loaded_rows, dict(+recipe.unused), recipe.encoder(is_table))


def _evaluated(split: Split, recipe: Recipe, role: str) -> Source:
    source = recipe.source
    caps = source.hold_out(role)[1], source.limit if source.split is None else None
    cap = min((cap for cap in caps if cap is not None), default=None)
    rows = split.evaluated(recipe, role, cap)
    if not len(rows) and cap != 0:
        warn(f"{source.where}.{role}_split: has no rows to evaluate. Check it and the filter.")
    return recipe.sized(rows, role, split.is_table)
