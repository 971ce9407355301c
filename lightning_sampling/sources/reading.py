"""Read a request from any source: replace barred rows, load the samples, and transform them."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.cache.failures import BadRow, Failure, attempt, attempt_each
from lightning_sampling.config.conditions import FILE_COLUMN
from lightning_sampling.errors import SamplingError, safe_cause
from lightning_sampling.order.integers import make_key
from lightning_sampling.sources.batch_types import conform, fill_unseen, fits, template_of_values
from lightning_sampling.sources.randomness import GeneratorUse, HeldGenerators, map_seeded
from lightning_sampling.sources.replacements import avoid_barred_rows, find_bad_rows
from lightning_sampling.sources.selection import row_error
from lightning_sampling.sources.source import ReaderState, Request, Samples, Source

_MOST_EXAMPLES = 1000
"""The search for a good example gives up after this many rows."""


class ReadResult(NamedTuple):
    values: Sequence[Any]
    """The samples, ready to be collated."""
    state: ReaderState | None
    """What the rank cannot work out without reading the rows. Most sized sources have none."""
    failures: Sequence[Failure]


class SourceReader:
    """Answers one loader's requests to one source, in one process."""

    transform_seconds = 0.0
    """How much of the last request's time went to the transforms."""

    def __init__(self, source: Source, seed: int, columns: Sequence[str] | None) -> None:
        """`columns` are those that a batch keeps, by default all."""
        self._source, self._seed = source, seed
        functions = source.postprocess
        self._columns, self._template = columns, functions.template
        self._learn_types([])
        self._read = source.reader(for_collate=not (functions.changes_rows or functions.collate_fn))
        self._dataset_generators = HeldGenerators(source.custom_dataset)
        self._generator_use = GeneratorUse(*functions.transforms.values())
        # A mixture of many sources makes a request for nearly every sample, so these are kept.
        self._keep_going, self._excludes = bool(source.bad_rows.limit), source.has_barred_rows
        self._transforms = bool(functions.changes_rows or functions.fields)

    def __call__(self, request: Request) -> ReadResult:
        drawn, use, self.transform_seconds = self._read(request), self._generator_use, 0.0
        while True:
            use.has_missed = False
            if self._source.custom_dataset is None or not self._dataset_generators.has_any:
                result = self._answer(drawn)
            else:
                # No other batch of the epoch, on any rank, begins with this draw.
                labels = self._source.name, request.epoch, int(request.draws[0])
                key = make_key(self._seed, "dataset", *labels)
                result = self._dataset_generators.call(key, self._answer, drawn)
            if not use.has_missed:
                return result

    def _answer(self, drawn: Samples) -> ReadResult:
        given = avoid_barred_rows(self._source, drawn) if self._excludes else drawn
        values = self._load(given)
        failures: Sequence[Failure] = ()
        if self._keep_going:
            values, failures = self._replace_failed(drawn, given, list(values))
        if drawn.lanes is None and not self._source.bars_by_content:
            return ReadResult(values, None, failures)
        if failures:
            given = avoid_barred_rows(self._source, drawn, failures)
        state = ReaderState(drawn.lanes, given.given_row_ids(), given.replaced)
        return ReadResult(values, state, failures)

    def _load(self, samples: Samples) -> Sequence[Any]:
        """Return the transformed values. Under `max_bad_rows`, one that fails is a `BadRow`."""
        values: Sequence[Any]
        if self._keep_going:
            count = len(samples.request.draws)
            values = attempt_each(lambda some: list(samples.only(some).load()), count)
        else:
            values = samples.load()
        if self._transforms:
            start, source, use = time.perf_counter(), self._source, self._generator_use
            values = transform_samples(
                source, samples, values, self._seed, keep_going=self._keep_going, use=use
            )
            self.transform_seconds += time.perf_counter() - start
        if fits(values, self._template):
            return values
        self._learn_types(values)
        return [self._conform(samples, index, value) for index, value in enumerate(values)]

    def _learn_types(self, values: Sequence[Any]) -> None:
        """Take the types that setup did not see from these rows, for the columns of a batch."""
        template = fill_unseen(self._template, template_of_values(values))
        if self._columns is not None and isinstance(template, dict):
            template = {key: template[key] if key in self._columns else None for key in template}
        self._template = template

    def _conform(self, samples: Samples, index: int, value: Any) -> Any:
        try:
            return conform(value, self._template)
        except SamplingError as problem:
            # The row is sound, so `max_bad_rows` must not drop it.
            rows = _name_rows(self._source, samples, index)
            raise SamplingError(f"{self._source.where}, row {rows}: {problem}") from None

    def _replace_failed(
        self, drawn: Samples, given: Samples, values: list[Any]
    ) -> tuple[list[Any], list[Failure]]:
        """Bar the rows of each sample that failed, until the sample in its place can be loaded."""
        failures = self._source.bad_rows.new_failures()
        for failure in drawn.failures:
            failures.add(failure)

        def load_one(sample: Samples) -> Any:
            return self._load(sample)[0]

        for index in [index for index, value in enumerate(values) if type(value) is BadRow]:
            sample, draw = given.only([index]), int(drawn.request.draws[index])
            while isinstance(values[index], BadRow):
                for (shard, row), bad in find_bad_rows(sample, values[index], load_one).items():
                    failures.add_if_bad(bad, row, shard, draw)
                sample = avoid_barred_rows(self._source, drawn.only([index]), failures)
                values[index] = load_one(sample)
        return values, list(failures)


def transform_samples(
    source: Source,
    samples: Samples,
    values: Sequence[Any],
    seed: int,
    *,
    keep_going: bool = False,
    use: GeneratorUse | None = None,
) -> Sequence[Any]:
    """Return the samples' values after `transform` and `fields`.

    With `keep_going`, a value that fails becomes a `BadRow`, and otherwise its error is raised.
    """
    postprocess = source.postprocess
    # A stream may hand over whole columns, if no function has to see its rows.
    if hasattr(values, "pick_fields") and (columns := values.pick_fields(postprocess.fields)):
        return columns  # type: ignore[no-any-return]

    files = [""] * len(values)
    if postprocess.file_names:
        firsts = (rows[0] for rows in samples.given_row_ids().by_sample())
        files = list(starmap(postprocess.file_names.name_of, firsts))

    def transform_one(index: int, value: Any) -> Any:
        try:
            return postprocess(value, files[index])
        except Exception as error:
            raise _transform_error(
                source, _name_rows(source, samples, index), error
            ) from safe_cause(error)

    def attempt_one(index: int, value: Any) -> Any:
        return attempt(partial(transform_one, index), value)

    keys = None
    if postprocess.transforms:
        keys = (make_key(seed, "transform", source.name, *draw) for draw in samples.seeds())
    function = attempt_one if keep_going else transform_one
    return map_seeded(function, values, keys, postprocess.generators, use)


def look_up_samples(
    source: Source, request: Request, failures: Iterable[Failure] | None = None
) -> Samples:
    """Return the samples that a request gave or will give, as `avoid_barred_rows` finds them."""
    return avoid_barred_rows(source, source.reader()(request), failures)


def first_samples(source: Source, count: int) -> Samples:
    """Return a source's first samples, in its own order."""
    numbers = source.first_numbers(count)
    return look_up_samples(source, Request(source.locate(numbers), numbers))


def read_one_by_one(source: Source, count: int) -> Iterator[tuple[Any, int]]:
    """Yield the value or `BadRow` of each of a source's first samples, with its row's number."""
    read = source.reader()
    for number in source.first_numbers(count).reshape(-1, 1):
        sample = avoid_barred_rows(source, read(Request(source.locate(number), number)))
        values = attempt(type(sample).load, sample)
        yield values if isinstance(values, BadRow) else values[0], sample.row_ids().rows[0]


def example_of(source: Source) -> list[Any]:
    """Return a list with one transformed sample, or an empty list if the source can show none.

    Only the sample's keys are certain to be right. Bad rows are not counted here, since they count
    only when they are drawn.
    """
    postprocess, limit = source.postprocess, source.bad_rows.limit
    if source.known_columns is not None and not postprocess.transforms:
        fields = postprocess.fields or {}
        picked = {column for columns in fields.values() for column in np.ravel(columns).tolist()}
        if picked <= {*source.known_columns, FILE_COLUMN}:
            return [dict.fromkeys(fields or source.known_columns)]

    for value, row in source.peek(min(limit + 1, _MOST_EXAMPLES)):
        result = attempt(_transform, value, source, row)
        if not isinstance(result, BadRow):
            return [conform(result, postprocess.template)]
        if not limit:
            raise result.error
    return []


def _name_rows(source: Source, samples: Samples, index: int) -> str:
    return source.name_rows(samples.only([index]).given_row_ids().by_sample()[0])


def _transform(value: Any, source: Source, row: int) -> Any:
    try:
        return source.postprocess(value)
    except Exception as error:
        raise _transform_error(source, row, error) from safe_cause(error)


def _transform_error(source: Source, row: int | str, error: Exception) -> SamplingError:
    doing = " or ".join(source.postprocess.transforms or ["fields"])
    return row_error(source.where, row, doing, error)
