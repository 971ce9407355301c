"""The order, states and checkpoints of the second release, commit 5042834. They never change."""

import json

import pytest
import torch

from lightning_sampling import SamplingError

from support import release_2_rare as rare
from support.data import ROOT, numbered
from support.release_2 import FITS, OPTIONS, STAGES, checkpoint, resume_fits, run_stage, write_data
from support.training import Recorder, fit

pytestmark = pytest.mark.slow

FOLDER = ROOT / "tests/fixtures/release_2"
RECORDED = json.loads((FOLDER / "runs.json").read_text())
RARE = json.loads((FOLDER / "rare.json").read_text())


def check_stage(names, number, states):
    found = run_stage(names, number, states)
    for name in names:
        # On one rank that release dealt this stream's lanes anew, where they are now kept.
        is_dealt_anew = name == "a reweighted stream" and STAGES[number][0] == 1
        for key in ["validation"] if is_dealt_anew else ["batches", "validation"]:
            expected = [of_rank[key] for of_rank in RECORDED[f"{name}/{number}"]]
            assert [of_rank[key] for of_rank in found[name]] == expected, (name, number, key)
    return {name: found[name][0]["state"] for name in names}


def test_states_and_checkpoints_of_format_2_are_among_the_fixtures():
    for name in ("a reweighted stream", "a budget"):
        assert RECORDED[f"{name}/0"][0]["state"]["version"] == 2
        assert torch.load(checkpoint(FOLDER, name))["SamplingDataModule"]["version"] == 2


@pytest.mark.parametrize("number", range(1, len(STAGES)))
def test_each_recorded_state_leads_to_the_recorded_batches(number):
    write_data()
    states = {name: RECORDED[f"{name}/{number - 1}"][0]["state"] for name in OPTIONS}
    check_stage(list(OPTIONS), number, states)


def test_a_fresh_run_has_the_recorded_order_through_its_own_states():
    write_data()
    # That release carried no remainder from one reweight to the next.
    names = [name for name in OPTIONS if name != "frequent reweighting"]
    # On demand it held out whole blocks, as only a run that began on it still does.
    states = check_stage([name for name in names if name != "Parquet on demand"], 0, {})
    states["Parquet on demand"] = RECORDED["Parquet on demand/0"][0]["state"]
    for number in range(1, len(STAGES)):
        states = check_stage(names, number, states)


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_recorded_checkpoint_resumes_with_the_recorded_steps(ranks):
    write_data()
    found, name = resume_fits(FOLDER, ranks), "a reweighted stream"
    expected = {name: RECORDED[f"{name}/fit on {ranks}"] for name in FITS}
    if ranks == 1:
        # The lanes are kept, so one rank gives what the release gave on the two that saved.
        on_two = zip(*RECORDED[f"{name}/fit on 2"], strict=True)
        expected[name] = [first["values"] + second["values"] for first, second in on_two]
        found[name] = [step["values"] for step in found[name][0]]
    assert found == expected


def test_a_plateau_step_that_a_release_left_due_is_taken_on_resume():
    class Plateau(Recorder):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            scheduler = {"scheduler": self.plateau, "monitor": "watched", "strict": False}
            return {"optimizer": optimizer, "lr_scheduler": scheduler}

    fit(numbered({"a": 4}), Plateau(), max_epochs=1).trainer.save_checkpoint("a.ckpt")
    saved = torch.load("a.ckpt")
    state = saved["SamplingDataModule"]
    state.pop("due", None), state.pop("monitored", None)
    state["plateau"] = {"watched": 0.25}
    torch.save(saved, "a.ckpt")
    assert fit(numbered({"a": 4}), Plateau(), "a.ckpt", max_epochs=2).plateau.best == 0.25


@pytest.mark.filterwarnings("ignore:.*bad row")
def test_a_stream_keeps_the_releases_replacements_through_later_saves():
    rare.write_data()
    recorded = RARE["bad neighbours"]
    first, state = rare.go_on(rare.with_bad_neighbours(), recorded["state"], 5)
    assert first + rare.go_on(rare.with_bad_neighbours(), state)[0] == recorded["rest"]


@pytest.mark.filterwarnings("ignore:.*bad row")
def test_a_stream_whose_bad_cells_would_now_be_read_stops_and_names_the_type_to_keep():
    rare.write_data()
    recorded = RARE["a late float"]
    with pytest.raises(SamplingError, match=r"column 'x' of .*late.csv.*load.dtype: \{x: int\}"):
        rare.go_on(rare.with_a_late_float(), recorded["state"])
    rest, _ = rare.go_on(rare.with_a_late_float(dtype={"x": "int"}), recorded["state"])
    assert rare.ends_of(rest) == recorded["rest"]


def test_steps_after_two_resumes_that_undid_each_other_are_refused_and_the_run_goes_on():
    recorded, data = RARE["a source gone and back"], rare.bucketed("abc")
    assert rare.go_on(data, recorded["state"])[0] == recorded["rest"]
    for step, entries in enumerate(recorded["past"] + recorded["rest"]):
        if 3 <= step < len(recorded["past"]):
            with pytest.raises(SamplingError, match="cannot be looked up"):
                data.origin_at_step(step)
        else:
            origin = data.origin_at_step(step)
            assert list(map(list, zip(origin.sources, origin.rows, strict=True))) == entries
