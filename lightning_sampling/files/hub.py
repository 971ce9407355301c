"""List and read the files of a Hugging Face Hub repository, within the Hub's quota of API calls.

The quota holds for all ranks together. So a job asks once for a branch's commit, and lists each
folder once. What a commit holds never changes, so listings are cached, and reading a file is no
API call. `HfFileSystem` is not used, since it repeats its calls in every thread and has no timeout.

>>> repository = Repository.parse("hf://datasets/lab/corpus@v2/data/*.parquet", {})
>>> repository.spelling, repository.name, repository.revision
('datasets/lab/corpus@v2', 'lab/corpus', 'v2')
"""

import functools
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)

from lightning_sampling.cache.entries import CacheError, cached_value
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.folders import cache_root, make_private_folder
from lightning_sampling.cache.progress import is_first_rank
from lightning_sampling.cache.values import from_json, to_json
from lightning_sampling.cache.versions import FileVersion
from lightning_sampling.files.raw import NoRangesError
from lightning_sampling.files.remote import READ_TIMEOUT, RemoteFile, find_error_response
from lightning_sampling.rank_store import RankStore, is_distributed

Infos = dict[str, dict[str, Any]]
"""The details of files and folders by path, in the form that fsspec gives them."""

_URL = re.compile(
    r"hf://(?!buckets/)(?P<spelling>(?P<kind>datasets/|spaces/)?(?P<name>[^/@]+(/[^/@]+)?)"
    r"(@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?)(/(?!.*::).*)?",
    re.S,
)
_COMMIT = re.compile("[0-9a-f]{40}")
_SAME_JOB_SECONDS = 600
"""A rank with no process group yet takes a commit that is this fresh for the first rank's."""
_LONGEST_SHARED_CALL = 1800.0

_lock = threading.RLock()


class OfflineError(ValueError):
    """The Hub is needed, but `HF_HUB_OFFLINE` is set."""


def is_in_repository(url: str) -> bool:
    return bool(_URL.fullmatch(url))


@dataclass(frozen=True)
class Repository:
    """A repository at one revision."""

    spelling: str
    """The start of its files' paths, as the user wrote it."""
    kind: str
    """`datasets/`, `spaces/`, or nothing for a model."""
    name: str
    revision: str
    endpoint: str
    token: Any = field(repr=False)

    @classmethod
    def parse(cls, url: str, storage_options: Mapping[str, Any]) -> "Repository":
        match, given = _URL.fullmatch(url), storage_options.get("hf", storage_options)
        assert match is not None
        revision = unquote(match["revision"] or "main")
        endpoint = given.get("endpoint") or constants.ENDPOINT
        kind = match["kind"] or ""
        return cls(match["spelling"], kind, match["name"], revision, endpoint, given.get("token"))

    def at_commit(self, heads: dict[str, str], earlier: str | None = None) -> "Repository":
        """Return the repository at the commit `earlier`, or at its head if there is none such.

        `heads` remembers the commits of branches.
        """
        with _lock:
            if earlier and (pinned := replace(self, revision=earlier))._exists():
                return pinned
            if not _COMMIT.fullmatch(self.revision) and self._key not in heads:
                heads[self._key] = self._find_head()
        return replace(self, revision=heads.get(self._key, self.revision))

    def list_folder(self, folder: str, *, is_deep: bool) -> Infos:
        """Return what a folder holds at this commit, by its path in the repository."""
        with _lock:
            return _recall_folder(self, folder, is_deep, cache_root())

    def fetch_folder(self, folder: str, is_deep: bool) -> list[list[Any]]:
        """Ask for the path, type, size and version of all that a folder holds."""
        url = (
            f"{self._api}/tree/{self.revision}{quote(folder and f'/{folder}')}?recursive={is_deep}"
        )
        found: list[list[Any]] = []
        while url:
            try:
                response = self.get(url)
            except Exception as error:
                answer = find_error_response(error)
                if answer and answer.headers.get("X-Error-Code") == "EntryNotFound":
                    return []
                raise
            found += ([e["path"], e["type"], e.get("size"), e["oid"]] for e in response.json())
            url = response.links.get("next", {}).get("url")
        return found

    def get(self, url: str, **headers: str) -> Any:
        """Return the Hub's answer to a request, or raise its error."""
        if constants.HF_HUB_OFFLINE:
            raise OfflineError("HF_HUB_OFFLINE is set, and the cache lacks it")
        headers |= build_hf_headers(token=self.token)
        response = get_session().get(url, headers=headers, timeout=READ_TIMEOUT)
        hf_raise_for_status(response)
        return response

    def share(self, purpose: str, compute: Callable[[], Any]) -> Any:
        """Return a value that takes API calls, and that one rank computes for all."""
        if not is_distributed():
            return compute()
        store = RankStore(f"hub/{fingerprint(self._key, purpose)}")
        return from_json(store.compute_once(lambda: to_json(compute()), _LONGEST_SHARED_CALL))

    def recall(self, kind: str, purpose: str, compute: Callable[[], Any]) -> Any:
        """Return a value that is fixed for this commit: from the cache, or else by `share`."""
        share = functools.partial(self.share, f"{kind} {purpose}", compute)
        with suppress(CacheError):
            return cached_value(
                f"hf://{self.spelling}", kind, fingerprint(self._key, purpose), share
            )
        return share()

    @property
    def _key(self) -> str:
        return fingerprint(self._api, self.revision)

    @property
    def _api(self) -> str:
        return f"{self.endpoint}/api/{self.kind or 'models/'}{self.name}"

    def _fetch_commit(self) -> str:
        url = f"{self._api}/revision/{quote(self.revision, safe='')}?expand=sha"
        return str(self.get(url).json()["sha"])

    def _exists(self) -> bool:
        """Return whether the Hub has this commit. A squash of the history removes commits."""
        try:
            return constants.HF_HUB_OFFLINE or bool(self.share("commit", self._fetch_commit))
        except Exception as error:
            if (answer := find_error_response(error)) and answer.status == 404:
                return False
            raise

    def _find_head(self) -> str:
        """Return the branch's commit, and note it for other ranks and for offline runs."""
        note = cache_root() / "heads" / self._key
        with suppress(OSError):
            is_follower = not (is_first_rank() or is_distributed())
            is_fresh = time.time() - note.stat().st_mtime < _SAME_JOB_SECONDS
            if constants.HF_HUB_OFFLINE or (is_follower and is_fresh):
                return note.read_text()
        commit = str(self.share("commit", self._fetch_commit))
        with suppress(OSError):
            make_private_folder(note.parent)
            (draft := note.with_name(uuid.uuid4().hex)).write_text(commit)
            draft.replace(note)
        return commit


@functools.lru_cache(8)
def _recall_folder(repository: Repository, folder: str, is_deep: bool, cache: object) -> Infos:
    """Return a listing, kept in memory since each name of a range asks for it."""
    fetch = functools.partial(repository.fetch_folder, folder, is_deep)
    return {
        path: {"type": kind, "size": size, "blob_id": version}
        for path, kind, size, version in repository.recall("listing", f"{is_deep} {folder}", fetch)
    }


class HubFile(RemoteFile):
    """A file at a commit. It cannot change, so its version is not checked."""

    def __init__(
        self, repository: Repository, path: str, version: FileVersion, label: str, retries: int
    ) -> None:
        """`path` is the file's path in a repository that is at a commit."""
        super().__init__(None, path, version, label, retries)
        self._repository = repository

    def _fetch(self, wanted: int) -> bytes:
        repository, start = self._repository, self._position
        url = f"{repository.endpoint}/{repository.kind}{repository.name}/resolve"
        headers = {"Range": f"bytes={start}-{start + wanted - 1}", "Accept-Encoding": "identity"}
        response = repository.get(f"{url}/{repository.revision}/{quote(self._path)}", **headers)
        if response.status_code == 206 or wanted == self._size:
            return bytes(response.content)
        if not self.may_download:
            raise NoRangesError
        return bytes(response.content[start : start + wanted])

    def _disconnect(self) -> None:
        pass
