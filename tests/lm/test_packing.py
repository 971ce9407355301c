"""From rows to batches under `lm`, with token ids and bytes."""

import hashlib
import random
import sys
from collections import Counter
from itertools import combinations, count, islice

import datasets
import numpy as np
import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.lm.packing import find_patterns

from support.data import REFERENCE, flat, write_jsonl
from support.ranks import on_ranks
from support.training import check_every_resume, fit

PACKINGS = ["none", "concat", "best_fit"]


def documents(lengths, start=0):
    tokens = count(start)
    return [{"input_ids": list(islice(tokens, length))} for length in lengths]


def module(rows, lm, source=None, **options):
    return SamplingDataModule({"s": {"dataset": rows, **(source or {})}}, lm=lm, **options)


def whole_batch(rows, **lm):
    data = module(rows, lm, batch_size=999, shuffle=False)
    return next(iter(data.train_dataloader())), stats_of(data)


def stats_of(data, part="train"):
    return data.preview().to_dict()["sources"]["s"]["lm"][part]


def pieces(data, loader):
    """For each packed row, the (source row, tokens) of its pieces."""
    rows = []
    for batch in loader:
        for tokens, entries in zip(batch.input_ids, batch.origin_index, strict=True):
            present = sorted(set(entries.tolist()) - {-1})
            rows.append(
                [(data.origin.rows[entry], tokens[entries == entry].tolist()) for entry in present]
            )
        assert int(batch.origin_index.max()) + 1 == len(data.origin)
    return rows


def epoch_pieces(data, epoch):
    loader = data.train_dataloader()
    loader.sampler.set_epoch(epoch)
    return pieces(data, loader)


@pytest.mark.parametrize("case", REFERENCE["concat"]["cases"])
def test_concat(case):
    batch, _ = whole_batch(
        documents(case["doc_lengths"]), max_length=case["max_seq_len"], packing="concat"
    )
    assert batch.input_ids.tolist() == case["rows"]


@pytest.mark.parametrize("case", REFERENCE["truncate"]["cases"])
def test_truncate(case):
    rows = [{"input_ids": ids} for ids in case["docs"]]
    batch, _ = whole_batch(
        rows, max_length=case["max_seq_len"], overflow="truncate", pad_id=case["pad"]
    )
    assert batch["input_ids"].tolist() == case["rows"]
    assert batch["attention_mask"].tolist() == case["attention_mask"]


@pytest.mark.parametrize("case", REFERENCE["truncate_sides"]["cases"])
def test_truncate_sides(case):
    rules = {
        "left": "truncate_left",
        "right": "truncate",
        "middle": "truncate_middle",
        "error": "error",
    }
    lm = {"max_length": case["max_length"], "overflow": rules[case["truncation"]]}
    lm |= {
        "pad_side": "left" if case["left_pad"] else "right",
        "pad_to_multiple_of": case["max_length"],
    }
    if "raises" in case["out"]:
        with pytest.raises(SamplingError, match="sources.s, row 0: has 10 tokens"):
            whole_batch(documents([case["n"]], 1), **lm)
        return
    batch, _ = whole_batch(documents([case["n"]], 1), **lm)
    real = np.array(case["out"]["mask"], bool)
    assert batch.input_ids[0].tolist() == case["out"]["ids"]
    assert batch.attention_mask[0].tolist() == case["out"]["mask"]
    assert batch.position_ids[0, real].tolist() == np.array(case["out"]["positions"])[real].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "overflow", ["split", "truncate", "truncate_left", "truncate_middle", "drop"]
)
@pytest.mark.parametrize("packing", PACKINGS)
def test_every_token_is_trained_on_masked_or_counted(packing, overflow):
    for seed in range(6):
        rng, size = random.Random(seed), 8
        rows = documents([rng.randint(0, 20) for _ in range(60)], 1)
        for row in rows if seed % 2 else ():
            row["labels"] = [token if rng.random() < 0.3 else -100 for token in row["input_ids"]]
        trained = {token for row in rows for token in row.get("labels", row["input_ids"])}
        source = datasets.Dataset.from_list(rows) if seed < 4 else rows
        data = module(
            source, {"max_length": size, "packing": packing, "overflow": overflow}, batch_size=5
        )
        found = flat(epoch_pieces(data, 1))
        for row, tokens in found:
            whole = rows[row]["input_ids"]
            kept = {
                "truncate": whole[:size],
                "truncate_left": whole[-size:],
                "truncate_middle": whole[:4] + whole[-4:],
            }
            kept = whole if len(whole) <= size or overflow == "split" else kept[overflow]
            at = kept.index(tokens[0])
            assert tokens == kept[at : at + len(tokens)]
            assert packing == "concat" or overflow == "split" or tokens == kept
        seen, figures = flat(tokens for _, tokens in found), stats_of(data)
        lost = figures["truncated_tokens"] + figures["dropped_tokens"] + figures["tail_tokens"]
        assert len(set(seen)) == len(seen) == figures["tokens"] - lost
        assert figures["tokens"] == sum(len(row["input_ids"]) for row in rows)
        for batch in data.train_dataloader():
            is_trained = np.isin(batch.input_ids, list(trained)) & (batch.position_ids > 0).numpy()
            assert ((batch.labels != -100).numpy() == is_trained).all()


@pytest.mark.parametrize(
    "lengths", [[3 + n % 17 for n in range(400)], list(range(20, 140))], ids=["alike", "distinct"]
)
@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_documents_get_new_neighbours_in_the_same_number_of_rows(packing, lengths):
    size = 5 * max(lengths)
    data = module(documents(lengths), {"max_length": size, "packing": packing}, batch_size=7)
    neighbours = []
    for epoch in range(3):
        rows = epoch_pieces(data, epoch)
        tokens = [token for row in rows for _, piece in row for token in piece]
        assert (
            len(rows) == stats_of(data)["rows"]
            and len(set(tokens)) == len(tokens) == stats_of(data)["kept_tokens"]
        )
        neighbours.append(
            {pair for row in rows for pair in combinations(sorted(n for n, _ in row), 2)}
        )
    assert len(neighbours[0] & neighbours[1]) < 0.6 * len(neighbours[0])


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_rotating_through_packed_rows_covers_each_token_once(packing):
    data = module(
        documents([2, 3, 5, 6] * 12), {"max_length": 16, "packing": packing}, {"fraction": 0.25}
    )
    tokens = [
        t
        for epoch in range(4)
        for row in epoch_pieces(data, epoch)
        for _, piece in row
        for t in piece
    ]
    assert sorted(tokens) == list(range(192))


@pytest.mark.parametrize("sigma", [0.5, 1.0, 1.5])
def test_best_fit_fills_its_rows(sigma):
    lengths = (
        np.random.default_rng(0).lognormal(np.log(300), sigma, 20_000).astype(int).clip(1, 2048)
    )
    patterns = find_patterns(lengths, 2048)
    assert Counter(flat(pattern * times for pattern, times in patterns)) == Counter(
        lengths.tolist()
    )
    assert max(sum(pattern) for pattern, _ in patterns) <= 2048
    assert lengths.sum() / sum(times for _, times in patterns) / 2048 > 0.998


def test_evaluation_drops_no_tail():
    data = module(documents([5] * 9, 1), {"max_length": 8, "packing": "concat"}, {"val_split": 3})
    held_out = flat(pieces(data, data.val_dataloader()))
    assert sum(len(tokens) for _, tokens in held_out) == 15
    assert not {row for row, _ in held_out} & {row for row, _ in flat(epoch_pieces(data, 0))}


def decoded(tokens):
    return "".join("$" if token == 256 else chr(token) for token in tokens.tolist() if token >= 0)


FORMS = [
    ({"text": "plain"}, "plain$", "lain$"),
    ({"input_ids": [97, 98, 99]}, "abc", "bc"),
    ({"input_ids": [97, 98, 99], "labels": [-100, -100, 99]}, "abc", "c"),
    ({"input_ids": [97, 98, 99, 100], "loss_spans": [[1, 2], [3, 4]]}, "abcd", "bd"),
    ({"input_ids": [0, 97, 98], "attention_mask": [0, 1, 1]}, "ab", "b"),
    ({"input_ids": [97, 98, 99], "completion_mask": [0, 0, 1]}, "abc", "c"),
    ({"prompt": "Q", "completion": "A"}, "QA$", "A$"),
    (
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]},
        "user: Q$assistant: A$",
        "A$",
    ),
    (
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        "user: Q$assistant: A$",
        "A$",
    ),
    ({"prompt": "Q", "chosen": "yes", "rejected": "no"}, "Qyes$Qno$", "yes$"),
]


def test_all_forms_mix_in_one_file_and_a_real_eos_is_trained_on():
    path = write_jsonl("rows.jsonl", [row for row, *_ in FORMS])
    data = SamplingDataModule(
        {"s": path}, 99, shuffle=False, lm={"tokenizer": "bytes", "max_length": 64}
    )
    batch = next(iter(data.train_dataloader()))
    for line, (_, text, trained) in enumerate(FORMS):
        assert decoded(batch.input_ids[line][batch.origin_index[line] >= 0]) == text
        assert decoded(batch.labels[line]) == trained
    assert (batch.chosen_spans.tolist(), batch.rejected_spans.tolist()) == (
        [[9, 1, 5]],
        [[9, 6, 9]],
    )
    assert "attention_mask" not in batch and data.origin.rows == list(range(10))


@pytest.mark.parametrize("overflow", ["truncate", "truncate_left", "truncate_middle"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_pair_stays_whole_and_both_answers_see_one_prompt(packing, overflow):
    rng = random.Random(0)
    rows = [
        {
            "prompt": "0123456789abcdef"[: rng.randint(1, 16)],
            "chosen": "C" * rng.randint(1, 20),
            "rejected": "R" * rng.randint(1, 20),
        }
        for _ in range(60)
    ]
    lm = {"tokenizer": "bytes", "max_length": 31, "packing": packing, "overflow": overflow}
    data, pairs = module(rows, lm, batch_size=4), 0
    for batch in data.train_dataloader():
        assert len(batch.chosen_spans) == len(data.origin) and batch.input_ids.shape[1] <= 31
        for spans in zip(batch.chosen_spans.tolist(), batch.rejected_spans.tolist(), strict=True):
            prompts = {
                decoded(batch.input_ids[r, a - batch.position_ids[r, a] : a]) for r, a, _ in spans
            }
            answers = [decoded(batch.input_ids[r, a:b]).rstrip("$") for r, a, b in spans]
            assert len(prompts) == 1 and "" not in prompts and spans[0][0] == spans[1][0]
            assert list(map(set, answers)) == [{"C"}, {"R"}]
            pairs += 1
    assert pairs == 60 - stats_of(data)["untrainable_documents"] > 45


def test_empty_and_untrainable_rows_are_skipped_and_counted():
    rows = [{"text": "ok"}, {"text": None}, {"text": ""}, {"prompt": "x" * 9, "completion": "lost"}]
    rows.append({"messages": [{"role": "user", "content": "hi"}]})
    batch, figures = whole_batch(rows, tokenizer="bytes", max_length=8, overflow="truncate")
    assert len(batch.input_ids) == 1
    assert [
        figures[key] for key in ("empty_documents", "untrainable_documents", "dropped_tokens")
    ] == [2, 2, 23]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?"}, "row 1: has the columns question, which is no known form"),
        (
            {"input_ids": [1, 2], "loss_spans": [[1, 5]]},
            r"row 1: loss_spans: \[1, 5\) is out of range",
        ),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "row 1: labels differ"),
        ({"messages": [{"speaker": "x"}]}, "row 1: .*is not a turn"),
        ({"text": 7}, "row 1: text is 7"),
        ({"text": None}, "has nothing to train on.*2 are empty"),
    ],
)
def test_bad_rows_name_the_source_and_row(row, message):
    with pytest.raises(SamplingError, match=f"sources.s[,:] {message}"):
        whole_batch([{"text": ""}, row], tokenizer="bytes", max_length=8)


def test_a_missing_tokenizer_or_transformers_is_explained(monkeypatch):
    with pytest.raises(SamplingError, match="row 0: is text, but lm.tokenizer is not set"):
        whole_batch([{"text": "a"}], max_length=8)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SamplingError, match="lm.tokenizer: 'gpt2' needs transformers"):
        whole_batch([{"text": "a"}], max_length=8, tokenizer="gpt2")


def sized_and_streamed(packing, **options):
    streamed = {"path": "rows.jsonl", "streaming": True, "max_samples": 7, "shuffle_buffer": 5}
    sources = {
        "s": streamed,
        "t": {"dataset": documents([3, 9, 4, 7, 2, 5, 12], 500), "val_split": 1},
    }
    return SamplingDataModule(
        sources, **{"batch_size": 3} | options, lm={"max_length": 10, "packing": packing}
    )


@pytest.mark.slow
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_resume_is_exact_at_every_step(packing):
    write_jsonl("rows.jsonl", documents([2 + n % 11 for n in range(14)], 1))
    check_every_resume(lambda: sized_and_streamed(packing))


def on_two_ranks():
    def make():
        return sized_and_streamed("best_fit", batch_size=2, num_workers=2)

    return flat(
        flat(
            step["values"] for step in check_every_resume(make, devices=2, limit_val_batches=0)[:3]
        )
    )


@pytest.mark.slow
def test_packing_with_two_ranks_workers_and_a_resume():
    write_jsonl("rows.jsonl", documents([2 + n % 11 for n in range(40)], 1))
    tokens = [token for token in flat(on_ranks(2, on_two_ranks)) if token]
    assert len(set(tokens)) == len(tokens) > 80


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_packed_stream_loses_nothing_unannounced(packing, caplog):
    path = write_jsonl("rows.jsonl", documents([2 + n % 11 for n in range(33)], 1))
    source = {"path": path, "streaming": True, "max_samples": 60}
    lm = {"max_length": 10, "packing": packing, "overflow": "truncate"}
    data = SamplingDataModule({"s": source}, 2, lm=lm)
    tokens = [token for row in epoch_pieces(data, 0) for _, piece in row for token in piece]
    assert len(set(tokens[:222])) == len(set(tokens)) == 231 - 9
    fit(data := SamplingDataModule({"s": {**source, "max_samples": 4}}, 2, lm=lm), max_epochs=1)
    assert "tokens truncated: 9" in caplog.text and stats_of(data)["truncated_tokens"] == 9


@pytest.mark.parametrize(
    ("packing", "expected"), [("concat", "f3ac3154e6170b02"), ("best_fit", "736101ac57492125")]
)
def test_golden_packings(packing, expected):
    """Checkpoints hold positions among these rows. They must never change."""
    rows = documents([1 + n * n % 97 for n in range(700)])
    data = module(rows, {"max_length": 64, "packing": packing}, batch_size=32, seed=3)
    packed = repr([epoch_pieces(data, epoch) for epoch in (0, 1)])
    assert hashlib.sha256(packed.encode()).hexdigest()[:16] == expected


def test_a_tail_of_one_token_gets_a_second_to_predict():
    data = module(documents([9, 8], 1), {"max_length": 8, "packing": "concat"}, {"split": None})
    rows = [flat(tokens for _, tokens in row) for row in pieces(data, data.val_dataloader())]
    assert flat(rows) == list(range(1, 18)) and list(map(len, rows)) == [8, 7, 2]


def test_a_streams_unknown_row_form_and_negative_ids_are_errors():
    source = {"path": write_jsonl("a.jsonl", [{"body": "x"}]), "streaming": True, "max_samples": 1}
    with pytest.raises(SamplingError, match="sources.s, row 0: has the columns body"):
        SamplingDataModule({"s": source}, lm={"max_length": 8}).setup("fit")
    with pytest.raises(SamplingError, match="sources.s, row 0: input_ids holds -100"):
        whole_batch(datasets.Dataset.from_dict({"input_ids": [[1, -100]]}), max_length=8)
