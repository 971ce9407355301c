"""A stream gives the same batches whether it hands over columns or rows."""

import datetime
import random
from decimal import Decimal
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.loader import reader
from lightning_sampling.loader.collate import collate
from lightning_sampling.streams import lane_reader
from lightning_sampling.streams.columns import ColumnarRows

from support.data import Numbers

NAN, DAY = float("nan"), datetime.date(2024, 1, 2)
KINDS = [
    (pa.int8(), [-128, 0, 7]),
    (pa.int64(), [-(2**63), 2**63 - 1]),
    (pa.uint32(), [0, 2**32 - 1]),
    (pa.uint64(), [1] * 50 + [2**64 - 1]),
    (pa.float16(), [0.5, 3.0]),
    (pa.float32(), [0.1, NAN, -0.0, 3.0]),
    (pa.float64(), [0.1, float("inf"), 1e300]),
    (pa.bool_(), [True, False]),
    (pa.string(), ["", "2024-01-02", "é\0😀", "7"]),
    (pa.large_string(), ["a", "b"]),
    (pa.dictionary(pa.int8(), pa.string()), ["x", "y"]),
    (pa.binary(), [b"", b"\xff"]),
    (pa.date32(), [DAY]),
    (pa.decimal128(5, 2), [Decimal("1.50")]),
    (pa.list_(pa.int32()), [[1, 2], [3, 4]]),
    (pa.list_(pa.int32()), [[1, 2]] * 200 + [[3], [], [4, None]]),
    (pa.list_(pa.int32()), [[]]),
    (pa.list_(pa.uint8(), 1), [[1], [255]]),
    (pa.large_list(pa.float64()), [[0.1, 2.0], [NAN, 1e-300]]),
    (pa.list_(pa.float32()), [[0.1], [2.0]]),
    (pa.list_(pa.bool_()), [[True, False]]),
    (pa.list_(pa.string()), [["a"], ["b", "c"]]),
    (pa.list_(pa.list_(pa.int16())), [[[1], [2]], [[3], [4]]]),
    (pa.struct({"a": pa.int8(), "b": pa.string()}), [{"a": 1, "b": "x"}, {"a": 2, "b": None}]),
]


def write_files(rng, folder):
    """Write Parquet files. A few have a column of another type or position, or lack one."""
    Path(folder).mkdir()
    shared = {name: rng.choice(KINDS) for name in "abcd"}
    for number in range(rng.choice([1, 3, 8])):
        kinds, size = dict(shared), rng.randint(1, 300)
        if rng.random() < 0.15:
            del kinds["b"]
            kinds |= {"b": rng.choice(KINDS)} if rng.random() < 0.7 else {}
        columns = {}
        for name, (kind, values) in kinds.items():
            share = 0 if pa.types.is_fixed_size_list(kind) else rng.choice([0] * 6 + [0.01, 0.5])
            cells = [None if rng.random() < share else rng.choice(values) for _ in range(size)]
            columns[name] = pa.array(cells, kind)
        table = pa.table({"id": range(1000 * number, 1000 * number + size), **columns})
        pq.write_table(table, f"{folder}/{number}.parquet", row_group_size=rng.choice([37, 1000]))
    return folder


def exactly(value):
    if isinstance(value, dict):
        return [(key, exactly(item)) for key, item in value.items()]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.is_contiguous(), value.numpy().tobytes()
    return repr(value)


def run(sources, rank=0, ranks=1, **module):
    """Return each batch with its origin, and then the state or the error."""
    seen = []
    try:
        data = SamplingDataModule(sources, **module)
        loader = data.train_dataloader(rank, ranks)
        for batch in islice(loader, 12):
            seen.append((exactly(batch), data.origin))
        seen.append(loader.state_dict())
    except SamplingError as error:
        seen.append(str(error))
    return seen


def by_both_paths(monkeypatch, *arguments, **module):
    """Check that columns and rows give one outcome. Return it, and how often columns were used."""
    made = []

    def counting_collate(rows, *rest):
        if isinstance(rows, ColumnarRows):
            made.append(rows)
        return collate(rows, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(reader, "collate", counting_collate)
        patch.setattr(lane_reader, "_LEAST_FOR_COLUMNS", 1)
        fast = run(*arguments, **module)
        patch.setattr(lane_reader, "_LEAST_FOR_COLUMNS", float("inf"))
        assert fast == run(*arguments, **module)
    return fast, len(made)


def streamed(path, **options):
    return {"path": path, "streaming": True, "max_samples": 2000, **options}


@pytest.mark.slow
def test_columns_give_the_batches_origins_states_and_errors_of_rows(monkeypatch):
    by_columns = 0
    for seed in range(25):
        rng = random.Random(seed)
        fields = rng.choice(
            [None, None, {"x": "c", "y": "id", "z": "c"}, {"x": ["id"]}, {"b": "b"}]
        )
        buffer = rng.choice([None, 5, 100, 1000])
        options = {"shuffle_buffer": buffer, "fields": fields}
        names = ["s", "t"][: rng.choice([1, 1, 2])]
        sources = {name: streamed(write_files(rng, f"{name}{seed}"), **options) for name in names}
        module = {"batch_size": rng.choice([1, 16, 50]), "shuffle": buffer is not None}
        module["batching"] = rng.choice(["mixed", "per_source"])
        layout = rng.choice([(0, 1), (1, 2)])
        by_columns += by_both_paths(monkeypatch, sources, *layout, **module)[1] > 0
    assert by_columns >= 10


@pytest.mark.parametrize(("kind", "values"), KINDS, ids=[str(kind) for kind, _ in KINDS])
def test_each_type_is_collated_as_its_rows_are(kind, values, monkeypatch):
    cells = pa.array(random.Random(0).choices(values, k=400), kind)
    pq.write_table(pa.table({"x": cells}), "a.parquet")
    sources = {"s": streamed("a.parquet", shuffle_buffer=50)}
    assert by_both_paths(monkeypatch, sources, batch_size=20)[1]


def test_a_batch_has_only_the_columns_that_its_sources_share(monkeypatch):
    pq.write_table(pa.table({"other": range(99), "id": range(99)}), "a.parquet")
    sources = {"s": streamed("a.parquet"), "few": Numbers(200)}
    seen, made = by_both_paths(monkeypatch, sources, batch_size=4)
    assert made and {tuple(key for key, _ in batch) for batch, _ in seen[:-1]} == {("id",)}


@pytest.mark.parametrize(
    "bad",
    [
        pa.array([b"a"] * 150 + [b"\xff"] * 50).view(pa.string()),
        pa.array([0] * 150 + [2**31 - 1] * 50, pa.date32()),
    ],
    ids=["text", "date"],
)
def test_a_value_that_cannot_be_read_is_named_at_the_same_step(bad, monkeypatch):
    pq.write_table(pa.table({"x": bad}), "a.parquet")
    sources = {"s": streamed("a.parquet", shuffle_buffer=50)}
    seen, made = by_both_paths(monkeypatch, sources, batch_size=25)
    assert made == len(seen) - 1 == 6 and "150 of a.parquet" in seen[-1].replace(
        f"{Path.cwd()}/", ""
    )
