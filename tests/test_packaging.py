import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.data import ROOT
from support.ranks import run

pytestmark = pytest.mark.slow


def test_a_wheel_built_from_the_sdist_runs_outside_the_checkout():
    run("-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    wheel = next(Path("dist").glob("*.whl"))
    names = zipfile.ZipFile(wheel).namelist()
    assert {"lightning_sampling/py.typed", "lightning_sampling/conf/data/sources/c4.yaml"} <= set(
        names
    )
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {
        "lightning_sampling",
        "hydra_plugins",
    }

    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    # Without `site` there are no .pth files, so the editable install cannot be found.
    path = f"{Path('site').absolute()}:{sysconfig.get_path('purelib')}"
    output = run("-S", "-m", "lightning_sampling.preview", "data/sources=[digits]", PYTHONPATH=path)
    assert "digits" in output
    script = "import hydra; hydra.initialize(version_base='1.3')\n"
    script += "print(hydra.compose(None, ['+data=sampling']))"
    assert "SamplingDataModule" in run("-S", "-c", script, PYTHONPATH=path)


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
