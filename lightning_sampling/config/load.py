"""The options under a source's `load`, with one class for each kind of file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from lightning_sampling.config.options import Options, choice, option

T = TypeVar("T")


def _read_names(options: Options, key: str) -> list[str] | None:
    if not isinstance(options.get(key), list | tuple):
        options.fail(key, "is not a list. Write it as [id, text].")
    return list(map(str, options.get(key))) or None


def _read_character(options: Options, key: str) -> str:
    """Return one character, or an empty string for none. A written `\\t` is a tab."""
    value = "\t" if options.get(key) == "\\t" else options.get(key) or ""
    if not (isinstance(value, str) and len(value) <= 1):
        options.fail(key, "is not one character. Give one.")
    return value


def _read_optional_text(options: Options, key: str) -> str | None:
    return options.text(key) if options.get(key) else None


def _read_class_folder(options: Options, key: str) -> str:
    if options.get(key) not in ("first", "last"):
        options.fail(key, "names no folder. Give first or last.")
    return str(options.get(key))


def _read_encoding(options: Options, key: str) -> str | None:
    encoding = options.text(key)
    try:
        # This also refuses codecs such as hex, which turn no bytes into text.
        "a".encode(encoding or "utf-8")
    except LookupError:
        options.fail(key, "is not a known encoding. Use one such as utf-8, cp1252 or shift_jis.")
    return encoding


def _read_numpy_type(options: Options, key: str) -> Any:
    try:
        return np.dtype(options.get(key))
    except TypeError:
        options.fail(key, "is not a NumPy type. Use one such as uint16 or uint32.")


@dataclass(frozen=True)
class FileOptions:
    """The options of every format."""

    format: str | None = option(_read_optional_text)
    storage_options: Mapping[str, Any] = option(Options.mapping, {}, example="{anon: true}")
    retries: int = option(Options.whole, 7)
    max_row_bytes: int = option(Options.whole, 256 << 20, least=1)

    @classmethod
    def of(cls: type[T], load: Mapping[str, Any], where: str) -> T:
        """Read this class's options and ignore the rest, which may be for other formats."""
        return Options(load, f"{where}.load", load).read(cls)


@dataclass(frozen=True)
class EncodedOptions(FileOptions):
    """The options of every format that is text."""

    encoding: str | None = option(_read_encoding)


@dataclass(frozen=True)
class TextOptions(EncodedOptions):
    sample_by: str = choice("line", "paragraph", "document")


@dataclass(frozen=True)
class JsonOptions(EncodedOptions):
    field: str | None = option(Options.text)


@dataclass(frozen=True)
class DelimitedOptions(EncodedOptions):
    """The options of CSV and TSV files. `sep` is the name that pandas has for `delimiter`."""

    delimiter: str | None = option(_read_character)
    sep: str | None = option(_read_character)
    quotechar: str | None = option(_read_character)
    skiprows: int | None = option(Options.whole)
    column_names: list[str] | None = option(_read_names)
    dtype: Any = option(Options.get)
    na_values: list[str] | None = option(_read_names)
    decimal: str | None = option(Options.text)
    thousands: str | None = option(_read_optional_text)


@dataclass(frozen=True)
class ColumnarOptions(FileOptions):
    """The options of Parquet, Arrow and WebDataset files."""

    columns: list[str] | None = option(_read_names)


@dataclass(frozen=True)
class MediaOptions:
    """The options of a folder of pictures, sounds or films."""

    drop_labels: bool | None = option(Options.flag)
    class_folder: str | None = option(_read_class_folder)
    drop_metadata: bool = option(Options.flag, False)


@dataclass(frozen=True)
class TokenOptions(FileOptions):
    dtype: Any = option(_read_numpy_type)
    row_length: int | None = option(Options.whole, least=1)
    documents: bool = option(Options.flag, False)
    eos_id: int | None = option(Options.whole)
