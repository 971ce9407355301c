"""What ranks tell each other: on a CPU group of their own at setup, later through the store."""

import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_sampling.checkpoint.signature import differences
from lightning_sampling.errors import SamplingError, cause, listing
from lightning_sampling.plan.integers import make_key

T = TypeVar("T")

_SETUP_PATIENCE = timedelta(days=1)
"""Another rank may be building its own dataset. One that dies is noticed at once."""

_FAILURE_PATIENCE = 30.0

_PROCESS = uuid.uuid4().hex

_failures, _posts = count(1), count()
_groups: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _from_all_ranks(value: T) -> list[T]:
    """Every rank must call this. If one does not, that is an error and not a hang."""
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    try:
        # Its own group, so that this can never pair up with a collective of the model's.
        group = _groups[dist.group.WORLD]() if dist.group.WORLD in _groups else None
        if group is None:
            group = dist.new_group(backend="gloo", timeout=_SETUP_PATIENCE)
            _groups[dist.group.WORLD] = weakref.ref(group)
        dist.monitored_barrier(group, _SETUP_PATIENCE)
        dist.all_gather_object(values, value, group)
    except RuntimeError as error:
        raise SamplingError(
            "Setting up the data needs every rank, but not all came. Call it on all ranks, and "
            "look for an earlier error on another."
        ) from error
    return values


def agree_on(summarize: Callable[[], Mapping[str, Any]]) -> None:
    """Ranks that disagree would repeat rows or run unequal steps, and one that fails alone would
    leave the others waiting. So either all go on with one mixture, or all raise."""
    join_store()
    try:
        summary = summarize()
    except Exception as error:
        _from_all_ranks(cause(error))
        raise
    outcomes = _from_all_ranks(make_key(repr(summary)))
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise SamplingError(f"Rank {rank} could not set up the data. {outcome}")
    if odd := [rank for rank, outcome in enumerate(outcomes) if outcome != outcomes[0]]:
        summaries = _from_all_ranks(summary)
        if changes := differences(summaries[0], summaries[odd[0]]):
            raise SamplingError(
                f"Ranks 0 and {odd[0]} have different data: {listing(changes)}. Give every rank "
                "the same config and files; a value such as ${now:} differs by rank."
            )


def first_posted(name: str, value: int) -> int:
    """The value of whichever rank made this call first. No rank waits for another."""
    key = f"lightning_sampling/{name}/{next(_posts)}"
    answers = ask_store(lambda store: [store.compare_set(key, "", str(value))], 10.0)
    return int(answers[0]) if answers else value


def report_failure() -> Callable[[], bool]:
    """Tell the others that this rank has failed. The result waits to see whether all of them do."""
    expected, key = next(_failures) * dist.get_world_size(), "failures"
    ask_store(lambda store: [store.add(key, 1)], 1.0)

    @cache
    def have_all_failed() -> bool:
        deadline = time.monotonic() + _FAILURE_PATIENCE
        while time.monotonic() < deadline:
            if sum(ask_store(lambda store: [store.add(key, 0)], 1.0)) >= expected:
                return True
            time.sleep(0.1)
        return False

    return have_all_failed


def ask_store(request: Callable[[Any], Iterable[Any]], patience: float) -> list[Any]:
    """What comes before the store fails or falls silent. One whose host is gone would block for
    minutes, hence the thread."""
    answers: list[Any] = []

    def ask() -> None:
        with suppress(RuntimeError, ValueError):
            for answer in request(_store()):
                answers.append(answer)

    thread, seen = threading.Thread(target=ask, name=__name__, daemon=True), -1
    thread.start()
    while seen < len(answers):
        seen = len(answers)
        thread.join(patience)
    return answers[:seen]


def _store() -> Any:
    """Return the part of the store that belongs to the processes which are running now.

    The store of `torchrun` outlives a restart, whose count may differ from node to node. So each
    rank claims its place in the current generation of keys. One that finds its place taken by an
    earlier process starts the next generation, and the others follow it there.
    """
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore("lightning_sampling", c10d._get_default_store())
    generation = store.compare_set("generation", "", "0").decode()
    while (
        store.compare_set(f"{generation}/rank/{dist.get_rank()}", "", _PROCESS) != _PROCESS.encode()
    ):
        generation = store.compare_set("generation", generation, str(int(generation) + 1)).decode()
    return c10d.PrefixStore(generation, store)


def join_store() -> None:
    """Claim this rank's place, so that all ranks are in one generation after their first step."""
    if is_distributed() and not is_store_stuck():
        ask_store(lambda store: [store], 1.0)


def is_store_stuck() -> bool:
    return any(thread.name == __name__ for thread in threading.enumerate())
