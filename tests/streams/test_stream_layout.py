"""`stream_layout`: the same steps on any real layout, and each reader does only its share.

LAYOUT_SEEDS=500 runs that many random cases, and LAYOUT_SEEDS=120:121 one of them.
"""

import json
import logging
import os
import random
import time
from collections import Counter
from functools import partial
from itertools import chain, count, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torchmetrics import SumMetric

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, flat, write_jsonl, write_shards
from support.ranks import on_ranks
from support.training import Recorder, fit

SEEDS = range(*map(int, os.environ.get("LAYOUT_SEEDS", "10").split(":")))
LM = {"max_length": 16, "packing": "best_fit", "pad_id": 0}


def write_documents(files, rows, suffix=".jsonl", group_rows=5):
    """Write documents whose tokens all are their own number, from 1 on."""
    Path("set").mkdir()
    for number in range(files):
        own = [{"input_ids": [n] * (2 + n * 7 % 11)} for n in range(1 + number, 1 + rows, files)]
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(own), f"set/{number:03}.parquet", group_rows)
        else:
            write_jsonl(f"set/{number:03}.jsonl", own)
    return {"path": "set", "streaming": True}


def play(make, ranks, workers, global_batch, steps, state=None, reweights=None):
    """Return each step's samples without fillers, and one rank's state after them."""
    by_rank = []
    for rank in range(ranks):
        data = make(batch_size=global_batch // ranks, num_workers=workers)
        data.load_state_dict(json.loads(json.dumps(state or {})))
        loader, own = data.train_dataloader(rank, ranks), []
        for batch in islice(chain.from_iterable(loader for _ in count()), steps):
            samples = batch["input_ids" if "input_ids" in batch else "id"].tolist()
            if "input_ids" in batch:  # A batch is padded to its own longest sample.
                samples = [[token for token in sample if token] for sample in samples]
            is_filler = bool(loader.sampler.last_task.fillers)
            own.append([] if is_filler else samples)
            if len(own) in (reweights or {}):
                data.reweight(reweights[len(own)])
        by_rank.append(own)
    return [flat(step) for step in zip(*by_rank, strict=True)], loader.state_dict()


def maker(sources, **options):
    return partial(SamplingDataModule, sources, **options)


def is_kept(row):
    return (row.get("id") or row.get("input_ids", [0])[0]) % 5 != 1


def are_kept(rows):
    return [
        is_kept(dict(zip(rows, cells, strict=True))) for cells in zip(*rows.values(), strict=True)
    ]


def breaks_some(row):
    if (row.get("id") or row.get("input_ids", [0])[0]) % 37 == 3:
        raise ValueError("broken")
    return row


def random_mixture(rng):
    files, suffix = rng.choice([1, 2, 9, 17, 70]), rng.choice([".jsonl", ".parquet"])
    options = {"epoch_size": rng.randint(40, 150), "batching": rng.choice(["mixed", "per_source"])}
    if rng.random() < 0.6:
        stream, sized = write_documents(files, 700, suffix), [{"input_ids": [999] * 9}] * 50
        options["lm"] = LM | {"packing": rng.choice(["best_fit", "concat", "none"])}
    else:
        write_shards("set", [rng.randint(300, 600) // files + 2 for _ in range(files)], suffix)
        stream, sized = (
            {"path": "set", "streaming": True, "fields": {"id": "id"}},
            Numbers(50, 9000),
        )
    stream |= {"weight": 3, "shuffle_buffer": rng.choice([1, 20, 1000])}
    stream |= rng.choice(
        [{}, {"filter": is_kept}, {"filter": are_kept, "map": dict, "batched": True}]
    )
    if "batched" not in stream:
        stream |= rng.choice([{}, {"map": breaks_some, "max_bad_rows": 999}])
    stream |= rng.choice([{}, {"exclude": [[f"000{suffix}", 4]]}, {"val_split": 2}, {"limit": 250}])
    options["skip"] = rng.choice([None, [{"at_step": rng.randrange(20), "steps": 3}]])
    return {"s": stream, "t": {"dataset": sized, "weight": 1}}, options


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_layouts_give_the_same_steps_fresh_and_resumed(seed):
    rng = random.Random(seed)
    sources, options = random_mixture(rng)

    def layout():
        return rng.choice([1, 2, 3, 4, 6]), rng.choice([0, 0, 0, 0, 2, 3])

    (ranks, workers), stop = layout(), rng.randint(1, 24)
    reweights = {rng.randint(1, stop): {"t": rng.randrange(4)}}
    unbroken, _ = play(maker(sources, **options), ranks, workers, 12, 25, None, reweights)
    given = maker(sources, **options, stream_layout={"ranks": ranks, "workers": workers})
    first, state = play(given, *layout(), 12, stop, None, reweights)
    rest, _ = play(maker(sources, **options), *layout(), 12, 25 - stop, state)
    assert first + rest == unbroken


@pytest.mark.parametrize("global_batch", [1, 3, 6, 16])
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_another_global_batch_loses_and_repeats_nothing(global_batch, suffix):
    source = write_documents(2, 400, suffix) | {"max_samples": 999}
    make = maker({"s": source}, lm=LM | {"packing": "none"})
    before, state = play(make, 4, 0, 8, 7)
    after, _ = play(make, 1, 0, global_batch, 480 // global_batch, state)
    documents = [sample[0] for sample in flat(before + after)]
    # The lanes are within a round of each other when the first one ends its pass.
    assert len(set(documents[:380])) == 380 and set(documents) == set(range(1, 401))


class Counting:
    rows = 0

    def __call__(self, row):
        Counting.rows += 1
        return row


@pytest.mark.parametrize("files", [1, 3, 8, 40])
@pytest.mark.parametrize("layout", [None, {"ranks": 8, "workers": 2}])
def test_a_rank_tokenizes_only_its_share(files, layout):
    source = write_documents(files, 8000) | {"map": Counting(), "shuffle_buffer": 20, "weight": 1}
    lm = LM | {"packing": "none"}
    data = SamplingDataModule({"s": source}, 4, lm=lm, epoch_size=1003, stream_layout=layout)
    loader, Counting.rows = data.train_dataloader(1, 4), 0
    given = sum(len(batch["input_ids"]) for _ in range(4) for batch in loader)
    assert 1000 <= given <= Counting.rows <= 1.1 * given


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_a_batched_map_runs_once_on_each_row_of_a_shared_file(suffix):
    mapped, given = [], []

    def tokenize(rows):
        mapped.extend(rows["id"])
        return {"twice": [2 * number for number in rows["id"]]}

    source = {"path": write_shards("set", [3000], suffix), "streaming": True, "max_samples": 3000}
    source |= {"map": tokenize, "batched": True, "shuffle_buffer": 70}
    for rank in range(3):
        loader = SamplingDataModule({"s": source}, 50).train_dataloader(rank, 3)
        batches = iter(loader)
        mapped.clear()
        pairs = [
            zip(batch["id"].tolist(), batch["twice"].tolist(), strict=True) for batch in batches
        ]
        given += (own := flat(pairs))
        assert sorted(mapped) == sorted(number for number, _ in own)
    assert sorted(given) == [(number, 2 * number) for number in range(3000)]


def test_a_rank_reads_only_its_own_row_groups(monkeypatch):
    Path("set").mkdir()
    pq.write_table(pa.table({"id": range(6400)}), "set/a.parquet", 100)
    data = SamplingDataModule({"s": {"path": "set", "streaming": True}}, 100)
    loader, read, iter_batches = data.train_dataloader(2, 4), [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda *a, **k: read.extend(a[2]) or iter_batches(*a, **k)
    )
    assert sorted(flat(batch["id"].tolist() for batch in loader)) == list(range(3200, 4800))
    assert read == list(range(32, 48))


def test_a_stream_with_fewer_rows_than_lanes_gives_them_all():
    source = write_documents(1, 3) | {"max_samples": 64}
    steps, _ = play(maker({"s": source}, lm=LM | {"packing": "none"}), 8, 0, 8, 6)
    assert set(Counter(sample[0] for sample in flat(steps)).values()) == {16}


def test_many_more_lanes_than_rows_begin_with_other_rows():
    source, layout = write_documents(1, 50) | {"max_samples": 400}, {"ranks": 400, "workers": 1}
    make = maker({"s": source}, lm=LM | {"packing": "none"}, stream_layout=layout)
    times = Counter(sample[0] for sample in play(make, 1, 0, 400, 1)[0][0])
    assert len(times) == 50 and max(times.values()) <= 16


@pytest.mark.parametrize(("ranks", "quota"), [(1, 4), (2, 2), (1, 1), (3, 1)])
def test_quotas_draw_on_all_lanes(ranks, quota):
    write_shards("set", [15] * 16)

    def steps(ranks, quota):
        stream = {"path": "set", "streaming": True, "max_samples": 240, "fields": {"id": "id"}}
        sources = {"s": stream, "t": {"dataset": Numbers(240, 9000)}}
        sources = {name: source | {"batch_size": quota} for name, source in sources.items()}
        make = maker(sources, batching="quota", stream_layout=layout)
        loaders = (make().train_dataloader(rank, ranks) for rank in range(ranks))
        by_rank = ([batch["id"].tolist() for batch in loader] for loader in loaders)
        return [sorted(flat(step)) for step in zip(*by_rank, strict=True)]

    layout = {"ranks": 4, "workers": 1}
    given = steps(ranks, quota)
    assert sorted(flat(given))[:240] == list(range(240))
    assert ranks * quota != 4 or given == steps(4, 1)


def test_a_layout_that_does_not_divide_the_batch_has_the_same_short_batches_on_any_ranks():
    source, layout = write_documents(1, 99) | {"max_samples": 19}, {"ranks": 6, "workers": 1}
    make = maker({"s": source}, lm=LM, stream_layout=layout)
    assert play(make, 1, 0, 8, 7)[0] == play(make, 4, 0, 8, 7)[0] == play(make, 8, 0, 8, 7)[0]


def test_one_reader_in_the_option_gives_the_order_of_one_reader():
    source = write_documents(3, 300) | {"max_samples": 60}
    make = maker({"s": source}, lm=LM, stream_layout={"ranks": 1, "workers": 1})
    assert play(make, 3, 0, 6, 25)[0] == play(maker({"s": source}, lm=LM), 1, 0, 6, 25)[0]


def test_a_stream_that_starts_after_a_resume_has_the_runs_layout():
    sources = {"s": write_documents(3, 300) | {"weight": 0}}
    sources["t"] = {"dataset": [{"input_ids": [999] * 9}] * 50, "weight": 1}
    schedule = [{"from_step": 5, "weights": {"s": 1}}]
    make = maker(sources, lm=LM, epoch_size=60, schedule=schedule)
    assert play(make, 1, 0, 4, 10, play(make, 2, 0, 4, 2)[1])[0] == play(make, 2, 0, 4, 12)[0][2:]


@pytest.mark.parametrize(("ranks", "copies"), [(1, None), (2, None), (3, "1.5"), (12, "3")])
def test_a_layout_that_does_not_divide_says_how_much_slower_it_is(ranks, copies, caplog):
    source, layout = write_documents(1, 50) | {"max_samples": 60}, {"ranks": 4, "workers": 1}
    data = SamplingDataModule({"s": source}, 12 // ranks, lm=LM, stream_layout=layout)
    with caplog.at_level(logging.WARNING):
        list(islice(data.train_dataloader(0, ranks), 1))
    assert caplog.text.count(f"each row {copies} times" if copies else "each row") == bool(copies)


def test_the_preview_states_the_layout_and_its_memory():
    source, layout = write_documents(4, 50) | {"max_samples": 64}, {"ranks": 8, "workers": 2}
    data = SamplingDataModule({"s": source}, 8, lm=LM, stream_layout=layout)
    one, eight = (data.preview(0, n).to_dict()["stream_layout"] for n in (1, 8))
    assert (one["lanes"], one["bytes_per_rank"]) == ({"s": 16}, 8 * eight["bytes_per_rank"])
    assert "stream_layout is {ranks: 8, workers: 2}. Lanes: 16 in s." in str(data.preview())


def test_another_layout_in_the_option_is_a_mismatch():
    sources = {"s": write_documents(1, 50) | {"max_samples": 64}}
    _, state = play(maker(sources, lm=LM), 2, 0, 4, 2)
    with pytest.raises(SamplingError, match=r"stream_layout was \{ranks: 2, workers: 1\}, now"):
        play(maker(sources, lm=LM, stream_layout={"ranks": 4, "workers": 1}), 1, 0, 4, 1, state)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"ranks": 2}, "needs both ranks and workers"),
        ({"ranks": 0, "workers": 1}, "ranks: 0 is too small"),
        ({"ranks": 2, "workers": 10**6}, "has 2,000,000 readers"),
        ({"ranks": 2, "workers": 1}, "has no stream to divide"),
    ],
)
def test_bad_layouts(layout, message):
    with pytest.raises(SamplingError, match=f"stream_layout.*{message}"):
        SamplingDataModule({"s": Numbers(9)}, stream_layout=layout).setup("fit")


class Marking:
    """Leaves a file for each row, and holds the worker up after the first."""

    def __call__(self, row):
        Path(f"{os.getpid()}-{row['id']}.seen").touch()
        while Path("hold").exists() and len(list(Path().glob(f"{os.getpid()}-*.seen"))) > 1:
            time.sleep(0.01)
        return row


@pytest.mark.timeout(60)
def test_the_first_batch_waits_for_no_other():
    write_shards("set", [40])
    source = {"path": "set", "streaming": True, "max_samples": 40, "transform": Marking()}
    batches = iter(SamplingDataModule({"s": source}, num_workers=1).train_dataloader())
    Path("hold").touch()
    assert len(next(batches)["id"]) == 1
    Path("hold").unlink()


class OnTokens(Recorder):
    def forward(self, batch):
        return super().forward({"ids": batch["input_ids"]})

    def on_train_batch_end(self, *_):
        self.steps[-1]["is_filler"] = all(self.trainer.datamodule.origin.is_filler)
        if self.global_step == 4 and not self.trainer.ckpt_path:
            self.trainer.save_checkpoint("a.ckpt")


def train(ranks, workers, ckpt_path=None):
    source = {"path": "set", "streaming": True, "max_samples": 62, "shuffle_buffer": 20}
    data = SamplingDataModule({"s": source}, 12 // ranks, lm=LM, num_workers=workers)
    options = {"devices": ranks, "strategy": "ddp"} if ranks > 1 else {}
    steps = fit(data, OnTokens(), ckpt_path, max_epochs=3, **options).steps
    return [[] if step["is_filler"] else step["values"] for step in steps]


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_a_run_that_two_ranks_saved_goes_on_the_same_on_one_three_and_four():
    def steps_on(ranks, *arguments):
        by_rank = on_ranks(ranks, train, ranks, *arguments) if ranks > 1 else [train(1, *arguments)]
        return [flat(step) for step in zip(*by_rank, strict=True)]

    write_documents(3, 900)
    unbroken = steps_on(2, 2)
    assert len(unbroken) == 18
    for ranks, workers in ((1, 3), (3, 0), (4, 1)):
        assert steps_on(ranks, workers, "a.ckpt") == unbroken[4:]


@pytest.mark.parametrize(("ranks", "last_batch"), [(4, 2), (4, 3), (8, 3), (8, 4)])
def test_fillers_leave_the_mean_over_the_ranks_as_it_was(ranks, last_batch):
    """DDP averages the ranks' gradients, each of which is a mean over that rank's batch."""
    source = {"path": write_jsonl("a.jsonl", [{"id": 3**n} for n in range(14)]), "streaming": True}
    source["max_samples"] = 8 + last_batch

    def last_mean(ranks):
        make = maker({"s": source}, batch_size=8 // ranks, stream_layout={"ranks": 2, "workers": 1})
        batches = [list(make().train_dataloader(rank, ranks))[-1] for rank in range(ranks)]
        return sum(batch["id"].double().mean().item() for batch in batches) / ranks

    assert last_mean(ranks) == last_mean(2)


class Logging(Recorder):
    def __init__(self):
        super().__init__()
        self.total = SumMetric()

    def training_step(self, batch, batch_idx):
        self.log("rows", float(len(batch["id"])), on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("mean", batch["id"].float().mean(), on_epoch=True, batch_size=len(batch["id"]))
        self.total.update(batch["id"])
        self.log("total", self.total, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


def logged_on_two_ranks():
    source = {"path": "set", "streaming": True, "max_samples": 9, "fields": {"id": "id"}}
    data = SamplingDataModule({"s": source}, 2, stream_layout={"ranks": 1, "workers": 1})
    metrics = fit(data, Logging(), max_epochs=1, devices=2, strategy="ddp").trainer.callback_metrics
    return [float(metrics[name]) for name in ("rows", "mean_epoch", "total")]


@pytest.mark.slow
def test_a_rank_without_a_sample_in_a_short_batch_counts_in_no_metric():
    write_shards("set", [9])
    assert on_ranks(2, logged_on_two_ranks, timeout=60) == [[9, 4, 36]] * 2
