"""A digest of data and code that is the same in every process and changes when they do.

Pickle alone names a function by its import path, so an edit to it would go unseen. Here the user's
functions and classes are followed into their code and what it reaches, while installed ones are
named with their package's release. What cannot be seen into, such as a connection, is reported.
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

import datasets
import numpy as np
import torch
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from tqdm import tqdm

from lightning_sampling.errors import cause, listing, warn
from lightning_sampling.storage.packages import is_installed, release_of
from lightning_sampling.storage.reach import contents, reach

ONE_RUN = "one_run_only_"
"""Starts a key that no later run can have, and so every fingerprint of a text that holds one."""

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
"""These say nothing about the rows."""
GLOBAL_GENERATOR_IDS = frozenset(
    map(id, (random._inst, np.random.mtrand._rand, torch.default_generator))
)
"""They are seeded before a user's function runs, so their state until then is no part of it."""
_NOT_SETTINGS = ("_", "RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "SLURM_LOCALID")
"""Environment variables in which the ranks of one run differ."""


def fingerprint(*values: object) -> str:
    return _Describer(os.environ).digest(values)


class Examined(NamedTuple):
    """The fingerprint of users' functions or datasets, and what it leaves out."""

    digest: str
    """Empty if describing them failed."""
    unseen: list[str]

    def identity(self) -> str:
        """A key for the cache. It is a new one each time if something may have changed unseen."""
        return ONE_RUN + uuid.uuid4().hex if self.unseen else self.digest

    def warn_of_unseen(self, where: str) -> None:
        fix = (
            "give the function or dataset an attribute cache_version, and change it when that does"
            if self.digest
            else "keep that in an object whose __getstate__ gives a version in its place"
        )
        if self.unseen:
            warn(
                f"{where}: the cache cannot tell whether {listing(self.unseen, 3)} has changed, so "
                f"every run and rank does the work anew. To keep the result, {fix}."
            )


def examine(value: object) -> Examined:
    """A `cache_version` is the user's word for what cannot be seen."""
    inner = value.func if isinstance(value, functools.partial) else value
    owners = value, inner, getattr(inner, "__self__", None)
    describer = _Describer(os.environ)
    try:
        versions = [getattr(owner, "cache_version", None) for owner in owners]
        digest = describer.digest((value, versions))
    except Exception as error:
        return Examined("", [f"a value that it fails on ({cause(error)})"])
    is_vouched_for = any(version is not None for version in versions)
    return Examined(digest, [] if is_vouched_for else describer.unseen())


class _Describer(pickle.Pickler):
    """Writes a pickle that nobody loads, so anything may stand in for an object."""

    def __init__(self, variables: Iterable[str] = ()) -> None:
        self._hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self._hash.update), protocol=5)
        self._numbers: dict[int, tuple[int, object]] = {}
        self._waiting = deque[Any]()
        """Code is described in turn and not where it is met, as calls may nest without end."""
        self._variables, self._named = frozenset(variables), set[str]()
        """A variable's name may be anywhere: in the code, a default, an attribute, a caller."""
        self._mark = ""
        self._reads_environment = False
        self._opaque: dict[int, object] = {}
        self._computed: list[str] = []

    def digest(self, value: object) -> str:
        self.dump(value)
        while self._waiting:
            self.dump(self._describe_code(self._waiting.popleft()))
        if self._reads_environment:
            names = self._named.difference(_NOT_SETTINGS)
            self.dump([(name, os.environ[name]) for name in sorted(names)])
        return self._mark + self._hash.hexdigest()[:32]

    def unseen(self) -> list[str]:
        names = {}
        for _, held in self.memo.copy().values() if self._opaque else ():
            for name, value in held.items() if type(held) is dict else ():
                for each in value if type(value) is list else [value]:
                    if id(each) in self._opaque:
                        names[id(each)] = name
        kinds = {key: f"{type(v).__module__}.{type(v).__name__}" for key, v in self._opaque.items()}
        named = (f"{names.get(key, 'a value')} ({kind})" for key, kind in kinds.items())
        return list(dict.fromkeys([*named, *self._computed]))

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is str:
            if obj in self._variables:
                self._named.add(obj)
            elif ONE_RUN in obj:
                self._mark = ONE_RUN
            # As fresh bytes, or the pickle would depend on which equal strings are one object.
            return obj.encode(errors="surrogatepass")
        if type(obj) in _ATOMS:
            return None
        if isinstance(obj, FunctionType | type | ModuleType):
            return self._refer(obj)
        if isinstance(obj, set | frozenset):
            kinds = set(map(type, obj))
            members = sorted(obj) if kinds in ({str}, {int}, {bytes}) else self._in_order(obj)
            return [type(obj), members, getattr(obj, "__dict__", None)]
        if obj is os.environ:
            self._reads_environment = True
            return [type(obj)]
        return _stand_in(obj)

    def reducer_override(self, obj: Any) -> Any:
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
            home = str(getattr(obj, "__module__", None))
            state = getattr(obj, "__dict__", None)
            return tuple, (), [type(obj), home, reduced, release_of(home), state]
        return reduced

    def _refer(self, code: FunctionType | type | ModuleType) -> object:
        if id(code) not in self._numbers:
            self._numbers[id(code)] = len(self._numbers), code
            self._waiting.append(code)
        return self._numbers[id(code)][0]

    def _in_order(self, members: set[Any] | frozenset[Any]) -> list[object]:
        return sorted(members, key=lambda member: _Outline().digest(member))

    def _describe_code(self, obj: FunctionType | type | ModuleType) -> list[object]:
        if isinstance(obj, ModuleType):
            release = release_of(obj.__name__)
            return [obj.__name__, release] if is_installed(obj.__name__) else [release, _own(obj)]
        if isinstance(obj, type):
            home = str(obj.__module__)
            if is_installed(home):
                return [home, obj.__qualname__, release_of(home)]
            return [obj.__qualname__, release_of(home), type(obj), obj.__bases__, _own(obj)]
        # `functools.wraps` lends a wrapper another module's name; its globals tell the truth.
        home = str(obj.__globals__.get("__name__"))
        if is_installed(home):
            self._reads_environment |= obj is os.getenv
            closure = list(map(contents, obj.__closure__ or ()))
            return [home, obj.__qualname__, release_of(home), closure, vars(obj)]
        reached = reach(obj)
        self._reads_environment |= reached.reads_environment
        self._computed += [f"what {obj.__name__} finds through {way}" for way in reached.computed]
        return [obj.__code__, obj.__defaults__, obj.__kwdefaults__, vars(obj), reached.values]


class _Outline(_Describer):
    """Enough of a set's member to sort it by, without following it back to the set."""

    def _refer(self, code: FunctionType | type | ModuleType) -> object:
        body = code.__code__ if isinstance(code, FunctionType) else None
        return getattr(code, "__qualname__", code.__name__), body

    def _in_order(self, members: set[Any] | frozenset[Any]) -> list[object]:
        return [len(members)]


def _stand_in(obj: Any) -> object:
    """For a value of which pickle would see too little, or too much."""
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
    if isinstance(obj, datasets.Dataset):
        return obj._fingerprint, obj.format
    if Container in type(obj).__mro__:
        # One that cannot be resolved is pickled as it is written, with the config around it.
        with suppress(OmegaConfBaseException):
            return [OmegaConf.to_container(obj, resolve=True)]
    if hasattr(type(obj), "backend_tokenizer"):
        return _describe_tokenizer(obj)
    if hasattr(type(obj), "name_in_cache"):
        return [obj.name_in_cache]
    return None


def _own(owner: type | ModuleType) -> dict[str, object]:
    """Its members, without what Python keeps there for itself."""
    return {
        name: member
        for name, member in vars(owner).items()
        # From Python 3.14 annotations are a function, which holds all that is left out here.
        if (callable(member) and not name.startswith("__annotate_"))
        or isinstance(member, classmethod | property)
        or not name.startswith(("__", "_abc_"))
    }


def _describe_file(obj: Any) -> list[object] | None:
    """An open file on disk is known by its size and time, and one for output says nothing."""
    if isinstance(obj, io.IOBase):
        if obj.closed or not obj.readable():
            return []
        with suppress(OSError):
            if stat.S_ISREG((found := os.fstat(obj.fileno())).st_mode):
                return [str(getattr(obj, "name", "")), found.st_size, found.st_mtime_ns]
    return None


def _describe_tokenizer(tokenizer: Any) -> list[object]:
    # Each call leaves its padding and truncation in the backend, so those are no part of it.
    if (backend := tokenizer.backend_tokenizer).padding or backend.truncation:
        backend = backend.from_str(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
    settings = ["chat_template", "special_tokens_map", "padding_side", "truncation_side"]
    settings += ["model_max_length", "split_special_tokens"]
    return [backend.to_str(), *(str(getattr(tokenizer, key, None)) for key in settings)]
