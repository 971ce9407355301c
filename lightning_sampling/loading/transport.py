"""Send a worker's results: small tensors through its pipe, and large ones through shared memory.

PyTorch shares every tensor, at about a millisecond each for passing a file descriptor. That is far
more than copying a small one, and a batch of tokens is several small ones.
"""

import pickle
import time
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch._utils import ExceptionWrapper

MOST_BYTES = 1 << 20
_LEAST_NARROWED = 2048
_NARROW = [np.iinfo(kind) for kind in (np.int8, np.int16, np.uint16, np.int32)]


class Reply(NamedTuple):
    """To a bundle."""

    results: list[Any]
    """They end at the first that has failed, which is an `ExceptionWrapper`."""
    seconds: float = 0.0
    largest: int = 0
    """The bytes of one result. A tensor in shared memory counts as `MOST_BYTES`."""


def for_sending(results: Iterable[Any]) -> Any:
    """Arrives as a `Reply`. Each result is pickled before the next is made, which may reuse its
    memory. To do so here and not in the queue's thread also makes a failure an error, not a hang.
    """
    if (worker := torch.utils.data.get_worker_info()) is None:
        return Reply(list(results))
    sent, start = list[tuple[bytes, int]](), time.perf_counter()
    try:
        for result in results:
            sent.append(_pickle(result))
    except Exception:
        where = f"in DataLoader worker process {worker.id}"
        sent.append(_pickle(ExceptionWrapper(where=where)))  # type: ignore[no-untyped-call]
    largest = max((size for _, size in sent), default=0)
    return _Sent([pickled for pickled, _ in sent], time.perf_counter() - start, largest)


def _pickle(value: Any) -> tuple[bytes, int]:
    """Return a value's pickle, and its size as `Reply.largest` counts it."""
    pieces: list[bytes] = []
    # A pickler is never reused: `clear_memo` can crash CPython while a thread collects garbage.
    pickler = _Pickler(SimpleNamespace(write=pieces.append), 5)
    pickler.dump(value)
    pickled = b"".join(pieces)
    return pickled, len(pickled) + pickler.shared_tensors * MOST_BYTES


class _Sent(Reply):
    def __reduce__(self) -> tuple[Any, ...]:
        return _received, tuple(self)


def _received(results: list[bytes], seconds: float, largest: int) -> Reply:
    return Reply(list(map(pickle.loads, results)), seconds, largest)


def _reduced(array: NDArray[Any]) -> tuple[Any, ...]:
    """To a tensor. The pipe copies each byte several times, so long integers go as short ones."""
    if not array.flags.c_contiguous:
        return torch.from_numpy, (array,)
    sent = array
    if array.dtype == np.int64 and array.size >= _LEAST_NARROWED:
        least, most = array.min(), array.max()
        fitting = (kind.dtype for kind in _NARROW if kind.min <= least and most <= kind.max)
        sent = array.astype(next(fitting, np.int64), copy=False)
    return _tensor, (pickle.PickleBuffer(sent.data), sent.dtype.char, array.dtype.char, array.shape)


def _tensor(data: bytearray, sent: str, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, sent, data).astype(dtype, copy=False))


class _Pickler(ForkingPickler):
    shared_tensors = 0

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_nested:
            if obj.nbytes <= MOST_BYTES and not vars(obj):
                # Tensors that NumPy cannot stand for go the usual way.
                with suppress(TypeError, RuntimeError):
                    return _reduced(obj.numpy())
        if type(obj) is np.ndarray:
            return obj.__reduce__()  # This protocol would keep one read-only.
        self.shared_tensors += isinstance(obj, torch.Tensor)
        return NotImplemented
