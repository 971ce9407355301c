"""Hash data and code, so that the hash is the same in every process and changes when they do.

Pickle alone names a function by its import path, so it would miss an edit. Here the user's
functions and classes are followed into their code and all that the code refers to. Installed ones
are named with their package's release. A value that cannot be inspected, such as a connection, is
reported.

>>> fingerprint({"a", "b"}) == fingerprint({"b", "a"}) != fingerprint({"a"})
True

A checkpoint holds the fingerprint of a stream's `filter` and `map`. If the bytes that are hashed
here change, resuming such a stream from format 1 or 2 warns that its functions have changed.
"""

import copyreg
import functools
import hashlib
import io
import logging
import multiprocessing.synchronize
import os
import pickle
import random
import stat
import struct
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from tqdm import tqdm

from lightning_sampling.cache.packages import is_installed, release_of
from lightning_sampling.cache.references import cell_contents, find_references
from lightning_sampling.config.datasets import is_instance_of
from lightning_sampling.errors import describe_cause, join_names, warn

ONE_RUN = "one_run_only_"
"""The prefix of a key that no later run can have. The fingerprint of such a key has it too."""

_ATOMS = frozenset({int, float, bool, bytes, type(None), list, dict, tuple})
_VIEWS: tuple[type[Any], ...] = (type({}.keys()), type({}.values()), type({}.items()))
_INERT = (
    type(threading.Lock()),
    type(threading.RLock()),
    multiprocessing.synchronize.SemLock,
    Executor,
    logging.Logger,
    logging.Handler,
    tqdm,
    GetSetDescriptorType,
)
"""The types whose state cannot affect any row."""
GLOBAL_GENERATOR_IDS = frozenset(
    map(id, (random._inst, np.random.mtrand._rand, torch.default_generator))
)
"""These are seeded before a user's function runs, so their earlier state does not count."""
_PER_RANK_VARIABLES = ("_", "RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "SLURM_LOCALID")
"""The environment variables in which the ranks of one run differ."""


def fingerprint(*values: object) -> str:
    """Return a hash of any values, with the code that they hold."""
    return _Hasher(os.environ).digest(values)


class CodeFingerprint(NamedTuple):
    """The fingerprint of a user's function or dataset, and what that fingerprint leaves out."""

    digest: str
    """The fingerprint, or an empty text if hashing failed."""
    unseen: list[str]
    """A description of each value that could change without changing the fingerprint."""

    def identity(self) -> str:
        """Return a key for the cache. It is new at each call if some value cannot be inspected."""
        return ONE_RUN + uuid.uuid4().hex if self.unseen else self.digest

    def warn_if_incomplete(self, where: str) -> None:
        """Warn that the result will not be reused, if some value cannot be inspected."""
        fix = (
            "give the function or dataset an attribute cache_version, and change it when that does"
            if self.digest
            else "keep that in an object whose __getstate__ gives a version in its place"
        )
        if self.unseen:
            warn(
                f"{where}: the cache cannot tell whether {join_names(self.unseen, 3)} has changed, "
                f"so every run and rank does the work anew. To keep the result, {fix}."
            )


def fingerprint_user_code(value: object) -> CodeFingerprint:
    """Fingerprint a user's function or dataset, and list what could not be inspected.

    With a `cache_version`, the user takes charge of those values, and the list is empty.
    """
    inner = value.func if isinstance(value, functools.partial) else value
    owners = value, inner, getattr(inner, "__self__", None)
    hasher = _Hasher(os.environ)
    try:
        versions = [getattr(owner, "cache_version", None) for owner in owners]
        digest = hasher.digest((value, versions))
    except Exception as error:
        return CodeFingerprint("", [f"a value that it fails on ({describe_cause(error)})"])
    has_version = any(version is not None for version in versions)
    return CodeFingerprint(digest, [] if has_version else hasher.unseen())


def find_memoized(value: object) -> list[Any]:
    """Return the functions under `functools.cache` or `lru_cache` that a value's code uses."""
    hasher = _Hasher()
    with suppress(Exception):
        hasher.digest(value)
    return hasher.memoized


class _Hasher(pickle.Pickler):
    """Hashes a pickle. Nobody loads that pickle, so any description may replace an object.

    Args:
        variables: The names of the environment variables that the code might read.
    """

    def __init__(self, variables: Iterable[str] = ()) -> None:
        self._hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self._hash.update), protocol=5)
        self._code_numbers: dict[int, tuple[int, object]] = {}
        # Code is queued and not described where it is met, since calls may nest to any depth.
        self._queued_code = deque[Any]()
        # Any string may name a variable: one in the code, a default, an attribute or a caller.
        self._variables, self._named_variables = frozenset(variables), set[str]()
        self._prefix = ""
        self._reads_environment = False
        self._opaque: dict[int, object] = {}
        self._computed_lookups: list[str] = []
        self.memoized: list[Any] = []

    def digest(self, value: object) -> str:
        """Return the hash of a value, its code, and the environment variables that it reads."""
        self.dump(value)
        while self._queued_code:
            self.dump(self._describe_code(self._queued_code.popleft()))
        if self._reads_environment:
            names = self._named_variables.difference(_PER_RANK_VARIABLES)
            self.dump([(name, os.environ[name]) for name in sorted(names)])
        return self._prefix + self._hash.hexdigest()[:32]

    def unseen(self) -> list[str]:
        """Describe each value that `digest` could not inspect, and each lookup by computed name."""
        names = self._name_opaque_values() if self._opaque else {}
        described = [
            f"{names.get(key, 'a value')} ({type(value).__module__}.{type(value).__name__})"
            for key, value in self._opaque.items()
        ]
        return list(dict.fromkeys([*described, *self._computed_lookups]))

    def _name_opaque_values(self) -> dict[int, object]:
        """Return, by id, the variable or attribute that holds each value which did not pickle."""
        names = {}
        namespaces = [held for _, held in self.memo.copy().values() if type(held) is dict]
        for namespace in namespaces:
            for name, held in namespace.items():
                for value in held if type(held) is list else [held]:
                    if id(value) in self._opaque:
                        names[id(value)] = name
        return names

    def persistent_id(self, obj: Any) -> Any:
        """Return the description that replaces an object, or None to have it pickled."""
        if type(obj) is str:
            if obj in self._variables:
                self._named_variables.add(obj)
            elif ONE_RUN in obj:
                self._prefix = ONE_RUN
            # Without fresh bytes, the pickle would depend on which equal strings are one object.
            return obj.encode(errors="surrogatepass")
        if type(obj) in _ATOMS:
            return None
        if isinstance(obj, FunctionType | type | ModuleType):
            return self._number_code(obj)
        if isinstance(obj, set | frozenset):
            kinds = set(map(type, obj))
            members = sorted(obj) if kinds in ({str}, {int}, {bytes}) else self._sort_members(obj)
            return [type(obj), members, getattr(obj, "__dict__", None)]
        if hasattr(type(obj), "cache_clear"):
            self.memoized.append(obj)
        if obj is os.environ:
            self._reads_environment = True
            return [type(obj)]
        return _describe_special(obj)

    def reducer_override(self, obj: Any) -> Any:
        """Reduce an object as pickle would. If that fails, record the object and go on."""
        if type(obj) is pickle.PickleBuffer:
            return NotImplemented
        try:
            registered = copyreg.dispatch_table.get(type(obj))
            reduced = registered(obj) if registered else obj.__reduce_ex__(5)
        except RecursionError:
            raise
        except Exception:
            if (file := _describe_file(obj)) is not None:
                return tuple, (file,)
            self._opaque[id(obj)] = obj
            return tuple, (), [type(obj), getattr(obj, "__dict__", None)]
        if isinstance(reduced, str):
            module = str(getattr(obj, "__module__", None))
            state = getattr(obj, "__dict__", None)
            return tuple, (), [type(obj), module, reduced, release_of(module), state]
        return reduced

    def _number_code(self, code: FunctionType | type | ModuleType) -> object:
        """Return the number that replaces some code, which is queued when it is first met."""
        if id(code) not in self._code_numbers:
            self._code_numbers[id(code)] = len(self._code_numbers), code
            self._queued_code.append(code)
        return self._code_numbers[id(code)][0]

    def _sort_members(self, members: set[Any] | frozenset[Any]) -> list[object]:
        """Put the members of a set in an order that is the same in every process."""
        return sorted(members, key=lambda member: _SortKeyHasher().digest(member))

    def _describe_code(self, obj: FunctionType | type | ModuleType) -> list[object]:
        """Describe installed code by its name and release, and the user's by its contents."""
        if isinstance(obj, ModuleType):
            release = release_of(obj.__name__)
            return (
                [obj.__name__, release]
                if is_installed(obj.__name__)
                else [release, _own_members(obj)]
            )
        if isinstance(obj, type):
            module = str(obj.__module__)
            if is_installed(module):
                return [module, obj.__qualname__, release_of(module)]
            return [
                obj.__qualname__,
                release_of(module),
                type(obj),
                obj.__bases__,
                _own_members(obj),
            ]
        # `functools.wraps` lends a wrapper another module's name; its globals tell the truth.
        module = str(obj.__globals__.get("__name__"))
        if is_installed(module):
            self._reads_environment |= obj is os.getenv
            closure = list(map(cell_contents, obj.__closure__ or ()))
            return [module, obj.__qualname__, release_of(module), closure, vars(obj)]
        used = find_references(obj)
        self._reads_environment |= used.reads_environment
        self._computed_lookups += [
            f"what {obj.__name__} finds through {means}" for means in used.computed
        ]
        return [obj.__code__, obj.__defaults__, obj.__kwdefaults__, vars(obj), used.values]


class _SortKeyHasher(_Hasher):
    """Hashes enough of a set's member to sort it by, without following it back to the set."""

    def _number_code(self, code: FunctionType | type | ModuleType) -> object:
        body = code.__code__ if isinstance(code, FunctionType) else None
        return getattr(code, "__qualname__", code.__name__), body

    def _sort_members(self, members: set[Any] | frozenset[Any]) -> list[object]:
        return [len(members)]


def _describe_special(obj: Any) -> object:
    """Describe a value of which pickle would see too little or too much, or else return None."""
    if isinstance(obj, _INERT) or id(obj) in GLOBAL_GENERATOR_IDS:
        return [type(obj).__name__]
    if isinstance(obj, CodeType):
        names = " ".join((*obj.co_names, "/", *obj.co_varnames, "/", *obj.co_freevars))
        shape = obj.co_argcount, obj.co_kwonlyargcount, getattr(obj, "co_exceptiontable", None)
        return obj.co_code, obj.co_consts, names, shape
    if isinstance(obj, BuiltinFunctionType) and obj.__module__:
        return [obj.__module__, obj.__name__, release_of(obj.__module__)]
    if isinstance(obj, property):
        return [obj.fget, obj.fset]
    if isinstance(obj, staticmethod | classmethod):
        return [obj.__wrapped__]
    if isinstance(obj, functools.cached_property):
        return [obj.func]
    if isinstance(obj, _VIEWS):
        return [type(obj), list(obj)]
    if isinstance(obj, MappingProxyType):
        return [dict(obj)]
    if isinstance(obj, weakref.ref):
        return [obj()]
    if isinstance(obj, threading.local):
        return [type(obj), vars(obj)]
    if isinstance(obj, struct.Struct):
        return [obj.format]
    if isinstance(obj, torch.Tensor):
        raw = obj.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
        return str(obj.dtype), tuple(obj.shape), raw.numpy()
    if is_instance_of(obj, "datasets.Dataset"):
        return obj._fingerprint, obj.format
    if Container in type(obj).__mro__:
        # A config that cannot be resolved is pickled as it is written, with the config around it.
        with suppress(OmegaConfBaseException):
            return [OmegaConf.to_container(obj, resolve=True)]
    if hasattr(type(obj), "backend_tokenizer"):
        return _describe_tokenizer(obj)
    if hasattr(type(obj), "name_in_cache"):
        return [obj.name_in_cache]
    return None


def _own_members(owner: type | ModuleType) -> dict[str, object]:
    """Return the members of a class or module, without those that Python keeps for itself."""
    return {
        name: member
        for name, member in vars(owner).items()
        # From Python 3.14 annotations are a function, which holds all that is left out here.
        if (callable(member) and not name.startswith("__annotate_"))
        or isinstance(member, classmethod | property)
        or not name.startswith(("__", "_abc_"))
    }


def _describe_file(obj: Any) -> list[object] | None:
    """Describe an open file on disk by its name, size and time. Return None for other objects.

    A file that is closed or only written to cannot affect any row, so its description is empty.
    """
    if isinstance(obj, io.IOBase):
        if obj.closed or not obj.readable():
            return []
        with suppress(OSError):
            if stat.S_ISREG((found := os.fstat(obj.fileno())).st_mode):
                return [str(getattr(obj, "name", "")), found.st_size, found.st_mtime_ns]
    return None


def _describe_tokenizer(tokenizer: Any) -> list[object]:
    """Describe a fast tokenizer by its backend and its settings."""
    # Each call leaves its padding and truncation in the backend, so those must not count.
    if (backend := tokenizer.backend_tokenizer).padding or backend.truncation:
        backend = backend.from_str(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
    settings = ["chat_template", "special_tokens_map", "padding_side", "truncation_side"]
    settings += ["model_max_length", "split_special_tokens"]
    return [backend.to_str(), *(str(getattr(tokenizer, key, None)) for key in settings)]
