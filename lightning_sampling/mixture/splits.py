"""Find the splits that a source's options name, keep them apart, and note what is left over."""

import re
from collections.abc import Mapping
from dataclasses import replace

from lightning_sampling.config.module import Config
from lightning_sampling.config.source import HoldOut, SourceConfig
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.files.split_words import SPLIT_OF, is_plainly_named, split_words
from lightning_sampling.mixture.by_datasets import load_by_name
from lightning_sampling.mixture.carving import SizedSplit, Split
from lightning_sampling.mixture.contents import Contents
from lightning_sampling.mixture.overlap import Holders, Holding
from lightning_sampling.mixture.slices import (
    Slice,
    check_units,
    count_left_out,
    holdings_of,
    read_slices,
    sliced,
)
from lightning_sampling.storage.parts import Runner


class Splits:
    def __init__(self, source: SourceConfig, config: Config, runner: Runner) -> None:
        self._source, self._contents = source, Contents(source, config, runner)
        self._opened: dict[str, Split] = {}
        self._wholes: dict[str, Split] = {}
        self._sliced: dict[str, SizedSplit] = {}
        self._slices: list[Slice] = []
        self._holders = Holders[tuple[str, str]]()
        """Each split that is open, and the option that names it."""
        self._used: set[str] = set()

    @property
    def names(self) -> list[str]:
        return list(self._contents.openers)

    def hold_out(self, role: str) -> HoldOut:
        """A whole number is a split's name if there is such a split."""
        held = self._source.hold_out(role)[0]
        named = (name for name in self.names if re.fullmatch(r"\d+(_\d+)*", name))
        held = next((name for name in named if int(name) == held), held)
        if held is not None and held == self._source.split:
            raise SamplingError(
                f"{self._source.where}.{role}_split: {held} is also the training split. Name "
                "another, or a share."
            )
        return held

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
        if self._is_slice(name):
            # Even if it is open, since two roles may share only a split that has a name.
            self._check_apart(name, option, split := self._slice(name, option))
            return split
        if name not in self._opened:
            self._opened[name] = self._whole(name, option)
            self._check_apart(name, option, self._opened[name])
        return self._opened[name]

    def notes(self) -> list[str]:
        """What was found and is not used."""
        contents = self._contents
        in_folder, read = contents.in_folder, contents.read
        notes = list(contents.doubts)
        unused = {name: in_folder.get(name) for name in self.names if name not in self._used}
        if unused:
            described = (
                f"{name} ({listing((entry.inner for entry in found), 4)})" if found else name
                for name, found in unused.items()
            )
            fix = ", or read all files as one with a glob" if any(unused.values()) else ""
            notes.append(
                f"Splits that are not used: {listing(described)}. Name one in val_split or "
                f"test_split{fix}."
            )
        for name, split in self._sliced.items():
            slices = [each for each in self._slices if each.split == name]
            if name not in self._opened and (count := count_left_out(slices, len(split.rows))):
                notes.append(f"Rows of {name} that are in no slice: {count:,}.")
        for name, found in in_folder.items():
            # Such as unit_test_writing.jsonl, where the word may mean something else.
            doubtful = [entry.inner for entry in found if not is_plainly_named(entry)]
            if doubtful and name not in unused and name != "train":
                notes.append(f"Taken for {name} by a word in the name: {listing(doubtful, 4)}.")
        # Where `val_split: val` takes val/ and leaves dev/.
        left = (entry for name in self._used for entry in in_folder.get(name, ()))
        unread = contents.unread + [e.inner for e in left if read and e.place not in read]
        return notes + [f"Not read: {listing(unread)}."] * bool(unread)

    @property
    def _loaded_by_name(self) -> str | None:
        """`datasets` slices such a path itself, and numbers each slice's rows from 0."""
        return None if isinstance(self._source.path, Mapping) else self._contents.loaded_by_name

    def _is_slice(self, name: str) -> bool:
        return name not in self._contents.openers and ("[" in name or "+" in name)

    def _whole(self, name: str, option: str) -> Split:
        if name not in self._wholes:
            self._wholes[name] = self._open(name, option)
        return self._wholes[name]

    def _open(self, name: str, option: str) -> Split:
        if name in self._contents.openers:
            self._used.add(name)
            return self._contents.openers[name]()
        usual = SPLIT_OF.get(name, "")
        if found := [e for e in self._contents.in_folder.get(usual, ()) if name in split_words(e)]:
            self._used.add(usual)
            if self._contents.loaded_by_name:
                return self._contents.openers[usual]()
            return self._contents.of_files(found)
        raise SamplingError(
            f"{self._source.where}.{option}: there is no split {name!r}, only "
            f"{listing(self.names)}. Name one of them, or map split names to the data."
        )

    def _slice(self, spec: str, option: str) -> Split:
        where = f"{self._source.where}.{option}"
        if self._source.streaming and self._loaded_by_name and "[" not in spec:
            # `datasets` can stream whole splits one after another.
            wholes = [self._whole(name.strip(), option) for name in spec.split("+")]
            return self._by_datasets(spec, [held for whole in wholes for held in whole.holdings])

        def size_of(name: str) -> int:
            whole = None if self._source.streaming else self._whole(name, option)
            if not isinstance(whole, SizedSplit):
                raise SamplingError(
                    f"{where}: {spec!r} needs random access and a length, which a stream has not. "
                    "Name one whole split, and take its first rows with limit or a whole number in "
                    "val_split."
                )
            self._sliced[name] = whole
            return len(whole.rows)

        self._slices += (slices := read_slices(spec, where, size_of))
        if self._loaded_by_name:
            return self._by_datasets(spec, holdings_of(slices, self._sliced))
        check_units(spec, where)
        return sliced(slices, self._sliced, where)

    def _by_datasets(self, spec: str, holdings: list[Holding]) -> Split:
        dataset = load_by_name(self._source, str(self._loaded_by_name), split=spec)
        return replace(self._contents.wrap(dataset, True), holdings=holdings)

    def _check_apart(self, name: str, option: str, split: Split) -> None:
        if option == "predict_split":
            return  # Nothing is learned or scored from those rows, so any will do.
        source = self._source
        holds_out = any(not isinstance(self.hold_out(r), str | None) for r in ("val", "test"))
        may_repeat = not self._is_slice(name) or (
            self._loaded_by_name and not (option == "split" and holds_out)
        )
        for holding in split.holdings:
            for (other, of_option), _ in self._holders.sharing([holding]):
                if of_option == option:
                    if may_repeat:
                        continue
                    risk = "held-out rows would leak" if holds_out else "rows would be repeated"
                    problem = f"itself, so {risk}"
                elif self._is_slice(name) or self._is_slice(other):
                    which = "the training split" if of_option == "split" else of_option
                    problem = f"{which} {other!r}, so held-out rows would leak"
                elif source.path is None:
                    # One object on both sides is a way to debug, and gets a warning.
                    continue
                else:
                    raise SamplingError(
                        f"{source.where}.path: {holding.name} is in both {other} and {name}, so "
                        "held-out rows would leak. Give each file to one split."
                    )
                raise SamplingError(
                    f"{source.where}.{option}: {name!r} overlaps {problem}. Name each row once, "
                    "as in split: train[:80%] with val_split: train[80%:], or hold out a share."
                )
            self._holders.add((name, option), [holding])
