"""The order of a source in blocks."""

import numpy as np
import pytest

from lightning_sampling.order.blocks import BlockOrder, Runs
from lightning_sampling.order.integers import ints


def test_the_order_is_that_of_stored_checkpoints():
    order = BlockOrder(ints([3, 1, 4, 2, 5]), window=2)
    whole = [3, 13, 7, 5, 12, 10, 14, 11, 4, 6, 2, 8, 1, 0, 9]
    assert order.block_pass(0, 15, 1, 2)(np.arange(15)).tolist() == whole
    assert order.block_pass(12, 7, 1, 2)(np.arange(7)).tolist() == [9, 8, 2, 0, 1, 7, 10]


@pytest.mark.parametrize("seed", range(20))
def test_passes_over_one_base_permutation_share_no_sample_and_stay_in_windows(seed):
    random = np.random.default_rng(seed)
    sizes, window = random.integers(1, 90, random.integers(1, 40)), int(random.integers(1, 9))
    order, total = BlockOrder(sizes, window), int(sizes.sum())
    start, count = (int(n) for n in random.integers(0, total, 2))
    seen = []
    for begin, size in [(start, count), ((start + count) % total, total - count)]:
        if not size:
            continue
        block_pass = order.block_pass(begin, size, seed, begin)
        seen += block_pass(np.arange(size)).tolist()
        for first, length in zip(block_pass.windows.begins, block_pass.windows.sizes, strict=True):
            blocks = Runs.of(sizes).run_of(block_pass(first + np.arange(length)))
            assert len(set(blocks.tolist())) <= window
    assert sorted(seen) == list(range(total))


def test_the_share_of_neighbours_from_one_block_is_the_one_that_is_drawn():
    sizes = np.random.default_rng(0).integers(100, 2000, 70)
    lap = BlockOrder(sizes, 8).block_pass(0, int(sizes.sum()), 0, 1)
    blocks = Runs.of(sizes).run_of(lap(np.arange(sizes.sum())))
    assert (blocks[1:] == blocks[:-1]).mean() == pytest.approx(lap.same_block_chance, rel=0.03)
