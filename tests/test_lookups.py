"""A past step is looked up right or refused, whatever the run has been through since.

LOOKUP_SEEDS=500 runs that many random chains, and LOOKUP_SEEDS=120:121 one of them.
"""

import json
import os
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.order.log import pack, unpack

from support.data import flat
from support.mixtures import parent_of
from support.resumes import BAD_EVERY, draw_chain, entries_of, fails_if, play

SEEDS = range(*map(int, os.environ.get("LOOKUP_SEEDS", "10").split(":")))

NEED_THEIR_SOURCE = {
    *("filter", "map", "on_demand", "split"),
    *("hold_out_by", "stratify_by", "folds", "partition_by"),
}
"""The options under which a source's rows cannot be named once it has changed or gone."""

pytestmark = pytest.mark.filterwarnings("ignore")


def check_rows(step):
    """Check that a step holds the rows that its origin names, and none that it must not."""
    config, case = step.config, step.config.case
    for values, entries, files in step.by_rank:
        for index, (name, row, _) in enumerate(entries):
            options, source = config.present[parent_of(name)], case.sources[name]
            place = [Path(files[index]).name, row] if source.is_stream and source.starts else row
            assert place not in options.get("exclude", ())
            if case.packing:
                continue
            number = int(values["id"][index])
            assert source.is_stream or number == source.rows[row]["id"]
            if getattr(options.get("transform"), "func", None) is fails_if:
                assert number % BAD_EVERY != options["transform"].args[0]
        if config.has_quotas and not case.packing:
            quotas = sorted((name, each["batch_size"]) for name, each in config.present.items())
            assert [name for name, *_ in entries] == flat([name] * n for name, n in quotas)


def may_refuse(step, config):
    """Return whether the docs let a lookup of this step fail under a later config."""
    then, case = step.config, config.case
    drawn = {parent_of(name) for name, *_ in step.entries}
    if any(case.parents[name].is_stream for name in drawn):
        return True

    def differs(name, keys):
        before, now = then.sources[name], config.present.get(name)
        return now is None or any(before.get(key) != now.get(key) for key in keys)

    if "bucketing" in then.options:
        keys = ["limit", "exclude"]
        if "bucketing" not in config.options or any(differs(name, keys) for name in then.present):
            return True
    if case.packing and any(then.options[k] != config.options[k] for k in ("seed", "shuffle")):
        return True
    is_reordered = then.options["shuffle"] != config.options["shuffle"]
    for name in drawn:
        options = then.sources[name]
        if (is_reordered and "on_demand" in options) or differs(name, ["limit", "shuffle_blocks"]):
            # After a resume, the rows that were held out may be others than the rule would choose.
            may_be_recalled = then.step and options.keys() & {"val_split", "test_split"}
            if case.packing or options.keys() & NEED_THEIR_SOURCE or may_be_recalled:
                return True
    return False


def check_lookups(data, steps, config):
    for number, step in enumerate(steps):
        try:
            found = entries_of(data.origin_at_step(number))
        except SamplingError as error:
            assert may_refuse(step, config), f"step {number}: {error}"
        else:
            assert found == step.entries, f"step {number}"


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=() if s < 3 else pytest.mark.slow) for s in SEEDS]
)
def test_a_random_chain_of_resumes_knows_its_past(seed, tmp_path):
    chain = draw_chain(seed, tmp_path)
    print(*chain, sep="\n")
    for session, (steps, data) in zip(chain, play(chain), strict=True):
        check_lookups(data, steps, session.config)
    for step in steps:
        check_rows(step)
    # An earlier config has sources and lengths that the last one may have lost.
    for config in (chain[-1].config, chain[len(chain) // 2].config):
        config = config.copy()
        config.options.pop("skip", None)
        other = config.module()
        other.load_state_dict(json.loads(json.dumps(data.state_dict())))
        check_lookups(other, steps, config)


def length(row):
    return 1 + row * 7 % 9


SIZES = {"a": 60, "b": 40, "c": 25}
BUCKETS = {"bucketing": {"by": length, "window": 60}}
BUDGET = {"bucketing": {"by": length, "window": 20, "max_total": 18}}
PER_SOURCE = {"batching": "per_source"}


def resume(state, steps, names="abc", batch_size=4, **options):
    """Return a module that went on from a state, its new state, and the steps that it gave."""
    sources = {name: {"dataset": range(SIZES[name])} for name in names}
    for source in sources.values() if options.get("batching") == "quota" else ():
        source["batch_size"] = 2
    data = SamplingDataModule(sources, batch_size, on_mismatch="continue", **options)
    data.load_state_dict(state)
    given = [entries_of(data.origin) for _ in islice(data.train_dataloader(), steps)]
    return data, json.loads(json.dumps(data.state_dict())), given


def run(*sessions):
    """Run sessions of (steps, options) within one epoch, each from the state of the last."""
    state, given = {}, []
    for steps, options in sessions:
        data, state, more = resume(state, steps, **options)
        given += more
    return data, state, given


CHAINS = {
    "another seed in a window": [
        (3, BUCKETS | {"batch_size": 2}),
        (5, BUCKETS),
        (2, BUCKETS | {"seed": 1}),
    ],
    "per_source in a window": [
        (3, BUCKETS | {"batch_size": 2}),
        (5, BUCKETS),
        (2, BUCKETS | PER_SOURCE),
    ],
    "another seed and back": [
        (2, BUCKETS),
        (3, BUCKETS | {"seed": 1}),
        (99, BUCKETS | {"seed": 0}),
    ],
    "a source gone and back": [(2, BUCKETS), (0, BUCKETS | {"names": "ac"}), (99, BUCKETS)],
    "a source gone from a window": [(0, {}), (2, BUCKETS), (3, {}), (99, {"names": "ac"})],
    "buckets on and off": [(3, {"batch_size": 6}), (0, BUCKETS), (99, {"batch_size": 6})],
    "buckets on and off per_source": [(5, PER_SOURCE), (0, PER_SOURCE | BUDGET), (99, PER_SOURCE)],
    "a quota gone": [(3, {"batching": "quota"}), (3, {"batching": "quota", "names": "bc"})],
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", CHAINS)
def test_a_later_resume_does_not_move_the_past(name):
    data, _, given = run(*CHAINS[name])
    was_sorted = flat([options.get("bucketing")] * steps for steps, options in CHAINS[name])
    has_lengths = "bucketing" in CHAINS[name][-1][1]
    for number, entries in enumerate(given):
        if was_sorted[number] and not has_lengths:
            with pytest.raises(SamplingError, match="no longer has the lengths"):
                data.origin_at_step(number)
        else:
            assert entries_of(data.origin_at_step(number)) == entries


@pytest.mark.mostly_slow
@pytest.mark.parametrize("steps", [1, 5, 20])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (PER_SOURCE, PER_SOURCE | BUCKETS),
        (PER_SOURCE, PER_SOURCE | BUDGET),
        (PER_SOURCE | BUDGET, PER_SOURCE),
        (PER_SOURCE, PER_SOURCE | {"seed": 1}),
        ({}, PER_SOURCE | BUCKETS),
        ({}, {"seed": 1}),
        ({}, {"shuffle": False}),
    ],
)
def test_a_change_that_leaves_the_shares_alone_keeps_the_counts_of_its_epoch(before, after, steps):
    data, _, given = run((steps, before), (999, after))
    rows = Counter((name, row) for name, row, _ in flat(given))
    assert rows == Counter((name, row) for name in SIZES for row in range(SIZES[name]))
    assert data.preview().counts == SIZES


@pytest.mark.parametrize("steps", [2, 12])
def test_buckets_that_are_turned_on_keep_the_counts_of_every_stage(steps):
    stages = [{"from_sample": 0, "weights": {"a": 3, "b": 2, "c": 1}}]
    stages.append({"from_sample": 41, "weights": {"c": 7}})
    options = PER_SOURCE | {"schedule": stages}
    counts = [
        Counter(name for name, *_ in flat(run((steps, options), (999, options | more))[2]))
        for more in ({}, BUDGET)
    ]
    assert counts[0] == counts[1]


def test_a_row_that_failed_once_is_found_where_it_was_trained_on():
    seen = set()

    def fails_at_first(row):
        is_first = row not in seen
        seen.add(row)
        if is_first and row % 3 == 0:
            raise ValueError("a bad row")
        return row

    source = {"dataset": range(30), "fraction": 3, "transform": fails_at_first, "max_bad_rows": 10}
    data = SamplingDataModule({"a": source}, 4, **BUCKETS)
    for step, _ in enumerate(data.train_dataloader()):
        assert entries_of(data.origin_at_step(step)) == entries_of(data.origin)


def test_a_source_that_a_stage_added_on_resume_is_looked_up_with_the_rows_that_it_had():
    def module(rows, **options):
        sources = {"a": {"dataset": range(40), "weight": 1}}
        if rows:
            sources["b"] = {"dataset": range(rows), "val_split": 5, "weight": 0}
        return SamplingDataModule(sources, 4, epoch_size=40, on_mismatch="continue", **options)

    first, schedule = module(0), [{"from_sample": 10, "weights": {"b": 1}}]
    given = [entries_of(first.origin) for _ in islice(first.train_dataloader(), 1)]
    second = module(20, schedule=schedule)
    second.load_state_dict(first.state_dict())
    given += [entries_of(second.origin) for _ in islice(second.train_dataloader(), 6)]
    third = module(30, schedule=schedule)
    third.load_state_dict(second.state_dict())
    assert [entries_of(third.origin_at_step(step)) for step in range(7)] == given


def test_a_step_that_an_older_checkpoint_leaves_in_doubt_is_refused():
    _, state, given = run(*CHAINS["another seed in a window"])
    history = json.loads(state["history"])
    starts = history["timeline"]["starts"]
    starts[:] = [pack([start[:7] for start in unpack(chunk)]) for chunk in starts]
    data, *_ = resume(state | {"history": json.dumps(history)}, 0, **BUCKETS, seed=1)
    assert [entries_of(data.origin_at_step(number)) for number in range(3)] == given[:3]
    with pytest.raises(SamplingError, match="does not say which of the two came first"):
        data.origin_at_step(3)
