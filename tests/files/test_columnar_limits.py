"""`load.max_row_bytes`, for Parquet and Arrow."""

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import CHUNK_BYTES, Bookmark
from lightning_sampling.files.formats.columnar import read_parquet

from support.data import read_all


@pytest.mark.parametrize("stream", [{}, {"streaming": True, "max_samples": 50}])
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_row_past_the_limit_is_named(name, stream):
    texts = ["x" * (5000 if number == 37 else 900) for number in range(50)]
    kinds = pa.array([f"{number:0100}" for number in range(50)]).dictionary_encode()
    table = pa.table({"id": range(50), "text": texts, "kind": kinds})
    if name == "a.parquet":
        pq.write_table(table, name, row_group_size=20)
    else:
        pyarrow.feather.write_feather(table, name, chunksize=20)

    def read(**load):
        return read_all({"path": name, "load": load, **stream})

    with pytest.raises(SamplingError, match=f"{name}: row 37 is larger than 1,000 .*max_row_bytes"):
        read(max_row_bytes=1000)
    assert read(max_row_bytes=5100) == table.to_pylist()
    assert len(read(max_row_bytes=1000, columns=["id", "kind"])) == 50


@pytest.mark.parametrize("value", ["x" * (4 << 20), np.zeros(1 << 19, int)], ids=["text", "list"])
def test_a_row_that_parquets_footer_gives_away_is_not_decoded(value, monkeypatch):
    pq.write_table(pa.table({"value": [value]}), "a.parquet", compression="zstd")
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with pytest.raises(SamplingError, match="a row from row 0 on is larger than 1,000 bytes"):
        read_all({"path": "a.parquet", "load": {"max_row_bytes": 1000}})


def test_a_value_that_is_stored_once_and_fills_every_row_comes_in_small_chunks():
    texts = pa.DictionaryArray.from_arrays(np.zeros(400, np.int32), ["x" * 100_000])
    pq.write_table(pa.table({"text": texts}), "a.parquet", store_schema=False)
    file = DataFile.local("s", {"max_row_bytes": CHUNK_BYTES}, "a.parquet")
    sizes = [len(chunk.rows) for chunk in read_parquet(file, Bookmark())]
    assert sum(sizes) == 400 and max(sizes) * 100_000 <= CHUNK_BYTES
