"""Find the globals, closure variables and imports that a function uses, from its bytecode.

>>> least = 3
>>> find_references(lambda row: len(row) >= least).values
{'least': [3]}

If `helpers` is the user's own module, `helpers.text.clean(row)` refers to `clean` alone. A module
that is used in any other way, as in `getattr(helpers, name)`, counts as a whole.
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

from lightning_sampling.cache.packages import is_installed, release_of

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOAD = (*_GLOBAL, "LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_IGNORED = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")


class References(NamedTuple):
    """What a function uses outside its own code."""

    values: dict[str, list[object]]
    """The values, by the function's name for them. Two imports may bind one name."""
    computed: list[str]
    """The means, such as `globals`, by which the function looks up names that it computes."""
    reads_environment: bool


class _Instruction(NamedTuple):
    op: str
    arg: Any


def find_references(function: FunctionType) -> References:
    """Return what a function refers to directly. The functions that it calls are not followed."""
    instructions, scope = list(_read_instructions(function.__code__)), function.__globals__
    roots = list(_find_imports(instructions, scope.get("__package__")))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        roots.append((name, cell_contents(cell)))
    # A script has another `__name__` in a spawned rank.
    used = dict.fromkeys(arg for op, arg in instructions if op in _GLOBAL and arg != "__name__")
    roots += [(name, scope[name]) for name in used if name in scope]

    computed = []
    for means, key in _find_dynamic_lookups(instructions):
        if not key:
            computed.append(means)
        elif means == "globals":
            roots.append((f"globals()[{key}]", scope.get(key)))
        else:
            roots.append((f"{means}({key})", _resolve_module(key)))

    # For each name, the chains of attributes that are read from it.
    chains = defaultdict[str, set[tuple[str, ...]]](set)
    for index, (op, arg) in enumerate(instructions):
        if op.startswith(_LOAD):
            after = takewhile(
                lambda instruction: instruction.op in _ATTRIBUTE,
                instructions[index + 1 : index + 16],
            )
            chains[arg].add(tuple(instruction.arg for instruction in after))
    values = defaultdict[str, list[object]](list)
    for name, root in roots:
        ends = dict(_follow_attributes(name, root, chain) for chain in sorted(chains[name] or {()}))
        for path, value in ends.items():
            values[path].append(value)
    names = {arg for op, arg in instructions if op.startswith((*_LOAD, *_ATTRIBUTE, "IMPORT_FROM"))}
    return References(dict(values), computed, bool(names & {"environ", "getenv"}))


def cell_contents(cell: Any) -> object:
    """Return the value in a closure's cell, or None if it has not been assigned yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _read_instructions(code: CodeType) -> Iterator[_Instruction]:
    """Yield the instructions of some code and its nested code, in one form on every Python."""
    for instruction in dis.get_instructions(code):
        if "_FAST" in instruction.opname and isinstance(instruction.argval, tuple):
            yield from map(
                _Instruction,
                re.findall("(?:LOAD|STORE)_FAST", instruction.opname),
                instruction.argval,
            )
        elif (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]"):
            yield _Instruction("BINARY_SUBSCR", None)
        elif instruction.opname not in _IGNORED:
            yield _Instruction(instruction.opname, instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _read_instructions(inner)


def _follow_attributes(path: str, value: object, chain: tuple[str, ...]) -> tuple[str, object]:
    """Follow a chain of attributes through the user's modules, and return its path and its end."""
    for name in chain:
        is_own = isinstance(value, ModuleType) and not is_installed(value.__name__)
        if not (is_own and name in vars(value)):
            break
        path, value = f"{path}.{name}", vars(value)[name]
    return path, value


def _find_imports(
    instructions: list[_Instruction], package: str | None
) -> Iterator[tuple[str, object]]:
    """Yield the names that `import` statements bind, with their values."""
    for index, (op, arg) in enumerate(instructions):
        if op == "IMPORT_NAME":
            level, members = instructions[index - 2].arg, instructions[index - 1].arg
            name = resolve_name("." * level + arg, package) if package else arg
            module = _resolve_module(name)
            value = module if members else _resolve_module(name.partition(".")[0])
        elif op == "IMPORT_FROM" and not members:
            value = module
        elif op == "IMPORT_FROM" and isinstance(module, ModuleType):
            value = (
                getattr(module, arg) if hasattr(module, arg) else _resolve_module(f"{name}.{arg}")
            )
        elif op.startswith("STORE_") and instructions[index - 1].op.startswith("IMPORT_"):
            yield arg, value


def _resolve_module(name: str) -> object:
    """Import a module of the user's, or return an installed one's name and release unimported."""
    if is_installed(name):
        return name, release_of(name)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit):
        return None


def _find_dynamic_lookups(instructions: list[_Instruction]) -> Iterator[tuple[str, str]]:
    """Yield the means and the key of each `globals()[key]`, `import_module(key)` and the like.

    The key is empty if the function computes it.
    """
    for index, (op, arg) in enumerate(instructions):
        if op in _GLOBAL and arg == "globals":
            means, after = arg, instructions[index + 2 :]
        elif op in _ATTRIBUTE and arg == "modules" and instructions[index - 1].arg == "sys":
            means, after = "sys.modules", instructions[index + 1 :]
        elif op.startswith((*_LOAD, *_ATTRIBUTE)) and arg in ("import_module", "__import__"):
            means, after = arg, instructions[index + 1 :]
        else:
            continue
        after = after[1:] if after[0].op in _ATTRIBUTE else after
        is_constant = (
            after[0].op == "LOAD_CONST"
            and isinstance(after[0].arg, str)
            and after[1].op.startswith(("CALL", "BINARY_SUBSCR"))
        )
        yield means, after[0].arg if is_constant else ""
