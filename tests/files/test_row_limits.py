"""Text, JSON and CSV are read in bounded blocks, and a row has a limit on its size and depth."""

import csv
import gzip
import io
import json
import random
import tracemalloc
from itertools import islice
from pathlib import Path

import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.files import data_file
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import delimited, read_chunks, text
from lightning_sampling.files.formats.chunks import Bookmark

from support.data import ids, read_all, write_jsonl


def chunks(name, whole=True, start=None, **load):
    file = DataFile.local("sources.s", load, name)
    return read_chunks(file, start or Bookmark(), whole=whole)


def rows_of(name, whole=True, **load):
    batches = (chunk.rows for chunk in chunks(name, whole, **load))
    return [row for b in batches for row in (b if isinstance(b, list) else b.to_pylist())]


def write(name, content, encoding="utf-8"):
    Path(name).write_bytes(content.encode(encoding))
    return name


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(params=[16, 1 << 20], ids=["across blocks", "in one block"])
def block(request, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", request.param)


BODY = "é" * 60
TWO_LINES = f"{BODY}\r\n{BODY}"


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "before", "row", "after", "load"),
    [
        ("a.txt", "a\nb\r", BODY, "\r\nc", {}),
        ("a.txt", "a\n\n", TWO_LINES, "\n\nc", {"sample_by": "paragraph"}),
        ("a.txt", "", TWO_LINES, "", {"sample_by": "document"}),
        ("a.jsonl", "{}\n\n", f'{{"a": "{BODY}"}}', "\n{}", {}),
        ("a.json", "[\n{},\n{}, ", f'{{"a":\n"{BODY}"}}', ", {}]", {}),
        ("a.json", '{"b": [1, 2],\n"d":\n[', f'"{BODY}"', "]}", {"field": "d"}),
        ("a.csv", "a,b\nx,y\n", f"x,{BODY}", "\nx,y", {}),
        ("a.csv", "a,b\nx,y\n", f'x,"{TWO_LINES}"', "\nx,y", {}),
    ],
)
def test_a_row_may_have_exactly_the_limit(name, before, row, after, load, streaming, block):
    def read(limit):
        source = {"path": name, "load": {**load, "max_row_bytes": limit}, "streaming": streaming}
        return read_all({**source, "max_samples": 4})

    write(name, before + row + after)
    size, line = len(row.encode()), 3 if before else 1
    assert BODY in str(read(size))
    message = f"sources.s: .*{name}, line {line}: .* {size - 1} bytes of load.max_row_bytes. Raise"
    with pytest.raises(SamplingError, match=message):
        read(size - 1)


@pytest.mark.parametrize(
    ("name", "head", "unit", "load"),
    [
        ("a.txt", b"", b"a" * 99 + "😀".encode(), {}),
        ("a.txt", "a".encode("utf-16"), b"a\0", {}),
        ("a.txt", b"", b"a" * 99 + b"\r", {"sample_by": "paragraph"}),
        ("a.txt", b"", b"a\n", {"sample_by": "document"}),
        ("a.jsonl", b"", b"{}", {}),
        pytest.param("a.json", b'[{"a": [', b"{},", {}, marks=pytest.mark.slow),
        ("a.json", b'{"d": ["', b'\\"', {"field": "d"}),
        ("a.csv", b'a,b\n1,"', b"a" * 30 + b"\n", {}),
    ],
)
def test_an_endless_row_is_refused_before_it_fills_memory(name, head, unit, load, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 1 << 13)
    monkeypatch.setattr(data_file, "_LOCAL_BLOCK", 1 << 13)
    Path(f"{name}.gz").write_bytes(gzip.compress(head) + gzip.compress(unit * 100_000) * 999)

    def refused():
        with pytest.raises(SamplingError, match="load.max_row_bytes"):
            rows_of(f"{name}.gz", max_row_bytes=1 << 20, **load)

    assert peak_of(refused) < 3 << 20


@pytest.mark.mostly_slow
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    ("name", "form", "between", "encoding", "load"),
    [
        ("a.json", "[%s]", ",", "utf-8", {}),
        ("a.json", "[%s]", ",", "utf-16", {}),
        ("a.json", '{"d": [%s]}', ",", "utf-8", {"field": "d"}),
        ("a.json", "%s", "", "utf-8", {}),
        ("a.jsonl", "%s", "\r", "utf-8", {}),
    ],
)
def test_small_rows_with_no_line_feed_are_not_read_whole(
    name, form, between, encoding, load, whole, monkeypatch
):
    monkeypatch.setattr(text, "CHUNK_BYTES", 1 << 12)
    monkeypatch.setattr(data_file, "_LOCAL_BLOCK", 1 << 12)
    rows = (json.dumps({"id": number, "text": "a" * 999}) for number in range(700))
    write(name, form % between.join(rows), encoding)
    found = []

    def read():
        for chunk in chunks(name, whole, max_row_bytes=2000, **load):
            found.extend(row["id"] for row in chunk.rows)

    assert peak_of(read) < 400_000 and found == list(range(700))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "shift_jis"])
def test_rows_do_not_depend_on_where_blocks_are_cut(encoding, monkeypatch):
    load = {"encoding": encoding} if encoding == "shift_jis" else {}
    for seed in range(20):
        rng = random.Random(seed)
        monkeypatch.setattr(text, "CHUNK_BYTES", rng.randint(12, 60))
        end = rng.choice(["\n", "\r\n", "\r"])
        texts = [
            "a" + "".join(rng.choices('a ",[]{}\\\f表', k=rng.randrange(99))) for _ in range(9)
        ]
        rows = [{"id": 10**n, "text": f"{each}{end}{each}"} for n, each in enumerate(texts)]
        table = io.StringIO()
        csv.writer(table, lineterminator=end).writerows([rows[0], *(row.values() for row in rows)])
        document = json.dumps({"n": 123456, "d": rows}, indent=rng.choice([None, 1]))
        for name, content, expected, options in [
            ("a.txt", end.join(texts), [{"text": each} for each in texts], {}),
            (
                "a.txt",
                (end * 2).join(row["text"] for row in rows),
                [{"text": row["text"]} for row in rows],
                {"sample_by": "paragraph"},
            ),
            ("a.jsonl", end.join(json.dumps(row, ensure_ascii=False) for row in rows), rows, {}),
            ("a.json", json.dumps(rows, ensure_ascii=False), rows, {}),
            ("a.json", document.replace("\n", end), rows, {"field": "d"}),
            ("a.csv", table.getvalue(), rows, {"delimiter": ","}),
        ]:
            assert rows_of(write(name, content, encoding), **load, **options) == expected


def test_bookmarks_are_at_the_first_line_feed_after_each_block(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 10)
    lines = ["a" * size for size in (3, 99, 4, 4, 4, 50, 1)]
    found = list(chunks(write("a.txt", "\n".join(lines))))
    bookmarks = [chunk.bookmark for chunk in found if chunk.bookmark]
    assert bookmarks == [(0, 0, 0), (2, 104, 2), (5, 119, 5), (6, 170, 6)]
    for bookmark in bookmarks:
        resumed = [row["text"] for chunk in chunks("a.txt", start=bookmark) for row in chunk.rows]
        assert resumed == lines[bookmark.row :]


def test_a_stream_resumes_once_the_limit_is_raised():
    write_jsonl("a.jsonl", [{"id": number} for number in range(6)])

    def module(limit):
        source = {"path": "a.jsonl", "streaming": True, "load": {"max_row_bytes": limit}}
        return SamplingDataModule({"s": {**source, "max_samples": 6}}, 2)

    first, second = module(50), module(500)
    seen = ids(islice(first.train_dataloader(), 1))
    second.load_state_dict(first.state_dict())
    assert sorted(seen + ids(second.train_dataloader())) == list(range(6))


def test_long_csv_rows_come_in_smaller_chunks_with_the_same_types(monkeypatch):
    monkeypatch.setattr(delimited, "_HELD_CHARACTERS", 500)
    write("a.csv", "n,text\n" + f"1,{'a' * 99}\n" * 50 + "2.5,b\n")
    found = list(chunks("a.csv", whole=False))
    assert max(len(chunk.rows) for chunk in found) == 5 and type(found[0].rows[0]["n"]) is float


@pytest.mark.parametrize("levels", [201, 400, 50_000])
@pytest.mark.parametrize(
    ("name", "form", "load"),
    [
        ("a.jsonl", "{}\n%s\n", {}),
        ("a.jsonl", "\n%s\n", {}),
        ("a.json", "[{},\n%s, {}]", {}),
        ("a.json", '{"d": [{},\n%s]}', {"field": "d"}),
    ],
)
def test_a_row_may_be_nested_200_levels(name, form, load, levels):
    def nested(depth):
        return '{"a":' + "[" * (depth - 2) + '{"b": "[{"}' + "]" * (depth - 2) + "}"

    assert json.loads(nested(200)) in rows_of(write(name, form % nested(200)), **load)
    with pytest.raises(SamplingError, match=f"{name}, line 2: is nested more than 200 levels"):
        rows_of(write(name, form % nested(levels)), **load)


@pytest.mark.parametrize(
    ("content", "load", "message"),
    [
        ('[{},\n{"a": 1},\n]', {}, "line 3: is not valid JSON .Expecting value"),
        ("[{},\n{}\n{}]", {}, "line 3: is not valid JSON .Expecting ','"),
        ('[{},\n{"a":\n tru}]', {}, "line 3: is not valid JSON"),
        ('[{},\n{"a": "cut\n\n', {}, "line 2: is not valid JSON"),
        ("[{},\n{}\n", {}, "line 2: is not valid JSON"),
        ("[{},\n7,\n{}]", {}, "line 2: 7 is not a row"),
        ("[{}]\n[{}]", {}, "line 2: has more after its array"),
        ('{"a": [], "d": 1}', {"field": "d"}, "has no list under load.field 'd'. Its keys: a, d"),
        ('{"d": [{}],\n"d": []}', {"field": "d"}, "line 2: has load.field 'd' twice"),
    ],
)
def test_a_broken_document_is_named_with_its_line(content, load, message, block):
    with pytest.raises(SamplingError, match=message):
        rows_of(write("a.json", content), **load)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(("count", "width"), [(257, 258), (258, 2)])
def test_a_stream_fills_in_keys_unless_rows_have_their_own(name, count, width):
    rows = [{"id": number, f"k{number}": 1} for number in range(count)]
    write_jsonl(name, rows) if name == "a.jsonl" else write(name, json.dumps(rows))
    assert {len(row) for row in rows_of(name, whole=False)} == {width}


def test_a_streamed_array_has_the_keys_of_its_last_row(block):
    write("a.json", json.dumps([{"a": 1}] * 200 + [{"b": 2}]))
    assert rows_of("a.json", whole=False)[::200] == [{"a": 1, "b": None}, {"a": None, "b": 2}]
