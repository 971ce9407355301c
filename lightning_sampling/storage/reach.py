"""What a function reaches outside itself, read from its bytecode.

>>> least = 3
>>> reach(lambda row: len(row) >= least).values
{'least': [3]}

`helpers.text.clean(row)` reaches `clean` alone, where `helpers` is the user's own module. A module
that is used in any other way, as in `getattr(helpers, name)`, is reached whole.
"""

import dis
import importlib
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import resolve_name
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from lightning_sampling.storage.packages import is_installed, release_of

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOAD = (*_GLOBAL, "LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_FILLERS = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")


class Reach(NamedTuple):
    values: dict[str, list[object]]
    """By the name that the function has for them. Two imports may bind one name."""
    computed: list[str]
    """The ways in which it looks up a name that is known only when it runs."""
    reads_environment: bool


class _Step(NamedTuple):
    op: str
    arg: Any


def reach(function: FunctionType) -> Reach:
    steps, scope = list(_steps(function.__code__)), function.__globals__
    roots = list(_imports(steps, scope.get("__package__")))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        roots.append((name, contents(cell)))
    # A script has another `__name__` in a spawned rank.
    used = dict.fromkeys(arg for op, arg in steps if op in _GLOBAL and arg != "__name__")
    roots += [(name, scope[name]) for name in used if name in scope]

    computed = []
    for way, key in _lookups(steps):
        if not key:
            computed.append(way)
        elif way == "globals":
            roots.append((f"globals()[{key}]", scope.get(key)))
        else:
            roots.append((f"{way}({key})", _module(key)))

    chains = defaultdict[str, set[tuple[str, ...]]](set)
    for at, (op, arg) in enumerate(steps):
        if op.startswith(_LOAD):
            after = takewhile(lambda step: step.op in _ATTRIBUTE, steps[at + 1 : at + 16])
            chains[arg].add(tuple(step.arg for step in after))
    values = defaultdict[str, list[object]](list)
    for name, root in roots:
        ends = dict(_follow(name, root, chain) for chain in sorted(chains[name] or {()}))
        for path, value in ends.items():
            values[path].append(value)
    names = {arg for op, arg in steps if op.startswith((*_LOAD, *_ATTRIBUTE, "IMPORT_FROM"))}
    return Reach(dict(values), computed, bool(names & {"environ", "getenv"}))


def contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _steps(code: CodeType) -> Iterator[_Step]:
    """With those of nested code, and alike on every Python."""
    for step in dis.get_instructions(code):
        if "_FAST" in step.opname and isinstance(step.argval, tuple):
            yield from map(_Step, re.findall("(?:LOAD|STORE)_FAST", step.opname), step.argval)
        elif (step.opname, step.argrepr) == ("BINARY_OP", "[]"):
            yield _Step("BINARY_SUBSCR", None)
        elif step.opname not in _FILLERS:
            yield _Step(step.opname, step.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _steps(inner)


def _follow(path: str, value: object, chain: tuple[str, ...]) -> tuple[str, object]:
    for name in chain:
        is_own = isinstance(value, ModuleType) and not is_installed(value.__name__)
        if not (is_own and name in vars(value)):
            break
        path, value = f"{path}.{name}", vars(value)[name]
    return path, value


def _imports(steps: list[_Step], package: str | None) -> Iterator[tuple[str, object]]:
    """The names that `import` statements bind, with their values."""
    for at, (op, arg) in enumerate(steps):
        if op == "IMPORT_NAME":
            level, members = steps[at - 2].arg, steps[at - 1].arg
            name = resolve_name("." * level + arg, package) if package else arg
            module = _module(name)
            value = module if members else _module(name.partition(".")[0])
        elif op == "IMPORT_FROM" and not members:
            value = module
        elif op == "IMPORT_FROM" and isinstance(module, ModuleType):
            value = getattr(module, arg) if hasattr(module, arg) else _module(f"{name}.{arg}")
        elif op.startswith("STORE_") and steps[at - 1].op.startswith("IMPORT_"):
            yield arg, value


def _module(name: str) -> object:
    """The user's own is imported, as the function would. An installed one is spared that."""
    if is_installed(name):
        return name, release_of(name)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit):
        return None


def _lookups(steps: list[_Step]) -> Iterator[tuple[str, str]]:
    """Each `globals()[key]`, `import_module(key)` and the like. A computed key is empty."""
    for at, (op, arg) in enumerate(steps):
        if op in _GLOBAL and arg == "globals":
            way, after = arg, steps[at + 2 :]
        elif op in _ATTRIBUTE and arg == "modules" and steps[at - 1].arg == "sys":
            way, after = "sys.modules", steps[at + 1 :]
        elif op.startswith((*_LOAD, *_ATTRIBUTE)) and arg in ("import_module", "__import__"):
            way, after = arg, steps[at + 1 :]
        else:
            continue
        after = after[1:] if after[0].op in _ATTRIBUTE else after
        is_constant = (
            after[0].op == "LOAD_CONST"
            and isinstance(after[0].arg, str)
            and after[1].op.startswith(("CALL", "BINARY_SUBSCR"))
        )
        yield way, after[0].arg if is_constant else ""
