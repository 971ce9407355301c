"""The rows that a checkpoint held out stay held out, however the data changes."""

import json
import os
import random
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.mixture import recording

from support.changing import (
    KINDS,
    Model,
    evaluate,
    fit,
    module,
    picture,
    read,
    resume,
    row_of,
    stop,
    trainer,
    two_epochs,
    write,
)
from support.data import Numbers, flat, write_jsonl
from support.ranks import on_ranks

FILES = {"b": range(100, 130), "d": range(130, 160)}
ALL = set(range(100, 160))
EDITS = {
    "appended": FILES | {"d": range(130, 170)},
    "a file in front": FILES | {"a": range(160, 170)},
    "reversed": {"b": range(159, 99, -1)},
    "renamed": {"z": FILES["b"], "d": FILES["d"]},
    "removed": {"d": FILES["d"]},
}


def ids_in(files):
    return set(flat(files.values()))


def assert_keeps(sources, state, held, present):
    """Check that a resume validates on `held` and trains on the rest, and so does the next."""
    for on_mismatch in ("continue", "error"):
        data, loader = resume(sources, state, on_mismatch)
        state = loader.state_dict()
        assert sorted(read(data.val_dataloader())) == sorted(set(held) & present)
        assert two_epochs(loader) == present - set(held)
    return state


def test_another_source_on_demand_may_take_the_place_of_one():
    options = {"val_split": 5, "on_demand": True}
    _, _, state = stop({"old": write("parquet", FILES) | options})
    new = write("parquet", {"x": range(500, 540)}) | options
    data, loader = resume({"new": new}, state, "continue")
    held = set(read(data.val_dataloader()))
    assert len(held) == 5 and two_epochs(loader) == set(range(500, 540)) - held


@pytest.mark.mostly_slow
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_held_out_rows_are_found_after_an_edit(kind, edit):
    _, held, state = stop({"s": write(kind, FILES) | {"val_split": 0.2}})
    source = write(kind, EDITS[edit]) | {"val_split": 0.2}
    assert_keeps({"s": source}, state, held, ids_in(EDITS[edit]))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("edit", [None, "reversed", "appended"])
@pytest.mark.parametrize("kind", ["jsonl", "list"])
def test_a_renamed_source_keeps_its_rows(kind, edit):
    _, held, state = stop({"old": write(kind, FILES) | {"val_split": 0.2}})
    files = EDITS.get(edit, FILES)
    assert_keeps({"new": write(kind, files) | {"val_split": 0.2}}, state, held, ids_in(files))


@pytest.mark.parametrize("edit", ["a file in front", "renamed", "removed"])
@pytest.mark.parametrize("kind", ["parquet", "tokens"])
def test_on_demand_the_rows_are_found_by_their_files(kind, edit):
    options = {"val_split": 0.2, "on_demand": True}
    _, held, state = stop({"s": write(kind, FILES) | options})
    assert_keeps({"s": write(kind, EDITS[edit]) | options}, state, held, ids_in(EDITS[edit]))


@pytest.mark.parametrize("ways", [(False, True), (True, False)])
def test_the_rows_stay_when_on_demand_is_switched(ways):
    before, after = (write("parquet", FILES) | {"val_split": 0.2, "on_demand": way} for way in ways)
    _, held, state = stop({"s": before})
    assert_keeps({"s": after}, state, held, ALL)


@pytest.mark.parametrize(
    "options",
    [
        {"val_split": "train[80%:]", "split": "train[:80%]"},
        {"folds": 4, "fold": 1},
        {"val_split": 0.2, "stratify_by": "group"},
        {"val_split": 9, "map": lambda row: {"text": ""}, "partition_by": "__file__"},
    ],
    ids=["slices", "folds", "classes", "partitions"],
)
@pytest.mark.parametrize("edit", ["appended", "reversed"])
def test_any_rule_keeps_its_rows(options, edit):
    _, held, state = stop({"s": write("jsonl", FILES) | options})
    assert_keeps({"s": write("jsonl", EDITS[edit]) | options}, state, held, ids_in(EDITS[edit]))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"val_split": 0.5}, {}, "sources.s.val_split was 0.2, now 0.5"),
        ({}, {"split_seed": 1}, "split_seed was 0, now 1"),
    ],
)
def test_other_options_are_a_mismatch_and_keep_the_rows(change, options, message):
    source = write("jsonl", FILES) | {"val_split": 0.2}
    _, held, state = stop({"s": source})
    with pytest.raises(SamplingError, match=message):
        resume({"s": source | change}, state, "error", **options)
    data, loader = resume({"s": source | change}, state, **options)
    assert read(data.val_dataloader()) == held and two_epochs(loader) == ALL - set(held)


def test_limit_and_a_cap_keep_the_evaluated_rows():
    options = {"val_split": 10, "max_val_samples": 4, "limit": 30}
    _, evaluated, state = stop({"s": write("jsonl", FILES) | options})
    held = stop({"s": write("jsonl", FILES) | options | {"max_val_samples": None}})[1]
    source = write("jsonl", {"a": range(199, 99, -1)}) | options
    data, loader = resume({"s": source}, state)
    assert sorted(read(data.val_dataloader())) == sorted(evaluated)
    state, trained = loader.state_dict(), two_epochs(loader)
    assert len(trained) == 20 and not trained & set(held)
    assert two_epochs(resume({"s": source}, state, "error")[1]) == trained


def test_rows_that_leave_and_come_back_are_held_out_again():
    options = {"val_split": 0.2}
    _, held, state = stop({"s": write("jsonl", FILES) | options})
    state = resume({"s": write("jsonl", EDITS["removed"]) | options}, state)[1].state_dict()
    even = {"filter": lambda row: row["id"] % 2 == 0}
    state = resume({"s": write("jsonl", FILES) | options | even}, state)[1].state_dict()
    state = resume({"other": [row_of(1)] * 20}, state)[1].state_dict()
    assert_keeps({"s": write("jsonl", EDITS["reversed"]) | options}, state, held, ALL)


def test_rows_are_known_in_another_format_with_a_new_column():
    _, held, state = stop({"s": write("csv", FILES) | {"val_split": 0.2}})
    rows = [
        row_of(number) | {"group": float(number // 3), "new": 1} for number in range(170, 99, -1)
    ]
    source = {"path": write_jsonl("a.jsonl", rows), "val_split": 0.2}
    assert_keeps({"s": source}, state, held, set(range(100, 171)))


def test_of_equal_rows_as_many_are_held_out_as_before():
    def source(count):
        return {"dataset": [{"id": number % 3} for number in range(count, 0, -1)], "val_split": 6}

    _, held, state = stop({"s": source(30)})
    data, loader = resume({"s": source(37)}, state, "next_epoch")
    assert sorted(read(data.val_dataloader())) == sorted(held) and len(read(loader)) == 31


def test_a_bad_line_is_not_taken_for_the_row_that_holds_its_place():
    options = {"path": "a.jsonl", "val_split": 0.5, "max_bad_rows": 1}
    write_jsonl("a.jsonl", map(row_of, range(40)))
    _, held, state = stop({"s": options})
    write_jsonl("a.jsonl", map(row_of, held + sorted(set(range(40)) - set(held))))
    Path("a.jsonl").write_text("{oops\n" + Path("a.jsonl").read_text())
    assert_keeps({"s": options}, state, held, set(range(40)))


class Folder:
    """As torchvision's `ImageFolder` shows itself."""

    def __init__(self, numbers):
        self.samples = [(f"{place}.png", 0) for place in range(len(numbers))]
        self.numbers = dict(enumerate(numbers))
        for (path, _), number in zip(self.samples, numbers, strict=True):
            picture(number).save(path)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return {"id": self.numbers[index]}


def test_an_image_folder_of_torchvision_is_known_by_its_files():
    _, held, state = stop({"s": {"dataset": Folder(range(40)), "val_split": 0.2}})
    source = {"dataset": Folder(range(49, -1, -1)), "val_split": 0.2}
    assert_keeps({"s": source}, state, held, set(range(50)))


class Patients(Numbers):
    def __getitem__(self, index):
        return row_of(self.start + index)


@pytest.mark.parametrize("options", [{"val_split": 0.3}, {"val_split": 12}, {"folds": 3}])
@pytest.mark.parametrize("make", [Patients, lambda size: list(map(row_of, range(size)))])
def test_new_rows_follow_their_groups_and_new_groups_are_trained_on(make, options):
    options = options | {"hold_out_by": "group"}
    _, held, state = stop({"s": {"dataset": make(58), **options}})
    grown = [number for number in range(90) if number // 3 in {row // 3 for row in held}]
    assert_keeps({"s": {"dataset": make(90), **options}}, state, grown, set(range(90)))


def test_new_rows_that_meet_a_condition_are_held_out():
    options = {"val_split": {"by": "id", "from": 150}}
    state = stop({"s": write("jsonl", FILES) | options})[2]
    source = write("jsonl", {"a": range(169, 89, -1)}) | options
    assert_keeps({"s": source}, state, range(150, 170), set(range(90, 170)))


def test_files_that_trade_names_do_not_trade_sides():
    options = {"val_split": {"by": "__file__", "values": ["d.jsonl"]}}
    state = stop({"s": write("jsonl", FILES | {"e": range(160, 170)}) | options})[2]
    source = write("jsonl", {"b": FILES["d"], "d": FILES["b"], "e": range(160, 170)}) | options
    data, loader = resume({"s": source}, state)
    assert read(data.val_dataloader()) == list(FILES["d"]) and not two_epochs(loader) & set(
        FILES["d"]
    )


def named_splits(train, validation):
    (
        write_jsonl("train.jsonl", map(row_of, train)),
        write_jsonl("dev.jsonl", map(row_of, validation)),
    )
    return {"s": {"path": {"train": "train.jsonl", "dev": "dev.jsonl"}, "val_split": "dev"}}


def test_named_splits_that_were_divided_anew_leak_no_row():
    state = stop(named_splits(range(40), range(40, 50)))[2]
    data, loader = resume(named_splits([*range(5, 45)], [*range(5), *range(45, 50)]), state)
    assert read(data.val_dataloader()) == list(range(45, 50))
    assert two_epochs(loader) == set(range(5, 40))


def test_named_splits_that_have_only_grown_are_taken_as_they_are():
    state = stop(named_splits(range(40), range(40, 50)))[2]
    data, _ = resume(named_splits([*range(40), 60], range(40, 55)), state)
    assert read(data.val_dataloader()) == list(range(40, 55))


def test_a_stream_that_grows_at_its_end_keeps_its_first_rows():
    options = {"val_split": 6, "streaming": True, "max_samples": 64}
    _, held, state = stop({"old": write("jsonl", FILES) | options})
    source = write("jsonl", {"b": range(100, 140), "d": range(140, 170)}) | options
    assert_keeps({"new": source | {"val_split": 9}}, state, held, set(range(100, 170)))


STREAM = {"streaming": True, "max_samples": 40, "val_split": 5}
ON_DEMAND = {"on_demand": True, "val_split": 5}
SHARE = {"val_split": 0.2}


def sliced(percent):
    return {"split": f"train[:{percent}%]", "val_split": f"train[{percent}%:]"}


def views(bound):
    files = write("jsonl", FILES)
    return {
        "s": files | {"filter": lambda row: row["id"] < bound},
        "b": files | {"filter": lambda row: row["id"] >= bound, "split": None},
    }


def other_rows_of_the_groups():
    return {"dataset": [row_of(number) | {"id": number + 1000} for number in sorted(ALL)]}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (
            lambda: {"s": {"dataset": Numbers(50), **SHARE}},
            lambda: {"s": {"dataset": Numbers(51), **SHARE}},
            "51 rows where it had 50, and the rows of a custom dataset cannot be recognised",
        ),
        (
            lambda: {"s": {"dataset": Numbers(50), **SHARE}},
            lambda: {"renamed": {"dataset": Numbers(51), **SHARE}},
            "custom dataset",
        ),
        (
            lambda: {"s": write("jsonl", FILES) | STREAM},
            lambda: {"s": write("jsonl", EDITS["a file in front"]) | STREAM},
            "a.jsonl is new, and a stream can hold out only its first rows",
        ),
        (
            lambda: {"s": write("parquet", FILES) | ON_DEMAND},
            lambda: {"s": write("parquet", EDITS["appended"]) | ON_DEMAND},
            "d.parquet has changed, and on demand a row is known only by its file",
        ),
        (
            lambda: {"s": write("jsonl", FILES) | SHARE},
            lambda: {"s": write("jsonl", {"b": range(500, 560)}) | SHARE},
            "hardly any of its rows are as they were",
        ),
        (
            lambda: {"s": write("jsonl", FILES)},
            lambda: {"s": write("jsonl", FILES) | SHARE},
            "this split gave it no val rows",
        ),
        (
            lambda: {"s": write("jsonl", FILES)},
            lambda: {"renamed": write("jsonl", EDITS["reversed"]) | SHARE},
            "gave it no val rows",
        ),
        (
            lambda: {"s": write("jsonl", FILES) | SHARE},
            lambda: {"s": write("jsonl", FILES) | {"val_split": 9, "hold_out_by": "group"}},
            "hold_out_by was None, now group",
        ),
        (
            lambda: {"s": write("jsonl", FILES) | {"val_split": {"by": "id", "from": 150}}},
            lambda: {"s": write("jsonl", FILES) | {"val_split": {"by": "id", "from": 140}}},
            "it held out {by: id, from: 150}",
        ),
        (
            lambda: {"s": write("jsonl", FILES)},
            lambda: {"s": "set", "b": {"path": "set/d.jsonl", "split": None}},
            "30 of them are training rows of s",
        ),
        (
            lambda: {"s": write("jsonl", FILES)},
            lambda: {"s": "set/b.jsonl", "b": {"path": "set/d.jsonl", "split": None}},
            "some are rows of its sources.s",
        ),
        *(
            (
                lambda kind=kind: {"s": write(kind, FILES) | sliced(80)},
                lambda kind=kind: {"s": write(kind, FILES) | sliced(78)},
                "rows of its sources.s",
            )
            for kind in ("jsonl", "list")
        ),
        (
            lambda: {"s": write("jsonl", FILES) | sliced(80)},
            lambda: {"s": write("jsonl", EDITS["appended"]) | sliced(65)},
            "rows of its sources.s",
        ),
        (
            lambda: {"s": write("jsonl", FILES) | SHARE},
            lambda: {"s": write("jsonl", FILES) | sliced(90)},
            "rows of its sources.s",
        ),
        (lambda: views(150), lambda: views(149), "rows of its sources.s"),
        (
            lambda: {"s": write("jsonl", FILES) | SHARE},
            lambda: named_splits(range(100, 159), [159]),
            "rows may have left the training split",
        ),
        (
            lambda: named_splits(range(400), range(400, 410)),
            lambda: named_splits(range(400), [*range(400, 415), 7]),
            "rows of its sources.s",
        ),
        (
            lambda: {"s": write("jsonl", FILES)},
            lambda: {"s": "set", "all": write("csv", {"a": range(200, 90, -1)}, "all") | SHARE},
            "rows of its sources.s",
        ),
        (
            lambda: {"s": write("jsonl", FILES) | SHARE | {"hold_out_by": "group"}},
            lambda: {"t": other_rows_of_the_groups() | {"val_split": 0.6, "hold_out_by": "group"}},
            "sources.s may have had some of these groups",
        ),
    ],
)
def test_rows_that_cannot_be_found_or_were_trained_on_are_refused(before, after, reason):
    state = stop(before())[2]
    sources = after()
    for on_mismatch in ("error", "continue", "next_epoch"):
        with pytest.raises(SamplingError, match=f"val_split: .*{reason}.*hold_out_by"):
            resume(sources, state, on_mismatch)


def test_a_slice_may_take_rows_that_were_never_trained_on():
    source = write("jsonl", FILES) | {"split": "train[:30]", "val_split": "train[30:40]"}
    state = stop({"s": source})[2]
    data, _ = resume({"s": source | {"val_split": "train[35:]"}}, state, "error")
    assert read(data.val_dataloader()) == list(range(135, 160))


def test_a_new_test_table_may_repeat_rows_as_the_training_table_does():
    rows = [{"id": number % 40} for number in range(200)]
    state = stop({"s": rows})[2]
    data, _ = resume({"s": rows, "b": {"dataset": rows[:50], "split": None}}, state, "error")
    assert len(read(data.val_dataloader())) == 50


@pytest.mark.parametrize(
    "make",
    [row_of, lambda number: {"text": f"Row {number}"}, lambda number: (number, number % 3)],
    ids=["table", "one column", "tuple"],
)
def test_one_copy_among_many_new_rows_is_found(make):
    trained = list(map(make, range(1000)))
    state = module({"s": trained}).train_dataloader().state_dict()
    new = list(map(make, range(1000, 3000)))
    resume({"s": trained, "b": {"dataset": new, "split": None}}, state, "error")
    with pytest.raises(SamplingError, match="rows of its sources.s.*duplicates: keep"):
        resume(
            {"s": trained, "b": {"dataset": [*new[:9], trained[1], *new[9:]], "split": None}}, state
        )


def test_a_few_repeats_in_a_table_explain_a_few_copies_and_not_many():
    trained = [row_of(number % 990) for number in range(1000)]
    state = stop({"s": trained})[2]

    def add(copies):
        rows = list(map(row_of, [*range(2000, 2300), 2000, *range(copies)]))
        return resume({"s": trained, "b": {"dataset": rows, "split": None}}, state, "error")

    assert len(read(add(5)[0].val_dataloader())) == 306
    with pytest.raises(SamplingError, match="rows of its sources.s"):
        add(25)


def test_a_copy_of_a_trained_picture_is_scored_only_under_duplicates_keep():
    trained = write("pictures", FILES)
    state = stop({"s": trained})[2]
    benchmark = write("pictures", {"a": [*range(30), 117]}, "new") | {"split": None}
    with pytest.raises(SamplingError, match="rows of its sources.s.*duplicates: keep"):
        resume({"s": trained, "b": benchmark}, state)
    data, _ = resume({"s": trained, "b": benchmark}, state, duplicates="keep")
    assert len(read(data.val_dataloader())) == 31


def test_the_order_of_a_conditions_values_is_no_change():
    source = write("jsonl", FILES)
    _, held, state = stop({"s": source | {"val_split": {"by": "id", "values": [103, 104]}}})
    data, _ = resume(
        {"s": source | {"val_split": {"by": "id", "values": [104, 103]}}}, state, "error"
    )
    assert read(data.val_dataloader()) == held


def test_pandas_row_numbers_are_no_part_of_a_row_and_lost_rows_are_counted():
    frame, sources = pd.DataFrame(map(row_of, range(100))), {"s": {"path": "a.csv"} | SHARE}
    frame.to_csv("a.csv")
    _, held, state = stop(sources)
    frame[frame.id != min(held)].reset_index(drop=True).to_csv("a.csv")
    data, _ = resume(sources, state)
    with pytest.warns(UserWarning, match="1 val rows .* removed or edited, and 19 are evaluated"):
        assert sorted(read(data.val_dataloader())) == sorted(held)[1:]


def test_a_hold_out_that_is_too_large_to_list_needs_unchanged_data(monkeypatch):
    monkeypatch.setattr(recording, "MOST_LISTED_ROWS", 5)
    monkeypatch.setattr(recording, "_SAMPLED_ROWS", 4)
    _, held, state = stop({"s": write("jsonl", FILES) | SHARE})
    assert_keeps({"renamed": write("jsonl", FILES) | SHARE}, state, held, ALL)
    with pytest.raises(SamplingError, match="too many for a checkpoint to list.*hold_out_by"):
        resume({"s": write("jsonl", EDITS["appended"]) | SHARE}, state)


def test_a_new_source_holds_out_what_it_would_in_a_fresh_run():
    state = stop({"gone": write("jsonl", FILES) | SHARE})[2]
    new = {"new": write("jsonl", {"a": range(500, 560)}) | SHARE}
    assert_keeps(new, state, stop(new)[1], set(range(500, 560)))


def test_a_hold_out_that_is_turned_off_is_trained_on():
    source = write("jsonl", FILES)
    assert two_epochs(resume({"s": source}, stop({"s": source | SHARE})[2])[1]) == ALL


def test_the_state_grows_with_the_held_out_rows_and_not_with_the_source():
    def size(rows, held):
        source = {"dataset": list(map(row_of, range(rows))), "val_split": held}
        return len(json.dumps(stop({"s": source})[2]))

    assert (
        size(50_000, 100) < 1.2 * size(500, 100) and size(50_000, 10_100) < size(500, 100) + 140_000
    )


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_validation_loader_that_was_made_before_the_resume_follows_it(options):
    _, held, state = stop({"s": write("jsonl", FILES) | SHARE})
    source = write("jsonl", EDITS["reversed"]) | SHARE
    data = module({"s": source}, on_mismatch="continue", **options)
    training, validation = data.train_dataloader(), data.val_dataloader()
    assert sorted(read(validation)) != sorted(held)
    with pytest.warns(UserWarning, match="The mixture changed"):
        training.load_state_dict(state)
    assert sorted(read(validation)) == sorted(held)


BOTH = {"val_split": 10, "test_split": 10}


@pytest.mark.slow
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_trainer_evaluates_the_checkpoints_rows(weights_only):
    data = module({"s": write("jsonl", FILES) | BOTH})
    model = fit(data, weights_only=weights_only)
    tested = sorted(ALL - {*model.trained, *model.evaluated})
    assert evaluate(data) == tested
    changed = module({"renamed": write("jsonl", {"a": range(170, 99, -1)}) | BOTH})
    fresh = read(changed.train_dataloader())
    assert evaluate(changed) == evaluate(changed, "predict") == tested
    assert evaluate(changed, "validate") == sorted(model.evaluated)
    # The model still has the checkpoint's weights, and the module's own run is as it was.
    assert evaluate(changed, ckpt_path=None) == tested
    assert read(changed.train_dataloader()) == fresh


@pytest.mark.slow
def test_only_the_role_that_is_evaluated_is_refused():
    source = write("jsonl", FILES) | {"val_split": 10}
    model = fit(module({"s": source}))
    with pytest.warns(UserWarning, match="val_split was 10, now 20. The rows that the checkpoint"):
        data = module({"s": source | {"val_split": 20, "test_split": 5}})
        assert evaluate(data, "validate") == sorted(model.evaluated)
    with pytest.raises(SamplingError, match="test_split: would evaluate rows .* trained on"):
        evaluate(data)


@pytest.mark.slow
def test_a_bare_loader_with_other_rows_than_the_checkpoints_is_refused():
    def validate(files):
        loader = module({"s": write("jsonl", files) | SHARE}).val_dataloader()
        trainer().validate(model := Model(), loader, ckpt_path="a.ckpt", verbose=False)
        return model.evaluated

    held = fit(module({"s": write("jsonl", FILES) | SHARE})).evaluated
    assert validate({"moved": range(100, 160)}) == held
    with pytest.raises(SamplingError, match="held out other val rows .* datamodule="):
        validate(EDITS["appended"])


@pytest.mark.slow
def test_a_subclass_with_another_name_gets_the_checkpoints_rows():
    class Renamed(SamplingDataModule):
        pass

    model = fit(module({"s": write("jsonl", FILES) | SHARE}))
    data = Renamed({"s": write("jsonl", EDITS["reversed"]) | SHARE}, 4, collate_fn=list)
    assert evaluate(data, "validate") == sorted(model.evaluated)


@pytest.mark.slow
def test_a_checkpoint_without_our_state_is_evaluated_by_the_config():
    data = module({"s": write("jsonl", FILES) | BOTH})
    fit(data)
    torch.save({k: v for k, v in torch.load("a.ckpt").items() if "Sampling" not in k}, "a.ckpt")
    with pytest.warns(UserWarning, match="test_split: .* cannot be checked"):
        assert evaluate(data) == read(data.test_dataloader())


@pytest.mark.slow
def test_a_second_module_on_one_trainer_keeps_the_rows_unless_it_asks_for_others():
    running, model = trainer(max_epochs=1), Model()
    running.fit(model, module({"s": write("jsonl", FILES) | {"folds": 3}}))
    held = sorted(model.evaluated)
    for fold, is_kept in (0, True), (1, False):
        running.fit_loop.max_epochs += 1
        model.evaluated.clear()
        running.fit(
            model, module({"s": write("jsonl", EDITS["reversed"]) | {"folds": 3, "fold": fold}})
        )
        assert (sorted(model.evaluated) == held) == is_kept


def go_on_with_two_ranks(folder):
    os.chdir(folder)
    data = module({"s": {"path": "set", **SHARE}}, on_mismatch="continue", num_workers=1)
    model = Model()
    trainer(max_epochs=2, devices=2, strategy="ddp").fit(model, data, ckpt_path="a.ckpt")
    return model.trained, model.evaluated


@pytest.mark.slow
def test_two_ranks_with_workers_go_on_under_changed_data():
    held = set(fit(module({"s": write("jsonl", FILES) | SHARE})).evaluated)
    write("jsonl", {"a": range(171, 99, -1)})
    trained, evaluated = map(
        flat, zip(*on_ranks(2, go_on_with_two_ranks, os.getcwd()), strict=True)
    )
    assert sorted(evaluated) == sorted(held) and set(trained) == set(range(100, 172)) - held


def edit_at_random(rng, files, fresh_ids):
    """Return the files after one edit, such as new rows, a shuffle or a rename."""
    files, name = {name: list(ids) for name, ids in files.items()}, rng.choice(sorted(files))
    new_name, new_ids = (
        f"f{rng.randrange(10**6)}",
        [next(fresh_ids) for _ in range(rng.randint(1, 12))],
    )
    edit = rng.choice(["append", "prepend", "add", "shuffle", "rename", "remove", "thin", "deal"])
    if edit in ("append", "prepend"):
        files[name] = files[name] + new_ids if edit == "append" else new_ids + files[name]
    elif edit == "add":
        files[new_name] = new_ids
    elif edit == "shuffle":
        rng.shuffle(files[name])
    elif edit == "rename":
        files[new_name] = files.pop(name)
    elif edit == "remove" and len(files) > 2:
        del files[name]
    elif edit == "thin":
        files[name] = files[name][:1] + [row for row in files[name][1:] if rng.random() < 0.8]
    elif edit == "deal":
        rows = rng.sample(flat(files.values()), sum(map(len, files.values())))
        files = {name: rows[number :: len(files)] for number, name in enumerate(files)}
    return files


def draw_options(rng, kind):
    options = rng.choice(
        [
            {"val_split": 0.2},
            {"val_split": 7, "test_split": 5},
            {"val_split": 0.2, "test_split": 0.1, "max_val_samples": 5},
            {"folds": 4, "fold": 2},
            {"val_split": 9, "limit": 50},
            {"split": "train[:75%]", "val_split": "train[75%:]"},
            {"val_split": 0.25, "hold_out_by": "group"},
            {"val_split": 12, "test_split": 6, "hold_out_by": "group"},
            {"val_split": {"by": "id", "from": 110, "to": 125}, "test_split": 4},
            {"val_split": 8, "filter": lambda row: row["id"] % 7},
            {"val_split": 6, "streaming": True, "max_samples": 200},
        ]
    )
    needs_columns = (
        bool(options.keys() & {"hold_out_by", "filter"}) or type(options.get("val_split")) is dict
    )
    if (needs_columns and kind in ("pictures", "tokens")) or (
        "streaming" in options and kind != "jsonl"
    ):
        return {"val_split": 0.2}
    can_be_on_demand = kind == "parquet" and "filter" not in options
    return options | {"on_demand": can_be_on_demand and rng.random() < 0.4}


@pytest.mark.mostly_slow
@pytest.mark.filterwarnings("ignore:The mixture changed")
@pytest.mark.parametrize("seed", range(int(os.environ.get("EDIT_SEEDS", 40))))
def test_random_edits_never_leak_a_row(seed):
    rng, fresh_ids = random.Random(seed), iter(range(200, 10**4))
    kind, name, state = rng.choice([*KINDS, "jsonl", "parquet"]), "s", None
    files = {"f2": range(100, 125), "f4": range(125, 150), "f6": range(150, 180)}
    options, trained, held = draw_options(rng, kind), set(), {}
    has_twin = kind == "jsonl" and "streaming" not in options and rng.random() < 0.5
    for _ in range(4):
        sources = {name: write(kind, files) | options}
        if has_twin:
            sources["twin"] = {"path": "set", "test_split": 3}
        data = module(sources, on_mismatch=rng.choice(["continue", "next_epoch"]))
        if type(options.get("val_split")) is dict and ids_in(files).isdisjoint(range(110, 125)):
            with pytest.raises(SamplingError, match="no row meets"):
                data.train_dataloader()
            return
        loader = data.train_dataloader()
        try:
            if state:
                loader.load_state_dict(state)
        except SamplingError as error:
            is_unknown = options.get("streaming") or options.get("on_demand")
            assert "hold_out_by" in str(error)
            assert is_unknown or held["val"].isdisjoint(ids_in(files))
            return
        present = ids_in(files)
        for role in ("val", "test"):
            now = set(read(getattr(data, f"{role}_dataloader")()))
            before = held.setdefault(role, now) & present
            may_grow = "hold_out_by" in options or type(options.get("val_split")) is dict
            assert now >= before if may_grow else now == before
            held[role] |= now
        trained |= two_epochs(loader)
        assert not trained & (held["val"] | held["test"])
        if not options.keys() & {"limit", "filter", "max_val_samples"} and not has_twin:
            is_cut_by_datasets = kind == "pictures" and "split" in options
            assert is_cut_by_datasets or present <= trained | held["val"] | held["test"]
        read(loader, rng.randrange(4))
        state = loader.state_dict()
        for _ in range(rng.randint(0, 2)):
            files = edit_at_random(rng, files, fresh_ids)
        name = rng.choice([name, name, name + "x"])
