"""A Hub name under `on_demand` gives the rows that `datasets` gives, from its Parquet files."""

import socket
from pathlib import Path

import datasets
import huggingface_hub
import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.blocks import cached_blocks, write_groups
from support.data import ids, read_all
from support.hub import serve_hub

pytestmark = pytest.mark.filterwarnings("ignore:.*too few row groups")

CARD = b"""---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: [lang=en/train/1.parquet, lang=en/train/0.parquet]}
  - {split: validation, path: lang=en/held/*}
- config_name: de
  data_files: lang=de/*
- config_name: some
  data_files: lang=de/*
  filters: [[id, ">", 1]]
dataset_info:
- config_name: de
  features:
  - {name: id, dtype: {class_label: {names: [a, b, c, d]}}}
---
"""
NAME = {"path": "lab/corpus", "on_demand": True}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serve a Hub on loopback, and point `datasets` at it and at no other host."""

    def loopback_only(host, *args, lookup=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return lookup(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with serve_hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server


def files_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def repository():
    write_groups("repo/lang=en/train", files=3, groups=4, rows=5)
    write_groups("repo/lang=en/held", files=1, groups=2, rows=5, start=100)
    write_groups("repo/lang=de", files=1, groups=2, rows=2)
    Path("repo/README.md").write_bytes(CARD)
    return files_in("repo")


@pytest.mark.parametrize("split", ["train", "validation+train", "train[15:25]"])
def test_the_rows_are_those_of_datasets(split, hub, repository):
    hub.push(repository)
    expected = list(datasets.load_dataset("repo", split=split))
    assert read_all(NAME | {"split": split}) == expected


@pytest.mark.parametrize("split", ["train[:15]", "validation+train[:9]"])
def test_exclude_names_the_rows_that_it_does_when_cached(split, hub, repository):
    hub.push(repository)
    source = {"split": split, "exclude": [3, 12]}
    cached = read_all(source | {"path": "repo", "load": {"name": "en"}})
    assert {row["id"] for row in read_all(source | NAME)} == {row["id"] for row in cached}


def test_a_local_folder_with_a_config_name(repository):
    source = {"path": "repo", "load": {"name": "en"}}
    assert read_all(source | {"on_demand": True}) == read_all(source)


def test_a_config_a_revision_and_the_cards_classes(hub, repository):
    hub.push(repository, "old"), hub.push({"train.parquet": repository["lang=en/held/0.parquet"]})
    data = SamplingDataModule({"s": NAME | {"load": {"name": "de", "revision": "old"}}})
    assert sorted(ids(data.train_dataloader())) == [0, 1, 2, 3]
    assert data.class_names() == ["a", "b", "c", "d"]
    assert len(read_all(NAME)) == 10


def test_setup_fetches_no_block_and_keeps_its_commit(hub, repository):
    hub.push(repository)
    data = SamplingDataModule({"s": NAME | {"val_split": "validation"}}, 8)
    train, val = data.train_dataloader(), data.val_dataloader()
    assert not cached_blocks()
    hub.push({"README.md": CARD})
    assert sorted(ids(train)) == list(range(40)) and ids(val) == list(range(100, 110))


@pytest.mark.slow
def test_resolving_a_name_takes_no_call_of_the_api_for_each_file(hub):
    def count_calls(files):
        write_groups(f"repo{files}/data", files=files, groups=1, rows=1)
        hub.push(files_in(f"repo{files}"))
        # The first setup also reads the footers, and each thread that does so makes calls.
        SamplingDataModule({"s": NAME}).setup("fit")
        hub.asked.clear()
        SamplingDataModule({"s": NAME}).setup("fit")
        return sum(path.startswith("/api/") for _, path, _ in hub.asked)

    assert count_calls(2) == count_calls(12)


def test_a_split_that_another_source_trains_on_is_an_error(hub, repository):
    hub.push(repository)
    with pytest.raises(
        SamplingError, match="sources.b: evaluates all the rows .* that a trains on"
    ):
        SamplingDataModule({"a": NAME, "b": NAME | {"split": None, "val_split": "train"}}).preview()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"load": {"name": "some"}}, "the dataset card of lab/corpus filters its rows"),
        ({"load": {"features": 1}}, "s.load.features: 1 is set on an unknown option"),
        ({"load": {"revision": "json"}}, "lab/corpus, whose format is json, has no index"),
        ({"path": "lab/other"}, "lab/other does not exist as a file or folder, and could not"),
        ({"split": "train[5:]", "exclude": [7]}, "s.exclude: beside split: .* is ambiguous"),
        ({"split": "test"}, "there is no split 'test', only train, validation"),
    ],
)
def test_what_cannot_be_read_is_named(source, message, hub, repository):
    hub.push(repository), hub.push({"train.jsonl": b'{"id": 1}\n'}, "json")
    with pytest.raises(SamplingError, match=message):
        read_all(NAME | source)
