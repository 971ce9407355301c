"""A source that the config has lost or changed, as far as the history can still name its rows."""

from lightning_sampling.cache.rows import Rows
from lightning_sampling.order.integers import Ints
from lightning_sampling.order.spec import SourceSpec
from lightning_sampling.order.subset import Subset
from lightning_sampling.sources.bad_rows import BadRowLog, BadRows
from lightning_sampling.sources.postprocess import Postprocess
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.views import RowView

GONE = "(no longer in the config)"
"""The value of every row of such a source."""


class _GoneRows(Rows):
    identity = GONE

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def read(self, indices: Ints) -> list[str]:
        return [GONE] * len(indices)


def gone_source(name: str, spec: SourceSpec, log: BadRowLog | None) -> SizedSource:
    """Return a source with the row numbers that a saved spec describes, but no values."""
    subsets, size = tuple(Subset(*subset) for subset in spec.subsets or ()), spec.size or 0
    rows = _GoneRows(subsets[-1].total if subsets else size)
    view = RowView(Selection(f"sources.{name}", rows, size, subsets))
    log = log or BadRowLog(0)
    # Only training rows are logged with their draws, so such a row names the training split.
    split = next((row[0] for row, draws in log.failed_draws.items() if draws), "")
    return SizedSource(name, name, Postprocess({}, None, None), BadRows(log, split), view)
