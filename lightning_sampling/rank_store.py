"""Let ranks exchange small values through the key-value store of `torch.distributed`.

Unlike a collective, the store needs no other rank to answer. So it can be used in the middle of a
step, after an exception or in a signal handler, while the others wait in the model's collective:

    store = RankStore.open("failures")      # The n-th call on every rank gives the same keys.
    store.arrive()
    have_all_failed = store.wait_for_all(timeout=30)

The store's host may die or freeze. No method then raises or hangs: each says so in its result.
"""

import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_BRIEF_TIMEOUT = 1.0
"""The seconds to wait for a request that need not be complete before this rank goes on."""
_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.1
_KEYS_PER_REQUEST = 128
_VALUE_LENGTH = 1 << 20

_times_opened = Counter[str]()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@dataclass(frozen=True)
class RankStore:
    """The keys under one prefix, which all ranks share.

    Attributes:
        timeout: The seconds of silence after which the store is taken to be unreachable.
    """

    prefix: str
    timeout: float = 10.0

    @classmethod
    def open(cls, name: str, timeout: float = 10.0) -> "RankStore":
        """Return unused keys for a name. All ranks must open that name in the same order."""
        _times_opened[name] += 1
        return cls(f"{name}/{_times_opened[name]}", timeout)

    def arrive(self) -> bool:
        """Count this rank in for `wait_for_all`, and return whether the store has confirmed it."""
        return bool(self._request(lambda store: [store.add("arrived", 1)], _BRIEF_TIMEOUT))

    def wait_for_all(self, timeout: float) -> bool:
        """Return whether every rank has called `arrive` within some seconds."""
        world_size = dist.get_world_size()
        return self._wait_until(lambda store: store.add("arrived", 0) >= world_size, timeout)

    def set_default(self, key: str, value: str) -> str | None:
        """Set a key unless it has been set, and return its value. None means no answer."""
        return self._request_one(lambda store: store.compare_set(key, "", value).decode())

    def wait_for_value(self, key: str, timeout: float) -> str | None:
        """Return a key's value, or None if no rank sets it within some seconds."""
        if not self._wait_until(lambda store: store.check([key]), timeout):
            return None
        return self._request_one(lambda store: store.get(key).decode())

    def compute_once(self, compute: Callable[[], str], timeout: float) -> str:
        """Return a text that the first rank to ask computes for all.

        A rank computes it itself if that one fails, or takes longer than some seconds.
        """
        own, chunks = uuid.uuid4().hex, list[str]()
        if self.set_default("claim", own) not in (own, None):
            count = int(self.wait_for_value("chunks", timeout) or 0)
            chunks = [chunk for number in range(count) for chunk in self.read([str(number)])]
            return "".join(chunks) if count and len(chunks) == count else compute()
        try:
            text = compute()
            chunks = [text[at : at + _VALUE_LENGTH] for at in range(0, len(text), _VALUE_LENGTH)]
            return text
        finally:
            for key, value in (*enumerate(chunks), ("chunks", str(len(chunks)))):
                self.set_default(str(key), value)

    def write(self, values: Mapping[str, str]) -> bool:
        """Send several values without waiting for an answer. Return whether they were sent."""
        if _is_request_running():
            return False
        keys, texts = list(values), list(values.values())
        sent = self._request(lambda store: [store.multi_set(keys, texts)], checks_generation=False)
        return bool(sent)

    def read(self, keys: Sequence[str]) -> list[str]:
        """Return the values of keys, with "" for one that is not set.

        If the store stops answering, the list ends early.
        """

        def request(store: Any) -> Iterator[str]:
            for chunk in _split(keys):
                for key in chunk:
                    store.append(key, "")  # Getting a key that does not exist would wait for it.
                yield from map(bytes.decode, store.multi_get(chunk))

        return self._request(request)

    def append_entry(self, entry: str) -> int | None:
        """Add an entry to the ranks' shared log, and return its index. None means no answer."""

        # One request does both, so that an index which comes late still gets its entry.
        def request(store: Any) -> int:
            index: int = store.add("length", 1) - 1
            store.set(str(index), entry)
            return index

        return self._request_one(request)

    def count_entries(self) -> int | None:
        """Return the length of the shared log. None means no answer."""
        return self._request_one(lambda store: store.add("length", 0))

    def read_entries(self, start: int, stop: int) -> list[str]:
        """Return a range of the shared log. If the store stops answering, the list ends early."""

        def request(store: Any) -> Iterator[str]:
            for chunk in _split([str(index) for index in range(start, stop)]):
                yield from map(bytes.decode, store.multi_get(chunk))

        return self._request(request) if start < stop else []

    def _wait_until(self, condition: Callable[[Any], bool], timeout: float) -> bool:
        """Poll the store until a condition holds. Give up at the timeout, or if it does not answer.

        The store's own `wait` would block this process's only connection to it, and could not
        follow the other ranks to a new generation.
        """
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        while not (answer := self._request_one(condition)):
            if answer is None or time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return True

    def _request_one(self, request: Callable[[Any], T]) -> T | None:
        answers = self._request(lambda store: [request(store)])
        return answers[0] if answers else None

    def _request(
        self,
        request: Callable[[Any], Iterable[T]],
        timeout: float | None = None,
        *,
        checks_generation: bool = True,
    ) -> list[T]:
        """Run a request on the store, and return what it yields until the store fails or is silent.

        The request runs in a thread, since a store whose host is gone would block for minutes.
        Checking the generation costs a round trip, which a plain write does not need.
        """
        answers: list[T] = []

        def run() -> None:
            with suppress(RuntimeError, ValueError):
                if checks_generation:
                    _generation.join()
                for answer in request(_open_torch_store(f"{_generation.number}/{self.prefix}")):
                    answers.append(answer)

        thread, received = threading.Thread(target=run, name=__name__, daemon=True), -1
        thread.start()
        while received < len(answers):
            received = len(answers)
            thread.join(timeout or self.timeout)
        return answers[:received]

    @classmethod
    def join(cls) -> None:
        """Claim this rank's place in the store, as every request does before anything else."""
        if not _is_request_running():
            cls("", _BRIEF_TIMEOUT)._request(lambda store: [])


class _Generation:
    """The number that prefixes the keys of the processes which are running now.

    The store of `torchrun` outlives a restart, and the count of restarts may differ from node to
    node. So each rank claims its place in the current generation. A rank that finds its place taken
    by an earlier process starts the next generation, and the others follow it there.
    """

    def __init__(self) -> None:
        self.number = "0"
        self._token = uuid.uuid4().hex

    def join(self) -> None:
        store = _open_torch_store("generations")
        number = store.compare_set("current", "", "0").decode()
        while not self._claim_rank(store, number):
            number = store.compare_set("current", number, str(int(number) + 1)).decode()
        self.number = number

    def _claim_rank(self, store: Any, number: str) -> bool:
        # Processes that are forked from one parent have the same token.
        process = f"{self._token}/{os.getpid()}"
        holder = store.compare_set(f"{number}/{dist.get_rank()}", "", process)
        return bool(holder.decode() == process)


_generation = _Generation()


def _open_torch_store(prefix: str) -> Any:
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(f"lightning_sampling/{prefix}", c10d._get_default_store())


def _is_request_running() -> bool:
    """Return whether an earlier request still waits for the store. Another would only pile up."""
    return any(thread.name == __name__ for thread in threading.enumerate())


def _split(keys: Sequence[str]) -> Iterator[Sequence[str]]:
    return (keys[at : at + _KEYS_PER_REQUEST] for at in range(0, len(keys), _KEYS_PER_REQUEST))
