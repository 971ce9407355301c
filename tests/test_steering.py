"""Random changes, resumes and layouts, against a reference that keeps lists of what was given.

STEERING_SEEDS=500 runs that many seeds, and STEERING_SEEDS=120:121 one of them.
"""

import json
import os
import random
from collections import Counter
from itertools import islice
from typing import NamedTuple

import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError

from support import mixtures
from support.data import flat
from support.mixtures import Case, Layout, Oracle, Runs, samples_of, units_in

SEEDS = range(*map(int, os.environ.get("STEERING_SEEDS", "3").split(":")))
STEPS, GLOBAL_BATCH = 45, 6

pytestmark = pytest.mark.filterwarnings("ignore")


class Script(NamedTuple):
    case: Case
    options: dict
    """The first module's options, with `weights` for its sources. None removes a source."""
    events: dict
    """What happens before some steps: a `reweight`, or a resume with these options."""


class Step(NamedTuple):
    epoch: int
    batch_idx: int
    samples: list
    origin: list


def some_weights(rng, names, pauses=(0,)):
    weights = {name: rng.choice([*pauses, 1, 2, 5, 9]) for name in names}
    return weights | {rng.choice(names): rng.randint(1, 9)}


def draw_script(seed, folder):
    case, rng = Case(seed, folder, False), random.Random(seed)
    for feature in ("sources", "order", "filters", "hold_outs", "transforms", "packing"):
        getattr(mixtures, feature)(case, random.Random(f"{seed} {feature}"))
    case.options |= {"batching": rng.choice(["mixed", "mixed", "per_source"]), "drop_last": False}
    case.options["epoch_size"] = GLOBAL_BATCH * rng.randint(5, 14)
    for source in case.sources.values():
        source.options["weight"] = 1
    names, events = list(case.sources), {}
    first = options = {"weights": some_weights(rng, names)}
    for step in sorted(rng.sample(range(STEPS - 5), rng.randint(1, 8))):
        present = [name for name in names if options["weights"][name] is not None]
        if rng.random() < 0.6 or not step:
            events[step] = {"reweight": some_weights(rng, present)}
            continue
        options = options | {"weights": some_weights(rng, names, (0, None))}
        options["on_mismatch"] = rng.choice(["continue", "continue", "next_epoch"])
        # Another size is a mismatch for certain, whatever the weights.
        sizes = {GLOBAL_BATCH * steps for steps in range(5, 15)}
        size = options.get("epoch_size", case.options["epoch_size"])
        options["epoch_size"] = rng.choice(sorted(sizes - {size}))
        if not (case.packing or any(source.is_stream for source in case.sources.values())):
            options |= {"seed": rng.randrange(3), "shuffle": rng.random() < 0.8}
        events[step] = options
    return Script(case, first, events)


def module(case, options, layout):
    options = case.options | options
    sources = {
        name: None if weight is None else case.sources[name].options | {"weight": weight}
        for name, weight in options.pop("weights").items()
    }
    return SamplingDataModule(sources, layout.batch_size, num_workers=layout.workers, **options)


def one_rank(case, options, layout, rank, state):
    data = module(case, options, layout)
    loader = data.train_dataloader(rank, layout.ranks)
    if state:
        loader.load_state_dict(state)

    def steps():
        for epoch in range(loader.sampler.epoch, 1000):
            loader.sampler.set_epoch(epoch)
            first = len(loader) - sum(1 for _ in loader.sampler)
            for batch_idx, batch in enumerate(loader, first):
                origin = list(zip(data.origin.sources, data.origin.rows, strict=True))
                samples = samples_of(case, batch, data.origin)
                yield Step(epoch, batch_idx, samples, origin)

    return data, steps()


class Run(NamedTuple):
    steps: list
    state: dict
    options: dict
    weights: dict
    """The shares that were in force at each step."""


def play(script, layouts, **more):
    """Run a script, and also resume at each step in `layouts`, on the layout that it gives."""
    options, layout, steps, ranks, weights = script.options | more, None, [], [], {}
    for step in range(STEPS):
        event = script.events.get(step, {})
        if step in layouts or "weights" in event:
            layout = layouts.get(step) or layout
            state = (
                json.loads(json.dumps(ranks[step % len(ranks)][0].state_dict())) if step else None
            )
            options = event | more if "weights" in event else options
            ranks = [one_rank(script.case, options, layout, r, state) for r in range(layout.ranks)]
        for data, _ in ranks if "reweight" in event else ():
            data.reweight(event["reweight"])
        weights[step] = ranks[0][0].weights
        own = [next(rank_steps) for _, rank_steps in ranks]
        assert len({each[:2] for each in own}) == 1
        steps.append(Step(*own[0][:2], flat(s.samples for s in own), flat(s.origin for s in own)))
    return Run(steps, json.loads(json.dumps(ranks[0][0].state_dict())), options, weights)


def given(run, name):
    return [sample for step in run.steps for sample in step.samples if sample.source == name]


def nothing_repeats_before_all_is_given(script, run, oracle):
    """Up to the end of the first change's epoch, the promise is only that of an unchanged run."""
    case, first = script.case, min(script.events)
    for name, source in case.sources.items():
        samples = given(run, name)
        everything = oracle.units(name, oracle.training_rows(name))
        if source.is_stream:
            units = flat(sample.units for sample in samples)
            for at in range(0, len(units), len(everything)):
                assert Counter(units[at : at + len(everything)]) <= everything
        elif source.options["resample"] == "rotate":
            size, epoch = oracle.size(name), run.steps[first - 1].epoch if first else 0
            _, steps = one_rank(case, script.options, Layout(1, GLOBAL_BATCH), 0, None)
            before = flat(
                step.samples for step in islice(steps, (epoch + 1) * 20) if step.epoch <= epoch
            )
            before = [sample for sample in before if sample.source == name]
            # Passes end at multiples of the size, once the first change's epoch is over.
            for end in range(size, len(samples) + size, size):
                if end - size >= len(before) or len(before) <= size:
                    assert units_in(samples[end - size : end]) <= everything
            if case.packing in (None, "none"):
                counts = everything.copy()
                for number, sample in enumerate(samples, start=1):
                    counts.update(sample.units)
                    assert number < len(before) or max(counts.values()) - min(counts.values()) <= 1


def new_shares_hold(script, run):
    """Shares hold exactly up to the end of an epoch, and within a few rows at any point before."""

    def is_change(step):
        # A resume that leaves the shares alone keeps the counts of its epoch.
        before, after = (+Counter(run.weights[max(at, 0)]) for at in (step - 1, step))
        return "reweight" in script.events.get(step, {}) or before != after

    starts = [n for n, step in enumerate(run.steps) if is_change(n) or not step.batch_idx]
    for begin, end in zip(starts, [*starts[1:], STEPS], strict=True):
        steps, shares = run.steps[begin:end], run.weights[begin]
        counts = Counter(sample.source for step in steps for sample in step.samples)
        is_whole = end < STEPS and end not in script.events
        slack = 2 * GLOBAL_BATCH if script.case.is_per_source else 1 if is_whole else 12
        for name, share in shares.items():
            assert abs(counts[name] - share * counts.total()) < slack
            assert share or not counts[name]
    weights = script.options["weights"]
    for step, event in script.events.items():
        weights = event.get("weights") or weights | event["reweight"]
        if "reweight" in event:
            total = sum(filter(None, weights.values()))
            assert run.weights[step] == pytest.approx(
                {n: w / total for n, w in weights.items() if w is not None}
            )


def the_past_is_known(script, run):
    data = module(script.case, run.options, Layout(1, 5))
    data.load_state_dict(run.state)
    case = script.case
    latest = {step[:2]: step for step in run.steps}
    for number, step in enumerate(run.steps):
        try:
            origins = data.origin_at_step(number), data.origin_at(step.epoch, step.batch_idx)
        except SamplingError as error:
            sources = [
                case.sources[sample.source] for sample in step.samples + latest[step[:2]].samples
            ]
            reasons = "no random access", "has changed or gone", "of other held-out rows"
            assert any(reason in str(error) for reason in reasons)
            assert case.packing or any(s.is_stream or "filter" in s.options for s in sources)
            continue
        found = [list(zip(origin.sources, origin.rows, strict=True)) for origin in origins]
        assert found == [step.origin, latest[step[:2]].origin]
    return data


def without_lanes(case, layouts, run):
    """Return a run's steps, with the samples of streams that have lanes cut to their source."""
    lanes = set().union(*map(case.with_lanes, layouts.values()))
    return [
        (step[:2], [s.source if s.source in lanes else s for s in step.samples])
        for step in run.steps
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=() if s == 1 else pytest.mark.slow) for s in SEEDS]
)
def test_a_random_history_keeps_the_promises(seed, tmp_path):
    script, rng = draw_script(seed, tmp_path), random.Random(-seed)
    print(script)
    case, alone = script.case, {0: Layout(1, GLOBAL_BATCH)}
    case.layouts = [alone[0]]
    oracle, unbroken = Oracle(case, Runs(case).held_out), play(script, alone)
    nothing_repeats_before_all_is_given(script, unbroken, oracle)
    new_shares_hold(script, unbroken)
    data = the_past_is_known(script, unbroken)
    for epoch in range(unbroken.steps[-1].epoch):
        counts = Counter(
            s.source for step in unbroken.steps if step.epoch == epoch for s in step.samples
        )
        assert +Counter(data.preview(epoch).counts) == counts

    stops, workers = [0, *rng.sample(range(STEPS), 6)], [0, 2] if seed % 3 == 0 else [0]
    ranks = {stop: rng.choice([1, 2, 3]) for stop in stops}
    moved = {stop: Layout(n, GLOBAL_BATCH // n, rng.choice(workers)) for stop, n in ranks.items()}
    # Which short batches run depends on the ranks, unless none does.
    more = {"drop_last": case.is_per_source}
    expected = play(script, alone, **more) if case.is_per_source else unbroken
    run = play(script, moved, **more)
    assert without_lanes(case, moved, run) == without_lanes(case, moved, expected)
    as_it_began = play(script, {0: moved[0]}, **more)
    assert [step.samples for step in run.steps] == [step.samples for step in as_it_began.steps]
    the_past_is_known(script, run)

    same = dict.fromkeys(stops, moved[0])
    assert play(script, same).steps == play(script, {0: moved[0]}).steps

    resized = play(script, {stop: Layout(1, rng.randint(6, 9)) for stop in stops})
    the_past_is_known(script, resized)
    nothing_repeats_before_all_is_given(script, resized, oracle)


def test_weights_of_a_temperature_that_no_float_holds_can_be_replaced():
    data = SamplingDataModule({"a": range(2000), "b": range(1990)}, temperature=0.01)
    data.reweight({"a": 1, "b": 3})
    assert data.weights == {"a": 0.25, "b": 0.75}


def test_a_reweight_at_every_step_delays_no_skip_and_no_stage():
    def run(**options):
        sources = {name: {"dataset": range(99), "weight": 1} for name in "ab"}
        data, seen = SamplingDataModule(sources, 4, epoch_size=48, **options), []
        for step, _ in enumerate(data.train_dataloader()):
            seen.append(set(data.origin.sources))
            data.reweight({"a": step + 2})
        return seen, data

    seen, data = run(skip=[{"at_step": 4, "steps": 2}])
    assert len(seen) == 10
    with pytest.raises(SamplingError, match="passes over, 4 to 5"):
        data.origin_at(0, 4)
    seen, _ = run(schedule=[{"from_step": 4, "weights": {"a": 0}}])
    assert seen[4] == {"b"} and "a" in seen[3] & seen[5]


def _texts(rows, weight=1):
    return {"dataset": [{"text": "x" * (3 + n % 9)} for n in range(rows)], "weight": weight}


_BY_TOKENS = {"lm": {"tokenizer": "bytes", "max_length": 16}, "weigh_by": "tokens"}


@pytest.mark.parametrize(
    ("before", "after", "options", "shares"),
    [
        (range(200), {"c": range(100)}, {}, {"a": 0.8, "b": 0, "c": 0.2}),
        (range(200), {"a": range(201)}, {}, {"a": 1, "b": 0}),
        (_texts(200), {"a": _texts(211)}, _BY_TOKENS, {"a": 1, "b": 0}),
        (_texts(200), {"a": _texts(211, weight=3)}, {}, {"a": 0.75, "b": 0.25}),
        (_texts(200), {"a": _texts(200, weight=3)}, {}, {"a": 0.75, "b": 0.25}),
    ],
)
def test_reweights_outlast_all_but_new_weights_in_the_config(before, after, options, shares):
    sources, options = dict.fromkeys("ab", before), options | {"epoch_size": 24}
    data = SamplingDataModule(sources, 4, **options)
    next(iter(data.train_dataloader()))
    data.reweight({"a": 1, "b": 0})
    changed = SamplingDataModule(sources | after, 4, on_mismatch="continue", **options)
    changed.load_state_dict(data.state_dict())
    with pytest.warns(match="The mixture changed") as caught:
        assert changed.weights == pytest.approx(shares)
    assert ("replace what reweight gave to a, b" in str(caught[0].message)) == bool(shares["b"])


def test_a_reweight_takes_tensors():
    data = SamplingDataModule({"a": range(9), "b": range(9)})
    data.reweight(dict(zip("ab", torch.tensor([3.0, 1.0], requires_grad=True), strict=True)))
    assert data.weights == {"a": 0.75, "b": 0.25}


def test_quotas_replace_what_a_reweight_gave():
    def sources(option):
        return {name: {"dataset": range(24), option: 1} for name in "ab"}

    data = SamplingDataModule(sources("weight"), 4)
    data.reweight({"a": 5, "b": 1})
    next(iter(data.train_dataloader()))
    later = SamplingDataModule(sources("batch_size"), batching="quota", on_mismatch="next_epoch")
    later.load_state_dict(data.state_dict())
    assert later.weights == {"a": 0.5, "b": 0.5}
    assert not any(any(later.origin.is_filler) for _ in later.train_dataloader())


def test_other_quotas_are_a_mismatch_though_they_give_the_same_counts():
    def module(scale, **options):
        sources = {"a": {"dataset": range(24), "batch_size": scale}}
        sources["b"] = {"dataset": range(48), "batch_size": 2 * scale}
        return SamplingDataModule(sources, batching="quota", **options)

    data = module(1)
    list(islice(data.train_dataloader(), 2))
    strict, lenient = module(2), module(2, on_mismatch="continue")
    with pytest.raises(SamplingError, match="sources.a.batch_size was 1, now 2"):
        strict.load_state_dict(data.state_dict())
        strict.train_dataloader()
    lenient.load_state_dict(data.state_dict())
    assert [len(batch) for batch in lenient.train_dataloader()] == [6] * 11
