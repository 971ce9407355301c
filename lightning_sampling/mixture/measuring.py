"""Give a source the lengths that its batches are planned with."""

import numpy as np

from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.lm.packed import TokenSource
from lightning_sampling.plan.sorting import Floats
from lightning_sampling.sources.lengths import Lengths, Ruler, shortest_usual
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source
from lightning_sampling.storage.fingerprint import fingerprint

_ENOUGH_TO_DIFFER = 20


def measure(source: Source, ruler: Ruler | None, config: Config) -> None:
    """Without a ruler, in tokens."""
    assert config.bucketing is not None
    if not isinstance(source, SizedSource):
        raise SamplingError(
            f"bucketing: needs every length in advance, and {source.where} is a stream. Remove its "
            "streaming: true, or for language models use lm.packing: best_fit, which works on a "
            "stream."
        )
    if not source.size:
        return
    most = float(config.bucketing.max_total or np.inf)
    lengths = _lengths(source, ruler, config.lm.pad_to_multiple_of if config.lm else 1)
    if len(source.excluded):
        key = fingerprint(lengths.key, source.excluded, most)
        lengths = Lengths(source.where, key, lambda own=lengths: _with_room(source, own, most))  # type: ignore[misc]
    if (longest := lengths.values.max()) > most:
        over = np.flatnonzero(lengths.values > most)
        fix = "lower lm.max_length" if ruler is None else "drop such rows with filter"
        raise SamplingError(
            f"bucketing.max_total: {most:g} is less than {source.where}, row "
            f"{source.sample_rows()[lengths.values.argmax()]}, whose length is {longest:g}. Of its "
            f"samples, {len(over):,} would fit no batch. Raise it, or {fix}."
        )
    if ruler and source.size >= _ENOUGH_TO_DIFFER and lengths.values.min() == longest:
        warn(
            f"bucketing.by: gives every row of sources.{source.whole} the length {longest:g}. If "
            "they differ along another axis than the first, give a function that says which."
        )
    source.lengths = lengths


def _lengths(source: SizedSource, ruler: Ruler | None, multiple: int) -> Lengths:
    if not isinstance(source, TokenSource):
        assert ruler is not None
        return ruler.lengths(source.selection, source.bad_rows)
    if ruler is None:
        key = fingerprint(source.identity, multiple)
        return Lengths(source.where, key, lambda: np.ceil(source.tokens() / multiple) * multiple)
    of_rows = ruler.lengths(source.selection, source.bad_rows)
    key = fingerprint(of_rows.key, source.identity)
    return Lengths(source.where, key, lambda: of_rows.values[source.documents()])


def _with_room(source: SizedSource, lengths: Lengths, most: float) -> Floats:
    """A stand-in is no longer than the row that it replaces, so that one must not be too short."""
    values, is_excluded = lengths.values.copy(), np.isin(source.sample_rows(), source.excluded)
    if not is_excluded.all():
        least = shortest_usual(values[~is_excluded])
        values[is_excluded] = values[is_excluded].clip(least, most)
    return values
