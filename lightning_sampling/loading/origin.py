"""Where a batch came from."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import chain
from typing import ClassVar

from lightning_sampling.checkpoint.bad_rows import hear
from lightning_sampling.loading.bad_rows import BatchFailures
from lightning_sampling.loading.tasks import Receipts, Task
from lightning_sampling.sources.source import RowId, Source


@dataclass(frozen=True)
class Origin:
    """One entry for each sample of a batch, or with packing for each document piece, in order.

    Attributes:
        sources: The source's name.
        rows: The row's number in the source as loaded. For a stream's training row, in its file.
        is_filler: Whether it replaces a row that is excluded or bad, or only repeats a row so that
            every rank has a batch.
        files: For a stream's training row, its file or shard. Otherwise None.
    """

    sources: list[str] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    is_filler: list[bool] = field(default_factory=list)
    files: list[str | None] = field(default_factory=list)

    _wholes: ClassVar[Mapping[str, str]] = {}
    """By the name of each source in it. No field, so that an origin is still four lists."""

    def __len__(self) -> int:
        return len(self.sources)


def whole_in(origin: Origin, name: str) -> str:
    """The source of which a name is a partition, or that name. Only its form can tell for an origin
    that was made by hand."""
    return origin._wholes.get(name) or name.partition("/")[0]


def joined(origins: Sequence[Origin]) -> Origin:
    origin = Origin(*(list(chain(*lists)) for lists in zip(*map(astuple, origins), strict=True)))
    vars(origin)["_wholes"] = dict(chain.from_iterable(each._wholes.items() for each in origins))
    return origin


def origin_of(
    task: Task,
    receipts: Receipts,
    sources: Mapping[int, Source],
    failures: BatchFailures | None = None,
) -> Origin:
    """`failures` are those of the task's reading. If it is only looked up, the ledgers tell."""
    held: dict[int, tuple[list[RowId], bool]] = {}
    for number, indices, wanted in task.requests():
        source, receipt = sources[number], receipts.get(number)
        if failures is None:
            hear(source.bad_rows.ledger)
        request = source.settled(wanted, None if failures is None else failures.get(number, ()))
        stand_ins = source.stand_ins(request, receipt)
        # A stream goes on with new rows where a source with a length repeats some.
        repeats = () if source.is_stream else task.fillers
        places = zip(indices, request.draws.tolist(), strict=True)
        fillers = (index in repeats or draw in stand_ins for index, draw in places)
        samples = zip(source.origins(request, receipt), fillers, strict=True)
        held.update(zip(indices, samples, strict=True))
    entries = [
        (sources[number].name, row, held[index][1], file)
        for index, number in enumerate(task.sources.tolist())
        for file, row in held[index][0]
    ]
    origin, drawn = Origin(*map(list, zip(*entries, strict=True))), set(task.sources.tolist())
    vars(origin)["_wholes"] = {sources[number].name: sources[number].whole for number in drawn}
    return origin


class LatestOrigin:
    """Shared by a module's loaders. The origin is worked out only if someone asks."""

    def __init__(self) -> None:
        self._origin = Origin()
        self._pending: tuple[Task, Receipts, Mapping[int, Source], BatchFailures] | None = None

    def set(
        self, task: Task, receipts: Receipts, sources: Mapping[int, Source], failures: BatchFailures
    ) -> None:
        self._pending = task, receipts, sources, failures

    def go_back_to(self, earlier: "LatestOrigin") -> None:
        """Become a copy that was taken earlier, for a trainer that fetches batches in advance."""
        self._origin, self._pending = earlier._origin, earlier._pending

    def get(self) -> Origin:
        if self._pending:
            self._origin, self._pending = origin_of(*self._pending), None
        return self._origin
