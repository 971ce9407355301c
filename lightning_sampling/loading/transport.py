"""Send a worker's small tensors through its pipe, and only large ones through shared memory.

PyTorch shares every tensor, at about a millisecond each for passing a file descriptor. That is far
more than copying a small one, and a batch of tokens is several small ones.
"""

import io
import pickle
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

MOST_BYTES = 1 << 20


class _Pickler(ForkingPickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_nested:
            if 0 < obj.nbytes <= MOST_BYTES and not vars(obj):
                # Tensors that NumPy cannot stand for go the usual way.
                with suppress(TypeError, RuntimeError):
                    return torch.from_numpy, (obj.numpy(),)
        return NotImplemented


class _Pickled:
    """Arrives as the value that it holds."""

    def __init__(self, value: Any) -> None:
        self._buffer = io.BytesIO()
        _Pickler(self._buffer, 4).dump(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._buffer.getvalue(),)


def for_sending(result: Any) -> Any:
    """Pickling here and not in the queue's thread also makes a failure an error, not a hang."""
    return result if torch.utils.data.get_worker_info() is None else _Pickled(result)
