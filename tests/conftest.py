import gc
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

# Before `datasets` and boto read them.
os.environ.update(
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
_datasets_cache = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _datasets_cache.name

# Where PYTHONDONTWRITEBYTECODE is set, each process would compile the package and the tests anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Child processes find `support` on this path, and the sitecustomize.py that speeds up their start.
_TESTS = Path(__file__).parent
_paths = _TESTS / "support/startup", _TESTS, os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, _paths)))

# The same on every Python: tests give workers lambdas and mocks, and one that is not forked takes
# seconds to start. tests/loader/test_start_methods.py has those.
multiprocessing.set_start_method("fork", force=True)

import pytest  # noqa: E402

pytest.register_assert_rewrite("support")

# Importing Lightning takes seconds, so ranks are forked from a server that has done it once.
multiprocessing.set_forkserver_preload(["support.preload"])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from what the tests import, all of which stays."""
    gc.disable()
    result = yield
    # A full collection would spend half a second on the imported libraries, and the Hugging Face
    # Trainer asks for one in each call of `train`.
    gc.freeze()
    gc.set_threshold(700)  # Undo sitecustomize.py, so that tests see the usual collections.
    gc.enable()
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark four in five cases of a `mostly_slow` test as `slow`, before `-m` selects by marks."""
    cases_seen = Counter()
    for item in items:
        if item.get_closest_marker("mostly_slow") and not item.get_closest_marker("slow"):
            if cases_seen[item.function] % 5:
                item.add_marker("slow")
            cases_seen[item.function] += 1


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_SAMPLING_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)
    # `seed_everything` leaves these behind, and setting them first has them taken away.
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0"), monkeypatch.delenv(name)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run a command in this process, which saves importing Lightning again."""

    def call(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["command", *arguments])
        monkeypatch.setattr(sys, "path", list(sys.path))
        module.main()
        return capsys.readouterr().out

    return call


@pytest.fixture
def server(tmp_path):
    from support.server import serve

    with serve(tmp_path) as running:
        yield running


@pytest.fixture
def hub(monkeypatch):
    """Tests fetch no Hub dataset, so every name stands for a few rows with the usual columns."""
    import datasets

    load_folder = datasets.load_dataset

    def load_dataset(path, streaming, **options):
        if os.path.isdir(path):
            return load_folder(path, streaming=streaming, **options)
        texts = [f"Row {number} of {path}. " * 9 for number in range(40)]
        rows = datasets.Dataset.from_dict({"text": texts, "question": texts})
        rows = rows.to_iterable_dataset() if streaming else rows
        return {"train": rows, "validation": rows.take(3)}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
