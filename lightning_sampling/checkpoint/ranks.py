"""What ranks tell each other: on a CPU group of their own at setup, later through the store."""

import os
import threading
import time
import uuid
import weakref
from collections import Counter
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

_FAILURE_PATIENCE, _MEETING_PATIENCE, _FIRST_RANK_PATIENCE = 30.0, 10.0, 1800.0

_failures, _posts = count(1), count()
_meetings = Counter[str]()
_groups: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def gather(value: T) -> list[T]:
    """Return each rank's value. If a rank ends without calling this, the others get an error."""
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


def gather_if_all_come(name: str, value: T) -> list[T] | None:
    """Return each rank's value, or None on all ranks if one does not make this call soon."""
    if not is_distributed():
        return [value]
    _meetings[name] += 1
    key, deadline = f"{name}/{_meetings[name]}", time.monotonic() + _MEETING_PATIENCE
    arrived = ask_store(lambda store: [store.add(key, 1)], 1.0)
    while arrived and arrived[0] < dist.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.01)
        arrived = ask_store(lambda store: [store.add(key, 0)], 1.0)
    # The first to decide does so for all, so that none waits in the collective alone.
    verdict = "all" if arrived == [dist.get_world_size()] else "some"
    decided = ask_store(lambda store: [store.compare_set(f"{key}/verdict", "", verdict)], 10.0)
    return gather(value) if decided == [b"all"] else None


def agree_on(summarize: Callable[[], Mapping[str, Any]]) -> None:
    """Ranks that disagree would repeat rows or run unequal steps, and one that fails alone would
    leave the others waiting. So either all go on with one mixture, or all raise."""
    join_store()
    try:
        summary = summarize()
    except Exception as error:
        gather(cause(error))
        raise
    outcomes = gather(make_key(repr(summary)))
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise SamplingError(f"Rank {rank} could not set up the data. {outcome}")
    if odd := [rank for rank, outcome in enumerate(outcomes) if outcome != outcomes[0]]:
        summaries = gather(summary)
        if changes := differences(summaries[0], summaries[odd[0]]):
            raise SamplingError(
                f"Ranks 0 and {odd[0]} have different data: {listing(changes)}. Give every rank "
                "the same config and files; a value such as ${now:} differs by rank."
            )


def from_first_rank(option: str, value: str) -> str:
    """Return the value that rank 0 gives in its matching call. Rank 0 waits for nobody."""
    # A rank that a restart has added may still be in the last generation, whose size was another.
    key = f"{option}/{dist.get_world_size()}/{next(_posts)}"
    deadline = time.monotonic() + _FIRST_RANK_PATIENCE
    if dist.get_rank() == 0:
        ask_store(lambda store: [store.set(key, value)], 10.0)
        return value
    while time.monotonic() < deadline:
        answers = ask_store(lambda store: [store.get(key) if store.check([key]) else None], 10.0)
        if not answers:
            break
        if answers[0] is not None:
            return str(answers[0].decode())
        time.sleep(0.02)
    raise SamplingError(
        f"{option}: is taken from rank 0, which has not given it. Make the training loader on "
        f"every rank, or give {option} a number."
    )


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


def ask_store(
    request: Callable[[Any], Iterable[Any]], patience: float, *, checks: bool = True
) -> list[Any]:
    """What comes before the store fails or falls silent. One whose host is gone would block for
    minutes, hence the thread.

    `checks` first asks for the generation of keys. Without it, a write waits for no answer.
    """
    answers: list[Any] = []

    def ask() -> None:
        with suppress(RuntimeError, ValueError):
            for answer in request(_generation.store(checks=checks)):
                answers.append(answer)

    thread, seen = threading.Thread(target=ask, name=__name__, daemon=True), -1
    thread.start()
    while seen < len(answers):
        seen = len(answers)
        thread.join(patience)
    return answers[:seen]


class _Generation:
    """The part of the store that belongs to the processes which are running now.

    The store of `torchrun` outlives a restart, whose count may differ from node to node. So each
    rank claims its place in the current generation of keys. One that finds its place taken by an
    earlier process starts the next generation, and the others follow it there.
    """

    def __init__(self) -> None:
        self._token, self._number = uuid.uuid4().hex, "0"

    def store(self, *, checks: bool) -> Any:
        c10d: Any = dist.distributed_c10d
        store = c10d.PrefixStore("lightning_sampling", c10d._get_default_store())
        if checks:
            number = store.compare_set("generation", "", "0").decode()
            while not self._claim(store, number):
                number = store.compare_set("generation", number, str(int(number) + 1)).decode()
            self._number = number
        return c10d.PrefixStore(self._number, store)

    def _claim(self, store: Any, number: str) -> bool:
        # Processes that are forked from one parent have the same token.
        process = f"{self._token}/{os.getpid()}"
        holder = store.compare_set(f"{number}/rank/{dist.get_rank()}", "", process)
        return bool(holder.decode() == process)


_generation = _Generation()


def join_store() -> None:
    """Claim this rank's place, so that all ranks are in one generation after their first step."""
    if is_distributed() and not is_store_stuck():
        ask_store(lambda store: [store], 1.0)


def is_store_stuck() -> bool:
    return any(thread.name == __name__ for thread in threading.enumerate())
