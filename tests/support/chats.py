"""Small chat templates with one habit each, a tokenizer for them, and rows to give them."""

from functools import cache
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lightning_sampling import SamplingDataModule

TAGS = (
    "<system> <user> <assistant> <tool> <end> <call> </call> <halt> <think> </think> <go>".split()
)
CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
)
SCHEMAS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"


def template(
    body="{{ m.content }}" + CALLS, end="<end>", prompt="<assistant>", head=SCHEMAS, only=""
):
    turns = f"{{% for m in messages {only} %}}<{{{{ m.role }}}}>{body}{end}{{% endfor %}}"
    return f"{head}{turns}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


@cache
def tokenizer():
    """One token for each byte and each tag."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    result = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    result.add_tokens(TAGS)
    result.chat_template = template()
    return result


def module(source, chat_template=None, options=None, **lm):
    lm = {"tokenizer": tokenizer(), "max_length": 999, "chat_template": chat_template, **lm}
    lm = {key: value for key, value in lm.items() if value is not None}
    return SamplingDataModule({"s": source}, **{"shuffle": False, **(options or {})}, lm=lm)


def first_batch(data):
    return next(iter(data.train_dataloader()))


def marked(row, chat_template=None, source=None, **lm):
    """A row's text, with square brackets around what has labels."""
    return brackets(first_batch(module({"dataset": [row], **(source or {})}, chat_template, **lm)))


def brackets(batch, line=0):
    pairs = zip(batch.input_ids[line].tolist(), (batch.labels[line] != -100).tolist(), strict=True)
    runs = groupby(pairs, key=lambda pair: pair[1])
    texts = [(trained, tokenizer().decode([token for token, _ in run])) for trained, run in runs]
    return "".join(f"[{text}]" if trained else text for trained, text in texts)


def chat(*turns, **columns):
    return {"messages": list(turns), **columns}


def turn(role, content, **keys):
    return {"role": role, "content": content, **keys}


def user(content="Q", **keys):
    return turn("user", content, **keys)


def assistant(content="A", **keys):
    return turn("assistant", content, **keys)


def call(*arguments, content="", **keys):
    functions = [{"name": "f", "arguments": given} for given in arguments or [{"x": 1}]]
    calls = [{"type": "function", "function": function} for function in functions]
    return assistant(content, tool_calls=calls, **keys)


def result(content="R", **keys):
    return turn("tool", content, **keys)
