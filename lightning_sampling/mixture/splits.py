"""Open a source's named splits, as rows or as the parts of a stream."""

import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any

import datasets

from lightning_sampling.config.datasets import check_dataset, is_split_mapping, is_stream
from lightning_sampling.config.module import Config
from lightning_sampling.config.options import Options
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, cause, listing
from lightning_sampling.files import paths
from lightning_sampling.files.convert import count_rows, read_files
from lightning_sampling.files.data_file import DataFile, shown
from lightning_sampling.files.formats import SUFFIXES, check_load, format_of
from lightning_sampling.files.formats.tokens import TokenRows
from lightning_sampling.mixture.carving import SizedSplit, Split, StreamedSplit
from lightning_sampling.plan.integers import make_key
from lightning_sampling.sources.datasets import DatasetRows
from lightning_sampling.sources.functions import build
from lightning_sampling.sources.hugging_face import HuggingFaceRows
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.streams.parts import FilePart, iterable_parts

_MEDIA = ".jpg .jpeg .png .bmp .gif .webp .tif .tiff .wav .flac .mp3 .ogg .mp4".split()


class Splits:
    """A split is read only when it is asked for."""

    def __init__(self, source: SourceConfig, config: Config) -> None:
        self._source, self._config = source, config
        self._opened: dict[str, Split] = {}
        self._files: dict[str, list[str]] = {}
        self._loaded_by_name: str | None = None
        if source.path is None:
            self._openers = self._of_dataset(source.dataset, f"{source.where}.dataset")
        elif isinstance(source.path, Mapping):
            self._openers = {
                name: partial(self._named, name, given) for name, given in source.path.items()
            }
        else:
            self._openers = self._of_paths(source.path)

    @property
    def names(self) -> list[str]:
        return list(self._openers)

    def only(self, preferred: str) -> str:
        """The split that a source with `split: null` means when it names none."""
        fitting = [preferred] if preferred in self.names else self.names
        if len(fitting) > 1:
            raise SamplingError(
                f"{self._source.where}.split: null leaves open which of {listing(self.names)} to "
                "evaluate. Name one in val_split or test_split."
            )
        return fitting[0]

    def open(self, name: str, option: str) -> Split:
        if name not in self._opened:
            self._check_slices(name, option)
            if name in self._openers:
                self._opened[name] = self._openers[name]()
            elif self._loaded_by_name and ("[" in name or "+" in name):
                self._opened[name] = self._wrap(
                    self._load_dataset(self._loaded_by_name, split=name)
                )
            else:
                raise SamplingError(
                    f"{self._source.where}.{option}: there is no split {name!r}, only "
                    f"{listing(self.names)}. Name one of them, or map split names to the data."
                )
        return self._opened[name]

    def _check_slices(self, name: str, option: str) -> None:
        """`train[:10%]` is a part of `train`, though its name is another."""

        def ranges(spec: str) -> list[Any]:
            sizes = dict.fromkeys(self.names, 0)
            for named in sizes.keys() & set(re.findall(r"\w+", spec)):
                split = self._openers[named]()
                sizes[named] = len(split.rows) if isinstance(split, SizedSplit) else 0
            return list(datasets.ReadInstruction.from_spec(spec).to_absolute(sizes))

        trained = self._source.split
        if not (self._loaded_by_name and trained and name != trained and "[" in name + trained):
            return
        for a, b in product(ranges(trained), ranges(name)):
            ends = [math.inf if span.to is None else span.to for span in (a, b)]
            if a.splitname == b.splitname and max(a.from_ or 0, b.from_ or 0) < min(ends):
                raise SamplingError(
                    f"{self._source.where}.{option}: {name!r} overlaps the training split "
                    f"{trained!r}, so held-out rows would leak. Give a share, such as 0.1."
                )

    def _of_dataset(self, dataset: Any, where: str) -> dict[str, Callable[[], Split]]:
        def opened(given: Any, where: str) -> Split:
            given = self._built(given, where)
            check_dataset(given, where)
            return self._wrap(given)

        dataset = self._built(dataset, where)
        if not is_split_mapping(dataset):
            return {"train": partial(opened, dataset, where)}
        return {
            str(name): partial(opened, given, f"{where}.{name}") for name, given in dataset.items()
        }

    def _built(self, value: Any, where: str) -> Any:
        # A constructor that shuffles or generates must give every rank the same rows.
        if not isinstance(value, Mapping):
            return value
        with borrowed(make_key(self._config.split_seed, "build", self._source.name)):
            return build(value, where)

    def _wrap(self, dataset: Any) -> Split:
        source = self._source
        if isinstance(dataset, datasets.Dataset):
            return SizedSplit(HuggingFaceRows(dataset), is_table=True)
        if not is_stream(dataset):
            return SizedSplit(DatasetRows(dataset), is_table=False)
        seed = make_key(self._config.split_seed, "iterable", source.name)
        parts = iterable_parts(source.where, dataset, seed, bool(source.self_sharding))
        known = hasattr(dataset, "__len__") and not source.self_sharding
        size = len(dataset) if known else None
        if self._loaded_by_name and (split := (dataset.info.splits or {}).get(str(dataset.split))):
            size = split.num_examples or None
        return StreamedSplit(parts, isinstance(dataset, datasets.IterableDataset), lambda: size)

    def _of_paths(self, given: list[str]) -> dict[str, Callable[[], Split]]:
        source, path = self._source, given[0]
        if len(given) > 1 and paths.is_saved_dataset(source, path):
            raise SamplingError(
                f"{source.where}.path: lists the saved dataset {path} with other paths. Make each "
                "saved dataset a source of its own."
            )
        if paths.is_saved_dataset(source, path):
            return self._of_dataset(self._load_saved(path), f"{source.where}.path")
        if len(given) > 1 or not paths.is_hub_name(path):
            found = paths.find(source, given)
            has_media = _is_media(found)
            if (
                len(given) > 1
                or not os.path.isdir(path)
                or not (has_media or source.load.get("name") is not None)
            ):
                by_split = paths.by_split(source, found).items()
                return {name: partial(self._of_files, name, files) for name, files in by_split}
        self._loaded_by_name = path
        return self._of_dataset(self._load_dataset(path), f"{source.where}.path")

    def _named(self, name: str, given: list[str]) -> Split:
        source, path = self._source, given[0]
        if len(given) > 1 or not (paths.is_hub_name(path) or paths.is_saved_dataset(source, path)):
            found = paths.find(source, given)
            if not _is_media(found):
                return self._of_files(name, paths.data_files(source, found))
        openers = self._of_paths(given)
        if len(openers) == 1:
            self._check_apart(name, [os.path.abspath(path) if os.path.exists(path) else path])
        if name not in openers and len(openers) > 1:
            raise SamplingError(
                f"{source.where}.path.{name}: {path} has the splits {listing(openers)}. Give it "
                "as the whole path, and pick with split and val_split."
            )
        return openers.get(name, next(iter(openers.values())))()

    def _load_saved(self, path: str) -> Any:
        source = self._source
        Options(source.load, f"{source.where}.load", ["storage_options"])
        try:
            saved = datasets.load_from_disk(os.path.expanduser(path), **source.load)
        except Exception as error:
            raise SamplingError(
                f"{source.where}.path: the saved dataset {path} cannot be opened ({cause(error)}). "
                "Save it again."
            ) from error
        if not source.streaming:
            return saved

        def streamed(split: datasets.Dataset) -> datasets.IterableDataset:
            return split.to_iterable_dataset(max(min(len(split.cache_files), len(split)), 1))

        if isinstance(saved, Mapping):
            return {name: streamed(split) for name, split in saved.items()}
        return streamed(saved)

    def _load_dataset(self, path: str, **options: Any) -> Any:
        source = self._source
        if "split" in source.load or "streaming" in source.load:
            raise SamplingError(
                f"{source.where}.load: {dict(source.load)} sets split or streaming. Put those on "
                "the source itself."
            )
        try:
            return datasets.load_dataset(
                path, streaming=bool(source.streaming), **source.load, **options
            )
        except Exception as error:
            what = "" if os.path.exists(path) else "does not exist as a file or folder, and "
            raise SamplingError(
                f"{source.where}.path: {path} {what}could not be loaded as a Hugging Face dataset "
                f"({cause(error)}). Check the spelling and load; write a local path as ./{path}."
            ) from error

    def _of_files(self, name: str, files: list[DataFile]) -> Split:
        self._check_apart(name, [file.path for file in files])
        check_load(files)
        formats = set(map(format_of, files))
        is_table = not formats.isdisjoint(("parquet", "arrow"))
        if formats == {"tokens"}:
            if self._source.streaming:
                raise files[0].error("is memory-mapped, not streamed. Remove streaming: true.")
            tokens = TokenRows(files, self._config.lm.max_length if self._config.lm else None)
            return SizedSplit(tokens, is_table, tokens.remainder)
        if self._source.streaming:
            count = partial(count_rows, files) if formats == {"parquet"} else lambda: None
            return StreamedSplit([FilePart(file) for file in files], is_table, count, files)
        return SizedSplit(read_files(files), is_table)

    def _check_apart(self, name: str, files: list[str]) -> None:
        for other, theirs in self._files.items():
            if shared := sorted(set(theirs) & set(files)):
                raise SamplingError(
                    f"{self._source.where}.path: {listing(map(shown, shared))} is in both {other} "
                    f"and {name}, so held-out rows would leak. Give each file to one split."
                )
        self._files[name] = files


def _is_media(found: list[tuple[str | None, DataFile]]) -> bool:
    """Whether a folder is one of pictures or sounds, and not data with a picture beside it."""
    names = [(inner.rpartition("/")[2], file.suffix) for inner, file in found if inner]
    tables = sum(suffix in SUFFIXES and not name.startswith("metadata.") for name, suffix in names)
    return sum(suffix in _MEDIA for _, suffix in names) > tables
