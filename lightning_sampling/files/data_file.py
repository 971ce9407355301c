"""One data file, local or remote, which opens as a stream of decompressed bytes."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar

import fsspec
import pyarrow as pa

from lightning_sampling import redaction
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.cache.versions import FileVersion, changed_file_problem, local_stamp
from lightning_sampling.config.load import FileOptions
from lightning_sampling.config.reading import WHOLE_FILE_ACCESS, Reading
from lightning_sampling.errors import SamplingError, safe_cause
from lightning_sampling.files import compression
from lightning_sampling.files.hub import HubFile, OfflineError, Repository
from lightning_sampling.files.raw import FileChangedError, LocalFile, NoRangesError, RawFile
from lightning_sampling.files.remote import FsspecFile, describe_error, is_web
from lightning_sampling.files.spans import SpanFile

T = TypeVar("T", bound=FileOptions)

_LOCAL_BLOCK, _REMOTE_BLOCK = 1 << 20, 4 << 20


@dataclass(frozen=True, repr=False)
class DataFile:
    """A file as setup found it. It holds no connection, so it can be sent to other processes."""

    where: str
    """The config path of the file's source."""
    load: Mapping[str, Any]
    """The source's `load` options as they were given. Readers get them through `options`."""
    path: str
    url: str | None
    """The URL that the user wrote, if the file is remote. It gives the file system."""
    size: int | None
    version: str
    """The tag of the file's `FileVersion`."""
    relative_name: str = ""
    """The file's path below what all of the source's paths share, which is its `__file__`."""
    partition: Mapping[str, Any] = field(default_factory=dict)
    """The columns that the names of the file's folders give to all its rows, as in `lang=en/`."""
    pinned_path: str | None = None
    """The path to read on the Hub, which names the commit that was listed."""
    one_run_key: str = ""
    """For a file whose server gives no version, a key that keeps later runs from its entries."""
    max_bad_rows: int = 0
    stream_schema: pa.Schema | None = None
    """The columns of all files of a stream, from `settle_stream_types`."""
    cell_types: Mapping[str, str] = field(default_factory=dict)
    """The kinds of a streamed CSV file's columns, as far as `settle_stream_types` knows them."""
    null_columns: Sequence[str] = ()
    """The columns of numbers in which `settle_stream_types` has seen a null."""

    @classmethod
    def local(
        cls, where: str, load: Mapping[str, Any], path: str, relative_name: str = ""
    ) -> "DataFile":
        """Return a file on disk, at its present version."""
        return cls(where, load, path, None, *FileVersion.from_stat(os.stat(path)), relative_name)

    def __repr__(self) -> str:
        # `load`, `path` and `url` may hold secrets.
        return f"DataFile({self.where!r}, {self.name!r})"

    @cached_property
    def name(self) -> str:
        """The path to show in messages, with its protocol and without secrets."""
        if self.url and "://" not in self.path:
            return redact_path(f"{self.url.partition('://')[0]}://{self.path}")
        return redact_path(self.path)

    @cached_property
    def address(self) -> str:
        """The full location without a login or signature, by which files are told apart.

        It keeps the rest of a URL's query, so it must not be shown in messages.
        """
        if self.url is None or "://" in self.path:
            return _redact_url(redaction.strip_url_credentials, self.path)
        # The path may lack the host, and the archive that it lies in.
        url, _, archive = _redact_url(redaction.strip_url_credentials, self.url).partition("::")
        protocol, _, rest = url.partition("://")
        host = rest.partition("/")[0] if self.path.startswith("/") else ""
        return f"{protocol}://{host}{self.path}" + (archive and f"::{archive}")

    @cached_property
    def suffix(self) -> str:
        """The last extension that is not a compression's, in lower case."""
        suffixes = [suffix.lower() for suffix in PurePosixPath(self.name).suffixes]
        return next(
            (suffix for suffix in reversed(suffixes) if suffix not in compression.SUFFIXES), ""
        )

    @cached_property
    def is_compressed(self) -> bool:
        return PurePosixPath(self.name).suffix.lower() in (*compression.SUFFIXES, ".tgz")

    @property
    def block_bytes(self) -> int:
        """The number of bytes that are worth fetching at once."""
        return _REMOTE_BLOCK if self.url else _LOCAL_BLOCK

    def options(self, kind: type[T]) -> T:
        return kind.of(self.load, self.where)

    def without_retries(self) -> "DataFile":
        return replace(self, load={**self.load, "retries": 0})

    def stamp(self) -> tuple[Any, ...]:
        """Return a value for cache keys that changes with the file, without reading the file."""
        if self.url:
            return self.address, self.size, self.version or self.one_run_key
        with self.naming_errors():
            return self.path, self.size, self.version, local_stamp(self.path)

    def error(self, problem: str, line: int | None = None) -> SamplingError:
        """Return an error that names the source, this file and any line before the problem."""
        place = self.name if line is None else f"{self.name}, line {line}"
        return SamplingError(f"{self.where}: {place}: {problem}")

    def whole_file_error(self, problem: str) -> SamplingError:
        """Return the error for a file that is read on demand, but has no random access."""
        subject = f"{self.where}: {self.name}: {problem}. It"
        return WHOLE_FILE_ACCESS.error(Reading.ON_DEMAND, subject)

    def bad_row(self, error: SamplingError) -> BadRow:
        """Return the placeholder of a malformed row, or raise the error if none is allowed."""
        if not self.max_bad_rows:
            raise error from None
        return BadRow(error)

    @contextmanager
    def open(self, offset: int = 0, *, read_ahead: bool = True) -> Iterator[Any]:
        """Open the decompressed bytes at an offset. Any error inside is reported as this file's.

        Without `read_ahead`, only what is asked for is fetched, and a read may come back short.
        """
        with self.naming_errors(), ExitStack() as stack:
            stream: Any = stack.enter_context(self._open_raw())
            if read_ahead or self._find_codec(stream.read):
                stream.seek(0)
                buffer_size = min(self.block_bytes, self.size or self.block_bytes)
                stream = stack.enter_context(io.BufferedReader(stream, buffer_size))
                if codec := self._find_codec(stream.peek):
                    stream = stack.enter_context(compression.decompress(stream, codec))
            if stream.seekable():
                stream.seek(offset)
            else:
                while offset and (skipped := len(stream.read(min(offset, _LOCAL_BLOCK)))):
                    offset -= skipped
            yield stream

    @contextmanager
    def open_ranges(self, *, may_download: bool = False) -> Iterator[SpanFile]:
        """Open the file to read exact ranges.

        Without `may_download` nothing else is ever fetched, so the file must have a known size and
        no compression, and its server must send ranges.
        """
        with self.open(read_ahead=False) as stream:
            if not may_download:
                stream.may_download = False
            yield SpanFile(stream)

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turn any error inside into a `SamplingError` that names this file and a fix."""
        try:
            yield
        # A stream that is still open at exit is closed after our modules' names are gone, so this
        # clause must name only a built-in.
        except Exception as error:
            if isinstance(error, SamplingError):
                raise
            if isinstance(error, NoRangesError):
                problem = "is on a server that does not send ranges of bytes"
                raise self.whole_file_error(problem) from None
            raise self.error(_explain(error)) from safe_cause(error)

    def _open_raw(self) -> RawFile:
        version = FileVersion(self.size, self.version)
        if self.url is None:
            return LocalFile(self.path, version)
        options = self.options(FileOptions)
        label = f"{self.where}: {self.name}"
        if self.pinned_path:
            repository = Repository.parse(f"hf://{self.pinned_path}", options.storage_options)
            path = self.pinned_path.removeprefix(f"{repository.spelling}/")
            return HubFile(repository, path, version, label, options.retries)
        from lightning_sampling.files.web import WebFile

        kind = WebFile if is_web(self.url) else FsspecFile
        fs, _ = open_file_system(self.url, options)
        return kind(fs, self.path, version, label, options.retries)

    def _find_codec(self, read: Callable[[int], bytes]) -> str | None:
        if not self.is_compressed:
            return None
        return compression.find_codec(read(compression.MAGIC_BYTES), self.name)


class Listing(NamedTuple):
    """The files that one local or remote path matches."""

    root: str
    """The file, folder or pattern, spelled as the files' paths are."""
    is_folder: bool
    files: list[DataFile]
    """All files sorted by path, including those that are hidden or hold no data."""
    skipped_folders: Sequence[str] = ()


def open_file_system(url: str, options: FileOptions) -> tuple[Any, str]:
    """Return the fsspec file system of a URL, and the URL's path on it."""
    from lightning_sampling.files.web import make_session

    defaults = {"get_client": make_session} if is_web(url) else {}
    fs, path = fsspec.core.url_to_fs(url, **{**defaults, **options.storage_options})
    return fs, path


def redact_path(path: str) -> str:
    """Return a path without the password or signed query that a URL may carry."""
    return _redact_url(redaction.strip_logins_and_queries, path)


def _explain(error: Exception) -> str:
    """Return what is wrong with a file whose reading raised this error, and a fix."""
    if isinstance(error, compression.ArchiveError):
        return str(error)
    if isinstance(error, OfflineError):
        return f"cannot be fetched: {error}. Run once with the Hub in reach, and no streaming."
    if isinstance(error, FileChangedError):
        return changed_file_problem(error)
    if isinstance(error, MemoryError):
        return (
            "takes more memory to decode than there is. Look for a row far beyond "
            "load.max_row_bytes, or write the file in smaller batches."
        )
    return (
        f"cannot be read ({describe_error(error)}). Check that it is whole, within reach and of "
        "the format that its name or load.format says."
    )


def _redact_url(redact: Callable[[str], str], url: str) -> str:
    # `redact` is for running text, where a URL ends at a space or before punctuation.
    return redact(url.replace(" ", "\0") + "\0").removesuffix("\0").replace("\0", " ")
