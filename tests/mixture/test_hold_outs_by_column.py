"""`hold_out_by`, `stratify_by` and `folds`, and the transforms that only some roles get."""

import random
from collections import Counter
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.model_selection import StratifiedGroupKFold
from torch.utils.data import TensorDataset

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import flat, write_jsonl
from support.training import check_every_resume


def visits(count=600, patients=80, seed=0, is_mixed=False):
    """A patient has one label, unless `is_mixed`."""
    rng = random.Random(seed)
    labels = rng.choices(range(3), [12, 5, 2], k=patients)
    drawn = rng.choices(range(patients), [1 + n % 5 for n in range(patients)], k=count)
    return [
        {"id": n, "patient": p, "label": rng.choice(labels if is_mixed else [labels[p]])}
        for n, p in enumerate(drawn)
    ]


def sides(data, name="s", split_seed=0, **options):
    """Return the row numbers that each role gets."""
    source = {"path" if isinstance(data, str) else "dataset": data, **options}
    module = SamplingDataModule({name: source}, 999, split_seed=split_seed, collate_fn=list)
    loaders = module.train_dataloader(), module.val_dataloader(), module.test_dataloader()
    rows = [sorted(flat(module.origin.rows for _ in loader)) for loader in loaders]
    return dict(zip(("train", "val", "test"), rows, strict=True))


def values(rows, numbers, column):
    return Counter(rows[number][column] for number in numbers)


def assert_apart(rows, by_side, column="id"):
    assert sorted(flat(by_side)) == list(range(len(rows)))
    groups = [values(rows, side, column) for side in by_side]
    assert sum(map(len, groups)) == len({row[column] for row in rows})


def test_a_group_is_on_one_side_in_every_source_whatever_its_name_order_size_and_format():
    rows, options = visits(3000, 4000), {"hold_out_by": "patient", "val_split": 0.2}
    first = sides(rows, test_split=0.1, **options)
    assert_apart(rows, first.values(), "patient")
    assert len(first["val"]) == pytest.approx(600, rel=0.15)
    assert len(first["test"]) == pytest.approx(300, rel=0.2)
    held = set(values(rows, first["val"], "patient"))

    some = random.Random(1).sample(rows, 900)
    as_text = [row | {"patient": str(row["patient"])} for row in some]
    pq.write_table(pa.Table.from_pylist(some).cast(_FLOATS), "some.parquet")
    shuffled = datasets.Dataset.from_list(some[::-1]).select(range(899, -1, -1))
    for other in (some, write_jsonl("some.jsonl", as_text), "some.parquet", shuffled):
        found = values(some, sides(other, "other", **options)["val"], "patient")
        assert set(found) == held & {row["patient"] for row in some}
    assert sides(rows, test_split=0.1, **options | {"val_split": 0.4})["test"] == first["test"]
    assert sides(rows, split_seed=1, **options)["val"] != first["val"]


_FLOATS = pa.schema({"id": pa.int64(), "patient": pa.float32(), "label": pa.int64()})


def test_a_number_of_rows_takes_whole_groups_until_it_is_reached():
    rows = visits()
    found = sides(rows, hold_out_by="patient", val_split=40, test_split=30)
    assert_apart(rows, found.values(), "patient")
    largest = max(values(rows, range(600), "patient").values())
    assert 40 <= len(found["val"]) < 40 + largest and 30 <= len(found["test"]) < 30 + largest


@pytest.mark.parametrize("seed", range(6))
def test_each_class_is_held_out_within_one_row(seed):
    rng = random.Random(seed)
    sizes = [10, *(rng.randint(1, 90) for _ in range(12))]
    rows = [{"label": f"c{c}"} for c, size in enumerate(sizes) for _ in range(size)]
    rng.shuffle(rows)
    found = sides(rows, split_seed=seed, stratify_by="label", val_split=0.2, test_split=37)
    assert sorted(flat(found.values())) == list(range(len(rows)))
    assert (len(found["val"]), len(found["test"])) == (-(-len(rows) // 5), 37)
    for role, share in (("val", 0.2), ("test", 37 / len(rows))):
        counts = values(rows, found[role], "label")
        assert all(abs(counts[f"c{c}"] - share * size) < 1 for c, size in enumerate(sizes))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_mixed", [False, True])
def test_each_class_is_held_out_within_one_group(seed, is_mixed):
    rows = visits(seed=seed, is_mixed=is_mixed)
    options = {"hold_out_by": "patient", "stratify_by": "label", "split_seed": seed}
    found = sides(rows, val_split=0.2, test_split=0.1, **options)
    assert_apart(rows, found.values(), "patient")
    cells = Counter((row["label"], row["patient"]) for row in rows)
    for label, size in values(rows, range(600), "label").items():
        largest = max(count for (own, _), count in cells.items() if own == label)
        for role, share in (("val", 0.2), ("test", 0.1)):
            assert abs(values(rows, found[role], "label")[label] - share * size) <= largest


@pytest.mark.mostly_slow
@pytest.mark.parametrize("classes", [None, "label"])
@pytest.mark.parametrize("groups", [None, "patient"])
def test_folds_are_disjoint_and_cover_all_but_the_test_rows(groups, classes):
    rows, options = visits(), {"hold_out_by": groups, "stratify_by": classes, "test_split": 0.1}
    runs = [sides(rows, folds=5, fold=fold, **options) for fold in range(5)]
    for run in runs:
        assert_apart(rows, run.values(), groups or "id")
        assert run["test"] == sides(rows, **options)["test"]
    assert_apart(rows, [runs[0]["test"], *(run["val"] for run in runs)], groups or "id")
    if not groups:
        assert np.ptp([len(run["val"]) for run in runs]) <= 1
    for label in range(3) if classes and not groups else ():
        assert np.ptp([values(rows, run["val"], "label")[label] for run in runs]) <= 1


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.slow
def test_grouped_folds_are_as_balanced_as_scikit_learns(is_mixed):
    def error(rows, folds):
        totals = values(rows, range(len(rows)), "label")
        shares = [values(rows, fold, "label")[c] / totals[c] for fold in folds for c in totals]
        return np.abs(np.array(shares) - 1 / 5).mean()

    ours, theirs = [], []
    for seed in range(8):
        rows = visits(seed=seed, is_mixed=is_mixed)
        options = {"hold_out_by": "patient", "stratify_by": "label", "folds": 5}
        ours.append(error(rows, [sides(rows, fold=n, **options)["val"] for n in range(5)]))
        columns = ([row[key] for row in rows] for key in ("id", "label", "patient"))
        theirs.append(error(rows, [val for _, val in StratifiedGroupKFold(5).split(*columns)]))
    assert np.mean(ours) <= 1.1 * np.mean(theirs)


def test_few_groups_still_fill_every_fold():
    rows = [{"id": n, "site": n % 5} for n in range(50)]
    folds = [sides(rows, hold_out_by="site", folds=5, fold=n)["val"] for n in range(5)]
    assert_apart(rows, folds, "site")
    assert list(map(len, folds)) == [10] * 5


def test_these_hold_outs_never_move():
    rows, by = visits(30, 12), {"hold_out_by": "patient", "stratify_by": "label"}
    found = [
        sides(rows, **amount, **{key: by[key] for key in keys})["val"]
        for amount in ({"val_split": 0.2}, {"folds": 4})
        for keys in ([], ["hold_out_by"], ["stratify_by"], by)
    ]
    assert found == [
        [0, 9, 11, 16, 22, 26],
        [13],
        [0, 7, 15, 20, 22, 29],
        [8, 12, 14, 18, 25, 29],
        [5, 8, 9, 13, 21, 26, 28, 29],
        [1, 5, 9, 11, 17, 24, 27],
        [6, 7, 11, 12, 16, 17, 19, 23],
        [6, 7, 10, 19, 21, 26, 29],
    ]


class Pictures:
    """A dataset that lists its classes and labels as torchvision's do."""

    class_to_idx, reads = {"cat": 0, "dog": 1}, 0

    def __init__(self, size):
        self.targets = [int(n % 10 == 0) for n in range(size)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        Pictures.reads += 1
        return torch.zeros(2), self.targets[index]


def test_a_column_may_be_a_position_a_path_or_made_by_map():
    Pictures.reads = 0
    SamplingDataModule(
        {"s": {"dataset": Pictures(1000), "val_split": 0.1, "stratify_by": 1}}
    ).setup()
    assert Pictures.reads < 100
    labels = (torch.arange(1000) % 10 == 0).long()
    nested = [{"meta": {"label": label}} for label in labels.tolist()]
    for dataset, options in (
        (Pictures(1000), {"stratify_by": 1}),
        (TensorDataset(torch.zeros(1000), labels), {"stratify_by": 1}),
        (write_jsonl("nested.jsonl", nested), {"stratify_by": "meta.label"}),
        (range(1000), {"map": lambda n: {"label": n % 10 == 0}, "stratify_by": "label"}),
    ):
        assert labels[sides(dataset, val_split=0.1, **options)["val"]].sum() == 10


def test_a_row_whose_key_cannot_be_read_is_a_bad_row():
    class Broken(list):
        def __getitem__(self, index):
            return 1 / 0 if index == 7 else super().__getitem__(index)

    options = {"hold_out_by": "patient", "stratify_by": "label", "val_split": 0.3}
    found = sides(Broken(visits(90, 30)), max_bad_rows=1, **options)
    assert sorted(flat(found.values())) == [n for n in range(90) if n != 7]
    with pytest.raises(SamplingError, match="row 7: reading it failed with ZeroDivisionError"):
        sides(Broken(visits(90, 30)), **options)


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hold_out_by": "patent", "folds": 2}, "hold_out_by: there is no column 'patent', only"),
        ({"stratify_by": "gap", "folds": 2}, "stratify_by: .*'gap' is null .* 1 of 40 .* row 3"),
        ({"hold_out_by": "site", "folds": 4}, "folds: 4 is too many, .* 'site' has only 3 groups"),
        ({"hold_out_by": "site", "stratify_by": "id", "folds": 4}, "has only 3 groups"),
        ({"folds": 41}, "folds: 41 is too many, since there are only 40 rows"),
        ({"hold_out_by": "site", "val_split": 0.001}, "3 groups in .*'site' leave val no rows"),
        ({"hold_out_by": "meta", "folds": 2}, "the column 'meta' holds .* which is no key"),
        ({"folds": 3, "fold": 3}, "fold: 3 is not below folds"),
        ({"fold": 0}, "fold: 0 is one of no folds"),
        ({"folds": 3, "val_split": 4}, "val_split: 4 conflicts with folds"),
        ({"hold_out_by": "site"}, "hold_out_by: 'site' chooses the rows of a share"),
        ({"stratify_by": "site", "val_split": "dev"}, "stratify_by: 'site' chooses"),
        ({"stratify_by": ["id"], "folds": 2}, r"stratify_by: \['id'\] is not a column"),
        ({"eval_transform": str}, "eval_transform: .* has no rows to run on"),
        ({"train_transform": str, "split": None}, "train_transform: .* conflicts with split: null"),
    ],
)
def test_bad_input_is_named(options, message, is_file):
    rows = [
        {"id": n, "site": n % 3, "gap": None if n == 3 else n, "meta": {"a": 1}} for n in range(40)
    ]
    with pytest.raises(SamplingError, match=f"^sources.s.*{message}"):
        sides(write_jsonl("rows.jsonl", rows) if is_file else rows, **options)


@pytest.mark.parametrize("option", ["hold_out_by", "stratify_by", "partition_by", "folds"])
def test_a_stream_refuses_what_needs_all_rows(option):
    options = {option: 2} | ({} if option == "folds" else {"val_split": 2})
    with pytest.raises(SamplingError, match=f"{option}: 2 needs a pass over all rows"):
        sides(write_jsonl("rows.jsonl", visits()), streaming=True, **options)


def _marking(mark):
    return lambda row: row | {"marks": row.get("marks", "") + mark}


@pytest.mark.parametrize("streams", [False, True])
def test_each_side_has_its_own_transform_after_the_shared_one(streams):
    source = {"path": write_jsonl("rows.jsonl", visits(20)), "streaming": streams, "max_samples": 9}
    source |= {f"{kind}transform": _marking(f"{kind}|") for kind in ("", "train_", "eval_")}
    data = SamplingDataModule({"s": source | {"val_split": 3, "test_split": 2}}, 9)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    marks = [set(flat(batch["marks"] for batch in loader)) for loader in loaders]
    assert marks == [{"|train_|"}, {"|eval_|"}, {"|eval_|"}]


def _masked(rows):
    noise = torch.rand(len(rows)) + random.random() + np.random.rand()
    return {"values": torch.tensor(rows) + noise}


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.slow
def test_a_random_collate_fn_repeats_after_a_resume_and_between_validations():
    def module(**options):
        source = {"dataset": [0] * 12, "val_split": 4}
        return SamplingDataModule({"s": source}, 2, collate_fn=_masked, **options)

    steps = check_every_resume(module)
    assert len(set(flat(step["values"] for step in steps))) == 16
    before = torch.get_rng_state()
    loaders = module().val_dataloader(), module(seed=1, num_workers=2).val_dataloader()
    first, second = (flat(batch["values"].tolist() for batch in each) for each in loaders)
    assert first == second and len(set(first)) == 4
    assert torch.equal(before, torch.get_rng_state())
    ranks = [next(iter(module().train_dataloader(rank, 2)))["values"] for rank in range(2)]
    assert not torch.equal(*ranks)


@pytest.mark.parametrize(
    "column",
    [
        pd.date_range("2024-01-01", periods=60),
        pd.date_range("2024-01-01", periods=60, freq="90min"),
        pd.date_range("2024-01-01", periods=60, freq="1500ms", tz="UTC"),
        [Decimal(n) / 4 + Decimal("0.00") for n in range(60)],
        np.arange(60, dtype=np.float32) / 20,
    ],
)
def test_a_key_has_one_side_however_a_table_was_saved(column):
    frame, options = pd.DataFrame({"key": column}), {"hold_out_by": "key", "val_split": 0.3}
    frame.to_csv("rows.csv", index=False), frame.to_parquet("rows.parquet")
    frame.astype({"key": float} if frame.key.dtype == object else {}).to_json(
        "rows.jsonl", orient="records", lines=True, date_format="iso", double_precision=6
    )
    forms = "rows.csv", "rows.parquet", "rows.jsonl", [{"key": key} for key in column]
    assert [sides(form, **options) for form in forms] == [sides(frame, **options)] * 4


def test_a_missing_key_of_pandas_is_named():
    with pytest.raises(SamplingError, match="'key' is null or empty in 2 of 3 rows"):
        sides([{"key": key} for key in (1, pd.NA, pd.NaT)], hold_out_by="key", val_split=0.5)


def _labelled(names, size=60):
    features = datasets.Features(label=datasets.ClassLabel(names=names))
    return datasets.Dataset.from_dict({"label": [n % len(names) for n in range(size)]}, features)


def test_a_map_that_corrects_some_labels_moves_no_other_group():
    rows, options = (
        _labelled([f"s{n}" for n in range(30)]),
        {"hold_out_by": "label", "val_split": 0.4},
    )
    corrected = sides(rows, map=lambda row: {"label": row["label"] or 1}, **options)
    assert set(corrected["val"]) ^ set(sides(rows, **options)["val"]) <= {0, 30}


def test_labels_that_were_corrected_in_a_folders_samples():
    class Folder(Pictures):
        def __getitem__(self, index):
            return torch.zeros(2), self.samples[index][1]

    folder = Folder(1000)
    folder.samples = [(f"{n}.png", int(n in (3, 4))) for n in range(1000)]
    folder.targets = [0] * 1000
    data = SamplingDataModule({"s": {"dataset": folder, "partition_by": 1}})
    assert data.preview().counts == {"s/cat": 998, "s/dog": 2}


def test_classes_are_renumbered_on_both_sides_or_on_neither():
    def module(classes=None, **options):
        pets = {"dataset": _labelled(["cat", "dog", "cow"]), "val_split": 0.2, **options}
        farm = {"dataset": _labelled(["cow", "dog"]), "val_split": 0.2, **options}
        return SamplingDataModule({"farm": farm, "pets": pets}, 999, classes=classes)

    data = module(train_transform=lambda row: row | {"target": row["label"]})
    (batch,) = data.train_dataloader()
    assert batch["target"].tolist() == batch["label"].tolist()
    smoothed = {"train_transform": lambda row: {"label": row["label"] + 0.1}}
    with pytest.raises(SamplingError, match="sources.farm: .*List all names in classes"):
        module(**smoothed).val_dataloader()
    names = {"farm": ["cow", "dog"], "pets": ["cat", "dog", "cow"]}
    data = module(classes=(classes := ["dog", "cat", "cow"]), **smoothed)
    for loader in data.train_dataloader(), data.val_dataloader():
        (batch,) = loader
        own = zip(data.origin.sources, data.origin.rows, strict=True)
        expected = [names[name][row % len(names[name])] for name, row in own]
        assert [classes[int(label)] for label in batch["label"]] == expected
