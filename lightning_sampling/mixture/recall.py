"""Match the sources of a config with those that a checkpoint remembers.

The checkpoint's held-out rows stay held out, wherever they now are. Where they cannot be found, or
where a role would get rows that the run may have trained on, that role is refused. A refusal is
only noted here. It is raised when the role's loader is asked for, so that other roles can be used.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.mixture.matching import SplitMatch
from lightning_sampling.mixture.record import DataRecord, RowsRecord, SourceRecord
from lightning_sampling.mixture.split_content import SplitContent

Contents = Mapping[str, SplitContent]
"""A source's open splits, by the option that names each."""


@dataclass
class SourceRecall:
    """One source of the config, and what the checkpoint remembers of it."""

    source: SourceConfig
    saved: SourceRecord | None = None
    saved_name: str | None = None
    matches: dict[str, SplitMatch] = field(default_factory=dict)
    """The splits that both have, by option."""
    refusals: dict[str, str] = field(default_factory=dict)
    """For each role that must not be evaluated, the error's message."""
    overridden: dict[str, str] = field(default_factory=dict)
    """For each role whose options would now choose other rows than it keeps, what has changed."""

    @property
    def was_trained(self) -> bool:
        """Whether the checkpoint has a record of the source, and may have trained on it."""
        return bool(self.saved and self.saved.is_trained and "split" in self.matches)

    @property
    def change(self) -> str | None:
        """How the training split has changed, if it has."""
        return self.matches["split"].change if "split" in self.matches else None

    def saved_rows(self, option: str, role: str) -> RowsRecord | None:
        """Return the rows that a role took from one of the splits, if it took any."""
        return self.matches[option].saved.roles.get(role) if option in self.matches else None

    def check_rule(self, role: str, rule: str, split_seed: int | None) -> bool:
        """Return whether a role that holds rows out of the training split keeps those that it had.

        If the options have changed, this notes the role as overridden or refused. `rule` is the
        text of the option that would now choose the rows, and `split_seed` is None if that has no
        say in them.
        """
        rows, column = self.saved_rows("split", role), self.source.hold_out_by
        if not (self.saved and rows):
            return False
        change, has_condition = None, any(each.startswith("{") for each in (rule, rows.rule))
        if rows.rule != rule:
            change = f"{self.source.where}.{role}_split was {rows.rule}, now {rule}"
        elif split_seed not in (None, self.saved.split_seed) and not has_condition:
            change = f"split_seed was {self.saved.split_seed}, now {split_seed}"
        has_same_groups = self.saved.hold_out_by == (None if column is None else str(column))
        if not self.was_trained:
            return has_same_groups and not change
        if not has_same_groups:
            self.refuse_trained(role, f"hold_out_by was {self.saved.hold_out_by}, now {column}")
        elif change and has_condition:
            self.refuse_trained(role, f"it held out {rows.rule}")
        elif change:
            self.overridden[role] = change
        return role not in self.refusals

    def refuse_trained(self, role: str, reason: str) -> None:
        """Refuse a role whose rows the checkpoint may have trained on."""
        self.refusals.setdefault(role, trained_rows_message(self.source, role, reason))

    def refuse_unknown(self, role: str, match: SplitMatch, obstacle: str = "") -> None:
        """Refuse a role whose recorded rows cannot be found."""
        change = match.change or "its options have changed"
        reason = f"{change}, and {obstacle or match.obstacle}"
        self.refusals.setdefault(role, unknown_rows_message(self.source, role, reason))


def trained_rows_message(source: SourceConfig, role: str, reason: str) -> str:
    return (
        f"{source.where}.{role}_split: would evaluate rows that the checkpoint may have trained "
        f"on, since {reason}. Restore the hold-outs and the hold_out_by that it was trained with, "
        "or evaluate other data. If the rows are only copies, duplicates: keep scores them."
    )


def unknown_rows_message(source: SourceConfig, role: str, reason: str) -> str:
    return (
        f"{source.where}.{role}_split: the rows that the checkpoint held out cannot be found, "
        f"since {reason}. Restore the data, or remove {role}_split. If it is other data, add it "
        "under a new name, and keep the old source with fraction: 0. For a hold-out that lasts "
        "through any change, start a run with hold_out_by on a column of ids, and no streaming."
    )


def recall_sources(
    saved: DataRecord, sources: Mapping[str, SourceConfig], contents: Mapping[str, Contents]
) -> dict[str, SourceRecall]:
    """Return the recall of each source. One with a new name is looked for by its data."""
    recalls = {
        name: _match(source, name, saved, contents[name])
        if name in saved.sources
        else SourceRecall(source)
        for name, source in sources.items()
    }
    gone = [name for name in saved.sources if name not in sources]
    changed = [name for name, recall in recalls.items() if recall.change]
    for name in [name for name in sources if name not in saved.sources]:
        source, own = sources[name], contents[name]
        candidates = [_match(source, other, saved, own) for other in (*gone, *changed)]
        candidates = [each for each in candidates if each.matches]
        found = next(filter(_is_unchanged, candidates), None)
        if any(source.hold_out(role)[0] for role in ("val", "test")):
            found = found or next(filter(_has_same_rows, candidates), None)
        if found:
            recalls[name] = found
            # Two sources that were renamed may read one file, so each should find its own record.
            gone.sort(key=lambda other: other == recalls[name].saved_name)
    return recalls


def _match(source: SourceConfig, name: str, saved: DataRecord, contents: Contents) -> SourceRecall:
    splits = saved.sources[name].splits
    matches = {
        option: SplitMatch(splits[option], content)
        for option, content in contents.items()
        if option in splits
    }
    return SourceRecall(source, saved.sources[name], name, matches)


def _is_unchanged(recall: SourceRecall) -> bool:
    """Return whether a source is known to have the very data of a record."""
    return next(iter(recall.matches.values())).is_same_data


def _has_same_rows(recall: SourceRecall) -> bool:
    """Return whether a source may have the rows that a record's source was trained on."""
    return recall.was_trained and recall.matches["split"].may_have_same_rows
