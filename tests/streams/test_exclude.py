"""`exclude` on a stream names rows by file and row, and moves no other sample."""

from collections import Counter
from pathlib import Path

import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, flat, write_jsonl, write_shards
from support.training import check_every_resume

SIZES = [30, 20, 25]
EXCLUDED = [("set/000.jsonl", 7), ("set/001.jsonl", 0), ("set/001.jsonl", 7)]
EXCLUDED_IDS = {7, 30, 37}


def module(exclude=None, source=None, **options):
    source = {"path": "set", "streaming": True, "shuffle_buffer": 16, **(source or {})}
    source = {"max_samples": 72, **source, "exclude": exclude}
    return SamplingDataModule({"s": source}, **{"batch_size": 6, **options})


def trained(data, rank=0, world_size=1):
    """Return the id, file, row and filler mark of each sample."""
    return flat(
        zip(batch["id"].tolist(), origin.files, origin.rows, origin.is_filler, strict=True)
        for batch in data.train_dataloader(rank, world_size)
        for origin in [data.origin]
    )


@pytest.mark.mostly_slow
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    "source, options, ranks",
    [({}, {}, 1), ({}, {"num_workers": 2}, 2), ({"val_split": 3}, {}, 1), ({"map": dict}, {}, 1)],
)
def test_only_the_excluded_rows_are_replaced(suffix, source, options, ranks):
    write_shards("set", SIZES, suffix)
    plain = flat(trained(module(None, source, **options), rank, ranks) for rank in range(ranks))
    named = [[file, row] for number, file, row, _ in plain if number in EXCLUDED_IDS]
    data = module(named, source, **options)
    given = flat(trained(data, rank, ranks) for rank in range(ranks))
    assert len(named) >= 2
    for before, after in zip(plain, given, strict=True):
        if before[0] in EXCLUDED_IDS:
            number, file, row, is_filler = after
            assert is_filler and number not in EXCLUDED_IDS
            assert number == sum(SIZES[: int(Path(file).stem)]) + row
        else:
            assert after == before


def test_pairs_a_mapping_and_a_file_name_the_same_rows():
    write_shards("set", SIZES)
    Path("rows.txt").write_text("\ufeff" + "".join(f"{file}:{row}\r\n" for file, row in EXCLUDED))
    expected = trained(module(EXCLUDED))
    assert not EXCLUDED_IDS & {number for number, *_ in expected}
    assert trained(module("rows.txt")) == expected
    assert trained(module({"000.jsonl": [7], "001.jsonl": [0, 7]})) == expected


def test_a_stream_of_one_file_takes_plain_numbers():
    write_shards("set", [20])
    given = trained(module([3, 5], {"max_samples": 18, "shuffle_buffer": None}, shuffle=False))
    assert [index for index, sample in enumerate(given) if sample[3]] == [3, 5]
    assert not {3, 5} & {number for number, *_ in given}


def test_an_excluded_document_becomes_padding_in_its_packed_sample():
    write_shards("set", SIZES)
    lm = {"tokenizer": "bytes", "max_length": 128, "packing": "best_fit"}

    def read(exclude):
        data = module(exclude, {"max_samples": 18}, lm=lm)
        batches = [(batch, data.origin) for batch in data.train_dataloader()]
        rows = flat(zip(origin.files, origin.rows, strict=True) for _, origin in batches)
        return rows, sum(int((batch["labels"] != -100).sum()) for batch, _ in batches)

    rows, labels = read(None)
    fewer_rows, fewer_labels = read([rows[0]])
    assert fewer_rows == [row for row in rows if row != rows[0]] and fewer_labels < labels


@pytest.mark.slow
def test_a_resume_is_exact():
    write_shards("set", SIZES)
    check_every_resume(lambda: module(EXCLUDED, {"max_samples": 36}))


@pytest.mark.parametrize(
    "exclude, message",
    [
        ([3], r"exclude: 3 could be a row of any of 3 files.*\[file, row\]"),
        ([["004.jsonl", 3]], r"exclude: '004.jsonl' is no file of the stream"),
        ([["000.jsonl", -1]], r"exclude: .*whole numbers from 0"),
    ],
)
def test_a_row_that_is_not_clear_is_an_error(exclude, message):
    write_shards("set", SIZES)
    with pytest.raises(SamplingError, match=message):
        module(exclude).setup("fit")


def test_a_source_with_a_length_takes_no_files():
    with pytest.raises(SamplingError, match=r"exclude: .*only a stream"):
        SamplingDataModule({"s": {"dataset": Numbers(9), "exclude": [["a", 1]]}}, 3).setup("fit")


def test_to_exclude_every_row_is_an_error():
    write_shards("set", [3])
    with pytest.raises(SamplingError, match="no row left to replace"):
        trained(module([0, 1, 2]))


@pytest.mark.parametrize(
    "buffer, options",
    [(0, {}), (16, {}), (None, {"shuffle": False})],
    ids=["none", "16", "in order"],
)
def test_no_one_row_replaces_a_whole_run(buffer, options):
    write_shards("set", [100, 100, 100])
    source = {"max_samples": 300, "shuffle_buffer": buffer}
    given = trained(module({"001.jsonl": range(100)}, source, **options))
    assert max(Counter(number for number, *_ in given).values()) <= 8


def append_mark(row):
    row["marks"].append(1)
    return {"id": len(row["marks"])}


@pytest.mark.parametrize("option", ["map", "transform"])
def test_a_replacement_is_not_a_row_that_a_function_has_edited(option):
    write_jsonl("rows.jsonl", [{"id": 0, "marks": []}] * 72)
    source = {"path": "rows.jsonl", option: append_mark, "fields": {"id": "id"}}
    assert {number for number, *_ in trained(module(range(0, 72, 2), source))} == {1}


def test_an_excluded_first_row_never_reaches_transform():
    write_shards("set", SIZES)
    source = {"transform": lambda row: {"id": row["id"] + 0 // row["id"]}, "fields": {"id": "id"}}
    assert len(trained(module([["./set/000.jsonl", 0]], source))) == 72


def test_the_state_does_not_grow_with_each_pass_over_bad_rows():
    write_shards("set", [24])
    source = {"transform": lambda row: {"id": 1 // (row["id"] % 4)}, "max_bad_rows": 6}
    data = module(None, {**source, "max_samples": 24})
    loader, saved = data.train_dataloader(), []
    for _ in range(3):
        list(loader)
        saved.append(data.state_dict()["bad_rows"][0][2])
    assert len(saved[0]) == 6 and saved[0] == saved[2]


def test_the_preview_counts_only_the_excluded_training_rows():
    write_shards("set", SIZES)
    rows = [["000.jsonl", 0], ["000.jsonl", 9], ["001.jsonl", 9], ["001.jsonl", 10]]
    data = module(rows, {"val_split": 2, "limit": 40, "max_samples": 12})
    assert data.preview().to_dict()["sources"]["s"]["unused"] == {"rows excluded": 2}
