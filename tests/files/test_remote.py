"""What is asked of a server, and how often."""

import json
import struct
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingError
from lightning_sampling.files import data_file, remote
from lightning_sampling.files.compression import zstd
from lightning_sampling.files.data_file import DataFile

from support.data import read_all, write_jsonl
from support.hub import serve_hub

ROWS = [{"id": number} for number in range(300)]
SIGNED = (
    "X-Amz-Credential=AK%2F2026%2Fs3&rcd=a%3B%20f%3D%27x%27&se=00%3A00Z&m=*&sig=a%2Bb%2fc%7E%3D"
)


@pytest.fixture
def waits(monkeypatch):
    slept = []
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=slept.append, time=time.time))
    return slept


@pytest.fixture
def url(server):
    return f"{server.url}/{write_jsonl('a.jsonl', ROWS)}"


@pytest.mark.parametrize("insists", [False, True])
def test_a_server_that_compresses_on_the_way(server, url, insists, monkeypatch):
    monkeypatch.setattr(data_file, "_REMOTE_BLOCK", 500)
    server.compresses = lambda accepted: insists or "gzip" in accepted
    options = {"headers": {"accept-encoding": "gzip", "X-Team": "blue"}}
    assert read_all({"path": url, "load": {"storage_options": options}}) == ROWS
    sent = {
        (*headers.get_all("Accept-Encoding"), headers["X-Team"]) for *_, headers in server.asked
    }
    assert sent == {("identity", "blue")}


@pytest.mark.parametrize(
    ("asked", "wait"), [("60", 60), ("date", 100), ("900", 900), ("0", 0.25), ("soon", 0.25)]
)
def test_retry_after_is_honoured(server, url, waits, asked, wait):
    asked = formatdate(time.time() + 100, usegmt=True) if asked == "date" else asked
    server.fault = lambda name, number: (429, {"Retry-After": asked}) if number == 1 else None
    assert read_all(url) == ROWS and waits == [pytest.approx(wait, rel=0.2)]


def test_retry_after_is_honoured_at_setup(server, url, waits):
    server.head_fault = lambda name: None if waits else (503, {"Retry-After": 9})
    assert read_all(url) == ROWS and waits == [9]
    assert [method for method, *_ in server.asked] == ["HEAD", "HEAD", "GET"]


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("at_setup", [True, False])
def test_a_refusal_is_not_retried(server, url, waits, status, at_setup):
    server.fault, server.head_fault = lambda *_: status, lambda _: status if at_setup else None
    with pytest.raises(SamplingError, match=f"sources.s.*the server answered {status}"):
        read_all(url)
    with serve_hub() as hub:
        hub.push({"a.jsonl": b"{}"})
        hub.fault = lambda path, _: status if at_setup or "/resolve/" in path else None
        with pytest.raises(SamplingError, match=f"sources.s.*the server answered {status}"):
            read_all({"path": "hf://datasets/lab/corpus/a.jsonl", "load": hub.load})
    assert not waits and len(server.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("status", [401, 403])
def test_s3_says_that_it_refuses(server, waits, status):
    Path("corpus").mkdir(), write_jsonl("corpus/a.jsonl", ROWS)
    server.fault, server.head_fault = lambda *_: status, lambda _: status
    load = {"storage_options": {"endpoint_url": server.url}}
    with pytest.raises(SamplingError, match=f"a.jsonl cannot be reached .*answered {status}"):
        read_all({"path": "s3://corpus/a.jsonl", "load": load})
    assert not waits


def test_a_signed_url_is_sent_as_it_is(server):
    write_jsonl("a=b.jsonl", ROWS)
    server.head_fault = lambda name: 403
    assert read_all(f"{server.url}/a%3Db.jsonl?{SIGNED}") == ROWS
    assert {path for _, path, _ in server.asked} == {f"/a%3Db.jsonl?{SIGNED}"}


def test_a_redirect_is_followed_as_it_is(server, url):
    write_jsonl("my rows.jsonl", ROWS[:2])
    moved = {"a.jsonl": (302, {"Location": f"/my rows.jsonl?{SIGNED}"})}
    server.fault, server.head_fault = lambda name, _: moved.get(name), moved.get
    assert read_all(url) == ROWS[:2]
    assert server.asked[-1][1] == f"/my%20rows.jsonl?{SIGNED}"


def test_what_cannot_be_sent_as_it_is_gets_quoted(server):
    Path("set").mkdir(), write_jsonl("set/é 100%.jsonl", ROWS)
    for path in ("é 100%.jsonl", "é 100%.jsonl?note=é ü", "*.jsonl"):
        assert read_all(f"{server.url}/set/{path}") == ROWS


@pytest.mark.parametrize(
    ("path", "address"),
    [
        ("https://me:pw@h/a.csv?X-Amz-Signature=1&X-Amz-Date=2", "https://h/a.csv"),
        ("https://h/get?id=3&Expires=1&Signature=2&Key-Pair-Id=3", "https://h/get?id=3"),
        ("https://h/a b.csv?sv=1&se=2&sp=r&sig=3)", "https://h/a b.csv"),
        ("https://h/get?key=a.csv&st=3.", "https://h/get?key=a.csv&st=3."),
    ],
)
def test_an_address_keeps_what_names_a_file_and_drops_what_signs_it(path, address):
    assert DataFile("s", {}, path, path, 1, "").address == address


def test_an_address_has_the_host():
    assert DataFile("s", {}, "/d/a", "sftp://me:pw@h/d/*", 1, "").address == "sftp://h/d/a"
    assert DataFile("s", {}, "b/d/a", "s3://b/d", 1, "").address == "s3://b/d/a"
    assert DataFile("s", {}, "a", "zip://*::s3://b/z", 1, "").address == "zip://a::s3://b/z"


def write_table(path, rows, **options):
    random = np.random.default_rng(0)
    columns = {f"c{number}": random.integers(2**60, size=rows) for number in range(4)}
    columns["text"] = [random.bytes(200).hex() for _ in range(rows)]
    columns["pair"] = [{"a": number, "b": [number]} for number in range(rows)]
    pq.write_table(pa.table(columns), path, **options)
    return pa.table(columns)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gz"])
@pytest.mark.parametrize(
    ("columns", "group", "most_requests"),
    [(None, 300, 5), (None, 6000, 6), (["c2"], 1000, 9), (["pair", "c0", "c1"], 1000, 10)],
)
def test_only_the_wanted_columns_are_fetched_and_once(server, name, columns, group, most_requests):
    table = write_table(name, 6000, row_group_size=group)
    names, metadata = columns or table.column_names, pq.read_metadata(name)
    rows = read_all({"path": f"{server.url}/{name}", "load": {"columns": columns}})
    assert rows == table.select(names).to_pylist()
    wanted = sum(
        column["total_compressed_size"]
        for stored in metadata.to_dict()["row_groups"]
        for column in stored["columns"]
        if column["path_in_schema"].partition(".")[0] in names
    )
    # Arrow reads the last 64 KiB to find the footer.
    assert server.sent <= min(wanted + (64 << 10), Path(name).stat().st_size) + 6
    assert len(server.requests) <= most_requests


@pytest.mark.parametrize("gives_size", [True, False])
def test_parquet_from_a_server_without_ranges_is_downloaded_once(server, gives_size, waits):
    table = write_table("a.parquet", 2000, row_group_size=100)
    server.has_ranges, server.compresses = False, lambda accepted: not gives_size
    server.fault = lambda name, number: "cut" if number == 2 else None
    assert read_all(f"{server.url}/a.parquet") == table.to_pylist()
    # One of which only the headers are read, the one that is cut, and the whole.
    assert len(server.requests) == 3


def test_parquet_over_a_link_that_cuts_replies(server, waits):
    table = write_table("a.parquet", 4000)
    server.fault = lambda name, number: "cut" if number % 3 == 1 else None
    assert read_all(f"{server.url}/a.parquet") == table.to_pylist() and server.cuts > 2


@pytest.mark.parametrize("kind", ["long window", "skippable frame", "skippable frame, lz4"])
def test_unusual_frames(kind):
    text, name = "".join(json.dumps(row) + "\n" for row in ROWS).encode(), "a.jsonl.zst"
    if kind == "long window":
        packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
        content = packer.compress(text) + packer.flush()
    else:
        codec, name = ("lz4", "a.jsonl.lz4") if "lz4" in kind else ("zstd", name)
        skipped = struct.pack("<II4s", 0x184D2A53, 4, b"note")
        content = b"".join(
            skipped + pa.compress(half, codec, True) for half in (text[:9], text[9:])
        )
    Path(name).write_bytes(content)
    assert read_all(name) == read_all({"path": name, "streaming": True, "max_samples": 300}) == ROWS
