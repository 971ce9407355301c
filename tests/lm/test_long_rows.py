"""No masked row is cut, or parted from its prompt, unless the user has said so."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import write_jsonl
from support.training import check_every_resume

pytestmark = pytest.mark.filterwarnings("error:sources", "ignore:.*too few row groups")


def answered(length):
    """A row of so many tokens, whose last three are trained on."""
    return {"prompt": "p" * (length - 3), "completion": "ok"}


def module(sources, batch_size=4, options=None, **lm):
    lm = {"tokenizer": "bytes", "max_length": 32, **lm}
    return SamplingDataModule(sources, batch_size, lm=lm, **(options or {}))


def documents(data):
    """The text of each entry of the origin, by source. `$` is the EOS."""
    found = {}
    for batch in data.train_dataloader():
        for entry, name in enumerate(data.origin.sources):
            ids = batch.input_ids[batch.origin_index == entry].tolist()
            found.setdefault(name, []).append(bytes(36 if id > 255 else id for id in ids).decode())
    return found


@pytest.mark.parametrize("overflow", [None, "error"])
@pytest.mark.parametrize("packing", ["none", "concat", "best_fit"])
def test_the_error_counts_over_all_roles_and_partitions(packing, overflow):
    rows = [answered(size) | {"kind": size % 2} for size in [*[10] * 196, 40, 41, 50, 1200]]
    source = {"dataset": rows, "val_split": 0.5, "partition_by": "kind"}
    message = (
        r"sources.s, row 19\d: has .* That holds for 4 of 200 rows. A max_length of 41 would fit "
        "99% of them, and 1,200 would fit all. Raise lm.max_length, "
        "or set lm.overflow to drop, split, trunc"
    )
    with pytest.raises(SamplingError, match=message):
        module({"s": source}, packing=packing, overflow=overflow).setup("fit")


@pytest.mark.parametrize("overflow", [None, "split"])
def test_the_error_for_pairs_says_that_both_answers_must_fit(overflow):
    rows = [{"prompt": "q" * size, "chosen": "a", "rejected": "b"} for size in (1, 20, 25, 40)]
    message = "3 of 4 rows.* 84 would fit all. A pair must fit with both.* 1 of the 3 long pairs"
    with pytest.raises(SamplingError, match=f"{message}.* to drop, truncate,"):
        module({"s": rows}, overflow=overflow).setup("fit")


def test_rows_that_are_trained_in_full_are_split_with_no_option():
    ids = list(range(1, 51))
    rows = [{"text": "t" * 49}, {"input_ids": ids, "labels": [-100, *ids[1:]]}, answered(32)]
    assert sum(map(len, documents(module({"s": rows}))["s"])) == 132


def test_a_source_that_setup_does_not_read_must_state_its_overflow():
    def stream(rows, **options):
        path = write_jsonl("a.jsonl", rows)
        return {"s": {"path": path, "streaming": True, "max_samples": 4, **options}}

    with pytest.raises(SamplingError, match="sources.s: is not read at setup.* to error, drop"):
        module(stream([answered(9)] * 4)).setup("fit")
    assert len(documents(module(stream([answered(9)] * 4, lm={"overflow": "error"})))["s"]) == 4
    assert sum(map(len, documents(module(stream([{"text": "t" * 99}])))["s"])) == 100
    with pytest.raises(SamplingError, match="row 1 of .*a.jsonl: has 40 tokens"):
        documents(module(stream([{"text": "t", "prompt": None}, answered(40)])))


@pytest.mark.parametrize("way", [{}, {"streaming": True, "max_samples": 4}, {"on_demand": True}])
@pytest.mark.parametrize("max_length", [32, 33])
def test_a_pair_that_truncation_leaves_with_equal_answers_is_dropped_and_counted(way, max_length):
    late, early = ("Let me think it over. Yes", "Let me think it over. No"), ("Y" * 30, "N" * 30)
    rows = [{"prompt": "Q: ", "chosen": a, "rejected": b} for a, b in (late, early, early, late)]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    data = module({"s": {"path": "a.parquet", **way}}, max_length=max_length, overflow="truncate")
    assert "whose answers are the same once truncated: 2" in " ".join(str(data.preview()).split())
    assert {text[:4] for text in documents(data)["s"]} == {"Q: Y"}


def test_truncation_on_demand_is_counted():
    pq.write_table(pa.table({"text": ["x" * 199] * 200}), "a.parquet", row_group_size=5)
    data = module({"s": {"path": "a.parquet", "on_demand": True}}, overflow="truncate")
    text = " ".join(str(data.preview()).split())
    assert "first 5 rows. Documents truncated: 5; tokens truncated: 840" in text


@pytest.mark.parametrize("way", [{}, {"streaming": True, "max_samples": 10}])
def test_under_concat_masked_rows_stay_whole_unless_their_source_says_otherwise(way):
    chats = {"path": write_jsonl("a.jsonl", [answered(25)] * 10), **way}
    sources = {"chats": chats, "web": [{"text": "w" * 24}] * 10}
    found = documents(module(sources, packing="concat", overflow="error"))
    assert found["chats"] == ["p" * 22 + "ok$"] * 10 and min(map(len, found["web"])) < 25
    sources["chats"] |= {"lm": {"packing": "concat"}}
    assert min(map(len, documents(module(sources, packing="concat"))["chats"])) < 25


def test_split_pieces_of_masked_rows_all_have_a_label():
    data = module({"s": [answered(73)] * 10}, 1, packing="concat", overflow="split")
    assert all((batch.labels != -100).any() for batch in data.train_dataloader())


def own_options(**chats):
    return {
        "web": {"dataset": [{"text": "w" * 44}] * 6, "lm": {"packing": "concat"}},
        "chats": {"dataset": [answered(9), answered(40)] * 3, "lm": {"overflow": "drop", **chats}},
    }


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_each_source_has_its_own_packing_and_overflow(batching):
    data = module(own_options(), options={"batching": batching})
    assert data.preview().counts == {"web": 8, "chats": 3}
    for batch in data.train_dataloader():
        is_plain = batching == "per_source" and data.origin.sources[0] == "chats"
        assert batch.input_ids.shape[1] == (9 if is_plain else 32)
        assert ("attention_mask" in batch) == is_plain


def test_a_sources_own_options_resume_and_are_part_of_the_signature():
    check_every_resume(lambda: module(own_options(packing="best_fit")), max_epochs=1)
    state = module(own_options()).train_dataloader().state_dict()
    with pytest.raises(
        SamplingError, match="sources.chats.lm.overflow was drop, now truncate_left"
    ):
        module(own_options(overflow="truncate_left")).train_dataloader().load_state_dict(state)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"lm": {"packing": "none"}}, {}, "sources.s.lm: needs the module's lm"),
        ({"lm": {"max_length": 8}}, {"lm": {"max_length": 4}}, "s.lm.max_length: .*module's lm"),
        ({"packing": "none"}, {"lm": {"max_length": 4}}, "s.packing: .*Put it under lm"),
        ({"lm": {"packing": "concat"}}, {"lm": {"max_length": 4}, "bucketing": True}, "packed"),
    ],
)
def test_a_sources_own_options_are_checked(source, options, message):
    with pytest.raises(SamplingError, match=message):
        SamplingDataModule({"s": {"dataset": [[1, 2]], **source}}, **options)
