"""When cached rows are reused, and what a cache entry holds."""

import importlib
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from support.data import Numbers, read_all


def test_the_cache_follows_the_data_and_the_function(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def kept(rows, helper="x < 2", least=0):
        Path("lab.py").write_text(
            f"LEAST = {least}\ndef helper(x): return {helper}\n"
            "def keep(row): return row['id'] >= LEAST and helper(row['id'])"
        )
        importlib.invalidate_caches(), sys.modules.pop("lab", None)
        return [
            row["id"]
            for row in read_all({"dataset": [{"id": n} for n in rows], "filter": "lab.keep"})
        ]

    assert kept([0, 1, 2, 3, 4]) == [0, 1]
    assert kept([0, 1, 2, 1, 4]) == [0, 1, 1]
    assert kept([0, 1, 2, 3, 4], helper="x < 3") == [0, 1, 2]
    assert kept([0, 1, 2, 3, 4], least=1) == [1]
    closures = [{"dataset": Numbers(9), "filter": lambda row, n=n: row["id"] < n} for n in (2, 3)]
    assert [len(read_all(source)) for source in closures] == [2, 3]


def dies_once(row):
    if row["id"] == 700 and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return {"twice": 2 * row["id"]}


def test_a_killed_process_leaves_nothing_half_written():
    source = {"dataset": Numbers(1000), "map": dies_once}
    process = multiprocessing.get_context("fork").Process(target=read_all, args=(source,))
    process.start(), process.join(60)
    assert process.exitcode == -signal.SIGKILL
    assert [row["twice"] for row in read_all(source)] == list(range(0, 2000, 2))
    assert not list(Path(".cache").rglob("*.draft"))


def test_the_cache_follows_an_import_inside_a_function_and_a_datasets_files(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    class Files:
        def __init__(self):
            self.files = sorted(Path().glob("*.txt"))

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            return {"text": self.files[index].read_text()}

    def cleaned(row):
        from helpers import clean

        return {"text": clean(row["text"])}

    def second(method, text):
        Path("helpers.py").write_text(f"clean = str.{method}")
        importlib.invalidate_caches(), sys.modules.pop("helpers", None)
        if not Path("1.txt").exists() or Path("1.txt").read_text() != text:
            Path("1.txt").write_text(text)
        return read_all({"dataset": Files(), "map": cleaned})[1]["text"]

    for number in (0, 2, 3, 4, 5):
        Path(f"{number}.txt").write_text("x")
    assert [second("upper", "Ab"), second("lower", "Ab"), second("lower", "Abc")] == [
        "AB",
        "ab",
        "abc",
    ]


@pytest.mark.slow
def test_mapped_views_of_a_tensor_are_cached_without_their_storage():
    rows = torch.utils.data.TensorDataset(torch.rand(1500, 100))
    mapped = read_all({"dataset": rows, "map": lambda row: {"x": row[0]}, "num_proc": 2})
    assert torch.equal(torch.stack([row["x"] for row in mapped]), rows.tensors[0])
    assert sum(path.stat().st_size for path in Path(".cache").rglob("*")) < 2_000_000
