"""Turns a module's options into plain data for a checkpoint, without secrets, objects or rows.

An option that holds any of those is left out whole. The checkpoint notes which it was, so that
`load_from_checkpoint` can ask for it.
"""

import numbers
import os
from collections.abc import Mapping
from datetime import date
from typing import Any

from lightning_sampling.config.options import to_builtin
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.redaction import is_secret, redact_known_secrets

_UNSAVED = "_unsaved"
"""The key of the note that lists, for each option that is left out, the paths at fault."""


def select_saved_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that can be saved, with a note of those that cannot."""
    saved, unsaved = {}, {}
    for option, value in given.items():
        places: list[str] = []
        copied = _to_plain(value, (option,), False, places)
        if places:
            unsaved[option] = places[:4]
        else:
            saved[option] = copied
    return saved | ({_UNSAVED: unsaved} if unsaved else {})


def check_restored(options: dict[str, Any]) -> None:
    """Remove the note of unsaved options, and raise unless each of them has been given again."""
    missing = {k: v for k, v in options.pop(_UNSAVED, {}).items() if options.get(k) is None}
    if missing:
        places = join_names(place for places in missing.values() for place in places)
        raise SamplingError(
            f"The checkpoint lacks {places}, since it holds no objects, rows or secrets. Pass "
            f"{join_names(f'{option}=...' for option in missing)} to load_from_checkpoint."
        )


def _to_plain(value: Any, path: tuple[Any, ...], is_passed_on: bool, places: list[str]) -> Any:
    """Return a plain copy of a value, and add to `places` each path that cannot be saved.

    `is_passed_on` says that the value goes to another library, which may take it for a credential.
    """
    value = to_builtin(value, where := ".".join(map(str, path)))
    own_path = _without_groups(path)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        is_passed_on |= "_target_" in value or (len(own_path) == 3 and own_path[2] == "load")
        return {k: _to_plain(v, (*path, k), is_passed_on, places) for k, v in value.items()}
    if type(value) in (list, tuple) and not _holds_rows(value, own_path, is_passed_on):
        return [_to_plain(v, (*path, at), is_passed_on, places) for at, v in enumerate(value)]
    if isinstance(value, str):
        is_credential = is_passed_on and any(map(is_secret, own_path[2:] or path))
        if not is_credential and redact_known_secrets(value) == value:
            return str(value)
    elif value is None or isinstance(value, bool):
        return value
    elif isinstance(value, date):
        return value.isoformat()
    elif isinstance(value, numbers.Integral):
        return int(value)
    elif isinstance(value, numbers.Real):
        # A fraction such as 1/3 is exact only as text.
        return float(value) if isinstance(value, float) else str(value)
    places.append(where)
    return None


def _without_groups(path: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the path that an option of a group's source would have outside any group."""
    return _without_groups(path[2:]) if path[:3:2] == ("sources", "sources") else path


def _holds_rows(value: Any, path: tuple[Any, ...], is_passed_on: bool) -> bool:
    """Return whether a list in the options is a dataset's rows, and not a list of paths."""
    if path[0] != "sources" or is_passed_on:
        return False
    if len(path) == 2:
        return not all(isinstance(item, str | os.PathLike) for item in value)
    return path[2:3] == ("dataset",)
