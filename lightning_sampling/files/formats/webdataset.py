"""Read WebDataset shards: tar files in which neighbouring members with one name form a row.

For example, `17.jpg` and `17.cls` give `{"jpg": image, "cls": 3, "__key__": "17", ...}`.

`datasets` decodes each sample's files. Its builder is not used, since that takes the columns from
five samples, and takes a shard that is cut between two files for a whole one.
"""

import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from lightning_sampling.cache.encoded import EncodedMedia, decode_media
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.config.load import ColumnarOptions
from lightning_sampling.errors import SamplingError, describe_cause, join_names, safe_cause, warn
from lightning_sampling.files import compression
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import CHUNK_BYTES, Bookmark, Chunk

_HIDDEN = re.compile(r"(^|/)\.[^/]*$|^(\./)?__[^/]*__(/|$)")
_NOTICE = re.compile(r"(^|/)(readme|licen[sc]e|notice|copying)$", re.I)


@cache
def _load_reader() -> tuple[Any, dict[str, str]]:
    """Return the class of `datasets` that decodes a sample, and the feature for each extension."""
    from datasets.packaged_modules.webdataset.webdataset import WebDataset

    class Reader(WebDataset):  # type: ignore[misc]
        # A .pth file is a pickle, and nothing in a data file is unpickled.
        DECODERS = {key: decode for key, decode in WebDataset.DECODERS.items() if key != "pth"} | {
            "npz": lambda data: dict(WebDataset.DECODERS["npz"](data))
        }

    return Reader, {
        **dict.fromkeys(WebDataset.VIDEO_EXTENSIONS, "Video"),
        **dict.fromkeys(WebDataset.AUDIO_EXTENSIONS, "Audio"),
        **dict.fromkeys(WebDataset.IMAGE_EXTENSIONS, "Image"),
    }


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        """Raise for a missing or damaged header, which `tarfile` takes for the archive's end."""
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise ValueError(f"it is cut short, damaged or no tar file: {error}") from None


class _Member(NamedTuple):
    """One file in a shard."""

    key: str
    column: str
    offset: int
    size: int
    content: bytes | None
    """None for a link, and for a column that is not wanted."""


def shard_name(file: DataFile) -> str:
    """Return a shard's name without its folder, so that its rows stay the same when it moves."""
    return PurePosixPath(file.name).name


def read_webdataset(file: DataFile, start: Bookmark, *, whole: bool) -> Iterator[Chunk]:
    """Yield a shard's rows from a bookmark on. With `whole`, media stay encoded for the cache."""
    columns = _wanted_columns(file)
    rows: list[Any] = []
    bookmark, size = start, 0
    for number, members in enumerate(_read_samples(file, start), start.row):
        if size >= CHUNK_BYTES:
            yield Chunk(_fill_columns(rows, columns), bookmark)
            rows, bookmark, size = [], Bookmark(number, members[0].offset), 0
        rows.append(_decode_sample(file, number, members, columns, whole))
        size += sum(member.size + tarfile.BLOCKSIZE for member in members)
    if rows:
        yield Chunk(_fill_columns(rows, columns), bookmark)


def _wanted_columns(file: DataFile) -> list[str] | None:
    """Return `load.columns`. As in WebDataset, a column's name is in lower case."""
    columns = file.options(ColumnarOptions).columns
    return columns and [name if name in file.partition else name.lower() for name in columns]


def _read_samples(file: DataFile, start: Bookmark) -> Iterator[list[_Member]]:
    """Yield the members of each sample, having checked that they lie next to each other."""
    by_key: dict[str, set[str]] = {}
    seen_columns = {"__key__", "__url__", *file.partition}
    for key, group in groupby(_read_members(file, start.offset), lambda member: member.key):
        members = list(group)
        columns = {member.column for member in members}
        # A key may come again for another sample, which then has the same kinds of files.
        if key in by_key and by_key[key].isdisjoint(columns):
            raise file.error(
                f"the files of sample {key!r} are not next to each other, so each would be a row. "
                "Write it again with tar --sort=name."
            )
        by_key[key] = columns
        seen_columns |= columns
        yield members
    wanted = _wanted_columns(file) or ()
    if (
        by_key
        and not start.row
        and (missing := [name for name in wanted if name not in seen_columns])
    ):
        raise file.error(
            f"load.columns names {join_names(missing)}, but it has "
            f"{join_names(sorted(seen_columns))}."
        )


def _read_members(file: DataFile, offset: int) -> Iterator[_Member]:
    """Yield the files in a tar shard from an offset on, without hidden ones."""
    from datasets.packaged_modules.webdataset.webdataset import base_plus_ext

    options, nameless = file.options(ColumnarOptions), []
    last_key, size, wanted, keys = None, 0, _wanted_columns(file), set[str]()
    with file.open(offset) as stream:
        tar: Any = tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header, encoding="utf-8")
        while (header := tar.next()) is not None:
            tar.members.clear()
            if header.isdir() or _HIDDEN.search(header.name):
                continue
            key, column = base_plus_ext(header.name)
            if key is None:
                nameless += [] if _NOTICE.search(header.name) else [header.name]
                continue
            column = column.lower()
            is_read = header.isreg() and column in (wanted or [column])
            if key != last_key:
                last_key, size = key, 0
                keys.add(key)
            content, room = None, options.max_row_bytes - size
            if is_read:
                content = tar.extractfile(header).read() if header.size <= room else b""
                size += max(header.size, _count_unpacked_bytes(column, content, room))
            if size > options.max_row_bytes:
                raise file.error(
                    f"sample {key!r} is larger than {options.max_row_bytes:,} bytes. Leave a file "
                    "of it out of load.columns, or raise load.max_row_bytes."
                )
            yield _Member(key, column, offset + header.offset, header.size, content)
        while rest := tar.fileobj.read(CHUNK_BYTES):
            if rest.strip(b"\0"):
                raise file.error(
                    "goes on after its end mark, so rows would be lost. If it is not damaged, join "
                    "shards with tar --concatenate and not with cat."
                )
    if lost := [name for name in nameless if name in keys]:
        raise file.error(
            f"has {join_names(lost, 4)} with no extension, so its sample would lack that file. "
            "Write the shard with an extension on every file."
        )
    if nameless:
        warn(
            f"{file.where}: {file.name}: WebDataset makes no sample of {join_names(nameless, 4)}, "
            "with no extension."
        )


def _count_unpacked_bytes(column: str, content: bytes, most: int) -> int:
    """Return the size of a compressed member once unpacked, counting until it passes `most`."""
    suffix, count = "." + column.rpartition(".")[2], 0
    # A member that cannot be unpacked is reported when its sample is decoded.
    with suppress(Exception):
        if suffix == ".npz":
            return sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(content)).infolist())
        if suffix in compression.SUFFIXES and (codec := compression.find_codec(content, suffix)):
            stream = compression.decompress(io.BytesIO(content), codec)
            while count <= most and (block := stream.read(CHUNK_BYTES)):
                count += len(block)
    return count


def _decode_sample(
    file: DataFile, number: int, members: list[_Member], columns: list[str] | None, whole: bool
) -> Any:
    """Return the row that one sample's files make, or a bad row."""
    key, wanted = members[0].key, [m for m in members if m.column in (columns or [m.column])]

    def error(problem: str) -> SamplingError:
        return file.error(f"row {number}, sample {key!r}, {problem}")

    if links := [member.column for member in wanted if member.content is None]:
        fix = "Write the shard with tar --dereference --hard-dereference."
        return file.bad_row(error(f"has a link for its {join_names(links)}. {fix}"))
    if len({member.column for member in wanted}) < len(wanted):
        return file.bad_row(error("has two files of one name. Give each sample a key of its own."))
    files = ((f"{key}.{member.column}", io.BytesIO(member.content or b"")) for member in wanted)
    try:
        reader, media = _load_reader()
        row: dict[str, Any] = next(reader._get_pipeline_from_tar(shard_name(file), files), {})
        for column, value in row.items():
            if isinstance(value, bytes) and (kind := media.get(column.split(".")[-1].lower())):
                row[column] = (EncodedMedia if whole else decode_media)(kind, value)
    except (ImportError, MemoryError) as reason:
        fix = "Install what is missing, or leave that file out of load.columns."
        raise error(f"cannot be decoded here ({describe_cause(reason)}). {fix}") from safe_cause(
            reason
        )
    except Exception as reason:
        return file.bad_row(
            error(f"cannot be decoded ({describe_cause(reason)}). Mend or remove it.")
        )
    own = {column: value for column, value in row.items() if column not in ("__key__", "__url__")}
    return own | {"__key__": key, "__url__": shard_name(file)}


def _fill_columns(rows: list[Any], columns: list[str] | None) -> list[Any]:
    """Give every row the named columns, or else those of all rows, with None for a missing file."""
    keys = columns or dict.fromkeys(key for r in rows if type(r) is not BadRow for key in r)
    return [row if type(row) is BadRow else {key: row.get(key) for key in keys} for row in rows]
