"""Open the files of a source with `on_demand`, and make its sources without reading a row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from lightning_sampling.cache.failures import Failure
from lightning_sampling.cache.rows import Rows
from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.config.load import TokenOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.token_layouts import TokenLayout
from lightning_sampling.files.formats.tokens import row_length
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.partitions import split_into_partitions
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.on_demand.documents import DocumentBlocks
from lightning_sampling.on_demand.mapping import BlockMap
from lightning_sampling.on_demand.parquet import ParquetRows
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.on_demand.samples import (
    LanguageModelBlockView,
    cut_masks_error,
    language_model_view,
)
from lightning_sampling.on_demand.selection import BlockSelection
from lightning_sampling.on_demand.tokens import TokenBlocks
from lightning_sampling.on_demand.view import BlockView
from lightning_sampling.on_demand.windows import share_block_cache
from lightning_sampling.sources.key_column import KeyColumn
from lightning_sampling.sources.pipeline import BATCH_ROWS
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source

_SHUFFLE_BLOCKS = 16
"""The default number of blocks in a window. The order depends on it."""


class OnDemandBuilder(SourceBuilder):
    """Builds sources whose `map` and tokenizing run as rows are drawn, and not at setup."""

    def select_parsed(self, rows: Rows, unparsed: Sequence[Failure]) -> Selection:
        assert isinstance(rows, BlockRows)
        if isinstance(rows, TokenBlocks) and not self.source.map:
            rows.check_ids(self._tokenizer.vocabulary if self._tokenizer else None)
        return BlockSelection.of(rows)

    def preprocess(self, rows: Selection) -> Selection:
        """Return the rows with their `map`, which runs as they are drawn."""
        assert isinstance(rows, BlockSelection)
        if not self.source.map:
            return rows
        return replace(rows, map=BlockMap(rows, self.pipeline, self.key("map")))

    def make_sources(
        self, rows: Selection, role: str, is_table: bool, keys: KeyColumn | None = None
    ) -> list[Source]:
        partitions = split_into_partitions(self.source.name, rows, keys)
        sources: list[Source] = []
        for name, part in partitions.items():
            view = self._make_view(part, role, is_table)
            sources.append(source := self._make_source(name, view, role))
            if isinstance(view, LanguageModelBlockView) and role == "train":
                source.replaces_unlabelled = view.may_lack_labels and not self.keeps_release_rules
        return sources

    def _make_view(self, rows: Selection, role: str, is_table: bool) -> BlockView:
        assert isinstance(rows, BlockSelection)
        source, config, shuffles = self.source, self.config, role == "train" and self.config.shuffle
        window = (source.shuffle_blocks or _SHUFFLE_BLOCKS) if shuffles else 1
        if self.lm is None or not len(rows) or (role == "train" and source.is_off):
            return BlockView(rows, window, is_uniform=not self.postprocesses[role].has_functions)
        view = language_model_view(rows, window, self.encoder(is_table), self.lm)
        view.is_weighed_by_tokens = config.needs_mean_lengths
        return view


def block_view_of(source: Source) -> BlockView | None:
    """Return a source's view if the source is read on demand."""
    view = source.view if isinstance(source, SizedSource) else None
    return view if isinstance(view, BlockView) else None


def give_block_cache(uses: Sequence[UsedSplit], limit: int | None) -> None:
    """Give the sources that are read on demand one block cache, of at most `limit` bytes."""
    views, trained = defaultdict(list), set()
    for use in (use for use in uses if use.source.on_demand):
        for source in chain.from_iterable(use.sources.values()):
            if view := block_view_of(source):
                views[source.name].append(view)
            if not use.source.is_off:
                trained.add(source.name)
    share_block_cache(views, trained, limit)


def settle_mapped_types(use: UsedSplit) -> None:
    """Give each column of a source on demand one type. After `map`, the first block's rows decide.

    Call this once the block cache is there.
    """
    builder, sources = use.builder, list(chain.from_iterable(use.sources.values()))
    filled = [source for source in sources if isinstance(source, SizedSource) and source.size]
    if not (builder.source.on_demand and builder.collates_rows and filled):
        return
    rows = filled[-1].selection
    assert isinstance(rows, BlockSelection)
    template, nulls = None, rows.rows.null_columns if isinstance(rows.rows, ParquetRows) else []
    if builder.source.map:
        first = rows.locate(np.arange(min(rows.runs.sizes[0], BATCH_ROWS)))
        first = np.setdiff1d(first, filled[-1].excluded)
        uniform_rows = rows.rows.read_uniform(first[:1]) if rows.rows.has_promotions else []
        mapped = rows.read_tolerantly(first)
        template = builder.template_after_map(mapped, uniform_rows)
        nulls = builder.find_null_results(mapped, rows.rows.read(first[:1]) if nulls else [], nulls)
    for source in sources if builder.source.map or nulls else ():
        source.postprocess = source.postprocess.with_types(template, nulls)


def open_token_blocks(
    files: list[DataFile],
    layouts: list[TokenLayout],
    source: SourceConfig,
    lm: LanguageModelConfig | None,
) -> TokenBlocks:
    """Return token files as blocks of rows, in the form that the source's options need."""
    if not files[0].options(TokenOptions).documents:
        length = row_length(files, layouts, lm.max_length if lm else None)
        return TokenBlocks(files, layouts, length)
    assert lm is not None
    kind = DocumentBlocks if source.map or source.fields else TokenBlocks
    if any(layout.mask for layout in layouts) and not lm.cuts_masked_rows:
        raise cut_masks_error(source.where)
    return kind(files, layouts, lm.max_length)
