"""From text and from chats to the first packed batch, beside the tokenizer's own calls."""

import ast
import random
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from transformers import AutoTokenizer

from benchmarks import corpus
from benchmarks.measure import Result, against_quickest, medians, seconds_of
from lightning_sampling import SamplingDataModule
from lightning_sampling.demo.data import help_topics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, BATCH, CALL_ROWS = 2048, 8, 1000
DOCUMENTS, ALL_TURNS, TURNS = 2_000, 2_400, (2, 40)


def natural_texts() -> tuple[list[str], list[str]]:
    """The paragraphs of Python's help and docstrings, and the functions of its library."""
    prose, code = [row["text"] for row in help_topics()], []
    library = Path(sysconfig.get_path("stdlib"))
    packages = ("", "asyncio", "email", "http", "logging", "multiprocessing", "unittest")
    for path in sorted(path for package in packages for path in (library / package).glob("*.py")):
        source = path.read_text(encoding="utf-8")
        lines = source.split("\n")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                code.append("\n".join(lines[node.lineno - 1 : node.end_lineno]))
                prose += filter(None, (ast.get_docstring(node) or "").split("\n\n"))
    return prose, code


def documents(prose: list[str], code: list[str], count: int) -> list[dict[str, Any]]:
    return [{"text": text} for text in random.Random(0).choices(prose + code, k=count)]


def chats(prose: list[str], code: list[str], turns: int, all_turns: int) -> list[dict[str, Any]]:
    generator, texts = random.Random(turns), {"user": prose, "assistant": prose + code}

    def chat() -> list[dict[str, str]]:
        roles = list(texts) * (turns // 2)
        return [{"role": role, "content": generator.choice(texts[role])} for role in roles]

    return [{"messages": chat()} for _ in range(all_turns // turns)]


def seconds(work: Callable[[Any], object]) -> float:
    """Loading the tokenizer is not timed."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return seconds_of(partial(work, tokenizer))


def ours(rows: datasets.Dataset, tokenizer: Any) -> None:
    lm = {"tokenizer": tokenizer, "max_length": LENGTH, "packing": "concat", "overflow": "split"}
    next(iter(SamplingDataModule({"a": rows}, BATCH, lm=lm).train_dataloader()))


def in_batches(values: list[Any], call: Callable[[list[Any]], object]) -> None:
    for begin in range(0, len(values), CALL_ROWS):
        call(values[begin : begin + CALL_ROWS])


def compared(work: str, contenders: dict[str, Callable[[Any], object]]) -> Result:
    return against_quickest(
        work, medians({n: partial(seconds, run) for n, run in contenders.items()})
    )


def text_contenders(rows: datasets.Dataset) -> dict[str, Callable[[Any], object]]:
    texts, options = rows.to_dict()["text"], {"return_attention_mask": False, "verbose": False}
    return {
        "ours": partial(ours, rows),
        "the tokenizer alone": lambda tokenizer: in_batches(texts, partial(tokenizer, **options)),
        "datasets.map": lambda tokenizer: rows.map(
            partial(tokenizer, **options),
            input_columns="text",
            remove_columns="text",
            batched=True,
            keep_in_memory=True,
        ),
    }


def chat_contenders(rows: datasets.Dataset) -> dict[str, Callable[[Any], object]]:
    messages = rows.to_dict()["messages"]
    options = {"tokenizer_kwargs": {"return_attention_mask": False, "verbose": False}}
    return {
        "ours": partial(ours, rows),
        "apply_chat_template with no masks": lambda tokenizer: in_batches(
            messages, partial(tokenizer.apply_chat_template, **options)
        ),
    }


def results(folder: Path, scale: int) -> Iterator[Result]:
    def stored(rows: list[dict[str, Any]], name: str) -> datasets.Dataset:
        return corpus.on_disk(pa.Table.from_pylist(rows), folder / name)

    texts = natural_texts()
    work = "Tokenizing texts, to the first packed batch"
    yield compared(work, text_contenders(stored(documents(*texts, DOCUMENTS * scale), "texts")))
    for turns in TURNS:
        rows = stored(chats(*texts, turns, ALL_TURNS * scale), f"chats{turns}")
        work = f"Tokenizing chats of {turns} turns, with masks"
        yield compared(work, chat_contenders(rows))
