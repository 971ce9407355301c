"""Each shortcut of encoding gives what the long way does."""

import copy
import gc
import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lightning_sampling.lm import tokenized
from lightning_sampling.lm.chat.alignment import Aligner
from lightning_sampling.lm.chat.template import Template
from lightning_sampling.lm.chat.turns import to_turns
from lightning_sampling.lm.encoder import Encoder, ListSample
from lightning_sampling.lm.forms import FormReader
from lightning_sampling.lm.kept import KeptColumns
from lightning_sampling.lm.tokenizer import TransformersTokenizer

from support.chats import assistant, call, chat, result, template, tokenizer, turn, user

TEXTS = (
    "a", "Some words.", "assistant", "user", " a ", "\n\nb\n", "7001", "7002", "é 中文 😀", "", " ",
    "<think>t</think>a", "<think>", "/no_think a", "<user>", "a<end>", "<eos>", "8305917264000001",
)  # fmt: skip
LINES = "{%% for m in messages %%}%s{%% endfor %%}{{ 'assistant: ' if add_generation_prompt }}"
TEMPLATES = {
    "tags": template(),
    "trims": template("{{ m.content | trim }}"),
    "trims answers": template("{{ m.content | trim if m.role == 'assistant' else m.content }}"),
    "names": template("{{ m.name }}{{ m.content }}"),
    "repeats": template(head="{{ messages[0].content }}"),
    "drops the system": template(only="if m.role != 'system'"),
    "drops a word": template("{{ 'user' if m.content == 'a' else m.content }}"),
    "switch": template("{{ m.content | replace('/no_think', '') }}"),
    "thinks": template("{{ '<think></think>' if loop.last }}{{ m.content.split('</think>')[-1] }}"),
    "prompt by content": template(
        "<go>{{ m.content }}", prompt="<assistant>{{ '<go>' if 'a' in messages[-1].content }}"
    ),
    "no stop": template(end=""),
    "lines": LINES % "{{ m.role }}: {{ m.content }}\n\n",
    "closed by text": LINES % "{{ m.role }}: {{ m.content }} -- {{ '|' if not loop.last }}",
}


def wrapped(words, source=None):
    lm = SimpleNamespace(chat_template=source, template_args={}, stop_token=None)
    return TransformersTokenizer(words, lm)


def encoder(source=None, words=None):
    words, kept = wrapped(words or tokenizer(), source), KeptColumns((), (), None)
    return Encoder("s", None, FormReader(False, False), words, kept, ("reasoning", "tools"))


def random_chat(rng):
    texts = TEXTS[: rng.choice([2, 9, 9, len(TEXTS)])]
    roles = ["system"] * (rng.random() < 0.3) + ["user", "assistant"] * rng.randint(1, 4)
    turns = [turn(role, rng.choice(texts)) for role in roles]
    extras = {"train": False}, {"name": "n"}, {"reasoning": "r"}, {"role": "human"}, *[{}] * 6
    rng.choice(turns).update(rng.choice(extras))
    return chat(*turns, *[call(), result()] * (rng.random() < 0.1))


def outcomes(encode, rows):
    samples, notes = encode.encode_with_warnings(rows, range(len(rows)), keep_going=True)
    return [str(getattr(sample, "error", sample)) for sample in samples], notes


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_boilerplate_gives_the_alignment_that_markers_do(name, monkeypatch):
    rng, match, matched = random.Random(name), Aligner._match_boilerplate, []
    rows = [random_chat(rng) for _ in range(80)]
    monkeypatch.setattr(
        Aligner, "_match_boilerplate", lambda *given: matched.append(match(*given)) or matched[-1]
    )
    quick = outcomes(encoder(TEMPLATES[name]), rows)
    assert sum(map(bool, matched)) >= 10 or name == "repeats"
    monkeypatch.setattr(Aligner, "_match_boilerplate", lambda *given: None)
    assert quick == outcomes(encoder(TEMPLATES[name]), rows)


@pytest.mark.parametrize("name", ["tags", "trims", "no stop", "lines", "closed by text"])
@pytest.mark.parametrize("turns", [10, 40, 160])
def test_a_plain_chat_is_rendered_once_but_for_its_first_turns(name, turns, monkeypatch):
    encode, render, rendered = encoder(TEMPLATES[name]), Template.render, []
    rows = [chat(*(one for n in range(turns // 2) for one in (user(f"Q{n}"), assistant(f"A{n}"))))]
    encode(rows, [0])

    def counted(self, messages, *arguments, **options):
        rendered.extend(messages)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Template, "render", counted)
    (sample,), _ = encode(rows, [0])
    assert len(sample.loss_spans) == turns // 2
    assert turns <= len(rendered) <= turns + 6


def test_a_turn_of_only_text_is_as_one_of_parts():
    for role in ("user", "GPT", "tool", "function_call"):
        for text in TEXTS:
            (short,), (long,) = to_turns([turn(role, text)]), to_turns([turn(role, text, a=[])])
            assert vars(short) == vars(long) | {"extras": {}, "given": turn(role, text)}


def merging_tokenizer(kind):
    """Its tokens straddle an answer's match, and its offsets leave out spaces."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(use_regex=False)
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
    texts = [f"{role}: {text}\n\n" for role in ("user", "assistant") for text in TEXTS]
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=90, show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


@pytest.mark.parametrize("kind", ["bytes", "words"])
def test_spans_are_those_of_all_offsets(kind):
    rng, words = random.Random(kind), merging_tokenizer(kind)
    ours = wrapped(words, TEMPLATES["lines"])
    for _ in range(50):
        row = chat(*(turn(role, rng.choice(TEXTS[:9])) for role in ["user", "assistant"] * 3))
        (conversation,), _ = FormReader(False, False).read(row)
        text, spans, _ = ours.renderer(conversation)
        offsets = words(text, return_offsets_mapping=True)["offset_mapping"]
        expected = [
            (sum(b <= begin for _, b in offsets), sum(a < end for a, _ in offsets))
            for begin, end in spans
        ]
        assert ours.encode_chats([conversation])[0].spans == expected


class Shouting(PreTrainedTokenizerFast):
    def __call__(self, texts, **options):
        return super().__call__([text.upper() for text in texts], **options)


@pytest.mark.parametrize(
    "change",
    [
        lambda words: None,
        lambda words: words.backend_tokenizer.enable_truncation(2),
        lambda words: words.backend_tokenizer.enable_padding(length=40),
        lambda words: setattr(words, "split_special_tokens", True),
        lambda words: setattr(words, "__class__", Shouting),
    ],
)
@pytest.mark.parametrize("kind", ["bytes", "words"])
def test_the_backend_gives_the_ids_of_the_tokenizers_call(kind, change):
    rng, ours = random.Random(0), wrapped(words := merging_tokenizer(kind))
    texts = ["".join(rng.choices(TEXTS, k=n % 5)) for n in range(100)]
    change(words)
    expected = copy.deepcopy(words)(texts, add_special_tokens=False)["input_ids"]
    assert ours.encode(texts) == ours.encode(texts) == expected
    assert ours._can_use_backend() != isinstance(words, Shouting)


def test_a_bare_row_is_cached_as_its_sample_is():
    rng, encode = random.Random(0), encoder()
    rows = [chat(user(), assistant(train=False)), chat(user(), assistant(), user(), assistant())]
    rows += [{"text": text} for text in TEXTS]
    rows += [{"prompt": rng.choice(TEXTS), "completion": rng.choice(TEXTS)} for _ in range(50)]
    bare, _ = encode.encode_with_warnings(rows, range(len(rows)), keep_going=False)
    samples, _ = encode(rows, range(len(rows)))
    assert set(map(type, bare)) == {ListSample}
    for column in (tokenized._ids, tokenized._layout):
        ours, theirs = (tokenized._list_array(list(map(column, both))) for both in (bare, samples))
        assert ours == theirs


@pytest.mark.parametrize("is_enabled", [False, True])
def test_the_collector_is_left_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        encoder()([{"text": "a"}, {"no": "form"}], [0, 1], keep_going=True)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
