"""Every example in the README, the docs and the notebooks is run."""

import re
import shlex
import sys
from pathlib import Path

import nbformat
import pytest
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from nbclient import NotebookClient
from omegaconf import OmegaConf

from lightning_sampling import SamplingDataModule, preview
from lightning_sampling.config import Config, LanguageModelConfig, SourceConfig

from support.data import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def from_yaml(text):
    if name := re.match(r"# (\S+\.yaml)", text):
        Path(name[1]).write_text(text)
    config = OmegaConf.create(text)
    if "defaults" in config:
        Path("app.yaml").write_text(text)
        with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
            return instantiate(compose("app").data)
    return SamplingDataModule(**config)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_print_what_it_shows(page, capsys, monkeypatch):
    Path("docs").symlink_to(ROOT / "docs")
    namespace = {"__name__": "__main__"}
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            capsys.readouterr()
            exec(text, namespace)
        elif language == "text":
            assert capsys.readouterr().out == text
        elif language == "yaml":
            data = from_yaml(text)
            # The others name a reader's own files, and can only be checked.
            assert (
                "docs/data" not in text
                or len(list(data.train_dataloader())) == data.preview().steps
            )
        for line in re.findall(r"^python -m lightning_sampling\.\w+ (.*)", text, re.M):
            # Training has its own tests; here its overrides must give data that loads.
            monkeypatch.setattr(sys, "argv", ["preview", *shlex.split(line)])
            preview.main()
            assert re.search(r'Epoch \d|"epoch"', capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [own.lower().replace(" ", "-") for own in headings]


def test_every_option_is_documented():
    text = (ROOT / "docs/options.md").read_text() + (ROOT / "docs/language-models.md").read_text()
    names = {
        *Config.__annotations__,
        *SourceConfig.__annotations__,
        *LanguageModelConfig.__annotations__,
    }
    assert {name for name in names if f"`{name}`" not in text} == {"name"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_saved_with_its_outputs(path):
    def texts(notebook):
        outputs = [own for cell in notebook.cells for own in cell.get("outputs", [])]
        return [own["data"]["text/plain"] for own in outputs if "data" in own]

    saved = nbformat.read(path, 4)
    assert (
        texts(NotebookClient(nbformat.read(path, 4), timeout=120).execute()) == texts(saved) != []
    )
