"""`exclude`, and what takes an excluded row's place."""

from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.integrations.datamodule import core_of
from lightning_sampling.loader.lookup import FoundBatch
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.layout import Layout

from support.data import ROOT, Numbers, flat, ids, numbered, write_jsonl
from support.replacements import check_packed, documents, entries, steps


def test_only_the_excluded_rows_are_replaced_and_by_training_rows():
    options = {"val_split": 20, "limit": 90, "filter": lambda row: row["id"] % 3, "fraction": 2}
    excluded = list(range(0, 100, 2))

    def module(**more):
        return numbered({"a": 100, "b": 30}, {"a": options | more}, batch_size=7)

    plain, data = module(), module(exclude=excluded)
    trained = {row for name, row, _ in flat(steps(plain)) if name == "a"}
    for epoch in range(2):
        pairs = list(zip(flat(steps(plain, epoch)), flat(steps(data, epoch)), strict=True))
        for before, (name, row, is_filler) in pairs:
            if before[0] == "a" and before[1] in excluded:
                assert (name, is_filler) == ("a", True)
                assert row in trained - set(excluded)
            else:
                assert (name, row, is_filler) == before
        assert len({row for _, (_, row, is_filler) in pairs if is_filler}) > 10
    assert ids(data.train_dataloader()) == [r + 1000 * (n == "b") for n, r, _ in flat(steps(data))]
    assert ids(data.val_dataloader()) == ids(plain.val_dataloader())
    count = len(trained & set(excluded))
    assert data.preview().to_dict()["sources"]["a"]["unused"]["rows excluded"] == count
    assert f"rows excluded: {count}" in " ".join(str(data.preview()).split())


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 0), (2, 2)])
def test_stand_ins_are_the_same_on_any_layout_and_in_lookups(ranks, workers):
    def module(batch_size, **options):
        return numbered({"a": 48}, {"a": {"exclude": range(20)}}, batch_size=batch_size, **options)

    expected, data = steps(module(6), 1), module(6 // ranks, num_workers=workers)
    assert steps(data, 1, ranks) == expected
    assert [entries(data.origin_at(1, step, ranks)) for step in range(8)] == expected
    core, layout = core_of(data), Layout(6 // ranks, ranks)
    shown = core.rows_of(core.present(layout), FoundBatch(layout, Cursor(1), 2, 2))
    assert [int(entry["excerpt"]) for entry in shown] == [row for _, row, _ in expected[2]]


def test_excluding_more_on_resume_moves_nothing_else():
    def module(*excluded):
        return numbered({"a": 60}, {"a": {"exclude": excluded, "max_bad_rows": len(excluded)}})

    first = module(*range(15))
    whole, loader = flat(steps(first)), first.train_dataloader()
    for _ in zip(range(10), loader, strict=False):
        pass
    resumed = module(*range(25))
    resumed.load_state_dict(loader.state_dict())
    for before, now in zip(whole[10:], flat(steps(resumed)), strict=True):
        assert now == before if before[1] >= 25 else now[1] >= 25 and now[2]


def test_one_row_can_stand_in_for_all_others():
    data = numbered({"a": 3000}, {"a": {"exclude": np.arange(1, 3000), "max_samples": 9}})
    assert ids(data.train_dataloader()) == [0] * 9


def test_a_table_with_exclusions_is_still_gathered(monkeypatch):
    path = write_jsonl("rows.jsonl", [{"id": n} for n in range(30)])
    data = SamplingDataModule({"s": {"path": path, "exclude": [4, 9], "val_split": 3}}, 8)
    loader = data.train_dataloader()
    monkeypatch.setattr(type(loader.dataset), "rows", None)
    assert ids(loader) == [row for _, row, _ in flat(steps(data))]
    assert not {4, 9} & set(ids(loader))


def test_ranks_compare_their_excluded_rows():
    cores = (core_of(numbered({"a": 9}, {"a": {"exclude": rows}})) for rows in ([2], [7], []))
    assert len({repr(core.summary(trains=True)) for core in cores}) == 3


def test_the_past_keeps_the_exclusions_that_it_had():
    state, trained = {}, []
    for excluded in ([], range(20), range(10, 30), []):
        data = numbered({"a": 40}, {"a": {"exclude": excluded}}, batch_size=4)
        data.load_state_dict(state)
        trained += [entries(data.origin) for _ in islice(data.train_dataloader(), 2)]
        assert not {row for _, row, _ in flat(trained[-2:])} & set(excluded)
        state = data.state_dict()
    fresh = numbered({"a": 40}, {"a": {"exclude": range(1, 40)}}, batch_size=4)
    fresh.load_state_dict(state)
    assert [entries(fresh.origin_at_step(step)) for step in range(8)] == trained
    assert fresh.origin_at(0, 8).rows == fresh.origin_at_step(8).rows == [0] * 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(encoding):
    Path("rows.txt").write_bytes("3\r\n\r\n 5 \r\n3".encode(encoding))
    data = numbered({"a": 8}, {"a": {"exclude": Path("rows.txt")}}, shuffle=False)
    assert [at for at, (*_, is_filler) in enumerate(flat(steps(data))) if is_filler] == [3, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": [2, 8]}, r"sources.a.exclude: 8 is no row of the source, which has 8\."),
        ({"exclude": [10**30]}, "is no row of the source"),
        ({"exclude": [-1]}, "holds -1"),
        ({"exclude": [1.5]}, "holds 1.5"),
        ({"exclude": torch.tensor([True])}, "holds True"),
        ({"exclude": 3}, "3 is not a list"),
        ({"exclude": "absent.txt"}, "absent.txt is no local file"),
        ({"exclude": "words.txt"}, "words.txt, line 3: 'two' is not a row number"),
        ({"exclude": "far.txt"}, "far.txt, line 2: 8 is no row"),
        ({"exclude": range(8), "val_split": 2}, "names all 6 training rows"),
        ({"exclude": [1], "split": None}, "conflicts with split: null"),
        (
            {"exclude": [1], "dataset": {1, 2}, "self_sharding": True},
            r"exclude: \[1\] needs the whole stream",
        ),
        ({"max_bad_rows": -1}, "max_bad_rows: -1 is too small"),
    ],
)
def test_bad_options_are_named(options, message):
    Path("words.txt").write_text("1\n\ntwo\n"), Path("far.txt").write_text("1\n8\n")
    with pytest.raises(SamplingError, match=message):
        SamplingDataModule({"a": {"dataset": Numbers(8), **options}}).setup("fit")


def test_it_is_a_hydra_override():
    overrides = ["+data.sources.code.exclude=[3,5]", "+data.sources.code.max_bad_rows=2"]
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        source = core_of(instantiate(compose("config", overrides).data)).config.sources["code"]
    assert (source.exclude, source.max_bad_rows) == ((3, 5), 2)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_an_excluded_document_becomes_padding_where_it_lies(packing):
    def module(**options):
        lm = {"max_length": 12, "packing": packing, "pad_id": 999}
        return SamplingDataModule({"s": {"dataset": documents(60), **options}}, 3, lm=lm)

    excluded = set(range(0, 60, 2))
    data = module(exclude=excluded)
    kinds = sum((check_packed(module(), data, excluded, epoch) for epoch in (0, 1)), Counter())
    assert kinds["stand-in"] and bool(kinds["padded"]) == (packing != "none")
    trained = steps(data, 1)
    assert [entries(data.origin_at(1, step)) for step in range(len(trained))] == trained
    assert "row 0:" not in data.show("s", 60)


def test_both_answers_of_an_excluded_pair_become_padding():
    rows = [{"prompt": f"{n:02}", "chosen": "a", "rejected": "bb"} for n in range(20)]
    lm = {"tokenizer": "bytes", "max_length": 30}
    data = SamplingDataModule({"s": {"dataset": rows, "exclude": range(0, 20, 3)}}, 2, lm=lm)
    seen = []
    for batch in data.train_dataloader():
        origin = data.origin
        assert len(batch.chosen_spans) == len(batch.rejected_spans) == len(origin)
        for entry, row in enumerate(origin.rows):
            tokens = batch.input_ids[batch.origin_index == entry].tolist()
            assert bytes(t for t in tokens if t < 256).decode() == f"{row:02}a{row:02}bb"
        seen += [row for _, row, is_filler in entries(origin) if not is_filler]
    assert sorted(seen) == [n for n in range(20) if n % 3]


def test_a_sample_left_with_only_a_prompt_gets_a_stand_in():
    rows = [{"input_ids": [n + 1] * 6, "labels": [-100] * 4 + [n + 1] * 2} for n in range(4)]
    lm = {"max_length": 8, "packing": "concat"}
    data = SamplingDataModule({"s": {"dataset": rows, "exclude": [0]}}, shuffle=False, lm=lm)
    assert (next(iter(data.train_dataloader())).labels > 0).any()
    assert all(data.origin.is_filler)


def test_a_row_of_a_token_file_gets_a_stand_in():
    np.save("tokens.npy", np.arange(10, dtype=np.uint16).repeat(4))
    source = {"path": "tokens.npy", "exclude": [2, 3]}
    data = SamplingDataModule({"s": source}, 10, shuffle=False, lm={"max_length": 4})
    rows = next(iter(data.train_dataloader())).input_ids[:, 0].tolist()
    assert rows == data.origin.rows and not {2, 3} & set(rows)
    assert np.flatnonzero(data.origin.is_filler).tolist() == [2, 3]


@pytest.mark.parametrize("option", [{"exclude": [4]}, {"max_bad_rows": 1}])
def test_a_document_with_impossible_tokens_can_be_kept_out(option):
    rows = documents(12)
    rows[4]["input_ids"][1] = -100
    source = {"path": write_jsonl("ids.jsonl", rows), **option}
    data = SamplingDataModule({"s": source}, 2, lm={"max_length": 40})
    assert {row for _, row, _ in flat(steps(data))} == set(range(12)) - {4}
