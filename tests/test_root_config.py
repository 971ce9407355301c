"""The preview and prepare commands on the root config of a user's own Hydra project."""

import json
from pathlib import Path

import pytest

from lightning_sampling import SamplingDataModule, SamplingError, prepare, preview

from support.data import write_jsonl

ROOT_CONFIG = """
defaults: [{data: sampling}, {trainer: default}, _self_, {override data/sources: [code]}]
seed: 7
epoch: 100
format: jpeg
data: {batch_size: 2}
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_project(folder="conf", name="train"):
    """Its groups have the names of ours, and its root has keys that mean other things to us."""
    write(f"{folder}/{name}.yaml", ROOT_CONFIG)
    write(f"{folder}/trainer/default.yaml", "devices: 2")
    write(f"{folder}/data/sources/code.yaml", "code: {path: rows.jsonl, fraction: 0.5}")
    write_jsonl("rows.jsonl", [{"x": n} for n in range(40)])


@pytest.mark.parametrize(
    ("folder", "name", "flags"),
    [
        ("conf", "train", ["--config-name", "train"]),
        ("configs", "config", ["-cn", "config.yaml"]),
        (".", "train", ["--config-name=train"]),
        ("mine", "config", ["--config-path", "mine"]),
        ("mine", "train", ["--config-dir", "mine", "--config-name", "train"]),
    ],
)
def test_the_users_root_and_groups_are_shown(command, folder, name, flags):
    write_project(folder, name)
    before = set(Path().iterdir())
    title = "Epoch 0: 20 samples in 5 steps on 2 ranks, batch size 2, seed 7\n"
    assert command(preview, *flags).startswith(title)
    assert "train 40" in command(prepare, *flags)
    assert set(Path().iterdir()) - before == {Path(".cache")}


def test_the_previews_arguments_and_the_users_overrides_both_apply(command):
    write_project()
    overrides = "epoch=3", "+world_size=1", "format=json", "data.sources.code.fraction=0.25"
    shown = json.loads(command(preview, *overrides, "-cn", "train"))
    assert (shown["epoch"], shown["steps"], shown["counts"]) == (3, 5, {"code": 10})
    swept = command(preview, "-cn", "train", "-m", "epoch=1,2")
    assert "Epoch 1: " in swept and "Epoch 2: " in swept
    assert "step 1, world size 2" in command(preview, "-cn", "train", "step=1")


def test_a_root_with_no_seed_trainer_or_target(command):
    write("conf/app.yaml", "data: {sources: {s: {dataset: [1, 2, 3]}}}")
    assert command(preview, "-cn", "app").startswith("Epoch 0: 3 samples in 3 steps on 1 rank")


def test_the_module_may_be_under_datamodule_and_under_no_other_key(command):
    write("conf/app.yaml", "datamodule: {sources: {s: {dataset: [1, 2, 3]}}}")
    assert "3 samples" in command(preview, "-cn", "app")
    write("conf/app.yaml", "loader: {sources: {s: {dataset: [1, 2, 3]}}}")
    with pytest.raises(SystemExit, match=r"only loader. Put the module's options under data"):
        command(preview, "-cn", "app")


def test_a_function_that_hydra_calls_too_early_gets_the_fix(command):
    source = "{dataset: [1, 2], transform: {_target_: copy.copy}}"
    target = "lightning_sampling.SamplingDataModule"
    write("conf/app.yaml", f"data: {{_target_: {target}, sources: {{s: {source}}}}}")
    with pytest.raises(SystemExit, match="Set _recursive_: false"):
        command(preview, "-cn", "app")
    assert "2 samples" in command(preview, "-cn", "app", "+data._recursive_=false")


@pytest.mark.parametrize(
    "text", ["path: rows.jsonl\nfraction: 0.5", "path: rows.jsonl", "dataset: {_target_: my.Rows}"]
)
def test_a_source_file_without_its_name_is_shown_the_right_form(command, text):
    write_project()
    write("conf/data/sources/code.yaml", text)
    with pytest.raises(SystemExit, match=rf"under a name.*\n    web:\n      {text[:4]}"):
        command(preview, "-cn", "train")


def test_a_source_may_have_an_options_name():
    sources = {"dataset": range(2), "path": {"dataset": range(3)}}
    assert SamplingDataModule({"dataset": range(2)}).preview().counts == {"dataset": 2}
    assert SamplingDataModule(sources).preview().counts == {"dataset": 2, "path": 3}
    with pytest.raises(SamplingError, match=r"sources.web.sources: has the options weight"):
        SamplingDataModule({"web": {"sources": {"a": range(2), "weight": 3}}})


def test_the_demo_is_not_shown_in_place_of_the_users_project(command):
    write_project()
    for module, name in (preview, "preview"), (prepare, "prepare"):
        with pytest.raises(SystemExit, match=f"this project has train. .* or {name} for the demo"):
            command(module, "data.batch_size=4")
    assert "digits" in command(preview, "-cn", "preview", "data/sources=[digits]")
    with pytest.raises(SystemExit, match="no trian.yaml in conf, configs, ., which hold train."):
        command(preview, "-cn", "trian")
