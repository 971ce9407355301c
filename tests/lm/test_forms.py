"""Completions, pairs and Alpaca rows, and how `show` marks them."""

import json
import re
import sys

import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from lightning_sampling import LanguageModelSample, SamplingDataModule, SamplingError, preview

from support.chats import (
    assistant,
    brackets,
    chat,
    first_batch,
    marked,
    module,
    tokenizer,
    turn,
    user,
)
from support.data import write_jsonl

pytestmark = pytest.mark.filterwarnings("error:sources.s")

ANSWERED = {"prompt": "Q", "completion": "A"}
JOINS = [
    ("The opposite is un", "happy"),
    ("Answer:\n", "Yes"),
    ("Answer: ", "Yes"),
    ("Answer:", " Yes"),
    ("2+2=", "4"),
]


def word_marking_tokenizer(kind):
    """Those that take the start of a text for the start of a word."""
    texts = [prompt + completion for prompt, completion in JOINS] * 9 + ["0 happy Yes 4"]
    if kind == "wordpiece":
        backend, trainer = Tokenizer(models.WordPiece()), trainers.WordPieceTrainer
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    else:
        backend, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.train_from_iterator(texts, trainer(special_tokens=["[UNK]"], show_progress=False))
    if kind == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("kind", ["metaspace", "prepend", "wordpiece"])
def test_a_prompt_and_its_completion_decode_to_their_concatenation(kind):
    words = word_marking_tokenizer(kind)
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in JOINS]
    batches = module(rows, tokenizer=words).train_dataloader()
    for (prompt, completion), batch in zip(JOINS, batches, strict=True):
        ids, labels = batch.input_ids[0].tolist(), batch.labels[0]
        assert words.decode(ids[:-1]) == words.decode(words.encode(prompt + completion))
        assert completion.strip() in words.decode(labels[labels != -100])
        if kind != "wordpiece":
            assert words.decode(ids[:-1]) == prompt + completion
            assert ids[: int((labels == -100).sum())] == words.encode(prompt)


def test_a_text_that_ends_in_its_eos_gets_no_second():
    assert marked({"text": "ab<eos>\n"}) == "a[b<eos>\n]"
    assert marked({"prompt": "a", "completion": "b<eos>"}) == "a[b<eos>]"


def answers(batch):
    spans = torch.cat([batch.chosen_spans, batch.rejected_spans]).tolist()
    return [tokenizer().decode(batch.input_ids[r, a:b][batch.scored[r, a:b]]) for r, a, b in spans]


@pytest.mark.parametrize(
    ("row", "prompt", "expected"),
    [
        ({"chosen": "Q\nA: Four.", "rejected": "Q\nA: Five."}, "Q\nA:", [" Four.", " Five."]),
        ({"chosen": "Q\nyes", "rejected": "Q\nyes sir"}, "Q\n", ["yes", "yes sir"]),
        ({"chosen": "几个四", "rejected": "几个五"}, "几个", ["四", "五"]),
        ({"prompt": "Q: ", "chosen": "Q: a", "rejected": "Q: b"}, "Q: ", ["a", "b"]),
        ({"prompt": "Q: ", "chosen": "Q: a", "rejected": "b"}, "Q: ", ["Q: a", "b"]),
    ],
)
def test_a_string_pair_may_hold_its_prompt(row, prompt, expected):
    batch = first_batch(module([row]))
    assert answers(batch) == [f"{answer}<eos>" for answer in expected]
    assert brackets(batch) == f"{prompt}[{expected[0]}<eos>]{prompt}{expected[1]}<eos>"


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "Four", "rejected": "Five"},
        {"question": "What sat?", "chosen": "The cat", "rejected": "The dog"},
    ],
)
def test_a_pair_whose_prompt_is_not_named_is_refused(row):
    with pytest.raises(SamplingError, match="row 0: has chosen and rejected, but no prompt.*map"):
        marked(row)


def parting(answer):
    return [
        user("Q" * 20),
        assistant("Hi", id=answer),
        user(),
        assistant(answer),
        user("Thanks"),
        assistant("Bye"),
    ]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "lm", [{"overflow": "error"}, {"max_length": 80, "overflow": "truncate_left"}], ids=str
)
def test_a_pair_is_scored_on_the_assistants_turns_from_where_its_chats_part(streaming, lm):
    rows = [{"chosen": parting("Four"), "rejected": parting("Five")}]
    source = {"path": write_jsonl("rows.jsonl", rows), "streaming": streaming, "max_samples": 1}
    batch = first_batch(module(source, **lm))
    assert answers(batch) == ["Four<end>Bye<end>", "Five<end>Bye<end>"]
    assert "[Four<end>]<user>Thanks<end><assistant>[Bye<end>]" in brackets(batch)
    assert batch.input_ids.shape[1] == lm.get("max_length", 96)
    size = len(tokenizer())
    uniform = torch.zeros(*batch.input_ids.shape, size)
    expected = -9 * torch.tensor([size]).log()
    torch.testing.assert_close(batch.pair_log_probs(uniform), (expected, expected))


def test_a_pair_that_is_dropped_for_its_prompt_is_reported_as_that():
    rows = [{"prompt": "Q" * length, "chosen": "a", "rejected": "b"} for length in (1, 30)]
    text = " ".join(str(module(rows, max_length=20, overflow="truncate").preview()).split())
    assert "prompt is too long" in text and "truncate_left keeps them): 1" in text
    assert "nothing to train on" not in text
    assert module(rows, max_length=20, overflow="truncate_left").preview().counts == {"s": 2}


@pytest.mark.parametrize(
    ("row", "column", "message"),
    [
        ({**ANSWERED, "label": False}, "label", "label is False, which marks a bad answer"),
        ({**ANSWERED, "label": 0}, "label", "label is 0"),
        ({**ANSWERED, "label": -1}, "label", "label is -1"),
        ({**ANSWERED, "tools": [{"name": "tide"}]}, "tools", "has tool schemas that are not used"),
        (chat(user(), assistant(), kto_tag=False), "kto_tag", "kto_tag is False"),
        ({"input_ids": [1, 2], "label": False}, "label", "label is False"),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1], "label": 0.0}, "label", "label is 0.0"),
        ({**ANSWERED, "system": "S"}, "system", "has a system text that is not used"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "system": "S"}, "system", "has a system"),
        (chat(turn("system", "T"), user(), assistant(), system="S"), "system", "has a system"),
        (chat(user(), assistant(), images=["a.png"]), "images", "has a picture.* in images"),
        ({"text": "A", "scan": Image.new("L", (1, 1))}, "scan", "has a picture.* in scan"),
        ({"text": "A", "clip": {"array": [0.0], "sampling_rate": 8}}, "clip", "has a picture"),
        (chat(user(), assistant(weight=0.1)), "messages", "turn 1 has the weight 0.1"),
        (chat(user(), assistant(loss_weight=-1)), "messages", "turn 1 has the loss_weight -1"),
    ],
)
def test_a_column_that_would_be_ignored_is_an_error_until_it_is_kept(row, column, message):
    with pytest.raises(SamplingError, match=f"sources.s, row 0: {message}.*{column} to lm.keep"):
        marked(row)
    (kept,) = first_batch(module([row], keep=[column])).columns[column]
    assert kept == row[column]
    if column != "messages":
        fields = {key: key for key in row if key != column}
        assert not first_batch(module({"dataset": [row], "fields": fields})).columns


def test_such_columns_are_no_error_where_they_lose_nothing():
    harmless = {"label": True, "kto_tag": None, "system": "", "images": [], "audio": None}
    assert marked(chat(user(weight=0.5), assistant(weight=1), **harmless)).endswith("[A<end>]")
    assert marked({"text": "Dull.", "label": 0}) == "D[ull.<eos>]"


def test_a_completion_answers_a_chat_that_ends_in_a_question():
    row = chat(user(), assistant(), user(), completion="B")
    assert marked(row).endswith("<assistant>A<end><user>Q<end><assistant>[B<end>]")


def test_a_bad_label_beside_stored_ids_is_seen_too():
    path = write_jsonl("a.jsonl", [{"input_ids": [1, 2], "label": flag} for flag in (True, False)])
    with pytest.raises(SamplingError, match="row 1: label is False"):
        first_batch(module(path))


def test_as_chat():
    row, as_chat = {"system": "S", "prompt": "Q", "completion": "A"}, {"as_chat": True}
    opening = "<system>S<end><user>Q<end><assistant>"
    assert marked(row, source=as_chat) == f"{opening}[A<end>]"
    pair = {"system": "S", "prompt": "Q", "chosen": "A", "rejected": "B"}
    assert marked(pair, source=as_chat) == f"{opening}[A<end>]{opening}B<end>"
    with pytest.warns(UserWarning, match="to which as_chat does not apply"):
        assert marked({"text": "ab"}, source=as_chat) == "a[b<eos>]"


def test_alpaca_rows_are_chats_unless_another_form_fits():
    row = {"instruction": "Add", "input": "", "output": "A"}
    assert marked(row) == "<user>Add<end><assistant>[A<end>]"
    assert marked(row | {"input": "1 2", "system": "S", "history": [["Hi", "Ho"]]}) == (
        "<system>S<end><user>Hi<end><assistant>[Ho<end>]<user>Add\n\n1 2<end><assistant>[A<end>]"
    )
    assert marked(row | {"text": "ab"}) == "a[b<eos>]"
    pair = {"instruction": "Add", "chosen": "A", "rejected": "B"}
    assert marked(pair).startswith("<user>Add<end><assistant>[A<end>]<user>")
    with pytest.raises(SamplingError, match=r"row 0: history is \['Hi'\]"):
        marked(row | {"history": ["Hi"]})


SHOWN = [
    {"prompt": "é⟦\x1b[2J\n", "completion": "<b>$"},
    {"prompt": "Q", "chosen": "yes", "rejected": "no"},
    {"text": "unseen"},
]


@pytest.mark.parametrize("streaming", [False, True])
def test_show_marks_the_trained_tokens_and_keeps_text_as_text(streaming):
    source = {"path": write_jsonl("rows.jsonl", SHOWN), "streaming": streaming, "max_samples": 3}
    shown = module(source, tokenizer="bytes", overflow="error").show("s", 2)
    assert re.sub(r" of \S*rows.jsonl", "", shown).split("\n") == [
        "s, sample 0, row 0: 15 tokens, 5 trained",
        "    é\\u27e6\\x1b[2J",
        "    ⟦<b>$<eos>⟧",
        "",
        "s, sample 1, row 1: 5 tokens, 4 trained",
        "    Q⟦yes<eos>⟧",
        "",
        "s, sample 1, row 1: 4 tokens, 3 rejected",
        "    Q⟪no<eos>⟫",
    ]
    html = shown._repr_html_()
    assert "<mark>&lt;b&gt;<span>$</span>&lt;eos&gt;</mark>" in html and "\x1b" not in html


def test_show_follows_packing_transforms_and_evaluation_only_sources():
    def last_token_only(sample):
        return LanguageModelSample(sample.tokens, sample.lengths, [(len(sample) - 1, len(sample))])

    rows = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
    sources = {
        "s": {"dataset": rows, "transform": last_token_only},
        "t": {"dataset": rows, "split": None},
    }
    lm = {"max_length": 5, "packing": "best_fit"}
    data = SamplingDataModule(sources, shuffle=False, lm=lm, duplicates="keep")
    assert data.show("s").split("\n")[1::3] == ["    1 2 3", "    4⟦ 5⟧"]
    assert data.show("t").split("\n")[1::3] == ["    1⟦ 2 3⟧", "    4⟦ 5⟧"]
    with pytest.raises(SamplingError, match="show: 'u' is no source"):
        data.show("u")
    with pytest.raises(SamplingError, match="show: 's' has no tokens to mark without lm"):
        SamplingDataModule({"s": rows}).show("s")


@pytest.mark.slow
def test_show_on_the_command_line(monkeypatch, capsys):
    def shown(*overrides):
        source = f"+data.sources.mine.path={write_jsonl('rows.jsonl', SHOWN[1:2])}"
        monkeypatch.setattr(sys, "argv", ["preview", "data/sources=[]", source, *overrides])
        preview.main()
        return capsys.readouterr().out

    assert "Q⟦yes<eos>⟧" in shown("show=mine")
    assert "<mark>yes&lt;eos&gt;</mark>" in shown("show=mine", "format=html")
    stretches = json.loads(shown("show=mine", "format=json"))[0]["stretches"]
    assert stretches == [["context", "Q"], ["trained", "yes<eos>"]]
