"""A table that is split and typed a block at a time is the one that `csv` gives row by row."""

import random
from pathlib import Path

import pyarrow as pa
import pytest

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import delimited, read_chunks, records, text
from lightning_sampling.files.formats.chunks import START_OVER, Bookmark

from support.readers import outcome

CELLS = {
    "int": ["0", "-0", "7", "-12", "2019", "999999999999999999"],
    "float": ["0.1", "-0.0", "7", "1e5", "-.5", "2.5E-03", "-inf", "0.3000000000000000444", "1e99"],
    "comma": ["1,5", "-,25", "3", "1,234"],
    "thousands": ["1.234", "12.500", "-999.000", "5"],
    "exponent": ["1e5", "3", "inf"],
    "bool": ["true", "FALSE", "True"],
    "code": ["007", "12345"],
    "empty": [""],
    "text": ["a", "é😀", "NA", 'a "b"', '"', "a,b;c\td", "two\nlines", "x\r\n\ry", " a", "\ufeffa"],
}  # fmt: skip
ODD = [
    " 7", "7\u00a0", "+7", "1_0", "0x1F", "1.", "1e100", "9" * 19, "9" * 30, "٣", "²", "falſe",
    "1\n2", "Inf", "NAN", " NA", "?", " ", "\x1a", "a\0", "a\u2028\x0c", "2024-01-02",
    *(cell for cells in CELLS.values() for cell in cells),
]  # fmt: skip
BREAKS = ["\n", "\r", "\r\n", " ", '"', '""', ",", ";", "\n,,\n", '\n""\n', "\n \n", "\udcff", ""]
LOADS = [
    {"dtype": "str"}, *({"dtype": {"c0": kind}} for kind in ("int", "float", "bool")),
    {"decimal": ","}, {"decimal": "."}, {"thousands": "."}, {"quotechar": ""}, {"quotechar": "'"},
    {"skiprows": 2}, {"column_names": ["x", "y"]}, {"max_row_bytes": 40}, {"encoding": "latin-1"},
]  # fmt: skip


def table(rng, kinds, delimiter):
    oddness, quoting = rng.choice([0, 0, 0.01, 0.1]), rng.choice([0, 0, 0.3, 1])
    end = rng.choice(["", "", "", delimiter]) + rng.choice(["\n", "\n", "\r\n", "\r", "\r\r\n"])

    def cell(kind):
        value = rng.choice(ODD if rng.random() < oddness else CELLS[kind])
        value = rng.choice(["", "NA", "null"]) if rng.random() < 0.05 else value
        if set(value) & {delimiter, *'"\r\n'} or rng.random() < quoting:
            return '"' + value.replace('"', '""') + '"'
        return value

    header = [f"c{index}" for index in range(len(kinds))]
    rows = [header] * (rng.random() < 0.9) + [map(cell, kinds) for _ in range(rng.randint(1, 30))]
    content = rng.choice(["", "", "", "Title\n"]) + end.join(map(delimiter.join, rows))
    if rng.random() < 0.3:
        at = rng.randint(0, len(content))
        content = content[:at] + rng.choice(BREAKS) + content[at + rng.randrange(2) :]
    return (content + rng.choice([end, ""])).encode(errors="surrogateescape")


def generated(seed):
    """The arguments of `outcome`, and sizes of a block, and of a chunk in rows and characters."""
    rng = random.Random(seed)
    kinds, delimiter = rng.choices(list(CELLS), k=rng.randint(1, 4)), rng.choice(",,;\t")
    names = ["a.csv", "b.csv"][: rng.choice([1, 1, 1, 2])]
    for name in names:
        Path(name).write_bytes(table(rng, kinds, delimiter))
    options = {
        "names": names,
        "load": rng.choice([{}, rng.choice(LOADS)]) | rng.choice([{}, {"delimiter": delimiter}]),
        "max_bad_rows": rng.choice([0, 3]),
        "partition": rng.choice([{}, {}, {"c1": 1, "lang": None}]),
    }
    return (
        options,
        rng.choice([30, 100, 1 << 20]),
        rng.choice([3, 10, 4096]),
        rng.choice([50, 9999]),
    )


def test_tables_give_the_same_rows_and_messages(monkeypatch, seeds=range(150)):
    split_records, splits = records.split_records, []

    def counted(*arguments):
        splits.append(split_records(*arguments))
        return splits[-1]

    for seed in seeds:
        options, block, rows, characters = generated(seed)
        monkeypatch.setattr(text, "CHUNK_BYTES", block)
        monkeypatch.setattr(delimited, "_CHUNK_ROWS", rows)
        monkeypatch.setattr(delimited, "_HELD_CHARACTERS", characters)
        monkeypatch.setattr(records, "split_records", lambda *arguments: None)
        slow = outcome(**options)
        monkeypatch.setattr(records, "split_records", counted)
        assert outcome(**options) == slow, seed
    assert len(splits) / 2 < sum(map(bool, splits)) < len(splits)


def chunks_of(content):
    Path("a.csv").write_text(content)
    return list(read_chunks(DataFile.local("sources.s", {}, "a.csv"), Bookmark(), whole=True))


def test_a_regular_table_takes_one_pass_and_no_python_rows(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 1000)
    *chunks, last = chunks_of("n,x,ok,text\n" + '1,2.5,true,"a\n""b"""\nNA,3,,c\n' * 3000)
    assert [type(chunk.rows) for chunk in chunks] == [pa.RecordBatch] * 2
    assert last.texts == {"n": False, "x": False, "ok": False, "text": True}
    assert chunks[1].rows[-2:].to_pylist() == [
        {"n": 1, "x": 2.5, "ok": True, "text": 'a\n"b"'},
        {"n": None, "x": 3.0, "ok": None, "text": "c"},
    ]


@pytest.mark.parametrize(("late", "first"), [("2.5", 1.0), ("007", "1")])
def test_a_late_cell_changes_the_type_of_rows_already_written(late, first, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_ROWS", 4)
    chunks = chunks_of("n,text\n" + "1,a\n" * 9 + f"{late},b\n")
    assert [chunk.bookmark for chunk in chunks].index(START_OVER) == 2
    rows = [{"n": first, "text": "a"}] * 9 + [{"n": type(first)(late), "text": "b"}]
    assert outcome(["a.csv"], {}) == list(map(repr, rows * 2))
