"""Samples and batches, against a per-token reference and other systems' expected values."""

import pickle
import random

import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection

from lightning_sampling import LanguageModelBatch, LanguageModelSample, SamplingError

from support.data import REFERENCE


def cases(group):
    return pytest.mark.parametrize("case", REFERENCE[group]["cases"])


@cases("span_crop")
def test_span_crop(case):
    sample = LanguageModelSample(range(case["size"]), loss_spans=case["spans"])
    assert list(map(list, sample.crop(*case["window"]).loss_spans)) == case["out"]


@cases("length_crop")
def test_length_crop(case):
    sample = LanguageModelSample(range(sum(case["lengths"])), case["lengths"])
    assert list(sample.crop(*case["window"]).lengths) == case["out"]


@cases("cu_seqlens")
def test_cu_seqlens(case):
    samples = [LanguageModelSample(range(sum(lengths)), lengths) for lengths in case["doc_lens"]]
    assert LanguageModelBatch.from_samples(samples).cu_seqlens.tolist() == case["cu"]


@cases("labels")
def test_labels(case):
    """Their spans are what is not trained on, and their rows are shifted by one."""
    documents = []
    for tokens, masked in zip(case["docs"], case["spans"], strict=True):
        edges = [0, *(edge for span in masked or () for edge in span), len(tokens)]
        documents.append(
            LanguageModelSample(tokens, None, zip(edges[::2], edges[1::2], strict=True))
        )
    sample = LanguageModelSample.join(documents)
    sample = sample.pad(case["pad_to"] or len(sample), -100)
    assert list(sample.lengths) == case["lengths"]
    assert LanguageModelBatch.from_samples([sample]).labels[0, 1:].tolist() == case["labels"]
    inputs = LanguageModelBatch.from_samples([sample.crop(0, len(sample) - 1)])
    assert inputs.input_ids[0].tolist() == case["inputs"]
    assert inputs.position_ids[0].tolist() == case["position_ids"]
    assert (inputs.cu_seqlens.tolist(), inputs.max_seqlen) == (
        case["cu_seqlens"],
        case["max_seqlen"],
    )


@cases("dpo")
def test_pairs_are_summed_one_by_one(case):
    pair = LanguageModelSample([0, 1, 0, 1], [2, 2], [(1, 2)], [(1, 2)], [(3, 4)])
    batch = LanguageModelBatch.from_samples([LanguageModelSample.join([pair, pair])])
    answers = torch.tensor([case["policy_chosen_prob"], case["policy_rejected_prob"]]).T.flatten()
    logits = torch.zeros(1, 8, 2)
    logits[0, ::2] = torch.stack([1 - answers, answers], 1).log()
    chosen, rejected = batch.pair_log_probs(logits)
    losses = -torch.nn.functional.logsigmoid(chosen - rejected)
    assert losses.tolist() == pytest.approx(case["per_pair_loss"], abs=1e-5)
    assert batch.origin_index.tolist() == [[0] * 4 + [1] * 4]


@pytest.mark.parametrize("seed", range(50))
def test_crop_join_and_pad_match_a_per_token_reference(seed):
    rng, documents, tokens = random.Random(seed), [], []
    for number in range(rng.randint(1, 5)):
        ids = [rng.randrange(3) for _ in range(rng.randint(1, 9))]
        spans = [sorted(rng.choices(range(len(ids) + 1), k=2)) for _ in range(rng.randrange(3))]
        documents.append(LanguageModelSample(ids, loss_spans=spans))
        tokens += [
            (token_id, number, any(a <= at < b for a, b in spans))
            for at, token_id in enumerate(ids)
        ]
    begin = rng.randrange(len(tokens))
    end, side = rng.randint(begin + 1, len(tokens)), rng.choice(["left", "right"])
    padding = [(0, None, False)] * rng.randrange(3)
    tokens = tokens[begin:end] + padding if side == "right" else padding + tokens[begin:end]

    sample = LanguageModelSample.join(documents).crop(begin, end).pad(len(tokens), 0, side)
    batch = LanguageModelBatch.from_samples([sample])
    positions = [
        [earlier[1] for earlier in tokens[:at]].count(token[1]) for at, token in enumerate(tokens)
    ]
    labels = [
        token_id if trained and at else -100
        for (token_id, _, trained), at in zip(tokens, positions, strict=True)
    ]
    assert batch.input_ids[0].tolist() == [token[0] for token in tokens]
    assert (batch.position_ids[0].tolist(), batch.labels[0].tolist()) == (positions, labels)
    assert (batch.origin_index[0] < 0).tolist() == [token[1] is None for token in tokens]


def test_a_batch_survives_lightning_and_a_worker():
    pair = LanguageModelSample([0, 1, 0, 1], [2, 2], [(1, 2)], [(1, 2)], [(3, 4)])
    batch = LanguageModelBatch.from_samples([pair])
    assert list(batch) == ["input_ids", "labels", "position_ids", "use_cache"]
    for copied in (
        apply_to_collection(batch, torch.Tensor, torch.clone),
        pickle.loads(pickle.dumps(batch)),
    ):
        assert copied.rejected_spans.tolist() == [[0, 3, 4]] and copied.max_seqlen == 2
    moved = move_data_to_device(batch, torch.device("meta"))
    assert moved["labels"].is_meta and moved.cu_seqlens.is_meta and pair.to("meta").tokens.is_meta


def test_pinning_reaches_every_tensor(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    sample = LanguageModelSample([1, 2])
    pinned = vars(LanguageModelBatch.from_samples([sample]).pin_memory()).values()
    assert sum(value.is_meta for value in pinned if torch.is_tensor(value)) == 8
    assert sample.pin_memory().tokens.is_meta


def test_bad_samples():
    with pytest.raises(SamplingError, match=r"loss_spans: \[1, 3\) is out of range for 2"):
        LanguageModelSample([1, 2], loss_spans=[(1, 3)])
    with pytest.raises(SamplingError, match="do not pair up"):
        LanguageModelSample([0, 1, 0, 1], [2, 2], None, [(1, 2)], [(3, 4)]).crop(0, 2)
