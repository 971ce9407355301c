"""Tokens that go straight from their files to the batch, against samples that a function sees."""

import random
from itertools import islice

import datasets
import numpy as np
import pytest
import torch

from lightning_sampling import SamplingDataModule


def as_values(batch):
    return {
        name: (value.dtype, value.tolist()) if torch.is_tensor(value) else value
        for name, value in (vars(batch) | {"kept": batch.columns}).items()
    }


def random_sources(rng, lm):
    def documents():
        lengths = [rng.choice([2, 3, 7, 16, 17, 40]) for _ in range(rng.choice([30, 300]))]
        return [[*rng.choices(range(1, 200), k=length - 1), 0] for length in lengths]

    for number in range(2):
        np.concatenate(documents()).astype(np.uint16).tofile(f"{number}.bin")
    load = {"dtype": "uint16", "eos_id": 0, "documents": True}
    masked = [{"input_ids": ids, "loss_mask": [n % 3 > 0 for n in ids]} for ids in documents()]
    sources = {
        "rows": {"path": "*.bin", "load": {"dtype": "uint16"}},
        "documents": {"path": "*.bin", "load": load, "exclude": rng.sample(range(60), 5)},
        "arrow": {"dataset": datasets.Dataset.from_dict({"input_ids": documents()})},
        "masked": {"dataset": masked},
        "pairs": {"dataset": [{"prompt": "p", "chosen": "yes", "rejected": "no"}] * 20},
    }
    if (lm["packing"], lm["overflow"]) == ("concat", "split"):
        sources["blocks"] = {"path": "*.bin", "load": load, "on_demand": True}
    return sources


@pytest.mark.mostly_slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("packing", ["none", "concat", "best_fit"])
@pytest.mark.parametrize("seed", range(3))
def test_a_batch_is_the_same_whether_or_not_a_transform_sees_its_samples(packing, seed):
    rng = random.Random(f"{packing} {seed}")
    lm = {
        "tokenizer": "bytes",
        "max_length": 16,
        "packing": packing,
        "overflow": ["split", "truncate_middle", "truncate_left"][seed],
        "pad_side": rng.choice(["left", "right"]),
        "pad_to_multiple_of": rng.choice([1, 5]),
    }
    sources, seen, runs = random_sources(rng, lm), [], []
    for extra in ({}, {"transform": lambda sample: seen.append(sample) or sample}):
        given = {name: {**source, **extra, "weight": 1} for name, source in sources.items()}
        data = SamplingDataModule(given, 6, lm=lm, epoch_size=6000)
        runs.append([(as_values(b), data.origin) for b in islice(data.train_dataloader(), 25)])
    assert runs[0] == runs[1] and len(seen) >= 150
