"""The files at a path on disk.

fsspec passes in silence over linked folders and ones that it cannot read, and `os.walk` follows
links in circles.
"""

import glob
import os
import re
from collections import deque
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from fsspec.utils import glob_translate

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.listing import Listing, is_hidden


def local_root(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path.split("://")[-1])).replace(os.sep, "/")


def list_local(source: SourceConfig, path: str) -> Listing:
    root = local_root(path)
    try:
        if is_folder := os.path.isdir(root):
            names, closed = _walk(root, root, lambda steps: True, "_")
        elif os.path.lexists(root) or not glob.has_magic(path):
            names, closed = [root], []
        else:
            # Brackets are far more often part of a name than a pattern, but both must work.
            names, closed = _matches(root)
            names, closed = (names, closed) if names else _matches(root.replace("[", "[[]"))
        files = [DataFile.local(source.where, source.load, name) for name in sorted(names)]
    except ValueError as error:
        raise SamplingError(
            f"{source.where}.path: {path} is no pattern ({error}). Write it as folder/**/*.jsonl."
        ) from error
    except OSError as error:
        raise SamplingError(f"{source.where}.path: {_problem(path, error)}") from error
    return Listing(root, is_folder, files, closed)


def _problem(path: str, error: OSError) -> str:
    name = error.filename
    if os.path.islink(name) and not isinstance(error, PermissionError):
        return f"{name} is a link to {os.readlink(name)}, which is not there. Mend or remove it."
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        start = "" if os.path.isabs(path) else f" from {os.getcwd()}"
        return f"{path} does not exist{start}. Check the spelling."
    return (
        f"{name} cannot be read ({error.strerror}), so its rows would be lost. Make it readable, "
        "or leave it out with a glob."
    )


def _matches(pattern: str) -> tuple[list[str], list[str]]:
    steps = PurePosixPath(pattern).parts
    fixed = next(index for index, step in enumerate(steps) if glob.has_magic(step))
    top, wanted = PurePosixPath(*steps[:fixed]).as_posix(), steps[fixed:]

    def may_hold_matches(folder: tuple[str, ...]) -> bool:
        for name, step in zip(folder, wanted, strict=False):
            if "**" in step or not fnmatchcase(name, step):
                return "**" in step
        return len(folder) < len(wanted)

    if not os.path.isdir(top):
        return [], []
    names, closed = _walk(top, pattern, may_hold_matches)
    matches = re.compile(glob_translate(pattern)).match
    return [name for name in names if matches(name)], closed


def _walk(
    top: str, root: str, is_wanted: Callable[[tuple[str, ...]], bool], *unread_starts: str
) -> tuple[list[str], list[str]]:
    """Files, and folders that were not entered. Each link is followed once, and never upwards."""
    names, closed, followed = [], [], set()
    folders = deque[tuple[str, tuple[str, ...], tuple[str, ...]]](
        [(top.rstrip("/"), (), (os.path.realpath(top),))]
    )
    while folders:
        folder, steps, real_way = folders.popleft()
        with os.scandir(f"{folder}/") as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        for entry in entries:
            name, place = f"{folder}/{entry.name}", os.path.join(real_way[-1], entry.name)
            if not (os.path.isdir(name) if entry.is_symlink() else entry.is_dir()):
                # An editor's lock is a hidden link to nothing.
                names += [name] * (not is_hidden(entry.name, root) or os.path.exists(name))
            elif is_wanted((*steps, entry.name)):
                real = os.path.realpath(name) if entry.is_symlink() else place
                leads_up = any(f"{way}{os.sep}".startswith(f"{real}{os.sep}") for way in real_way)
                is_unread = is_hidden(entry.name, root) or entry.name.startswith(unread_starts)
                if is_unread or leads_up or place in followed or entry.name == "lost+found":
                    closed.append(f"{name}/")
                else:
                    followed.update([place] * entry.is_symlink())
                    folders.append((name, (*steps, entry.name), (*real_way, real)))
    return names, closed


def real_place(path: str, real_folder: Callable[[str], str]) -> tuple[str, str]:
    """What all names of one file share, and its path without links."""
    folder, name = os.path.split(path)
    real = (
        os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), name)
    )
    # Not always the inode, which some network file systems make up.
    stat = os.stat(real)
    return f"{stat.st_dev} {stat.st_ino}" if stat.st_nlink > 1 and stat.st_ino else real, real
