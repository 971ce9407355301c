import re
import shutil
import sysconfig
import zipfile
from functools import partial
from pathlib import Path

import pytest

import lightning_sampling

from support.data import ROOT
from support.ranks import needs_hydra_main, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A wheel that is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run("-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture
def installed(wheel):
    """Run Python with the wheel installed, and with the checkout out of its reach."""
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    # Without `site` there are no .pth files, so the editable install cannot be found.
    path = f"{Path('site').absolute()}:{sysconfig.get_path('purelib')}"
    return partial(run, "-S", PYTHONPATH=path)


def test_the_wheel_runs_outside_the_checkout(wheel, installed):
    assert f"-{lightning_sampling.__version__}-" in wheel.name
    assert f"\n## {lightning_sampling.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
    names = zipfile.ZipFile(wheel).namelist()
    assert {"lightning_sampling/py.typed", "lightning_sampling/conf/data/sources/c4.yaml"} <= set(
        names
    )
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {
        "lightning_sampling",
        "hydra_plugins",
    }

    assert "digits" in installed("-m", "lightning_sampling.preview", "data/sources=[digits]")
    script = "import hydra; hydra.initialize(version_base='1.3')\n"
    script += "print(hydra.compose(None, ['+data=sampling']))"
    assert "SamplingDataModule" in installed("-c", script)


@needs_hydra_main
def test_the_example_project_runs_on_the_wheel(installed):
    shutil.copytree(ROOT / "examples/classifier", ".", dirs_exist_ok=True)
    installed("make_data.py")
    table = installed(
        "site/bin/lightning-sampling-preview", "--config-name", "train", "world_size=2"
    )
    assert "on 2 ranks" in table and all(name in table for name in ("studio", "street", "crowd"))
    sweep = "--multirun", "data/sources=[studio,crowd],[studio,street,crowd]", "data.num_workers=0"
    printed = installed("train.py", *sweep, "+trainer.enable_progress_bar=false")
    assert printed.count("\nstreet ") == 1
    accuracies = list(map(float, re.findall(r"Validation accuracy: (\S+)", printed)))
    assert len(accuracies) == 2 and min(accuracies) > 0.8


def test_importing_the_package_loads_no_library_that_a_run_may_not_need():
    script = """
import sys, lightning.pytorch
before = set(sys.modules)
import torch, lightning_sampling
dataset = torch.utils.data.TensorDataset(torch.arange(9))
sources = {"a": {"dataset": dataset, "val_split": 2}}
list(lightning_sampling.SamplingDataModule(sources).train_dataloader())
print(sorted({"aiohttp", "datasets", "hydra", "pandas"} & (sys.modules.keys() - before)))
"""
    assert run("-c", script) == "[]\n"
