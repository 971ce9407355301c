"""Every example in the README, the docs and the notebooks is run."""

import inspect
import re
import shlex
import sys
import wave
from collections import Counter
from collections.abc import MutableMapping
from dataclasses import fields, is_dataclass
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from accelerate.state import AcceleratorState
from fsspec.implementations.memory import MemoryFileSystem
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch import Callback
from nbclient import NotebookClient
from omegaconf import OmegaConf
from PIL import Image

import lightning_sampling
from lightning_sampling import SamplingDataModule, preview
from lightning_sampling.cache.__main__ import main as cache_command
from lightning_sampling.config import Config, LanguageModelConfig, SourceConfig, load
from lightning_sampling.config.batch_rules import ClassBatchesConfig
from lightning_sampling.config.batches import BucketingConfig
from lightning_sampling.config.schedule import SkipConfig, StageConfig

from support.data import ROOT, write_jsonl, write_shards
from support.ranks import needs_hydra_main, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = r"(?:python -m lightning_sampling\.\w+|lightning-sampling-preview) (?!.*ckpt)(.*)"


def has_hydra_main(page):
    return "\n@hydra.main" in page.read_text()


def save_if_named(text):
    """Write an example whose first line is a comment with its file's name, and return that."""
    if name := re.match(r"# (\S+\.(yaml|py))\n", text):
        Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
        Path(name[1]).write_text(text)
        return name[1]
    return ""


def from_yaml(text):
    config = OmegaConf.create(text)
    if "defaults" in config:
        Path("app.yaml").write_text(text)
        with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
            return instantiate(compose("app").data)
    return instantiate(config) if "_target_" in config else SamplingDataModule(**config)


def run_commands(text, capsys, monkeypatch):
    """Run the commands in a block of shell, and return what the last preview printed."""
    printed = ""
    for line in text.replace("\\\n", " ").splitlines():
        if found := re.match(r"python -m lightning_sampling\.cache\b(.*)", line):
            cache_command(shlex.split(found[1]))
            assert " in all." in capsys.readouterr().out
        elif found := re.match(COMMAND, line):
            # Training and checkpoints have their own tests. Here the data must load.
            monkeypatch.setattr(sys, "argv", ["preview", *shlex.split(found[1])])
            preview.main()
            assert re.search(r'Epoch \d|"epoch"', printed := capsys.readouterr().out)
        elif line.startswith("python train.py"):
            # Lightning itself trips over a deprecation in torch, with any data.
            strict = "-W", "error::UserWarning", "-W", "ignore::FutureWarning"
            assert "Epoch 0: " in run(*strict, *shlex.split(line)[1:])
    return printed


PETS = [(n, 0, "cat") for n in range(32)] + [(n, 1, "dog") for n in range(8)]
LAB = """
def is_english(row): return row["text"].isascii()
def Notes(root): return [(root, 0), (root, 1)]
def Tokens(split): return [{"tokens": [1, 2, 3]}]
"""


@pytest.fixture
def readers_data(hub, monkeypatch):
    """What the examples take a reader to have."""
    Path("data").mkdir(), Path("tokens").mkdir()
    write_shards("data/web", [5, 4], ".parquet")
    for name in ("chat.jsonl.gz", "chat-dev.jsonl"):
        write_jsonl(name, [{"text": name}] * 3)
    np.arange(5000, dtype=np.uint16).tofile("tokens/0.npy")
    pets = [(f"pets/{kind}/{n}.png", label, f"{kind} owner {n // 2}") for n, label, kind in PETS]
    for shade, (file, *_) in enumerate(pets):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30), (shade, 0, 0)).save(file)
    pd.DataFrame(pets, columns=["file", "label", "owner"]).to_csv("pets.csv", index=False)
    for seconds in range(1, 9):
        with wave.open(f"{seconds}.wav", "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(2 * 8000 * seconds))
    calls = [{"audio_filepath": f"{n}.wav", "duration": n, "text": "so" * n} for n in range(1, 9)]
    write_jsonl("manifest.jsonl", calls)
    Path("my_lab.py").write_text(LAB)
    monkeypatch.syspath_prepend(Path.cwd())

    class Bucket(MemoryFileSystem):
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.replace("s3://", "memory://"))

    Bucket().pipe("s3://corpus/books/a.txt", b"A line of a book.")
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "s3", Bucket)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[needs_hydra_main] * has_hydra_main(page)) for page in PAGES],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_and_print_what_it_shows(page, capsys, monkeypatch, readers_data):
    monkeypatch.setattr(sys, "argv", ["example.py"])
    # The examples start an Accelerator, which outlives a test.
    AcceleratorState._reset_state(reset_partial_state=True)
    Path("docs").symlink_to(ROOT / "docs")
    namespace, printed = {"__name__": "__main__"}, ""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        name = save_if_named(text)
        capsys.readouterr()
        if language == "python" and not name:
            exec(text, namespace)
            printed = capsys.readouterr().out
        elif language == "sh":
            printed = run_commands(text, capsys, monkeypatch)
        elif language == "text":
            assert printed == text
        elif language == "yaml" and "sources/" not in name:
            data = from_yaml(text)
            preview_counts, drawn = data.preview().counts, Counter()
            for _ in data.train_dataloader():
                drawn.update(data.origin.sources)
            assert drawn == +Counter(preview_counts)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [
            re.sub("[,']", "", heading.lower()).replace(" ", "-") for heading in headings
        ]


@pytest.mark.parametrize(
    ("headings", "declaring"),
    [
        (
            ["The first five", "Module"],
            [Config, BucketingConfig, ClassBatchesConfig, StageConfig, SkipConfig],
        ),
        (["The first five", "Source"], [SourceConfig]),
        (["Load"], [kind for kind in vars(load).values() if is_dataclass(kind)]),
        (["Language models"], [LanguageModelConfig]),
    ],
)
def test_every_option_is_in_its_section_of_the_options_page(headings, declaring):
    sections = (ROOT / "docs/options.md").read_text().split("\n## ")
    lines = [s.splitlines() for s in sections if s.splitlines()[0] in headings]
    tables = "".join(line for section in lines for line in section if line.startswith("|"))
    names = {field.name for kind in declaring for field in fields(kind) if field.metadata}
    assert len(names) > 10 and [name for name in names if f"`{name}`" not in tables] == []


def public_members():
    """Yield each public class and function, and the methods that no base class describes."""
    for name in lightning_sampling.__all__:
        yield (public := getattr(lightning_sampling, name))
        is_hook = issubclass(public, Callback) if isinstance(public, type) else False
        for key, member in vars(public).items():
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function) and not key.startswith("_"):
                if not (is_hook and hasattr(Callback, key) or hasattr(MutableMapping, key)):
                    yield function


@pytest.mark.parametrize("public", public_members(), ids=lambda public: public.__qualname__)
def test_a_public_docstring_has_its_arguments_and_an_example(public):
    if isinstance(public, type) and is_dataclass(public) and "Attributes:" in public.__doc__:
        arguments = []
    else:
        function = public.__init__ if isinstance(public, type) else public
        arguments = inspect.signature(function).parameters.keys() - {"self", "cls"}
    assert [name for name in arguments if f"{name}: " not in public.__doc__] == []
    assert "Examples:" in public.__doc__


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_saved_with_its_outputs(path):
    def texts(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return [output["data"]["text/plain"] for output in outputs if "data" in output]

    saved = nbformat.read(path, 4)
    assert (
        texts(NotebookClient(nbformat.read(path, 4), timeout=120).execute()) == texts(saved) != []
    )
