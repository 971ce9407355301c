"""A source that the config has lost or changed, as far as a history can still name its rows."""

from lightning_sampling.plan.subset import Subset
from lightning_sampling.plan.terms import SourceTerms
from lightning_sampling.sources.bad_rows import BadRows, Ledger
from lightning_sampling.sources.datasets import DatasetRows
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Finish


class GoneSource(SizedSource):
    """Its rows are their own numbers."""

    def __init__(self, name: str, terms: SourceTerms, ledger: Ledger | None) -> None:
        steps = tuple(Subset(*subset) for subset in terms.subsets or ())
        where, size = f"sources.{name}", terms.size or 0
        rows = DatasetRows(where, range(steps[-1].total if steps else size))
        selection = Selection(where, rows, size, steps)
        ledger = ledger or Ledger(0)
        # Only training rows are noted with their draws.
        split = next((row[0] for row, draws in ledger.met.items() if draws), "")
        super().__init__(name, Finish({}, None, None), BadRows(ledger, split), selection)
