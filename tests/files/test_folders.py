"""Links, unreadable folders, splits by name, and partitions."""

import os
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import ids, read_all, write_jsonl


def write(path, *numbers):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_jsonl(path, [{"id": number} for number in numbers])


def preview(source):
    return " ".join(str(SamplingDataModule({"a": source}).preview()).split())


def read_ids(source):
    return [row["id"] for row in read_all(source)]


@pytest.mark.parametrize("path", ["d", "d/*/*.jsonl", "d/**/*.jsonl"])
def test_a_file_with_several_names_is_read_once(path):
    write("d/v2/a.jsonl", 0, 1), write("elsewhere/b.jsonl", 2)
    os.symlink("v2", "d/latest"), os.symlink("../elsewhere", "d/w")
    os.symlink("a.jsonl", "d/v2/0.jsonl"), os.link("d/v2/a.jsonl", "d/v2/copy.jsonl")
    assert read_ids(path) == [0, 1, 2]
    assert "latest/a.jsonl (the same file as v2/a.jsonl)" in preview({"path": path, "val_split": 1})


@pytest.mark.timeout(20)
@pytest.mark.parametrize("path", ["d", "d/**/*.jsonl"])
def test_links_in_circles_end(path):
    write("beside.jsonl", 99)
    for number in range(8):
        write(f"d/{number}/a.jsonl", number)
        for target in ["..", "../..", ".", *(f"../{other}" for other in range(8))]:
            os.symlink(target, f"d/{number}/to{target.replace('/', '-')}")
    assert read_ids(path) == list(range(8))


@pytest.mark.parametrize(
    "source",
    [
        {"path": ["d/train/a.jsonl", "d/val/a.jsonl"]},
        {"path": {"train": "d/train", "dev": "d/val"}, "val_split": "dev"},
        {"path": "d", "val_split": "validation"},
    ],
)
def test_one_file_is_not_listed_twice_or_in_two_splits_through_a_link(source):
    write("d/train/a.jsonl", 0), os.symlink("train", "d/val")
    with pytest.raises(SamplingError, match="sources.s.path: .*(repeat its rows|would leak)"):
        read_all(source)


@pytest.mark.parametrize("path", ["d", "d/*/*.jsonl", "d/**"])
def test_an_unreadable_subfolder_is_an_error(path, monkeypatch):
    """No mode keeps root out, so the refusal is the system call's."""
    for name in ("a", "b", ".git", "lost+found"):
        write(f"d/{name}/x.jsonl", 0)
    real, closed = os.scandir, {".git", "lost+found"}

    def scandir(folder):
        if not isinstance(folder, int) and Path(folder).name in closed:
            raise PermissionError(13, "Permission denied", folder)
        return real(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    assert read_ids(path) == [0, 0]
    closed.add("b")
    assert read_ids("d/a*/*.jsonl") == [0]
    with pytest.raises(SamplingError, match=r"sources.s.path: .*d/b/ cannot be read \(Permission"):
        read_all(path)


def test_a_link_to_nothing_is_an_error_unless_it_is_hidden():
    write("d/a.jsonl", 0), os.symlink("nobody", "d/.#a.jsonl")
    assert read_ids("d") == [0]
    os.symlink("gone.jsonl", "d/b.jsonl")
    with pytest.raises(SamplingError, match="b.jsonl is a link to gone.jsonl, which is not there"):
        read_all("d")


def test_the_preview_names_whatever_is_not_used():
    write("d/code_train.jsonl", 0), write("d/unit_test_writing.jsonl", 1), write("d/val/a.jsonl", 2)
    write("d/_old/train.jsonl", 3), write("d/.train.jsonl", 4)
    text = preview("d")
    assert "not used: test (unit_test_writing.jsonl), validation (val/a.jsonl)." in text
    assert "Not read: _old/, .train.jsonl." in text
    text = preview({"path": "d", "val_split": "validation", "test_split": "test"})
    assert "not used" not in text
    assert "Taken for test by a word in the name: unit_test_writing.jsonl." in text
    assert "Taken for validation" not in text
    assert "not used: extra." in preview({"dataset": {"train": [0], "extra": [1]}})


def test_a_split_answers_to_the_word_in_its_folder():
    write("d/training/a.jsonl", 0), write("d/val/a.jsonl", 1), write("d/dev/a.jsonl", 2)
    source = {"path": "d", "split": "training", "val_split": "val", "test_split": "dev"}
    data = SamplingDataModule({"a": source})
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert list(map(ids, loaders)) == [[0], [1], [2]]
    assert "Not read" not in preview(source)
    assert "Not read: dev/a.jsonl" in preview({"path": "d", "val_split": "val"})
    with pytest.raises(SamplingError, match="is in both training and train"):
        read_all({"path": "d", "split": "training", "val_split": "train"})


@pytest.mark.parametrize("name", [2024, "2024", "2024-01", "2024_01", "1k"])
@pytest.mark.parametrize("kind", ["path", "saved"])
def test_a_split_may_be_named_by_a_number(name, kind):
    path = {2023: write("old.jsonl", *range(3000)), name: write("new.jsonl", -1)}
    if kind == "saved":
        splits = {str(key): datasets.Dataset.from_list(read_all(p)) for key, p in path.items()}
        datasets.DatasetDict(splits).save_to_disk(path := "saved")
    data = SamplingDataModule({"a": {"path": path, "split": 2023, "val_split": name}})
    assert ids(data.val_dataloader()) == [-1] and data.preview().counts == {"a": 3000}
    with pytest.raises(SamplingError, match="2023 is also the training split"):
        read_all({"path": path, "split": 2023, "val_split": 2023})


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("path", ["d", "d/*/*/*"])
def test_hive_partitions_are_columns(path, streaming):
    table = pa.table({"id": [0, 1, 2], "lang": ["e n", "fr/ch", None], "year": [2023, 7, 2023]})
    pq.write_to_dataset(table, "d", partition_cols=["lang", "year"])

    def rows(**load):
        source = {"path": path, "streaming": streaming, "max_samples": 3, "load": load}
        return sorted(read_all(source), key=str)

    assert rows() == table.to_pylist()
    assert rows(columns=["year", "id"]) == sorted(table.select([2, 0]).to_pylist(), key=str)
    assert rows(columns=["year"]) == [{"year": 2023}, {"year": 2023}, {"year": 7}]
    assert rows(columns=["id"]) == table.select([0]).to_pylist()


def test_partitions_of_other_formats_yield_to_the_files_own_column():
    write("run=1/d/id=9/part=a/x.jsonl", 0), write("run=1/d/id=9/y=z.jsonl", 1)
    assert read_all("run=1/d") == [{"id": 0, "part": "a"}, {"id": 1, "part": None}]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_folder_of_sounds_names_its_missing_decoder(streaming, monkeypatch):
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", False)
    for name in ("d/yes/0.wav", "d/no/0.wav"):
        Path(name).parent.mkdir(parents=True), Path(name).write_bytes(b"RIFF")
    with pytest.raises(SamplingError, match="sources.s.*install 'torchcodec'") as raised:
        read_all({"path": "d/", "streaming": streaming, "max_samples": 2})
    assert "spelling" not in str(raised.value)


def test_partitions_of_listed_folders_and_of_several_splits():
    write("d/train/k=1/a.jsonl", 0), write("d/train/k=x/a.jsonl", 1), write("d/test/k=1/a.jsonl", 2)
    assert [row["k"] for row in read_all({"path": ["d/train/k=1", "d/train/k=x"]})] == ["1", "x"]
    assert read_all({"path": "d", "split": "test"}) == [{"id": 2, "k": "1"}]
    with pytest.raises(SamplingError, match="is no pattern"):
        read_all("d/**.jsonl")
