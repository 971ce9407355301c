"""The work of a step does not grow with the stages of a schedule."""

import random
from collections import Counter
from itertools import islice

import pytest

from lightning_sampling.order.interleave import Interleave

from support.data import batches, drawn, flat, numbered

SIZES = {"a": 50, "b": 70, "c": 9}
WEIGHTS = {name: {"weight": 1} for name in SIZES}

pytestmark = pytest.mark.parametrize("batching", ["mixed", "per_source"])


def test_stages_that_a_run_has_not_reached_cost_it_nothing(batching, monkeypatch):
    calls = Counter()

    def counted(real):
        def method(*arguments):
            calls[real.__name__] += 1
            return real(*arguments)

        return method

    for real in (Interleave.__init__, Interleave.before):
        monkeypatch.setattr(Interleave, real.__name__, counted(real))

    def work(stages):
        calls.clear()
        schedule = [{"from_sample": k * 10**6, "weights": {"a": k}} for k in range(1, stages + 1)]
        options = {"schedule": schedule, "batching": batching, "drop_last": True}
        data = numbered(SIZES, WEIGHTS, batch_size=7, epoch_size=10**9, **options)
        for _ in islice(data.train_dataloader(), 3):
            data.state_dict()
        return dict(calls)

    assert work(200) == work(1)


@pytest.mark.mostly_slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_step_resumes_among_stages_shorter_than_a_batch(batching, drop_last):
    rng = random.Random(0)
    starts = sorted(rng.sample(range(1, 90), 14))
    schedule = [{"from_sample": at, "weights": {"a": rng.choice([0, 1, 9])}} for at in starts]

    def module():
        options = {"schedule": schedule, "batching": batching, "drop_last": drop_last}
        return numbered(SIZES, WEIGHTS, batch_size=3, epoch_size=90, **options)

    data, expected = module(), batches(module())
    assert drop_last or len(flat(expected)) == 90
    for done, _ in enumerate(islice(data.train_dataloader(), len(expected) - 1), start=1):
        resumed = module()
        resumed.load_state_dict(data.state_dict())
        assert drawn(resumed, resumed.train_dataloader()) == expected[done:]
