"""Exchange values between all ranks: at setup, for the seed, at a save, and after an exception.

Where every rank is sure to take part, this uses collectives on a CPU group of our own. Where one
may be missing, it uses the rank store.
"""

import weakref
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_sampling.errors import SamplingError, describe_cause, join_names
from lightning_sampling.order.integers import make_key
from lightning_sampling.rank_store import RankStore, is_distributed
from lightning_sampling.state.signature import list_differences

T = TypeVar("T")

_SETUP_TIMEOUT = timedelta(days=1)
"""This is long since another rank may be building a dataset. One that dies is noticed at once."""

# These are in seconds.
_FAILURE_TIMEOUT = 30.0
_OPTIONAL_GATHER_TIMEOUT = 10.0
_FIRST_RANK_TIMEOUT = 1800.0

_cpu_groups: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()
"""Our group for each default group. Weak references let `destroy_process_group` free both."""


def join_store() -> None:
    """Claim this rank's place in the store, so that ranks share keys after their first step."""
    if is_distributed():
        RankStore.join()


def gather(value: T) -> list[T]:
    """Return each rank's value. If a rank ends without calling this, the others get an error."""
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    try:
        group = _get_cpu_group()
        dist.monitored_barrier(group, _SETUP_TIMEOUT)
        dist.all_gather_object(values, value, group)
    except RuntimeError as error:
        raise SamplingError(
            "Setting up the data needs every rank, but not all came. Call it on all ranks, and "
            "look for an earlier error on another."
        ) from error
    return values


def _get_cpu_group() -> Any:
    """Return a group of our own, whose collectives can never pair up with the model's."""
    world = dist.group.WORLD
    group = _cpu_groups[world]() if world in _cpu_groups else None
    if group is None:
        group = dist.new_group(backend="gloo", timeout=_SETUP_TIMEOUT)
        _cpu_groups[world] = weakref.ref(group)
    return group


def gather_if_all_come(name: str, value: T) -> list[T] | None:
    """Return each rank's value, or None on all ranks if one does not make this call soon."""
    if not is_distributed():
        return [value]
    store = RankStore.open(name)
    have_all_come = store.arrive() and store.wait_for_all(_OPTIONAL_GATHER_TIMEOUT)
    # The first rank to decide does so for all, so that none waits in the collective alone.
    verdict = store.set_default("verdict", "all" if have_all_come else "some")
    return gather(value) if verdict == "all" else None


def agree_on(summarize: Callable[[], Mapping[str, Any]]) -> None:
    """Call `summarize` on every rank, and raise on all of them if it fails or differs on any.

    Ranks with different data would repeat rows or run unequal numbers of steps, and a rank that
    failed alone would leave the others waiting.
    """
    join_store()
    try:
        summary = summarize()
    except Exception as error:
        gather(describe_cause(error))
        raise
    outcomes = gather(make_key(repr(summary)))
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise SamplingError(f"Rank {rank} could not set up the data. {outcome}")
    if differing := [rank for rank, outcome in enumerate(outcomes) if outcome != outcomes[0]]:
        summaries = gather(summary)
        if changes := list_differences(summaries[0], summaries[differing[0]]):
            raise SamplingError(
                f"Ranks 0 and {differing[0]} have different data: {join_names(changes)}. Give "
                "every "
                "rank the same config and files; a value such as ${now:} differs by rank."
            )


def share_from_first_rank(option: str, value: str) -> str:
    """Return the value that rank 0 gives in its matching call. Rank 0 waits for nobody."""
    # A rank that a restart has added may still be in the last generation, which had another size.
    store = RankStore.open(f"{option}/{dist.get_world_size()}")
    if dist.get_rank() == 0:
        store.set_default("value", value)
        return value
    if (shared := store.wait_for_value("value", _FIRST_RANK_TIMEOUT)) is None:
        raise SamplingError(
            f"{option}: is taken from rank 0, which has not given it. Make the training loader on "
            f"every rank, or give {option} a number."
        )
    return shared


def report_failure() -> Callable[[], bool]:
    """Tell the other ranks that this one has failed.

    Return a function that says whether all ranks have failed. Only its first call waits for them.
    """
    store = RankStore.open("failures")
    store.arrive()
    return cache(lambda: store.wait_for_all(_FAILURE_TIMEOUT))
