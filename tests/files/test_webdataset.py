import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pytest
from PIL import Image

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.files.formats import webdataset

from support.data import flat, read_all, write_jsonl
from support.ranks import on_ranks
from support.training import check_every_resume, fit

BOTH = pytest.mark.parametrize("streaming", [False, True])


def picture(number):
    Image.new("RGB", (4, 3), (number % 256, 0, 0)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def sample(number):
    files = {"cls": b"%d" % number, "png": picture(number), "json": json.dumps({"n": number})}
    return [(f"d/{number:04}.{extension}", content) for extension, content in files.items()]


def write_tar(path, files):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as tar:
        for name, content in files:
            header = tarfile.TarInfo(name)
            if content is None:
                header.type, header.linkname, content = tarfile.LNKTYPE, "other", b""
            content = content.encode() if isinstance(content, str) else content
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def write_tars(pattern, sizes, start=0):
    for number, size in enumerate(sizes):
        write_tar(pattern % number, flat(map(sample, range(start, start + size))))
        start += size


def rows_of(path, streaming, size, **source):
    stream = {"streaming": True, "max_samples": size} if streaming else {}
    return read_all({"path": path, **stream, **source})


def labels(*arguments, **source):
    return [row["cls"] for row in rows_of(*arguments, **source)]


@BOTH
def test_rows_are_those_of_datasets(streaming):
    write_tars("set/s-%03d.tar", [6, 3])
    expected = datasets.load_dataset("webdataset", data_files="set/*.tar", split="train")
    for row, other in zip(rows_of("set/s-{000..001}.tar", streaming, 9), expected, strict=True):
        assert np.array_equal(row.pop("png"), other.pop("png"))
        assert row == other | {"__url__": Path(other["__url__"]).name}


@BOTH
def test_ways_to_name_shards(streaming, server):
    write_tars("set/s-%02d.tar", [2] * 11)
    write_tars("zipped/%d.tar.gz", [11]), write_tars("zipped/1%d.tgz", [11], 11)
    memory = fsspec.filesystem("memory")
    memory.put("set", root := f"memory://{Path.cwd().name}", recursive=True)
    ranged = "s-{00..10}.tar"
    local = ["set", "set/*.tar", "zipped", f"set/{ranged}", ["set/s-0{0..9}.tar", "set/s-10.tar"]]
    for path in (*local, f"{server.url}/set/{ranged}", f"{root}/{ranged}", root):
        assert labels(path, streaming, 22) == list(range(22)), path
    assert labels("set/s-{02..01}.tar", streaming, 4) == [4, 5, 2, 3]
    assert labels("set/s-{00,{04..08..4}}.tar", streaming, 6) == [0, 1, 8, 9, 16, 17]
    assert labels("set/s-{00,10}.tar", streaming, 4) == [0, 1, 20, 21]
    for top in ("set", f"{server.url}/set", root):
        with pytest.raises(SamplingError, match=r"sources.s.path: .*s-11.tar"):
            labels(f"{top}/s-{{09..11}}.tar", streaming, 2)
    with pytest.raises(SamplingError, match="names over 1,000,000 files"):
        labels("set/s-{0..99999999999}.tar", streaming, 2)
    memory.rm(root, recursive=True)


@BOTH
def test_splits_and_hold_outs(streaming):
    write_tars("set/train-%d.tar", [5, 5]), write_tars("set/val-%d.tar", [3], 10)
    stream = {"streaming": True, "max_samples": 8} if streaming else {}
    for path in ("set", {"train": "set/train-{0..1}.tar", "validation": "set/val-*.tar"}):
        source = {"path": path, "val_split": "validation", "test_split": 2, **stream}
        data = SamplingDataModule({"s": source | {"fields": {"x": "png", "y": "json.n"}}}, 8)
        loaders = data.train_dataloader(), data.test_dataloader(), data.val_dataloader()
        (train,), (test,), (val,) = map(list, loaders)
        assert sorted(train["y"].tolist() + test["y"].tolist()) == list(range(10))
        assert val["y"].tolist() == val["x"][:, 0, 0, 0].tolist() == [10, 11, 12]


def test_paths_that_hold_other_data_load_as_that():
    write_tars("set/%d.tar", [2]), write_jsonl("set/rows.jsonl", [{"cls": 7}])
    with pytest.raises(SamplingError, match="would not read 0.tar"):
        labels("set", False, 1)
    assert labels("set", False, 2, load={"format": "webdataset"}) == [0, 1]
    write_tars("shards/%d.tar", [2]), Path("shards/sizes.json").write_text('{"0.tar": 2}')
    assert labels("shards", False, 2) == [0, 1]
    with pytest.raises(SamplingError, match="mixes jsonl, webdataset"):
        labels("set/*", False, 1)
    Path("{1..2}").mkdir(), write_jsonl("{1..2}/{a,b}.jsonl", [{"cls": 8}])
    for path in ("{1..2}", "{1..2}/*.jsonl", "{1..2}/{a,b}.jsonl"):
        assert labels(path, False, 1) == [8]


@BOTH
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_shard_that_is_cut_anywhere_is_an_error(streaming, name):
    whole = Path(write_tar(name, sample(0) + sample(1))).read_bytes()
    end = 12 * 512 + 1 if name == "a.tar" else len(whole)
    for size in [*range(0, end, 256 if name == "a.tar" else 40), end - 2]:
        Path(name).write_bytes(whole[:size])
        with pytest.raises(SamplingError, match=f"sources.s: .*{name}: cannot be read"):
            rows_of(name, streaming, 2, max_bad_rows=5)


@BOTH
def test_a_damaged_shard_is_an_error(streaming):
    whole = Path(write_tar("a.tar", sample(0) + sample(1))).read_bytes()
    for content, message in [
        (whole + whole, "goes on after its end mark"),
        (whole[:3072] + bytes(512) + whole[3584:], "goes on after its end mark"),
        (whole[:3072] + b"x" * 512 + whole[3584:], "damaged"),
    ]:
        Path("a.tar").write_bytes(content)
        with pytest.raises(SamplingError, match=message):
            rows_of("a.tar", streaming, 2)
    write_tar("a.tar", sorted(sample(0) + sample(1), key=lambda file: file[0][-3:]))
    with pytest.raises(SamplingError, match="sample 'd/0000' are not next to each other"):
        rows_of("a.tar", streaming, 2)
    with pytest.raises(SamplingError, match="sample 'd/0000' is larger than 50 bytes"):
        rows_of(write_tar("a.tar", sample(0)), streaming, 1, load={"max_row_bytes": 50})


@BOTH
def test_a_samples_file_with_no_extension_is_an_error(streaming):
    with pytest.raises(SamplingError, match="a.tar: has 7 with no extension"):
        rows_of(write_tar("a.tar", [("7", picture(7)), ("7.cls", "7")]), streaming, 1)


@BOTH
def test_samples_with_other_files_keep_them(streaming):
    late = [("9.cls", "9"), ("9.seg.jpg", picture(9)), ("9.txt", "é"), ("9.pth", b"raw")]
    np.savez(buffer := io.BytesIO(), a=[1, 2])
    others = [("README", "x"), ("stray", "x"), ("._9.txt", "x"), ("__meta__/a.txt", "x")]
    files = [*flat(map(sample, range(8))), *late, *others, ("__x.npz", buffer.getvalue())]
    with pytest.warns(UserWarning, match="no sample of stray, with no extension"):
        rows = rows_of(write_tar("a.tar", files), streaming, 10)
    assert [row["txt"] for row in rows] == [None] * 8 + ["é", None]
    assert (rows[8]["png"], rows[8]["seg.jpg"].size, rows[8]["pth"]) == (None, (4, 3), b"raw")
    assert rows[9]["npz"]["a"].tolist() == [1, 2]


@BOTH
def test_columns(streaming):
    path = write_tar("a.tar", [*sample(0), ("1.png", "broken"), ("1.wav", "broken")])
    rows = rows_of(path, streaming, 2, load={"columns": ["cls", "__key__"]})
    assert rows == [{"cls": 0, "__key__": "d/0000"}, {"cls": None, "__key__": "1"}]
    with pytest.raises(SamplingError, match="load.columns names jpg, but it has .*png"):
        rows_of(path, streaming, 2, load={"columns": ["jpg"]})


@BOTH
@pytest.mark.parametrize(
    "bad",
    [[("1.cls", "one")], [("1.png", "broken")], [("1.png", None)], [("1.cls", "1")] * 2],
)
def test_a_bad_sample_is_a_bad_row(streaming, bad):
    path = write_tar("a.tar", sample(0) + bad + sample(2))
    with pytest.raises(SamplingError, match=r"sources.s.* row 1\b"):
        rows_of(path, streaming, 2)
    assert set(labels(path, streaming, 2, max_bad_rows=1)) == {0, 2}


def test_the_cache_holds_pictures_encoded_and_follows_a_shards_name():
    Image.new("RGB", (300, 300)).save(buffer := io.BytesIO(), "png")
    path = write_tar("a.tar", [("0.png", buffer.getvalue())])
    (row,) = rows_of(path, False, 1, map=lambda row: {"width": row["png"].width})
    assert row["png"].size == (row["width"], 300)
    assert sum(path.stat().st_size for path in Path(".cache").rglob("*.arrow")) < 10_000
    assert rows_of(shutil.copy(path, "b.tar"), False, 1)[0]["__url__"] == "b.tar"


def streamed(path, size, **module):
    source = {"path": path, "streaming": True, "shuffle_buffer": 5, "max_samples": size}
    return SamplingDataModule({"s": source | {"fields": {"id": "cls"}}}, **module)


@pytest.mark.parametrize("suffix", ["tar", "tgz"])
def test_a_stream_resumes_inside_a_shard(suffix, monkeypatch):
    monkeypatch.setattr(webdataset, "CHUNK_BYTES", 6000)
    for numbers in (range(25), range(25, 36)):
        # So long a name takes a header of its own.
        files = [("long" * 30 + name, content) for name, content in flat(map(sample, numbers))]
        write_tar(f"set/{numbers[0]}.{suffix}", files)
    steps = check_every_resume(lambda: streamed("set", 18, batch_size=6))
    assert sorted(flat(step["values"] for step in steps)) == list(range(36))


def on_a_rank(path, *runs):
    webdataset.CHUNK_BYTES = 4000
    results = []
    for options in runs:
        model = fit(
            streamed(path, 32, batch_size=4, num_workers=2), devices=2, max_epochs=2, **options
        )
        if "max_steps" in options:
            model.trainer.save_checkpoint("stop.ckpt")
        results.append([step["values"] for step in model.steps])
    return results


@pytest.mark.slow
def test_two_ranks_with_workers_stream_a_range_stop_and_resume(server):
    write_tars("set/%02d.tar", [4] * 16)
    path = f"{server.url}/set/{{00..15}}.tar"
    whole, first = zip(*on_ranks(2, on_a_rank, path, {}, {"max_steps": 3}), strict=True)
    assert sorted(flat(flat(whole))) == list(range(64))
    # The resume gets new processes, so that it can rely on nothing but the checkpoint.
    rest = flat(on_ranks(2, on_a_rank, path, {"ckpt_path": "stop.ckpt"}))
    assert [a + b for a, b in zip(first, rest, strict=True)] == list(whole)


@BOTH
def test_names_are_read_in_lower_case_and_fields_reach_through_their_dots(streaming):
    files = [
        ("0.txt", "a"),
        ("0.info.json", '{"n": 1}'),
        ("1.TXT", "b"),
        ("1.Info.JSON", '{"n": 2}'),
    ]
    rows = rows_of(write_tar("a.tar", files), streaming, 2, fields={"t": "txt", "n": "info.json.n"})
    assert rows == [{"t": "a", "n": 1}, {"t": "b", "n": 2}]


@pytest.mark.parametrize("name", ["0.txt.gz", "0.npz"])
def test_the_row_limit_holds_for_a_compressed_member(name):
    np.savez_compressed(buffer := io.BytesIO(), a=np.zeros(10**5, np.uint8))
    content = buffer.getvalue() if name == "0.npz" else gzip.compress(b"a" * 10**5)
    path = write_tar("a.tar", [(name, content)])
    assert rows_of(path, False, 1, load={"max_row_bytes": 2 * 10**5})
    with pytest.raises(SamplingError, match="larger than 10,000 bytes"):
        rows_of(path, False, 1, load={"max_row_bytes": 10**4})
