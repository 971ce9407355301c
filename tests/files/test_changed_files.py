"""A file that changes after setup is an error, and never other rows."""

import json
import os
import resource
from itertools import islice
from pathlib import Path

import fsspec
import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.files import data_file
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import text

from support.data import ids, read_all, write_jsonl, write_shards
from support.hub import serve_hub

CHANGED = r"sources.s: .*: has changed since setup"


def lines(numbers):
    return "".join(json.dumps({"id": number}) + "\n" for number in numbers).encode()


def streaming(path, load=None, workers=0, **source):
    source = {"path": path, "streaming": True, "max_samples": 80, "load": load, **source}
    return SamplingDataModule({"s": source}, 10, num_workers=workers)


def rewrite(path, change):
    """A second later, as a coarse clock would need."""
    path, time = Path(path), os.stat(path).st_mtime + 1
    content = path.read_bytes()
    if change == "replaced":
        Path("new").write_bytes(content[::-1])
        os.replace("new", path)
    else:
        changed = {"rewritten": content[::-1], "emptied": b"", "longer": content + b"\n"}
        path.write_bytes(changed[change])
    os.utime(path, (time, time))


@pytest.mark.parametrize("change", ["replaced", "rewritten", "emptied", "longer"])
@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".parquet"])
def test_a_local_file_that_changes_before_it_is_opened(suffix, change):
    paths = write_shards("set", [50, 50], suffix)
    loader = streaming("set", val_split=20).train_dataloader()
    rewrite(paths[1], change)
    with pytest.raises(SamplingError, match=f"{paths[1]}: has changed since setup"):
        ids(loader)


@pytest.mark.slow
def test_a_worker_sees_a_change_between_epochs():
    path = write_jsonl("a.jsonl", [{"id": number} for number in range(100)])
    loader = streaming(path, workers=1, val_split=20).train_dataloader()
    ids(loader)
    write_jsonl(path, [{"id": number} for number in reversed(range(100))])
    with pytest.raises(SamplingError, match=CHANGED):
        for epoch in (1, 2):
            loader.sampler.set_epoch(epoch)
            assert min(ids(loader)) >= 20


@pytest.mark.parametrize("change", ["replaced", "rewritten", "emptied"])
def test_a_local_file_that_changes_in_mid_read(change):
    Path("a.txt").write_bytes(b"a" * (3 << 20))
    with pytest.raises(SamplingError, match=CHANGED):
        with DataFile.local("sources.s", {}, "a.txt").open() as stream:
            stream.read(10)
            rewrite("a.txt", change)
            stream.read()


def test_a_copy_that_keeps_the_time_is_the_same_file():
    path = write_shards("set", [80])[0]
    loader, before = streaming(path).train_dataloader(), os.stat(path)
    Path("copy").write_bytes(Path(path).read_bytes())
    os.utime("copy", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace("copy", path)
    assert sorted(ids(loader)) == list(range(80))


@pytest.mark.slow
def test_more_streams_run_than_files_may_be_open():
    suffixes = [".jsonl", ".jsonl.gz", ".parquet"] * 100
    sources = {
        f"s{n}": {"path": write_shards(f"s{n}", [20], suffix, 20 * n), "streaming": True}
        | {"max_samples": 2, "shuffle_buffer": 0}
        for n, suffix in enumerate(suffixes)
    }
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        assert len(set(ids(SamplingDataModule(sources, 50).train_dataloader()))) == 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize(
    ("versions", "change"),
    [(["ETag"], "replaced"), (["Last-Modified"], "replaced"), ([], "longer"), ([], "emptied")],
)
def test_a_file_on_the_web_is_never_spliced(server, monkeypatch, versions, change, has_ranges):
    monkeypatch.setattr(data_file, "_REMOTE_BLOCK", 200)
    monkeypatch.setattr(text, "CHUNK_BYTES", 100)
    Path("a.jsonl").write_bytes(lines(range(80)))
    server.versions, server.has_ranges = versions, has_ranges
    # Without ranges, only a download that starts again could splice.
    server.fault = lambda name, number: rewrite(name, change) if number == 2 else None
    with pytest.raises(SamplingError, match=CHANGED):
        ids(streaming(f"{server.url}/a.jsonl").train_dataloader())
    assert len(server.requests) == 2


def test_a_change_shows_through_the_parquet_reader(server):
    path = write_shards("set", [9000], ".parquet")[0]
    server.fault = lambda name, number: os.utime(name, (1, 1)) if number == 3 else None
    with pytest.raises(SamplingError, match=CHANGED):
        read_all(f"{server.url}/{path}")


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path):
    """A folder's URL, and its `storage_options`."""
    if request.param == "memory":
        yield f"memory://{tmp_path.name}", {}
        return
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    options = {"endpoint_url": f"http://127.0.0.1:{moto.get_host_and_port()[1]}"}
    fsspec.filesystem("s3", **options).mkdir("changing")
    yield "s3://changing/set", options
    moto.stop()


def test_a_file_in_a_store_is_never_spliced(store, monkeypatch):
    monkeypatch.setattr(data_file, "_REMOTE_BLOCK", 1 << 20)
    url, options = store
    writer = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)[0]
    writer.pipe(f"{url}/a.txt", (b"a" * 9999 + b"\n") * 400)
    source = {"load": {"storage_options": options}, "max_samples": 400, "shuffle_buffer": 0}
    started, waiting = (iter(streaming(url, **source).train_dataloader()) for _ in range(2))
    assert len(list(islice(started, 2))) == 2
    writer.pipe(f"{url}/a.txt", (b"b" * 9999 + b"\n") * 400)
    for batches in (started, waiting):
        with pytest.raises(SamplingError, match=CHANGED):
            for batch in batches:
                assert {line[0] for line in batch["text"]} == {"a"}


@pytest.mark.parametrize(
    ("path", "branch"),
    [
        ("corpus", "main"),
        ("corpus/data/", "main"),
        ("corpus/data/*.jsonl", "main"),
        ("corpus@main/data/a.jsonl", "main"),
        ("corpus@v2/data", "v2"),
        ("corpus@refs/pr/1/data", "refs/pr/1"),
    ],
)
def test_the_hub_is_read_at_the_commit_that_setup_saw(path, branch):
    with serve_hub() as hub:
        hub.push({"data/a.jsonl": lines(range(500, 580))})
        hub.push({"data/a.jsonl": lines(range(80))}, branch)
        url = f"hf://datasets/lab/{path}"
        data = streaming(url, hub.load)
        loader = data.train_dataloader()
        hub.push({"data/a.jsonl": lines(range(100, 180))}, branch)
        assert sorted(ids(loader)) == list(range(80))
        repository = url.partition("/data/")[0].removesuffix("/data")
        assert set(data.origin.files) == {f"{repository}/data/a.jsonl"}
        assert min(ids(streaming(url, hub.load).train_dataloader())) == 100


def test_a_commit_that_leaves_a_file_alone_keeps_its_cache():
    with serve_hub() as hub:
        source = {"path": "hf://datasets/lab/corpus/a.jsonl", "load": hub.load}
        for other in (b"1", b"2"):
            hub.push({"a.jsonl": lines([7]), "b.txt": other})
            assert read_all(source) == [{"id": 7}]
        assert sum("/resolve/" in path for _, path, _ in hub.asked) == 1
        with pytest.raises(SamplingError, match="corpus/gone.jsonl does not exist"):
            read_all({**source, "path": "hf://datasets/lab/corpus/gone.jsonl"})
