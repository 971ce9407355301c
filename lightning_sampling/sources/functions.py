"""Turn import paths and `_target_` configs into the objects that they name.

>>> resolve("math.sqrt", "sources.web.map")(9)
3.0
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from lightning_sampling.config.options import is_target
from lightning_sampling.errors import SamplingError, describe_cause, safe_cause, short_repr

Function = Callable[[Any], Any]
"""A user's function of one row, or of one batch of rows."""


def build(value: Any, where: str, **overrides: Any) -> Any:
    """Instantiate a `_target_` config, unless Hydra has done so already."""
    if not is_target(value):
        return value
    from hydra.utils import instantiate

    if isinstance(value["_target_"], str):
        _import(value["_target_"], f"{where}._target_")
    try:
        return instantiate(dict(value), **{"_convert_": value.get("_convert_", "all"), **overrides})
    except Exception as error:
        raise SamplingError(
            f"{where}: calling {value['_target_']} failed with "
            f"{describe_cause(error.__cause__ or error)}. Check its arguments."
        ) from safe_cause(error)


def resolve(value: Any, where: str) -> Function | None:
    """Return the function that an option such as `map` gives, or None if it is not set.

    A `_target_` that is a class or a factory is called to make the function. One that is a function
    and still lacks an argument gets the config's arguments along with each row.
    """
    if value is None:
        return None
    if isinstance(value, str):
        function = _import(value, where)
    elif is_target(value) and _takes_row_itself(value, where):
        function = build(value, where, _partial_=True)
    else:
        function = build(value, where)
    if not callable(function):
        raise SamplingError(f"{where}: {short_repr(value)} is not callable. Name a function.")
    return function  # type: ignore[no-any-return]


def _takes_row_itself(config: Mapping[str, Any], where: str) -> bool:
    """Return whether a target is the row function itself, and not a factory that makes one."""
    target = config["_target_"]
    target = _import(target, f"{where}._target_") if isinstance(target, str) else target
    if not inspect.isfunction(target):
        return False
    arguments = {key: value for key, value in config.items() if not key.startswith("_")}
    try:
        inspect.signature(target).bind(*config.get("_args_", ()), **arguments)
    except TypeError:
        return True
    return False


def _import(path: str, where: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        raise SamplingError(
            f"{where}: {path!r} cannot be imported ({describe_cause(error.__cause__ or error)}). "
            "Write it as package.module.name, and install that package or put it on PYTHONPATH."
        ) from safe_cause(error)
