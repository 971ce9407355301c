"""A source that the config has lost or changed, as far as a history can still name its rows."""

from lightning_sampling.plan.subset import Subset
from lightning_sampling.plan.terms import SourceTerms
from lightning_sampling.sources.datasets import DatasetRows
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Finish


class GoneSource(SizedSource):
    """Its rows are their own numbers."""

    def __init__(self, name: str, terms: SourceTerms) -> None:
        steps = tuple(Subset(*subset) for subset in terms.subsets or ())
        where, size = f"sources.{name}", terms.size or 0
        rows = DatasetRows(where, range(steps[-1].total if steps else size))
        selection = Selection(where, rows, size, steps)
        super().__init__(name, Finish(None, None, None), selection)
