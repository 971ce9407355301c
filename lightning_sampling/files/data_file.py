"""One data file, local or remote, opened as a stream of decompressed bytes."""

import io
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, TypeVar

import fsspec

from lightning_sampling import redaction
from lightning_sampling.config.load import FileOptions
from lightning_sampling.errors import SamplingError, harmless, listing
from lightning_sampling.files import compression
from lightning_sampling.files.raw import FileChangedError, LocalFile, NoRangesError, RawFile
from lightning_sampling.files.remote import PinnedFile, StoredFile, describe
from lightning_sampling.files.spans import SpanFile
from lightning_sampling.files.web import WebFile, is_web, make_session
from lightning_sampling.storage.failures import BadRow

T = TypeVar("T", bound=FileOptions)

_LOCAL_BLOCK, _REMOTE_BLOCK = 1 << 20, 4 << 20


@dataclass(frozen=True, repr=False)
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
    pinned: str | None = None
    """The path at the commit that was listed, which is what is read."""
    max_bad_rows: int = 0

    @classmethod
    def local(cls, where: str, load: Mapping[str, Any], path: str) -> "DataFile":
        """As it is now."""
        stat = os.stat(path)
        return cls(where, load, path, None, stat.st_size, str(stat.st_mtime_ns))

    def __repr__(self) -> str:
        """`load`, `path` and `url` may hold secrets."""
        return f"DataFile({self.where!r}, {self.name!r})"

    @cached_property
    def name(self) -> str:
        protocol = (
            f"{self.url.partition('://')[0]}://" if self.url and "://" not in self.path else ""
        )
        return shown(protocol + self.path)

    @cached_property
    def address(self) -> str:
        """Tells files apart, however they are signed. Not for messages: it keeps other queries."""
        if self.url is None or "://" in self.path:
            return _whole(redaction.unsigned, self.path)
        # The path may lack the host, and the archive that it lies in.
        url, _, archive = _whole(redaction.unsigned, self.url).partition("::")
        protocol, _, rest = url.partition("://")
        host = rest.partition("/")[0] if self.path.startswith("/") else ""
        return f"{protocol}://{host}{self.path}" + (archive and f"::{archive}")

    @property
    def suffix(self) -> str:
        suffixes = [suffix.lower() for suffix in PurePosixPath(self.name).suffixes]
        return next(
            (suffix for suffix in reversed(suffixes) if suffix not in compression.SUFFIXES), ""
        )

    @property
    def is_compressed(self) -> bool:
        return PurePosixPath(self.name).suffix.lower() in (*compression.SUFFIXES, ".tgz")

    @property
    def block(self) -> int:
        """How many bytes are worth fetching at once."""
        return _REMOTE_BLOCK if self.url else _LOCAL_BLOCK

    def options(self, kind: type[T]) -> T:
        return kind.of(self.load, self.where)

    def without_retries(self) -> "DataFile":
        return replace(self, load={**self.load, "retries": 0})

    def error(self, problem: str, line: int | None = None) -> SamplingError:
        place = self.name if line is None else f"{self.name}, line {line}"
        return SamplingError(f"{self.where}: {place}: {problem}")

    def bad_row(self, error: SamplingError) -> BadRow:
        """What a reader gives for a row that it cannot parse, if it may go on with the next."""
        if not self.max_bad_rows:
            raise error from None
        return BadRow(error)

    @contextmanager
    def open(self, offset: int = 0, *, read_ahead: bool = True) -> Iterator[Any]:
        """Whatever goes wrong inside is reported with the source and the file.

        Without `read_ahead`, only what is asked for is fetched, and a read may come back short.
        """
        try:
            with ExitStack() as stack:
                file: Any = stack.enter_context(self._open_raw())
                if read_ahead or (self.is_compressed and self._opener(file.read(6))):
                    file.seek(0)
                    file = io.BufferedReader(file, min(self.block, self.size or self.block))
                    file = stack.enter_context(self._decompressed(stack.enter_context(file)))
                if file.seekable():
                    file.seek(offset)
                else:
                    while offset and (skipped := len(file.read(min(offset, 1 << 20)))):
                        offset -= skipped
                yield file
        except SamplingError:
            raise
        except FileChangedError as error:
            raise self.error(
                f"has changed since setup ({error}), so its rows are no longer those that were "
                "counted and held out. Start again, on a copy that stays as it is."
            ) from None
        except NoRangesError:
            raise self.error(
                "is on a server that does not send ranges of bytes, so each block would fetch the "
                "whole file. Remove on_demand, or use streaming: true in its place."
            ) from None
        except MemoryError as error:
            raise self.error(
                "takes more memory to decode than there is. Look for a row far beyond "
                "load.max_row_bytes, or write the file in smaller batches."
            ) from error
        except Exception as error:
            raise self.error(
                f"cannot be read ({describe(error)}). Check that it is whole, within reach and "
                "of the format that its name or load.format says."
            ) from harmless(error)

    @contextmanager
    def open_ranges(self) -> Iterator[SpanFile]:
        """For a file that is not compressed and has a size. Nothing else is ever fetched."""
        with self.open(read_ahead=False) as raw:
            raw.may_download = False
            yield SpanFile(raw)

    def _open_raw(self) -> RawFile:
        if self.url is None:
            return LocalFile(self.path, self.size, self.version)
        access, what = self.options(FileOptions), f"{self.where}: {self.name}"
        kind = WebFile if is_web(self.url) else PinnedFile if self.pinned else StoredFile
        fs = file_system(self.url, access)[0]
        return kind(fs, self.pinned or self.path, self.size, self.version, what, access.retries)

    def _opener(self, start: bytes) -> Any:
        return compression.opener_for(start, self.name)

    def _decompressed(self, stream: Any) -> Any:
        if not (self.is_compressed and (opener := self._opener(stream.peek(6)))):
            return stream
        opened = opener(stream)
        if not isinstance(opened, zipfile.ZipFile):
            return opened
        names = [n for n in opened.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise self.error(f"holds {len(names)} files ({listing(names)}). Unpack it first.")
        return opened.open(names[0])


def file_system(url: str, access: FileOptions) -> tuple[Any, str]:
    options = {**({"get_client": make_session} if is_web(url) else {}), **access.storage_options}
    return fsspec.core.url_to_fs(url, **options)  # type: ignore[no-any-return]


def shown(path: str) -> str:
    """A path without the password or signed query that a URL may carry."""
    return _whole(redaction.shown, path)


def _whole(redact: Callable[[str], str], url: str) -> str:
    """In running text a URL ends at a space or before punctuation, but this one is all URL."""
    return redact(url.replace(" ", "\0") + "\0").removesuffix("\0").replace("\0", " ")
