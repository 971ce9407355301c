"""One data file, local or remote, opened as a stream of decompressed bytes."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, TypeVar

import fsspec
import pyarrow as pa

from lightning_sampling.config.load import FileOptions
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.files.remote import RetryingFile, describe

T = TypeVar("T", bound=FileOptions)

_COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip"}
_REMOTE_BLOCK = 4 << 20


@dataclass(frozen=True)
class DataFile:
    where: str
    """The source's config path."""
    load: Mapping[str, Any]
    """As given. Readers take it through `options`."""
    path: str
    url: str | None
    """What the user wrote, if the file is remote. A file system is made from it in each process."""
    size: int | None
    version: str
    """Changes when the file does."""
    partition: Mapping[str, Any] = field(default_factory=dict)
    """Columns that its folders' names give to all its rows, as in `lang=en/`."""

    @cached_property
    def name(self) -> str:
        protocol = (
            f"{self.url.partition('://')[0]}://" if self.url and "://" not in self.path else ""
        )
        return shown(protocol + self.path)

    @property
    def suffix(self) -> str:
        suffixes = [suffix.lower() for suffix in PurePosixPath(self.name).suffixes]
        return next((suffix for suffix in reversed(suffixes) if suffix not in _COMPRESSED), "")

    @property
    def is_compressed(self) -> bool:
        return PurePosixPath(self.name).suffix.lower() in _COMPRESSED

    def options(self, kind: type[T]) -> T:
        return kind.of(self.load, self.where)

    def error(self, problem: str, line: int | None = None) -> SamplingError:
        place = self.name if line is None else f"{self.name}, line {line}"
        return SamplingError(f"{self.where}: {place}: {problem}")

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Any]:
        """Whatever goes wrong inside is reported with the source and the file."""
        try:
            with ExitStack() as stack:
                raw = stack.enter_context(self._open_raw())
                file = stack.enter_context(self._decompressed(raw))
                if file.seekable():
                    file.seek(offset)
                else:
                    while offset and (skipped := len(file.read(min(offset, 1 << 20)))):
                        offset -= skipped
                yield file
        except SamplingError:
            raise
        except Exception as error:
            raise self.error(
                f"cannot be read ({describe(error)}). Check that it is whole, within reach and "
                "of the format that its name or load.format says."
            ) from error

    def _open_raw(self) -> Any:
        if self.url is None:
            return open(self.path, "rb")

        access = self.options(FileOptions)

        def open_file(**options: Any) -> Any:
            return file_system(self.url or "", access)[0].open(self.path, "rb", **options)

        what, retries = f"{self.where}: {self.name}", access.retries
        return io.BufferedReader(RetryingFile(open_file, self.size, what, retries), _REMOTE_BLOCK)

    def _decompressed(self, raw: Any) -> Any:
        if not self.is_compressed:
            return raw
        # The content decides how: a server may have unpacked a file that is still named .gz.
        magic = raw.peek(6)
        for start, opener in (
            (b"\x1f\x8b", gzip.open),
            (b"BZh", bz2.open),
            (b"\xfd7zXZ", lzma.open),
        ):
            if magic.startswith(start):
                return opener(raw)
        for start, codec in ((b"\x28\xb5\x2f\xfd", "zstd"), (b"\x04\x22\x4d\x18", "lz4")):
            if magic.startswith(start):
                return io.BufferedReader(pa.CompressedInputStream(raw, codec))
        if magic.startswith(b"PK"):
            archive = zipfile.ZipFile(raw)
            names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
            if len(names) != 1:
                raise self.error(f"holds {len(names)} files ({listing(names)}). Unpack it first.")
            return archive.open(names[0])
        return raw


def file_system(url: str, access: FileOptions) -> tuple[Any, str]:
    return fsspec.core.url_to_fs(url, **access.storage_options)  # type: ignore[no-any-return]


def shown(path: str) -> str:
    """A path without the password or signed query that a URL may carry."""
    if not path.startswith(("http://", "https://")):
        return path
    return re.sub(r"(?<=://)[^/@]*@", "", path.partition("?")[0])
