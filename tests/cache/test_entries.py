"""Damaged entries, caches that cannot be written, and files that move or only look alike."""

import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.cache import manifest
from lightning_sampling.cache.entries import cached
from lightning_sampling.files import identity
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.identity import files_identity

from support.data import Numbers, read_all, write_jsonl

FORK = multiprocessing.get_context("fork")
LM = {"tokenizer": "bytes", "max_length": 16, "packing": "best_fit"}


def in_child(function):
    process = FORK.Process(target=function)
    process.start(), process.join(100), process.kill()
    assert process.exitcode == 0


def has_text(row):
    return bool(row["text"])


def packed():
    data = SamplingDataModule({"s": {"path": "a.jsonl", "filter": has_text}}, lm=LM)
    return [batch["input_ids"].tolist() for batch in data.train_dataloader()]


@pytest.fixture
def expected():
    write_jsonl("a.jsonl", [{"text": "abc" * n} for n in range(6)])
    return packed()


DAMAGE = {
    "missing": Path.unlink,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "overwritten": lambda path: path.write_bytes(b"1" * path.stat().st_size),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", DAMAGE)
def test_any_damaged_file_of_any_entry_is_built_again(kind, expected):
    files = list(Path(".cache/v2").glob("*/*"))
    assert len({file.parent for file in files}) == 4
    for file in files:
        DAMAGE[kind](file)
        with pytest.warns(match="sources.s: .* is damaged"):
            assert packed() == expected


def large_entry():
    def build(folder):
        with open("builds", "a") as builds:
            builds.write("x")
        (folder / "data").write_bytes(bytes(4 << 20))

    return cached("sources.s", "test", "key", build) / "data"


def test_one_changed_byte_is_built_again_by_one_of_many_processes():
    with open(large_entry(), "r+b") as file:
        file.seek(100_000), file.write(b"x")
    processes = [
        FORK.Process(target=lambda: os._exit(any(large_entry().read_bytes()))) for _ in "123"
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60), process.kill()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert Path("builds").read_text() == "xx"


def test_a_touched_entry_is_read_whole_once_and_kept(monkeypatch):
    large_entry().touch()
    large_entry()
    monkeypatch.delattr(manifest, "content_hash")
    large_entry()
    assert Path("builds").read_text() == "x"


def test_an_entry_of_an_earlier_release_is_neither_read_nor_removed():
    (old := Path(".cache/v2/test-key")).mkdir(parents=True)
    assert large_entry().parent.name != old.name and old.is_dir()


@pytest.fixture
def open_folder(monkeypatch):
    """One that another user may enter, since no permission stops root."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755), monkeypatch.chdir(folder)
        yield Path(folder)


def test_a_copy_that_is_read_only_serves_what_it_has_and_names_what_it_lacks(
    expected, tmp_path, open_folder, monkeypatch
):
    shutil.copytree(tmp_path, open_folder, copy_function=shutil.copy, dirs_exist_ok=True)
    write_jsonl("b.jsonl", [{"id": 1}])
    for path in [open_folder, *open_folder.rglob("*")]:
        path.chmod(0o555)
    monkeypatch.setenv("LIGHTNING_SAMPLING_CACHE", ".cache")
    monkeypatch.setattr(identity, "_MOST_AT_EVERY_START", 0)

    def read():
        os.seteuid(os.getuid() or 65534)
        assert packed() == expected
        with pytest.raises(SamplingError, match="sources.s: .*denied.*LIGHTNING_SAMPLING_CACHE"):
            read_all("b.jsonl")

    in_child(read)


def test_a_full_disk_is_named_and_nothing_is_left_on_it():
    write_jsonl("a.jsonl", [{"text": "x" * 100}] * 2000)

    def read():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(SamplingError, match="sources.s: .*too large.*free space"):
            read_all("a.jsonl")

    in_child(read)
    assert not list(Path(".cache/v2").glob("*/*")) and len(read_all("a.jsonl")) == 2000


def test_a_process_that_dies_in_map_is_named():
    with pytest.raises(SamplingError, match="sources.s.num_proc: a process died.*Lower num_proc"):
        read_all({"dataset": Numbers(3), "map": lambda row: os._exit(9), "num_proc": 2})


def test_open_sources_hold_no_file_descriptors(expected):
    source = {"path": "a.jsonl", "filter": has_text}
    before = len(os.listdir("/dev/fd"))
    data = SamplingDataModule({f"s{n}": source for n in range(10)}, 8, lm=LM)
    assert list(data.train_dataloader()) and len(os.listdir("/dev/fd")) <= before


@pytest.fixture(params=["hashed", "remembered", "too large to hash"])
def size(request, monkeypatch):
    if request.param != "hashed":
        monkeypatch.setattr(identity, "_MOST_AT_EVERY_START", 0)
    if request.param == "too large to hash":
        monkeypatch.setattr(identity, "_MOST_AT_FIRST_START", 0)
    return request.param


def alike(path, number):
    write_jsonl(path, [{"id": number}])
    os.utime(path, (1e9, 1e9))
    return path


def test_files_of_one_size_and_time_are_never_confused(size):
    assert [read_all(alike(f"{n}.jsonl", n)) for n in (1, 2)] == [[{"id": 1}], [{"id": 2}]]
    shutil.copy2("2.jsonl", "1.jsonl")
    assert read_all("1.jsonl") == [{"id": 2}]


def local(path, **changes):
    return replace(DataFile("sources.s", {}, path, None, os.path.getsize(path), ""), **changes)


def test_a_moved_file_is_the_same_file(size):
    before = files_identity([local(alike("a.jsonl", 1))], whole=True)
    os.rename("a.jsonl", "b.jsonl")
    assert files_identity([local("b.jsonl")], whole=True) == before


def test_a_moved_file_is_not_converted_again():
    read_all(alike("a.jsonl", 1))
    Path("moved").mkdir(), os.rename("a.jsonl", "moved/b.jsonl")
    assert read_all({"path": "moved", "load": {"retries": 1}}) == [{"id": 1}]
    assert len(list(Path(".cache/v2").glob("files-*/rows.arrow"))) == 1


def test_large_files_are_hashed_once(monkeypatch):
    monkeypatch.setattr(identity, "_MOST_AT_EVERY_START", 0)
    before = files_identity([local(alike("a.jsonl", 1))])
    monkeypatch.setattr(identity, "content_hash", None)
    assert files_identity([local("a.jsonl")]) == before


def test_all_that_shapes_the_rows_tells_files_apart():
    file, other = local(alike("a.jsonl", 1)), local(alike("b.jsonl", 2))
    remote = replace(file, url="s3://bucket/a.jsonl", path="bucket/a.jsonl")
    lists = [
        [file],
        [local(alike("a.txt", 1))],
        [replace(file, partition={"lang": "en"})],
        [replace(file, load={"format": "text"})],
        [file, other],
        [other, file],
        [file, remote],
        [remote, file],
        [remote],
        [replace(remote, version="2")],
        [replace(remote, path="bucket/b.jsonl")],
    ]
    assert len(set(map(files_identity, lists))) == len(lists)
