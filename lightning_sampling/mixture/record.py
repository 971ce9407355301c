"""What a checkpoint remembers of a run's data: its content, its held-out rows and its classes.

A state holds the record as one JSON text. The names of the fields are part of the checkpoint
format, so never rename one. `recording.py` makes a record, and `recall.py` uses a saved one. A role
is what rows are used for: `train`, `val`, `test` or `predict`.

    DataRecord
      SourceRecord      for each source that the run has ever had
        SplitRecord     for each of its options `split`, `val_split` and `test_split` with a split
          RowsRecord    for each role that takes rows from that split
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.files.checksums import FileRecord
from lightning_sampling.order.integers import Ints, Keys, ints, keys
from lightning_sampling.order.log import pack_ascending, unpack_ascending

EVALUATED_ROLES = "test", "val"
MOST_LISTED_ROWS = 1 << 22
"""A record lists at most this many rows of a role, which take 50 MB. Of more it has a sample."""

_no_numbers, _no_digests = partial(ints, []), partial(keys, [])


class DigestRule(NamedTuple):
    """How the digests of a split's rows are made. Only those of one rule can be compared."""

    kind: str
    """`content`; `start`, for a stream's first rows; `place`, for a row's file and number where
    reading it would be a download; or `opaque`, where equal digests do not prove equal rows."""
    columns: tuple[str, ...] | None = None
    root: str = ""
    """The folder that the paths in the rows have in common."""
    dataset: str = ""
    """The class of a dataset whose rows are opaque."""


@dataclass(frozen=True, eq=False)
class RowsRecord:
    """The rows that one role had.

    It lists all held-out rows, unless they are too many. Of training rows it lists only a sample.
    """

    size: int
    numbers: Ints
    """The rows' numbers, in ascending order."""
    digests: Keys = field(default_factory=_no_digests)
    """The digest of each of those rows, or none if they would not tell the rows apart."""
    rule: str = ""
    """The options that chose the rows, as a message shows them."""
    lost: Keys = field(default_factory=_no_digests)
    """The digests of rows that were held out earlier in the run, and have left the data."""
    groups: Keys = field(default_factory=_no_digests)
    """The hashes of the held-out values of `hold_out_by`."""
    cap: int | None = None
    evaluated: Ints = field(default_factory=_no_numbers)
    """The numbers of the rows that were evaluated, if `cap` left some out."""
    is_recalled: bool = False
    """Whether these are only the rows that a changed, named split has in common with an earlier
    checkpoint of the run."""

    @property
    def is_complete(self) -> bool:
        return len(self.numbers) == self.size


@dataclass(frozen=True, eq=False)
class SplitRecord:
    """One split's content, and the rows that each role took from it."""

    size: int | None
    digest_rule: DigestRule
    roles: Mapping[str, RowsRecord]
    files: list[FileRecord] = field(default_factory=list)
    checksum: str = ""
    """A checksum of evenly spaced rows, for a split that has no files."""
    withheld: Ints = field(default_factory=_no_numbers)
    """The rows that were kept out of training because they are held out elsewhere."""
    training_size: int | None = None
    """The number of training rows, if the run has trained on the same rows from its start."""

    @property
    def held_out_digests(self) -> Keys:
        """The digests of all rows that the run holds out of the split, lost ones included."""
        held = [self.roles[role] for role in EVALUATED_ROLES if role in self.roles]
        return np.concatenate([keys([]), *(np.append(rows.digests, rows.lost) for rows in held)])


@dataclass(frozen=True, eq=False)
class SourceRecord:
    """One source of the config."""

    seed_name: str
    """The name from which its random choices are derived. It stays when the source is renamed."""
    is_trained: bool
    """Whether the run could train on the source at any time."""
    splits: Mapping[str, SplitRecord] = field(default_factory=dict)
    """The splits by option. A checkpoint of an earlier release has none."""
    split_seed: int = 0
    hold_out_by: str | None = None
    revision: int = 0
    """How often the training split has changed during the run."""
    keeps_release_rules: bool = False
    """Whether the run began on an earlier release, whose choice of rows it must keep."""
    commits: Mapping[str, str] = field(default_factory=dict)
    """The commit of each Hub repository that the source reads."""
    results: Mapping[str, Any] = field(default_factory=dict)
    """What `map` and the tokenizer made of a few rows (see `results.py`)."""

    def find_role(self, role: str) -> str | None:
        """Return the option of the split from which a role took its rows, if it had any."""
        return next((option for option, each in self.splits.items() if role in each.roles), None)


@dataclass(frozen=True, eq=False)
class DataRecord:
    """All that a checkpoint remembers of a run's data."""

    sources: Mapping[str, SourceRecord] = field(default_factory=dict)
    classes: Mapping[str, list[list[str]]] = field(default_factory=dict)
    """The classes' names in the order of their numbers, by batch key. Only a run that began on an
    earlier release can have several lists under one key."""
    is_from_release: bool = False
    """Whether it stands in for a checkpoint of an earlier release, which has no record."""
    release_lm: Mapping[str, Any] = field(default_factory=dict)
    """The `lm` in the signature of a run that began on an earlier release."""

    def restore_release_rules(self, lm: LanguageModelConfig) -> LanguageModelConfig:
        """Return the options under which a run of an earlier release keeps its samples.

        That release truncated the long rows that it did not split. This one stops at those, and
        names `truncate`. Given to such a run, that option must still split what the release split.
        """
        lm = replace(lm, keeps_release_rules=True, cuts_masked_rows=False)
        before = self.release_lm.get("overflow", "truncate")
        if lm.overflow == "truncate" and before in (None, "split"):
            return replace(lm, overflow=before, truncates_the_rest=True)
        return lm

    @cached_property
    def text(self) -> str:
        """The record as a state holds it."""
        plain = {"sources": self.sources, "classes": self.classes}
        plain |= {"release_lm": self.release_lm} if self.release_lm else {}
        return json.dumps(plain, default=_to_plain, separators=(",", ":"), sort_keys=True)

    @classmethod
    def from_text(cls, text: str) -> "DataRecord":
        plain = json.loads(text)
        sources = {name: _read_source(source) for name, source in plain["sources"].items()}
        record = cls(sources, plain["classes"], release_lm=plain.get("release_lm", {}))
        vars(record)["text"] = text
        return record


def _to_plain(value: Any) -> Any:
    """Return an array as text, or a record's fields without those that have their defaults."""
    if isinstance(value, np.ndarray):
        is_keys = value.dtype == np.uint64
        return (
            base64.b64encode(value.astype("<u8").data).decode()
            if is_keys
            else pack_ascending(value)
        )
    given = {each.name: (getattr(value, each.name), each) for each in fields(value)}
    return {name: own for name, (own, declared) in given.items() if not _is_default(own, declared)}


def _is_default(value: Any, declared: Field[Any]) -> bool:
    if declared.default_factory is not MISSING:
        return not len(value)
    return declared.default is not MISSING and bool(value == declared.default)


def _read_source(plain: dict[str, Any]) -> SourceRecord:
    splits = {option: _read_split(split) for option, split in plain.get("splits", {}).items()}
    return replace(SourceRecord(**plain), splits=splits)


def _read_split(plain: dict[str, Any]) -> SplitRecord:
    kind, columns, *others = plain["digest_rule"]
    return replace(
        SplitRecord(**plain),
        files=[FileRecord(*file) for file in plain.get("files", ())],
        digest_rule=DigestRule(kind, None if columns is None else tuple(columns), *others),
        roles={role: _read_rows(rows) for role, rows in plain["roles"].items()},
        withheld=unpack_ascending(plain.get("withheld", "")),
    )


def _read_rows(plain: dict[str, Any]) -> RowsRecord:
    arrays: dict[str, Any] = {
        key: unpack_ascending(plain.get(key, "")) for key in ("numbers", "evaluated")
    }
    for key in ("digests", "lost", "groups"):
        arrays[key] = keys(np.frombuffer(base64.b64decode(plain.get(key, "")), "<u8"))
    return RowsRecord(**plain | arrays)
