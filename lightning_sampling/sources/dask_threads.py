"""Share a process with Dask's threads, which draw from Python's global random generator.

A draw by another thread would take a number from under a seeded function, and would make any other
function seem random. Dask draws in two places. It samples every message, heartbeats included, to
estimate its size: `make_sizeof_deterministic` ends that. It also draws the delay before it retries
a connection. That cannot be turned off, so a shard on a Dask worker may not use the generator.

Dask is optional, and this module never imports it.
"""

import sys
from collections.abc import Sequence
from typing import Any

_SAMPLED_ITEMS = 10


def make_sizeof_deterministic() -> None:
    """Register a size estimate for lists and tuples that draws nothing, if Dask is in use."""
    if module := sys.modules.get("dask.sizeof"):
        module.sizeof.register((list, tuple), _estimate_size)


def is_dask_worker() -> bool:
    """Return whether a Dask worker is running the calling code as a task."""
    if "distributed" not in sys.modules:
        return False
    try:
        sys.modules["distributed"].get_worker()
    except ValueError:
        return False
    return True


def _estimate_size(items: Sequence[Any]) -> int:
    """Estimate the bytes of a list or tuple from evenly spaced items."""
    sample = items[:: len(items) // _SAMPLED_ITEMS + 1]
    sample_bytes: int = sum(map(sys.modules["dask.sizeof"].sizeof, sample))
    return sys.getsizeof(items) + sample_bytes * len(items) // max(len(sample), 1)
