"""The paths that `datasets` opens: saved datasets, Hub names, and folders by a config.

Under `on_demand`, `datasets` only says which Parquet files a name stands for, and we read those.
"""

import os
import pickle
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.util import register_after_fork
from typing import Any, NamedTuple

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.config.options import Options
from lightning_sampling.config.reading import FORMATS_WITHOUT_BLOCKS, Reading
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, describe_cause, join_names, safe_cause
from lightning_sampling.files import paths
from lightning_sampling.files.data_file import DataFile, redact_path
from lightning_sampling.files.hub import Repository
from lightning_sampling.files.remote import call_with_retries
from lightning_sampling.sources.classes import Classes, classes_in_features

FILE_SELECTORS = ("name", "data_dir", "data_files")
"""The options of `load` that decide which files `datasets` reads."""
_BUILDER_OPTIONS = (*FILE_SELECTORS, "revision", "token", "storage_options", "cache_dir")
"""The options of `load` that `datasets` needs to find those files."""
_READER_OPTIONS = ("columns", "retries", "max_row_bytes")
"""The options of `load` that our Parquet reader takes."""


def load_saved(source: SourceConfig, path: str) -> Any:
    """Return the `Dataset` or `DatasetDict` that `save_to_disk` wrote to a folder."""
    import datasets

    Options(source.load, f"{source.where}.load", ["storage_options"])
    try:
        return datasets.load_from_disk(os.path.expanduser(path), **source.load)
    except Exception as error:
        raise SamplingError(
            f"{source.where}.path: the saved dataset {path} cannot be opened "
            f"({describe_cause(error)}). Save it again."
        ) from safe_cause(error)


def load_by_name(source: SourceConfig, path: str, **options: Any) -> Any:
    """Return what `datasets.load_dataset` makes of a Hub name or a local folder."""
    import datasets

    if "split" in source.load or "streaming" in source.load:
        raise SamplingError(
            f"{source.where}.load: {dict(source.load)} sets split or streaming. Put those on "
            "the source itself."
        )
    with _explain_load_errors(source, path):
        return datasets.load_dataset(
            path, streaming=bool(source.streaming), **source.load, **options
        )


def load_splits(source: SourceConfig, path: str) -> Mapping[str, Any]:
    """Return the splits of a Hub name or a local folder.

    `load_dataset` calls the Hub's API even if it has all the data, so a Hub name's Arrow files are
    remembered for each commit, and opened directly.
    """
    import datasets

    if not (repository := _find_repository(source, path)):
        return dict(load_by_name(source, path))
    pinned = replace(source, load={**source.load, "revision": repository.revision})
    if source.streaming:
        return _load_streams(pinned, path, repository)

    def list_files() -> dict[str, list[str]]:
        splits = load_by_name(pinned, path).items()
        return {str(name): [file["filename"] for file in own.cache_files] for name, own in splits}

    files = repository.recall("tables", _load_key(source), list_files)
    if not (files and all(own and all(map(os.path.isfile, own)) for own in files.values())):
        return dict(load_by_name(pinned, path))
    return {
        name: datasets.concatenate_datasets(list(map(datasets.Dataset.from_file, own)))
        for name, own in files.items()
    }


def _load_streams(source: SourceConfig, path: str, repository: Repository) -> Mapping[str, Any]:
    """Return the streamed splits of a Hub name, which one process resolves for all.

    A stream's pickle holds the listing of its files, and loading it spares a process those calls.
    """

    def resolve() -> bytes:
        return pickle.dumps(dict(load_by_name(source, path)))

    # The pickle would hold a token that is given here, which must not go through the ranks' store.
    has_secret = source.load.get("token") or source.load.get("storage_options")
    pickled = resolve() if has_secret else repository.share(_load_key(source), resolve)
    splits: Mapping[str, Any] = pickle.loads(pickled)
    for stream in splits.values():
        register_after_fork(stream, lambda _: pickle.loads(pickled))
    return splits


def _find_repository(source: SourceConfig, path: str) -> Repository | None:
    """Return the repository of a Hub name at its present commit, or None if the Hub gives none."""
    import datasets

    if os.path.exists(path) or "/" not in path:
        return None
    access = {"endpoint": datasets.config.HF_ENDPOINT, "token": source.load.get("token")}
    given = Repository.parse(f"hf://datasets/{path}", access)
    given = replace(given, revision=str(source.load.get("revision") or given.revision))
    # `datasets` may have the data all the same, and otherwise explains what is wrong.
    with suppress(Exception):
        return call_with_retries(lambda: given.at_commit(source.heads), f"{source.where}.path", 1)
    return None


def _load_key(source: SourceConfig) -> str:
    import datasets

    load = sorted((k, v) for k, v in source.load.items() if k not in ("token", "storage_options"))
    return fingerprint(load, datasets.__version__, str(datasets.config.HF_DATASETS_CACHE))


class ParquetDataset(NamedTuple):
    """A Hub name or a local folder, resolved to the Parquet files that `datasets` would read."""

    urls: dict[str, list[str]]
    """The files of each split, in the order in which `datasets` numbers their rows."""
    load: Mapping[str, Any]
    """The `load` options with which our reader opens those files."""
    classes: Classes
    """The classes that the dataset card names."""


def resolve_parquet_dataset(source: SourceConfig, path: str) -> ParquetDataset:
    """Ask `datasets` for the files of a Hub name or a local folder, without downloading any."""
    Options(source.load, f"{source.where}.load", [*_BUILDER_OPTIONS, *_READER_OPTIONS])
    given = {key: value for key, value in source.load.items() if value is not None}
    if repository := _find_repository(source, path):
        ask = partial(_ask_builder, source, path, given | {"revision": repository.revision})
        urls, columns, classes = repository.recall("files", _load_key(source), ask)
    else:
        urls, columns, classes = _ask_builder(source, path, given)
    load = {"format": "parquet", "columns": columns}
    load |= {key: given[key] for key in (*_READER_OPTIONS, "storage_options") if key in given}
    wanted = load["columns"]
    classes = {at: names for at, names in classes.items() if not wanted or at[0] in wanted}
    return ParquetDataset(urls, load, classes)


def _ask_builder(
    source: SourceConfig, path: str, given: Mapping[str, Any]
) -> tuple[dict[str, list[str]], Any, Classes]:
    """Return the Parquet files of each split, the columns to read and the classes."""
    import datasets

    with _explain_load_errors(source, path):
        arguments = {key: given[key] for key in _BUILDER_OPTIONS if key in given}
        builder = datasets.load_dataset_builder(path, **arguments)
    if builder.name != "parquet":
        subject = f"{source.where}.path: {path}, whose format is {builder.name},"
        raise FORMATS_WITHOUT_BLOCKS.error(Reading.ON_DEMAND, subject)
    if builder.config.filters is not None:
        raise SamplingError(
            f"{source.where}.path: the dataset card of {path} filters its rows, which needs a pass "
            "over all of them. Remove on_demand, or use streaming: true in its place."
        )
    urls = {str(name): list(map(str, files)) for name, files in builder.config.data_files.items()}
    return urls, builder.config.columns, classes_in_features(builder.info.features)


def list_parquet_files(source: SourceConfig, dataset: ParquetDataset, split: str) -> list[DataFile]:
    """Return the files of one split, with their sizes and versions."""
    import datasets

    urls, load = dataset.urls[split], dataset.load
    if all(url.startswith("hf://") for url in urls):
        given = load.get("storage_options", {})
        access = {"endpoint": datasets.config.HF_ENDPOINT, "token": source.load.get("token")}
        load = {**load, "storage_options": {**access, **given.get("hf", given)}}
        # One listing of the split's folder, since a request for each file would exceed the Hub's
        # rate limit.
        names = [url.removeprefix("hf://") for url in urls]
        folder = posixpath.commonpath(map(posixpath.dirname, names))
        found = paths.find_files(replace(source, load=load), [f"hf://{folder}/**"], [])
        listed = {entry.file.path: entry.file for entry in found}
        if missing := [name for name in names if name not in listed]:
            raise SamplingError(
                f"{source.where}.path: the Hub does not list "
                f"{join_names(map(redact_path, missing), 3)}. Name the files, as in hf://datasets/lab/corpus/data/*.parquet."
            )
        files = [listed[name] for name in names]
    else:
        files = [entry.file for entry in paths.find_files(replace(source, load=load), urls, [])]
    # Unlike our own listing, `datasets` makes no column of a folder's name such as `lang=en`.
    return [replace(file, partition={}) for file in files]


def local_files_by_split(source: SourceConfig, folder: str) -> dict[str, list[str]]:
    """Return the files that `datasets` reads of a local folder. It finds them by its own rules."""
    import datasets

    selectors = {key: source.load[key] for key in FILE_SELECTORS if key in source.load}
    listed = datasets.load_dataset_builder(folder, **selectors).config.data_files or {}
    return {str(name): list(filter(os.path.isfile, files)) for name, files in listed.items()}


@contextmanager
def _explain_load_errors(source: SourceConfig, path: str) -> Iterator[None]:
    """Turn whatever `datasets` raises into an error that names the source and a fix."""
    try:
        yield
    except Exception as error:
        if isinstance(missing := error.__cause__ or error, ImportError):
            raise SamplingError(
                f"{source.where}.path: {path} needs a package that is not installed "
                f"({describe_cause(missing)}). Install it."
            ) from safe_cause(error)
        what = "" if os.path.exists(path) else "does not exist as a file or folder, and "
        raise SamplingError(
            f"{source.where}.path: {path} {what}could not be loaded as a Hugging Face dataset "
            f"({describe_cause(error)}). Check the spelling and load; write a local path as "
            f"./{path}."
        ) from safe_cause(error)
