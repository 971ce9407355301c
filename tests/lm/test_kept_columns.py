"""`lm.keep` and `lm.keep_per_token` stay with their documents and their tokens."""

import os
import random
from dataclasses import replace
from itertools import groupby, islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from lightning_sampling import LanguageModelSample, SamplingDataModule, SamplingError

from support.changing import Model, trainer
from support.data import write_jsonl
from support.models import small_model
from support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*too few row groups")

KEEP = {"keep": ["number", "name"], "keep_per_token": ["half"]}
OVERFLOWS = ["split", "truncate", "truncate_left", "truncate_middle", "drop"]


def row_of(number, length, masked=0):
    """A row whose every token tells its row, and whose `half` tells its token."""
    ids = [1000 * (number + 1) + place for place in range(length)]
    mask = [int(place >= masked) for place in range(length)]
    row = {"input_ids": ids, "loss_mask": mask, "half": [id / 2 for id in ids]}
    return row | {"number": number, "name": f"row {number}"}


def check_sample(sample):
    rows = (sample.tokens[sample.tokens >= 1000] // 1000 - 1).unique_consecutive().tolist()
    assert [number for number, _ in groupby(sample.columns["number"])] == rows
    return replace(sample)


def check(data, batch):
    entries, is_token = batch.origin_index, batch.origin_index >= 0
    assert batch.columns["number"].tolist() == data.origin.rows
    assert batch.columns["name"] == [f"row {row}" for row in data.origin.rows]
    assert batch.columns["number"][entries[is_token]].equal(batch.input_ids[is_token] // 1000 - 1)
    assert batch.columns["half"].equal((batch.input_ids * is_token).double() / 2)
    assert batch.columns.keys().isdisjoint(batch)
    return batch.input_ids.tolist()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("COLUMN_SEEDS", 18))))
def test_random_options_keep_each_value_with_its_document_and_token(seed):
    rng = random.Random(seed)
    masks = rng.choice([[0], [0, 2, 3]])
    rows = [row_of(number, rng.randint(4, 30), rng.choice(masks)) for number in range(40)]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", 8)
    way, excluded = ["cached", "streaming", "on_demand"][seed % 3], rng.sample(range(40), 5)
    source = {"path": "a.parquet", "exclude": excluded, "val_split": 0 if seed % 3 == 1 else 8}
    lm = {"packing": rng.choice(["none", "concat", "best_fit"]), "overflow": rng.choice(OVERFLOWS)}
    if way == "streaming":
        source |= {"streaming": True, "max_samples": 20, "exclude": {"a.parquet": excluded}}
    elif way == "on_demand":
        source, lm = source | {"on_demand": True}, {"overflow": rng.choice(OVERFLOWS[1:4])}
    if lm.get("packing") == "concat" and rng.random() < 0.5:
        source["lm"] = {"packing": "concat"}
    if rng.random() < 0.3:
        source["transform"] = check_sample
    lm |= KEEP | {"max_length": 16, "pad_id": 7, "pad_side": rng.choice(["left", "right"])}

    def make(**options):
        data = SamplingDataModule({"s": source}, 3, lm=lm, **options)
        return data, data.train_dataloader()

    data, loader = make(num_workers=seed % 2)
    whole = [check(data, batch) for batch in loader]
    for batch in data.val_dataloader():
        check(data, batch)
    data, loader = make(num_workers=seed % 2)
    first = [check(data, batch) for batch in islice(loader, 2)]
    data, resumed = make(num_workers=seed % 2)
    resumed.load_state_dict(loader.state_dict())
    assert first + [check(data, batch) for batch in resumed] == whole
    lm = {key: value for key, value in lm.items() if key not in KEEP}
    source["transform"] = None
    assert [batch.input_ids.tolist() for batch in make(num_workers=seed % 2)[1]] == whole


def train_on_a_rank():
    class Checking(Model):
        def training_step(self, batch):
            check(data, batch)
            self.trained += data.origin.rows
            return self.weight * 0

    rows = [row_of(number, 3 + number % 5) for number in range(24)]
    lm = KEEP | {"max_length": 8, "packing": "best_fit"}
    data = SamplingDataModule({"s": rows}, 2, lm=lm, num_workers=1)
    trainer(max_epochs=1, devices=2, strategy="ddp").fit(model := Checking(), data)
    return model.trained


@pytest.mark.slow
def test_two_ranks_with_workers_get_their_own_values():
    first, second = on_ranks(2, train_on_a_rank)
    assert len(set(first + second)) == len(first + second) > 20


def first_batch(source, batch_size=9, **lm):
    lm = {"tokenizer": "bytes", "max_length": 32, **lm}
    data = SamplingDataModule({"s": source}, batch_size, shuffle=False, lm=lm)
    return next(iter(data.train_dataloader()))


@pytest.mark.parametrize("way", [{}, {"streaming": True, "max_samples": 3}])
def test_numbers_are_tensors_of_one_type_and_anything_else_is_a_list(way):
    rows = [
        {"text": "a", "ok": True, "count": 1, "weight": weight, "tests": [1, 2], "note": note}
        for weight, note in ((1, None), (2, "x"), (0.5, None))
    ]
    source = {"path": write_jsonl("a.jsonl", rows), **way}
    columns = first_batch(source, 2, keep=["ok", "count", "weight", "tests", "note"]).columns
    assert [columns[name].dtype for name in ("ok", "count", "weight")] == [
        torch.bool,
        torch.int64,
        torch.float64,
    ]
    assert (columns["tests"], columns["note"]) == ([[1, 2], [1, 2]], [None, "x"])


def test_a_pair_has_one_value_and_pair_index_finds_it_among_other_rows():
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    rows = [{"text": "t", "n": 0}, pair | {"n": 1}, {"text": "t", "n": 2}, pair | {"n": 3}]
    batch = first_batch(rows, keep="n", packing="best_fit", max_length=9)
    assert sorted(batch.columns["n"].tolist()) == [0, 1, 2, 3]
    assert sorted(batch.columns["n"][batch.pair_index].tolist()) == [1, 3]


def test_a_name_is_a_key_of_fields_or_a_column_that_fields_leaves_out():
    row = {"q": "2+2=", "a": "5", "thumbs": False, "meta": {"id": 7}}
    source = {"dataset": [row], "fields": {"prompt": "q", "completion": "a", "label": "thumbs"}}
    for names in ["label", "meta.id"], ["thumbs", "meta.id"]:
        assert [each.item() for each in first_batch(source, keep=names).columns.values()] == [0, 7]


def test_padding_that_a_rows_mask_marks_is_removed_from_its_values_too():
    row = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "w": torch.tensor([9.0, 1, 2])}
    assert first_batch([row], keep_per_token="w").columns["w"].tolist() == [[1, 2]]


def test_true_half_precision_does_not_round_them():
    class Noting(Model):
        def training_step(self, batch):
            self.trained += [batch.columns["ref"].item(), batch.columns["w"][0, 0].item()]
            return self.weight * 0

    lm = {"max_length": 2, "keep": "ref", "keep_per_token": "w"}
    data = SamplingDataModule({"s": [{"input_ids": [1, 2], "ref": -301.7, "w": [0.1, 0]}]}, lm=lm)
    trainer(max_steps=1, precision="bf16-true").fit(model := Noting(), data)
    assert model.trained == [-301.7, 0.1]


def test_a_null_among_numbers_is_a_bad_row():
    rows = [{"text": "a", "w": weight} for weight in (1.0, None, 2.0)]
    assert first_batch({"dataset": rows, "max_bad_rows": 1}, keep="w").columns["w"].tolist() == [
        1,
        2,
    ]


def test_to_moves_the_columns():
    batch = first_batch([row_of(0, 4)], **KEEP).to("meta")
    assert batch.columns["number"].is_meta and batch.columns["half"].is_meta
    assert batch.columns["name"] == ["row 0"]


@pytest.mark.parametrize(
    ("rows", "lm", "message"),
    [
        ([{"text": "a"}], {"keep": "weigth"}, "row 0: lm.keep: there is no column 'weigth'"),
        ([{"text": "a", "w": 1}, {"text": "b", "w": None}], {"keep": "w"}, "row 1: .*w is null"),
        ([{"input_ids": [1, 2], "w": [1]}], {"keep_per_token": "w"}, "row 0: w has 1 values for 2"),
        ([{"input_ids": [1, 2], "w": "ab"}], {"keep_per_token": "w"}, "row 0: .*w is 'ab'"),
        ([{"text": "a"}], {"keep": "w", "keep_per_token": "w"}, "both name w"),
        ([{"text": "a"}], {"keep": [1]}, "lm.keep: .* is not a list of names"),
    ],
)
def test_a_column_that_cannot_be_kept_is_an_error(rows, lm, message):
    with pytest.raises(SamplingError, match=message):
        first_batch(rows, **lm)


@pytest.mark.parametrize("lm", [{"keep": "number"}, {"keep_per_token": "half"}])
def test_a_transform_that_loses_the_columns_of_some_samples_is_an_error(lm):
    def transform(sample):
        return LanguageModelSample(sample.tokens) if len(sample) == 3 else sample

    with pytest.raises(SamplingError, match="only some of the samples have the column"):
        first_batch({"dataset": [row_of(0, 3), row_of(1, 4)], "transform": transform}, **lm)


def test_the_hugging_face_trainer_gives_the_columns_to_compute_loss():
    seen = []

    class Weighing(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            seen.append(inputs.columns["w"].tolist())
            return super().compute_loss(model, inputs, **options)

    lm = {"tokenizer": "bytes", "max_length": 8, "keep": "w"}
    data = SamplingDataModule({"s": [{"text": "abc", "w": 0.5}] * 2}, 2, lm=lm)
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", max_steps=1, **quiet)
    data.attach(running := Weighing(small_model("llama"), arguments))
    running.train()
    assert seen == [[0.5, 0.5]]
