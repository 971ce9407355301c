"""Turn a task into a batch: read, transform, pick fields, collate. This runs in the workers."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import Dataset

from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError, describe_cause, join_names, safe_cause
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.lm.tokenizer import choose_pad_id
from lightning_sampling.loader.bad_rows import BatchFailures, good_samples
from lightning_sampling.loader.collate import collate, to_floats
from lightning_sampling.loader.pickling import label_user_objects, reduce_for_worker
from lightning_sampling.loader.table_reader import TableBatchReader
from lightning_sampling.loader.tasks import ReaderStates, Task
from lightning_sampling.loader.tensor_reader import TensorBatchReader
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.nulls import find_keys_with_nulls
from lightning_sampling.mixture.plans import Plan
from lightning_sampling.order.integers import Ints, make_key
from lightning_sampling.sources.in_memory import copy_row
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.reading import SourceReader, look_up_samples
from lightning_sampling.sources.source import Source
from lightning_sampling.sources.timing import ReadTimes

_MOST_COPIED_BYTES = 64 << 20

ColumnReader = Callable[[Ints, Ints], Any]
"""Returns the batch of some sources' rows, or None if it must be read as rows."""
Result = tuple[Any, ReaderStates, BatchFailures]


class BatchReader(Dataset[Any]):
    """The dataset of our `DataLoader`. Its indices are lists of tasks, and its items batches."""

    def __init__(self, mixture: Mixture, plan: Plan, columns: list[str] | None) -> None:
        config, lm = mixture.config, mixture.config.lm
        self._sources, self._size, self._columns = plan.sources, plan.size, columns
        self.times = ReadTimes()
        self._trains = plan.role == "train"
        self._seed = config.seed if self._trains else make_key(config.split_seed, plan.role)
        self._per_source = config.batching == "per_source"
        self._padding: dict[str, Any] | None = None
        self._lengths: dict[str, int | None] = {}
        """The width to which a batch is padded, by its first source. None means its longest row."""
        if lm:
            self._padding = {
                "pad_id": choose_pad_id(lm, mixture.tokenizer),
                "pad_side": lm.pad_side,
                "pad_to_multiple_of": lm.pad_to_multiple_of,
                "is_for_generation": lm.prompts_only,
            }
            is_any_packed = config.is_packed()
            for name, source in config.sources.items():
                is_packed = config.is_packed([source]) if self._per_source else is_any_packed
                self._lengths[name] = lm.max_length if is_packed else None
        self._find_keys_of_numbers()
        self._table_readers: dict[str | None, ColumnReader | None] = {}
        self._readers: dict[int, SourceReader] = {}
        self._excluding = {n for n, source in plan.sources.items() if len(source.excluded)}
        self._user_objects = label_user_objects(plan.sources.values(), config)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the views and open files, which mean nothing in another process."""
        return {**vars(self), "_table_readers": {}, "_readers": {}}

    def admit(self, sources: Mapping[int, Source], config: Config) -> bool:
        """Read these sources from now on, and return whether any of them is new.

        A source is new if a change has turned it on, or a state has had the sources opened again.
        """
        if all(self._sources.get(number) is source for number, source in sources.items()):
            return False
        self._sources = {**self._sources, **sources}
        if self._trains:
            self._seed = config.seed
        self._find_keys_of_numbers()
        self._table_readers, self._readers = {}, {}
        self._excluding |= {n for n, source in sources.items() if len(source.excluded)}
        self._user_objects = label_user_objects(self._sources.values(), config)
        return True

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, chunk: list[Task | None]) -> Iterator[Result]:
        if not isinstance(chunk, list):
            raise SamplingError(
                "This loader was taken apart and rebuilt around its dataset, as skip_first_batches "
                "does. Iterate the loader itself, and resume with its load_state_dict. For the "
                "Hugging Face Trainer, use data.attach(trainer)."
            )
        return (self.read(task) if task else (None, {}, {}) for task in chunk)

    def read(self, task: Task) -> Result:
        """Return a task's batch, what its streams reported, and the rows that failed."""
        seconds, start = self.times.by_stage, time.perf_counter()
        table_reader = self.table_reader_for(int(task.sources[0]) if self._per_source else None)
        if table_reader:
            sources, addresses = task.sources, self._addresses(task)
            if task.repeats > 1:
                sources, addresses = sources.repeat(task.repeats), addresses.repeat(task.repeats)
            if (batch := table_reader(sources, addresses)) is not None:
                is_alone = self._per_source or len(self._sources) == 1
                name = self._sources[int(sources[0])].parent if is_alone else ""
                seconds[name, "read"] += time.perf_counter() - start
                return self._fill_nulls(batch), {}, {}
        rows, reader_states, failures = self.rows(task)
        if failures and not self._trains:
            # A replacement would count twice. One stays only if the batch would else be empty.
            rows = [rows[index] for index in good_samples(task, self._sources, failures) or [0]]
        if task.repeats > 1:
            # A collate_fn may edit each row in place.
            rows = [copy_row(row) for row in rows for _ in range(task.repeats)]
        start, batch = time.perf_counter(), self._collate(rows, task)
        seconds["", "collate"] += time.perf_counter() - start
        return batch, reader_states, failures

    def rows(self, task: Task) -> tuple[Any, ReaderStates, BatchFailures]:
        """Return what `read` does, but with the samples not yet collated."""
        rows: list[Any] = [None] * len(task.sources)
        reader_states, failures, seconds = {}, {}, self.times.by_stage
        for number, indices, request in task.requests():
            source, start = self._sources[number], time.perf_counter()
            if (reader := self._readers.get(number)) is None:
                reader = self._readers[number] = SourceReader(source, self._seed, self._columns)
            values, state, failed = reader(request)
            if state:
                reader_states[number] = state
            if failed:
                failures[number] = failed
            seconds[source.parent, "read"] += time.perf_counter() - start - reader.transform_seconds
            seconds[source.parent, "transform"] += reader.transform_seconds
            if len(indices) == len(rows):
                return values, reader_states, failures
            for index, value in zip(indices, values, strict=True):
                rows[index] = value
        return rows, reader_states, failures

    def table_reader_for(self, source: int | None) -> ColumnReader | None:
        """Return the reader of whole columns for one source's batches or mixed ones, if any."""
        parent = None if source is None else self._sources[source].parent
        if parent not in self._table_readers:
            sources = {
                n: each for n, each in self._sources.items() if parent in (None, each.parent)
            }
            max_bytes = _MOST_COPIED_BYTES * len(sources) // len(self._sources)
            reader: ColumnReader | None = TableBatchReader.of(sources, self._columns, max_bytes)
            if reader is None and self._padding is None:
                reader = TensorBatchReader.of(sources, self._columns)
            self._table_readers[parent] = reader
        return self._table_readers[parent]

    def _addresses(self, task: Task) -> Ints:
        """Return a task's addresses, with replacements for its excluded rows."""
        if not self._excluding:
            return task.addresses
        addresses = task.addresses.copy()
        for number in self._excluding.intersection(task.sources.tolist()):
            request = task.request(number, chosen := task.sources == number)
            given = look_up_samples(self._sources[number], request, ())
            addresses[chosen] = given.request.addresses
        return addresses

    def _collate(self, rows: list[Any], task: Task) -> Any:
        """Return the batch of some samples, by the user's `collate_fn` or by ours."""
        first = self._sources[int(task.sources[0])]
        if collate_fn := first.postprocess.collate_fn:
            # No other batch of the epoch, on any rank, begins with this draw.
            key = make_key(self._seed, "collate", first.name, task.epoch, int(task.draws[0]))
            try:
                with fork_generators(key):
                    return first.postprocess.collate_generators.call(key, collate_fn, rows)
            except StopIteration as error:
                # A DataLoader would take it for the end of the epoch.
                raise SamplingError(
                    f"{self._names(task)}: collate_fn raised StopIteration. Look in it for a "
                    "next() on an iterator that has ended."
                ) from safe_cause(error)
        try:
            if self._padding is None:
                return self._fill_nulls(collate(rows, self._columns))
            pieces = [row if type(row) is list else [row] for row in rows]
            return LanguageModelBatch._from_pieces(
                pieces, length=self._lengths[first.parent], **self._padding
            )
        except Exception as error:
            reason = error if isinstance(error, SamplingError) else describe_cause(error)
            raise SamplingError(
                f"{self._names(task)}: a batch cannot be collated: {reason}"
            ) from safe_cause(error)

    def _find_keys_of_numbers(self) -> None:
        """Note the keys that are known to hold numbers, and those known to have nulls too."""
        sources = self._sources.values() if self._padding is None else ()
        self._keys_with_nulls = set(find_keys_with_nulls(sources)).union(
            *(source.postprocess.keys_with_nulls for source in sources)
        )
        templates = (source.postprocess.template for source in sources)
        typed = chain.from_iterable(each.items() for each in templates if isinstance(each, dict))
        self._keys_of_numbers = self._keys_with_nulls | {
            key for key, kind in typed if kind in (int, float)
        }

    def _fill_nulls(self, batch: Any) -> Any:
        """Give a column with nulls the same type in a batch that has none, or nothing else."""
        for key in self._keys_of_numbers.intersection(batch if type(batch) is dict else ()):
            if key in self._keys_with_nulls or type(batch[key]) is list:
                floats = to_floats(batch[key])
                batch[key] = batch[key] if floats is None else floats
        return batch

    def _names(self, task: Task) -> str:
        return join_names(self._sources[number].where for number, *_ in task.requests())


# `__reduce__` would not do: a payload is for one process, and a copy or a pickle must stay whole.
ForkingPickler.register(BatchReader, lambda reader: reduce_for_worker(reader, reader._user_objects))
