"""The cache gives the rows of a fresh build, is private, and can be cleared beside a job."""

import io
import multiprocessing
import os
import sqlite3
import stat
from fractions import Fraction
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.cache import progress
from lightning_sampling.cache.__main__ import main
from lightning_sampling.errors import suggest

from support.data import read_all, write_jsonl

ROWS = [{"id": number} for number in range(6)]


def ids(source):
    return [row["id"] for row in read_all(source)]


@pytest.mark.parametrize("options", [{}, {"num_proc": 2}, {"batched": True}])
def test_a_file_that_a_function_reads_is_part_of_its_key(options):
    def source():
        blocked = cache(lambda: Path("blocklist.txt").read_text().split())

        def keep(row):
            with open("calls", "a") as calls:
                calls.write("x")
            if options.get("batched"):
                return [str(each) not in blocked() for each in row["id"]]
            return str(row["id"]) not in blocked()

        return {"path": ["a.jsonl", "b.jsonl"], "filter": keep, **options}

    write_jsonl("a.jsonl", ROWS[:3]), write_jsonl("b.jsonl", ROWS[3:])
    for text, expected in ("0", [1, 2, 3, 4, 5]), ("5", [0, 1, 2, 3, 4]), ("0 4", [1, 2, 3, 5]):
        Path("blocklist.txt").write_text(text)
        assert ids(source()) == expected
    Path("calls").unlink(), Path("blocklist.txt").write_text("5")
    assert ids(source()) == [0, 1, 2, 3, 4] and not Path("calls").exists()


def test_so_are_a_missing_file_a_folders_names_and_a_database():
    def keep(row):
        blocked = [*os.listdir("blocked"), *sqlite3.connect("a.db").execute("pragma user_version")]
        try:
            blocked.append(Path("extra").read_text())
        except FileNotFoundError:
            pass
        return str(row["id"]) not in blocked and (row["id"],) not in blocked

    source = {"path": write_jsonl("a.jsonl", ROWS), "filter": keep}
    Path("blocked").mkdir()
    assert ids(source) == [1, 2, 3, 4, 5]
    Path("blocked/1").touch()
    assert ids(source) == [2, 3, 4, 5]
    Path("extra").write_text("2")
    assert ids(source) == [3, 4, 5]
    sqlite3.connect("a.db").execute("pragma user_version = 3")
    assert ids(source) == [0, 4, 5]


def test_a_memoized_loader_that_has_run_already_is_followed_too():
    blocked = cache(lambda: Path("blocklist.txt").read_text())
    source = {
        "path": write_jsonl("a.jsonl", ROWS),
        "filter": lambda r: str(r["id"]) not in blocked(),
    }
    for text, expected in ("012", [3, 4, 5]), ("345", [0, 1, 2]):
        Path("blocklist.txt").write_text(text), blocked()
        assert ids(source) == expected


def test_a_filter_that_remembers_an_earlier_modules_rows_does_not_run_again():
    seen = set()
    source = {"path": "a.jsonl", "filter": lambda r: not (r["id"] in seen or seen.add(r["id"]))}
    write_jsonl("a.jsonl", ROWS[:2] * 2)
    assert ids(source) == ids(source) == [0, 1]
    write_jsonl("a.jsonl", ROWS[:3] * 2)
    with pytest.raises(SamplingError, match="filter: still remembers the rows"):
        ids(source)
    seen.clear()
    assert ids(source) == [0, 1, 2]


def test_a_function_that_reads_what_a_cached_source_has_filled_gets_it_filled():
    def rows(first, has_second):
        seen = set()
        sources = {"a": {"path": write_jsonl(f"{first}.jsonl", [{"id": first}, {"id": 9}])}}
        sources["a"]["map"] = lambda row: seen.add(row["id"]) or row
        if has_second:
            sources["b"] = {"path": "b.jsonl", "filter": lambda row: row["id"] not in seen}
        data = SamplingDataModule(sources, 9, collate_fn=list)
        return sorted(row["id"] for row in next(iter(data.train_dataloader())))

    write_jsonl("b.jsonl", [{"id": number} for number in (1, 2, 3)])
    assert rows(1, has_second=False) == [1, 9]
    assert rows(1, has_second=True) == rows(2, has_second=True) == [1, 2, 3, 9]


def test_a_block_whose_bytes_were_overwritten_is_fetched_again():
    pq.write_table(pa.table({"id": range(1, 201)}), "a.parquet", row_group_size=100)
    source = {"path": "a.parquet", "on_demand": True}
    assert ids(source) == list(range(1, 201))
    with open(min(Path(".cache").glob("blocks*/*.arrow")), "r+b") as file:
        file.seek(400), file.write(bytes(400))
    assert ids(source) == list(range(1, 201))


def test_a_cache_is_private_and_an_open_one_is_not_unpickled(monkeypatch):
    pickled = {"path": write_jsonl("a.jsonl", ROWS), "map": lambda row: {"f": Fraction(1, 3)}}
    read_all(pickled)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path(".cache").iterdir()} == {0o700}
    for path in map(Path, (".cache", ".cache/v2")):
        path.chmod(0o777)
        assert read_all("a.jsonl") == ROWS
        with pytest.raises(SamplingError, match="another user.*LIGHTNING_SAMPLING_TRUST_CACHE"):
            read_all(pickled)
        Path(".cache").chmod(0o700)
    monkeypatch.setenv("LIGHTNING_SAMPLING_TRUST_CACHE", "1")
    assert read_all(pickled)[0]["f"] == Fraction(1, 3)


def test_the_command_lists_entries_and_removes_only_those_that_no_job_uses(capsys):
    for name in "abc":
        write_jsonl(f"{name}.jsonl", [{"id": name}])
    job = multiprocessing.Process(target=SamplingDataModule({"old": "a.jsonl"}).prepare_data)
    job.start(), job.join(60)
    running = SamplingDataModule({"busy": ["b.jsonl", "c.jsonl"]}, collate_fn=list, num_workers=1)
    list(running.train_dataloader())

    main(["--remove-unused", "1"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Removed 0 entries")
    assert [line.split()[:3] for line in lines if line.startswith("sources.")] == [
        ["sources.busy", "files", "2"],
        ["sources.busy", "joined", "1"],
        ["sources.old", "files", "1"],
    ]
    main(["--remove-unused", "0"])
    output = capsys.readouterr().out
    assert "Removed 1 entry" in output and "sources.old" not in output
    assert output.count("in use") == 2 and len(list(running.train_dataloader())) == 2


def test_the_command_keeps_what_a_job_on_another_node_uses(capsys):
    write_jsonl("a.jsonl", [{"id": 1}])
    job = multiprocessing.Process(target=SamplingDataModule({"s": "a.jsonl"}).prepare_data)
    job.start(), job.join(60)
    (entry,) = Path(".cache").rglob("files-*/")
    (listed := Path(".cache/jobs/0@elsewhere.job")).write_text(f"{entry.name}\n")
    main(["--remove-unused", "0"])
    assert entry.exists()
    os.utime(listed, (0, 0))
    main(["--remove-unused", "0"])
    assert not entry.exists()


@pytest.mark.parametrize("disabled", ["", "1"])
def test_progress_in_a_log_is_plain_and_rare(disabled, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", disabled)
    monkeypatch.setattr("sys.stderr", log := io.StringIO())
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    with progress.progress_bar("sources.a: mapping", 3000) as bar:
        for _ in range(3000):
            bar.update()
    assert log.getvalue() == ("" if disabled else "sources.a: mapping: 0 of 3,000 rows in 00:00\n")


def test_only_a_close_spelling_is_suggested():
    assert suggest("wieght", ["path", "weight"]) == "Did you mean weight?"
    assert suggest("repeat", ["path", "weight"]) == "Choose from: path, weight."
