"""Count the bad rows of a loader's batches, and leave them out of evaluation."""

from collections.abc import Mapping, Sequence

from lightning_sampling.cache.failures import Failure
from lightning_sampling.loader.tasks import Task
from lightning_sampling.mixture.plans import Plan, TrainingPlan
from lightning_sampling.sources.reading import look_up_samples
from lightning_sampling.sources.source import Source
from lightning_sampling.state.bad_rows import count_bad_rows, open_shared_log
from lightning_sampling.streams.source import streams_among

BatchFailures = Mapping[int, Sequence[Failure]]
"""The failures that reading a batch met, by source."""


def good_samples(task: Task, sources: Mapping[int, Source], failures: BatchFailures) -> list[int]:
    """List the indices of a batch's samples that are no replacement for a bad row."""
    good = []
    for number, indices, request in task.requests():
        replaced = look_up_samples(sources[number], request, failures.get(number, ())).replaced
        draws = zip(indices, request.draws.tolist(), strict=True)
        good += [index for index, draw in draws if draw not in replaced]
    return sorted(good)


class BadRowCounter:
    """Adds the failures of one iteration's batches to the sources' logs, as each is handed out."""

    def __init__(self, plan: Plan) -> None:
        self._trains = plan.role == "train"
        sources = plan.mixture.trainable if isinstance(plan, TrainingPlan) else plan.sources
        self._watched = {
            number: source.bad_rows
            for number, source in sources.items()
            if source.bad_rows.limit or source.bad_rows.log.failed_draws
        }
        streams = streams_among(sources.values())
        self._streams = {number for number, source in sources.items() if source.name in streams}
        for number, bad_rows in self._watched.items():
            open_shared_log(sources[number].parent, bad_rows.log)

    def __call__(self, task: Task, failures: BatchFailures) -> None:
        for number, of_source in failures.items():
            # The draws at which a row failed serve lookups, which a stream does not have.
            has_lookups = self._trains and number not in self._streams
            count_bad_rows(self._watched[number], of_source, task.epoch if has_lookups else None)
        if self._trains and self._watched:
            # Under bucketing a batch's draws do not ascend.
            last_draws = dict(sorted(zip(task.sources.tolist(), task.draws.tolist(), strict=True)))
            for number, draw in last_draws.items():
                if bad_rows := self._watched.get(number):
                    bad_rows.log.last_draw = max(bad_rows.log.last_draw, (task.epoch, draw))
