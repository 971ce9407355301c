"""Count the bad rows of a loader's batches, and leave them out of evaluation."""

from collections.abc import Mapping, Sequence

from lightning_sampling.checkpoint.bad_rows import count, open_channel
from lightning_sampling.loading.tasks import Task
from lightning_sampling.mixture.plans import Plan, TrainingPlan
from lightning_sampling.sources.source import Source
from lightning_sampling.storage.failures import Failure

BatchFailures = Mapping[int, Sequence[Failure]]
"""By source, for those that had any."""


def good_samples(task: Task, sources: Mapping[int, Source], failures: BatchFailures) -> list[int]:
    """List the indices of a batch's samples that are no replacement for a bad row."""
    good = []
    for number, indices, request in task.requests():
        replaced = sources[number].settled(request, failures.get(number, ())).stand_ins
        draws = zip(indices, request.draws.tolist(), strict=True)
        good += [index for index, draw in draws if draw not in replaced]
    return sorted(good)


class BadRowCounter:
    """For one iteration."""

    def __init__(self, plan: Plan) -> None:
        self._trains = plan.role == "train"
        sources = plan.mixture.trainable if isinstance(plan, TrainingPlan) else plan.sources
        self._watched = {
            number: source.bad_rows
            for number, source in sources.items()
            if source.bad_rows.limit or source.bad_rows.ledger.met
        }
        for number, bad_rows in self._watched.items():
            open_channel(sources[number].whole, bad_rows.ledger)

    def __call__(self, task: Task, failures: BatchFailures) -> None:
        for number, of_source in failures.items():
            count(self._watched[number], of_source, task.epoch if self._trains else None)
        if self._trains and self._watched:
            last_draws = dict(zip(task.sources.tolist(), task.draws.tolist(), strict=True))
            for number, draw in last_draws.items():
                if bad_rows := self._watched.get(number):
                    bad_rows.ledger.reached = max(bad_rows.ledger.reached, (task.epoch, draw))
