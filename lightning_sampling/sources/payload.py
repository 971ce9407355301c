"""Send a step's shards to other processes through a file in the cache, which they share anyway.

The shards of a step have a dataset, functions or a tokenizer in common. Those are pickled once, and
loaded once by each worker, so a task is only the file's path and a shard's index. The file may hold
passwords and outlives a job that is killed, so only its owner can read it.
"""

import inspect
import io
import os
import pickle
import platform
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from lightning_sampling.cache.entries import explain_os_errors, scratch_folder
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.folders import cache_root
from lightning_sampling.cache.outcome import Outcome, record_outcome
from lightning_sampling.cache.packages import is_installed
from lightning_sampling.cache.shards import CacheShard, Task, unshared_cache_error
from lightning_sampling.config.options import is_target
from lightning_sampling.errors import SamplingError, describe_cause, safe_cause
from lightning_sampling.redaction import KnownSecrets
from lightning_sampling.sources.dask_random import give_dask_its_own_generator
from lightning_sampling.sources.randomness import GENERATOR_LOCK

Labelled = list[tuple[str, Any]]
"""Values, each after the label by which an error names it."""

_WORKERS = {"executor": "the executor", "num_proc": "a process of num_proc"}
"""What errors call the receivers of a payload, by the option that provides them."""

_latest = threading.local()
"""The last payload that this thread loaded. Users' objects do not expect two threads at once."""


def label_option(option: str, given: Any) -> str:
    """Return a label for an option's value, without its repr, which may be huge or hold a secret.

    >>> label_option("sources.web.map", partial(label_option))
    'sources.web.map: label_option'
    """
    while is_target(given) or isinstance(given, partial):
        given = given.func if isinstance(given, partial) else given["_target_"]
    if inspect.isfunction(given) or inspect.ismethod(given) or inspect.isclass(given):
        given = getattr(given, "__qualname__", given)
    name = given if isinstance(given, str) else f"the {type(given).__qualname__}"
    return f"{option}: {name}"


@contextmanager
def write_payload(
    where: str, option: str, shards: list[CacheShard], user_objects: Labelled
) -> Iterator[Task]:
    """Write shards to a private file, and provide a picklable task that builds one of them.

    Args:
        option: `executor` or `num_proc`, whichever provides the workers.
        user_objects: Objects that the shards hold. They are pickled first, so that an error can
            name the one at fault. All share one memo, so nothing is written twice.
    """
    values = [*user_objects, (f"{where}: its data", shards)]
    buffer = io.BytesIO()
    pickler = _ModuleTrackingPickler(buffer)
    pickler.dump(KnownSecrets())
    for label, value in values:
        try:
            pickler.dump(value)
        except Exception as error:
            raise SamplingError(
                f"{label} cannot be sent to {_WORKERS[option]} ({describe_cause(error)}). Open "
                "files, connections and locks at first use, and drop them in __getstate__, or "
                f"leave out {option}."
            ) from safe_cause(error)
    # The processes of `num_proc` import this machine's files, but not through its import hooks,
    # such as pytest's. Their bytecode may differ for the same source, so it is not compared.
    imported = pickler.modules if option == "executor" else set()
    code = {name: _hash_module(name) for name in imported if not is_installed(name)}
    labels = [label for label, _ in values]

    folder = scratch_folder(where)
    with explain_os_errors(where, folder):
        descriptor, name = tempfile.mkstemp(prefix="payload-", dir=folder)  # Its mode is 0600.
    try:
        with explain_os_errors(where, folder), os.fdopen(descriptor, "wb") as file:
            file.write(buffer.getvalue())
        buffer.close()
        yield partial(_build_shard, _Payload(where, option, cache_root(), Path(name), labels, code))
    finally:
        Path(name).unlink(missing_ok=True)


class _Payload(NamedTuple):
    """What a worker needs to find a payload's file, and to check what it loads from that."""

    where: str
    option: str
    cache: Path
    file: Path
    labels: list[str]
    """The labels of the values in the file. The last value is the list of shards."""
    code: dict[str, str]
    """A hash of each of the user's modules that a worker will import, by name."""


def _build_shard(payload: _Payload, index: int) -> Outcome:
    return record_outcome(lambda advance: _get_shards(payload)[index].build(payload.where, advance))


def _get_shards(payload: _Payload) -> list[CacheShard]:
    """Return a payload's shards, which each thread loads once."""
    if getattr(_latest, "file", None) != payload.file:
        give_dask_its_own_generator()
        _latest.file = _latest.shards = None  # Two steps' objects may not fit in memory together.
        # Loading imports the user's modules, which may draw random numbers.
        with GENERATOR_LOCK:
            _latest.shards = _load_shards(payload)
        _latest.file = payload.file
    shards: list[CacheShard] = _latest.shards
    return shards


def _load_shards(payload: _Payload) -> Any:
    """Load a payload's shards in a worker, or raise an error that names what it lacks."""
    worker = f"the worker on {platform.node()}"
    try:
        unpickler = pickle.Unpickler(io.BytesIO(payload.file.read_bytes()))
    except PermissionError as error:
        raise SamplingError(
            f"{payload.option}: {worker} may not read {payload.file}, which is private since it "
            "may hold passwords. Run the workers as the same user as this process."
        ) from error
    except OSError as error:
        raise unshared_cache_error(worker, payload.cache) from error

    unpickler.load()  # The secrets that errors must hide.
    for label in payload.labels:
        try:
            value = unpickler.load()
        except Exception as error:
            raise SamplingError(
                f"{label} cannot be loaded by {worker} ({describe_cause(error)}). Give the workers "
                "the same packages, modules and files as this process has, or leave out "
                f"{payload.option}."
            ) from safe_cause(error)
    for name, code in payload.code.items():
        # The worker's results would be cached under the keys of the sender's code.
        if _hash_module(name) != code:
            raise SamplingError(
                f"executor: {worker} has other code in the module {name} than this process. Give "
                "it the same file and Python, and restart workers that imported it before an edit."
            )
    return value


class _ModuleTrackingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that records the modules whose functions and classes it pickles by name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        is_code = inspect.isfunction(obj) or inspect.isclass(obj)
        if reduced is NotImplemented and is_code and obj.__module__ in sys.modules:
            self.modules.add(obj.__module__)
        return reduced


def _hash_module(name: str) -> str:
    """Hash the functions and methods that a module defines. Its other values may change in use."""
    members = list(vars(sys.modules[name]).values())
    classes = [member for member in members if type(member) is type and member.__module__ == name]
    for own_class in classes:
        members += vars(own_class).values()
    hashes = {
        fingerprint(member.__code__)
        for member in members
        if inspect.isfunction(member) and member.__globals__.get("__name__") == name
    }
    return fingerprint(sorted(hashes))
