"""Tell installed code from the user's own, and say which release of it is installed."""

import functools
import hashlib
import importlib.metadata
import re
import site
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from lightning_sampling.cache.manifest import content_hash

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_THIS_LIBRARY = __name__.partition(".")[0]


def is_installed(module: str) -> bool:
    """Return whether a module belongs to Python, an installed package or this library.

    The module need not have been imported.
    """
    package = module.partition(".")[0]
    if package == "__main__":
        return False
    if package == _THIS_LIBRARY:
        return True
    locations = _locate(module if _imported_file(module) else package)
    if not locations:
        return package in sys.stdlib_module_names
    return all(path.startswith(_INSTALLED) or "site-packages" in path for path in locations)


def release_of(module: str) -> str:
    """Return a text that changes when an installed package, or a user's compiled module, does.

    It is empty for Python's modules, this library's, and the user's modules in Python.
    """
    package = module.partition(".")[0]
    if not is_installed(module):
        file = _imported_file(module)
        return content_hash(Path(file)) if file.endswith((".so", ".pyd")) else ""
    if package == _THIS_LIBRARY or package in sys.stdlib_module_names:
        return ""
    paths = [path for path in map(Path, _locate(package)) if path.exists()]
    return _hash_release(package, *((path, path.stat().st_mtime_ns) for path in paths))


@functools.cache
def _hash_release(package: str, *locations: tuple[Path, int]) -> str:
    """Hash a package's version and its installer's record, or else the text of its Python files.

    The record tells apart two commits that have one version. `locations` holds modification times
    so that a package that is installed anew is hashed anew.
    """
    sources = re.compile(rf"^{re.escape(package)}(?:/.*)?\.py,.*", re.MULTILINE)
    named = list(importlib.metadata.distributions(name=package))
    found = [
        [distribution.version, *sorted(lines)]
        for distribution in named or importlib.metadata.distributions()
        if (lines := sources.findall(distribution.read_text("RECORD") or "")) or named
    ]
    if found:
        return hashlib.sha256(repr(sorted(found)).encode()).hexdigest()
    roots = [path.parent if path.stem == "__init__" else path for path, _ in locations]
    files = (file for root in roots for file in (root.rglob("*.py") if root.is_dir() else [root]))
    return " ".join(map(content_hash, sorted(files)))


def _imported_file(module: str) -> str:
    """Return the file of a module that has been imported, or else an empty text."""
    loaded = sys.modules.get(module)
    return str(vars(loaded).get("__file__") or "") if isinstance(loaded, ModuleType) else ""


def _locate(module: str) -> list[str]:
    """Return a module's file, or the folders of a namespace package, without importing it."""
    if file := _imported_file(module):
        return [file]
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return []
    if spec and spec.has_location:
        return [str(spec.origin)]
    return list(spec.submodule_search_locations or ()) if spec else []
