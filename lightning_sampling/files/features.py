"""Read the Hugging Face features that Parquet and Arrow files carry in their schemas."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_sampling.cache.stored import features_of
from lightning_sampling.config.load import ColumnarOptions
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.formats.columnar import open_arrow, open_parquet

if TYPE_CHECKING:
    import datasets


def read_features(file: DataFile) -> datasets.Features:
    """Return the features of the columns that are read from a Parquet or Arrow file."""
    import datasets

    if format_of(file) == "parquet":
        with open_parquet(file) as (parquet, _):
            schema = parquet.schema_arrow
    else:
        with open_arrow(file) as opened:
            schema, _ = opened
    columns = file.options(ColumnarOptions).columns or schema.names
    features = (features_of(schema) or {}).items()
    return datasets.Features({name: feature for name, feature in features if name in columns})


def class_mismatch_error(file: DataFile, first: DataFile) -> SamplingError:
    """Return the error for two files of one source that number their classes differently."""
    return file.error(
        f"numbers its classes unlike {first.name}. Make them two sources, which are given one "
        "numbering by name."
    )
