"""That every rank makes the same change at the same batch. It needs no collective.

A rank that does not come may be late, or may have gone on without the change and be waiting for
this one in the model's next collective. So this one goes on too, and asks again some batches later.
By then a rank that was only late has come.
"""

import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_sampling.checkpoint.ranks import ask_store, is_distributed
from lightning_sampling.errors import SamplingError, cause
from lightning_sampling.plan.integers import make_key

T = TypeVar("T")

_PATIENCE = 30.0
"""In seconds, each time."""

_calls = count()


@dataclass
class _Poll:
    key: str
    batches_left: int

    def has_all(self) -> bool:
        deadline, pause = time.monotonic() + _PATIENCE, 1e-4
        while sum(ask_store(lambda s: [s.add(self.key, 0)], _PATIENCE)) < dist.get_world_size():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause := min(2 * pause, 0.1))
        for text in ask_store(lambda s: [s.compare_set(f"{self.key}/odd", "", "-")], _PATIENCE):
            if text != b"-":
                raise SamplingError(
                    f"reweight: the ranks disagree. {text.decode()}. Make the same call at the "
                    "same batch on every rank: reduce or broadcast what the weights are made from."
                )
        return True


unconfirmed: list[_Poll] = []


def agreed(work: Callable[[], tuple[T, str]], batches: int) -> T:
    """`work` also says what it is to do. `batches` take all ranks through a collective."""
    if not is_distributed():
        return work()[0]
    poll = _Poll(f"changes/{next(_calls)}", batches)
    try:
        result, text = work()
    except Exception as error:
        _post(poll.key, f"an error ({cause(error)})")
        raise
    _post(poll.key, text)
    if not poll.has_all():
        unconfirmed.append(poll)
    return result


def count_batch() -> None:
    """For each that is handed out while a change is `unconfirmed`."""
    poll = unconfirmed[0]
    poll.batches_left -= 1
    if poll.batches_left < 0 and not unconfirmed.pop(0).has_all():
        raise SamplingError(
            f"reweight: was called on rank {dist.get_rank()} but not on all, so the last batches "
            "came from different orders. Call it on every rank, and resume from before the call."
        )


def _post(key: str, text: str) -> None:
    digest, said = f"{make_key(text):x}", f"{dist.get_rank()} has {textwrap.shorten(text, 300)}"

    def post(store: Any) -> list[int]:
        first = store.compare_set(f"{key}/first", "", f"{digest} {said}").decode().split(" ", 1)
        if first[0] != digest:
            store.set(f"{key}/odd", f"Rank {first[1]}, and rank {said}")
        return [store.add(key, 1)]

    ask_store(post, _PATIENCE)
