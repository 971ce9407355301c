"""What is fetched, how often, and what stays on disk."""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingError

from support.blocks import cached_blocks, on_demand, write_groups
from support.data import flat, ids, read_all
from support.hub import serve_hub
from support.ranks import on_ranks
from support.training import fit

pytestmark = pytest.mark.filterwarnings("ignore:.*too few row groups")

GROUP = 8 * 2000


@pytest.fixture
def size(isolated):
    """Of 100 row groups of 8 rows."""
    return write_groups(groups=25, width=2000)


def settled(server):
    """What has been sent, once nothing is fetched ahead any more."""
    sent = -1
    while sent != (sent := server.sent):
        time.sleep(0.1)
    return sent


def test_setup_reads_footers_once_and_a_fraction_its_share(server, size):
    url = f"{server.url}/set/*.parquet"
    on_demand(url, val_split=5).preview()
    assert server.sent < size / 50 and not cached_blocks()
    server.requests.clear()
    data = on_demand(url, fraction=0.1)
    data.setup("fit")
    assert not [name for name in server.requests if name.endswith(".parquet")]
    assert len(ids(data.train_dataloader())) == 80
    assert settled(server) < 0.15 * size


@pytest.mark.slow
def test_only_the_wanted_columns_are_fetched(server, size):
    data = on_demand(f"{server.url}/set/*.parquet", load={"columns": ["id"]})
    assert sorted(ids(data.train_dataloader())) == list(range(800))
    assert settled(server) < size / 20


def trained_on(url):
    data = on_demand(url, module={"num_workers": 2, "cache_limit": 60 * GROUP})
    return flat(step["values"] for step in fit(data, max_epochs=1, devices=2, strategy="ddp").steps)


@pytest.mark.slow
def test_two_ranks_with_workers_fetch_a_block_once(server, size):
    by_rank = on_ranks(2, trained_on, f"{server.url}/set/*.parquet")
    assert sorted(flat(by_rank)) == list(range(800))
    assert server.sent < 1.1 * size


@pytest.mark.slow
def test_a_resume_fetches_one_window(server, size):
    url = f"{server.url}/set/*.parquet"
    loader = on_demand("set", shuffle_blocks=10).train_dataloader()
    for step, batch in enumerate(loader):
        if step == 89:
            state = loader.state_dict()
        if step == 90:
            expected = batch["id"].tolist()
    (data := on_demand(url, shuffle_blocks=10)).load_state_dict(state)
    resumed, before = iter(data.train_dataloader()), server.sent
    assert next(resumed)["id"].tolist() == expected
    assert settled(server) - before < 10.5 * GROUP


def test_blocks_are_fetched_ahead_and_side_by_side(server, size):
    data = on_demand(f"{server.url}/set/*.parquet", shuffle_blocks=4)
    batches, crowd, met = iter(data.train_dataloader()), threading.Barrier(3), []

    def meet(name, number):
        if not met:
            server.lock.release()
            try:
                met.append(crowd.wait(10))
            except threading.BrokenBarrierError:
                pass
            server.lock.acquire()
        crowd.abort()

    server.fault = meet
    for _ in range(8):
        next(batches)
    # The server falls silent before the last blocks have reached the disk.
    deadline = time.monotonic() + 20
    while len(cached_blocks()) <= 16 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert met and len(cached_blocks()) > 16


@pytest.mark.slow
def test_the_disk_stays_under_the_limit_and_nothing_comes_twice(server, size):
    data = on_demand(
        f"{server.url}/set/*.parquet", shuffle_blocks=4, module={"cache_limit": 16 * GROUP}
    )
    for _ in data.train_dataloader():
        taken = 0
        for entry in cached_blocks():
            with suppress(FileNotFoundError):
                taken += entry.stat().st_size
        assert taken <= 16 * GROUP
    assert settled(server) < 1.1 * size


@pytest.mark.slow
def test_a_cache_that_is_damaged_or_deleted_is_filled_again(size):
    expected = ids(on_demand().train_dataloader())
    for path in cached_blocks()[::2]:
        os.truncate(path, 100)
    seen = []
    for step, batch in enumerate(on_demand().train_dataloader()):
        seen += batch["id"].tolist()
        if step == 50:
            shutil.rmtree(os.environ["LIGHTNING_SAMPLING_CACHE"], ignore_errors=True)
    assert seen == expected


def test_blocks_may_have_a_disk_of_their_own_where_abandoned_ones_are_removed(size, monkeypatch):
    monkeypatch.setenv("LIGHTNING_SAMPLING_BLOCKS", "scratch")
    for node, age in [("idle", 2 * 86400), ("busy", 60)]:
        Path(f"scratch/blocks-v2@{node}").mkdir(parents=True)
        Path(total := f"scratch/blocks-v2@{node}/total").touch()
        os.utime(total, (time.time() - age,) * 2)
    ids(on_demand(max_samples=8).train_dataloader())
    assert not cached_blocks() and len(list(Path("scratch").glob("*/*.arrow"))) == 1
    assert Path("scratch/blocks-v2@busy").exists() and not Path("scratch/blocks-v1@idle").exists()


@pytest.mark.slow
def test_a_failing_server_is_tried_again_and_is_never_a_bad_row(server, size, monkeypatch):
    monkeypatch.setattr("lightning_sampling.files.remote._FIRST_WAIT", 0.001)
    url = f"{server.url}/set/*.parquet"
    data, failing = on_demand(url), on_demand(url, max_bad_rows=999, load={"columns": ["id"]})
    loader, other = data.train_dataloader(), failing.train_dataloader()
    server.fault = lambda name, number: [None, None, "cut", None, 503][number % 5]
    assert sorted(ids(loader)) == list(range(800))
    server.fault = lambda name, number: 404
    with pytest.raises(SamplingError, match=r"parquet: cannot be read \(the server answered 404"):
        ids(other)


@pytest.mark.slow
def test_a_file_that_changes_is_an_error_and_then_gives_its_new_rows(size):
    loader = on_demand(max_samples=400).train_dataloader()
    next(iter(loader))
    write_groups(groups=25, width=2000, start=5000)
    with pytest.raises(SamplingError, match="has changed since setup"):
        ids(loader)
    assert min(ids(on_demand().train_dataloader())) == 5000


def test_files_that_have_no_blocks_to_fetch(server, size):
    server.has_ranges = False
    with pytest.raises(SamplingError, match="does not send ranges of bytes"):
        on_demand(f"{server.url}/set/0.parquet").setup("fit")
    os.truncate("set/1.parquet", 5000)
    with pytest.raises(SamplingError, match="1.parquet: .* does not end with a Parquet footer"):
        on_demand().setup("fit")
    with pytest.raises(SamplingError, match="is compressed whole"):
        on_demand(str(Path("set/0.parquet").rename("0.parquet.gz"))).setup("fit")


def test_rows_are_those_of_the_cached_source():
    tables = {
        "lang=en/0": {"n": [1, 2, 3], "tags": [["a"], [], None], "late": [None] * 3},
        "lang=en/1": {"n": pa.array([], pa.int64())},
        "lang=de/0": {"late": ["x", None], "n": pa.array([4, 5], pa.int8()), "at": [{"x": 1}] * 2},
    }
    for name, columns in tables.items():
        Path(f"set/{name}").parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), f"set/{name}.parquet", 2)
    for load in ({}, {"columns": ["lang", "n"]}, {"columns": ["lang"]}):
        source = {"path": "set", "load": load}
        assert read_all({**source, "on_demand": True}) == read_all(source) != []
    pq.write_table(pa.table({"late": [b"x"]}), "set/lang=en/2.parquet")
    with pytest.raises(SamplingError, match="2.parquet: has binary in 'late', and earlier files"):
        read_all({"path": "set", "on_demand": True})


def test_types_that_writers_choose_freely():
    words, tensors = pa.array(["a"]), pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2)))
    for name, column in enumerate([words.dictionary_encode(), pa.array([], pa.int8()), words]):
        pq.write_table(pa.table({"x": column, "y": tensors[: len(column)]}), f"{name}.parquet")
    assert read_all({"path": "*.parquet", "on_demand": True}) == [{"x": "a", "y": [1, 1]}] * 2
    pq.write_table(pa.table([words] * 2, ["x", "x"]), "0.parquet")
    for way in (True, False):
        with pytest.raises(SamplingError, match="0.parquet: has several columns named x"):
            read_all({"path": "0.parquet", "on_demand": way})


STALLED = """
import atexit, gc, pathlib, sys, time
atexit.unregister(gc.freeze)  # The whole exit is under test, which sitecustomize.py would shorten.
from lightning_sampling import SamplingDataModule
source = {"path": sys.argv[1], "on_demand": True, "shuffle_blocks": 4}
batches = iter(SamplingDataModule({"s": source}, 8).train_dataloader())
next(batches), pathlib.Path("stall").touch(), next(batches)
while not pathlib.Path("stalled").exists():
    time.sleep(0.05)
"""


@pytest.mark.slow
def test_a_server_that_stalls_does_not_hold_up_the_exit(server, size):
    ended = threading.Event()

    def stall(name, number):
        if Path("stall").exists():
            Path("stalled").touch(), ended.wait(100)

    server.fault = stall
    try:
        command = [sys.executable, "-c", STALLED, f"{server.url}/set/*.parquet"]
        assert subprocess.run(command, timeout=90).returncode == 0
    finally:
        ended.set()


def test_classes_and_dictionaries():
    def write(path, names):
        features = datasets.Features({"label": datasets.ClassLabel(names=names)})
        datasets.Dataset.from_dict({"label": [0, 1]}, features).to_parquet(path)

    write("a.parquet", ["cat", "dog"]), write("b.parquet", ["dog", "cat"])
    data = on_demand({"train": "a.parquet", "val": "b.parquet"}, val_split="val")
    assert [batch["label"].tolist() for batch in data.val_dataloader()] == [[1, 0]]
    with pytest.raises(SamplingError, match="b.parquet: numbers its classes unlike"):
        on_demand("*.parquet").setup("fit")
    words = [str(number % 9000) for number in range(20_000)]
    pq.write_table(pa.table({"word": pa.array(words).dictionary_encode()}), "c.parquet")
    rows = read_all({"path": "c.parquet", "on_demand": True, "split": "train[8190:8195]"})
    assert [row["word"] for row in rows] == words[8190:8195]


def test_the_hub_is_read_at_the_commit_of_setup(size):
    files = {f"data/{path.name}": path.read_bytes() for path in Path("set").iterdir()}
    with serve_hub() as hub:
        hub.push(files)
        data = on_demand("hf://datasets/lab/corpus/data", load=hub.load, fraction=0.1)
        loader = data.train_dataloader()
        hub.push({"data/0.parquet": b"gone"})
        assert ids(loader) == ids(on_demand(fraction=0.1).train_dataloader())
        assert settled(hub) < 0.15 * size
