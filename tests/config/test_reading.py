"""The table of what each way of reading supports agrees with the docs and with the errors."""

import re
from pathlib import Path

import datasets
import numpy as np
import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.config.reading import FEATURES, Reading, markdown_table

from support.blocks import write_groups
from support.data import ROOT, write_jsonl

WAYS = {
    Reading.CACHED: {},
    Reading.STREAMED: {"streaming": True},
    Reading.ON_DEMAND: {"on_demand": True},
}
IDS = {"path": "set"}
DOCUMENTS = {"path": "ids.npy", "load": {"documents": True, "eos_id": 0}}
CONCAT = {"lm": {"max_length": 4, "packing": "concat"}}
TEXT = {"path": "text.parquet"}
PACKED_TEXT = {"lm": {"tokenizer": "bytes", "max_length": 8, "packing": "concat"}}

EXAMPLES = [
    ("A format other than", {"path": "a.jsonl", "max_samples": 2}, {}),
    ("A format other than", {"path": "saved", "max_samples": 2}, {}),
    ("A token file", {"path": "ids.npy", "load": {"row_length": 4}}, {}),
    ("`num_rows`", IDS | {"shuffle_buffer": 0}, {}),
    ("`shuffle_blocks`", IDS | {"shuffle_blocks": 20}, {}),
    ("`num_proc`", IDS | {"num_proc": 1}, {}),
    ("`filter`", IDS | {"filter": bool}, {}),
    ("`hold_out_by`", IDS | {"hold_out_by": "id", "val_split": 3}, {}),
    ("`hold_out_by`", IDS | {"stratify_by": "id", "val_split": 3}, {}),
    ("`hold_out_by`", IDS | {"partition_by": "id"}, {}),
    ("One of those three", IDS | {"partition_by": "id", "map": dict}, {}),
    ("A condition", IDS | {"val_split": {"by": "id", "to": 3}}, {}),
    ("Such a condition", IDS | {"val_split": {"by": "id", "to": 3}, "map": dict}, {}),
    ("`folds`", IDS | {"folds": 2}, {}),
    ("A share", IDS | {"test_split": 0.1}, {}),
    ("A slice", IDS | {"split": "train[:90%]"}, {}),
    ("`resample", IDS | {"resample": "never"}, {}),
    ("`bucketing` by a column", IDS, {"bucketing": {"by": "id"}}),
    ("`bucketing` by tokens", IDS, {"bucketing": {"by": len}}),
    ("`load.documents`, unless", DOCUMENTS, {"lm": {"max_length": 4}}),
    ("`load.documents` with", DOCUMENTS | {"map": dict, "batched": True}, CONCAT),
]


@pytest.fixture
def files():
    write_groups(files=1, groups=20, rows=1)
    write_jsonl("a.jsonl", [{"id": 0}, {"id": 1}])
    np.save("ids.npy", np.arange(40, dtype=np.uint16) % 5)
    texts = datasets.Dataset.from_dict({"text": ["Some words."] * 4})
    texts.to_parquet("text.parquet"), texts.save_to_disk("saved")


def feature_named(start):
    return next(feature for feature in FEATURES if feature.label.startswith(start))


def raises_from(feature, reading):
    reason = feature.refusals[reading].reason.format(source="sources.s")
    return pytest.raises(SamplingError, match=re.escape(reason))


def test_the_docs_show_the_table():
    page = Path(ROOT, "docs/large-data.md").read_text()
    assert f"\n\n{markdown_table()}\n" in page + "\n", (
        "Paste what markdown_table() returns into the page."
    )


@pytest.mark.mostly_slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("label", "source", "module"), EXAMPLES)
def test_a_feature_works_or_is_refused_as_its_row_says(label, source, module, files):
    def first_batch(reading):
        data = SamplingDataModule({"s": source | WAYS[reading]}, **module)
        return next(iter(data.train_dataloader()))

    feature = feature_named(label)
    for reading in Reading:
        if reading in feature.refusals:
            with raises_from(feature, reading):
                first_batch(reading)
        else:
            assert first_batch(reading) is not None


def test_a_packed_stream_has_no_count_of_rows():
    with raises_from(feature_named("`fraction` or"), Reading.STREAMED):
        SamplingDataModule({"s": TEXT | {"streaming": True, "fraction": 0.5}}, **PACKED_TEXT)


def test_a_target_that_makes_a_stream_is_checked_at_setup():
    target = {"_target_": "builtins.set", "_args_": [[1, 2]]}
    data = SamplingDataModule({"s": {"dataset": target, "folds": 2}})
    with raises_from(feature_named("`folds`"), Reading.STREAMED):
        data.setup("fit")


def test_a_stream_that_shards_itself_has_no_first_rows():
    with raises_from(feature_named("`self_sharding` with"), Reading.STREAMED):
        SamplingDataModule({"s": {"dataset": {1, 2}, "self_sharding": True, "val_split": 1}})
