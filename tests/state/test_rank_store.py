"""Ranks exchange values through the store, and give up on a rank that does not take part."""

import pytest
import torch.distributed as dist

from lightning_sampling.rank_store import RankStore
from lightning_sampling.state import ranks

from support.ranks import on_ranks

ENTRIES = 100


def exchange():
    dist.init_process_group("gloo")
    rank, store = dist.get_rank(), RankStore.open("test")
    indices = [store.append_entry(f"{rank}:{number}") for number in range(ENTRIES)]
    first = store.set_default("first", str(rank))
    assert store.arrive() and store.wait_for_all(30)
    entries = store.read_entries(0, store.count_entries())
    assert [entries[index] for index in indices] == [f"{rank}:{n}" for n in range(ENTRIES)]
    assert store.read(["unset", "first"]) == ["", first]
    assert ranks.share_from_first_rank("seed", "" if rank == 0 else "7") == ""

    again = RankStore.open("test")
    if rank == 0:
        again.arrive()
    assert not again.wait_for_all(0.05) and again.wait_for_value("first", 0.05) is None

    assert ranks.gather_if_all_come("both", rank) == [0, 1]
    ranks._OPTIONAL_GATHER_TIMEOUT = 0.05
    for caller in (0, 1):
        if rank == caller:
            assert ranks.gather_if_all_come("one after the other", rank) is None
        dist.barrier()
    return first, entries


@pytest.mark.slow
def test_ranks_see_the_same_values_and_none_waits_forever_for_another():
    of_first, of_second = on_ranks(2, exchange, timeout=60)
    assert of_first == of_second and len(of_first[1]) == 2 * ENTRIES
