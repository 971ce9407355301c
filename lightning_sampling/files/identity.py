"""What tells the cache that files are still the ones that it has read."""

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.storage.fingerprint import fingerprint


def files_identity(files: list[DataFile]) -> str:
    access = ("storage_options", "retries")
    given = files[0].load.items()
    load = sorted((key, value) for key, value in given if key not in access and value is not None)
    return fingerprint(load, [(file.path, file.size, file.version) for file in files])
