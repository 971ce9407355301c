import gc
import multiprocessing
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.loader import chunks

from support.data import Numbers, ids, write_shards
from support.ranks import run


@pytest.fixture
def rounds(monkeypatch):
    """Record the tasks of each round. A busy machine must not keep chunks short."""
    sent, take = [], chunks._ChunkSizer.take_round
    monkeypatch.setattr(chunks, "_MAX_CHUNK_SECONDS", 1e3)
    monkeypatch.setattr(
        chunks._ChunkSizer, "take_round", lambda *given: sent.append(take(*given)) or sent[-1]
    )
    return sent


@pytest.mark.slow
def test_chunks_change_neither_batches_nor_states_nor_a_change(rounds):
    write_shards("set", [40] * 8, ".parquet")

    def run(**options):
        stream = {"path": "set", "streaming": True, "max_samples": 500, "fields": {"id": "id"}}
        sources = {"s": stream | {"weight": 1}, "n": {"dataset": Numbers(300, 1000), "weight": 1}}
        data = SamplingDataModule(sources, 2, num_workers=2, epoch_size=801, **options)
        loader, seen = data.train_dataloader(), []
        for step, batch in enumerate(loader):
            seen.append((batch["id"].tolist(), data.origin, step % 50 or loader.state_dict()))
            if step == 200:
                data.reweight({"s": 3, "n": 1})
        return seen

    plain = run(prefetch_factor=2)
    assert max(map(len, rounds)) == 2
    assert run() == plain and max(map(len, rounds)) > 16


def test_an_error_comes_at_its_own_step(rounds):
    def transform(row):
        return {"id": row["id"] + 0 // (row["id"] - 203)}

    source = {"dataset": Numbers(300), "transform": transform}
    batches = iter(
        SamplingDataModule({"a": source}, 1, num_workers=2, shuffle=False).train_dataloader()
    )
    assert ids(islice(batches, 203)) == list(range(203)) and max(map(len, rounds)) > 16
    with pytest.raises(SamplingError, match=r"(?s)worker process 1.*row 203.*ZeroDivisionError"):
        next(batches)


def test_a_collate_fn_may_reuse_its_memory(rounds):
    kept = {"id": torch.zeros(1, dtype=torch.int64)}

    def collate(rows):
        kept["id"][0] = rows[0]["id"]
        return kept

    data = SamplingDataModule(
        {"a": Numbers(99)}, 1, num_workers=1, shuffle=False, collate_fn=collate
    )
    assert ids(data.train_dataloader()) == list(range(99)) and max(map(len, rounds)) > 4


@pytest.mark.slow
def test_large_batches_are_not_chunked_even_if_they_begin_late(rounds):
    large = {"dataset": Numbers(99), "weight": 0, "collate_fn": lambda _: torch.zeros(600_000)}
    data = SamplingDataModule(
        {"a": {"dataset": Numbers(999), "weight": 1}, "large": large},
        1,
        num_workers=1,
        batching="per_source",
        epoch_size=330,
        schedule=[{"from_sample": 300, "weights": {"a": 0, "large": 1}}],
    )
    assert sum(torch.is_tensor(batch) for batch in data.train_dataloader()) == 30
    assert max(map(len, rounds)) > 16
    assert max(sum(task.sources[0] == 1 for task in tasks) for tasks in rounds) <= 2


def test_tensors_and_arrays_arrive_as_they_were_made():
    grid = torch.arange(12).reshape(3, 4)
    tensors = [grid.to(kind) for kind in (torch.bool, torch.uint8, torch.half, torch.bfloat16)]
    tensors += [grid, grid.T, grid[1:], grid[:, ::2], grid[0, 1], grid[:0], grid[:1].expand(2, 4)]
    tensors += [grid * 1j, torch.arange(100_000), torch.arange(200_000)]
    edges = [sign * 2**bits + by for bits in (7, 15, 16, 31) for sign in (1, -1) for by in (-1, 0)]
    tensors += [torch.tensor([other, edge]).repeat(2, 999) for edge in edges for other in (0, -1)]
    made = [*tensors, np.frombuffer(b"read only", np.uint8)]
    data = SamplingDataModule({"a": Numbers(1)}, 1, num_workers=1, collate_fn=lambda _: made)
    ((*arrived, array),) = data.train_dataloader()
    for tensor, sent in zip(arrived, tensors, strict=True):
        assert tensor.dtype == sent.dtype and torch.equal(tensor, sent)
    assert arrived[5].stride() == grid.T.stride() and arrived[4].add_(1)[0, 0] == 1
    assert array.flags.writeable and array.tobytes() == b"read only"


COLLECTING = """
import gc
from lightning_sampling import SamplingDataModule

gc.set_threshold(700)  # Python's default, which sitecustomize.py has raised.

class Collects:
    def __del__(self):
        gc.collect(0)

    def __reduce__(self):
        return int, ()

class Batch:
    def __reduce__(self):
        return list, ([(Collects(), [n], {"k": str(n) * 3}) for n in range(30)],)

data = SamplingDataModule({"a": range(200)}, num_workers=1, collate_fn=lambda rows: Batch())
print(len(list(data.train_dataloader())))
"""


@pytest.mark.slow
def test_a_worker_survives_a_garbage_collection_between_two_results():
    """The debugging allocator makes a crash certain where freed memory is read."""
    script = "import multiprocessing; multiprocessing.set_start_method('fork')" + COLLECTING
    assert run("-c", script, PYTHONMALLOC="debug") == "200\n"


@pytest.mark.slow
def test_persistent_workers_of_a_loader_in_a_cycle_end_by_themselves(monkeypatch):
    """Otherwise each is waited for until a timeout, and then terminated."""
    data = SamplingDataModule({"a": Numbers(4)}, num_workers=2, persistent_workers=True)
    gc.collect()
    before, terminated = set(multiprocessing.active_children()), []
    loader = data.train_dataloader()
    loader.itself = loader
    ids(loader)
    workers = set(multiprocessing.active_children()) - before
    for worker in workers:
        monkeypatch.setattr(worker, "terminate", partial(terminated.append, worker))
    del loader
    gc.collect()
    assert [worker.exitcode for worker in workers] == [0, 0] and not terminated
