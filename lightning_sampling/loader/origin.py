"""Where a batch came from."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import accumulate, chain
from typing import ClassVar

from lightning_sampling.loader.bad_rows import BatchFailures
from lightning_sampling.loader.tasks import ReaderStates, Task
from lightning_sampling.sources.reading import look_up_samples
from lightning_sampling.sources.source import RowId, Source
from lightning_sampling.state.bad_rows import sync_log


@dataclass(frozen=True)
class Origin:
    """Where a batch came from, as `data.origin` gives it.

    Each list has an entry for each sample, or with packing for each piece of a document, in order.

    Attributes:
        sources: The source's name.
        rows: The row's number in the source as loaded. A stream's training rows are numbered
            within their files.
        is_filler: Whether the row is there in place of one that is excluded, a duplicate or bad,
            or only so that every rank has a batch. `rows` names the row that is in the batch.
        files: For a stream's training row, its file or shard. Otherwise None.

    Examples:
        >>> from lightning_sampling import SamplingDataModule
        >>> data = SamplingDataModule({"web": range(9)}, 2, shuffle=False)
        >>> batch = next(iter(data.train_dataloader()))
        >>> data.origin
        Origin(sources=['web', 'web'], rows=[0, 1], is_filler=[False, False], files=[None, None])
    """

    sources: list[str] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    is_filler: list[bool] = field(default_factory=list)
    files: list[str | None] = field(default_factory=list)

    _parents: ClassVar[Mapping[str, Sequence[str]]] = {}
    """Each source's groups and parent. It is no field, so that an origin is four lists."""

    def __len__(self) -> int:
        return len(self.sources)


def names_of(origin: Origin, name: str) -> set[str]:
    """Return a source's name with those of its groups, and of its parent if it is a partition.

    An origin that a user made has no record of these, so the name's form decides.
    """
    return {name, *(origin._parents.get(name) or accumulate(name.split("/"), "{}/{}".format))}


def join_origins(origins: Sequence[Origin]) -> Origin:
    """Return one origin with the entries of several."""
    origin = Origin(*(list(chain(*lists)) for lists in zip(*map(astuple, origins), strict=True)))
    vars(origin)["_parents"] = dict(chain.from_iterable(each._parents.items() for each in origins))
    return origin


def origin_of(
    task: Task,
    reader_states: ReaderStates,
    sources: Mapping[int, Source],
    failures: BatchFailures | None = None,
) -> Origin:
    """Return the origin of a task's batch.

    `failures` are those that reading the task met. For a task that is only looked up they are None,
    and the sources' logs of bad rows decide.
    """
    samples: dict[int, tuple[list[RowId], bool]] = {}
    for number, indices, request in task.requests():
        source = sources[number]
        if state := reader_states.get(number):
            row_ids, replaced = state.row_ids, state.replaced
        else:
            if failures is None:
                sync_log(source.bad_rows.log)
            met = None if failures is None else failures.get(number, ())
            given = look_up_samples(source, request, met)
            row_ids, replaced = given.given_row_ids(), given.replaced
        draws = request.draws.tolist()
        for index, draw, rows in zip(indices, draws, row_ids.by_sample(), strict=True):
            samples[index] = rows, index in task.fillers or draw in replaced
    drawn = [sources[number] for number in task.sources.tolist()]
    entries = [
        (source.name, row, samples[index][1], source.file_of(shard))
        for index, source in enumerate(drawn)
        for shard, row in samples[index][0] * task.repeats
    ]
    origin = Origin(*map(list, zip(*entries, strict=True)))
    vars(origin)["_parents"] = {each.name: (*each.groups, each.parent) for each in drawn}
    return origin


class LatestOrigin:
    """The origin of the batch that a module gave last. It is worked out only if someone asks."""

    def __init__(self) -> None:
        self._origin = Origin()
        self._pending: tuple[Task, ReaderStates, Mapping[int, Source], BatchFailures] | None = None

    def set(
        self,
        task: Task,
        reader_states: ReaderStates,
        sources: Mapping[int, Source],
        failures: BatchFailures,
    ) -> None:
        self._pending = task, reader_states, sources, failures

    def go_back_to(self, earlier: "LatestOrigin") -> None:
        """Become a copy that was taken earlier, for a trainer that fetches batches in advance."""
        self._origin, self._pending = earlier._origin, earlier._pending

    def get(self) -> Origin:
        if self._pending:
            self._origin, self._pending = origin_of(*self._pending), None
        return self._origin
