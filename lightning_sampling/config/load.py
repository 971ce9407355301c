"""The options under a source's `load`: one set for each kind of file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from lightning_sampling.config.options import Options, choice, option

T = TypeVar("T")


def _names(options: Options, key: str) -> list[str] | None:
    if not isinstance(options.get(key), list | tuple):
        options.fail(key, "is not a list. Write it as [id, text].")
    return list(map(str, options.get(key))) or None


def _character(options: Options, key: str) -> str:
    """Empty for none."""
    value = "\t" if options.get(key) == "\\t" else options.get(key) or ""
    if not (isinstance(value, str) and len(value) <= 1):
        options.fail(key, "is not one character. Give one.")
    return value


def _text_if_any(options: Options, key: str) -> str | None:
    return options.text(key) if options.get(key) else None


def _numpy_type(options: Options, key: str) -> Any:
    try:
        return np.dtype(options.get(key))
    except TypeError:
        options.fail(key, "is not a NumPy type. Use one such as uint16 or uint32.")


@dataclass(frozen=True)
class FileOptions:
    format: str | None = option(_text_if_any)
    storage_options: Mapping[str, Any] = option(Options.mapping, {}, example="{anon: true}")
    retries: int = option(Options.whole, 7)
    max_row_bytes: int = option(Options.whole, 256 << 20, least=1)

    @classmethod
    def of(cls: type[T], load: Mapping[str, Any], where: str) -> T:
        """Those of `load` that are in this set. A source may have files of several kinds."""
        return Options(load, f"{where}.load", load).read(cls)


@dataclass(frozen=True)
class EncodedOptions(FileOptions):
    encoding: str | None = option(Options.text)


@dataclass(frozen=True)
class TextOptions(EncodedOptions):
    sample_by: str = choice("line", "paragraph", "document")


@dataclass(frozen=True)
class JsonOptions(EncodedOptions):
    field: str | None = option(Options.text)


@dataclass(frozen=True)
class DelimitedOptions(EncodedOptions):
    delimiter: str | None = option(_character)
    sep: str | None = option(_character)
    quotechar: str | None = option(_character)
    skiprows: int | None = option(Options.whole)
    column_names: list[str] | None = option(_names)
    dtype: Any = option(Options.get)
    decimal: str | None = option(Options.text)
    thousands: str | None = option(_text_if_any)


@dataclass(frozen=True)
class ColumnarOptions(FileOptions):
    columns: list[str] | None = option(_names)


@dataclass(frozen=True)
class TokenOptions(FileOptions):
    dtype: Any = option(_numpy_type)
    row_length: int | None = option(Options.whole, least=1)
    documents: bool = option(Options.flag, False)
    eos_id: int | None = option(Options.whole)
