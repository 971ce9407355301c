"""A checkpoint of the second release keeps that release's rows, and stops where they may move."""

import json
from functools import partial

import pytest
import torch

from lightning_sampling import SamplingError

from support.changing import evaluate, fit, module, read, resume, two_epochs, write
from support.data import ROOT
from support.release_2_hold_outs import (
    FILES,
    HOLD_OUTS,
    RUNS,
    classes,
    duplicates,
    go_on,
    two_views,
)

RECORDED = json.loads((ROOT / "tests/fixtures/release_2/hold_outs.json").read_text())
GROWN = {"0": range(60, 70)} | FILES


@pytest.mark.parametrize("name", RUNS)
def test_a_run_keeps_its_samples_through_later_saves(name):
    make, recorded = RUNS[name], RECORDED[name]
    make = partial(make, duplicates="keep") if name == "two_views" else make
    first, validation, state = go_on(make(), recorded["state"], 3)
    rest, later_validation, _ = go_on(make(), json.loads(json.dumps(state)))
    assert first + rest == recorded["rest"]
    assert validation == later_validation == recorded["validation"]
    assert go_on(make(), {})[0][2:] != recorded["rest"]


def test_a_run_that_leaks_between_its_sources_stops_also_after_a_later_save():
    state = RECORDED["two_views"]["state"]
    for saved in state, go_on(two_views(duplicates="keep"), state, 1)[2]:
        with pytest.raises(SamplingError, match="that y has trained on.*duplicates: keep"):
            go_on(two_views(), saved)


def test_duplicates_are_dropped_if_the_option_says_so():
    trained, held, _ = go_on(duplicates(duplicates="drop"), RECORDED["duplicates"]["state"])
    assert not any(row in held[0] for batch in trained for row in batch)


@pytest.mark.filterwarnings("ignore:The mixture changed")
def test_a_source_with_classes_that_has_changed_needs_their_order():
    state = RECORDED["classes"]["state"]
    with pytest.raises(SamplingError, match="sources.x: has changed.* in classes"):
        go_on(classes("ant", on_mismatch="continue"), state)
    names = ["elk", "dog", "cat", "pear", "fig", "ant"]
    go_on(data := classes("ant", on_mismatch="continue", classes=names), state)
    assert data.class_names() == names


@pytest.mark.parametrize("has_digests", [True, False])
@pytest.mark.parametrize("name", HOLD_OUTS)
def test_changed_data_stops_unless_a_hash_chose_the_groups(name, has_digests):
    state, held = RECORDED[name]["state"], RECORDED[name]["validation"]
    state = {key: state[key] for key in state if has_digests or key != "held_out"}
    data, _ = resume({"s": write("jsonl", FILES, "moved") | HOLD_OUTS[name]}, state, "error")
    assert sorted(read(data.val_dataloader())) == held
    sources = {"s": write("jsonl", GROWN) | HOLD_OUTS[name]}
    if name == "hash":
        data, loader = resume(sources, state)
        assert set(read(data.val_dataloader())) & set(range(60)) == set(held)
        assert not two_epochs(loader) & set(held)
    else:
        with pytest.raises(SamplingError, match="an earlier release saved only.*hold_out_by"):
            resume(sources, state)


def test_adding_hold_out_by_afterwards_does_not_help():
    source = write("jsonl", GROWN) | HOLD_OUTS["share"] | {"hold_out_by": "id"}
    with pytest.raises(SamplingError, match="start a run with hold_out_by"):
        resume({"s": source}, RECORDED["share"]["state"])


@pytest.mark.slow
def test_a_trainer_evaluates_unchanged_data_and_refuses_any_other():
    def data(files, name="s"):
        return module({name: write("jsonl", files) | HOLD_OUTS["share"]})

    fit(data(FILES))
    torch.save(torch.load("a.ckpt") | {"SamplingDataModule": RECORDED["share"]["state"]}, "a.ckpt")
    assert evaluate(data(FILES), "validate") == RECORDED["share"]["validation"]
    for files, name in (GROWN, "s"), ({"a": range(59, -1, -1)}, "s"), (FILES, "renamed"):
        with pytest.raises(SamplingError, match="hold_out_by"):
            evaluate(data(files, name), "validate")
