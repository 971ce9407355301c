"""Where the cache lies, and who may have written it.

Loading a pickle runs its writer's code. So the folders that we create are private to their user,
and a pickle is loaded only from a place that no other user could have written. A user who shares a
cache lifts both rules with `LIGHTNING_SAMPLING_TRUST_CACHE=1`.
"""

import os
import stat
from pathlib import Path

from lightning_sampling.errors import SamplingError

_TRUST_VARIABLE = "LIGHTNING_SAMPLING_TRUST_CACHE"


def cache_root() -> Path:
    """Return the cache's folder, which need not exist yet."""
    import datasets

    if chosen := os.environ.get("LIGHTNING_SAMPLING_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(datasets.config.HF_DATASETS_CACHE).absolute() / "lightning_sampling"


def entries_folder() -> Path:
    return cache_root() / "v2"


def make_private_folder(folder: Path) -> None:
    """Create one of the cache's top folders, and the cache itself, unless they exist."""
    folder.parent.parent.mkdir(parents=True, exist_ok=True)
    for each in (folder.parent, folder):
        each.mkdir(0o777 if _is_trusted() else 0o700, exist_ok=True)


def check_may_unpickle(file: Path) -> None:
    """Raise if another user could have written a file that lies in one of the cache's folders."""
    if _is_trusted() or not hasattr(os, "geteuid"):
        return
    root = cache_root() if file.is_relative_to(cache_root()) else file.parent.parent
    for path in reversed([file, *file.parents][: len(file.relative_to(root).parts) + 1]):
        found = path.stat()
        # Others can add a folder beside ours under a sticky bit, but cannot replace it.
        writers = stat.S_IWOTH | (0 if path == root else stat.S_IWGRP)
        is_open = found.st_mode & writers and not (path == root and found.st_mode & stat.S_ISVTX)
        if is_open or (path != root and found.st_uid not in (0, os.geteuid())):
            raise SamplingError(
                f"The cache holds pickles, and another user could have written {path}. Make it "
                "yours alone with chmod go-w, or set LIGHTNING_SAMPLING_CACHE to a folder that is. "
                f"If you trust all who can write it, set {_TRUST_VARIABLE}=1."
            )
        if path != root and not found.st_mode & (stat.S_IXGRP | stat.S_IXOTH):
            return


def _is_trusted() -> bool:
    return os.environ.get(_TRUST_VARIABLE, "").lower() in ("1", "true", "yes")
