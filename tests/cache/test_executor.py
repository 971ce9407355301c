"""Shards on an executor: threads, processes, and a real Dask cluster on loopback."""

import os
import pickle
import random
import shutil
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster

from lightning_sampling import SamplingError
from lightning_sampling.sources import executor as lazy_executor

from support.data import Numbers, flat, read_all, write_shards
from support.ranks import on_ranks
from support.shards import BYTES, Logged, is_not_seventh, logged, module, outcome, parts_run
from support.training import Recorder, fit

LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": None,
    "threads_per_worker": 1,
}
# Without a dashboard, the scheduler would still serve its health on every interface.
LOOPBACK["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


class Noted(ThreadPoolExecutor):
    def __init__(self):
        super().__init__(2)
        self.note("built")

    def shutdown(self, *arguments, **options):
        super().shutdown(*arguments, **options)
        self.note("closed")

    def note(self, event):
        with open("events", "a") as events:
            events.write(f"{event} ")


NOTED = {"_target_": f"{__name__}.Noted"}


def test_an_executor_config_is_built_once_if_there_is_work_and_closed_even_after_an_error():
    write_shards("data", [5, 5])
    source = {"path": "data", "map": dict}
    data = module(source, lm=BYTES, executor=NOTED)
    assert not Path("events").exists()
    assert len(parts_run(data)) == 3
    assert parts_run(module(source, lm=BYTES, executor=NOTED)) == {}
    assert Path("events").read_text() == "built closed "
    with pytest.raises(SamplingError, match="sources.s, row 0: map failed"):
        module(source | {"map": int}, executor=NOTED).prepare_data()
    assert Path("events").read_text() == "built closed " * 2


def test_a_given_executor_is_left_open_and_is_in_no_pickle():
    source = {"dataset": Numbers(600), "map": Logged()}
    with Noted() as threads:
        data = module(source, executor=threads, num_workers=1)
        trainer = fit(data, max_steps=1).trainer
        trainer.save_checkpoint("run.ckpt")
        assert Path("events").read_text() == "built "
        assert b"Noted" not in Path("run.ckpt").read_bytes()
        copy = pickle.dumps(module(source | {"limit": 9}, executor=threads))
    with pytest.warns(UserWarning, match="executor: is running in another process"):
        assert parts_run(pickle.loads(copy)) == {"filter and map": 1}


@pytest.mark.slow
def test_processes_take_lambdas_and_work_in_another_folder(tmp_path_factory):
    write_shards("data", [300, 5])
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    with ProcessPoolExecutor(2, initializer=os.chdir, initargs=(elsewhere,)) as pool:
        rows = read_all({"path": "data", "map": lambda _: {"pid": os.getpid()}}, executor=pool)
    assert [row["id"] for row in rows] == list(range(305))
    assert os.getpid() not in {row["pid"] for row in rows} and not os.listdir(elsewhere)


class OnAnotherDisk(Executor):
    """While a task runs, the cache's path leads to another folder."""

    def submit(self, function, *arguments):
        os.rename(".cache", "ours")
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(function, *arguments)
        shutil.rmtree(".cache", ignore_errors=True), os.rename("ours", ".cache")
        return future


def test_a_cache_that_the_workers_do_not_share():
    message = "executor: the worker on .* does not share the cache .*LIGHTNING_SAMPLING_CACHE"
    with pytest.raises(SamplingError, match=message):
        read_all({"dataset": Numbers(9), "map": dict}, executor=OnAnotherDisk())


class ListingModes(ThreadPoolExecutor):
    def submit(self, *arguments):
        self.modes = [path.stat().st_mode & 0o777 for path in Path(".cache").rglob("payload-*")]
        return super().submit(*arguments)


def test_the_file_for_the_workers_is_private_and_is_removed():
    with ListingModes(1) as threads:
        read_all({"dataset": Numbers(9), "map": dict}, executor=threads)
    assert threads.modes == [0o600] and not list(Path(".cache").rglob("payload-*"))


def test_a_worker_that_may_not_read_that_file_is_named(monkeypatch):
    def read_bytes(path, real=Path.read_bytes):
        if path.name.startswith("payload-"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    # No file mode stops root, who may be running the tests.
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(SamplingError, match="executor: .* may not read .* the same user"):
            read_all({"dataset": Numbers(9), "map": dict}, executor=threads)


def test_what_cannot_run_is_named():
    lock, source = threading.Lock(), {"dataset": Numbers(9), "map": dict}
    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(SamplingError, match="sources.s.filter: .* cannot be sent to the exec"):
            read_all(source | {"filter": lambda _: bool(lock)}, executor=threads)
    with pytest.raises(SamplingError, match="executor: failed during filter and map .*shutdown"):
        read_all(source, executor=threads)
    with pytest.raises(SamplingError, match="executor: builtins.list gives .*no executor"):
        read_all(source, executor={"_target_": "builtins.list"})


def train_on_rank(folder):
    os.chdir(folder)
    data = module({"dataset": Numbers(600), "map": Logged()}, executor=NOTED)
    model = fit(data, Recorder(), max_epochs=1, devices=2, strategy="ddp")
    return flat(step["values"] for step in model.steps)


@pytest.mark.slow
def test_of_two_ranks_one_builds_the_executor(tmp_path):
    assert sorted(flat(on_ranks(2, train_on_rank, tmp_path))) == list(range(600))
    assert logged()[0] == list(range(600))
    assert Path("events").read_text() == "built closed "


def noisy_amid_messages(row):
    """Dask estimates a size like this in another thread whenever it sends a message."""
    dask.sizeof.sizeof(list(range(99)))
    return {"noise": random.random() + np.random.rand() + torch.rand(()).item()}


@pytest.fixture
def forked_workers(monkeypatch):
    """Make Dask's workers start at once, with Dask as it is before any executor was used."""
    monkeypatch.setattr(dask.sizeof, "random", random)
    with dask.config.set({"distributed.worker.multiprocessing-method": "fork"}):
        yield


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_gives_the_same_samples(forked_workers):
    write_shards("data", [700, 600, 3])
    source = {"path": "data", "filter": is_not_seventh, "map": Logged(fatal=800), "val_split": 9}
    with LocalCluster(n_workers=2, processes=True, **LOOPBACK) as cluster:
        with Client(cluster) as client:
            workers = set(client.run(os.getpid).values())
            result = outcome(module(source, lm=BYTES, executor=client))
            assert client.status == "running"
            noise = read_all({"path": "data", "map": noisy_amid_messages}, executor=client)
        ids, processes = logged()
        assert int(Path("log.killed").read_text()) in workers and os.getpid() not in processes
        # The dead worker's shard alone ran twice.
        assert ids == sorted(n for n in [*range(1303), *range(700, 800)] if n % 7)

        target = {"_target_": "distributed.Client", "address": cluster.scheduler_address}
        assert parts_run(module({"path": "data"}, lm=BYTES, executor=target)) == {"tokenizing": 7}
    shutil.rmtree(".cache")
    assert result == outcome(module(source, lm=BYTES))
    assert noise == read_all({"path": "data", "map": noisy_amid_messages})


def test_dasks_messages_draw_nothing_in_a_process_that_has_an_executor(forked_workers):
    with ThreadPoolExecutor(1) as threads:
        read_all(Numbers(3), executor=threads)
    before = random.getstate()
    assert dask.sizeof.sizeof(dict.fromkeys(range(99), b"x" * 1000)) > 99_000
    assert random.getstate() == before


def test_a_dask_cluster_that_a_config_makes_is_closed():
    cluster = {"_target_": "distributed.LocalCluster", "n_workers": 1, "processes": False}
    target = {"_target_": "distributed.Client", "address": cluster | LOOPBACK}
    assert len(read_all({"dataset": Numbers(9), "map": dict}, executor=target)) == 9
    assert {cluster.status.name for cluster in LocalCluster._instances} <= {"closed"}


def test_a_dask_cluster_that_has_lost_all_workers_is_no_hang(monkeypatch):
    monkeypatch.setattr(lazy_executor, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(lazy_executor, "_NO_WORKER_TIMEOUT", 0.1)
    with LocalCluster(n_workers=1, processes=False, **LOOPBACK) as cluster:
        with Client(cluster) as client:
            running = lazy_executor.LazyExecutor(lazy_executor.GivenExecutor(client))
            assert list(running.map(abs, [-1])) == [1]
            cluster.scale(0), cluster.sync(cluster._correct_state)
            with pytest.raises(SamplingError, match="executor: .*has had no worker.*are kept"):
                list(running.map(abs, [-2]))
            running.close()
