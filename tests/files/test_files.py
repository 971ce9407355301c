"""`path`: every format, and files as people and spreadsheets save them."""

import bz2
import gzip
import io
import json
import lzma
import math
import pickle
import zipfile
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.files.formats import text

from support.data import REFERENCE, ROOT, ids, read_all, write_jsonl, write_shards

ROWS = [
    {"id": 1, "text": "café, au lait", "score": 1.5},
    {"id": 2, "text": "NA", "score": 20.25},
    {"id": 3, "text": ' two\nlines; "quoted" ', "score": None},
    {"id": 4, "text": "null", "score": -3.0},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", decimal=".", end="\n", header="id,text,score"):
    def cell(value):
        if isinstance(value, str):
            return '"' + value.replace('"', '""') + '"' if value not in ("NA", "null") else value
        return "" if value is None else str(value).replace(".", decimal)

    lines = [header.replace(",", separator), *(separator.join(map(cell, r.values())) for r in ROWS)]
    return "".join(line + end for line in lines)


def codec(name):
    return pa.compress(LINES.encode(), name, asbytes=True)


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), LINES)
    return content.getvalue()


SAVED = {
    "clean.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "pipes.csv": table("|"),
    "declared.csv": "sep=;\r\n" + table(";", end="\r\n"),
    "bom.csv": table().encode("utf-8-sig"),
    "wide.csv": table("\t").encode("utf-16"),
    "title.csv": "Sales report\nExported today,,\n\n" + table(),
    "gaps.csv": table(end="\n,,\n\n"),
    "trailing.csv": table(end=",\n"),
    "spaced.csv": table(header=" id ,text , score"),
    "commas.csv": table(";", decimal=","),
    "UPPER.CSV": table(),
    "table.csv.gz": gzip.compress(table().encode()),
    "clean.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": "\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "joined.json": "".join(json.dumps(row, indent=2) for row in ROWS),
    "my data [v1].jsonl": LINES,
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "rows.jsonl.bz2": bz2.compress(LINES.encode()),
    "rows.jsonl.xz": lzma.compress(LINES.encode()),
    "rows.jsonl.zst": codec("zstd"),
    "rows.jsonl.lz4": codec("lz4"),
}


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def streamed(source, count):
    return read_all({**source, "streaming": True, "max_samples": count})


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(name):
    write(name, SAVED[name])
    assert read_all(name) == streamed({"path": name}, 4) == ROWS


def test_columnar_files_archives_and_saved_datasets():
    arrow = pa.Table.from_pylist(ROWS)
    pq.write_table(arrow, "rows.parquet", row_group_size=3)
    pyarrow.feather.write_feather(arrow, "rows.arrow")
    datasets.Dataset(arrow).save_to_disk("saved")
    datasets.DatasetDict(train=datasets.Dataset(arrow)).save_to_disk("splits")
    write("rows.jsonl.zip", zipped("rows.jsonl"))
    for path in (
        "rows.parquet",
        "rows.arrow",
        "saved",
        "splits",
        "saved/*.arrow",
        "rows.jsonl.zip",
    ):
        assert read_all(path) == streamed({"path": path}, 4) == ROWS
    assert read_all({"path": "rows.parquet", "load": {"columns": ["id"]}})[0] == {"id": 1}


@pytest.mark.parametrize(
    ("unit", "texts"),
    [
        ("line", ["a ", "b\x0cc", "", "d"]),
        ("paragraph", ["a \r\nb\x0cc", "d"]),
        ("document", ["a \r\nb\x0cc\n\nd"]),
    ],
)
def test_text(unit, texts):
    rows = read_all({"path": write("a.txt", "a \r\nb\x0cc\n\nd"), "load": {"sample_by": unit}})
    assert [row["text"] for row in rows] == texts


def test_text_that_looks_like_something_else_stays_text():
    rows = [{"when": "2024-01-02", "zip": "00123", "long": "1" * 25, "country": "NA"}] * 2
    lines = ",".join(rows[0]) + "\n" + (",".join(rows[0].values()) + "\n") * 2
    assert read_all(write("a.csv", lines)) == read_all(write_jsonl("a.jsonl", rows)) == rows


def test_one_column_and_long_cells():
    texts = ["Well, hello there my friend", "x" * 200_000, "plain"]
    lines = "text\n" + "".join(f'"{cell}"\n' for cell in texts)
    assert [row["text"] for row in read_all(write("a.csv", lines))] == texts


def test_a_skipped_title_is_announced_and_a_header_is_not_taken_for_one():
    with pytest.warns(match="a.csv: line 4 is read as the header"):
        read_all(write("a.csv", SAVED["title.csv"]))
    with pytest.raises(SamplingError, match="b.csv, line 2: has 2 cells"):
        read_all(write("b.csv", "text\nHello, world\nYes, indeed\n"))


def test_what_comes_late_in_a_large_file_is_kept(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 2000)
    early = {"id": 1, "rare": None, "mixed": 1, "meta": {"a": 1}, "tags": []}
    late = {
        "id": 2.5,
        "rare": "é",
        "mixed": "x",
        "meta": {"a": 2, "b": "c"},
        "tags": ["t"],
        "new": math.nan,
    }
    first, *_, last = read_all(write_jsonl("a.jsonl", [early] * 3000 + [late]))
    assert first == {**early, "new": None} and first["meta"]["b"] is None
    assert math.isnan(last.pop("new")) and {**last, "new": late["new"]} == late
    lines = ("a,b\n" + "1,2\n" * 9000 + "07,2.5\n").encode()
    assert read_all(write("a.csv", lines))[::9000] == [{"a": "1", "b": 2.0}, {"a": "07", "b": 2.5}]
    assert streamed({"path": "a.csv"}, 9001) == read_all("a.csv")


@pytest.mark.parametrize(
    ("name", "content", "message", "load", "first"),
    [
        ("a.csv", "a;b\nx;1,234\n", "load.decimal", {"decimal": ","}, {"a": "x", "b": 1.234}),
        ("a.csv", "a;b\nx;1,234\n", "load.thousands", {"thousands": ","}, {"a": "x", "b": 1234}),
        ("a.csv", "a;b,c\nx;y,z\n", "load.delimiter", {"delimiter": ";"}, {"a": "x", "b,c": "y,z"}),
        (
            "a.csv",
            "1,2\n3,4\n",
            "load.column_names",
            {"column_names": ["a", "b"]},
            {"a": 1, "b": 2},
        ),
        (
            "a.tsv",
            'a\tb\n"x" y\tz\n',
            "load.quotechar",
            {"quotechar": ""},
            {"a": '"x" y', "b": "z"},
        ),
        (
            "a.txt",
            "привет".encode("cp1251"),
            "load.encoding",
            {"encoding": "cp1251"},
            {"text": "привет"},
        ),
        ("a.json", '{"data": [{"a": 1}]}', "load.field", {"field": "data"}, {"a": 1}),
        ("a.dat", '{"a": 1}', "load.format", {"format": "jsonl"}, {"a": 1}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(name, content, message, load, first):
    with pytest.raises(SamplingError, match=f"sources.s: .*{name}.*{message}"):
        read_all(write(name, content))
    assert read_all({"path": name, "load": load})[0] == first


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "a.jsonl: is empty"),
        ("a.csv", "a,b\n", r"a.csv: has a header \(a, b\) but no rows"),
        ("a.jsonl", LINES[:-9], "a.jsonl, line 4: is not valid JSON"),
        ("a.jsonl", '{"a": 1,\n{"a": 2}\n', "a.jsonl, line 1: is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n7\n', "a.jsonl, line 2: 7 is not a row"),
        ("a.json", '[\n{"a": 1},\n{"a": }]', "a.json, line 3: is not valid JSON"),
        ("a.csv", "a,b\n1,2\n3,4\n5,6,7\n", "a.csv, line 4: has 3 cells"),
        ("a.csv", "a,b\n1,2\n3,4\n5\n", "a.csv, line 4: has 1 cells"),
        ("a.csv", 'a,b\n1,2\n3,"open\n5,6\n', "a.csv, line 3: has a quote"),
        ("a.csv", "a,a\nx,y\n", "2 columns named 'a'"),
        ("a.jsonl.gz", SAVED["rows.jsonl.gz"][:-12], "a.jsonl.gz: cannot be read"),
        ("a.jsonl.zst", SAVED["rows.jsonl.zst"][:-12], "a.jsonl.zst: cannot be read"),
        ("a.jsonl.zip", zipped("a.jsonl", "b.jsonl"), r"holds 2 files \(a.jsonl, b.jsonl\)"),
        ("a.parquet", b"PAR1 cut short", "a.parquet: cannot be read"),
        ("a.pkl", pickle.dumps(ROWS), "'.pkl' is no known format"),
    ],
)
def test_a_broken_file_is_named_with_its_line(name, content, message):
    with pytest.raises(SamplingError, match=f"sources.s: .*{message}"):
        read_all(write(name, content))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("rows.jsonl", "rows.jsonl does not exist"),
        ("there/rows", "there/rows does not exist"),
        ("there/*.csv", r"there/\*.csv matches no file"),
        (["there/000.jsonl", "there/*"], "000.jsonl 2 times"),
        ({"path": "there", "load": {"delimiter": ";"}}, "load.delimiter: ';' is set on an unknown"),
        ({"path": {"train": "there", "dev": "there/000.jsonl"}, "val_split": "dev"}, "would leak"),
    ],
)
def test_a_wrong_path_never_reaches_the_hub(source, message, monkeypatch):
    write_shards("there", [2])
    monkeypatch.delattr(datasets, "load_dataset")
    with pytest.raises(SamplingError, match=f"sources.s.*{message}"):
        read_all(source)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_name_goes_to_datasets_with_its_load_options(streaming, monkeypatch):
    """The tests fetch no Hub dataset, so the same loader reads a local repository."""
    write_shards("repository", [3, 4, 2])
    Path("repository/README.md").write_text(
        "---\nconfigs:\n- config_name: en\n  data_files:\n"
        "  - {split: train, path: '00[01].jsonl'}\n"
        "  - {split: validation, path: 002.jsonl}\n---\n"
    )
    real, asked = datasets.load_dataset, []

    def load_dataset(path, revision, **options):
        asked.append((path, revision))
        return real("repository", **options)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    source = {
        "path": "lab/corpus",
        "load": {"name": "en", "revision": "v2"},
        "streaming": streaming,
    }
    data = SamplingDataModule({"a": {**source, "val_split": "validation", "max_samples": 7}})
    assert sorted(ids(data.train_dataloader())) == list(range(7))
    assert ids(data.val_dataloader()) == [7, 8] and asked == [("lab/corpus", "v2")]


def test_folders_globs_and_lists():
    paths = write_shards("set [1]", [2, 3, 1])
    write("set [1]/README.md", "About"), write("set [1]/.hidden.jsonl", "junk")
    for path in ("set [1]", "set [1]/*.jsonl", paths, Path("set [1]")):
        assert [row["id"] for row in read_all(path)] == list(range(6))


def test_a_folder_keeps_its_test_file_out_of_training():
    Path("set").mkdir()
    write_jsonl("set/train-00.jsonl", [{"id": 0}]), write_jsonl("set/my_test.jsonl", [{"id": 1}])
    data = SamplingDataModule({"a": {"path": "set", "test_split": "test"}})
    assert (ids(data.train_dataloader()), ids(data.test_dataloader())) == ([0], [1])
    write_jsonl("set/more.jsonl", [{"id": 2}])
    with pytest.raises(SamplingError, match="more.jsonl is not"):
        read_all("set")


def test_a_changed_file_is_read_again():
    assert read_all(write_jsonl("a.jsonl", [{"id": 1}])) == [{"id": 1}]
    assert read_all(write_jsonl("a.jsonl", [{"id": 2}])) == [{"id": 2}]


def test_nothing_in_a_data_file_is_unpickled():
    bomb = pickle.dumps(ROWS)
    field = pa.field("x", pa.large_binary(), metadata={"lightning_sampling": "pickled"})
    pq.write_table(pa.table([[bomb]], schema=pa.schema([field])), "a.parquet")
    assert read_all("a.parquet") == [{"x": bomb}]
    np.save("a.npy", np.array([{}], dtype=object))
    with pytest.raises(SamplingError, match="a.npy: .*pickled objects"):
        read_all({"path": "a.npy", "load": {"row_length": 1}})


@pytest.mark.parametrize("suffix", ["bin", "npy"])
@pytest.mark.parametrize("case", REFERENCE["token_files"]["cases"])
def test_token_files(case, suffix):
    files = np.split(
        np.arange(sum(case["file_lengths"]), dtype=np.uint16), np.cumsum(case["file_lengths"])[:-1]
    )
    for number, tokens in enumerate(files):
        np.save(f"{number}.npy", tokens.astype(">i4")), tokens.tofile(f"{number}.bin")
    load = {"row_length": case["chunk"], **({"dtype": "uint16"} if suffix == "bin" else {})}
    data = SamplingDataModule({"a": {"path": f"*.{suffix}", "load": load}}, 99, shuffle=False)
    assert next(iter(data.train_dataloader()))["input_ids"].tolist() == case["rows"]
    lost = sum(length % case["chunk"] for length in case["file_lengths"])
    assert sum(data.preview().to_dict()["sources"]["a"]["unused"].values()) == lost


def test_token_files_take_their_row_length_from_their_shape_or_from_lm():
    np.save("rows.npy", np.arange(12).reshape(4, 3)), np.arange(9, dtype=np.uint8).tofile("a.bin")
    assert read_all("rows.npy")[1]["input_ids"].tolist() == [3, 4, 5]
    samples = read_all({"path": "a.bin", "load": {"dtype": "uint8"}}, lm={"max_length": 4})
    assert [sample.tokens.tolist() for sample in samples] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(SamplingError, match="a.bin: .*load.dtype"):
        read_all("a.bin")
    with pytest.raises(SamplingError, match="9 bytes, no whole number of uint16"):
        read_all({"path": "a.bin", "load": {"dtype": "uint16", "row_length": 2}})


@pytest.mark.slow
@pytest.mark.parametrize("has_ranges", [True, False])
def test_http(server, has_ranges):
    server.has_ranges = has_ranges
    paths = write_shards("web", [30], ".jsonl.gz") + write_shards("web", [9000], ".parquet", 30)
    urls = [f"{server.url}/{path}?signature=secret" for path in paths]
    assert [row["id"] for row in read_all(urls)] == list(range(9030))
    server.requests.clear()
    assert len(read_all(urls)) == 9030 and not server.requests
    with pytest.raises(
        SamplingError, match=r"gone.jsonl cannot be reached \(the server answered 404"
    ):
        read_all(f"{server.url}/gone.jsonl?signature=secret")


@pytest.mark.slow
def test_s3():
    import s3fs
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        options = {"endpoint_url": f"http://127.0.0.1:{moto.get_host_and_port()[1]}"}
        bucket = s3fs.S3FileSystem(**options)
        bucket.mkdir("corpus")
        for path in write_shards("set", [5, 6], ".parquet"):
            bucket.put(path, f"corpus/{path}")
        for path in ("s3://corpus/set", "s3://corpus/set/*.parquet"):
            source = {"path": path, "load": {"storage_options": options}}
            assert [row["id"] for row in read_all(source)] == list(range(11))
        for way in ("streaming", "on_demand"):
            data = SamplingDataModule({"a": {**source, way: True}}, 2, num_workers=2)
            assert sorted(ids(data.train_dataloader())) == list(range(11))
        bucket.put(str(ROOT / "tests/fixtures/megatron/wide.*"), "corpus/tokens/")
        tokens = {**source, "path": "s3://corpus/tokens/*.bin", "on_demand": True}
        assert read_all({**tokens, "load": {**source["load"], "row_length": 4}})
        with pytest.raises(SamplingError, match="s3://corpus/gone.csv does not exist"):
            read_all({**source, "path": "s3://corpus/gone.csv"})
    finally:
        moto.stop()


def test_a_folder_and_a_glob_read_each_data_file_once():
    Path("set/.ipynb_checkpoints").mkdir(parents=True)
    for number, name in enumerate(["_extra", "license_texts", "readme_corpus"]):
        write_jsonl(f"set/{name}.jsonl", [{"id": number}])
    write_jsonl("set/.ipynb_checkpoints/a.jsonl", [{"id": 0}]), write("set/_SUCCESS", "")
    write("set/plot.png", "")
    write("set/make.py", "")
    assert read_all("set") == read_all("set/**/*.jsonl") == [{"id": n} for n in range(3)]
    write_jsonl("set/more.jsonl.1", [{"id": 3}])
    with pytest.raises(SamplingError, match="would not read more.jsonl.1.*glob"):
        read_all("set")


def test_split_names_in_a_folder():
    Path("set").mkdir()
    write_jsonl("set/trainset.jsonl", [{"id": 0}]), write_jsonl("set/testset.jsonl", [{"id": 1}])
    assert read_all("set") == [{"id": 0}]
    write_jsonl("set/blood_test_train.jsonl", [{"id": 2}])
    with pytest.raises(SamplingError, match="could belong to train or test"):
        read_all("set")


def test_overlapping_slices_and_saved_datasets_are_refused(monkeypatch):
    rows = datasets.Dataset.from_dict({"id": range(10)})
    rows.save_to_disk("saved"), rows.to_parquet("repository/train.parquet")
    with pytest.raises(SamplingError, match="would leak"):
        read_all({"path": {"train": "saved", "dev": "./saved"}, "val_split": "dev"})
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        partial(lambda real, _, **options: real("repository", **options), datasets.load_dataset),
    )
    with pytest.raises(SamplingError, match="overlaps the training split"):
        read_all({"path": "lab/corpus", "val_split": "train[:20%]"})
    assert (
        len(read_all({"path": "lab/corpus", "split": "train[20%:]", "val_split": "train[:20%]"}))
        == 8
    )


def test_a_column_that_is_text_in_one_table_is_text_in_all():
    paths = [write("a.csv", "n,text\n1,1984\n2,NA\n"), write("b.csv", "n,text\n3,word\n")]
    assert read_all(paths) == [
        {"n": 1, "text": "1984"},
        {"n": 2, "text": "NA"},
        {"n": 3, "text": "word"},
    ]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_unicode_needs_no_option(encoding):
    lines = ["ab", "1,£5 €6 20°", "¿Qué? ¡Sí!", "It’s – well… ok", "Ċ😀\u2028\u0a0a"]
    path = write("a.txt", "\n".join(lines).encode(encoding))
    assert read_all(path) == streamed({"path": path}, 5) == [{"text": line} for line in lines]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "form", "load"),
    [
        ("a.txt", "ab\ncd\n%s\n", {}),
        ("a.txt", "ab\n\n%s\n", {"sample_by": "paragraph"}),
        ("a.txt", "ab\ncd\n%s\n", {"sample_by": "document"}),
        ("a.csv", "id,text\n1,ab\n2,%s\n", {}),
        ("a.jsonl", '"ab"\n\n{"text": "%s"}\n', {}),
        ("a.json", '[\n"ab",\n"%s"]', {}),
    ],
)
@pytest.mark.parametrize(
    ("word", "encoding"), [("café", "cp1252"), ("ışığı", "cp1254"), ("こんにちは", "shift_jis")]
)
def test_a_legacy_code_page_must_be_named(word, encoding, name, form, load, streaming):
    write(name, (form % word).encode(encoding))
    source = {"path": name, "streaming": streaming, "max_samples": 6}
    with pytest.raises(SamplingError, match=f"{name}, line 3: the bytes .*load.encoding.*cp1252"):
        read_all({**source, "load": load})
    rows = read_all({**source, "load": {**load, "encoding": encoding}})
    assert any(word in row["text"] for row in rows)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("é\n".encode() + b"plain\n" * 999 + b"\xe9\n", 1001),
        ("costs 5 €".encode()[:-1], 1),
        ("a\nb\n".encode("utf-16") + b"\x00\xd8a\x00", 3),
    ],
    ids=["damaged", "cut", "utf-16"],
)
def test_damaged_unicode_is_refused(content, line):
    with pytest.raises(SamplingError, match=f"a.txt, line {line}: the bytes .*load.encoding"):
        read_all(write("a.txt", content))


def test_a_named_encoding_must_exist_and_may_have_a_byte_order_mark():
    path = write("a.txt", "é".encode("utf-8-sig"))
    assert read_all({"path": path, "load": {"encoding": "utf-8"}}) == [{"text": "é"}]
    with pytest.raises(SamplingError, match="load.encoding: 'ansi-9' is not a known encoding"):
        read_all({"path": path, "load": {"encoding": "ansi-9"}})


@pytest.mark.parametrize("name", ["title.csv", "tabs.tsv", "clean.jsonl"])
def test_a_null_load_option_is_its_default(name, server):
    keys = ["format", "retries", "storage_options", "encoding"]
    keys += ["field"] if "json" in name else ["quotechar", "skiprows", "delimiter", "dtype"]
    for path in (write(name, SAVED[name]), f"{server.url}/{name}"):
        assert read_all({"path": path, "load": dict.fromkeys(keys)}) == ROWS


@pytest.mark.parametrize("mark", "\t|")
def test_a_quote_that_joins_whole_rows_is_an_error(mark):
    path = write("a.tsv", 'a\tb\n1\t"I begin\n2\tI end"\n'.replace("\t", mark))
    with pytest.raises(SamplingError, match="line 2: has a quote that joins 2 lines"):
        read_all(path)
    assert len(read_all({"path": path, "load": {"quotechar": ""}})) == 2
    assert len(read_all({"path": path, "load": {"quotechar": '"'}})) == 1
    assert read_all(write("b.tsv", 'a\tb\n1\t"I begin\nI end"\n'))[0]["b"] == "I begin\nI end"


def test_tool_calls_come_back_exactly_and_a_missing_key_is_null_in_a_stream_too():
    arguments = [{"n": 2.5, "city": 1}, {"zip": 7, "n": 3, "opt": None}]
    rows = [{"calls": [{"arguments": given}], "w": None} for given in arguments] + [
        {"calls": [], "w": 2}
    ]
    path = write_jsonl("a.jsonl", [{k: v for k, v in row.items() if v is not None} for row in rows])
    assert json.dumps(read_all(path)) == json.dumps(streamed({"path": path}, 3)) == json.dumps(rows)


def test_an_arrow_file_with_a_union_column_and_an_empty_batch():
    children = [pa.array([1, 2]), pa.array(["a", "b"])]
    batch = pa.record_batch({"u": pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), children)})
    with pa.ipc.new_file("u.arrow", batch.schema) as writer:
        writer.write_batch(batch.take(pa.array([], pa.int64()))), writer.write_batch(batch)
    assert read_all("u.arrow") == [{"u": 1}, {"u": "b"}]


def test_a_column_that_sources_spell_in_two_ways_is_an_error():
    data = SamplingDataModule({"a": [{"x": 1, "label": 0}], "b": [{"x": 2, "Label": 1}]}, 2)
    with pytest.raises(SamplingError, match="a has label, b has Label"):
        data.train_dataloader()
