"""Where a batch came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_sampling.loading.feeds import Feed
from lightning_sampling.loading.tasks import Receipt, Task, by_source
from lightning_sampling.sources.rows import Samples
from lightning_sampling.sources.stream import Stream


@dataclass(frozen=True)
class Origin:
    """One entry for each sample of a batch, or with packing for each document piece, in order.

    Attributes:
        sources: The source's name.
        rows: The row's number in the source as loaded. For a stream's training row, in its file.
        is_filler: Whether it only repeats a row, so that a rank has something to evaluate.
        files: For a stream's training row, its file or shard. Otherwise None.
    """

    sources: list[str] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    is_filler: list[bool] = field(default_factory=list)
    files: list[str | None] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.sources)


def rows_in(
    samples: Samples | Stream, task: Task, receipt: Receipt, source: int, places: list[int]
) -> list[list[tuple[str | None, int]]]:
    """For all of a source's samples in a batch, the file and number of each row in them."""
    if isinstance(samples, Stream):
        streamed = receipt.streamed[source].by_sample()
        return [[(samples.name_of(part), row) for part, row in own] for own in streamed]
    rows = samples.origins(task.addresses[places], task.deals.get(source, 0))
    return [[(None, row) for row in own] for own in rows]


def origin_of(task: Task, receipt: Receipt, feeds: Mapping[int, Feed]) -> Origin:
    held: dict[int, list[tuple[str | None, int]]] = {}
    for source, places in by_source(task.sources).items():
        samples = feeds[source].samples
        held.update(zip(places, rows_in(samples, task, receipt, source, places), strict=True))
    entries = [
        (feeds[source].name, row, task.is_filler, file)
        for place, source in enumerate(task.sources.tolist())
        for file, row in held[place]
    ]
    return Origin(*map(list, zip(*entries, strict=True)))


class LatestOrigin:
    """Shared by a module's loaders. The origin is worked out only if someone asks."""

    def __init__(self) -> None:
        self._origin = Origin()
        self._pending: tuple[Task, Receipt, Mapping[int, Feed]] | None = None

    def set(self, task: Task, receipt: Receipt, feeds: Mapping[int, Feed]) -> None:
        self._pending = task, receipt, feeds

    def get(self) -> Origin:
        if self._pending:
            self._origin, self._pending = origin_of(*self._pending), None
        return self._origin
