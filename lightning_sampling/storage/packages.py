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

from lightning_sampling.storage.manifest import content_hash

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_OWN = __name__.partition(".")[0]


def is_installed(module: str) -> bool:
    """It need not have been imported."""
    package = module.partition(".")[0]
    if package == "__main__":
        return False
    if package == _OWN:
        return True
    places = _places(module if _file_of(module) else package)
    if not places:
        return package in sys.stdlib_module_names
    return all(place.startswith(_INSTALLED) or "site-packages" in place for place in places)


def release_of(module: str) -> str:
    """Changes when an installed module's package does, or a compiled module of the user's."""
    package = module.partition(".")[0]
    if not is_installed(module):
        file = _file_of(module)
        return content_hash(Path(file)) if file.endswith((".so", ".pyd")) else ""
    if package == _OWN or package in sys.stdlib_module_names:
        return ""
    places = [Path(place) for place in _places(package)]
    return _release(package, *((p, p.stat().st_mtime_ns) for p in places if p.exists()))


@functools.cache
def _release(package: str, *places: tuple[Path, int]) -> str:
    """The installer's record also tells apart two commits that call themselves one version."""
    sources = re.compile(rf"^{re.escape(package)}(?:/.*)?\.py,.*", re.MULTILINE)
    named = list(importlib.metadata.distributions(name=package))
    found = [
        [distribution.version, *sorted(lines)]
        for distribution in named or importlib.metadata.distributions()
        if (lines := sources.findall(distribution.read_text("RECORD") or "")) or named
    ]
    if found:
        return hashlib.sha256(repr(sorted(found)).encode()).hexdigest()
    folders = [p.parent if p.stem == "__init__" else p for p, _ in places]
    files = (file for p in folders for file in (p.rglob("*.py") if p.is_dir() else [p]))
    return " ".join(map(content_hash, sorted(files)))


def _file_of(module: str) -> str:
    loaded = sys.modules.get(module)
    return str(vars(loaded).get("__file__") or "") if isinstance(loaded, ModuleType) else ""


def _places(module: str) -> list[str]:
    """Its file, or the folders of a namespace package."""
    if file := _file_of(module):
        return [file]
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return []
    if spec and spec.has_location:
        return [str(spec.origin)]
    return list(spec.submodule_search_locations or ()) if spec else []
