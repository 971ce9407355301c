"""What the docs promise, on mixtures whose features are drawn at random.

MIXTURE_SEEDS=500 runs that many seeds, and MIXTURE_SEEDS=120:121 one of them. SAMPLING_SEEDS does
the same for the cases that also have row weights, batch rules and stages' batch sizes. A property
is a function under `@promise`.
"""

import os
from collections import Counter
from itertools import islice, product

import pytest

from support.data import flat
from support.lanes import finish_passes
from support.mixtures import (
    EPOCHS,
    MAX_LENGTH,
    Layout,
    Oracle,
    Runs,
    draw,
    parent_of,
    resumed,
    rows_in,
    run,
    units_in,
)

SEEDS = range(*map(int, os.environ.get("MIXTURE_SEEDS", "12").split(":")))
SAMPLING_SEEDS = range(*map(int, os.environ.get("SAMPLING_SEEDS", "8").split(":")))
QUICK_SEEDS = range(2)
PROMISES = []


def promise(function):
    PROMISES.append(function)
    return function


def names(case, *, streams):
    return [name for name, source in case.sources.items() if source.is_stream == streams]


def masked(samples, hidden):
    """Return the samples, with those of the `hidden` sources cut down to the source's name."""
    return [sample.source if sample.source in hidden else sample for sample in samples]


@promise
def batches_hold_the_rows_that_origin_names(case, runs, oracle):
    for sample in flat(each.samples() for each in runs) + flat(runs.held_out.values()):
        for row, values in sample.pieces:
            whole = oracle.values(sample.source, row)
            assert values in [whole[at : at + len(values)] for at in range(len(whole))]


@promise
def held_out_rows_are_evaluated_once(case, runs, oracle):
    for parent, source in case.parents.items():
        left, options = set(source.kept), ["val_split", "test_split"]
        own = [name for name in case.sources if parent_of(name) == parent]
        for option in options if source.is_stream else options[::-1]:
            samples = runs.held_out[option]
            rows = set().union(*(rows_in(samples, name) for name in own))
            assert len(rows) in oracle.held_out_counts(source, option, len(left)) and rows <= left
            for name in own:
                expected = oracle.units(name, rows.intersection(case.sources[name].kept))
                assert units_in(s for s in samples if s.source == name) == expected
            assert not source.is_stream or sorted(rows) == sorted(left)[: len(rows)]
            left -= rows
            if "hold_out_by" in source.options:
                assert not {row // 3 for row in rows} & {row // 3 for row in left}


@promise
def no_held_out_or_filtered_row_is_trained_on(case, runs, oracle):
    for each, name in product(runs, case.sources):
        assert rows_in(each.samples(), name) <= oracle.training_rows(name)


@promise
def a_transform_draws_anew_for_its_own_source(case, runs, oracle):
    for each, (name, source) in product(runs, case.sources.items()):
        samples = each.samples(source=name)
        is_noisy = bool(source.options.keys() & {"transform", "train_transform"})
        assert {bool(sample.noise) for sample in samples} <= {is_noisy}
        assert not is_noisy or len(set(samples)) == len(samples)
    for sample in flat(runs.held_out.values()):
        options = case.sources[sample.source].options
        assert bool(sample.noise) == bool(options.keys() & {"transform", "eval_transform"})


@promise
def each_source_gives_its_count(case, runs, oracle):
    data = case.module(runs.layout)
    for epoch in range(EPOCHS):
        assert Counter(data.preview(epoch).counts) == oracle.counts(epoch)
        assert Counter(s.source for s in runs.plain.samples(epoch)) == oracle.counts(epoch)


@promise
def a_stage_starts_at_its_sample(case, runs, oracle):
    for epoch in range(EPOCHS):
        sources = (sample.source for sample in runs.plain.samples(epoch))
        for counts in oracle.stages(epoch):
            assert Counter(islice(sources, counts.total())) == counts


@promise
def only_short_last_batches_are_left_out(case, runs, oracle):
    data = case.module(runs.layout)
    most = max(map(case.smallest_batch, case.layouts)) - 1
    for epoch in range(EPOCHS):
        sizes = sorted(len(step.samples) for step in runs.unbroken.steps if step.epoch == epoch)
        assert sizes == oracle.batch_sizes(epoch, runs.layout)
        assert len(sizes) == data.preview(epoch, runs.layout.ranks).steps
        counts = Counter(sample.source for sample in runs.moved.samples(epoch))
        assert counts <= oracle.counts(epoch)
        assert (oracle.counts(epoch) - counts).total() <= most * len(oracle.lengths_to_cut(epoch))


@promise
def ranks_share_a_step_evenly(case, runs, oracle):
    """That the ranks ran equally many steps has been checked by `run`."""
    for step in flat(each.steps for each in runs):
        sizes = [len(samples) for samples in step.by_rank]
        # With a stream, a later layout shares out a short batch as the first one did.
        is_short = (len(sizes), sum(sizes) / len(sizes)) not in [each[:2] for each in case.layouts]
        if step in runs.unbroken.steps or not (is_short and names(case, streams=True)):
            assert min(sizes) >= max(max(sizes) - 1, 1)
        assert not case.is_per_source or len({sample.source for sample in step.samples}) == 1


@promise
def no_row_repeats_in_an_epoch_until_its_source_is_used_up(case, runs, oracle):
    for name, epoch in product(names(case, streams=False), range(EPOCHS)):
        samples, size = runs.plain.samples(epoch, name), oracle.size(name)
        everything = oracle.units(name, oracle.training_rows(name))
        tail = everything.total() % MAX_LENGTH if case.packing == "concat" else 0
        for one_pass in (samples[at : at + size] for at in range(0, len(samples), size)):
            assert units_in(one_pass) <= everything
            assert len(one_pass) < size or (everything - units_in(one_pass)).total() == tail


@promise
def rotate_draws_all_rows_equally_often(case, runs, oracle):
    for name in names(case, streams=False):
        if case.sources[name].options["resample"] == "rotate" and case.packing in (None, "none"):
            drawn = oracle.units(name, oracle.training_rows(name))
            for epoch in range(EPOCHS):
                drawn += units_in(runs.plain.samples(epoch, name))
                assert max(drawn.values()) - min(drawn.values()) <= 1


@promise
def one_lane_gives_whole_passes(case, runs, oracle):
    for name in names(case, streams=True):
        everything = oracle.units(name, oracle.training_rows(name))
        units = flat(sample.units for sample in runs.plain.samples(source=name))
        for at in range(0, len(units), len(everything)):
            assert Counter(units[at : at + len(everything)]) <= everything


@promise
def ranks_and_workers_do_not_change_a_global_batch(case, runs, oracle):
    ranks, batch_size, _ = runs.layout
    alone = run(case, [Layout(batch_size=ranks * batch_size)]).steps
    expected = [step for step in alone if len(step.samples) >= ranks]
    # A batch that is left out takes no rows from a stream, so the stream's later rows move up.
    hidden = names(case, streams=True) if expected != alone else case.with_lanes(runs.layout)
    for step, other in zip(runs.unbroken.steps, expected, strict=True):
        assert masked(step.samples, hidden) == masked(other.samples, hidden)


@promise
def resumes_on_one_layout_equal_the_unbroken_run(case, runs, oracle):
    assert runs.chained.steps == runs.unbroken.steps


@promise
def any_layouts_keep_the_order_of_sized_sources(case, runs, oracle):
    streams = names(case, streams=True)
    for each, epoch in product([runs.unbroken, runs.moved], range(EPOCHS)):
        if not case.is_per_source:
            seen, whole = (masked(r.samples(epoch), streams) for r in (each, runs.plain))
            assert seen == whole[: len(seen)]
        for name in names(case, streams=False):
            whole = iter(runs.plain.samples(epoch, name))
            assert all(sample in whole for sample in each.samples(epoch, name))


@promise
def any_layouts_keep_the_order_of_one_lane(case, runs, oracle):
    for each in (runs.unbroken, runs.moved):
        for name in set(names(case, streams=True)) - case.with_lanes(each.layouts[0]):
            seen = each.samples(source=name)
            assert seen == runs.plain.samples(source=name)[: len(seen)]


@promise
def lanes_lose_and_repeat_nothing(case, runs, oracle):
    for each in (runs.unbroken, runs.moved):
        for name in case.with_lanes(each.layouts[0]):
            everything = oracle.units(name, oracle.training_rows(name))
            _, batches = resumed(case, Layout(batch_size=1), 0, each.states[-1], epochs=1000)
            later = (s for _, samples in batches for s in samples if s.source == name)
            rest, passes = finish_passes(later, each.states[-1], name)
            given = units_in(each.samples(source=name) + rest)
            assert given == {unit: passes * times for unit, times in everything.items()}


def check(case):
    print(case)
    runs = Runs(case)
    oracle = Oracle(case, runs.held_out)
    for function in PROMISES:
        function(case, runs, oracle)


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=() if s in QUICK_SEEDS else pytest.mark.slow) for s in SEEDS]
)
def test_a_random_mixture_keeps_the_promises(seed, tmp_path):
    check(draw(seed, tmp_path))


@pytest.mark.slow
@pytest.mark.timeout(200)
@pytest.mark.parametrize("seed", SEEDS[::15])
def test_a_random_mixture_keeps_the_promises_on_real_ranks(seed, tmp_path):
    check(draw(seed, tmp_path, has_real_ranks=True))


def check_rule(case, step):
    def values_of(sample, column):
        row = sample.pieces[0][0]
        own = case.sources[sample.source].rows[row]
        return (parent_of(sample.source), row) if column == "row" else own[column]

    if columns := case.options.get("distinct_by"):
        columns = [columns] if isinstance(columns, str) else columns
        values = flat({values_of(sample, column) for column in columns} for sample in step.samples)
        assert len(values) == len(set(values))
    if "class_batches" in case.options:
        for samples in step.by_rank:
            assert set(Counter(values_of(sample, "group") for sample in samples).values()) == {2}


def check_sampling(case):
    print(case)
    runs, sized = Runs(case), names(case, streams=False)
    # The smallest batches meet any rule, and leave nothing out.
    has_classes, stages = "class_batches" in case.options, case.options.get("schedule", [])
    schedule = [stage | {"batch_size": None} for stage in stages if "weights" in stage]
    runs.plain = run(case, [Layout(batch_size=1 + has_classes)], drop_last=False, schedule=schedule)
    oracle = Oracle(case, runs.held_out)
    batches_hold_the_rows_that_origin_names(case, runs, oracle)
    no_held_out_or_filtered_row_is_trained_on(case, runs, oracle)
    ranks_share_a_step_evenly(case, runs, oracle)
    resumes_on_one_layout_equal_the_unbroken_run(case, runs, oracle)
    any_layouts_keep_the_order_of_one_lane(case, runs, oracle)
    for each in runs:
        for step in each.steps:
            check_rule(case, step)
        for name in sized:
            weights = case.sources[name].options.get("row_weights")
            assert not weights or all(weights[row] for row in rows_in(each.samples(), name))
    for each, epoch in product([runs.unbroken, runs.moved], range(EPOCHS)):
        given, whole = (
            Counter(sample for sample in r.samples(epoch) if sample.source in sized)
            for r in (each, runs.plain)
        )
        most = 18 if has_classes or case.options["drop_last"] else 4
        assert given <= whole
        assert (whole - given).total() <= most * (
            3 * len(case.sources) if case.is_per_source else 1
        )
    if len(sized) == len(case.sources):
        (data := case.module(runs.layout)).load_state_dict(runs.moved.states[0])
        for number, step in enumerate(runs.moved.steps):
            origin = data.origin_at_step(number)
            assert origin.rows == [row for sample in step.samples for row, _ in sample.pieces]


@pytest.mark.slow
@pytest.mark.timeout(200)
@pytest.mark.parametrize("seed", SAMPLING_SEEDS)
def test_random_weights_rules_and_batch_sizes_keep_the_promises(seed, tmp_path):
    check_sampling(draw(seed, tmp_path, may_stream=seed % 3 == 0, with_sampling=True))
