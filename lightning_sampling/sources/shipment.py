"""Send parts to an executor's workers through the cache, which they must share in any case.

Parts have a dataset, functions or a tokenizer in common. Those are pickled once and loaded once by
each worker, and a task is only a path and a number.
"""

import hashlib
import inspect
import io
import pickle
import platform
import secrets
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from lightning_sampling.errors import SamplingError, cause, harmless
from lightning_sampling.sources.dask_draws import divert_dask_draws
from lightning_sampling.sources.outcome import Outcome, outcome_of
from lightning_sampling.sources.parcel import Secrets, Titled
from lightning_sampling.storage.cache import cache_root, cached
from lightning_sampling.storage.fingerprint import ONE_RUN, fingerprint
from lightning_sampling.storage.packages import is_installed
from lightning_sampling.storage.parts import Part

_BLOCK = 1 << 24
_loaded = threading.local()
"""The latest shipment's parts. Each thread has its own, since users' objects expect no other."""


class Shipment(NamedTuple):
    where: str
    cache: Path
    file: Path
    key: bytes
    """Unseals the file, which may hold passwords and outlives a job that is killed."""
    titles: list[str]
    code: dict[str, str]
    """By name, a digest of each of the user's modules that a worker will import."""

    def not_shared(self, worker: str = "a worker") -> SamplingError:
        return SamplingError(
            f"executor: {worker} does not share the cache {self.cache}, so its parts would be "
            "lost. Set the environment variable LIGHTNING_SAMPLING_CACHE to a folder that all "
            "workers have at the same path, or leave out executor."
        )


@contextmanager
def shipped(where: str, values: Titled) -> Iterator[Shipment]:
    """The last value is the parts. Those before are in them, and go first to be named in errors."""
    shipment = _written(where, values)
    try:
        yield shipment
    finally:
        shutil.rmtree(shipment.file.parent, ignore_errors=True)


def _written(where: str, values: Titled) -> Shipment:
    pickler, key = _Pickler(buffer := io.BytesIO()), secrets.token_bytes(32)
    pickler.dump(Secrets())
    for title, value in values:
        try:
            pickler.dump(value)
        except Exception as error:
            raise SamplingError(
                f"{title} cannot be sent to the executor ({cause(error)}). Open files, "
                "connections and locks at first use, and drop them in __getstate__, or leave out "
                "executor."
            ) from harmless(error)
    _seal(buffer.getbuffer(), key)
    folder = cached(
        where,
        "shipment",
        ONE_RUN + secrets.token_hex(),
        lambda draft: (draft / "parts").write_bytes(buffer.getbuffer()),
    )
    code = {name: _code_in(name) for name in pickler.modules if not is_installed(name)}
    return Shipment(where, cache_root(), folder / "parts", key, [t for t, _ in values], code)


def run_shipped(shipment: Shipment, number: int) -> Outcome:
    return outcome_of(lambda advance: _parts(shipment)[number].run(shipment.where, advance))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the modules whose functions and classes go by name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented and (inspect.isfunction(obj) or inspect.isclass(obj)):
            self.modules |= {obj.__module__} & sys.modules.keys()
        return reduced


def _parts(shipment: Shipment) -> list[Part]:
    if getattr(_loaded, "file", None) != shipment.file:
        divert_dask_draws()
        _loaded.file = _loaded.parts = None
        _loaded.parts, _loaded.file = _load(shipment), shipment.file
    return _loaded.parts  # type: ignore[no-any-return]


def _load(shipment: Shipment) -> Any:
    worker = f"the worker on {platform.node()}"
    try:
        pickled = bytearray(shipment.file.read_bytes())
    except OSError as error:
        raise shipment.not_shared(worker) from error
    _seal(pickled, shipment.key)
    (unpickler := pickle.Unpickler(io.BytesIO(pickled))).load()
    for title in shipment.titles:
        try:
            value = unpickler.load()
        except Exception as error:
            raise SamplingError(
                f"{title} cannot be loaded by {worker} ({cause(error)}). Give the executor's "
                "workers the same packages, modules and files as this process has."
            ) from harmless(error)
    # Its results would be kept as those of the code that this process has.
    for name in (name for name, code in shipment.code.items() if _code_in(name) != code):
        raise SamplingError(
            f"executor: {worker} has other code in the module {name} than this process. Give it "
            "the same file and Python, and restart workers that imported it before an edit."
        )
    return value


def _code_in(name: str) -> str:
    """Of the functions and methods that a module defines. Its other values may change in use."""
    members = list(vars(sys.modules[name]).values())
    members += [
        v for c in members if type(c) is type and c.__module__ == name for v in vars(c).values()
    ]
    own = (m for m in members if inspect.isfunction(m) and m.__globals__.get("__name__") == name)
    return fingerprint(sorted({fingerprint(function.__code__) for function in own}))


def _seal(data: Any, key: bytes) -> None:
    """In place, and a second time undoes it. A key is used for one file."""
    values = np.frombuffer(data, np.uint8)
    for begin in range(0, len(values), _BLOCK):
        block = values[begin : begin + _BLOCK]
        block ^= np.frombuffer(
            hashlib.shake_256(b"%b%d" % (key, begin)).digest(len(block)), np.uint8
        )
