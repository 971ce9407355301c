"""Real tokenizers and a real transformers model."""

import copy
from itertools import groupby
from pathlib import Path

import pytest
import torch
import transformers

from lightning_sampling import SamplingDataModule, SamplingError

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"

TURNS = [
    {"role": "system", "content": "Sé breve."},
    {"role": "user", "content": "Как дела? 你好"},
    {"role": "assistant", "content": "Хорошо 🙂, 谢谢"},
    {"role": "user", "content": "Хорошо 🙂, 谢谢"},
    {"role": "assistant", "content": "مرحبا  <b>\nbye"},
]
ANSWERS = [TURNS[2]["content"], TURNS[4]["content"]]


@pytest.fixture(scope="module")
def tokenizers():
    return {name: transformers.AutoTokenizer.from_pretrained(name) for name in (SMOL, GPT2)}


def load(rows, tokenizer, batch_size=99, **lm):
    lm = {"tokenizer": tokenizer, "max_length": 200, **lm}
    data = SamplingDataModule({"s": rows}, batch_size, shuffle=False, lm=lm)
    return next(iter(data.train_dataloader())), data.origin


def trained(tokenizer, labels):
    runs = groupby(labels.tolist(), key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


@pytest.mark.slow
@pytest.mark.network
def test_a_template_without_markers_trains_the_assistants_turns_and_their_end(tokenizers):
    tokenizer = tokenizers[SMOL]
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": names[turn["role"]], "value": turn["content"]} for turn in TURNS]
    rows = [
        {"messages": TURNS},
        {"conversations": sharegpt},
        {"prompt": TURNS[:4], "completion": TURNS[4:]},
    ]
    batch, _ = load(rows, SMOL)
    expected = [f"{answer}<|im_end|>" for answer in ANSWERS]
    assert [trained(tokenizer, labels) for labels in batch.labels] == [
        expected,
        expected,
        expected[1:],
    ]
    assert batch.input_ids[0].tolist() == tokenizer.apply_chat_template(TURNS)["input_ids"]


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|endoftext|>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}",
        # The last turn is rendered unlike the others, so no prefix of the text is stable.
        "{% for m in messages %}{{ m.role }}{{ '!' if loop.last else ':' }}\n"
        "{{ m.content }}<|endoftext|>\n{% endfor %}",
    ],
)
def test_other_templates_on_gpt2(tokenizers, template):
    tokenizer = copy.deepcopy(tokenizers[GPT2])
    with pytest.raises(SamplingError, match="sources.s, row 0: lm.tokenizer has no chat template"):
        load([{"messages": TURNS}], tokenizer)
    tokenizer.chat_template = template
    batch, _ = load([{"messages": TURNS}], tokenizer)
    assert trained(tokenizer, batch.labels[0]) == [f"{answer}<|endoftext|>" for answer in ANSWERS]


@pytest.mark.network
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_text_and_completions_end_with_a_trained_eos(tokenizers, name):
    tokenizer = tokenizers[name]
    batch, _ = load(
        [{"text": "a 日本語 text"}, {"prompt": "Вопрос:", "completion": " ответ"}], tokenizer
    )
    assert trained(tokenizer, batch.labels[0]) == [f" 日本語 text{tokenizer.eos_token}"]
    assert trained(tokenizer, batch.labels[1]) == [f" ответ{tokenizer.eos_token}"]
    assert (
        batch.labels[batch.attention_mask == 0] == -100
    ).all() and not batch.attention_mask.all()


@pytest.mark.slow
@pytest.mark.network
def test_tokens_are_cached_until_the_tokenizer_changes(tokenizers):
    tokenizer, rows = copy.deepcopy(tokenizers[GPT2]), [{"text": "zzyzx"}]
    before = load(rows, tokenizer)[0].input_ids.tolist()
    assert load(rows, GPT2)[0].input_ids.tolist() == before
    assert len([path for path in Path(".cache").glob("*/encoded-*") if path.is_dir()]) == 1
    tokenizer.add_tokens(["zzyzx"])
    assert load(rows, tokenizer)[0].input_ids.tolist() == [[50257, 50256]] != before


def small_model(kind, attention):
    torch.manual_seed(0)
    shared = {"vocab_size": 257, "initializer_range": 0.3, "bos_token_id": 256, "eos_token_id": 256}
    configs = {
        "llama": transformers.LlamaConfig(
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            **shared,
        ),
        "gpt2": transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, **shared),
    }
    return transformers.AutoModelForCausalLM.from_config(
        configs[kind], attn_implementation=attention
    ).eval()


MIXED = [{"text": "abc def " * n} for n in range(1, 6)] + [
    {"prompt": "2+2=", "completion": "four"},
    {"messages": TURNS[3:]},
]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("kind", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("gpt2", "sdpa")]
)
@pytest.mark.parametrize(
    "lm",
    [{"packing": "best_fit"}, {"packing": "best_fit", "pad_side": "left"}, {"pad_side": "left"}],
    ids=str,
)
@torch.no_grad()
def test_the_packed_loss_equals_the_unpacked_loss(kind, attention, lm):
    model, alone = small_model(kind, attention), []
    for row in MIXED:
        single, _ = load([row], "bytes")
        alone.append(
            (model(single.input_ids, labels=single.labels).loss, (single.labels != -100).sum())
        )
    losses, counts = map(torch.stack, zip(*alone, strict=True))
    batch, origin = load(MIXED, "bytes", max_length=100, **lm)
    output = model(**batch)
    assert len(batch.input_ids) == (2 if "packing" in lm else 7)
    torch.testing.assert_close(output.loss, (losses * counts).sum() / counts.sum())
    torch.testing.assert_close(
        batch.document_losses(output.logits), (losses[origin.rows], counts[origin.rows])
    )


@torch.no_grad()
def test_the_packed_dpo_loss_equals_the_mean_of_single_pairs():
    model = small_model("llama", "sdpa")
    rows = [
        {"prompt": "why" * n, "chosen": "because " * (4 - n), "rejected": "no" * n}
        for n in (1, 2, 3)
    ]

    def alone(prompt, answer):
        tokens = torch.tensor([[*(prompt + answer).encode(), 256]])
        log_probs = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
        return log_probs[len(prompt) - 1 :].sum()

    margins = torch.stack(
        [alone(r["prompt"], r["chosen"]) - alone(r["prompt"], r["rejected"]) for r in rows]
    )
    batch, origin = load(rows, "bytes", max_length=80, packing="best_fit")
    chosen, rejected = batch.pair_log_probs(model(**batch).logits)
    assert len(batch.input_ids) == 2
    loss = torch.nn.functional.softplus
    torch.testing.assert_close(loss(0.1 * (rejected - chosen)), loss(-0.1 * margins[origin.rows]))


@pytest.mark.slow
@pytest.mark.network
def test_turns_that_are_not_trained_on_or_not_rendered(tokenizers):
    unweighted = [*TURNS[:2], {**TURNS[2], "weight": 0}, *TURNS[3:]]
    answer = [{"role": "tool", "content": "42"}, TURNS[4]]
    batch, _ = load([{"messages": unweighted}, {"prompt": TURNS[:2], "completion": answer}], SMOL)
    assert [trained(tokenizers[SMOL], labels) for labels in batch.labels] == [
        [f"{ANSWERS[1]}<|im_end|>"]
    ] * 2
    assert TURNS[1]["content"] in tokenizers[SMOL].decode(batch.input_ids[1])
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    with pytest.raises(SamplingError, match="row 0: the chat template leaves out the tool_calls"):
        load([{"messages": [TURNS[1], call]}], SMOL)
