"""A training split that is a stream, which holds out its first rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_sampling.config.reading import check_reading
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.held_out import hold_out_first_rows
from lightning_sampling.mixture.recall import SourceRecall
from lightning_sampling.mixture.split import StreamedSplit
from lightning_sampling.mixture.split_content import SplitContent
from lightning_sampling.mixture.used_split import WITHHELD, UsedSplit
from lightning_sampling.order.integers import Ints, make_key
from lightning_sampling.sources.in_memory import copy_row
from lightning_sampling.sources.pipeline import BATCH_ROWS
from lightning_sampling.streams.head import find_end, read_head
from lightning_sampling.streams.probe import first_items
from lightning_sampling.streams.shards import Shard
from lightning_sampling.streams.stream import Stream

_DEFAULT_SHUFFLE_BUFFER = 1000


class TrainingStream(UsedSplit):
    """The stream that `split` names. `sizes` are the numbers of rows that each role asks for."""

    split: StreamedSplit

    def __init__(
        self,
        builder: SourceBuilder,
        name: str,
        content: SplitContent,
        recall: SourceRecall,
        sizes: Mapping[str, Any],
    ) -> None:
        super().__init__(builder, "split", name, content, recall)
        builder, source, config = self.builder, self.source, builder.config
        check_reading(source, config, is_stream=True)
        self.rules = {role: str(size) for role, size in sizes.items()}
        kept_roles = [role for role in sizes if recall.check_rule(role, self.rules[role], None)]
        sizes = {**sizes, **self._find_saved_sizes(kept_roles)}
        shards, last_row, self._total = self._apply_limit()

        # Setup checks `fields`, the shared columns and the form under `lm` on the first row.
        shares_columns = len(config.sources) > 1 and not config.collate_fn
        needs_example = bool(source.fields or shares_columns or config.lm)
        self._needs_example = needs_example and not source.self_sharding
        self._held = sum(sizes.values())
        head = self._read_head(self._held or int(self._needs_example), source.limit or None)

        first_shard, first_row = head.ends[self._held - 1] if self._held else (0, 0)
        buffer = _DEFAULT_SHUFFLE_BUFFER if source.shuffle_buffer is None else source.shuffle_buffer
        self.stream = Stream(
            where=source.where,
            shards=shards[first_shard:],
            pipeline=builder.pipeline,
            seed=make_key(config.seed, "stream", self.builder.seed_name)
            if config.shuffle
            else None,
            window=max(buffer, 1),
            self_sharding=bool(source.self_sharding),
            first_shard=first_shard,
            first_row=first_row,
            last_row=last_row,
            is_from_files=source.path is not None,
        )
        self._excluded = builder.read_stream_exclusions(self.stream, self.split.shards)
        for role, indices in hold_out_first_rows(source.where, sizes, len(head.values)).items():
            held = self.held_out[role] = self._select_from_head(indices)
            self.rows[role] = self._select_from_head(indices[: source.hold_out(role)[1]])
            builder.unused[f"rows beyond max_{role}_samples"] += len(held) - len(self.rows[role])
            if recall.was_trained:
                self._check_held_out(role, role in kept_roles)

    @property
    def loaded_rows(self) -> int | None:
        return self._total

    def withhold(self, rows: Ints) -> None:
        """Exclude some rows from training. They are numbered as `Source.excluded` numbers them."""
        rows = np.setdiff1d(self.stream.training_rows_among(rows), self.withheld)
        self.withheld = np.union1d(self.withheld, rows)
        self.builder.unused[WITHHELD] += len(np.setdiff1d(rows, self._excluded))

    def make_sources(self) -> None:
        builder, source, head = self.builder, self.source, self._head
        assert head is not None
        self._settle_stream_types(self._map_first_rows)
        self._give_file_names_to_fields()
        for role, rows in self.rows.items():
            self.sources[role] = builder.make_sources(rows, role, self.split.is_table)

        rows_before_training = head.numbers[self._held - 1] + 1 if self._held else 0
        size = None if self._total is None else max(self._total - rows_before_training, 0)
        training = builder.make_stream_source(
            self.stream, size, copy_row(head.values[:1]), self.split.is_table
        )
        if source.split is not None:
            self.sources["train"] = [training.excluding(np.union1d(self._excluded, self.withheld))]
        if self._held or source.limit:
            self.stream.digest()  # Raises if other rows would come first in training.
        if self._needs_example and not head.values and not source.is_off:
            raise self.stream.empty_error()

    def _find_saved_sizes(self, roles: list[str]) -> dict[str, int]:
        """Return how many rows the checkpoint held out for some roles, if it read a stream too."""
        if self.match is None or self.match.saved.size is not None:
            return {}
        return {role: self.match.saved.roles[role].size for role in roles}

    def _check_held_out(self, role: str, was_held_out: bool) -> None:
        """Refuse a role unless the stream's start has given it the checkpoint's rows."""
        assert self.match is not None
        if not was_held_out:
            self.recall.refuse_trained(role, f"this split gave it no {role} rows")
            return
        found = self.match.find(role)
        if found is None or not np.array_equal(found.numbers, self.held_out[role].numbers()):
            obstacle = "a stream can hold out only its first rows, which are others now"
            self.recall.refuse_unknown(role, self.match, obstacle)

    def _map_first_rows(self) -> list[Any]:
        assert self._head is not None
        mapped = self.stream.map_items(first_items(self.stream, self._excluded))
        if values := [*self._head.values, *mapped]:
            return values
        # A filter may keep none of those.
        shards, pipeline = self.split.shards, self.builder.pipeline
        return read_head(shards, None, pipeline, BATCH_ROWS, self.source.limit).values

    def _apply_limit(self) -> tuple[list[Shard], int | None, int | None]:
        """Return the shards within `limit`, the row at which the last one ends, and the length."""
        source, split = self.source, self.split
        if source.limit:
            last, last_row, total = find_end(
                split.shards, split.stored_identity, source.where, source.limit
            )
            return split.shards[: last + 1], last_row, total
        config = self.builder.config
        weights = [source.weight, *(config.groups[name].weight for name in source.groups)]
        has_share = None not in weights and config.epoch_size is not None
        has_count = source.max_samples is not None or has_share or source.is_off
        # Counting may take a request for each file, so it is done only where an epoch needs it.
        if source.num_rows is None and (source.fraction or not has_count):
            return split.shards, None, split.count_rows()
        return split.shards, None, source.num_rows
