"""A digest of data and code that is the same in every process and changes when they do.

Pickle alone names a function by its import path, so an edit to it would go unseen. Here the user's
functions and classes are followed into their code, closures and the globals that they use, while
installed ones are named with their package's version.
"""

import dis
import functools
import hashlib
import inspect
import json
import pickle
import site
import sys
import sysconfig
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import datasets
import torch

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_ATOMS = frozenset({str, int, float, bool, bytes, type(None), list, dict, tuple})


def fingerprint(*values: object) -> str:
    digest = hashlib.sha256()
    _Describer(SimpleNamespace(write=digest.update)).dump(values)
    return digest.hexdigest()[:32]


class _Describer(pickle.Pickler):
    """Writes a pickle that nobody loads, so anything may stand in for an object."""

    def __init__(self, sink: Any) -> None:
        super().__init__(sink, protocol=5)
        self._seen: dict[int, tuple[int, object]] = {}

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is str:
            # As fresh bytes, or the pickle would depend on which equal strings are one object.
            return obj.encode(errors="surrogatepass")
        if type(obj) in _ATOMS:
            return None
        if isinstance(obj, set | frozenset):
            return sorted(map(fingerprint, obj))
        if isinstance(obj, FunctionType | type | ModuleType):
            if id(obj) in self._seen:
                return self._seen[id(obj)][0]
            self._seen[id(obj)] = len(self._seen), obj
            return _describe_code(obj)
        if isinstance(obj, CodeType):
            return obj.co_code, obj.co_consts, obj.co_names, obj.co_varnames
        if isinstance(obj, property):
            return [obj.fget]
        if isinstance(obj, staticmethod | classmethod | functools._lru_cache_wrapper):
            return [obj.__wrapped__]
        if isinstance(obj, functools.cached_property):
            return [obj.func]
        if isinstance(obj, torch.Tensor):
            raw = obj.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
            return str(obj.dtype), tuple(obj.shape), raw.numpy()
        if isinstance(obj, datasets.Dataset):
            return obj._fingerprint, obj.format
        if hasattr(type(obj), "backend_tokenizer"):
            return _describe_tokenizer(obj)
        return None

    def reducer_override(self, obj: Any) -> Any:
        try:
            reduced = obj.__reduce_ex__(5)
        except Exception:
            # Locks, handles and the like say nothing about the rows.
            plain = type(obj) is pickle.PickleBuffer
            return NotImplemented if plain else (tuple, (_describe_unpicklable(obj),))
        return (tuple, ([reduced],)) if isinstance(reduced, str) else reduced


def _describe_unpicklable(obj: Any) -> list[object]:
    return [type(obj), getattr(obj, "pattern", None), getattr(obj, "__dict__", None)]


def _describe_tokenizer(tokenizer: Any) -> list[object]:
    # Each call leaves its padding and truncation in the backend, so those are no part of it.
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    backend.update(padding=None, truncation=None)
    settings = ["chat_template", "special_tokens_map", "padding_side", "truncation_side"]
    settings += ["model_max_length", "split_special_tokens"]
    return [json.dumps(backend), *(str(getattr(tokenizer, key, None)) for key in settings)]


def _is_installed(module_name: str | None) -> bool:
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    if module.__name__.partition(".")[0] == __name__.partition(".")[0]:
        return True
    return str(getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)


def _describe_code(obj: FunctionType | type | ModuleType) -> list[object]:
    if isinstance(obj, ModuleType):
        return [obj.__name__]
    # `functools.wraps` lends a wrapper another module's name; its globals tell the truth.
    home = obj.__globals__.get("__name__") if isinstance(obj, FunctionType) else obj.__module__
    closure = [] if isinstance(obj, type) else [_contents(cell) for cell in obj.__closure__ or ()]
    if _is_installed(home):
        package = sys.modules.get(str(home).partition(".")[0])
        return [home, obj.__qualname__, str(getattr(package, "__version__", "")), closure]
    if isinstance(obj, type):
        members = {
            name: member
            for name, member in vars(obj).items()
            if inspect.isfunction(member) or not name.startswith(("__", "_abc_"))
        }
        return [obj.__qualname__, obj.__bases__, members]
    names = sorted(_names_in(obj.__code__))
    used = {name: obj.__globals__[name] for name in names if name in obj.__globals__}
    for module in [value for value in (*used.values(), *closure) if isinstance(value, ModuleType)]:
        used |= _used_members(module, names, set())
    imported = _imported_sources(obj.__code__, obj.__globals__.get("__package__"))
    return [obj.__code__, obj.__defaults__, obj.__kwdefaults__, closure, used, imported]


def _imported_sources(code: CodeType, package: str | None) -> list[bytes]:
    """The text of the user's modules that a function imports only when it runs."""
    sources = []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname != "IMPORT_NAME":
            continue
        for suffix in ("", *(f".{name}" for name in members.argval or ())):
            with suppress(Exception):
                name = resolve_name("." * level.argval + step.argval, package)
                # Finding a submodule imports its package, which an installed one is spared.
                if not str(find_spec(name.partition(".")[0]).origin).startswith(_INSTALLED):  # type: ignore[union-attr]
                    sources.append(Path(find_spec(name + suffix).origin).read_bytes())  # type: ignore[union-attr,arg-type]
    nested = (inner for inner in code.co_consts if isinstance(inner, CodeType))
    return sources + [source for inner in nested for source in _imported_sources(inner, package)]


def _used_members(module: ModuleType, names: list[str], seen: set[str]) -> dict[str, object]:
    """What `helpers.text.clean` reaches, where `helpers` is the user's own module."""
    is_namespace = getattr(module, "__file__", None) is None and hasattr(module, "__path__")
    if module.__name__ in seen or (_is_installed(module.__name__) and not is_namespace):
        return {}
    found = {f"{module.__name__}.{n}": vars(module)[n] for n in names if n in vars(module)}
    for inner in [value for value in found.values() if isinstance(value, ModuleType)]:
        found |= _used_members(inner, names, seen | {module.__name__})
    return found


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*nested)


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
