"""`partition_by` and `partition_weights`."""

import json
import pickle
from collections import Counter
from dataclasses import astuple
from itertools import islice

import datasets
import pytest
import torch

from lightning_sampling import Origin, SamplingDataModule, SamplingError, SourceMean

from support.data import Numbers, batches, flat, order, rows_of, write_jsonl
from support.ranks import on_ranks
from support.training import Evaluator, check_every_resume, fit, trainer

SIZES = {"de": 16, "en": 100, "sw": 4}
LANGS = [lang for n in range(100) for lang, size in SIZES.items() if n < size]
ROWS = [{"id": n, "lang": lang, "text": lang * (2 + n % 7)} for n, lang in enumerate(LANGS)]

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")


def web(options=None, others=None, batch_size=4, **module):
    source = {"dataset": ROWS, "partition_by": "lang", **(options or {})}
    return SamplingDataModule({"web": source, **(others or {})}, batch_size, **module)


def by_lang(data, epoch=0):
    counts = Counter(name for name, _ in order(data, epoch))
    assert counts == +Counter(data.preview(epoch).counts)
    return [counts[f"web/{lang}"] for lang in SIZES]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [16, 100, 4]),
        ({"fraction": 0.29}, [5, 28, 1]),
        ({"partition_weights": "equal"}, [40, 40, 40]),
        ({"partition_weights": "equal", "max_samples": 31}, [11, 10, 10]),
        ({"partition_weights": {"temperature": 2}}, [30, 75, 15]),
        ({"partition_weights": {"weights": {"en": 2, "*": 1}}}, [30, 60, 30]),
        ({"partition_weights": {"weights": {"sw": 1, "de": 2, "*": 0}}}, [80, 0, 40]),
    ],
)
def test_the_sources_count_is_shared_among_its_partitions(options, counts):
    data = web(options)
    assert by_lang(data) == counts
    assert all(name == f"web/{LANGS[row]}" for name, row in order(data))
    assert data.source_names == ["web/de", "web/en", "web/sw"]


@pytest.mark.parametrize(
    ("options", "other", "module"),
    [
        ({}, {}, {"temperature": 3, "epoch_size": 101}),
        ({"weight": 5, "max_samples": 47}, {"weight": 1}, {"epoch_size": 100}),
        ({"weight": 1}, {"weight": 2}, {}),
        ({"fraction": 0.5}, {"max_samples": 7}, {}),
    ],
)
def test_partitions_change_no_sources_count(options, other, module):
    others = {"zip": {"dataset": ROWS[:30], **other}}
    plain = web(options | {"partition_by": None}, others, **module).preview().counts
    data = web(options | {"partition_weights": "equal"}, others, **module)
    assert (sum(by_lang(data)), data.preview().counts["zip"]) == (plain["web"], plain["zip"])


def test_rare_ones_repeat_common_ones_rotate_and_hold_outs_come_first():
    data = web({"partition_weights": "equal", "val_split": 0.25, "stratify_by": "lang"})
    held = flat(
        zip(data.origin.sources, data.origin.rows, strict=True) for _ in data.val_dataloader()
    )
    assert Counter(name for name, _ in held) == {"web/de": 4, "web/en": 25, "web/sw": 1}
    drawn = flat(order(data, epoch) for epoch in range(5))
    assert not set(drawn) & set(held)
    assert set(Counter(rows_of(drawn, "web/en")).values()) == {2}
    assert list(Counter(rows_of(drawn, "web/sw")).values()) == [50] * 3
    whole = web({"partition_by": None, "val_split": 0.25, "stratify_by": "lang"})
    assert set(flat(whole.origin.rows for _ in whole.val_dataloader())) == {r for _, r in held}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_a_table_is_gathered_and_origins_number_the_whole(workers, batching):
    options = {"dataset": None, "path": write_jsonl("web.jsonl", ROWS), "limit": 90}
    others = {"other": datasets.Dataset.from_list(ROWS).select(range(30, 60))}
    data = web(options, others, num_workers=workers, batching=batching)
    loader = data.train_dataloader()
    loader.dataset.rows = None
    for batch in loader:
        pairs = zip(data.origin.sources, data.origin.rows, strict=True)
        assert batch["id"].tolist() == [row + 30 * (name == "other") for name, row in pairs]
        assert batching == "mixed" or len(set(data.origin.sources)) == 1


def test_names_in_a_schedule_and_in_reweight():
    schedule = [
        {"from_epoch": 1, "weights": {"web/en": 0}},
        {"from_epoch": 2, "weights": {"web": 6, "web/sw": 1}},
    ]
    options = {"weight": 3, "partition_weights": "equal"}
    data = web(options, {"zip": {"dataset": ROWS, "weight": 1}}, epoch_size=60, schedule=schedule)
    assert [by_lang(data, epoch) for epoch in range(3)] == [[15] * 3, [20, 0, 20], [20, 20, 10]]
    data = web(
        options | {"max_samples": 30}, {"zip": {"dataset": ROWS, "weight": 1}}, epoch_size=60
    )
    loader = iter(data.train_dataloader())
    list(islice(loader, 5))
    data.reweight({"web/sw": 9, "web/en": 0})
    assert data.weights == {"web/de": 0.05, "web/en": 0, "web/sw": 0.45, "zip": 0.5}
    after = flat(data.origin.sources for _ in loader)
    assert Counter(after) == {"web/de": 2, "web/sw": 18, "zip": 20}
    data.reweight({"web": 0})
    assert data.weights["zip"] == 1


@pytest.mark.slow
def test_every_resume_and_the_mean_by_partition():
    options = {"partition_weights": {"temperature": 2}, "max_samples": 14, "val_split": 0.2}
    check_every_resume(lambda: web(options | {"fields": {"id": "id"}}, batching="per_source"))
    data = web(options | {"stratify_by": "lang"})
    model = fit(data, Evaluator([*data.source_names, "web"]), max_epochs=1)
    held = flat(origin.rows for origin in model.evaluated[-6:])
    for name in data.source_names:
        own = [row for row in held if name.endswith(LANGS[row])]
        assert model.means[name] == pytest.approx(sum(own) / len(own))
    assert model.means["web"] == model.means["overall"] == pytest.approx(sum(held) / 24)
    model.trainer.save_checkpoint("last.ckpt")
    model.trainer.validate(model, data, "last.ckpt", verbose=False)


def test_only_a_partition_counts_for_a_whole():
    data, mean = SamplingDataModule({"a": [1], "a/b": [3]}, 2), SourceMean(["a", "a/b"])
    mean.update(next(iter(data.train_dataloader())).float(), data.origin)
    assert mean.compute() == {"a": 1, "a/b": 3, "overall": 2}
    mean = SourceMean(["web"])
    mean.update(torch.tensor([1.0, 3.0]), Origin(["web/en", "web/de"], [0, 1], [False] * 2))
    assert mean.compute() == {"web": 2, "overall": 2}


def _balanced():
    data = web({"partition_weights": "equal", "val_split": 0.25}, num_workers=1)
    model = Evaluator(data.source_names)
    trainer(devices=2, strategy="ddp", max_epochs=1).fit(model, datamodule=data)
    return flat(step["origin"] for step in model.steps), model.means


@pytest.mark.slow
def test_two_ranks():
    (first, means), (second, other_means) = on_ranks(2, _balanced)
    alone = web({"partition_weights": "equal", "val_split": 0.25})
    assert sorted(first + second) == sorted(order(alone)) and means == other_means


@pytest.mark.parametrize("packing", ["none", "concat", "best_fit"])
def test_each_is_packed_by_itself_and_weighed_in_tokens(packing):
    lm = {"tokenizer": "bytes", "max_length": 16, "packing": packing}
    options = {"partition_weights": "equal", "fields": {"text": "text"}}
    data = web(options, lm=lm, weigh_by="tokens", epoch_size=300)
    tokens = Counter()
    for batch in data.train_dataloader():
        for entry, name in enumerate(data.origin.sources):
            ids = batch.input_ids[batch.origin_index == entry].tolist()
            assert set(ids) <= {*name[-2:].encode(), 256}
            tokens[name] += len(ids)
    assert [count / tokens.total() for count in tokens.values()] == pytest.approx([1 / 3] * 3, 0.03)
    whole = data.preview().to_dict()["partitioned"]["web"]
    assert whole["lm"]["train"]["documents"] == 120 and whole["token_share"] == pytest.approx(1)
    assert "web/sw" in str(data.preview()) and "sw" in str(data.show("web/sw"))


def test_one_with_too_few_tokens_is_an_error():
    lm = {"tokenizer": "bytes", "max_length": 64, "packing": "concat"}
    with pytest.raises(SamplingError, match="web/sw have too few tokens"):
        web({"fields": {"text": "text"}}, lm=lm).preview()


def test_classes_go_by_name_in_all_splits():
    def split(names, labels):
        features = datasets.Features(label=datasets.ClassLabel(names=names))
        return datasets.Dataset.from_dict({"label": labels}, features)

    splits = {"train": split(["cat", "dog"], [0, 1, 1]), "dev": split(["dog", "eel"], [0, 1])}
    source = {"dataset": splits, "val_split": "dev", "partition_by": "label"}
    for more in ({}, {"map": lambda row: {"size": 1}}):
        data = SamplingDataModule({"pets": source | more}, 9)
        assert data.preview().counts == {"pets/cat": 1, "pets/dog": 2, "pets/eel": 0}
        (batch,) = data.val_dataloader()
        names = [data.class_names("pets")[number] for number in batch["label"]]
        assert [f"pets/{name}" for name in names] == data.origin.sources
    alone = {"dataset": splits["train"], "partition_by": "label"}
    flipped = SamplingDataModule({"pets": alone | {"map": lambda row: {"label": 1 - row["label"]}}})
    assert flipped.source_names == ["pets/0", "pets/1"]


def test_a_stand_in_is_of_the_same_partition():
    rare = [n for n, lang in enumerate(LANGS) if lang == "sw"]
    data = web({"exclude": [0, *rare[1:]]})
    assert rows_of(order(data), "web/sw") == [rare[0]] * 4
    assert 0 not in rows_of(order(data), "web/de")
    data = web({"exclude": rare})
    assert by_lang(data) == [16, 100, 0] and "whole partition: 4" in str(data.preview())


def test_a_partition_whose_rows_all_fail_takes_stand_ins_from_the_largest():
    def failing(row):
        return 1 / 0 if row["lang"] == "sw" else row

    options = {"transform": failing, "max_bad_rows": 4, "val_split": 0.25, "stratify_by": "lang"}
    english = [n for n, lang in enumerate(LANGS) if lang == "en"]
    data = web(options | {"exclude": english[10:]})
    assert set(rows_of(order(data), "web/sw")) <= set(english[:10])
    assert rows_of(flat(batches(data)), "web/sw") == [
        row
        for step in range(len(data.train_dataloader()))
        for name, row in zip(*astuple(data.origin_at(0, step))[:2], strict=True)
        if name == "web/sw"
    ]
    assert not any(flat(data.origin.is_filler for _ in data.val_dataloader()))


def test_other_partition_weights_on_resume_repeat_nothing():
    data = web()
    trained = flat(data.origin.rows for _ in islice(data.train_dataloader(), 9))
    state = json.loads(json.dumps(data.state_dict()))
    changed = web({"partition_weights": "equal"}, on_mismatch="continue")
    changed.load_state_dict(state)
    with pytest.warns(match="The mixture changed"):
        trained += flat(changed.origin.rows for _ in changed.train_dataloader())
    english = [row for row in trained if LANGS[row] == "en"]
    assert len(set(english)) == len(english) > 50
    assert flat(changed.origin_at_step(step).rows for step in range(30)) == trained


@pytest.mark.slow
def test_a_thousand_partitions_fit_one_screen_and_a_pickle():
    table = datasets.Dataset.from_dict({"id": range(5000), "key": [n % 1000 for n in range(5000)]})
    source = {"dataset": table, "partition_by": "key", "limit": 4999}
    data = SamplingDataModule({"s": source}, 500)
    text = str(data.preview())
    assert len(text.splitlines()) < 24 and "s has 1,000 partitions" in text
    assert text.count("beyond limit: 1") == 1
    assert data.preview()._repr_html_().count("<tr>") == 12 and data.preview().plot().axes
    assert batches(pickle.loads(pickle.dumps(data))) == batches(data)


@pytest.mark.parametrize(
    ("options", "module", "message"),
    [
        ({"partition_by": "language"}, {}, "partition_by: there is no column 'language'"),
        ({"dataset": Numbers(10_001), "partition_by": "id"}, {}, "'id' has 10,001 values"),
        ({"partition_weights": "even"}, {}, "partition_weights: 'even' is not a choice"),
        ({"partition_weights": {"weights": {"en": 1}}}, {}, "leaves out de, sw"),
        ({"partition_weights": {"weights": {"eng": 1, "*": 1}}}, {}, "'eng' is no .* mean en"),
        ({"partition_weights": {"weights": {"*": 0}}}, {}, "gives no partition a weight"),
        ({"partition_weights": {"weights": {"*": -1}}}, {}, r"weights\.\*: -1 is too small"),
        ({"partition_weights": "equal", "partition_by": None}, {}, "no partitions to weigh"),
        ({"weight": 1, "filter": lambda row: False}, {}, "sources.web: has no training rows"),
        ({"weight": 1, "val_split": 120}, {}, "sources.web: has no training rows"),
        ({}, {"others": {"web/en": ROWS}}, "makes a source web/en, and there is one"),
        ({}, {"schedule": [{"from_epoch": 1, "weights": {"web/en": 1}}]}, "leaves out web/de"),
        (
            {"weight": 1},
            {"schedule": [{"from_step": 9, "weights": {"web/eng": 1}}]},
            "schedule.0.weights: names web/eng, no partition. Did you mean web/en",
        ),
    ],
)
def test_bad_input_is_named(options, module, message):
    with pytest.raises(SamplingError, match=message):
        web(options, **module).setup("fit")
