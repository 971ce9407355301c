"""Where a batch came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_sampling.loading.feeds import Feed
from lightning_sampling.loading.tasks import Receipt, by_source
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


def origin_of(receipt: Receipt, feeds: Mapping[int, Feed]) -> Origin:
    task = receipt.task
    held: dict[int, list[tuple[str | None, int]]] = {
        p: [*own] for p, own in receipt.streamed.items()
    }
    for source, places in by_source(task.sources).items():
        samples = feeds[source].samples
        if not isinstance(samples, Stream):
            rows = samples.origins(task.addresses[places], task.deals.get(source, 0))
            held |= {p: [(None, row) for row in own] for p, own in zip(places, rows, strict=True)}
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
        self._pending: tuple[Receipt, Mapping[int, Feed]] | None = None

    def set(self, receipt: Receipt, feeds: Mapping[int, Feed]) -> None:
        self._pending = receipt, feeds

    def get(self) -> Origin:
        if self._pending:
            self._origin, self._pending = origin_of(*self._pending), None
        return self._origin
