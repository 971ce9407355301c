"""Generated JSON and CSV files are read as the standard library reads them, wherever blocks end."""

import csv
import io
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_sampling import SamplingError
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import delimited, read_chunks, text
from lightning_sampling.files.formats.chunks import Bookmark

from support.data import read_all

KEYS = ["a", "text", "é", "", 'q"', "a.b", "n\0"]
VALUES = [
    "0", "-0", "7", "9223372036854775808", "1" + "0" * 30, "0.1", "-0.0", "7.0", "1e5", "5e-324",
    "0.30000000000000004", "1e400", "NaN", "-Infinity", "true", "null", '""', '"007"',
    '"2024-01-02"', '"é\u2028😀"', r'"\ud83d\ude00\u0000\/"', r'"\ud800"', r'"}\n{\"a\": 1\\"',
    "{}", "[]", "[1, 2.5]", '{"a": 1, "a": 2}', '[{"b": [null, "]"]}]',
]  # fmt: skip
MALFORMED = ["01", "1.", "+1", "-NaN", "tru", "True", r'"\x"', '"\t"', "[1,]", '"open', "1}{"]
CELLS = ["a", "é😀", "NA", 'a "b"', '"', "a,b;c\td", "two\nlines", "x\r\n\ry", " a", "a\u2028\x0c"]


def read(name, content, max_bad_rows=0, **load):
    Path(name).write_bytes(content.encode())
    file = replace(DataFile.local("sources.s", load, name), max_bad_rows=max_bad_rows)
    rows = [row for chunk in read_chunks(file, Bookmark(), whole=True) for row in chunk.rows]
    return [None if type(row) is BadRow else row for row in rows]


def make_object(rng, values):
    keys = [json.dumps(key, ensure_ascii=rng.random() < 0.5) for key in rng.sample(KEYS, 3)]
    return "{" + ", ".join(f"{key}: {rng.choice(values)}" for key in keys) + "}"


def parse_or_none(line):
    try:
        return json.loads(line)
    except ValueError:
        return None


def test_each_json_line_is_the_row_that_python_makes_or_a_bad_row(monkeypatch):
    for rng in map(random.Random, range(100)):
        monkeypatch.setattr(text, "CHUNK_BYTES", rng.choice([10, 200, 1 << 20]))
        lines = ["{}"] + [make_object(rng, VALUES * 4 + MALFORMED) for _ in range(20)]
        end = rng.choice(["\n", "\r\n", "\r", " \n\n", "\n\ufeff"])
        content = end.join(lines) + rng.choice([end, "", "\n\x1a"])
        # The text of the rows tells 7 from 7.0, and one order of keys from another.
        assert repr(read("a.jsonl", content, 99)) == repr(list(map(parse_or_none, lines)))


def test_a_json_array_has_the_rows_that_python_makes_or_names_its_bad_line(monkeypatch):
    for rng in map(random.Random, range(100)):
        monkeypatch.setattr(text, "CHUNK_BYTES", rng.choice([4, 7, 200, 1 << 20]))
        rows = [make_object(rng, VALUES) for _ in range(10)]
        content = "[" + rng.choice([",", " ,\r\n"]).join(rows) + "]"
        assert repr(read("a.json", content)) == repr(json.loads(content))
        rows[5] = f'{{"a": {rng.choice(MALFORMED)}}}'
        with pytest.raises(SamplingError, match="a.json, line 6: is not valid JSON"):
            read("a.json", "[" + ",\n".join(rows) + "]")


def test_a_table_has_the_cells_that_were_written(monkeypatch):
    for rng in map(random.Random, range(100)):
        monkeypatch.setattr(text, "CHUNK_BYTES", rng.choice([10, 100, 1 << 20]))
        monkeypatch.setattr(delimited, "_CHUNK_ROWS", rng.choice([3, 4096]))
        rows = [
            {"n": rng.choice([7, -12, None]), "text": rng.choice(CELLS), "x": rng.random() + 1}
            for _ in range(20)
        ]
        delimiter, quoting = rng.choice(",;|"), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.DictWriter(
            content := io.StringIO(), rows[0], delimiter=delimiter, quoting=quoting
        )
        writer.writeheader(), writer.writerows(rows)
        assert repr(read("a.csv", content.getvalue())) == repr(rows)


@pytest.mark.parametrize(
    ("late", "first"),
    [("2.5", 1.0), ("1e5", 1.0), *((cell, "1") for cell in ["007", "9" * 19, "٣"])],
)
def test_a_late_cell_sets_the_type_of_all_rows(late, first, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_ROWS", 4)
    Path("a.csv").write_text("n,text\n" + "1,a\n" * 9 + f"{late},b\n", encoding="utf-8")
    rows = [{"n": first, "text": "a"}] * 9 + [{"n": type(first)(late), "text": "b"}]
    assert repr(read_all("a.csv")) == repr(rows)
