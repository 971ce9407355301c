"""Find out which splits a source's `path` or `dataset` holds, and how to open each.

A `dataset` is an object, a `_target_` config or a mapping of those. A `path` names files, which our
own readers open, a folder of media (`media.py`), or something that Hugging Face `datasets` opens
(`hugging_face.py`).
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from torch.utils.data import ConcatDataset, Subset

from lightning_sampling.cache.shards import ShardRunner
from lightning_sampling.config.datasets import (
    check_dataset,
    has_columns,
    is_frame,
    is_instance_of,
    is_series,
    is_split_mapping,
    is_stream,
)
from lightning_sampling.config.module import Config
from lightning_sampling.config.options import is_target
from lightning_sampling.config.reading import FORMATS_WITHOUT_BLOCKS, TOKEN_FILES, Reading
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.files import paths
from lightning_sampling.files.companions import Companions
from lightning_sampling.files.convert import count_rows, read_files
from lightning_sampling.files.data_file import DataFile, redact_path
from lightning_sampling.files.formats import check_load_options, format_of
from lightning_sampling.files.formats.token_layouts import HeaderReader
from lightning_sampling.files.formats.tokens import find_layouts, open_tokens
from lightning_sampling.files.local_listing import identify_file
from lightning_sampling.files.media_folders import is_media_folder, is_metadata
from lightning_sampling.files.paths import FoundFile
from lightning_sampling.files.split_names import SPLIT_OF, group_by_split
from lightning_sampling.files.stream_types import settle_stream_types
from lightning_sampling.mixture.file_classes import classes_in_files
from lightning_sampling.mixture.hugging_face import (
    FILE_SELECTORS,
    list_parquet_files,
    load_saved,
    load_splits,
    local_files_by_split,
    resolve_parquet_dataset,
)
from lightning_sampling.mixture.media import open_media_folder
from lightning_sampling.mixture.on_demand import open_token_blocks
from lightning_sampling.mixture.overlap import Extent
from lightning_sampling.mixture.row_ranges import (
    identify_object,
    ranges_of_dataset,
    ranges_of_files,
    ranges_of_folder,
    ranges_of_object,
)
from lightning_sampling.mixture.split import SizedSplit, Split, StreamedSplit
from lightning_sampling.on_demand.headers import RangedHeaderReader
from lightning_sampling.on_demand.parquet import ParquetRows
from lightning_sampling.order.integers import make_key
from lightning_sampling.sources.classes import Classes, find_classes
from lightning_sampling.sources.datasets import DatasetRows, HuggingFaceRows, fully_used_files
from lightning_sampling.sources.functions import build
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.stored_rows import PLAIN_CONTAINERS
from lightning_sampling.sources.tables import TableRows
from lightning_sampling.streams.shards import FileShard, iterable_shards

if TYPE_CHECKING:
    import datasets

Openers = dict[str, Callable[[], Split]]
"""For each split's name, a function that opens the split."""

_ROWS_CROSS_DOCUMENTS = (
    "Rows run across documents, which so see each other. load.documents: true keeps them apart."
)


class Contents:
    """The splits that one source holds. Our readers open a split only when its opener is called."""

    def __init__(self, source: SourceConfig, config: Config, runner: ShardRunner) -> None:
        self._source, self._config, self._runner = source, config, runner
        self.folder_splits: dict[str, list[FoundFile]] = {}
        """The files of a folder, by the split that their names say."""
        self.opened_places: set[str] = set()
        """The `FoundFile.place` of each file that our readers have opened."""
        self.unread: list[str] = []
        """The names of the files that were found and passed over."""
        self.notes: list[str] = []
        """What the preview is to say about the data."""
        self.loaded_by_name: str | None = None
        """The Hub name or folder whose splits `datasets` has defined, if any."""
        self.tables: dict[str, datasets.Dataset] = {}
        """The splits of such a name, or of a folder of media. Their slices count from 0."""
        if source.path is None:
            self.openers = self._dataset_openers(source.dataset, f"{source.where}.dataset")
        elif isinstance(source.path, Mapping):
            self.openers = {
                name: partial(self._open_mapped_split, name, given)
                for name, given in source.path.items()
            }
        else:
            self.openers = self._path_openers(paths.expand_braces(source, source.path))

    def open_dataset(
        self, dataset: Any, *, is_by_name: bool = False, files: Sequence[str] = (), where: str = ""
    ) -> Split:
        """Return a table, a dataset or an iterable as a split.

        `is_by_name` says that it is straight from `load_dataset`, so its metadata has its length.
        `files` are the local files that it is known to read.
        """
        source, classes = self._source, partial(find_classes, dataset)
        if is_frame(dataset) or is_series(dataset) or has_columns(dataset):
            return SizedSplit(TableRows(where or source.where, dataset), is_table=is_frame(dataset))
        if is_instance_of(dataset, "datasets.Dataset"):
            table = HuggingFaceRows(source.where, dataset)
            is_custom = dataset.format["type"] == "custom"
            return SizedSplit(table, is_table=True, is_custom=is_custom, classes=classes)
        if not is_stream(dataset):
            is_custom = type(dataset) not in PLAIN_CONTAINERS
            rows = DatasetRows(f"{source.where}.dataset", dataset, is_custom)
            return SizedSplit(rows, is_table=False, is_custom=is_custom, classes=classes)
        seed = make_key(self._config.split_seed, "iterable", source.name)
        parts = iterable_shards(
            source.where, dataset, seed, bool(source.self_sharding), list(files)
        )
        size = len(dataset) if hasattr(dataset, "__len__") and not source.self_sharding else None
        if is_by_name and (info := (dataset.info.splits or {}).get(str(dataset.split))):
            size = info.num_examples or None
        is_table = is_instance_of(dataset, "datasets.IterableDataset")
        return StreamedSplit(parts, partial(_constant, size), is_table=is_table, classes=classes)

    def open_found(self, found: list[FoundFile]) -> Split:
        """Return the files that a listing found as one split, each of them once."""
        self.opened_places.update(entry.place for entry in found)
        distinct = paths.drop_duplicate_files(found, self.unread)
        split = self.open_files([entry.file for entry in distinct])
        return replace(split, extents=[Extent(entry.place, entry.file.name) for entry in found])

    def open_files(self, files: list[DataFile], *, is_cached: bool = False) -> Split:
        """Return files as one split, in the source's way of reading or else through the cache."""
        source = self._source
        if source.max_bad_rows:
            files = [replace(file, max_bad_rows=source.max_bad_rows) for file in files]
        check_load_options(files)
        formats = set(map(format_of, files))
        is_table = not formats.isdisjoint(("parquet", "arrow"))
        split: Split
        classes: Callable[[], Classes] = partial(classes_in_files, files)
        if formats == {"tokens"}:
            split = self._open_token_files(files)
        elif source.on_demand:
            for file in files:
                if (name := format_of(file)) != "parquet":
                    subject = f"{source.where}: {file.name}, whose format is {name},"
                    raise FORMATS_WITHOUT_BLOCKS.error(Reading.ON_DEMAND, subject)
            groups = ParquetRows(files)
            split = SizedSplit(groups, columns=groups.columns, is_table=is_table)
            classes = partial(_constant, groups.classes)
        elif source.streaming and not is_cached:
            has_footers = formats == {"parquet"}
            count = partial(count_rows, files) if has_footers else partial(_constant, None)
            files = settle_stream_types(files)
            split = StreamedSplit([FileShard(file) for file in files], count, is_table=is_table)
        else:
            rows, unparsed = read_files(files, self._runner)
            split = SizedSplit(rows, unparsed=unparsed, is_table=is_table, is_read_whole=True)
            classes = partial(classes_in_files, files, rows.table.schema)
        if not (source.streaming and files[0].url):
            # This raises if the files number their classes differently, so it must not wait.
            classes = partial(_constant, classes())
        sizes = split.rows.rows_per_file if isinstance(split, SizedSplit) else None
        list_ranges = partial(ranges_of_files, files, sizes)
        return replace(split, files=files, classes=classes, list_ranges=list_ranges)

    def _open_token_files(self, files: list[DataFile]) -> SizedSplit:
        """Return token files as a split, memory-mapped or read on demand."""
        source, lm = self._source, self._config.lm_of(self._source)
        if source.streaming:
            subject = f"{source.where}: the token file {files[0].name}"
            raise TOKEN_FILES.error(Reading.STREAMED, subject)
        content = RangedHeaderReader() if source.on_demand else HeaderReader()
        layouts = find_layouts(files, Companions(source), content)
        is_flat = any(layout.width is None for layout in layouts)
        if lm and is_flat and not source.load.get("documents"):
            if _ROWS_CROSS_DOCUMENTS not in self.notes:
                self.notes.append(_ROWS_CROSS_DOCUMENTS)
        tokens = (
            open_token_blocks(files, layouts, source, lm)
            if source.on_demand
            else open_tokens(files, layouts, lm.max_length if lm else None)
        )
        return SizedSplit(tokens, leftover_tokens=tokens.remainder, is_table=False)

    def _dataset_openers(self, dataset: Any, where: str) -> Openers:
        """Return the splits of the `dataset` option. Anything but a mapping of them is `train`."""
        built = self._instantiate(dataset, where)
        # Each source builds its own object, so equal `_target_` configs count as one dataset.
        config = repr(dataset) if is_target(dataset) else None
        if not is_split_mapping(built) or (has_columns(built) and not self._has_split_keys(built)):
            return {"train": partial(self._open_given_dataset, built, where, config)}
        return {
            str(name): partial(
                self._open_given_dataset, given, f"{where}.{name}", config and (config, name)
            )
            for name, given in built.items()
        }

    def _open_given_dataset(self, given: Any, where: str, place: Hashable) -> Split:
        """Open one split of the `dataset` option, which has the config path `where`.

        `place` is equal for all options that are known to give the same rows, or else None.
        """
        dataset, files = self._instantiate(given, where), []
        check_dataset(dataset, where)
        if is_instance_of(dataset, "datasets.Dataset"):
            place, files = dataset._fingerprint, fully_used_files(dataset)
        elif not place:
            place = repr(given) if is_target(given) else identify_object(given)
        split = self._with_ranges(self.open_dataset(dataset, where=where), place, "", files)
        if type(dataset) is Subset or (type(dataset) is ConcatDataset and not is_target(given)):
            split = replace(split, list_ranges=partial(ranges_of_object, where, dataset))
        return replace(split, extents=[Extent(place, where), *_file_extents(files)])

    def _with_ranges(self, split: Split, place: Hashable, folder: str, files: list[str]) -> Split:
        """Return a split that another library reads, with the ranges of its tables or shards."""
        sizes = (
            split.rows.rows_per_file
            if isinstance(split, SizedSplit)
            else [None] * len(split.shards)
        )
        local = list(filter(os.path.isfile, files))
        list_ranges = partial(ranges_of_dataset, self._source.where, place, folder, local, sizes)
        return replace(split, list_ranges=list_ranges)

    def _has_split_keys(self, mapping: Mapping[Any, Any]) -> bool:
        """Return whether a mapping of arrays holds splits, and not columns."""
        source, keys = self._source, set(map(str, mapping))
        if source.split is None and len(mapping) == 1:
            return True  # `split: null` evaluates an only split, whatever its name.
        specs = source.split, source.val_split, source.test_split, source.predict_split
        named = {str(spec) for spec in specs if spec is not None}
        named |= {name for spec in named for name in re.split(r"\s*(?:\[.*?\]|\+)\s*", spec)}
        # `val_split: 2024` also names the split 2_024.
        keys |= {str(int(key)) for key in keys if re.fullmatch(r"\d+(_\d+)*", key)}
        return not keys.isdisjoint({*named, *SPLIT_OF.values()})

    def _instantiate(self, value: Any, where: str) -> Any:
        """Return the object that a `_target_` config describes, and anything else as it is."""
        if not isinstance(value, Mapping):
            return value
        # A constructor that shuffles or generates must give every rank the same rows.
        with fork_generators(make_key(self._config.split_seed, "build", self._source.name)):
            return build(value, where)

    def _path_openers(self, given: list[str]) -> Openers:
        """Return the splits of a path, or of a list of paths."""
        source, path = self._source, given[0]
        if paths.is_saved_dataset(source, path):
            if len(given) > 1:
                raise SamplingError(
                    f"{source.where}.path: lists the saved dataset {redact_path(path)} with other "
                    "paths. Make each saved dataset a source of its own."
                )
            return self._saved_dataset_openers(path)
        by_name = self._on_demand_openers if source.on_demand else self._load_dataset_openers
        if len(given) == 1 and paths.is_hub_name(path):
            return by_name(path, [], [])
        unread: list[str] = []
        found = paths.find_files(source, given, unread)
        is_media = is_media_folder(found)
        if len(given) == 1 and os.path.isdir(path):
            if any(source.load.get(key) for key in (FILE_SELECTORS if is_media else ["name"])):
                return by_name(path, found, unread)
        if is_media:
            return self._media_openers(given, found, unread, has_splits=found[0].is_in_folder)
        self.folder_splits = group_by_split(paths.select_data_files(source, found, unread))
        self.unread += unread
        return {name: partial(self.open_found, files) for name, files in self.folder_splits.items()}

    def _open_mapped_split(self, name: str, given: list[str]) -> Split:
        """Open one entry of a `path` that maps split names to paths."""
        given = paths.expand_braces(self._source, given)
        source, path = self._source, given[0]
        if len(given) > 1 or not (paths.is_hub_name(path) or paths.is_saved_dataset(source, path)):
            unread: list[str] = []
            found = paths.find_files(source, given, unread)
            if not is_media_folder(found):
                self.unread += unread
                return self.open_found(paths.select_data_files(source, found, self.unread))
        openers = self._path_openers(given)
        # The mapping names the splits, so the words in the files' names do not.
        self.folder_splits = {}
        if name not in openers and len(openers) > 1:
            raise SamplingError(
                f"{source.where}.path.{name}: {redact_path(path)} has the splits "
                f"{join_names(openers)}. Give it as the whole path, and pick with split and "
                "val_split."
            )
        return openers.get(name, next(iter(openers.values())))()

    def _saved_dataset_openers(self, path: str) -> Openers:
        """Return the splits of a folder that `save_to_disk` wrote."""
        source = self._source

        def open_split(dataset: datasets.Dataset, folder: str) -> Split:
            files = [file["filename"] for file in dataset.cache_files]
            extents = [] if "://" in folder else _file_extents(files)
            if source.streaming:
                dataset = dataset.to_iterable_dataset(max(min(len(files), len(dataset)), 1))
            split = self.open_dataset(dataset, files=files)
            split = self._with_ranges(split, redact_path(folder), path, files if extents else [])
            return replace(
                split, extents=extents or [Extent(redact_path(folder), redact_path(folder))]
            )

        if source.on_demand:
            subject = f"{source.where}.path: the saved dataset {redact_path(path)}"
            raise FORMATS_WITHOUT_BLOCKS.error(Reading.ON_DEMAND, subject)
        saved = load_saved(source, path)
        if not isinstance(saved, Mapping):
            return {"train": partial(open_split, saved, path)}
        return {
            str(name): partial(open_split, dataset, f"{path}/{name}")
            for name, dataset in saved.items()
        }

    def _media_openers(
        self, given: list[str], found: list[FoundFile], unread: list[str], *, has_splits: bool
    ) -> Openers:
        """Return the splits of pictures, sounds or films."""
        source = self._source
        if source.on_demand:
            subject = f"{source.where}.path: {given[0]}, a folder of pictures or sounds,"
            raise FORMATS_WITHOUT_BLOCKS.error(Reading.ON_DEMAND, subject)
        folder = found[0].file.path.removesuffix(found[0].relative_path)
        if skipped := [name for name in unread if re.search(r"(^|/)_[^_/][^/]*/$", name)]:
            # Beside tables such a folder is some tool's own, but here it is a class.
            for entry in paths.find_files(source, [folder + name for name in skipped], []):
                found.append(entry._replace(relative_path=entry.file.path.removeprefix(folder)))
            found.sort(key=lambda entry: entry.file.path)
        self.unread += (name for name in unread if name not in skipped)
        splits = open_media_folder(source, found, self.unread, has_splits=has_splits)
        self.folder_splits = {name: split.files for name, split in splits.items()}
        self.tables = {} if source.streaming else {n: each.dataset for n, each in splits.items()}

        def open_split(name: str) -> Split:
            dataset, entries, shards = splits[name]
            files = [entry.file.path for entry in entries]
            self.opened_places.update(entry.place for entry in entries)
            extents = [Extent(e.place, e.file.path) for e in entries if not is_metadata(e)]
            place = tuple(extent.place for extent in extents)
            if source.streaming:
                split = self.open_dataset(dataset.to_iterable_dataset(shards), files=files)
                return replace(self._with_ranges(split, place, folder, files), extents=extents)
            list_ranges = partial(ranges_of_folder, source.where, place, folder, files, dataset)
            return replace(self.open_dataset(dataset), extents=extents, list_ranges=list_ranges)

        return {name: partial(open_split, name) for name in splits}

    def _load_dataset_openers(
        self, path: str, found: list[FoundFile], unread: list[str]
    ) -> Openers:
        """Return the splits that `datasets.load_dataset` makes of a Hub name or a local folder.

        For a folder, `found` is our own listing of it, which passed over `unread`.
        """
        source, self.loaded_by_name = self._source, path
        splits = load_splits(source, path)
        files = local_files_by_split(source, path) if found else {}
        read = [file for of_split in files.values() for file in of_split]
        self._note_unread(found, unread, read)
        self.tables = {} if source.streaming else dict(splits)

        def open_split(name: str) -> Split:
            own = files.get(name, [])
            split = self.open_dataset(splits[name], is_by_name=True, files=own)
            extents = self._named_extents(path, name, own)
            place = tuple(extent.place for extent in extents)
            if own and isinstance(split, SizedSplit):
                list_ranges = partial(
                    ranges_of_folder, source.where, place, path, own, splits[name]
                )
                return replace(split, extents=extents, list_ranges=list_ranges)
            return replace(self._with_ranges(split, place, path, own), extents=extents)

        return {str(name): partial(open_split, name) for name in splits}

    def _on_demand_openers(self, path: str, found: list[FoundFile], unread: list[str]) -> Openers:
        """Return the splits that `_load_dataset_openers` would, as Parquet files for our reader."""
        self.loaded_by_name = path
        dataset = resolve_parquet_dataset(self._source, path)
        self._note_unread(found, unread, [url for urls in dataset.urls.values() for url in urls])

        def open_split(name: str) -> Split:
            split = self.open_files(list_parquet_files(self._source, dataset, name))
            extents = self._named_extents(path, name, dataset.urls[name])
            classes = partial(_constant, split.classes() | dataset.classes)
            return replace(split, extents=extents, classes=classes)

        return {name: partial(open_split, name) for name in dataset.urls}

    def _note_unread(self, found: list[FoundFile], unread: list[str], read: list[str]) -> None:
        """Note the files of a local folder that its config or `load` does not choose."""
        places = {extent.place for extent in _file_extents(read)}
        left_out = [entry for entry in found if entry.place not in places]
        # `datasets` may read files, or enter folders, that our listing passed over.
        entered = {part for file in read for part in PurePath(file).parts}
        self.unread += [name for name in unread if PurePath(name).name not in entered]
        self.unread += [entry.relative_path for entry in left_out]

    def _named_extents(self, path: str, split: str, files: Sequence[str]) -> list[Extent]:
        """Return the local files of a split that `datasets` defines, or else its Hub name."""
        # The splits of a folder of pictures may share one file of metadata.
        if extents := _file_extents(file for file in files if PurePath(file).stem != "metadata"):
            return extents
        selectors = (repr(self._source.load.get(key)) for key in FILE_SELECTORS)
        return [Extent((path, *selectors, split), f"{path}'s {split}")]


def _constant(value: Any) -> Any:
    """Return the value. Unlike a lambda, a `partial` of this function can be pickled."""
    return value


def _file_extents(files: Iterable[str]) -> list[Extent]:
    """Return an extent for each of the files that is on this machine."""
    real_folder = cache(os.path.realpath)
    return [
        Extent(identify_file(file, real_folder)[0], file) for file in files if os.path.exists(file)
    ]
