"""`batched` on a stream. A batch is a fixed run of one part's rows, whoever reads it and from
where, so even a function that looks at a row's neighbours gives one result on any layout."""

from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.plan.integers import make_key
from lightning_sampling.sources.preprocess import BATCH_ROWS, Preprocessor
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.storage.failures import BadRow
from lightning_sampling.streams.parts import Part, PartReader


class Gap(Enum):
    FILTERED = "Takes the place of a row that the filter leaves out."


class _Unmapped(NamedTuple):
    """`map` failed on it. It keeps its place in a window and gets a stand-in, so that readers agree
    on the other rows even if it fails for only one of them."""

    bad: BadRow


def as_mapped(value: Any) -> Any:
    """Of a row that a `BatchedReader` gave and the filter kept."""
    return value.bad if type(value) is _Unmapped else value


class BatchedReader(PartReader):
    """Gives rows after `filter` and `map`. Its bookmark is never past the start of their batch."""

    def __init__(
        self,
        part: Part,
        lap: int,
        row: int,
        bookmark: Bookmark,
        end: int | None,
        preprocessor: Preprocessor,
        number: int,
    ) -> None:
        """`number` is the part's, in the whole split."""
        self._first = row - row % BATCH_ROWS
        # A run without `batched` may have saved a later one.
        self.row, self.bookmark = row, bookmark if bookmark.row <= self._first else Bookmark()
        self._loaded = PartReader(part, lap, self._first, self.bookmark, end)
        self._part, self._preprocessor, self._number = part, preprocessor, number
        self._batch: list[Any] = []

    def take(self, wanted: int) -> list[Any]:
        rows: list[Any] = []
        while len(rows) < wanted:
            if (begin := self.row - self._first) >= len(self._batch):
                first, bookmark = self._loaded.row, self._loaded.bookmark
                if not (loaded := self._loaded.take(BATCH_ROWS)):
                    break
                self._first, self.bookmark = first, bookmark
                self._batch = self._processed(loaded)
                continue
            taken = self._batch[begin : begin + wanted - len(rows)]
            rows += taken
            self.row += len(taken)
        return rows

    def _processed(self, rows: list[Any]) -> list[Any]:
        preprocessor = self._preprocessor
        names = [f"{self._first + at} of {self._part.name}" for at in range(len(rows))]
        key = make_key("batch", preprocessor.where, self._number, self._first)
        if not (self._number or self._first):
            self._check_filter(rows, names, key)
        with borrowed(key):
            verdicts = preprocessor.verdicts(rows, names)
            mapped = partial(preprocessor.after_filter, verdicts, rows, names)
            results = preprocessor.generators.call(key, mapped)

        def value(verdict: Any, result: Any) -> Any:
            if verdict is not True:
                return verdict or Gap.FILTERED
            return _Unmapped(result) if type(result) is BadRow else result[0]

        return list(map(value, verdicts, results))

    def _check_filter(self, rows: list[Any], names: list[str], key: int) -> None:
        """Setup and a resume read rows again, and a filter with a memory would then lose them."""

        def kept() -> list[bool]:
            with borrowed(key):
                return [verdict is True for verdict in self._preprocessor.verdicts(rows, names)]

        if kept() != kept():
            raise SamplingError(
                f"{self._preprocessor.where}.filter: keeps other rows when it is given the same "
                "batch again, so readers of the stream would disagree. Decide from the batch alone."
            )


def open_part(
    part: Part,
    lap: int,
    row: int,
    bookmark: Bookmark,
    end: int | None,
    preprocessor: Preprocessor,
    number: int,
) -> PartReader:
    if preprocessor.batched:
        return BatchedReader(part, lap, row, bookmark, end, preprocessor, number)
    return PartReader(part, lap, row, bookmark, end)
