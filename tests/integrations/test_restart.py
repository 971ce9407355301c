"""The store of `torchrun` outlives a restart, and so would our keys in it."""

import os

import pytest
import torch.distributed as dist

from lightning_sampling import SamplingDataModule

from support.data import Numbers, ids
from support.ranks import free_port, on_ranks


def attempt(number, port):
    """Each attempt has another seed, other weights and another bad row."""

    def check(row):
        assert row["id"] != number
        return row

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # gloo keeps its addresses in the store too, so it gets keys of its own.
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(number), store), rank=rank, world_size=size
    )
    dist.distributed_c10d._get_default_store = lambda: store
    os.environ["PL_GLOBAL_SEED"] = str(10 * number + rank)
    a = {"dataset": Numbers(12), "transform": check, "max_bad_rows": 1, "weight": 1}
    data = SamplingDataModule({"a": a, "b": {"dataset": Numbers(12, 100), "weight": 1}}, 2)
    loader = data.train_dataloader()
    dist.barrier()  # As a model's first step would.
    data.reweight({"a": 3 + number})
    ids(loader)
    dist.barrier()
    state = loader.state_dict()
    return state["mixture"]["seed"], [row for _, _, row, *_ in state["bad_rows"][0][2]]


@pytest.mark.slow
def test_each_attempt_starts_with_no_keys_of_the_one_before():
    store = dist.TCPStore("127.0.0.1", port := free_port(), is_master=True, wait_for_workers=False)
    for number, ranks in enumerate((2, 2, 3)):
        assert (
            on_ranks(ranks, attempt, number, port, timeout=60) == [(10 * number, [number])] * ranks
        )
    assert store.num_keys() > 0
