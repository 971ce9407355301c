"""Find the splits that a source's options name, keep them apart, and note what is left over."""

import re
from dataclasses import replace

import datasets

from lightning_sampling.config.module import Config
from lightning_sampling.config.source import HoldOut, SourceConfig
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.files.split_words import SPLIT_OF, is_plainly_named, split_words
from lightning_sampling.mixture.by_datasets import (
    load_by_name,
)
from lightning_sampling.mixture.carving import SizedSplit, Split
from lightning_sampling.mixture.contents import Contents
from lightning_sampling.mixture.overlap import Holders, Holding


class Splits:
    def __init__(self, source: SourceConfig, config: Config) -> None:
        self._source, self._contents = source, Contents(source, config)
        self._opened: dict[str, Split] = {}
        self._holders = Holders[str]()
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
        if name not in self._opened:
            self._opened[name] = self._open(name, option)
            self._check_apart(name, option)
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
        for name, found in in_folder.items():
            # Such as unit_test_writing.jsonl, where the word may mean something else.
            doubtful = [entry.inner for entry in found if not is_plainly_named(entry)]
            if doubtful and name not in unused and name != "train":
                notes.append(f"Taken for {name} by a word in the name: {listing(doubtful, 4)}.")
        # Where `val_split: val` takes val/ and leaves dev/.
        left = (entry for name in self._used for entry in in_folder.get(name, ()))
        unread = contents.unread + [e.inner for e in left if read and e.place not in read]
        return notes + [f"Not read: {listing(unread)}."] * bool(unread)

    def _open(self, name: str, option: str) -> Split:
        if name in self._contents.openers:
            self._used.add(name)
            return self._contents.openers[name]()
        if self._contents.loaded_by_name and ("[" in name or "+" in name):
            dataset = load_by_name(self._source, self._contents.loaded_by_name, split=name)
            return replace(self._contents.wrap(dataset, True), holdings=self._slices(name))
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

    def _slices(self, spec: str) -> list[Holding]:
        """`train[:10%]` is a part of `train`, though its name is another."""
        splits = {
            name: self._contents.openers[name]()
            for name in re.findall(r"(?:^|\+)\s*([\w.]+)", spec)
        }
        sizes = {n: len(s.rows) if isinstance(s, SizedSplit) else 1 for n, s in splits.items()}
        self._used.update(splits)
        return [
            holding._replace(begin=span.from_, end=span.to)
            for span in datasets.ReadInstruction.from_spec(spec).to_absolute(sizes)
            for holding in splits[span.splitname].holdings
        ]

    def _check_apart(self, name: str, option: str) -> None:
        source = self._source
        if source.path is None:
            # One object on both sides is a way to debug, and gets the warning that two sources do.
            return
        holds_out = any(not isinstance(self.hold_out(r), str | None) for r in ("val", "test"))
        for holding in self._opened[name].holdings:
            for other, _ in self._holders.sharing([holding]):
                if other == name and not ("+" in name and name == source.split and holds_out):
                    continue
                if not re.search(r"[\[+]", name + other):
                    raise SamplingError(
                        f"{source.where}.path: {holding.name} is in both {other} and {name}, so "
                        "held-out rows would leak. Give each file to one split."
                    )
                if other == source.split:
                    overlapped = "itself" if other == name else f"the training split {other!r}"
                    raise SamplingError(
                        f"{source.where}.{option}: {name!r} overlaps {overlapped}, so held-out "
                        "rows would leak. Name each row once, or hold out a share, such as 0.1."
                    )
            self._holders.add(name, [holding])
