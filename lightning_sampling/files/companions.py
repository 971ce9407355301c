"""The index, mask and metadata that lie beside a token file."""

import os
import threading
from dataclasses import replace

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.remote import answer_in
from lightning_sampling.files.remote_listing import list_remote
from lightning_sampling.files.web import is_web


class Companions:
    """Gives the file that has another extension in place of a file's own, if there is one."""

    def __init__(self, source: SourceConfig) -> None:
        self._source, self._lock = source, threading.Lock()
        self._folders: dict[tuple[str, str], dict[str, DataFile]] = {}

    def __call__(self, file: DataFile, suffix: str) -> DataFile | None:
        load, path = {**file.load, "format": "tokens"}, other_name(file.path, file.suffix, suffix)
        if file.url is None:
            return DataFile.local(file.where, load, path) if os.path.isfile(path) else None
        folder, _, name = file.path.rpartition("/")
        # One who names each file may have no right to list them.
        if is_web(file.url) or file.url.partition("::")[0].endswith(name):
            found = self._asked_for(file.url, path)
        else:
            found = self._listed(file.url, folder).get(path)
        return found and replace(found, load=load)

    def _listed(self, url: str, folder: str) -> dict[str, DataFile]:
        """Once. A request for each file from each rank would pass any store's rate limit."""
        with self._lock:
            if (url, folder) not in self._folders:
                files = list_remote(self._source, url, at=folder, depth=1).files
                self._folders[url, folder] = {file.path: file for file in files}
            return self._folders[url, folder]

    def _asked_for(self, url: str, path: str) -> DataFile | None:
        try:
            files = list_remote(self._source, path if is_web(url) else url, at=path).files
            return files[0] if files else None
        except SamplingError as error:
            # A signature is for one file, so the server may refuse to say.
            answer = answer_in(error.__cause__)
            if "does not exist" in str(error) or (answer and answer.status in (401, 403, 404, 410)):
                return None
            raise


def other_name(path: str, old: str, new: str) -> str:
    return path[: path.lower().rfind(old)] + new
