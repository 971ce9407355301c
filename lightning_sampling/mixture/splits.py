"""Open the splits that a source's options name, keep them apart, and note what is left over."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

from lightning_sampling.cache.shards import ShardRunner
from lightning_sampling.config.module import Config
from lightning_sampling.config.reading import (
    EXCLUDE_IN_HUB_SLICE,
    SELF_SHARDED_SPLITS,
    SLICES,
    Reading,
)
from lightning_sampling.config.source import HoldOut, SourceConfig
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.files.media_folders import is_media_folder
from lightning_sampling.files.split_names import SPLIT_OF, is_plainly_named, split_words
from lightning_sampling.mixture.conditions import match_texts, no_training_rows_error
from lightning_sampling.mixture.contents import Contents
from lightning_sampling.mixture.hugging_face import load_by_name
from lightning_sampling.mixture.overlap import ExtentIndex
from lightning_sampling.mixture.slices import (
    Slice,
    check_joinable,
    check_units,
    count_unsliced_rows,
    extents_of_slices,
    is_numbered_from_zero,
    join_ranges,
    join_sized,
    join_streams,
    parse_slices,
    slice_ranges,
    slice_tables,
    split_names,
    take_slices,
)
from lightning_sampling.mixture.split import SizedSplit, Split, StreamedSplit
from lightning_sampling.sources.file_names import no_files_error

if TYPE_CHECKING:
    import datasets


class Splits:
    """The splits of one source. Each is opened once, however many options or slices name it."""

    def __init__(self, source: SourceConfig, config: Config, runner: ShardRunner) -> None:
        self._source, self._contents = source, Contents(source, config, runner)
        self._opened: dict[str, Split] = {}
        """The splits that are open, by the name that the user gave."""
        self._used: set[str] = set()
        """The same splits, by their names in `names`. A folder's `dev` is `validation` there."""
        self._used_in_full: set[str] = set()
        self._slices: list[Slice] = []
        self._extents = ExtentIndex[tuple[str, str]]()
        """The rows that are in use, each with the value and the name of the option that asked."""

    @property
    def names(self) -> list[str]:
        """The names of the splits that the source's data has."""
        return list(self._contents.openers)

    def hold_out(self, role: str) -> HoldOut:
        """Return what a role is to get. A whole number is a name if there is such a split."""
        held = self._source.hold_out(role)[0]
        if held is None:
            return None
        numeric = (name for name in self.names if re.fullmatch(r"\d+(_\d+)*", name))
        held = next((name for name in numeric if int(name) == held), held)
        if held == self._source.split:
            raise SamplingError(
                f"{self._source.where}.{role}_split: {held} is also the training split. Name "
                "another, or a share."
            )
        return held

    def default_split(self, preferred: str) -> str:
        """Return the split that a source with `split: null` means if it names none.

        That is `preferred` if the data has it, and otherwise the data's only split.
        """
        if preferred in self.names:
            return preferred
        if len(self.names) > 1:
            raise SamplingError(
                f"{self._source.where}.split: null leaves open which of {join_names(self.names)} "
                "to evaluate. Name one in val_split or test_split."
            )
        return self.names[0]

    def open(self, spec: str, option: str) -> Split:
        """Open the split, slice or join that an option names, and check it for overlaps."""
        if self._is_expression(spec):
            split = self._open_expression(spec, option)
            self._check_no_overlap(spec, option, split)
            return split
        split = self._open_once(spec, option)
        # Two roles may share a split that both name in full, so it is checked only once.
        if spec not in self._used_in_full:
            self._used_in_full.add(spec)
            self._check_no_overlap(spec, option, split)
        return split

    def open_for_evaluation(self, split: Split, cap: int | None) -> Split:
        """Return a split that is only evaluated. Streamed files without a cap go to the cache."""
        if not (isinstance(split, StreamedSplit) and split.files and cap is None):
            return split
        cached = self._contents.open_files(split.files, is_cached=True)
        return replace(cached, extents=split.extents, classes=split.classes)

    def divide_by_file(self, split: StreamedSplit) -> dict[str, Split]:
        """Divide a stream's files among the roles, by the source's conditions on `__file__`."""
        source, files, by_role = self._source, split.files, {}
        for option, condition in source.conditions.items():
            where = f"{source.where}.{option}"
            if not files:
                raise no_files_error(where)
            is_held = match_texts(where, condition, [file.relative_name for file in files])
            if all(is_held):
                raise no_training_rows_error(where, condition)
            by_role[option.removesuffix("_split")] = list(compress(files, is_held))
            files = by_role["train"] = list(compress(files, [not each for each in is_held]))
        return {role: self._contents.open_files(own) for role, own in by_role.items()}

    def notes(self) -> list[str]:
        """Return the preview's notes on the splits, rows and files that are not used."""
        contents = self._contents
        folder_splits = contents.folder_splits
        notes = list(contents.notes)
        unused = {name: folder_splits.get(name) for name in self.names if name not in self._used}
        if unused:
            described = (
                f"{name} ({join_names((entry.relative_path for entry in found), 4)})"
                if found
                else name
                for name, found in unused.items()
            )
            fix = ", or read all files as one with a glob" if any(unused.values()) else ""
            notes.append(
                f"Splits that are not used: {join_names(described)}. Name one in val_split or "
                f"test_split{fix}."
            )
        for name in dict.fromkeys(each.split for each in self._slices):
            split = self._opened[name]
            if isinstance(split, SizedSplit) and name not in self._used_in_full:
                slices = [each for each in self._slices if each.split == name]
                if count := count_unsliced_rows(slices, len(split.rows)):
                    notes.append(f"Rows of {name} that are in no slice: {count:,}.")
        for name, found in folder_splits.items():
            # In a name such as unit_test_writing.jsonl, the word may mean something else.
            ambiguous = [entry.relative_path for entry in found if not is_plainly_named(entry)]
            if ambiguous and name not in unused and name != "train":
                notes.append(f"Taken for {name} by a word in the name: {join_names(ambiguous, 4)}.")
        unread = list(contents.unread)
        if contents.opened_places:
            # `val_split: val` takes val/ and leaves dev/, though both count as `validation`.
            in_used = (entry for name in self._used for entry in folder_splits.get(name, ()))
            unread += [
                entry.relative_path
                for entry in in_used
                if entry.place not in contents.opened_places
            ]
        if unread:
            notes.append(f"Not read: {join_names(unread)}.")
        return notes

    @property
    def _hub_name(self) -> str | None:
        """The whole `path`, if it is a Hub name or a folder whose splits `datasets` defines."""
        return None if isinstance(self._source.path, Mapping) else self._contents.loaded_by_name

    @property
    def _tables(self) -> Mapping[str, datasets.Dataset]:
        """The splits, if a slice of them has its rows as written and numbers them from 0."""
        return {} if isinstance(self._source.path, Mapping) else self._contents.tables

    def _is_expression(self, spec: str) -> bool:
        """Return whether an option's value slices or joins splits, and is not the name of one."""
        return spec not in self._contents.openers and ("[" in spec or "+" in spec)

    def _open_once(self, name: str, option: str) -> Split:
        if name not in self._opened:
            self._opened[name] = self._open_by_name(name, option)
        return self._opened[name]

    def _open_by_name(self, name: str, option: str) -> Split:
        """Open the split with a name, or raise an error that lists those that there are."""
        contents = self._contents
        if name in contents.openers:
            self._used.add(name)
            return contents.openers[name]()
        # A folder's split may also be named by the word in its files' names, such as `dev`.
        standard = SPLIT_OF.get(name, "")
        if found := [e for e in contents.folder_splits.get(standard, ()) if name in split_words(e)]:
            self._used.add(standard)
            if is_media_folder(found):
                return contents.openers[standard]()
            return contents.open_found(found)
        raise SamplingError(
            f"{self._source.where}.{option}: there is no split {name!r}, only "
            f"{join_names(self.names)}. Name one of them, or map split names to the data."
        )

    def _open_expression(self, spec: str, option: str) -> Split:
        """Open the rows that an expression such as `train[:80%]+validation` names."""
        where, names = f"{self._source.where}.{option}", split_names(spec)
        splits = {name: self._open_once(name, option) for name in names}
        sized = {name: split for name, split in splits.items() if isinstance(split, SizedSplit)}
        if len(sized) < len(splits):
            return self._join_streams(spec, where, [(name, splits[name]) for name in names])
        slices = parse_slices(spec, where, {name: len(split.rows) for name, split in sized.items()})
        self._slices += slices
        if self._tables:
            check_joinable(sized, where)
            tables = {
                name: self._tables[SPLIT_OF.get(name, name)]
                for name in sized
                if name not in self._tables
            }
            split = self._contents.open_dataset(slice_tables({**self._tables, **tables}, slices))
            extents, list_ranges = (
                extents_of_slices(slices, sized),
                partial(slice_ranges, slices, sized),
            )
            return replace(split, extents=extents, list_ranges=list_ranges)
        if self._hub_name and option == "split" and self._source.exclude:
            if not is_numbered_from_zero(slices, sized):
                subject = f"{self._source.where}.exclude: beside split: {spec!r}"
                raise EXCLUDE_IN_HUB_SLICE.error(Reading.ON_DEMAND, subject)
        check_units(spec, where)
        check_joinable(sized, where)
        return take_slices(self._join_sized(list(sized.values())), slices, sized)

    def _join_sized(self, splits: list[SizedSplit]) -> SizedSplit:
        if len(splits) == 1:
            return splits[0]
        if not self._source.on_demand:
            return join_sized(splits)
        # Blocks are numbered and shuffled over all files of a split, so those are opened as one.
        joined = self._contents.open_files([file for s in splits for file in s.files or ()])
        assert isinstance(joined, SizedSplit)
        return replace(joined, classes=splits[0].classes)

    def _join_streams(self, spec: str, where: str, splits: list[tuple[str, Split]]) -> Split:
        if "[" in spec:
            raise SLICES.error(Reading.STREAMED, f"{where}: {spec!r}")
        if self._source.self_sharding:
            raise SELF_SHARDED_SPLITS.error(Reading.STREAMED, f"{where}: {spec!r}")
        if path := self._hub_name:
            dataset = load_by_name(self._source, path, split=spec)
            return replace(
                self._contents.open_dataset(dataset, is_by_name=True),
                extents=[extent for _, split in splits for extent in split.extents],
                list_ranges=partial(join_ranges, [split for _, split in splits]),
            )
        check_joinable(dict(splits), where)
        return join_streams([(name, s) for name, s in splits if isinstance(s, StreamedSplit)])

    def _check_no_overlap(self, spec: str, option: str, split: Split) -> None:
        """Raise if a split repeats rows, or shares some with a split that another option names."""
        if option == "predict_split":
            return  # Nothing is learned or scored from those rows, so any will do.
        source = self._source
        holds_out = any(not isinstance(self.hold_out(r), str | None) for r in ("val", "test"))
        # `datasets` may give a row twice, as in `train+train`, unless some are held out of those.
        may_repeat = not self._is_expression(spec) or (
            (self._tables or (self._hub_name and source.streaming))
            and not (option == "split" and holds_out)
        )
        for extent in split.extents:
            for (other_spec, other_option), _ in self._extents.find_overlaps([extent]):
                if other_option == option:
                    if may_repeat:
                        continue
                    risk = "held-out rows would leak" if holds_out else "rows would be repeated"
                    problem = f"itself, so {risk}"
                elif self._is_expression(spec) or self._is_expression(other_spec):
                    which = "the training split" if other_option == "split" else other_option
                    problem = f"{which} {other_spec!r}, so held-out rows would leak"
                elif source.path is None:
                    # Objects are compared row by row later, unless `duplicates` keeps them.
                    continue
                else:
                    raise SamplingError(
                        f"{source.where}.path: {extent.name} is in both {other_spec} and {spec}, "
                        "so held-out rows would leak. Give each file to one split."
                    )
                raise SamplingError(
                    f"{source.where}.{option}: {spec!r} overlaps {problem}. Name each row once, "
                    "as in split: train[:80%] with val_split: train[80%:], or hold out a share."
                )
            self._extents.add((spec, option), [extent])
