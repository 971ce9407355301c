"""Compare our batches of prompts with those that trl's GRPOTrainer generates from.

    python -m benchmarks.grpo_batches [FILE]

FILE is JSON Lines with a `question` and an `answer`. Both sides read it in order, as plain text and
as chats, and each batch must have the same ids, mask and answers.
"""

import json
import os
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import pad

from lightning_sampling import SamplingDataModule

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, GROUP_SIZE = 16, 4


def their_batches(rows: list[dict], folder: str):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    options = GRPOConfig(
        folder,
        per_device_train_batch_size=BATCH_SIZE,
        num_generations=GROUP_SIZE,
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    trainer = GRPOTrainer(
        model, lambda **_: [], options, Dataset.from_list(rows), processing_class=tokenizer
    )
    for batch in trainer.get_train_dataloader():
        prompts = trainer._tokenize_prompts([row["prompt"] for row in batch])[0]
        ids = list(map(torch.tensor, prompts))
        yield (
            pad(ids, tokenizer.pad_token_id, "left").tolist(),
            pad(list(map(torch.ones_like, ids)), 0, "left").tolist(),
            [row["answer"] for row in batch],
        )


def our_batches(rows: list[dict]):
    lm = {"tokenizer": TOKENIZER, "max_length": 2048, "prompts_only": True, "keep": ["answer"]}
    data = SamplingDataModule(
        {"s": rows}, BATCH_SIZE, repeat_each=GROUP_SIZE, shuffle=False, drop_last=True, lm=lm
    )
    for batch in data.train_dataloader():
        yield batch["input_ids"].tolist(), batch["attention_mask"].tolist(), batch.columns["answer"]


def main(folder: str) -> None:
    path = Path(sys.argv[1] if sys.argv[1:] else "docs/data/sums.jsonl")
    given = list(map(json.loads, path.read_text().splitlines()))
    forms = {"text": str, "chats": lambda text: [{"role": "user", "content": text}]}
    differing = 0
    for name, form in forms.items():
        rows = [{"prompt": form(row["question"]), "answer": str(row["answer"])} for row in given]
        pairs = list(zip_longest(our_batches(rows), their_batches(rows, folder)))
        same = sum(ours == theirs for ours, theirs in pairs)
        print(f"{name}: {same:,} of {len(pairs):,} batches are the same")
        differing += len(pairs) - same
    sys.exit(bool(differing))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LIGHTNING_SAMPLING_CACHE"] = scratch
        main(scratch)
