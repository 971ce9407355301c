"""Buckets, quotas and a source's own batch size, as a user meets them."""

import json
import random
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch
from lightning import Fabric, Trainer

from lightning_sampling import PadCollate, SamplingDataModule, SamplingError
from lightning_sampling.order.buckets import BucketBatcher

from support.data import batches, flat, numbered, order, rows_of, write_jsonl, write_shards
from support.ranks import on_ranks
from support.training import Evaluator, Recorder, check_every_resume, fit, trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:You're resuming from a checkpoint", "ignore:The mixture changed"
)


def clips(count, start=0, longest=12):
    rng = random.Random(start)
    return [{"id": start + n, "seconds": rng.randint(1, longest)} for n in range(count)]


def speech(a=None, b=None, batch_size=3, bucketing=None, **options):
    sources = {
        "a": {"dataset": clips(40), "weight": 1, **(a or {})},
        "b": b is not False and {"dataset": clips(30, 1000, 4), "weight": 1, **(b or {})} or None,
    }
    bucketing = {"by": "seconds", "max_total": 24, "window": 12, **(bucketing or {})}
    return SamplingDataModule(
        sources, batch_size, **{"bucketing": bucketing, "epoch_size": 36} | options
    )


class Steers(Recorder):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if weights := {1: {"b": 0}, 11: {"a": 0, "b": 1}}.get(self.global_step):
            self.trainer.datamodule.reweight(weights)
        return loss

    def on_train_batch_end(self, *_):
        self.steps[-1]["is_last"] = self.trainer.is_last_batch


def test_padding_on_log_normal_lengths():
    lengths = np.random.default_rng(0).lognormal(np.log(245), 1, 200_000).clip(1, 4096).astype(int)
    bucketing = {"by": "n", "max_total": 16_384}
    data = SamplingDataModule({"s": pa.table({"n": lengths})}, bucketing=bucketing)
    drawn = [batch["n"] for batch in data.train_dataloader()]
    padded, sizes = [len(batch) * int(batch.max()) for batch in drawn], list(map(len, drawn))
    assert max(padded) <= 16_384 and sum(sizes) == 200_000
    assert (padding := 1 - lengths.sum() / sum(padded)) < 0.02
    figures = data.preview().to_dict()["bucketing"]
    assert figures["padding"] == pytest.approx(padding)
    assert (figures["fewest_rows"], figures["most_rows"]) == (min(sizes), max(sizes))
    assert f"padding is {padding:.1%}" in " ".join(str(data.preview()).split())


def test_a_resume_cuts_one_window(monkeypatch):
    make = partial(speech, epoch_size=6000, bucketing={"window": 100})
    data, cuts, cut = make(), [], BucketBatcher._cut
    expected = batches(make())[400]
    list(islice(data.train_dataloader(), 400))
    (resumed := make()).load_state_dict(data.state_dict())
    monkeypatch.setattr(BucketBatcher, "_cut", lambda *all: cuts.append(1) or cut(*all))
    loader = resumed.train_dataloader()
    next(iter(loader))
    assert len(loader) == len(loader.sampler) and len(cuts) <= 2
    assert resumed.origin.rows == [row for _, row in expected]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "trainer_options"),
    [
        ({}, {}),
        ({"num_workers": 2}, {"max_epochs": 1}),
        ({"batching": "per_source", "a": {"val_split": 5}}, {}),
        ({"bucketing": {"max_total": None}, "batching": "per_source"}, {}),
        ({"skip": [{"at_step": 3, "steps": 2}]}, {"limit_train_batches": 10}),
        ({"schedule": [{"from_step": 5, "weights": {"b": 9}}]}, {"accumulate_grad_batches": 2}),
    ],
)
def test_every_resume_of_a_steered_run(options, trainer_options):
    steps = check_every_resume(partial(speech, **options), Steers, **trainer_options)
    for step, after in zip(steps, [*steps[1:], None], strict=True):
        assert step["is_last"] == (after is None or after["at"][0] > step["at"][0])
    if "skip" not in options:
        assert sum(len(step["origin"]) for step in steps if not step["at"][0]) == 36


class OneCycle(Recorder):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        self.estimate = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.estimate)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("options", "trainer_options"),
    [
        ({}, {}),
        ({}, {"accumulate_grad_batches": 3}),
        ({}, {"limit_train_batches": 0.5}),
        ({}, {"max_steps": 30}),
        ({"schedule": [{"from_epoch": 2, "weights": {"b": 0}}]}, {"limit_train_batches": 12}),
        ({"schedule": [{"from_step": 20, "weights": {"b": 0}}]}, {}),
    ],
)
def test_the_estimate_of_steps_is_exact(options, trainer_options):
    data = speech({"val_split": 4}, **options)
    model = fit(data, OneCycle(), max_epochs=6, num_sanity_val_steps=0, **trainer_options)
    assert model.estimate == model.trainer.global_step
    if not trainer_options:
        lengths = Counter(step["at"][0] for step in model.steps)
        assert len(set(lengths.values())) > 1
        assert len(model.evaluated) == 6 * len(data.val_dataloader())
        assert [len(batches(data, epoch)) for epoch in range(6)] == list(
            lengths.values()
        ) or options
    assert type(model.trainer) is Trainer


@pytest.mark.slow
def test_epochs_that_are_not_counted_get_a_margin(monkeypatch):
    monkeypatch.setattr("lightning_sampling.state.run_length.MAX_COUNTED_SAMPLES", 200_000)
    data, model = speech(epoch_size=100_000, bucketing={"window": None}), Recorder()
    planner = trainer(max_epochs=8)

    class Stop(Exception):
        pass

    def configure_optimizers():
        raise Stop(planner.estimated_stepping_batches)

    model.configure_optimizers = configure_optimizers
    with pytest.raises(Stop) as stop:
        planner.fit(model, datamodule=data)
    real = sum(data.preview(epoch).steps for epoch in range(8))
    assert real <= stop.value.args[0] <= 1.01 * real


def _two_ranks(ckpt_path):
    data = speech({"val_split": 7}, num_workers=1)
    model = Evaluator(data.source_names)
    options = {"max_epochs": 2} if ckpt_path else {"max_steps": 2}
    fit(data, model, ckpt_path, devices=2, strategy="ddp", num_sanity_val_steps=0, **options)
    model.trainer.save_checkpoint("two.ckpt" if not ckpt_path else "end.ckpt")
    return [step["origin"] for step in model.steps], model.evaluated


@pytest.mark.slow
def test_two_ranks_resume_on_two_and_on_one_with_another_budget():
    before, after = on_ranks(2, _two_ranks, None), on_ranks(2, _two_ranks, "two.ckpt")
    for rank in range(2):
        whole = flat(batches(speech({"val_split": 7}), epoch, rank, 2) for epoch in range(2))
        assert before[rank][0] + after[rank][0] == whole
    origins = flat(evaluated for _, evaluated in after)
    rows = [
        r
        for o in origins
        for r, is_filler in zip(o.rows, o.is_filler, strict=True)
        if not is_filler
    ]
    assert list(Counter(rows).values()) == [2] * 7
    alone = fit(
        speech({"val_split": 7}, bucketing={"max_total": 13}), None, "two.ckpt", max_epochs=1
    )
    given = flat(flat(steps for steps, _ in before) + [step["origin"] for step in alone.steps])
    assert sorted(given) == sorted(order(speech({"val_split": 7}, bucketing={"window": 1})))


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("batching", ["mixed", "per_source"])
@pytest.mark.parametrize("most", [None, 12, 30])
def test_evaluation_gives_each_row_once_within_the_budget(ranks, batching, most):
    data = speech(
        {"val_split": 25}, {"val_split": 2}, bucketing={"max_total": most}, batching=batching
    )
    seen, lengths = [], set()
    for rank in range(ranks):
        loader = data.val_dataloader(rank, ranks)
        lengths.add(len(loader))
        for batch in loader:
            assert (
                len(batch["id"]) * batch["seconds"].max() <= most if most else len(batch["id"]) <= 3
            )
            assert batching == "mixed" or len(set(data.origin.sources)) == 1
            seen += [] if any(data.origin.is_filler) else batch["id"].tolist()
    assert len(lengths) == 1 and len(set(seen)) == len(seen) == 27


def test_lengths_come_from_numbers_lists_texts_arrays_fields_and_functions():
    sizes = [random.Random(n).randint(1, 9) for n in range(30)]
    rows = [{"n": n, "text": "é" * n, "ids": [0] * n, "meta": {"n": n}} for n in sizes]
    path, found = write_jsonl("rows.jsonl", rows), []
    for source, by in (
        *(({"path": path}, by) for by in ("n", "text", "ids", "meta.n", lambda row: row["n"])),
        ({"dataset": rows, "fields": {"x": "ids"}}, "x"),
        ({"dataset": [(torch.zeros(1, n), 0) for n in sizes]}, 0),
        ({"dataset": [[0] * n for n in sizes]}, "builtins.len"),
    ):
        options = {"bucketing": {"by": by, "max_total": 18}, "collate_fn": list}
        found.append(batches(SamplingDataModule({"s": source}, **options)))
    assert found == found[:1] * 8 and len(found[0]) < 15


def test_language_models_are_measured_in_padded_tokens():
    rows = [{"text": "x" * random.Random(n).randint(1, 70)} for n in range(90)]
    lm = {"tokenizer": "bytes", "max_length": 48, "pad_to_multiple_of": 8}
    data = SamplingDataModule({"s": rows}, lm=lm, bucketing={"max_total": 96})
    shapes = [batch.input_ids.shape for batch in data.train_dataloader()]
    assert max(shape.numel() for shape in shapes) == 96 and len({n for n, _ in shapes}) > 3
    assert sorted(order(data)) == sorted(order(SamplingDataModule({"s": rows}, lm=lm)))


@pytest.mark.parametrize("option", ["exclude", "max_bad_rows"])
def test_a_stand_in_fits_its_batch(option):
    short = [row["id"] for row in clips(40) if row["seconds"] < 4]
    longer = [row["id"] for row in clips(40) if 1 < row["seconds"] < 6]
    bad = short if option == "exclude" else longer
    failing = {"transform": lambda row: 1 / 0 if row["id"] in bad else row, "max_bad_rows": 20}
    data = speech({"exclude": bad} if option == "exclude" else failing, False, epoch_size=40)
    given = list(data.train_dataloader())
    assert max(len(batch["id"]) * batch["seconds"].max() for batch in given) <= 24
    assert not set(flat(batch["id"].tolist() for batch in given)) & set(bad)
    assert [data.origin_at_step(n).rows for n in range(len(given))] == [
        batch["id"].tolist() for batch in given
    ]


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_bucketing_is_turned_on_and_off_and_loses_a_source_in_mid_window(batching):
    def run(changes):
        given, state = [], {}
        for steps, change in zip((2, 2, 2, None), changes, strict=True):
            data = speech(batching=batching, on_mismatch="continue", epoch_size=60, **change)
            data = data if change else SamplingDataModule(**data._given | {"bucketing": None})
            data.load_state_dict(state)
            given += flat(batch["id"].tolist() for batch in islice(data.train_dataloader(), steps))
            state = json.loads(json.dumps(data.state_dict()))
        return given, data

    on = {"bucketing": {"window": 20}}
    given, data = run([{}, on, {}, on])
    assert len(given) == 60 and len(set(given)) >= 58
    given, data = run([on, on, on | {"b": False}, on | {"b": False}])
    own = [row for row in given if row < 1000]
    assert len(set(own)) == min(len(own), 40)
    assert data.preview().counts == {"a": len(own), "b": len(given) - len(own)}
    with pytest.raises(SamplingError, match="sources.b: no longer has the lengths"):
        data.origin_at_step(0)


@pytest.mark.slow
def test_a_trainer_follows_bucketing_that_is_turned_off_or_on():
    def epochs(first, second):
        before = fit(first, max_steps=2)
        before.trainer.save_checkpoint("two.ckpt")
        steps = before.steps + fit(second, None, "two.ckpt", max_epochs=3).steps
        assert [step["at"][1] for step in steps[:4]] == [0, 1, 2, 3]
        return list(Counter(step["at"][0] for step in steps for _ in step["origin"]).values())

    def plain(batch_size):
        return SamplingDataModule(**speech(batch_size=batch_size)._given | {"bucketing": None})

    assert epochs(speech(), plain(1)) == epochs(plain(6), speech(batch_size=1)) == [36] * 3


def test_a_bare_loader_and_fabric_have_each_epochs_length():
    class Counts(Recorder):
        def training_step(self, batch, batch_idx):
            self.steps.append((self.current_epoch, len(batch["id"])))
            return self(batch)

    lengths = [len(batches(speech(), epoch)) for epoch in range(6)]
    assert max(lengths) > lengths[0]
    trainer(max_epochs=6).fit(model := Counts(), speech().train_dataloader())
    assert list(Counter(epoch for epoch, _ in model.steps).values()) == lengths
    loader = Fabric(accelerator="cpu").setup_dataloaders(speech().train_dataloader())
    assert [(len(loader), sum(1 for _ in loader)) for _ in range(6)] == [(n, n) for n in lengths]


def test_lookups_under_overfit_batches():
    data = speech()
    steps = fit(data, overfit_batches=2, max_epochs=3).steps
    assert [data.origin_at_step(n).rows for n in range(6)] == [
        [row for _, row in step["origin"]] for step in steps
    ]


def semi(labelled=None, unlabelled=None, **options):
    quotas = {
        "few": {"batch_size": 2, **(labelled or {})},
        "many": {"batch_size": 5, **(unlabelled or {})},
    }
    return numbered({"few": 9, "many": 60}, quotas, **{"batching": "quota"} | options)


@pytest.mark.parametrize(
    ("ranks", "options", "steps"),
    [(1, {}, 12), (3, {}, 4), (5, {}, 3), (5, {"drop_last": True}, 2), (2, {"epoch_size": 42}, 3)],
)
def test_every_ranks_batch_holds_the_quotas(ranks, options, steps):
    data = semi(**options)
    by_rank = [batches(data, 0, rank, ranks) for rank in range(ranks)]
    assert all(len(own) == steps for own in by_rank)
    assert {"".join(name[0] for name, _ in batch) for batch in flat(by_rank)} == {"ffmmmmm"}
    given = flat(flat(zip(*by_rank, strict=True)))
    assert given[: 7 * 6] == order(semi(**options))[: 7 * 6]
    for name, size in (("few", 9), ("many", 60)):
        assert len(set(rows := rows_of(given, name)[:size])) == len(rows)
    assert Counter(name for name, _ in given) == data.preview(0, ranks).counts or options
    assert data.origin_at(0, 1, ranks).rows == [row for _, row in given[7 * ranks : 14 * ranks]]
    assert "Samples in a rank's batch: few 2, many 5" in str(data.preview())


def test_under_quota_all_sources_rotate_and_a_resume_on_other_ranks_loses_nothing():
    data = semi(unlabelled={"fraction": 0.25})
    given = flat(order(data, epoch) for epoch in range(12))
    assert {
        *Counter(rows_of(given, "many")).values(),
        *Counter(rows_of(given, "few")).values(),
    } == {5, 13, 14}
    first = semi()
    list(islice(first.train_dataloader(1, 2), 3))
    rest = []
    for rank in range(3):
        (data := semi()).load_state_dict(first.state_dict())
        rest.append([data.origin.rows for _ in data.train_dataloader(rank, 3)])
    assert flat(flat(zip(*rest, strict=True))) == [row for _, row in order(semi())][42:]
    (data := semi({"batch_size": 4}, on_mismatch="continue")).load_state_dict(first.state_dict())
    later = flat(batch["id"].tolist() for batch in data.train_dataloader())
    assert len(later) == 45 and not {1000 + r for r in rows_of(order(semi())[:42], "many")} & {
        *later
    }


@pytest.mark.parametrize(("rows", "first", "steps"), [(1, 12, [29, 60]), (9, 4, [9, 7])])
def test_a_trainer_follows_a_changed_quota(rows, first, steps):
    fit(semi(), max_steps=5).trainer.save_checkpoint("five.ckpt")
    data = semi(unlabelled={"batch_size": rows}, on_mismatch="continue")
    model = fit(data, None, "five.ckpt", max_epochs=2)
    assert model.steps[0]["at"][1] == first
    assert [step["at"][1] + 1 for step in (model.steps[-steps[1] - 1], model.steps[-1])] == steps


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_every_resume_under_quota_with_a_stream_packing_and_a_skip(workers):
    stream = {"path": write_shards("shards", [9] * 8), "streaming": True, "batch_size": 1}
    texts = {"dataset": [{"text": f"text {n}"} for n in range(30)], "batch_size": 2, "val_split": 3}
    options = {"batching": "quota", "skip": [{"at_step": 2, "steps": 1}], "num_workers": workers}
    lm = {"tokenizer": "bytes", "max_length": 24, "packing": "best_fit"}
    make = partial(SamplingDataModule, {"replay": stream, "texts": texts}, lm=lm, **options)
    steps = check_every_resume(make, max_epochs=1 if workers else 2)
    assert {len(step["values"]) for step in steps} == {3}


def own_sizes(**options):
    sizes = {"a": {"batch_size": 2, "val_split": 5}, "b": {"val_split": 7}}
    for source in sizes.values():
        source["weight"] = 1
    options = {"batch_size": 5, "batching": "per_source", "epoch_size": 30} | options
    return numbered({"a": 25, "b": 40}, sizes, **options)


@pytest.mark.slow
def test_a_source_has_its_own_batch_size():
    def sizes(data, loader):
        return Counter((data.origin.sources[0], len(data.origin)) for _ in loader)

    data = own_sizes()
    assert sizes(data, data.train_dataloader()) == {("a", 2): 7, ("a", 1): 1, ("b", 5): 3}
    assert sizes(data, data.val_dataloader()) == {
        ("a", 2): 2,
        ("a", 1): 1,
        ("b", 5): 1,
        ("b", 2): 1,
    }
    data = own_sizes(eval_batch_size=9)
    assert sizes(data, data.val_dataloader()) == {("a", 5): 1, ("b", 7): 1}
    sorted_ = own_sizes(bucketing={"by": "id", "window": 7})
    assert sizes(sorted_, sorted_.train_dataloader()) == sizes(data, data.train_dataloader())
    check_every_resume(own_sizes, Steers)

    given = flat(data.origin.rows for _ in islice(data.train_dataloader(), 4))
    (other := own_sizes(batch_size=3)).load_state_dict(json.loads(json.dumps(data.state_dict())))
    given += flat(other.origin.rows for _ in other.train_dataloader())
    assert sorted(given) == sorted(row for _, row in order(own_sizes()))
    assert (
        flat(other.origin_at_step(step).rows for step in range(6))
        == given[: sum(len(other.origin_at_step(step)) for step in range(6))]
    )


STREAM = {"dataset": None, "path": "rows.jsonl", "streaming": True}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            partial(speech, bucketing={"max_total": 11}),
            r"11 is less than sources.a, row \d+, .* 12",
        ),
        (partial(speech, STREAM), "sources.a is a stream.* lm.packing"),
        (
            partial(speech, bucketing={"by": "secs"}),
            "row 0: bucketing.by: there is no column 'secs'",
        ),
        (partial(speech, {"dataset": [{"seconds": None}]}), "row 0: .* None, which is no length"),
        (partial(speech, {"dataset": pa.table({"seconds": [1, -1]})}), "row 1: .* -1, which is no"),
        (partial(speech, bucketing={"by": None}), "needs lengths. Set bucketing.by"),
        (partial(speech, bucketing={"max_tokens": 5}), "Use max_total"),
        (partial(speech, bucketing={"max_total": 0}), "max_total: 0 leaves no room"),
        (partial(speech, drop_last=True), "drop_last: True has no short batch"),
        (partial(speech, lm={"max_length": 8, "packing": "concat"}), "has nothing to sort"),
        (partial(speech, {"batch_size": 2}), "batch_size: 2 needs batching: quota or per_source"),
        (partial(speech, {"batch_size": 2}, batching="per_source"), "conflicts with bucketing"),
        (partial(semi, bucketing={"by": "id"}), "cannot sort batches whose rows are set by quota"),
        (partial(semi, {"weight": 1}), "few.weight: 1.0 conflicts with batching: quota"),
        (partial(semi, temperature=2), "temperature: 2 conflicts with batching: quota"),
        (partial(semi, {"batch_size": None}), "few.batch_size: None is no quota"),
        (partial(semi, {"partition_by": "id"}), "quota has no weights"),
        (partial(semi, {"max_samples": 4, "resample": "never"}), "cannot keep to 4 rows"),
        (lambda: semi().reweight({"few": 1}), "weights: cannot be used under batching: quota"),
        (lambda: PadCollate()([{"x": [1]}, {"x": None}]), "x is None in one row"),
        (lambda: PadCollate()([{"x": [[1], [1, 2]]}]), "holds lists of several lengths"),
        (lambda: PadCollate(lengths=True)([{"x": [1], "x_lengths": 1}]), "own x_lengths"),
        (lambda: PadCollate({"labels": "x"}), "does not map keys to numbers"),
        (lambda: PadCollate({"label": 1})([{"labels": [1]}]), "names label, but .* are labels"),
        (lambda: PadCollate({"x": -1})([{"x": np.ones(1, np.uint8)}]), "-1 does not fit .*uint8"),
        (lambda: PadCollate(lengths=True)([([1], 0)]), "these rows have none"),
        (lambda: PadCollate()([torch.ones(2), torch.ones(2, 1)]), "has 1 axes in one row and 2"),
        (
            lambda: PadCollate(lengths=True)([{"x": torch.ones(1, n)} for n in (2, 3)]),
            "x varies along another",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    write_jsonl("rows.jsonl", clips(9))
    with pytest.raises(SamplingError, match=message):
        make().setup("fit")


def test_pad_collate():
    rows = [
        {"wave": np.ones(3, np.float16), "mel": torch.ones(2, 4), "ids": [], "meta": {"at": [0.5]}},
        {"wave": np.ones(1, np.float16), "mel": torch.ones(3, 4), "ids": [7], "meta": {"at": [1]}},
    ]
    rows = [row | {"text": "a", "words": ["a"], "label": n} for n, row in enumerate(rows)]
    config = {"_target_": "lightning_sampling.PadCollate", "values": {"ids": -100}, "lengths": True}
    (batch,) = SamplingDataModule(
        {"s": rows}, 2, shuffle=False, collate_fn=config
    ).train_dataloader()
    assert batch["wave"].tolist() == [[1, 1, 1], [1, 0, 0]] and batch["wave"].dtype == torch.half
    assert batch["mel"].sum(2).tolist() == [[4, 4, 0], [4, 4, 4]]
    assert batch["ids"].tolist() == [[-100], [7]] and batch["ids"].dtype == torch.int64
    lengths = [batch[f"{key}_lengths"].tolist() for key in ("wave", "mel", "ids")]
    assert lengths == [[3, 1], [2, 3], [0, 1]] and batch["meta"]["at"].tolist() == [[0.5], [1]]
    assert (batch["text"], batch["words"], batch["label"].tolist()) == (
        ["a"] * 2,
        [["a"]] * 2,
        [0, 1],
    )
    assert PadCollate()([{"x": (1, 2)}, {"x": (3, 4)}])["x"].tolist() == [[1, 2], [3, 4]]
    waves, labels = PadCollate({0: 9})([([1], 0), ([1, 2], 1)])
    assert (waves.tolist(), labels.tolist()) == ([[1, 9], [1, 2]], [0, 1])
