"""A training split with a length, and the rows that it holds out for `val` and `test`.

The rows are chosen in steps, which all sources take together so that they agree on their groups:

    keep_recalled_rows -> take_rows, for each role -> finish -> withhold -> make_sources
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from lightning_sampling.config.conditions import FILE_COLUMN, Condition
from lightning_sampling.config.reading import check_reading
from lightning_sampling.config.source import Rule
from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.conditions import UNMATCHED, Matcher, no_training_rows_error
from lightning_sampling.mixture.groups import UNDECIDED, GroupSides
from lightning_sampling.mixture.held_out import Splitter, describe_rule
from lightning_sampling.mixture.matching import FoundRows
from lightning_sampling.mixture.recall import SourceRecall
from lightning_sampling.mixture.record import EVALUATED_ROLES
from lightning_sampling.mixture.split import SizedSplit
from lightning_sampling.mixture.split_content import SplitContent
from lightning_sampling.mixture.used_split import WITHHELD, UsedSplit
from lightning_sampling.order.integers import Ints, Keys, ints, keys
from lightning_sampling.order.splits import Flags
from lightning_sampling.sources.key_column import key_of
from lightning_sampling.sources.selection import Selection, evenly_spaced

_SHOWN_VALUES = 64


class TrainingSplit(UsedSplit):
    """The split that `split` names, after `limit`, `filter` and `map`.

    Args:
        rules: How each role's rows are chosen, in the order in which the roles take them.
        added_spans: Ranges of rows that are trained on although a slice leaves them out.
    """

    split: SizedSplit

    def __init__(
        self,
        builder: SourceBuilder,
        name: str,
        content: SplitContent,
        recall: SourceRecall,
        rules: Mapping[str, Rule],
        added_spans: Sequence[tuple[int, int]],
    ) -> None:
        super().__init__(builder, "split", name, content, recall)
        builder, source, self._options = self.builder, self.source, rules
        check_reading(source, builder.config, is_stream=False)
        builder.unused["tokens at the ends of files"] += self.split.leftover_tokens
        self.rules = {role: describe_rule(source, rule) for role, rule in rules.items()}
        self._kept_roles = [
            role
            for role in rules
            if recall.check_rule(role, self.rules[role], builder.config.split_seed)
        ]
        for role in self._kept_roles:
            if self.match and (found := self.match.find(role)):
                self.recalled[role] = found

        rows = builder.preprocess(self._apply_limit(added_spans))
        options = ["hold_out_by"] if self._needs_groups else []
        options += ["stratify_by"] if source.holds_out_amounts else []
        rows = self._read_key_columns(rows, [*options, "partition_by"])
        for option, condition in source.conditions.items():
            matcher = Matcher(f"{source.where}.{option}", condition)
            column = self.read_column(rows, option, condition.by, matcher)
            if option.removesuffix("_split") not in self._kept_roles:
                matcher.check(column.texts, partial(self._list_values, rows, condition.by))
            rows = self._add_key_column(option, column, rows)
        self.all_rows = self.rows["train"] = rows

    def keep_recalled_rows(self, sides: GroupSides) -> None:
        """Hold out the rows that the checkpoint held out, for the roles that it had."""
        if self._kept_roles and not self._keep_if_chosen_again():
            for role in self._kept_roles:
                self._keep(role)
        if "hold_out_by" in self.keys and self.recall.was_trained:
            # Any other group of the source may have been trained on, so no role may take it.
            for role in EVALUATED_ROLES:
                held = self.held_groups.get(role, keys([]))
                sides.decide(role, self._groups_of(self.all_rows), held)

    def take_rows(self, role: str, sides: GroupSides) -> None:
        """Hold out a role's rows by its rule, unless it has none or has its rows already."""
        if role not in self._options or role in self.held_out:
            return
        groups, decided = self.keys.get("hold_out_by"), None
        # No group of a source that has been trained on is free, and the role is refused below.
        if groups and not (self.builder.keeps_release_rules or self.recall.was_trained):
            self._withhold_groups(sides.find_held(groups.hashes, except_for=role))
            decided = sides.find(role, groups.hashes)
        rows = self.rows["train"]
        self.held_out[role], self.rows["train"] = self._choose(rows, role, decided)
        if groups:
            self.held_groups[role] = self._groups_of(self.held_out[role])
            sides.decide(role, self._groups_of(rows), self.held_groups[role])
        if self.recall.was_trained and not self._are_new_rows(self.held_out[role]):
            self.recall.refuse_trained(role, f"this split gave it no {role} rows")

    def finish(self, sides: GroupSides) -> None:
        """Leave out the groups that any source holds out, and cap the evaluated rows."""
        if (groups := self.keys.get("hold_out_by")) and not self.builder.keeps_release_rules:
            self._withhold_groups(sides.find_held(groups.hashes))
        for role, held in self.held_out.items():
            self.rows[role] = self._cap(role, held)

    def withhold(self, numbers: Ints) -> None:
        """Keep the rows with these ascending numbers out of training."""
        self._withhold_at(self.rows["train"].indices_of(numbers))

    def make_sources(self) -> None:
        builder, rows = self.builder, self.rows
        self._give_file_names_to_fields()
        excluded = builder.read_exclusions(rows["train"], self.split.size)
        # Evaluation comes first, so that a mistake in a few rows shows before all are packed.
        ordered = {role: rows[role] for role in (*self.held_out, "train")}
        self.sources = builder.make_role_sources(
            self.all_rows, ordered, self.split.is_table, self.keys.get("partition_by")
        )
        if len(excluded):
            training = self.sources["train"]
            self.sources["train"] = [builder.excluding(each, excluded) for each in training]
        if self.source.split is None:
            del self.sources["train"]

    def _apply_limit(self, added_spans: Sequence[tuple[int, int]]) -> Selection:
        """Return the rows within the slice and `limit`, and any held-out rows outside those."""
        builder, split, limit = self.builder, self.split, self.source.limit
        parsed = builder.select_parsed(split.rows, split.unparsed)
        sliced = parsed.within(_merge_spans([*split.spans, *added_spans]) if split.spans else None)
        kept, others = builder.choose(sliced, limit, "limit")
        held = np.sort(np.concatenate([ints([]), *(f.numbers for f in self.recalled.values())]))
        if len(kept) < len(parsed) and len(kept.indices_of(held)) < len(held):
            room = None if limit is None else max(limit - len(held), 0)
            kept, others = builder.choose(sliced.without(sliced.indices_of(held)), room, "limit")
            kept = parsed.only(parsed.indices_of(np.union1d(kept.numbers(), held)))
        builder.unused["rows beyond limit"] += len(others)
        return kept

    def _choose(
        self, rows: Selection, role: str, decided: Ints | None = None
    ) -> tuple[Selection, Selection]:
        """Divide some rows into those that a role's rule holds out, and the rest."""
        rule, groups = self._options[role], self.keys.get("hold_out_by")
        if not isinstance(rule, Condition):
            if decided is None:
                decided = np.full(len(groups.hashes) if groups else 0, UNDECIDED)
            classes = self.keys.get("stratify_by")
            return Splitter(self.builder, self.all_rows, groups, classes, decided).take(
                rows, role, rule
            )
        column = self.keys[f"{role}_split"]
        rest, held = rows.grouped(column.folder.name, lambda: ints(self._match_rows(rows, role)), 2)
        if not len(rest) and self.source.split is not None:
            raise no_training_rows_error(column.where, rule)
        return held, rest

    def _keep_if_chosen_again(self) -> bool:
        """Take the rows that the rules choose, if those are the checkpoint's. Return if they are.

        Such rows need no list, so this also serves hold-outs that are too large to have one.
        """
        if "hold_out_by" in self.keys or self._kept_roles != list(self._options):
            return False
        held_out, rows = {}, self.all_rows
        try:
            for role in self._options:
                held_out[role], rows = self._choose(rows, role)
        except SamplingError:
            return False
        if not all(self._is_as_recalled(role, held) for role, held in held_out.items()):
            return False
        self.held_out, self.rows["train"] = held_out, rows
        return True

    def _is_as_recalled(self, role: str, held: Selection) -> bool:
        if found := self.recalled.get(role):
            return len(held) == len(found.numbers) and np.array_equal(held.numbers(), found.numbers)
        saved = self.recall.saved_rows("split", role)
        if saved is None or self.recall.change or len(held) != saved.size:
            return False
        sample = held.numbers_at(evenly_spaced(len(held), len(saved.numbers)))
        return np.array_equal(sample, saved.numbers)

    def _keep(self, role: str) -> None:
        """Hold out the checkpoint's rows, and any new rows of their groups or their condition."""
        assert self.match is not None
        rows, found, saved = (
            self.rows["train"],
            self.recalled.get(role),
            self.match.saved.roles[role],
        )
        is_marked = self._mark(rows, role, saved.groups)
        chosen = ints([]) if found is None else rows.indices_of(found.numbers)
        if is_marked is not None and self._may_trust_marks(role, found, is_marked[chosen]):
            chosen = np.flatnonzero(is_marked)
        if not len(chosen) and (found is None or len(found.numbers)):
            if self.recall.was_trained:
                self.recall.refuse_unknown(role, self.match, "filter keeps none" if found else "")
            self.recalled.pop(role, None)
            return
        self.held_out[role], self.rows["train"] = rows.only(chosen), rows.without(chosen)
        if "hold_out_by" in self.keys:
            self.held_groups[role] = np.union1d(saved.groups, self._groups_of(self.held_out[role]))
        elif is_marked is not None:
            self._withhold_at(np.flatnonzero(self._match_rows(self.rows["train"], role)))

    def _mark(self, rows: Selection, role: str, held_groups: Keys) -> Flags | None:
        """Return which rows belong to a role by their condition or group, if it goes by those."""
        if isinstance(self._options[role], Condition):
            return self._match_rows(rows, role)
        if groups := self.keys.get("hold_out_by"):
            return np.isin(groups.hashes, held_groups)[groups.numbers(rows)]
        return None

    def _may_trust_marks(self, role: str, found: FoundRows | None, are_marked: Flags) -> bool:
        """Return whether the condition or the groups still pick no row that was trained on.

        `are_marked` says of each row that the checkpoint held out whether they pick it now.
        """
        assert self.match is not None
        rule = self._options[role]
        column = rule.by if isinstance(rule, Condition) else self.source.hold_out_by
        if column == FILE_COLUMN and self.match.has_renamed_files:
            return False
        return found is None or bool(self.match.change and are_marked.all())

    def _are_new_rows(self, rows: Selection) -> bool:
        """Return whether some rows all came after the checkpoint was saved."""
        assert self.match is not None
        if not len(rows):
            return True
        is_later = rows.numbers_at(ints([0]))[0] >= (self.match.saved.size or 0)
        return bool(is_later and self.match.is_appended_to)

    def _match_rows(self, rows: Selection, role: str) -> Flags:
        column = self.keys[f"{role}_split"]
        return np.array([text != UNMATCHED for text in column.texts], bool)[column.numbers(rows)]

    def _groups_of(self, rows: Selection) -> Keys:
        groups = self.keys["hold_out_by"]
        return groups.hashes[np.unique(groups.numbers(rows))]

    def _withhold_groups(self, is_held: Flags) -> None:
        if is_held.any():
            numbers = self.keys["hold_out_by"].numbers(self.rows["train"])
            self._withhold_at(np.flatnonzero(is_held[numbers]))

    def _withhold_at(self, indices: Ints) -> None:
        rows = self.rows["train"]
        if 0 < len(indices) == len(rows) and self.is_trained:
            raise SamplingError(
                f"{self.source.where}: all of its {len(rows):,} training rows are held out by "
                "another split or source. Give each row to one of them."
            )
        self.withheld = np.union1d(self.withheld, rows.numbers_at(indices))
        self.rows["train"] = rows.without(indices)
        self.builder.unused[WITHHELD] += len(indices)

    def _list_values(self, rows: Selection, column: str | int) -> list[str]:
        """Return some values that a column has, for an error that names one which it has not."""
        if column == FILE_COLUMN:
            return self.find_file_names(rows.where).names
        if names := self._class_names(rows, column):
            return names
        narrowed = rows.with_column(rows.where, column)
        addresses = narrowed.locate(evenly_spaced(len(narrowed), _SHOWN_VALUES))
        with suppress(SamplingError):
            return list(
                dict.fromkeys(str(key_of(row, "", column)) for row in narrowed.read(addresses))
            )
        return []


def _merge_spans(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return ranges in ascending order, with those that overlap joined."""
    merged: list[tuple[int, int]] = []
    for begin, end in sorted(spans):
        if merged and begin <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((begin, end))
    return merged
