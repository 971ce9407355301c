"""What a source's `path` or `dataset` holds: its splits, each as rows or as a stream's parts."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePath
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import TensorDataset

from lightning_sampling.config.datasets import (
    check_dataset,
    doubt_of_pair,
    has_columns,
    is_frame,
    is_series,
    is_split_mapping,
    is_stream,
)
from lightning_sampling.config.module import Config
from lightning_sampling.config.options import is_target
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, listing, warn
from lightning_sampling.files import paths
from lightning_sampling.files.companions import Companions
from lightning_sampling.files.convert import count_rows, read_files
from lightning_sampling.files.data_file import DataFile, shown
from lightning_sampling.files.formats import check_load, format_of
from lightning_sampling.files.formats.token_layouts import Bytes
from lightning_sampling.files.formats.tokens import layouts_of, open_tokens
from lightning_sampling.files.local_listing import real_place
from lightning_sampling.files.paths import Found
from lightning_sampling.files.split_words import SPLIT_OF, by_split, split_words
from lightning_sampling.mixture.by_datasets import (
    CHOOSING,
    files_by_split,
    is_media,
    load_by_name,
    load_saved,
    media_doubts,
)
from lightning_sampling.mixture.carving import SizedSplit, Split, StreamedSplit
from lightning_sampling.mixture.numbering import classes_in_files
from lightning_sampling.mixture.on_demand import refuse_on_demand, row_groups, token_blocks
from lightning_sampling.mixture.overlap import Holding
from lightning_sampling.on_demand.headers import RangedBytes
from lightning_sampling.plan.integers import make_key
from lightning_sampling.sources.classes import Classes, classes_of
from lightning_sampling.sources.datasets import DatasetRows
from lightning_sampling.sources.functions import build
from lightning_sampling.sources.hugging_face import HuggingFaceRows, whole_files
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.tables import TableRows
from lightning_sampling.storage.parts import Runner
from lightning_sampling.streams.parts import FilePart, iterable_parts

Openers = dict[str, Callable[[], Split]]

_ACROSS_DOCUMENTS = (
    "Rows run across documents, which so see each other. load.documents: true keeps them apart."
)
_IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)


class Contents:
    """A split is read only when its opener is called."""

    def __init__(self, source: SourceConfig, config: Config, runner: Runner) -> None:
        self._source, self._config, self._runner = source, config, runner
        self.in_folder: dict[str, list[Found]] = {}
        """The files of a folder, by the split that their names say."""
        self.read: set[str] = set()
        """The places of the files that have been opened."""
        self.unread: list[str] = []
        self.doubts: list[str] = []
        self.loaded_by_name: str | None = None
        if source.path is None:
            self.openers = self._of_dataset(source.dataset, f"{source.where}.dataset")
        elif isinstance(source.path, Mapping):
            self.openers = {
                name: partial(self._named, name, given) for name, given in source.path.items()
            }
        else:
            self.openers = self._of_paths(paths.expanded(source, source.path))

    def _of_dataset(self, dataset: Any, where: str) -> Openers:
        def opened(given: Any, where: str, place: Hashable = None) -> Split:
            built = self._built(given, where)
            check_dataset(built, where)
            if isinstance(built, datasets.Dataset):
                place = built._fingerprint
            elif type(given) is dict and not is_target(given):
                place = place or tuple(map(id, given.values()))
            if doubt := doubt_of_pair(built):
                warn(f"{where}: {doubt}")
                self.doubts.append(doubt)
            holding = Holding(place or (repr(given) if is_target(given) else id(given)), where)
            files = whole_files(built) if isinstance(built, datasets.Dataset) else []
            return replace(
                self.wrap(built, False, where=where), holdings=[holding, *_holdings(files)]
            )

        built, config = self._built(dataset, where), is_target(dataset) and repr(dataset)
        if not is_split_mapping(built) or (has_columns(built) and not self._names_split(built)):
            return {"train": partial(opened, built, where, config)}
        return {
            str(name): partial(opened, given, f"{where}.{name}", config and (config, name))
            for name, given in built.items()
        }

    def _names_split(self, mapping: Mapping[Any, Any]) -> bool:
        """Whether a mapping of arrays holds splits, and not columns."""
        source, names = self._source, set(map(str, mapping))
        named = source.split, source.val_split, source.test_split, source.predict_split
        wanted = set(map(str, named))
        wanted |= {name for spec in wanted for name in re.split(r"\s*(?:\[.*?\]|\+)\s*", spec)}
        # `val_split: 2024` also names 2_024, and `split: null` an only split of any name.
        names |= {str(int(name)) for name in names if re.fullmatch(r"\d+(_\d+)*", name)}
        is_only = source.split is None and len(mapping) == 1
        return is_only or not names.isdisjoint({*wanted, *SPLIT_OF.values()} - {"None"})

    def _built(self, value: Any, where: str) -> Any:
        # A constructor that shuffles or generates must give every rank the same rows.
        if not isinstance(value, Mapping):
            return value
        with borrowed(make_key(self._config.split_seed, "build", self._source.name)):
            return build(value, where)

    def wrap(
        self, dataset: Any, is_by_name: bool, files: Sequence[str] = (), where: str = ""
    ) -> Split:
        source, classes = self._source, partial(classes_of, dataset)
        if is_frame(dataset) or is_series(dataset) or has_columns(dataset):
            return SizedSplit(TableRows(where or source.where, dataset), is_frame(dataset))
        if isinstance(dataset, datasets.Dataset):
            table = HuggingFaceRows(source.where, dataset)
            is_custom = dataset.format["type"] == "custom"
            return SizedSplit(table, True, is_custom=is_custom, classes=classes)
        if not is_stream(dataset):
            is_custom = type(dataset) not in _IN_MEMORY
            rows = DatasetRows(f"{source.where}.dataset", dataset, is_custom)
            return SizedSplit(rows, False, is_custom=is_custom, classes=classes)
        seed = make_key(self._config.split_seed, "iterable", source.name)
        parts = iterable_parts(source.where, dataset, seed, bool(source.self_sharding), list(files))
        known = hasattr(dataset, "__len__") and not source.self_sharding
        size = len(dataset) if known else None
        if is_by_name and (split := (dataset.info.splits or {}).get(str(dataset.split))):
            size = split.num_examples or None
        is_table = isinstance(dataset, datasets.IterableDataset)
        return StreamedSplit(parts, is_table, size, classes=classes)

    def _of_paths(self, given: list[str]) -> Openers:
        source, path = self._source, given[0]
        if paths.is_saved_dataset(source, path):
            if len(given) > 1:
                raise SamplingError(
                    f"{source.where}.path: lists the saved dataset {shown(path)} with other paths. "
                    "Make each saved dataset a source of its own."
                )
            return self._of_saved(path)
        if len(given) == 1 and paths.is_hub_name(path):
            return self._by_name(path, [], [])
        unread: list[str] = []
        found = paths.find(source, given, unread)
        if len(given) == 1 and os.path.isdir(path):
            if is_media(found) or source.load.get("name") is not None:
                return self._by_name(path, found, unread)
        self.in_folder = by_split(paths.data_among(source, found, unread))
        self.unread += unread
        return {name: partial(self.of_files, found) for name, found in self.in_folder.items()}

    def _of_saved(self, path: str) -> Openers:
        def opened(dataset: datasets.Dataset, folder: str) -> Split:
            files = [file["filename"] for file in dataset.cache_files]
            holdings = [] if "://" in folder else _holdings(files)
            if self._source.streaming:
                dataset = dataset.to_iterable_dataset(max(min(len(files), len(dataset)), 1))
            split = self.wrap(dataset, False, files)
            return replace(split, holdings=holdings or [Holding(shown(folder), shown(folder))])

        refuse_on_demand(self._source, "a saved dataset")
        if not isinstance(saved := load_saved(self._source, path), Mapping):
            return {"train": partial(opened, saved, path)}
        return {str(name): partial(opened, rows, f"{path}/{name}") for name, rows in saved.items()}

    def _by_name(self, path: str, found: list[Found], unread: list[str]) -> Openers:
        """`found` and `unread` are what it holds, if it is a local folder."""
        source, self.loaded_by_name = self._source, path
        refuse_on_demand(source, "one that `datasets` loads")
        splits, files = load_by_name(source, path), files_by_split(source, path) if found else {}
        holdings = {name: _holdings(of_split) for name, of_split in files.items()}
        read = {holding.place for held in holdings.values() for holding in held}
        others = [entry for entry in found if entry.place not in read]
        entered = {
            part for held in files.values() for file in held for part in PurePath(file).parts
        }
        self.unread += [name for name in unread if PurePath(name).name not in entered]
        self.unread += [entry.inner for entry in others]
        if is_media(found):
            for name in splits:
                self.in_folder[name] = [
                    e for e in found if name in map(SPLIT_OF.get, split_words(e))
                ]
            is_chosen = any(source.load.get(key) for key in CHOOSING)
            every = [file for of_split in files.values() for file in of_split]
            for doubt in media_doubts(found, [] if is_chosen else others, every, splits):
                warn(f"{source.where}.path: {doubt}")
                self.doubts.append(doubt)

        def opened(name: str) -> Split:
            place = path, *(repr(source.load.get(key)) for key in CHOOSING), name
            # The splits of a folder of pictures may share one file of metadata.
            held = [h for h in holdings.get(name, ()) if PurePath(h.name).stem != "metadata"]
            split = self.wrap(splits[name], True, files.get(name, ()))
            return replace(split, holdings=held or [Holding(place, f"{path}'s {name}")])

        return {str(name): partial(opened, name) for name in splits}

    def _named(self, name: str, given: list[str]) -> Split:
        given = paths.expanded(self._source, given)
        source, path = self._source, given[0]
        if len(given) > 1 or not (paths.is_hub_name(path) or paths.is_saved_dataset(source, path)):
            found = paths.find(source, given, unread := list[str]())
            if not is_media(found):
                self.unread += unread
                return self.of_files(paths.data_among(source, found, self.unread))
        openers, self.in_folder = self._of_paths(given), {}
        if name not in openers and len(openers) > 1:
            raise SamplingError(
                f"{source.where}.path.{name}: {shown(path)} has the splits {listing(openers)}. "
                "Give it as the whole path, and pick with split and val_split."
            )
        return openers.get(name, next(iter(openers.values())))()

    def of_files(self, found: list[Found]) -> Split:
        limit = self._source.max_bad_rows
        files = [
            replace(f, max_bad_rows=limit) if limit else f
            for f in paths.files_of(found, self.unread)
        ]
        self.read.update(entry.place for entry in found)
        check_load(files)
        formats = set(map(format_of, files))
        is_table = not formats.isdisjoint(("parquet", "arrow"))
        split: Split
        classes: Callable[[], Classes] = partial(classes_in_files, files)
        if formats == {"tokens"}:
            split = self._of_tokens(files)
        elif self._source.on_demand:
            groups = row_groups(files)
            split, classes = SizedSplit(groups, is_table), partial(dict, groups.classes)
        elif self._source.streaming:
            count = partial(count_rows, files) if formats == {"parquet"} else None
            split = StreamedSplit([FilePart(file) for file in files], is_table, count, files)
        else:
            rows, unparsed = read_files(files, self._runner)
            split = SizedSplit(rows, is_table, unparsed=unparsed)
            classes = partial(classes_in_files, files, rows.table.schema)
        if not (self._source.streaming and files[0].url):
            # Now, since it raises if the files number their classes differently.
            classes = partial(dict, classes())
        holdings = [Holding(entry.place, entry.file.name) for entry in found]
        return replace(split, holdings=holdings, classes=classes)

    def _of_tokens(self, files: list[DataFile]) -> SizedSplit:
        source, lm = self._source, self._config.lm
        if source.streaming:
            raise files[0].error("is memory-mapped, not streamed. Remove streaming: true.")
        content = RangedBytes() if source.on_demand else Bytes()
        layouts = layouts_of(files, Companions(source), content)
        if lm and not source.load.get("documents") and any(e.width is None for e in layouts):
            self.doubts += [_ACROSS_DOCUMENTS] * (_ACROSS_DOCUMENTS not in self.doubts)
        tokens = (
            token_blocks(files, layouts, lm)
            if source.on_demand
            else open_tokens(files, layouts, lm.max_length if lm else None)
        )
        return SizedSplit(tokens, False, tokens.remainder)


def _holdings(files: Iterable[str]) -> list[Holding]:
    real_folder = cache(os.path.realpath)
    return [
        Holding(real_place(file, real_folder)[0], file) for file in files if os.path.exists(file)
    ]
