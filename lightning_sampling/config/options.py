"""Declare options, and check one level of a config. Every error names the option's path.

>>> from dataclasses import dataclass
>>> @dataclass(frozen=True)
... class Loading:
...     workers: int = option(Options.whole, 2, least=1)
>>> Options({"workers": None}, "loading", option_names(Loading)).read(Loading)
Loading(workers=2)
"""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, fields
from fractions import Fraction
from functools import partial
from typing import Any, NoReturn, TypeVar

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_sampling.errors import SamplingError, safe_cause, short_repr, suggest
from lightning_sampling.redaction import HIDDEN, is_secret, register_secrets

T = TypeVar("T")


def option(check: Callable[..., Any], default: Any = None, **settings: Any) -> Any:
    """Declare an option as a dataclass field.

    `check(options, key, **settings)` returns the option's value or raises. It is called only where
    the option is given and not null.
    """
    return field(metadata={"check": partial(check, **settings), "default": default})


def choice(*choices: str) -> Any:
    """Declare an option that takes one of these words, and the first by default."""
    return option(Options.choice, choices[0], choices=choices)


def option_names(config_class: type) -> list[str]:
    """Return the names of the options that a dataclass declares."""
    return [declared.name for declared in fields(config_class) if declared.metadata]


def to_builtin(value: Any, path: str) -> Any:
    """Turn an OmegaConf container into dicts and lists, and leave anything else alone."""
    if not isinstance(value, DictConfig | ListConfig):
        return value
    try:
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise SamplingError(
            f"{error.full_key or path}: {reason}. Give it a value."
        ) from safe_cause(error)


def is_target(value: object) -> bool:
    """Return whether a value is a `_target_` config that Hydra can instantiate."""
    return isinstance(value, Mapping) and "_target_" in value


class Options:
    """The options that a user gave under one config path, with a method to check each kind.

    `null` stands for an option's default, so `key in options` is false for it. A key that is not
    `known` is an error, whose fix comes from `hints` or else from the closest known name.
    """

    def __init__(
        self, values: Any, path: str, known: Iterable[str], hints: Mapping[str, str] | None = None
    ) -> None:
        values, known = to_builtin(values, path), list(known)
        if not isinstance(values, Mapping):
            raise SamplingError(
                f"{path}: {short_repr(values)} is not a mapping. Write key: value pairs."
            )
        self._prefix = f"{path}." if path else ""
        self._values = {key: to_builtin(value, self.where(key)) for key, value in values.items()}
        register_secrets(self._values)
        for key in self._values:
            if key not in known:
                fix = (hints or {}).get(key) or suggest(key, known)
                self.fail(key, f"is set on an unknown option. {fix}")

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def read(self, config_class: type[T], **given: Any) -> T:
        """Check each declared option and return the dataclass. `given` fields are taken as is."""
        values = {}
        for declared in fields(config_class):  # type: ignore[arg-type]
            if declared.metadata and (key := declared.name) not in given:
                value = declared.metadata["check"](self, key) if key in self else None
                values[key] = declared.metadata["default"] if value is None else value
        return config_class(**values, **given)

    def where(self, key: str) -> str:
        """Return an option's full config path."""
        return f"{self._prefix}{key}"

    def get(self, key: str, default: Any = None) -> Any:
        return self._values[key] if key in self else default

    def is_null(self, key: str) -> bool:
        """Return whether an option is written as `null`, and not merely left out."""
        return key in self._values and self._values[key] is None

    def fail(self, key: str, problem: str) -> NoReturn:
        """Raise an error of the form `path: value problem`, with a secret value hidden."""
        value = self._values.get(key)
        is_hidden = is_secret(key) and not isinstance(value, numbers.Real | None)
        raise SamplingError(
            f"{self.where(key)}: {HIDDEN if is_hidden else short_repr(value)} {problem}"
        )

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """Raise if any of these options is set."""
        for key in keys:
            if key in self:
                self.fail(key, reason)

    def flag(self, key: str) -> bool | None:
        if not isinstance(self.get(key), bool | None):
            self.fail(key, "is not a boolean. Use true or false.")
        return self.get(key)  # type: ignore[no-any-return]

    def text(self, key: str) -> str | None:
        if not isinstance(self.get(key), str | None) or self.get(key) == "":
            self.fail(key, "is not a name. Give a non-empty string.")
        return self.get(key)  # type: ignore[no-any-return]

    def mapping(self, key: str, example: str) -> dict[str, Any]:
        if not isinstance(self.get(key), Mapping):
            self.fail(key, f"is not a mapping. Write it as {example}.")
        return dict(self.get(key))

    def choice(self, key: str, choices: Sequence[str]) -> str:
        value = self.get(key, choices[0])
        if value not in choices:
            self.fail(key, f"is not a choice. Use one of: {', '.join(choices)}.")
        return str(value)

    def number(self, key: str, least: Fraction | int | None = 0) -> Fraction | None:
        """Return a number exactly as it was written: 0.29 is 29/100, and not the nearest float."""
        value = self.get(key)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
            self.fail(key, "is not a number. Give one, or null.")
        try:
            # PyYAML reads 1e3 as a string.
            number = Fraction(str(value))
        except (ValueError, ZeroDivisionError):
            self.fail(key, "is not a finite number. Give one, or null.")
        if least is not None and number < least:
            self.fail(key, f"is too small. Use {float(least):g} or more.")
        return number

    def whole(self, key: str, least: int | None = 0, fix: str = "") -> int | None:
        """Return a whole number. `fix` continues the error's "is not a whole number"."""
        number = self.number(key, least=None)
        if number is not None and number.denominator != 1:
            self.fail(key, f"is not a whole number{fix or f'. Use {math.ceil(number)}.'}")
        number = self.number(key, least)
        return None if number is None else int(number)

    def cap(self, key: str, fix: str = "") -> int | None:
        """Return a cap on a number of rows, or None for -1, which means no cap."""
        return None if self.number(key, least=None) == -1 else self.whole(key, fix=fix)

    def function(self, key: str) -> Any:
        """Return a callable, an import path or a `_target_` config, without importing it."""
        value = self.get(key)
        if not (value is None or callable(value) or isinstance(value, str) or is_target(value)):
            self.fail(key, "is not callable. Give a function, an import path or a _target_ config.")
        return value


def check_whole_number(name: str, value: Any, least: int = 0) -> int:
    """Check an argument of a call as an option of that name would be checked."""
    value = value.item() if hasattr(value, "item") else value
    return Options({name: value}, "", [name]).whole(name, least) or least
