import json
import logging
import random
import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.files import remote
from lightning_sampling.files.formats import text
from lightning_sampling.streams import head, lane_reader, shards, stream

from support.data import Numbers, flat, ids, write_jsonl, write_shards
from support.lanes import finish_passes
from support.ranks import on_ranks
from support.training import Recorder, check_every_resume, fit

FEW, MANY = [41, 3, 76], [random.Random(n).randint(5, 25) for n in range(32)]


def streaming(path="set", source=None, **module):
    source = {"path": path, "streaming": True, "shuffle_buffer": 10, **(source or {})}
    return SamplingDataModule({"s": source}, **{"batch_size": 2} | module)


def epochs(loader, count):
    return [ids(loader) for epoch in range(count) if not loader.sampler.set_epoch(epoch)]


def steps_of(make, ranks, epoch_count=1):
    """Global batches, with the ranks run one after the other."""
    by_rank = []
    for rank in range(ranks):
        loader = make().train_dataloader(rank, ranks)
        by_rank.append([])
        for epoch in range(epoch_count):
            loader.sampler.set_epoch(epoch)
            by_rank[-1] += [batch["id"].tolist() for batch in loader]
    return [flat(step) for step in zip(*by_rank, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "persistent"), [(0, None), (2, None), (3, False)])
def test_epochs_go_on_through_a_pass_and_the_next_has_a_new_order(workers, persistent, caplog):
    write_shards("set", FEW)
    data = streaming(source={"max_samples": 30}, num_workers=workers, persistent_workers=persistent)
    rows = flat(epochs(data.train_dataloader(), 12))
    passes = [rows[begin : begin + 120] for begin in (0, 120, 240)]
    assert all(sorted(rows) == list(range(120)) for rows in passes) and passes[0] != passes[1]
    assert min(rows[:10]) < 41 and max(rows[:10]) >= 44
    assert caplog.text.count("the stream ended") == 1


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_with_few_files_a_global_batch_does_not_depend_on_the_layout(batching):
    write_shards("set", FEW)

    def make(ranks, workers):
        source = {
            "path": "set",
            "streaming": True,
            "max_samples": 36,
            "filter": lambda row: row["id"] % 3,
        }
        sources = {"s": source, "sized": Numbers(12, 1000)}
        return lambda: SamplingDataModule(
            sources, 6 // ranks, num_workers=workers, batching=batching
        )

    whole = steps_of(make(1, 0), 1, 2)
    assert len({row for row in flat(whole) if row < 1000 and row % 3}) == 72
    assert steps_of(make(2, 2), 2, 2) == steps_of(make(3, 0), 3, 2) == whole


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_a_left_out_batch_costs_a_stream_no_rows(batching):
    write_shards("set", FEW)
    stages = [{"from_sample": 9, "weights": {"s": 2}}]
    module = {"drop_last": True, "batching": batching, "schedule": stages, "epoch_size": 23}
    rows = flat(steps_of(lambda: streaming(source={"weight": 1}, **module), 2, 6))
    assert sorted(rows) == list(range(120))


@pytest.mark.slow
@pytest.mark.parametrize(("files", "workers"), [(32, 2), (64, 9)])
def test_with_many_files_each_has_one_reader(files, workers, server):
    urls = [f"{server.url}/{path}" for path in write_shards("set", (MANY * 2)[:files])]

    def make():
        return streaming(urls, {"max_samples": 200}, num_workers=workers)

    # The first setup reads a sample for the columns' types, and caches those.
    make().setup("fit")
    assert max(Counter(server.requests).values()) == 1
    server.requests.clear()
    rows = flat(steps_of(make, 2))
    assert len(set(rows)) == 200
    # 64 files make 16 groups for 18 readers, so two of the groups have two readers.
    assert max(Counter(server.requests).values()) == (1 if workers == 2 else 2)


class Counting(torch.utils.data.IterableDataset):
    """Shards itself by worker if it can tell that it is in one."""

    def __init__(self, size, rank=0, ranks=1):
        self.size, self.rank, self.ranks = size, rank, ranks

    def __iter__(self):
        with open("starts.log", "a") as log:
            log.write(".")
        worker = torch.utils.data.get_worker_info()
        number, readers = (worker.id, worker.num_workers) if worker else (0, 1)
        first, step = self.rank * readers + number, self.ranks * readers
        return ({"id": row} for row in range(first, self.size, step))


@pytest.mark.slow
def test_an_iterable_is_sharded_once_and_is_not_read_again_each_epoch():
    def make():
        return SamplingDataModule(
            {"s": {"dataset": Counting(48), "max_samples": 12}}, 2, num_workers=2
        )

    assert sorted(flat(steps_of(make, 2, 4))) == list(range(48))
    # Each rank checks twice that it repeats itself, and each of its workers starts it once.
    assert Path("starts.log").read_text() == "." * 8


@pytest.mark.slow
def test_an_iterable_that_shards_itself_is_left_to_it():
    rows = []
    for rank in (0, 1):
        source = {"dataset": Counting(48, rank, 2), "max_samples": 12, "self_sharding": True}
        loader = SamplingDataModule({"s": source}, 2, num_workers=2).train_dataloader(rank, 2)
        rows += flat(epochs(loader, 4))
    assert sorted(rows) == list(range(48))
    with pytest.raises(SamplingError, match="shards itself, over 2 readers .*were 4"):
        SamplingDataModule({"s": source}).train_dataloader(0, 2).load_state_dict(
            loader.state_dict()
        )


class Reshuffling:
    def __iter__(self):
        return ({"id": row} for row in random.sample(range(30), 30))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_rows", "expected"),
    [
        (lambda rows: rows, range(40)),
        (lambda rows: rows.map(lambda row: {"id": row["id"] + 1}), range(1, 41)),
        (lambda rows: rows.skip(10), range(10, 40)),
        (lambda rows: rows.shuffle(seed=1, buffer_size=5), range(40)),
        (lambda rows: Reshuffling(), range(30)),
    ],
)
def test_iterables_give_every_row_once_and_hold_out_the_same_rows_in_each_pass(make_rows, expected):
    rows = make_rows(datasets.Dataset.from_dict({"id": range(40)}).to_iterable_dataset(5))

    def make():
        source = {"dataset": rows, "val_split": 2, "max_samples": len(expected) - 2}
        return SamplingDataModule({"s": source}, 1, num_workers=2)

    trained, held_out = flat(steps_of(make, 2, 2)), ids(make().val_dataloader())
    assert sorted(trained + held_out * 2) == sorted([*expected] * 2)


def test_limit_and_hold_outs_take_the_first_rows():
    write_shards("set", [4, 9, 30], ".parquet")
    source = {
        "limit": 20,
        "filter": lambda row: row["id"] % 2,
        "map": lambda row: {"twice": 2 * row["id"]},
        "transform": lambda row: {**row, "twice": row["twice"] + 1},
        "fields": {"id": "twice"},
        "val_split": 3,
        "max_val_samples": 2,
        "test_split": 1,
        "max_samples": 6,
    }
    data = streaming(source=source)
    assert (ids(data.val_dataloader()), ids(data.test_dataloader())) == ([3, 7], [15])
    assert all(
        sorted(rows) == [19, 23, 27, 31, 35, 39] for rows in epochs(data.train_dataloader(), 2)
    )


def test_counts_of_streams():
    write_shards("set", FEW, ".parquet"), write_shards("lines", FEW)
    assert streaming(source={"fraction": 0.5}).preview().counts == {"s": 60}
    assert streaming("lines", {"fraction": 0.5, "num_rows": 50}).preview().counts == {"s": 25}
    sources = {
        "s": {"path": "lines", "streaming": True, "weight": 3},
        "t": {"dataset": Numbers(9, 500), "weight": 1},
    }
    data = SamplingDataModule(sources, 40, epoch_size=40)
    batch = next(iter(data.train_dataloader()))
    assert Counter(data.origin.sources) == {"s": 30, "t": 10}
    starts = {"000.jsonl": 0, "001.jsonl": 41, "002.jsonl": 44, "none": 500}
    origins = zip(data.origin.files, data.origin.rows, strict=True)
    assert batch["id"].tolist() == [
        starts[Path(file or "none").name] + row for file, row in origins
    ]
    with pytest.raises(SamplingError, match="sources.s: a stream has no random access"):
        data.origin_at(0, 0)
    for source, fix in (
        ({}, "max_samples"),
        ({"fraction": 0.5}, "num_rows"),
        ({"weight": 1}, "epoch_size"),
    ):
        with pytest.raises(SamplingError, match=f"sources.s.*{fix}"):
            streaming("lines", source).setup("fit")


def test_a_named_validation_stream():
    write_shards("set", [9]), write_shards("dev", [3, 4], start=50)
    for cap, rows in ((None, range(50, 57)), (5, range(50, 55))):
        source = {"val_split": "dev", "max_val_samples": cap, "max_samples": 9}
        assert ids(streaming({"train": "set", "dev": "dev"}, source).val_dataloader()) == list(rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "module", "options"),
    [
        ([5, 2, 9], {}, {"accumulate_grad_batches": 2}),
        ([5, 2, 9], {"num_workers": 2}, {"limit_train_batches": 3, "max_epochs": 3}),
        ([3, 1, 4, 1, 5, 2, 2, 6], {"num_workers": 2}, {}),
        (
            [3, 1, 4, 1, 5, 2, 2, 6],
            {"batching": "per_source"},
            {"reload_dataloaders_every_n_epochs": 1},
        ),
    ],
    ids=str,
)
def test_a_resume_is_exact_at_every_step(sizes, module, options):
    write_shards("set", sizes)

    def make():
        source = {"path": "set", "streaming": True, "max_samples": 15, "shuffle_buffer": 4}
        source["transform"] = lambda row: {"id": row["id"] + random.random()}
        return SamplingDataModule({"s": source, "t": Numbers(4, 1000)}, 4, **module)

    steps = check_every_resume(make, lambda: Recorder(scheduled=True), **options)
    first = [int(row) for step in steps for row in step["values"] if row < 1000][:16]
    assert len(set(first)) == 16


@pytest.mark.slow
def test_a_resume_reads_again_only_the_open_files_and_saves_no_rows(server):
    urls = [f"{server.url}/{path}" for path in write_shards("set", MANY, ".jsonl.gz")]
    loader = streaming(urls, {"max_samples": 400}).train_dataloader()
    server.requests.clear()  # Setup has read a sample for the columns' types.
    before = ids(islice(loader, 100))
    state, opened = loader.state_dict(), set(server.requests)
    server.requests.clear()
    resumed = streaming(urls, {"max_samples": 400}).train_dataloader()
    resumed.load_state_dict(state)
    assert len(set(before + ids(resumed))) == 400
    assert len(opened) > 12 and len(opened & set(server.requests)) <= 5
    assert "row 1" not in json.dumps(state) and len(state.pop("data")) < 100 * len(urls)
    assert len(json.dumps(state)) < 2000


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".parquet"])
def test_a_resume_seeks_into_a_long_file(suffix, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 300)
    write_shards("set", [500], suffix)
    loader, resumed = (streaming(source={"max_samples": 500}).train_dataloader() for _ in range(2))
    batches = iter(loader)
    ids(islice(batches, 201))
    resumed.load_state_dict(loader.state_dict())
    rest, parsed, read_chunks = ids(batches), [], shards.read_chunks

    def counted(*arguments, **options):
        for chunk in read_chunks(*arguments, **options):
            parsed.append(len(chunk.rows))
            yield chunk

    monkeypatch.setattr(shards, "read_chunks", counted)
    assert ids(islice(resumed, len(rest) // 2 - 5)) == rest[:-10]
    # The window under way began at row 400, and a chunk is about seven rows.
    assert 90 <= sum(parsed) <= 120


def changing_layouts(workers, steps, state):
    data = streaming(source={"max_samples": 4000}, num_workers=workers)
    loader = data.train_dataloader()
    if state:
        loader.load_state_dict(state)
    return ids(islice(loader, steps)), loader.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("layouts", [(2, 3, 0), (0, 3, 0), (3, 9, 2, 0), (9, 2, 0)], ids=str)
def test_a_resume_with_other_workers_gives_the_unbroken_run(layouts):
    write_shards("set", MANY)
    seen, state = [], None
    for workers in layouts[:-1]:
        rows, state = changing_layouts(workers, 31, state)
        seen += rows
    seen += changing_layouts(layouts[-1], 300, state)[0]
    assert seen == changing_layouts(layouts[0], len(seen) // 2, None)[0]


@pytest.mark.slow
def test_readers_in_different_passes_lose_and_repeat_nothing():
    write_shards("set", MANY)
    seen, state = changing_layouts(4, sum(MANY) // 2, None)
    assert len(set(seen)) < len(seen)
    data = streaming(source={"max_samples": 4000}, batch_size=1)
    data.load_state_dict(state)
    rest, passes = finish_passes(data.train_dataloader(), state, "s")
    assert Counter(seen + ids(rest)) == dict.fromkeys(range(sum(MANY)), passes)


def over_http(paths, ranks, workers, options):
    logging.disable(logging.WARNING)
    remote._FIRST_WAIT = 0.01
    sources = {
        name: {
            "path": files,
            "streaming": True,
            "shuffle_buffer": 10,
            "max_samples": 48,
            "fields": {"id": "id"},
        }
        for name, files in paths.items()
    }
    data = SamplingDataModule(sources, 8 // ranks, num_workers=workers)
    model = fit(data, devices=ranks, max_epochs=2, **options)
    if "max_steps" in options:
        model.trainer.save_checkpoint("stop.ckpt")
    return [step["values"] for step in model.steps]


@pytest.mark.slow
def test_two_ranks_stream_over_a_bad_link_stop_and_resume(server):
    shards = {
        "lines": write_shards("lines", MANY, ".jsonl.gz"),
        "columns": write_shards("columns", FEW, ".parquet", 1000),
    }
    paths = {name: [f"{server.url}/{path}" for path in files] for name, files in shards.items()}
    whole = on_ranks(2, over_http, paths, 2, 2, {})
    assert len(set(flat(flat(whole)))) == 192

    server.fault = lambda name, number: {0: "cut", 3: 503}.get(number % 7)
    first = on_ranks(2, over_http, paths, 2, 2, {"max_steps": 15})
    rest = on_ranks(2, over_http, paths, 2, 2, {"ckpt_path": "stop.ckpt"})
    assert [a + b for a, b in zip(first, rest, strict=True)] == whole and server.cuts > 3
    alone = on_ranks(1, over_http, paths, 1, 3, {"ckpt_path": "stop.ckpt"})
    assert len(set(flat(flat(first + alone)))) == 192


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_cut_reply_goes_on_at_the_same_row(server, has_ranges, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_WAIT", 0.001)
    url = f"{server.url}/{write_shards('set', [3000], '.jsonl.gz')[0]}"
    server.has_ranges, server.fault = (
        has_ranges,
        lambda name, number: {1: "cut", 2: 500, 4: "cut"}.get(number),
    )
    data = streaming(url, {"max_samples": 3000, "shuffle_buffer": 0}, batch_size=500)
    assert ids(data.train_dataloader()) == list(range(3000)) and server.cuts == 2


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_lasting_failure_names_the_source_and_the_file(server, suffix):
    url = f"{server.url}/{write_shards('set', [9], suffix)[0]}"
    server.fault = lambda name, number: 503
    with pytest.raises(SamplingError, match=f"sources.s: {url}: cannot be read .*503"):
        ids(streaming(url, {"max_samples": 9, "load": {"retries": 1}}).train_dataloader())


class Endless:
    def __iter__(self):
        while True:
            yield {"id": 0}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_an_empty_stream_is_an_error_and_not_a_loop(workers, monkeypatch):
    for module in (head, stream, lane_reader):
        monkeypatch.setattr(module, "MOST_ROWS_SEARCHED", 5000)
    write_shards("set", MANY)
    nothing = {"max_samples": 4, "filter": lambda row: False}
    for source in (
        {"path": write_jsonl("empty.jsonl", []), "streaming": True, "max_samples": 4},
        {"path": "set", "streaming": True, **nothing},
        {"dataset": Endless(), **nothing},
        {"dataset": Endless(), "fields": {"id": "id"}, **nothing},
    ):
        with pytest.raises(SamplingError, match="sources.s: the stream .*gives nothing"):
            ids(SamplingDataModule({"s": source}, num_workers=workers).train_dataloader())
    rare = streaming(
        source={"max_samples": 8, "filter": lambda row: row["id"] == 7}, num_workers=workers
    )
    assert ids(rare.train_dataloader()) == [7] * 8


def test_a_random_filter_is_refused():
    write_shards("set", FEW)
    with pytest.raises(SamplingError, match="sources.s.filter: draws random numbers"):
        ids(
            streaming(
                source={"max_samples": 4, "filter": lambda row: random.random() < 0.5}
            ).train_dataloader()
        )


@pytest.mark.slow
def test_memory_does_not_grow_with_the_stream(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 20_000)

    def peak(size):
        write_shards(f"set{size}", [size])
        loader = streaming(f"set{size}", {"max_samples": size}, batch_size=100).train_dataloader()
        tracemalloc.start()
        assert sum(len(batch["id"]) for batch in loader) == size
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(100_000) < 1.5 * peak(10_000)


@pytest.mark.slow
def test_one_outsize_file_is_not_left_to_one_reader():
    write_shards("set", [2] * 31 + [138])
    rows = flat(steps_of(lambda: streaming(source={"max_samples": 200}, num_workers=2), 2))
    assert sorted(rows) == list(range(200))


@pytest.mark.parametrize(("source", "module"), [({"val_split": 5}, {}), ({}, {"num_workers": 2})])
def test_an_iterable_that_changes_its_order_is_refused(source, module):
    class Drifting:
        items = list(range(99))

        def __iter__(self):
            random.shuffle(self.items)
            return iter(self.items)

    with pytest.raises(SamplingError, match="sources.s.dataset: gives other rows each time"):
        SamplingDataModule(
            {"s": {"dataset": Drifting(), "max_samples": 9, **source}}, **module
        ).train_dataloader()


def test_a_random_map_gives_a_row_one_result():
    write_shards("set", [12])
    source = {"max_samples": 12, "map": lambda row: {"id": random.randrange(10**9)}}
    first, second = epochs(streaming(source=source).train_dataloader(), 2)
    assert len(set(first)) == 12 and set(first) == set(second)
