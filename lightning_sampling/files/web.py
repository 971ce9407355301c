"""Read files over HTTP.

fsspec keeps the session and the user's options, but the requests are made here. Its own files hide
a reply's headers, which tell the version, and respell a query, which breaks its signature.
"""

import asyncio
import re
import tempfile
from contextlib import suppress
from typing import IO, Any
from urllib.parse import quote, urlsplit

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from lightning_sampling.files.raw import FileChangedError, NoRangesError
from lightning_sampling.files.remote import READ_TIMEOUT, RemoteFile, call_with_retries

_BLOCK = 1 << 20
_BUSY_STATUSES = 429, 503


def _parse_verbatim(url: str) -> URL:
    """Return a URL in which only the characters that cannot be sent as they are get quoted."""

    def quote_unsafe(text: str) -> str:
        text = re.sub("%(?![0-9a-fA-F]{2})", "%25", text)
        return quote(text, safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")

    parts, host = urlsplit(url), urlsplit(str(URL(url))).netloc
    parts = parts._replace(
        netloc=host, path=quote_unsafe(parts.path), query=quote_unsafe(parts.query)
    )
    return URL(parts.geturl(), encoded=True)


class _VerbatimRequest(aiohttp.ClientRequest):
    """Keeps a redirect's target as it is, since that is often signed and may hold a bare space."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        super().__init__(method, _parse_verbatim(str(url)), **options)


async def make_session(**options: Any) -> aiohttp.ClientSession:
    """Return a session that lets any number of downloads stay open for a whole epoch."""
    defaults: dict[str, Any] = {
        "connector": options.get("connector") or aiohttp.TCPConnector(limit=0),
        "timeout": aiohttp.ClientTimeout(sock_connect=READ_TIMEOUT, sock_read=READ_TIMEOUT),
        "trust_env": True,  # This obeys HTTP_PROXY and NO_PROXY.
        "request_class": _VerbatimRequest,
        "requote_redirect_url": False,
    }
    return aiohttp.ClientSession(**defaults | options)


async def _request(fs: Any, method: str, url: str, **headers: str) -> aiohttp.ClientResponse:
    # Sizes and ranges count the bytes as sent, so the server must not compress them on the way.
    given = (fs.kwargs.get("headers") or {}).items()
    headers |= {name: value for name, value in given if name.lower() != "accept-encoding"}
    options = {**fs.kwargs, "headers": {**headers, "Accept-Encoding": "identity"}}
    session: aiohttp.ClientSession = await fs.set_session()
    target = _parse_verbatim(url) if "?" in url else fs.encode_url(url)
    response = await session.request(method, target, **options)
    response.raise_for_status()
    return response


def _is_transfer_compressed(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "") not in ("", "identity")


def _file_size(response: aiohttp.ClientResponse) -> int | None:
    length = "" if response.status == 206 else response.headers.get("Content-Length", "")
    size = response.headers.get("Content-Range", length).rpartition("/")[2]
    return int(size) if size.isdigit() and not _is_transfer_compressed(response) else None


def fetch_web_info(fs: Any, url: str) -> dict[str, Any]:
    """Return a file's size and version headers, by HEAD or, where that fails, by GET."""

    async def ask(method: str) -> dict[str, Any]:
        async with await _request(fs, method, url) as response:
            versions = {key: response.headers.get(key) for key in ("ETag", "Last-Modified")}
            return {"size": _file_size(response), **versions}

    try:
        if (info := sync(fs.loop, ask, "HEAD"))["size"]:
            return info  # type: ignore[no-any-return]
    except aiohttp.ClientError as error:
        # A signature often holds only for GET.
        if getattr(error, "status", None) in _BUSY_STATUSES:
            raise
    return sync(fs.loop, ask, "GET")  # type: ignore[no-any-return]


async def _read_body(response: aiohttp.ClientResponse, wanted: int) -> bytes:
    try:
        return await response.content.readexactly(wanted)
    except asyncio.IncompleteReadError as end:
        return end.partial


class WebFile(RemoteFile):
    """A file that is read by ranges, or as one download if its server sends no ranges."""

    _has_ranges = True
    _reads_out_of_order = False
    """Whether the reader has asked for the size, as those of Parquet and zip do."""
    _download: aiohttp.ClientResponse | None = None
    _downloaded = 0
    _copy: IO[bytes] | None = None

    def close(self) -> None:
        if self._copy:
            self._copy.close()
        super().close()

    @property
    def size(self) -> int:
        self._reads_out_of_order = True
        if self._size is None:
            self._size = call_with_retries(self._download_copy, self._label, self._retries).seek(
                0, 2
            )
            self._has_ranges = False
        return self._size

    def _fetch(self, wanted: int) -> bytes:
        if self._has_ranges and self._size is not None:
            data: bytes | None = sync(self._fs.loop, self._fetch_range, wanted)
            if data is not None:
                return data
            self._has_ranges = False
        if not self.may_download:
            raise NoRangesError
        if self._reads_out_of_order:
            copy = self._download_copy()
            copy.seek(self._position)
            return copy.read(wanted)
        return self._read_download_at(self._position, wanted)

    async def _get(self, **headers: str) -> aiohttp.ClientResponse:
        try:
            response = await _request(self._fs, "GET", self._path, **headers)
        except aiohttp.ClientResponseError as error:
            if error.status == 416:
                raise FileChangedError("it is shorter") from None
            raise
        try:
            self._check_reply(_file_size(response), response.headers)
        except FileChangedError:
            response.close()
            raise
        return response

    async def _fetch_range(self, wanted: int) -> bytes | None:
        """Return the next bytes, or None if the server answers with something other than those."""
        start = self._position
        async with await self._get(Range=f"bytes={start}-{start + wanted - 1}") as response:
            given = re.search(r"(\d+)-", response.headers.get("Content-Range", ""))
            is_range = int(given[1]) == start if given else response.status == 206
            if (is_range or wanted == self._size) and not _is_transfer_compressed(response):
                return await _read_body(response, wanted)
            return None

    def _read_download_at(self, start: int, wanted: int) -> bytes:
        if self._download is None or self._downloaded > start:
            self._disconnect()
            self._download, self._downloaded = sync(self._fs.loop, self._get), 0
        while (gap := start - self._downloaded) > 0:
            if not self._read_download(min(gap, _BLOCK)):
                raise ConnectionError("the reply ended early")
        return self._read_download(wanted)

    def _read_download(self, wanted: int) -> bytes:
        data: bytes = sync(self._fs.loop, _read_body, self._download, wanted)
        self._downloaded += len(data)
        return data

    def _download_copy(self) -> IO[bytes]:
        """Return a temporary copy, since each seek backwards would otherwise download it again."""
        if self._copy is None:
            copy = tempfile.TemporaryFile()
            try:
                while data := self._read_download_at(copy.tell(), _BLOCK):
                    copy.write(data)
                if copy.tell() < (self._size or 0):
                    raise ConnectionError("the reply ended early")
            except BaseException:
                self._disconnect()
                copy.close()
                raise
            self._copy = copy
        return self._copy

    def _disconnect(self) -> None:
        download, self._download = self._download, None
        if download is not None:
            # This does not wait, since at exit or in a forked process the loop is not running.
            with suppress(RuntimeError):
                self._fs.loop.call_soon_threadsafe(download.close)
