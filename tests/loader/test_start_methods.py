"""Workers, ranks and the processes of `num_proc` where they are not forked."""

import copy
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.sources import runner

from support.chats import assistant, chat, tokenizer, user
from support.data import Numbers, read_all, write_jsonl, write_shards
from support.ranks import run

BYTES = {"tokenizer": "bytes", "max_length": 16}
STREAM = {"path": "set", "streaming": True, "max_samples": 12}
NOT_IMPORTABLE = " cannot be sent to {} that is not forked .*top level of a module.*, or {}"


def is_odd(row):
    return row["id"] % 2


def doubled(row):
    return {**row, "id": 2 * row["id"]}


class Locked(Numbers):
    def __init__(self, size):
        super().__init__(size)
        self.lock = threading.Lock()


class LockedStream:
    def __init__(self):
        self.lock = threading.Lock()

    def __iter__(self):
        return iter(Numbers(3)[index] for index in range(3))


@pytest.fixture(autouse=True)
def shards():
    write_shards("set", [9, 7])


def loaded(data, method="forkserver"):
    loader = data.train_dataloader()
    if loader.num_workers:
        loader.multiprocessing_context = method
    return list(loader)


def refusal(source, method="forkserver", **module):
    with pytest.raises(SamplingError) as caught:
        loaded(SamplingDataModule({"s": source}, 4, num_workers=1, **module), method)
    # Left to the garbage collector, the loader would wait five seconds for its worker.
    traceback.clear_frames(caught.tb)
    return str(caught.value)


@pytest.mark.parametrize(
    "option, source, module",
    [
        ("sources.s.filter", {**STREAM, "filter": lambda row: True}, {}),
        ("sources.s.map", {**STREAM, "filter": is_odd, "map": lambda row: row}, {}),
        ("sources.s.transform", {"path": "set", "transform": partial(lambda row: row)}, {}),
        ("sources.s.transform", {"path": "set", "transform": lambda row: row}, {"lm": BYTES}),
        ("collate_fn", "set", {"collate_fn": lambda rows: rows}),
        (
            "sources.s.collate_fn",
            {"path": "set", "collate_fn": lambda rows: rows},
            {"collate_fn": list, "batching": "per_source"},
        ),
    ],
)
def test_a_lambda_is_named(option, source, module):
    message = refusal(source, "spawn", **module)
    assert message.startswith(f"{option}: <lambda> cannot be sent to a worker that is not forked")
    assert "top level of a module" in message and message.endswith("or set num_workers: 0.")


@pytest.mark.parametrize("dataset", [Locked(3), LockedStream()])
def test_a_dataset_is_named(dataset):
    message = refusal({"dataset": dataset, "max_samples": 3}, "spawn")
    assert message.startswith(f"sources.s.dataset: the {type(dataset).__name__} cannot be sent")
    assert "_thread.lock" in message and "__getstate__" in message


def test_a_streams_tokenizer_and_load_are_named(server):
    locked = copy.deepcopy(tokenizer())
    locked.lock = threading.Lock()
    message = refusal(STREAM, "spawn", lm={"tokenizer": locked, "max_length": 16})
    assert message.startswith(f"lm.tokenizer: the {type(locked).__name__} cannot be sent")

    load = {"storage_options": {"client_kwargs": {"json_serialize": lambda value: ""}}}
    remote = {**STREAM, "path": f"{server.url}/set/000.jsonl", "load": load}
    assert refusal(remote, "spawn").startswith("sources.s.load: the dict cannot be sent")


def test_a_copy_and_a_plain_pickle_of_a_reader_hold_their_own_tensors():
    data = SamplingDataModule({"s": torch.utils.data.TensorDataset(tensor := torch.arange(4))}, 4)
    loader = data.train_dataloader()
    pickled, task = pickle.dumps(loader.dataset), next(iter(loader.sampler))
    for reader in (pickle.loads(pickled), pickle.loads(pickled), copy.deepcopy(loader.dataset)):
        assert sorted(reader.read(task)[0][0].tolist()) == [0, 1, 2, 3]
    assert not tensor.is_shared()


class Counted:
    def __iter__(self):
        return ({"id": number} for number in range(9))


@pytest.mark.parametrize(
    "source, options",
    [
        ("set", {}),
        ({"path": "set", "val_split": 3, "filter": is_odd, "map": doubled}, {}),
        ({"path": "set", "val_split": 3}, {"lm": BYTES}),
        ({**STREAM, "val_split": 2}, {}),
        ({"path": "tables", "streaming": True}, {}),
        ({"dataset": Numbers(9), "test_split": 2}, {}),
        ({"dataset": Counted(), "max_samples": 5}, {}),
    ],
)
def test_a_module_that_has_been_used_can_be_pickled_and_copied(source, options):
    """As `ddp_spawn` does, to one that was previewed."""
    write_shards("tables", [5, 4], ".parquet")
    data = SamplingDataModule({"s": source}, 4, **options)
    preview, batches = str(data.preview()), repr(loaded(data))
    for other in (pickle.loads(pickle.dumps(data)), copy.deepcopy(data)):
        assert str(other.preview()) == preview and repr(loaded(other)) == batches


def labelled(*names):
    features = datasets.Features(label=datasets.ClassLabel(names=list(names)))
    return datasets.Dataset.from_dict({"label": range(len(names))}, features)


def every_kind(url):
    """Sources and the module's options. No worker needs the lambdas or the locks."""
    np.arange(200, dtype=np.uint16).tofile("tokens.bin")
    datasets.Dataset.from_dict({"input_ids": [[n] * 5 for n in range(2, 12)]}).save_to_disk("saved")
    write_jsonl("chats.jsonl", [chat(user("Q" * n), assistant()) for n in range(1, 9)])
    saved = datasets.load_from_disk("saved")
    rows = {
        "filtered": {"dataset": Numbers(9), "filter": lambda row: row["id"] % 3},
        "mapped": {"dataset": Locked(5), "map": lambda row: doubled(row), "transform": doubled},
        "stream": {**STREAM, "filter": is_odd, "map": doubled, "val_split": 2},
        "remote": {**STREAM, "path": f"{url}/{write_shards('far', [20], '.parquet')[0]}"},
        "mapped by datasets": saved.map(lambda row: {"id": row["input_ids"][0]}).shuffle(0),
        "shards": {"dataset": saved.to_iterable_dataset(2), "max_samples": 10},
        "tensors": torch.utils.data.TensorDataset(torch.arange(5)),
        "some classes": labelled("cat", "dog"),
        "more classes": labelled("ant", "dog", "cat"),
    }
    tokens = {
        "text": {"path": "set", "filter": lambda row: row["id"] % 3},
        "stream": STREAM,
        "chats": {**STREAM, "path": "chats.jsonl", "lm": {"overflow": "truncate"}},
        "ids": "saved",
        "tokens": {"path": "tokens.bin", "load": {"dtype": "uint16"}},
    }
    lm = {"tokenizer": tokenizer(), "max_length": 32, "packing": "best_fit"}
    return [(rows, {"batching": "per_source"}), (tokens, {"lm": lm})]


@pytest.mark.slow
def test_every_kind_of_source_arrives(server):
    for sources, options in every_kind(server.url):
        alone, sent = (
            loaded(SamplingDataModule(sources, 3, num_workers=workers, **options))
            for workers in (0, 1)
        )
        assert repr(sent) == repr(alone)


class Counting(Numbers):
    def __init__(self, size):
        super().__init__(size)
        self.reads, self.own_reads = multiprocessing.get_context("forkserver").Value("i"), 0

    def __getitem__(self, index):
        self.reads.value += 1
        self.own_reads += 1
        return super().__getitem__(index)

    def collate(self, rows):
        return self.own_reads


@pytest.mark.slow
def test_what_options_share_or_processes_share_stays_shared():
    dataset = Counting(4)
    data = SamplingDataModule({"s": dataset}, 2, num_workers=1, collate_fn=dataset.collate)
    loader = data.train_dataloader()
    dataset.reader, loader.multiprocessing_context = loader.dataset, "forkserver"
    before = dataset.own_reads
    assert list(loader) == [before + 2, before + 4] and dataset.reads.value == before + 4


def refuses(row, api_key):
    raise PermissionError(f"{api_key} has expired")


@pytest.mark.slow
def test_a_worker_hides_the_configs_secrets():
    transform = {"_target_": f"{__name__}.refuses", "api_key": "told-to-no-worker"}
    message = refusal({"path": "set", "transform": transform})
    assert "<hidden> has expired" in message and "told-to-no-worker" not in message


@pytest.mark.slow
def test_a_file_that_is_gone_is_named():
    datasets.Dataset.from_dict({"id": [1, 2]}).save_to_disk("saved")
    dataset = datasets.load_from_disk("saved")
    os.remove(dataset.cache_files[0]["filename"])
    message = refusal(dataset)
    assert "sources.s.dataset: the Dataset cannot be sent" in message and "in place" in message


@pytest.fixture
def from_notebook(monkeypatch):
    """A function that only this process's `__main__` has."""

    def same(row):
        return row

    same.__module__, same.__qualname__ = "__main__", "same"
    monkeypatch.setattr(sys.modules["__main__"], "same", same, raising=False)
    return same


@pytest.mark.slow
def test_a_notebooks_function_is_named_and_much_data_behind_it_causes_no_hang(from_notebook):
    source = {"dataset": list(range(100_000)), "transform": from_notebook}
    assert "sources.s.transform: same cannot be sent to a worker" in refusal(source)


@pytest.mark.slow
def test_num_proc(from_notebook, monkeypatch):
    monkeypatch.setattr(runner, "_START_METHOD", "forkserver")
    source = {"dataset": Numbers(600), "filter": is_odd, "map": doubled, "num_proc": 2}
    assert [row["id"] for row in read_all(source)] == list(range(2, 1200, 4))

    # These go by value, as they would to an executor.
    assert len(read_all({**source, "filter": lambda row: row["id"] < 9, "map": from_notebook})) == 9
    message = "the Locked cannot be sent to a process of num_proc .*, or leave out num_proc"
    with pytest.raises(SamplingError, match=f"^sources.s.dataset: {message}"):
        read_all({**source, "dataset": Locked(3)})


def kills_its_parent(row):
    os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
    time.sleep(60)


def test_the_processes_of_num_proc_end_with_their_parent():
    source = {"dataset": Numbers(3), "map": kills_its_parent, "num_proc": 2}
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.Process(target=read_all, args=(source,))
    process.start(), theirs.close()
    assert ours.poll(30), "a process still holds the other end"
    process.join(30)
    assert process.exitcode == -signal.SIGKILL


SCRIPT = """
import multiprocessing
from dataclasses import dataclass
from lightning_sampling import SamplingDataModule, SamplingError

@dataclass
class Row:
    id: int

def wrap(number): return Row(number)

def read(transform):
    data = SamplingDataModule({"s": {"dataset": [7], "transform": transform}}, num_workers=1)
    return next(iter(data.train_dataloader()))

if __name__ == "__main__":
    def guarded(number): return number

    multiprocessing.set_forkserver_preload(["lightning_sampling"])
    multiprocessing.set_start_method("forkserver")
    assert type(read(wrap)) is Row
    read(guarded)
"""


@pytest.mark.slow
def test_a_scripts_functions_arrive_unless_they_are_under_its_guard():
    Path("script.py").write_text(SCRIPT)
    errors = run("script.py", fails=True)
    assert "SamplingError: sources.s.transform: guarded cannot be sent to a worker" in errors


class Sent(SamplingDataModule):
    def __init__(self, source):
        super().__init__({"s": source}, 4, collate_fn=self.collate)

    def collate(self, rows):
        return self


def in_rank(data):
    assert next(iter(data.train_dataloader())) is data


@pytest.mark.slow
def test_a_module_goes_to_a_rank_or_names_what_cannot():
    def send(data):
        process = multiprocessing.get_context("forkserver").Process(target=in_rank, args=(data,))
        process.start(), process.join(60)
        return process.exitcode

    assert send(Sent(Counting(4))) == 0
    data = Sent({"path": "set", "filter": lambda row: True})
    message = NOT_IMPORTABLE.format("a rank", 'use strategy="ddp"')
    with pytest.raises(SamplingError, match=f"^sources.s.filter: .*<lambda>{message}"):
        send(data)
    assert copy.deepcopy(data).source_names == ["s"]
