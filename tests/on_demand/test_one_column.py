"""Options that need one column of Parquet files read only that column."""

import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import flat, ids, order
from support.training import check_every_resume


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "set").mkdir()
    rng = random.Random(0)
    for number in range(2):
        rows = [
            {
                "id": row,
                "user": row * 7 % 23,
                "label": "abb"[row % 3],
                "meta": {"lang": ["en", "de"][row % 5 == 0]},
                "words": "w" * (1 + row * 5 % 17),
                "blob": rng.randbytes(2000),
            }
            for row in range(120 * number, 120 * number + 120)
        ]
        pq.write_table(pa.Table.from_pylist(rows), f"set/{number}.parquet", row_group_size=16)


def module(on_demand=True, path="set", module_options=None, **source):
    source = {"path": path, "on_demand": on_demand, "fields": {"id": "id"}, **source}
    return SamplingDataModule({"s": source}, **{"batch_size": 4, **(module_options or {})})


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "options",
    [
        {"hold_out_by": "user", "val_split": 0.2},
        {"stratify_by": "label", "val_split": 0.25},
        {"hold_out_by": "user", "stratify_by": "meta.lang", "val_split": 40},
        {"hold_out_by": "user", "folds": 4, "fold": 1},
    ],
)
def test_the_held_out_rows_are_those_of_a_cached_source(options):
    cached, on_demand = module(False, **options), module(**options)
    held_out = ids(on_demand.val_dataloader())
    assert held_out == ids(cached.val_dataloader()) and held_out
    assert sorted(held_out + ids(on_demand.train_dataloader())) == list(range(240))


def test_a_cap_takes_some_of_the_held_out_groups():
    options = {"hold_out_by": "user", "val_split": 0.3}
    capped = ids(module(**options, max_val_samples=20).val_dataloader())
    assert len(set(capped)) == 20 and set(capped) < set(ids(module(**options).val_dataloader()))


@pytest.mark.parametrize("column", ["label", "meta.lang"])
def test_partitions_have_the_rows_of_a_cached_source(column):
    options = {"partition_by": column, "val_split": 0, "limit": 240}
    assert Counter(order(module(**options))) == Counter(order(module(False, **options)))


def test_a_partition_replaces_its_excluded_rows_with_its_own():
    given = order(module(partition_by="label", exclude=[0, 3, 100]))
    assert len(given) == 240 and not {0, 3, 100} & {row for _, row in given}
    assert all(name == f"s/{'abb'[row % 3]}" for name, row in given)


@pytest.mark.parametrize("by", ["words", "user"])
def test_bucketing_sorts_by_a_column(by):
    def spread(**bucketing):
        data = module(module_options=bucketing)
        length = {"words": lambda row: row * 5 % 17, "user": lambda row: row * 7 % 23}[by]
        batches = [batch["id"].tolist() for batch in data.train_dataloader()]
        assert sorted(flat(batches)) == list(range(240))
        return sum(max(map(length, batch)) - min(map(length, batch)) for batch in batches)

    assert spread(bucketing={"by": by}) < spread() / 4


def test_setup_fetches_only_the_column(server):
    path = f"{server.url}/set/{{0..1}}.parquet"
    module(path=path, hold_out_by="user", val_split=0.2).setup("fit")
    assert 0 < server.sent < 240 * 2000 / 4


@pytest.mark.slow
def test_a_resume_is_exact():
    options = {"partition_by": "label", "hold_out_by": "user", "val_split": 0.1, "max_samples": 24}
    check_every_resume(lambda: module(**options))


@pytest.mark.parametrize(
    "source, options, message",
    [
        ({"partition_by": "lable"}, {}, r"'lable' is no column"),
        ({"partition_by": "meta"}, {}, r"'meta' holds .* no key"),
        ({"partition_by": "label", "map": dict}, {}, r"partition_by: 'label' .*map"),
        ({}, {"bucketing": {"by": len}}, r"bucketing.* column"),
    ],
)
def test_what_needs_more_than_a_column_is_refused(source, options, message):
    with pytest.raises(SamplingError, match=message):
        module(module_options=options, **source).setup("fit")


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_null_key_is_named_unless_its_row_is_not_used(on_demand):
    table = pa.table({"id": range(6), "z": [1, 2, 1, 2, None, 1]})
    pq.write_table(table, "z.parquet", row_group_size=2)
    with pytest.raises(SamplingError, match="partition_by: .*'z'.*row 4|row 4.*'z'"):
        module(on_demand, "z.parquet", partition_by="z").setup("fit")
    data = module(on_demand, "z.parquet", partition_by="z", split="train[:4]")
    assert sorted(order(data)) == [("s/1", 0), ("s/1", 2), ("s/2", 1), ("s/2", 3)]
