"""Find the index, mask and metadata files that lie beside a token file."""

import os
import threading
from dataclasses import replace

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.remote import find_error_response, is_web
from lightning_sampling.files.remote_listing import list_remote


class Companions:
    """Looks up the companions of one source's token files, local or remote."""

    def __init__(self, source: SourceConfig) -> None:
        self._source, self._lock = source, threading.Lock()
        self._folders: dict[tuple[str, str], dict[str, DataFile]] = {}

    def __call__(self, file: DataFile, suffix: str) -> DataFile | None:
        """Return the file that has `suffix` in place of this file's extension, if it exists."""
        load = {**file.load, "format": "tokens"}
        path = replace_suffix(file.path, file.suffix, suffix)
        if file.url is None:
            return DataFile.local(file.where, load, path) if os.path.isfile(path) else None
        folder, _, name = file.path.rpartition("/")
        # A user who names each file may have no permission to list their folder.
        if is_web(file.url) or file.url.partition("::")[0].endswith(name):
            found = self._look_up(file.url, path)
        else:
            found = self._list_folder(file.url, folder).get(path)
        return found and replace(found, load=load)

    def _list_folder(self, url: str, folder: str) -> dict[str, DataFile]:
        """List a folder once, since a request for each file and rank would pass a rate limit."""
        with self._lock:
            if (url, folder) not in self._folders:
                files = list_remote(self._source, url, at=folder, depth=1).files
                self._folders[url, folder] = {file.path: file for file in files}
            return self._folders[url, folder]

    def _look_up(self, url: str, path: str) -> DataFile | None:
        try:
            files = list_remote(self._source, path if is_web(url) else url, at=path).files
            return files[0] if files else None
        except SamplingError as error:
            # A signature is for one file, so the server may refuse to say.
            answer = find_error_response(error.__cause__)
            if "does not exist" in str(error) or (answer and answer.status in (401, 403, 404, 410)):
                return None
            raise


def replace_suffix(path: str, old: str, new: str) -> str:
    """Return a path with `new` in place of its extension `old` and any compression's after it."""
    return path[: path.lower().rfind(old)] + new
