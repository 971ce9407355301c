"""Send a worker's results: small tensors through its pipe, and large ones through shared memory.

PyTorch shares every tensor, at about a millisecond each for passing a file descriptor. That is far
more than copying a small one, and a batch of tokens is several small ones.
"""

import pickle
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch._utils import ExceptionWrapper

from lightning_sampling.sources.timing import Stage

MAX_PIPED_BYTES = 1 << 20
"""A tensor larger than this goes through shared memory."""
_MIN_NARROWED_SIZE = 2048
_NARROW_INTEGERS = [np.iinfo(dtype) for dtype in (np.int8, np.int16, np.uint16, np.int32)]


class Reply(NamedTuple):
    """A worker's answer to one chunk of tasks."""

    results: list[Any]
    """One result for each task. A failure is an `ExceptionWrapper`, and ends the list."""
    seconds: float = 0.0
    """How long the worker took."""
    max_bytes: int = 0
    """The size of the largest result. A tensor in shared memory counts as `MAX_PIPED_BYTES`."""
    by_stage: Mapping[Stage, float] = {}
    """Where the worker's time went."""


def pickle_reply(results: Iterable[Any]) -> Any:
    """Compute and pickle a chunk's results, into an object that arrives as a `Reply`.

    Each result is pickled before the next is computed, since that may reuse its memory. Pickling
    here, and not in the queue's thread, also makes a failure an error and not a hang.
    """
    if (worker := torch.utils.data.get_worker_info()) is None:
        return Reply(list(results))
    start = time.perf_counter()
    pickles: list[tuple[bytes, int]] = []
    try:
        for result in results:
            pickles.append(_pickle(result))
    except Exception:
        where = f"in DataLoader worker process {worker.id}"
        pickles.append(_pickle(ExceptionWrapper(where=where)))  # type: ignore[no-untyped-call]
    max_bytes = max((size for _, size in pickles), default=0)
    seconds, by_stage = time.perf_counter() - start, cast(Any, worker.dataset).times.take_stages()
    return _PickledReply([data for data, _ in pickles], seconds, max_bytes, by_stage)


def _pickle(value: Any) -> tuple[bytes, int]:
    """Return a value's pickle, and its size as `Reply.max_bytes` counts it."""
    pieces: list[bytes] = []
    # A pickler is never reused: `clear_memo` can crash CPython while a thread collects garbage.
    pickler = _Pickler(SimpleNamespace(write=pieces.append), 5)
    pickler.dump(value)
    pickled = b"".join(pieces)
    return pickled, len(pickled) + pickler.shared_tensors * MAX_PIPED_BYTES


class _PickledReply(Reply):
    """A reply whose results are pickles, which are loaded when it arrives."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_reply, tuple(self)


def _load_reply(results: list[bytes], *measures: Any) -> Reply:
    return Reply(list(map(pickle.loads, results)), *measures)


class _Pickler(ForkingPickler):
    """Pickles small tensors by value, and counts the others, which PyTorch shares."""

    shared_tensors = 0

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_nested:
            if obj.nbytes <= MAX_PIPED_BYTES and not vars(obj):
                # A tensor that NumPy cannot represent, such as one of bfloat16, is shared.
                with suppress(TypeError, RuntimeError):
                    return _reduce_as_tensor(obj.numpy())
        if type(obj) is np.ndarray:
            # Under protocol 5, a read-only array would arrive read-only.
            return obj.__reduce__()
        if isinstance(obj, torch.Tensor):
            self.shared_tensors += 1
        return NotImplemented


def _reduce_as_tensor(array: NDArray[Any]) -> tuple[Any, ...]:
    """Return the call that rebuilds an array as a tensor, as `__reduce__` does.

    The pipe copies each byte several times, so int64 is sent in the narrowest dtype that fits.
    """
    if not array.flags.c_contiguous:
        return torch.from_numpy, (array,)
    sent = array
    if array.dtype == np.int64 and array.size >= _MIN_NARROWED_SIZE:
        low, high = array.min(), array.max()
        fitting = (info.dtype for info in _NARROW_INTEGERS if info.min <= low and high <= info.max)
        sent = array.astype(next(fitting, np.int64), copy=False)
    buffer = pickle.PickleBuffer(sent.data)
    return _rebuild_tensor, (buffer, sent.dtype.char, array.dtype.char, array.shape)


def _rebuild_tensor(
    data: bytearray, sent_dtype: str, dtype: str, shape: tuple[int, ...]
) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, sent_dtype, data).astype(dtype, copy=False))
