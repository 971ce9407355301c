"""The Hugging Face features that Parquet and Arrow files carry in their schemas."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_sampling.config.load import ColumnarOptions
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.spans import SpanFile
from lightning_sampling.storage.stored import features_of


def file_features(file: DataFile) -> datasets.Features:
    """Of the columns that are read."""
    is_parquet = format_of(file) == "parquet"
    with file.open(read_ahead=not is_parquet) as stream:
        if is_parquet:
            schema = pq.ParquetFile(SpanFile(stream), pre_buffer=False).schema_arrow
        else:
            is_file = stream.peek(6).startswith(b"ARROW1")
            schema = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream).schema
    columns = file.options(ColumnarOptions).columns or schema.names
    features = (features_of(schema) or {}).items()
    return datasets.Features({name: feature for name, feature in features if name in columns})


def unlike_classes(file: DataFile, first: DataFile) -> SamplingError:
    return file.error(
        f"numbers its classes unlike {first.name}. Make them two sources, which are given one "
        "numbering by name."
    )
