"""Bucketing on random mixtures, layouts and histories, against a reference that keeps lists.

BATCH_SEEDS=500 runs that many seeds, and BATCH_SEEDS=120:121 one of them.
"""

import json
import os
import random
from collections import Counter
from itertools import islice
from typing import NamedTuple

import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import flat, order

SEEDS = range(*map(int, os.environ.get("BATCH_SEEDS", "5").split(":")))
EPOCHS = 2

pytestmark = pytest.mark.filterwarnings("ignore")


class Setting(NamedTuple):
    ranks: int
    batch_size: int
    max_total: float | None
    window: int
    max_rows: int | None = None


class Step(NamedTuple):
    epoch: int
    by_rank: list
    length: int
    """What `len(loader)` was at this step."""

    @property
    def samples(self):
        return flat(self.by_rank)


class Case:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.per_source, self.drop_last = rng.random() < 0.4, rng.random() < 0.2
        self.lengths, self.sources = {}, {}
        for name in "abc"[: rng.randint(1, 3)]:
            draw = rng.choice([lambda: rng.randint(0, 20), lambda: rng.uniform(0.1, 20)])
            self.lengths[name] = [draw() for _ in range(rng.randint(20, 70))]
            rows = [{"length": length} for length in self.lengths[name]]
            self.sources[name] = {"dataset": rows, "weight": rng.randint(1, 4)}
        self.options = {"seed": seed, "epoch_size": rng.randint(60, 130)}
        self.options["shuffle"] = rng.random() < 0.85

    def setting(self):
        rng = self.rng
        most = None if self.drop_last else rng.choice([None, 20, 33.3, 90])
        sizes = rng.randint(1, 3), rng.randint(1, 4), most, rng.choice([1, 9, 25, 40, 999])
        return Setting(*sizes, most and rng.choice([None, 1, 3]))

    def module(self, setting, **more):
        bucketing = {"by": "length", "max_total": setting.max_total, "window": setting.window}
        bucketing["max_rows"] = setting.max_rows
        options = {"bucketing": bucketing, "drop_last": self.drop_last, **self.options}
        options["batching"] = "per_source" if self.per_source else "mixed"
        return SamplingDataModule(self.sources, setting.batch_size, **options | more)

    def length(self, sample):
        return self.lengths[sample[0]][sample[1]]

    def plain(self, epoch):
        return order(SamplingDataModule(self.sources, 999, **self.options), epoch)


def play(case, settings, reweights=None, **more):
    """Return the steps and the last state of a run that resumes at each step in `settings`."""

    def batches(data, loader):
        for epoch in range(loader.sampler.epoch, EPOCHS):
            loader.sampler.set_epoch(epoch)
            for _ in loader:
                samples = list(zip(data.origin.sources, data.origin.rows, strict=True))
                yield epoch, len(loader), samples

    steps, ranks = [], []
    while True:
        if setting := settings.get(len(steps)):
            state, ranks = json.loads(json.dumps(ranks[-1][0].state_dict() if ranks else {})), []
            for rank in range(setting.ranks):
                (data := case.module(setting, **more)).load_state_dict(state)
                ranks.append((data, batches(data, data.train_dataloader(rank, setting.ranks))))
        for data, _ in ranks if len(steps) in (reweights or {}) else ():
            data.reweight(reweights[len(steps)])
        own = [next(each, None) for _, each in ranks]
        if own == [None] * len(own):
            return steps, ranks[0][0].state_dict()
        ((epoch, length),) = {each[:2] for each in own}
        steps.append(Step(epoch, [samples for *_, samples in own], length))


def reference(case, setting, epoch):
    """Return an epoch's global batches, as one list for each window."""
    ranks, batch_size, most, width, max_rows = setting
    samples, windows, carried = case.plain(epoch), [], []
    while samples:
        size = len(samples) if len(samples) - width < width // 2 else width
        pool, samples, carried, batches = carried + samples[:size], samples[size:], [], []
        for name in sorted(case.sources) if case.per_source else [None]:
            own = [sample for sample in pool if name in (None, sample[0])]
            rest = len(own) % (ranks if most else ranks * batch_size)
            is_too_short = not most and (rest < ranks or case.drop_last)
            if rest and (samples or is_too_short):
                own, carried = own[:-rest], carried + own[-rest:]
            own, cut = sorted(own, key=case.length, reverse=True), []
            while own:
                fits = (n for n in range(len(own), 0, -1) if n * case.length(own[0]) <= most)
                size = ranks * (min(next(fits), max_rows or len(own)) if most else batch_size)
                cut.append(own[:size])
                own = own[size:]
            if cut and len(cut[-1]) < ranks:
                last = flat(cut[-2:])
                cut[-2:] = [last[:-ranks], last[-ranks:]] if len(last) >= 2 * ranks else cut[-2:-1]
            batches += cut
        windows.append(batches)
    return windows


def check_steps(case, steps, settings, reweights=()):
    for number, step in enumerate(steps):
        # Until the next change, the loader's length says which batch is the epoch's last.
        of_epoch = [at for at, other in enumerate(steps) if other.epoch == step.epoch]
        if not any(number < at <= of_epoch[-1] + 1 for at in [*settings, *reweights]):
            assert step.length == len(of_epoch)
        setting = settings[max(start for start in settings if start <= number)]
        sizes = list(map(len, step.by_rank))
        assert len(sizes) == setting.ranks and min(sizes) >= max(max(sizes) - 1, 1)
        assert not case.per_source or len({name for name, _ in step.samples}) == 1
        for samples in step.by_rank:
            if setting.max_total:
                assert len(samples) * max(map(case.length, samples)) <= setting.max_total
                assert len(samples) <= (setting.max_rows or len(samples))
            else:
                assert len(samples) <= setting.batch_size
                assert len(samples) == setting.batch_size or not case.drop_last


def check_lookups(case, setting, steps, state, **more):
    data = case.module(setting, **more)
    data.load_state_dict(state)
    for number, step in enumerate(steps):
        origin = data.origin_at_step(number)
        assert list(zip(origin.sources, origin.rows, strict=True)) == step.samples


def in_epoch(steps, epoch):
    return [step for step in steps if step.epoch == epoch]


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=() if s == 1 else pytest.mark.slow) for s in SEEDS]
)
def test_random_buckets_keep_the_promises(seed):
    case = Case(seed)
    rng, setting = case.rng, case.setting()
    unbroken, state = play(case, {0: setting})
    check_steps(case, unbroken, {0: setting})
    check_lookups(case, case.setting(), unbroken, state)
    for epoch in range(EPOCHS):
        steps, data = (step.samples for step in in_epoch(unbroken, epoch)), case.module(setting)
        for batches in reference(case, setting, epoch):
            assert sorted(islice(steps, len(batches))) == sorted(batches)
        assert next(steps, None) is None
        preview, given = data.preview(epoch, setting.ranks), in_epoch(unbroken, epoch)
        assert preview.steps == len(given)
        given = Counter(flat(step.samples for step in given))
        assert given.total() + preview.to_dict()["left_out_samples"] == case.options["epoch_size"]
        if not setting.max_total:
            plain = in_epoch(play(case, {0: setting}, bucketing=None)[0], epoch)
            assert given == Counter(flat(step.samples for step in plain))

    stops = [0, *rng.sample(range(len(unbroken)), min(len(unbroken), 6))]
    assert play(case, dict.fromkeys(stops, setting))[0] == unbroken

    settings = {stop: case.setting() for stop in stops}
    moved, state = play(case, settings)
    check_steps(case, moved, settings)
    check_lookups(case, setting, moved, state)
    for epoch in range(EPOCHS):
        given = Counter(flat(step.samples for step in in_epoch(moved, epoch)))
        lost = Counter(case.plain(epoch)) - given
        most = (11 if case.drop_last else 2) * (len(case.sources) if case.per_source else 1)
        assert given <= Counter(case.plain(epoch)) and lost.total() <= most

    at, count = rng.randrange(len(unbroken)), rng.randint(1, 9)
    skip = [{"at_step": at, "steps": count}]
    if at + count < len(unbroken):
        skipped, _ = play(case, dict.fromkeys(stops, setting), skip=skip)
        assert skipped == unbroken[:at] + unbroken[at + count :]

    names = list(case.sources)
    reweights = {
        step: {name: rng.choice([0, 1, 5]) for name in names} | {rng.choice(names): 2}
        for step in rng.sample(range(len(unbroken)), min(len(unbroken), 4))
    }
    steered, state = play(case, {0: setting}, reweights)
    check_steps(case, steered, {0: setting}, reweights)
    check_lookups(case, setting, steered, state)
    assert play(case, dict.fromkeys(stops, setting), reweights)[0] == steered
    if not case.drop_last:
        alone = {stop: own._replace(ranks=1) for stop, own in settings.items()}
        steered, state = play(case, alone, reweights)
        check_steps(case, steered, alone, reweights)
        check_lookups(case, setting, steered, state)
        given = Counter(flat(step.samples for step in steered))
        assert given.total() == EPOCHS * case.options["epoch_size"]
        for name, lengths in case.lengths.items():
            counts = [given[name, row] for row in range(len(lengths))]
            assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_eval_batch_size_replaces_max_total_in_evaluation_only(batching):
    rows = [{"id": n, "length": 1 + n * 7 % 9} for n in range(60)]

    def module(**options):
        bucketing = {"by": "length", "max_total": 18}
        sources = {"a": {"dataset": rows, "val_split": 22}}
        return SamplingDataModule(sources, batching=batching, bucketing=bucketing, **options)

    def evaluated(data, column, rank=0, ranks=1):
        return [batch[column].tolist() for batch in data.val_dataloader(rank, ranks)]

    plain, sized = module(), module(eval_batch_size=5)
    assert order(sized) == order(plain)
    assert all(len(batch) * max(batch) <= 18 for batch in evaluated(plain, "length"))
    batches = sorted(evaluated(sized, "length"), reverse=True)
    assert sorted(map(len, batches)) == [2, 5, 5, 5, 5]
    assert flat(batches) == sorted(flat(batches), reverse=True)
    by_rank = [evaluated(sized, "id", rank, 2) for rank in range(2)]
    assert [sorted(map(len, of_rank)) for of_rank in by_rank] == [[1, 5, 5]] * 2
    assert sorted(flat(flat(by_rank))) == sorted(flat(evaluated(plain, "id")))


def test_max_total_does_not_limit_rows_that_eval_batch_size_batches():
    splits = {"train": [{"n": 2}] * 8, "validation": [{"n": 50}] * 4}
    source = {"dataset": splits, "val_split": "validation"}
    options = {"sources": {"s": source}, "bucketing": {"by": "n", "max_total": 10}}
    with pytest.raises(SamplingError, match="Of its val samples, 4 .* set eval_batch_size"):
        SamplingDataModule(**options).setup("fit")
    loader = SamplingDataModule(**options, eval_batch_size=2).val_dataloader()
    assert [batch["n"].tolist() for batch in loader] == [[50, 50]] * 2


def test_max_rows_caps_the_batches_of_training_and_evaluation():
    source = {"dataset": [{"n": 1}] * 24 + [{"n": 5}] * 4, "val_split": 12}
    bucketing = {"by": "n", "max_total": 10, "max_rows": 3}
    data = SamplingDataModule({"s": source}, bucketing=bucketing)
    for loader, rows in ((data.train_dataloader(), 16), (data.val_dataloader(), 12)):
        sizes = [len(batch["n"]) for batch in loader]
        assert (max(sizes), sum(sizes), len(sizes)) == (3, rows, len(loader))
    with pytest.raises(SamplingError, match=r"bucketing\.max_rows: .*Use batch_size"):
        SamplingDataModule({"s": source}, bucketing={"by": "n", "max_rows": 3})
