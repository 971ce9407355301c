"""Give a source the lengths that its batches are planned with."""

import numpy as np

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.order.sorting import Floats
from lightning_sampling.sources.lengths import LengthMeasurer, Lengths, shortest_usual_length
from lightning_sampling.sources.sized import SizedSource

_ENOUGH_TO_DIFFER = 20


def measure_lengths(
    source: SizedSource, role: str, measurer: LengthMeasurer | None, config: Config
) -> None:
    """Set a source's lengths, and check that each fits a batch. With no measurer, count tokens."""
    assert config.bucketing is not None
    if not source.size:
        return
    has_row_count = role != "train" and config.eval_batch_size is not None
    most = np.inf if has_row_count else float(config.bucketing.max_total or np.inf)
    lengths = source.view.measure(measurer, source.bad_rows)
    if len(source.excluded):
        key = fingerprint(lengths.key, source.excluded, most)
        lengths = Lengths(source.where, key, lambda own=lengths: _with_room(source, own, most))  # type: ignore[misc]
    if (longest := lengths.values.max()) > most:
        over = np.flatnonzero(lengths.values > most)
        fix = "lower lm.max_length" if measurer is None else "drop such rows with filter"
        if role != "train":
            fix = "set eval_batch_size"
        raise SamplingError(
            f"bucketing.max_total: {most:g} is less than {source.where}, row "
            f"{source.view.first_rows()[lengths.values.argmax()]}, whose length is {longest:g}. "
            f"Of its {role} samples, {len(over):,} would fit no batch. Raise it, or {fix}."
        )
    if measurer and source.size >= _ENOUGH_TO_DIFFER and lengths.values.min() == longest:
        warn(
            f"bucketing.by: gives every row of sources.{source.parent} the length {longest:g}. If "
            "they differ along another axis than the first, give a function that says which."
        )
    source.lengths = lengths


def _with_room(source: SizedSource, lengths: Lengths, most: float) -> Floats:
    """Return the lengths with those of excluded rows raised, so that their replacements fit.

    A replacement is no longer than the row that it replaces, so that row must not be too short.
    """
    values, is_excluded = lengths.values.copy(), np.isin(source.view.first_rows(), source.excluded)
    if not is_excluded.all():
        least = shortest_usual_length(values[~is_excluded])
        values[is_excluded] = values[is_excluded].clip(least, most)
    return values
