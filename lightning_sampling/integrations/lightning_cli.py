"""Makes LightningCLI merge an override into a nested option.

Its parser, jsonargparse, merges only the first key below an option: `--data.sources.x.path=...`
would replace all of the source `x`. The constructor could not tell, and the parser has no setting
for this. So its action is wrapped, and does the rest of the merge for options of the type `Nested`.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from importlib.util import find_spec
from typing import Annotated, Any, get_args

Nested = Annotated[Mapping[str, Any], "nested"]


def merge_overrides() -> None:
    """Wrap the parser's action, if the parser is installed."""
    if find_spec("jsonargparse"):
        from jsonargparse._typehints import ActionTypeHint

        ActionTypeHint.__call__ = _add_merging(ActionTypeHint.__call__)  # type: ignore[method-assign]


def _add_merging(store: Callable[..., Any]) -> Callable[..., Any]:
    """Return the parser's action, extended to merge an override at any depth."""

    @wraps(store)
    def store_merged(action: Any, *args: Any, **kwargs: Any) -> Any:
        if not args or Nested not in get_args(action._typehint):
            return store(action, *args, **kwargs)
        parser, config, value, flag = args
        option = f"--{action.dest}"
        if not str(flag).startswith(f"{option}."):
            return store(action, *args)
        first, *inner = flag.removeprefix(f"{option}.").split(".")
        before = config.get(action.dest)
        before = before.get(first) if isinstance(before, Mapping) else None
        # Stored under the first key alone, the value is read by the parser's own rules.
        store(action, parser, config, value, f"{option}.{first}")
        after = config[action.dest]
        after[first] = _set_at_path(before, inner, after[first], action.dest.endswith("sources"))
        return None

    return store_merged


def _set_at_path(options: Any, keys: list[str], value: Any, is_source: bool = False) -> Any:
    """Return a copy of some options that has a value at a path of keys.

    >>> _set_at_path({"fraction": 0.5, "load": {"sep": ";"}}, ["load", "format"], "csv")
    {'fraction': 0.5, 'load': {'sep': ';', 'format': 'csv'}}
    """
    if not keys:
        return value
    if is_source and isinstance(options, str | list):
        options = {"path": options}  # A bare path is short for this.
    if is_source and keys[0] == "sources" and len(keys) > 1:
        members = dict((options or {}).get("sources") or {})
        members[keys[1]] = _set_at_path(members.get(keys[1]), keys[2:], value, is_source)
        return {**(options or {}), "sources": members}
    if isinstance(options, list) and keys[0].isdecimal() and int(keys[0]) < len(options):
        at = int(keys[0])
        return [*options[:at], _set_at_path(options[at], keys[1:], value), *options[at + 1 :]]
    options = options if isinstance(options, Mapping) else {}
    return {**options, keys[0]: _set_at_path(options.get(keys[0]), keys[1:], value)}
