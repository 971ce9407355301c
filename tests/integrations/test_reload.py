"""Data that changes between epochs, under `data.reload()` and Lightning's own reloading."""

from collections import Counter
from itertools import islice

import pytest
from torch.utils.data import Subset

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.integrations.namespaces import Callback

from support.changing import Model, module, read, trainer
from support.chats import tokenizer
from support.data import Numbers, flat, ids, write_jsonl, write_shards
from support.ranks import on_ranks
from support.training import fit


def growing(**source):
    pool = Subset(Numbers(100), list(range(20)))
    return pool, {"pool": {"dataset": pool, **source}}


def grow(pool):
    pool.indices = list(range(len(pool) + 20))


def write_negatives(version, count=12):
    return write_jsonl("mined.jsonl", [{"id": 1000 * version + n} for n in range(count)])


class Epochs(Model):
    """Notes each epoch's rows, and calls a function in one hook."""

    def __init__(self, change, hook="on_train_epoch_end"):
        super().__init__()
        self.change, self.hook, self.epochs, self.validations = change, hook, [], []

    def on_train_epoch_start(self):
        self.epochs.append([])
        self.trained = self.epochs[-1]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.hook == "on_train_batch_end" and batch_idx == 1:
            self.change(self)

    def on_validation_epoch_start(self):
        self.validations.append([])
        self.evaluated = self.validations[-1]

    def on_validation_epoch_end(self):
        if self.hook == "on_validation_epoch_end":
            self.change(self)

    def on_train_epoch_end(self):
        if self.hook == "on_train_epoch_end":
            self.change(self)


def run(data, change, hook="on_train_epoch_end", ckpt_path=None, **options):
    model = Epochs(change, hook)
    trainer(**{"max_epochs": 3} | options).fit(model, data, ckpt_path=ckpt_path)
    return model


def test_a_growing_subset_grows_as_under_a_dataloader():
    pool, sources = growing()
    model = run(module(sources), lambda _: grow(pool), reload_dataloaders_every_n_epochs=1)
    assert list(map(sorted, model.epochs)) == [list(range(n)) for n in (20, 40, 60)]


def test_lightning_reloads_only_as_often_as_it_is_asked_to():
    options = {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}
    data = module({"mined": {"path": write_negatives(0)}})
    model = run(data, lambda model: write_negatives(model.current_epoch + 1), **options)
    assert [{n // 1000 for n in rows} for rows in model.epochs] == [{0}, {0}, {2}, {2}]


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_rows_that_move_while_a_list_is_read_are_an_error(hook, num_workers):
    rows = [{"id": n} for n in range(40)]
    data = module({"pool": {"dataset": rows, "val_split": 8}}, num_workers=num_workers)
    with pytest.raises(SamplingError, match=r"pool\.dataset: had 40 rows .* 41.*data\.reload"):
        run(data, lambda _: rows.insert(0, {"id": 99}), hook)


@pytest.mark.parametrize("is_new_trainer", [False, True])
@pytest.mark.parametrize("is_file", [False, True])
def test_a_further_fit_has_the_new_rows_and_the_same_hold_out(is_new_trainer, is_file):
    rows = [{"id": n} for n in range(30)]
    source = {"path": write_jsonl("rows.jsonl", rows)} if is_file else {"dataset": rows}
    options = {"max_epochs": 1, "reload_dataloaders_every_n_epochs": int(is_file)}
    data, running = module({"pool": source | {"val_split": 6}}), trainer(**options)
    running.fit(model := Epochs(lambda _: None), data)
    rows[:0] = [{"id": n} for n in range(30, 50)]
    write_jsonl("rows.jsonl", rows)
    running.fit_loop.max_epochs += 1
    (trainer(**options) if is_new_trainer else running).fit(model, data)
    held = set(model.validations[0])
    assert set(model.validations[1]) == held
    assert list(map(sorted, model.epochs)) == [sorted(set(range(n)) - held) for n in (30, 50)]


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_epoch_end"])
def test_new_rows_are_trained_on_and_held_out_rows_never(hook):
    write_jsonl("rows.jsonl", [{"id": n} for n in range(20)])
    data = module({"rows": {"path": "rows.jsonl", "val_split": 4}})

    def change(model):
        write_jsonl("rows.jsonl", [{"id": n} for n in range(40 + 20 * model.current_epoch)][::-1])
        data.reload()

    model = run(data, change, hook)
    held = set(model.validations[0])
    assert len(held) == 4 and list(map(set, model.validations)) == [held] * 3
    assert list(map(sorted, model.epochs)) == [sorted(set(range(n)) - held) for n in (20, 40, 60)]


def test_a_call_within_an_epoch_leaves_that_epoch_alone():
    data = module({"mined": {"path": write_negatives(0)}})

    def change(model):
        write_negatives(model.current_epoch + 1)
        data.reload()

    epochs = run(data, change, "on_train_batch_end").epochs
    assert list(map(sorted, epochs)) == [[1000 * v + n for n in range(12)] for v in range(3)]


def mined_mixture(**options):
    sources = {
        "mined": {"path": write_negatives(1), "fields": {"id": "id"}},
        "fixed": {"dataset": Numbers(24, 500), "max_samples": 8},
        "stream": {"path": "set", "streaming": True, "max_samples": 8, "fields": {"id": "id"}},
    }
    return module(sources, **options)


def mine(model):
    if model.global_rank == 0:
        write_negatives(model.current_epoch + 2)
    model.trainer.datamodule.reload()


def check_mined_mixture(epochs):
    for version, rows in enumerate(epochs, 1):
        assert sorted(n for n in rows if n >= 1000) == [1000 * version + n for n in range(12)]
    unchanged = Counter(n for n in flat(epochs) if n < 1000)
    assert set(unchanged.values()) == {1} and len(unchanged) == 48


def test_unchanged_sources_and_streams_go_on_where_they_were():
    write_shards("set", [16] * 4)
    check_mined_mixture(run(mined_mixture(), mine).epochs)


def mine_on_a_rank():
    data = mined_mixture(num_workers=1)
    data.batch_size = 2
    return run(data, mine, devices=2, strategy="ddp").epochs


def test_two_ranks_with_workers_read_what_one_of_them_wrote():
    write_shards("set", [16] * 4)
    first, second = on_ranks(2, mine_on_a_rank)
    check_mined_mixture([own + other for own, other in zip(first, second, strict=True)])


class SaveAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint("within.ckpt")

    def on_train_epoch_start(self, trainer, *_):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint("between.ckpt")


@pytest.mark.parametrize(("path", "steps_done"), [("between.ckpt", 0), ("within.ckpt", 2)])
def test_a_run_resumes_exactly_after_a_reload(path, steps_done):
    write_shards("set", [16] * 4)
    whole = run(mined_mixture(), mine, callbacks=[SaveAt(9)]).epochs
    data = mined_mixture()
    write_negatives(2)
    model = Epochs(mine)
    model.epochs.append(model.trained)
    trainer(max_epochs=3).fit(model, data, ckpt_path=path)
    assert flat(model.epochs) == flat(whole[1:])[4 * steps_done :]


def test_a_checkpoint_that_awaits_a_reload_resumes_under_new_data_but_not_new_options():
    write_shards("set", [16] * 4)
    whole = run(mined_mixture(), mine).epochs
    run(mined_mixture(), mine, max_epochs=1).trainer.save_checkpoint("a.ckpt")
    data = mined_mixture()
    write_negatives(2)
    assert flat(run(data, mine, ckpt_path="a.ckpt").epochs) == flat(whole[1:])
    for options in ({"seed": 5}, {"epoch_size": 12}):
        with pytest.raises(SamplingError, match="The mixture changed"):
            run(mined_mixture(**options), mine, ckpt_path="a.ckpt")


@pytest.mark.parametrize("is_new_trainer", [False, True])
def test_rounds_of_fit_see_the_rows_added_between_them(is_new_trainer):
    pool, sources = growing()
    data, running, model = module(sources), trainer(max_epochs=1), Epochs(lambda _: None)
    for _ in range(3):
        running.fit(model, data)
        grow(pool)
        data.reload()
        running.fit_loop.max_epochs += 1
        running = trainer(max_epochs=1) if is_new_trainer else running
    assert list(map(sorted, model.epochs)) == [list(range(n)) for n in (20, 40, 60)]


@pytest.mark.parametrize("is_new_loader", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_plain_loop_reloads(is_new_loader, options):
    pool, sources = growing()
    data = module(sources, **options)
    loader = data.train_dataloader()
    for epoch, size in enumerate((20, 40, 60)):
        loader.sampler.set_epoch(epoch)
        assert len(loader) == size // 4
        assert sorted(read(loader)) == list(range(size))
        grow(pool)
        data.reload()
        loader = data.train_dataloader() if is_new_loader else loader


def test_a_plain_loop_ends_its_epoch_first():
    data = module({"mined": {"path": write_negatives(0)}})
    loader, first = data.train_dataloader(), []
    for batch in loader:
        first += [row["id"] for row in batch]
        write_negatives(1)
        data.reload()
    assert sorted(first) == list(range(12))
    assert sorted(read(loader)) == list(range(1000, 1012))


def test_a_plain_loop_that_cuts_its_epochs_short_reloads():
    data = module({"mined": {"path": write_negatives(0)}})
    loader = data.train_dataloader()
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        assert {n // 1000 for n in read(loader, 2)} == {epoch}
        write_negatives(epoch + 1)
        data.reload()


def test_a_reload_that_finds_nothing_new_changes_no_batch():
    write_shards("set", [16] * 4)
    reloading = run(mined_mixture(), lambda model: model.trainer.datamodule.reload())
    assert reloading.epochs == run(mined_mixture(), lambda _: None).epochs


def test_bucketing_sorts_by_the_new_lengths():
    def write(sign):
        return write_jsonl("rows.jsonl", [{"id": n, "length": 50 + sign * n} for n in range(16)])

    data = SamplingDataModule({"rows": {"path": write(1)}}, 4, bucketing={"by": "length"})
    loader = data.train_dataloader()
    assert sorted(ids(loader)) == list(range(16))
    write_jsonl("rows.jsonl", [{"id": n, "length": 1 + n % 6} for n in range(24)])
    data.reload()
    lengths = [set(batch["length"].tolist()) for batch in islice(loader, 99)]
    assert sorted(lengths, key=min) == [{n} for n in range(1, 7)]


def test_new_partitions_are_drawn_on():
    rows = [{"id": n, "lang": "ab"[n % 2]} for n in range(8)]
    data = module({"web": {"path": write_jsonl("web.jsonl", rows), "partition_by": "lang"}})
    loader = data.train_dataloader()
    read(loader)
    write_jsonl("web.jsonl", rows + [{"id": n, "lang": "c/d"} for n in range(8, 12)])
    data.reload()
    assert sorted(read(loader)) == list(range(12))


def test_a_count_in_tokens_follows_the_new_lengths():
    def write(tokens):
        return write_jsonl("a.jsonl", [{"text": f"{n:02}".ljust(tokens - 1)} for n in range(40)])

    lm = {"tokenizer": tokenizer(), "max_length": 20, "packing": "none"}
    data = SamplingDataModule({"a": {"path": write(20), "max_samples": "200 tokens"}}, 1, lm=lm)
    loader = data.train_dataloader()
    assert [batch["input_ids"].numel() for batch in loader] == [20] * 10
    write(10)
    data.reload()
    assert [batch["input_ids"].numel() for batch in loader] == [10] * 20


def test_a_reload_keeps_the_weights_and_the_step_of_a_share():
    pool, sources = growing(weight=1)
    sources |= {
        name: {"dataset": Numbers(99, n), "weight": 0} for name, n in (("b", 200), ("c", 400))
    }
    data = module(sources, epoch_size=8, schedule=[{"from_step": "50%", "weights": {"c": 1}}])

    def change(model):
        data.reweight({"pool": 0, "b": 1})
        grow(pool)
        data.reload()

    epochs = run(data, change, max_epochs=4).epochs
    counts = [Counter(n // 200 for n in rows) for rows in epochs]
    assert counts == [{0: 8}, {1: 8}, {1: 4, 2: 4}, {1: 4, 2: 4}]


def test_a_validation_loader_of_a_plain_loop_follows_the_reload():
    write_jsonl("rows.jsonl", [{"id": n} for n in range(20)])
    data = module({"rows": {"path": "rows.jsonl", "val_split": 4}})
    loader, validation = data.train_dataloader(), data.val_dataloader()
    read(loader)
    held = set(read(validation))
    write_jsonl("rows.jsonl", [{"id": n} for n in reversed(range(40))])
    data.reload()
    assert set(read(validation)) == held == set(range(40)) - set(read(loader))


@pytest.mark.parametrize("hook", ["setup", "on_fit_start"])
def test_a_call_before_training_starts_holds_for_the_first_epoch(hook):
    pool, sources = growing()
    data = module(sources)

    def change(*_, **__):
        grow(pool)
        data.reload()

    callback = type("Growing", (Callback,), {hook: change})()
    assert list(map(len, run(data, lambda _: None, callbacks=[callback]).epochs)) == [40] * 3


def test_overfitting_repeats_its_batches_across_reloads():
    options = {"overfit_batches": 2, "reload_dataloaders_every_n_epochs": 1}
    first, *others = run(module(growing()[1]), lambda _: None, **options).epochs
    assert len(first) == 8 and others == [first] * 2


def test_epochs_that_a_limit_cuts_short_reload():
    data = module({"mined": {"path": write_negatives(1)}})
    epochs = run(data, mine, limit_train_batches=2).epochs
    assert [{n // 1000 for n in rows} for rows in epochs] == [{1}, {2}, {3}]


def test_a_resume_prints_the_epoch_that_a_due_reload_gives(capsys):
    class Label(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")

        def on_train_epoch_end(self, trainer, _):
            trainer.datamodule.reweight_rows("pool", [1] * 40)

    def run(ckpt_path=None):
        pool = {"dataset": Numbers(40), "row_weights": [1, 0] * 20}
        data = SamplingDataModule({"pool": pool}, 10)
        fit(data, ckpt_path=ckpt_path, max_epochs=2, callbacks=[Label()])
        return capsys.readouterr().out

    assert "Epoch 0: 20 samples" in run()
    assert "Epoch 1: 40 samples in 4 steps" in run("2.ckpt")
