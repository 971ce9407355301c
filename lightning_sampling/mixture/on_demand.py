"""Open the files of a source with `on_demand`, and make its sources without reading a row."""

from collections.abc import Mapping, Sequence

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.config.load import TokenOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.formats.token_layouts import TokenLayout
from lightning_sampling.files.formats.tokens import row_length
from lightning_sampling.mixture.recipe import Recipe
from lightning_sampling.on_demand.parquet import ParquetRows
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.on_demand.samples import OnDemandSamples
from lightning_sampling.on_demand.selection import BlockSelection
from lightning_sampling.on_demand.source import OnDemandSource
from lightning_sampling.on_demand.tokens import TokenBlocks
from lightning_sampling.sources.keys import KeyColumn
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.source import Source
from lightning_sampling.storage.failures import Failure
from lightning_sampling.storage.rows import Rows

_SHUFFLE_BLOCKS = 16
"""The order depends on it."""


class OnDemandRecipe(Recipe):
    def parsed(self, rows: Rows, unparsed: Sequence[Failure]) -> Selection:
        assert isinstance(rows, BlockRows)
        if isinstance(rows, TokenBlocks) and not self.source.map:
            rows.check_ids(self._tokenizer.vocabulary if self._tokenizer else None)
        return BlockSelection.of(rows)

    def preprocessed(self, rows: Selection) -> Selection:
        """`map` runs as rows are drawn."""
        return rows

    def carved(
        self,
        whole: Selection,
        roles: Mapping[str, Selection],
        is_table: bool,
        keys: KeyColumn | None,
    ) -> dict[str, list[Source]]:
        return {role: self.sized(rows, role, is_table) for role, rows in roles.items()}

    def sized(
        self, rows: Selection, role: str, is_table: bool, keys: KeyColumn | None = None
    ) -> list[Source]:
        assert isinstance(rows, BlockSelection)
        source, config, shuffles = self.source, self.config, role == "train" and self.config.shuffle
        window = (source.shuffle_blocks or _SHUFFLE_BLOCKS) if shuffles else 1
        given = source.name, self.finishes[role], self.bad_rows, rows, window
        mapping = self.preprocessor, self.key("map")
        if config.lm is None or not len(rows) or (role == "train" and source.is_off):
            return [OnDemandSource(*given, *mapping)]
        encoder, is_weighed = self.encoder(is_table), config.weigh_by != "samples"
        return [
            OnDemandSamples(*given, *mapping, encoder=encoder, lm=config.lm, is_weighed=is_weighed)
        ]


def row_groups(files: list[DataFile]) -> ParquetRows:
    for file in files:
        if (name := format_of(file)) != "parquet":
            raise file.error(
                f"is {name}, and on_demand reads only Parquet and token files. Use streaming: true "
                "in its place, or remove it. A small split can be a source of its own."
            )
    return ParquetRows(files)


def token_blocks(
    files: list[DataFile], layouts: list[TokenLayout], lm: LanguageModelConfig | None
) -> TokenBlocks:
    if not files[0].options(TokenOptions).documents:
        length = row_length(files, layouts, lm.max_length if lm else None)
        return TokenBlocks(files, layouts, length)
    if not (lm and lm.packing == "concat" and lm.overflow in (None, "split")):
        raise SamplingError(
            f"{files[0].where}.load.documents: True under on_demand cuts the files into samples, "
            "and never lists the documents. Set lm.packing: concat and leave out lm.overflow, or "
            "remove on_demand."
        )
    return TokenBlocks(files, layouts, lm.max_length)


def refuse_on_demand(source: SourceConfig, kind: str) -> None:
    if source.on_demand:
        raise SamplingError(
            f"{source.where}.on_demand: True reads Parquet and token files, and the path is "
            f"{kind}. Name the files, as in hf://datasets/lab/corpus/data/*.parquet, or "
            "remove it."
        )
