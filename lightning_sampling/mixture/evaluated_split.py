"""A split or a slice whose rows all serve one role: `val`, `test` or `predict`."""

from lightning_sampling.config.reading import SELF_SHARDED_SPLITS, Reading, check_reading
from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.groups import NOT_HELD, GroupSides
from lightning_sampling.mixture.matching import FoundRows
from lightning_sampling.mixture.recall import SourceRecall
from lightning_sampling.mixture.split import SizedSplit
from lightning_sampling.mixture.split_content import SplitContent
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.sources.selection import Selection
from lightning_sampling.streams.stream import MOST_ROWS_SEARCHED


class EvaluatedSplit(UsedSplit):
    """The split that `val_split`, `test_split` or `predict_split` names.

    Args:
        is_training_intact: Whether all rows that the checkpoint trained on are still in their
            splits. If some have left, this split's new rows may be those.
    """

    def __init__(
        self,
        builder: SourceBuilder,
        role: str,
        name: str,
        content: SplitContent,
        recall: SourceRecall,
        is_training_intact: bool,
    ) -> None:
        super().__init__(builder, f"{role}_split", name, content, recall)
        source, self.role = self.source, role
        if source.split is None:
            is_stream = bool(source.streaming) or self.split.size is None
            check_reading(source, self.builder.config, is_stream=is_stream)
        saved = recall.saved_rows(self.option, role)
        # A whole split is known by its content, whatever it is called.
        is_same = saved is not None and (
            saved.rule == name or not (self.split.spans or "[" in saved.rule)
        )
        self.is_new = not is_same
        """Whether the role may have rows that the checkpoint did not hold out."""
        if saved and self.match and is_same:
            may_have_moved = self.split.spans or not is_training_intact
            if saved.is_recalled or (self.match.change and may_have_moved):
                self._recall()
            else:
                self.is_new = self.match.change is not None
        elif saved is None and role != "predict" and self._may_have_left_training():
            recall.refuse_trained(role, f"rows may have left the training split: {recall.change}")

        cap = source.evaluation_cap(role)
        rows = self._select(cap, self.recalled.get(role))
        has_groups = role != "predict" and self._needs_groups and self.split.size is not None
        rows = self._read_key_columns(
            rows, ["hold_out_by", "partition_by"] if has_groups else ["partition_by"]
        )
        if not len(rows) and cap != 0:
            raise SamplingError(
                f"{source.where}.{self.option}: has no rows to evaluate. Check the split and the "
                "filter, or remove the option."
            )
        self.rows[role] = rows
        if role != "predict":
            self.held_out[role], self.rules[role] = rows, name

    def claim_groups(self, sides: GroupSides) -> None:
        """Have the groups of this split held out wherever `hold_out_by` names their column."""
        if column := self.keys.get("hold_out_by"):
            groups = self.held_groups[self.role] = column.hashes
            if self.is_new and (sides.find(self.role, groups) == NOT_HELD).any():
                self.recall.refuse_trained(self.role, "it had some of these groups in training")
            sides.decide(self.role, groups, groups)

    def make_sources(self) -> None:
        self._give_file_names_to_fields()
        self.sources[self.role] = self.builder.make_sources(
            self.rows[self.role], self.role, self.split.is_table, self.keys.get("partition_by")
        )

    def _may_have_left_training(self) -> bool:
        """Return whether this new split may have been cut from the source's training split."""
        recall = self.recall
        if not recall.was_trained or (training := recall.matches["split"]).has_only_grown:
            return False
        return self.role in training.saved.roles or training.has_shrunk

    def _recall(self) -> None:
        assert self.match is not None
        found = self.match.find(self.role)
        if found is None or not len(found.numbers):
            self.recall.refuse_unknown(self.role, self.match)
        else:
            self.recalled[self.role] = found

    def _select(self, cap: int | None, found: FoundRows | None) -> Selection:
        """Return at most `cap` rows before `filter`: of those found, or else of the whole split."""
        builder, split = self.builder, self.split
        option = "limit" if self.role == "predict" else f"max_{self.role}_samples"
        if isinstance(split, SizedSplit):
            parsed = builder.select_parsed(split.rows, split.unparsed)
            rows = self._keep_found(parsed, found) if found else parsed.within(split.spans)
            return builder.preprocess(builder.cap(rows, cap, option))
        where = f"{self.source.where}.{self.option}:"
        if self.source.self_sharding:
            raise SELF_SHARDED_SPLITS.error(Reading.STREAMED, where)
        head = self._read_head(MOST_ROWS_SEARCHED if cap is None else cap, cap)
        self._settle_stream_types(lambda: head.values)
        if cap is None and len(head.values) == MOST_ROWS_SEARCHED:
            raise SamplingError(
                f"{where} this stream has over {MOST_ROWS_SEARCHED:,} rows and may not end. Set "
                f"{option}."
            )
        rows = self._select_from_head(range(len(head.values)))
        return self._keep_found(rows, found) if found else rows

    def _keep_found(self, rows: Selection, found: FoundRows) -> Selection:
        kept = rows.only(rows.indices_of(found.numbers))
        if not self.split.spans:
            reason = f"{self.role} rows that the checkpoint did not hold out"
            self.builder.unused[reason] += len(rows) - len(kept)
        return kept
