"""Packed batches under flash attention, in models that leak, and on their way to a device."""

import copy
import sys
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from lightning.pytorch import LightningModule
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils as flash_utils

from lightning_sampling import LanguageModelBatch, SamplingDataModule, SamplingError, check_packing
from lightning_sampling.demo.pretrained import DirectPreference, FineTuning
from lightning_sampling.demo.tiny import Transformer
from lightning_sampling.lm import models
from lightning_sampling.lm.models import may_leak

from support.data import write_jsonl
from support.models import small_model
from support.ranks import fsdp2, on_ranks
from support.training import fit, trainer

pytestmark = pytest.mark.filterwarnings("error:.*ambiguous collection")

PLAIN = ["input_ids", "labels", "position_ids", "use_cache"]
VARLEN = ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]
DOCUMENTS = [{"text": f"document {n} " + "xyz" * (n % 4)} for n in range(24)]
PAIRS = [{"prompt": f"q{n}? ", "chosen": "good", "rejected": "bad one"} for n in range(8)]
SAFE = ["llama", "gpt2", "qwen3_moe", "opt"]
LEAKY = ["bloom", "mpt", "qwen3_next", "qwen3_5_text", "lfm2", "mamba", "jamba", "falcon_h1"]


def module(source=DOCUMENTS, options=None, **lm):
    lm = {"tokenizer": "bytes", "max_length": 48, "packing": "best_fit", **lm}
    return SamplingDataModule({"s": source}, 2, lm=lm, **(options or {}))


@pytest.fixture
def flash_model(monkeypatch):
    """transformers' own dispatch, with the two kernels' arithmetic done by PyTorch."""

    def dense(*tensors, **_):
        heads_first = (tensor.transpose(-3, -2) for tensor in tensors)
        return scaled_dot_product_attention(*heads_first, is_causal=True).transpose(-3, -2)

    def varlen(*tensors, cu_seqlens_q, **_):
        assert cu_seqlens_q.dtype == torch.int32
        pieces = (tensor.split(cu_seqlens_q.diff().tolist()) for tensor in tensors)
        return torch.cat([dense(*piece) for piece in zip(*pieces, strict=True)])

    kernels = dense, varlen, None, flash_utils._pad_input, flash_utils._unpad_input
    loaded = kernels, (lambda **_: {}, lambda **_: {})
    monkeypatch.setattr(flash_utils, "lazy_import_flash_attention", lambda *_, **__: loaded)
    monkeypatch.setattr(flash_utils, "fa_peft_integration_check", lambda *qkv: qkv[:3])
    model = small_model("llama")
    model.config._attn_implementation_internal = "flash_attention_2"
    return model


class Task(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.seen = model, []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)

    def output(self, batch):
        return self.model(**batch)

    def training_step(self, batch):
        output = self.output(batch)
        self.seen.append((batch, output.logits.detach()))
        self.log("rows", float(len(batch.input_ids)), on_epoch=True)
        return output.loss

    def validation_step(self, batch):
        self.training_step(batch)


@torch.no_grad()
def assert_apart(task):
    alone = small_model("llama")
    for batch, logits in task.seen:
        documents = batch.input_ids.flatten().split(batch.cu_seqlens.diff().tolist())
        expected = torch.cat([alone(ids[None]).logits[0] for ids in documents])
        torch.testing.assert_close(logits.flatten(0, 1), expected, atol=1e-4, rtol=1e-4)
    assert task.seen


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", ["packed", "pairs", "stream"])
def test_flash_attention_keeps_documents_apart_with_no_option_set(flash_model, kind):
    streamed = {"path": write_jsonl("rows.jsonl", DOCUMENTS), "streaming": True, "max_samples": 6}
    data = {
        "packed": module({"dataset": DOCUMENTS, "val_split": 8}),
        "pairs": module(PAIRS, packing="none"),
        "stream": module(streamed, {"num_workers": 2}),
    }[kind]
    task = fit(data, Task(flash_model), max_epochs=1)
    assert_apart(task)
    assert list(task.seen[0][0]) == PLAIN + VARLEN


def test_validation_alone_gets_the_keys_and_weighs_logs_by_rows(flash_model):
    data, task = module({"dataset": DOCUMENTS[:13], "split": None}), Task(flash_model)
    logged = trainer().validate(task, datamodule=data, verbose=False)[0]["rows"]
    assert_apart(task)
    sizes = torch.tensor([len(batch.input_ids) for batch, _ in task.seen])
    assert set(sizes.tolist()) == {1, 2}
    assert logged == pytest.approx(float(sizes.square().sum() / sizes.sum()))


class Strict(Task):
    def forward(self, input_ids, labels, position_ids, use_cache):
        return self.model(input_ids, labels=labels, position_ids=position_ids, use_cache=use_cache)

    def output(self, batch):
        return self(**batch)


@pytest.mark.slow
def test_the_keys_are_added_only_where_needed_and_taken(flash_model):
    def keys(task, **lm):
        return list(fit(module(**lm), task, max_steps=1).seen[0][0])

    assert keys(Strict(small_model("llama"))) == keys(Task(small_model("llama"))) == PLAIN
    scripted = Task(small_model("llama"))
    scripted.activation = torch.jit.script(torch.nn.ReLU())
    assert keys(scripted) == PLAIN
    assert keys(Task(small_model("llama")), varlen=True) == PLAIN + VARLEN
    assert "cu_seq_lens_q" not in keys(Task(flash_model), packing="none")
    for task, lm in ((Strict(flash_model), {}), (Task(flash_model), {"varlen": False})):
        with pytest.raises(SamplingError, match="each other. Flash attention needs lm.varlen"):
            keys(task, **lm)
        assert keys(task, allow_leaks=True, **lm) == PLAIN


def test_a_model_that_takes_seq_idx_gets_it():
    class Numbered(transformers.LlamaForCausalLM):
        def forward(self, input_ids, seq_idx=None, **keys):
            return super().forward(input_ids, **keys)

    batch, _ = fit(module(), Task(Numbered(small_model("llama").config)), max_steps=1).seen[0]
    lengths = batch.cu_seqlens.diff().tolist()
    assert batch["seq_idx"].dtype == torch.int32 and not batch["seq_idx"][:, 0].any()
    assert batch["seq_idx"].flatten().unique_consecutive(return_counts=True)[1].tolist() == lengths


def test_outside_a_trainer_an_installed_flash_attention_brings_the_keys(monkeypatch):
    assert list(next(iter(module().train_dataloader()))) == PLAIN
    Path("flash_attn.py").write_text("")
    monkeypatch.syspath_prepend(".")
    assert list(next(iter(module().train_dataloader()))) == PLAIN + VARLEN
    assert "flash_attn" not in sys.modules
    assert list(next(iter(module(varlen=False).train_dataloader()))) == PLAIN
    assert list(next(iter(module(varlen=True).train_dataloader()))) == PLAIN + VARLEN


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", SAFE + LEAKY)
def test_check_packing_and_the_guess_for_sharded_models(kind, dtype):
    model = small_model(kind).to(dtype).train()
    random_state = torch.get_rng_state()
    if kind in LEAKY:
        with pytest.raises(SamplingError, match="see each other. Set lm.packing: none"):
            check_packing(model)
    else:
        check_packing(model)
    assert may_leak(model, ()) == (kind in LEAKY)
    assert all(part.training for part in model.modules())
    assert torch.equal(random_state, torch.get_rng_state())


def test_check_packing_on_flash_attention_and_on_models_of_ones_own(flash_model):
    check_packing(flash_model)
    with pytest.raises(SamplingError, match="Flash attention needs lm.varlen: true"):
        check_packing(flash_model, varlen=False)
    check_packing(Strict(small_model("llama")))
    model = Transformer(257, 16, 16, 1, 2)
    check_packing(model)
    with pytest.raises(SamplingError, match="see each other"):
        check_packing(lambda input_ids: model(input_ids, torch.arange(input_ids.shape[1])[None]))


def test_a_trainer_stops_before_packed_rows_meet_a_model_that_leaks():
    task = Task(small_model("lfm2"))
    with pytest.raises(SamplingError, match="Lfm2ForCausalLM lets.*packing: none.*allow_leaks"):
        fit(module(), task, max_steps=1)
    assert not task.seen
    for lm in {"packing": "none"}, {"allow_leaks": True}:
        assert fit(module(**lm), Task(task.model), max_steps=1).seen


def test_so_does_an_attached_hugging_face_trainer():
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], max_steps=1)
    module().attach(running := transformers.Trainer(small_model("lfm2"), arguments))
    with pytest.raises(SamplingError, match="Lfm2ForCausalLM lets the documents"):
        running.train()


def test_the_trial_leaves_compiled_code_alone():
    graphs, model = [], small_model("llama")

    def backend(graph, inputs):
        graphs.append(any(isinstance(each, torch.SymInt) for each in inputs))
        return graph.forward

    model.model.layers[0].mlp.compile(backend=backend)
    fit(module(), Task(model), max_steps=2)
    torch._dynamo.reset()
    assert graphs == [False]


@pytest.fixture
def gated_model(monkeypatch):
    """Qwen3.5 as on a GPU. PyTorch runs each document alone in place of the two kernels."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    convolve, recur = qwen.causal_conv1d_forward, qwen.torch_chunk_gated_delta_rule

    def convolve_apart(layer, states, *arguments, seq_idx, activation, **_):
        rows = []
        for row, numbers in zip(states, seq_idx, strict=True):
            documents = row[None].split(numbers.bincount().tolist(), 2)
            own = [convolve(layer, each, *arguments, activation=activation) for each in documents]
            rows.append(torch.cat(own, 2))
        return torch.cat(rows)

    def recur_apart(query, key, value, g, beta, cu_seqlens, **_):
        if len(query) != 1:
            raise ValueError("The kernel takes cu_seqlens only for a single row.")
        split = (each.split(cu_seqlens.diff().tolist(), 1) for each in (query, key, value, g, beta))
        outputs = [recur(*own, use_qk_l2norm_in_kernel=True)[0] for own in zip(*split, strict=True)]
        return torch.cat(outputs, 1), None

    monkeypatch.setattr(qwen, "causal_conv1d_forward", convolve_apart)
    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", recur_apart)
    return small_model("qwen3_5_text")


def pretend_a_gpu(monkeypatch, *packages):
    monkeypatch.setattr(models, "is_installed", packages.__contains__)
    cuda = SimpleNamespace(is_available=lambda: True)
    monkeypatch.setattr(models, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))


def test_a_kernel_that_takes_one_row_gets_the_batch_as_one(gated_model, monkeypatch):
    pretend_a_gpu(monkeypatch, "causal_conv1d", "fla")
    check_packing(gated_model)
    rows = [pair | {"number": number} for number, pair in enumerate(PAIRS)]
    batch, logits = fit(module(rows, keep="number"), Task(gated_model), max_steps=1).seen[0]
    plain = next(iter(module(rows, keep="number").train_dataloader()))
    assert batch.input_ids.shape == (1, 96) and batch.sequences == 2
    assert batch["seq_idx"].flatten().bincount().tolist() == batch.cu_seqlens.diff().tolist()
    assert batch.columns["number"][batch.pair_index].tolist() == plain.columns["number"].tolist()
    expected = plain.pair_log_probs(logits.reshape(2, 48, -1))
    torch.testing.assert_close(batch.pair_log_probs(logits), expected)


def test_with_one_of_its_two_kernels_such_a_model_gets_no_key_and_is_refused(monkeypatch):
    pretend_a_gpu(monkeypatch, "causal_conv1d")
    with pytest.raises(SamplingError, match="lets the documents.*flash-linear-attention"):
        check_packing(small_model("qwen3_5_text"))


def sharded_fine_tuning(folder):
    data = module({"dataset": DOCUMENTS, "val_split": 8})
    with pytest.raises(SamplingError, match="may let the documents .* see each other"):
        fit(data, FineTuning(folder, 0.1), devices=2, strategy=fsdp2(), max_steps=1)


@pytest.mark.slow
def test_the_shipped_tasks_refuse_a_model_that_leaks():
    small_model("lfm2").save_pretrained("leaky")
    on_ranks(2, sharded_fine_tuning, "leaky")
    fit(module(packing="none"), FineTuning("leaky", 0.1), max_steps=1)
    fit(module(allow_leaks=True), FineTuning("leaky", 0.1), max_steps=1)
    with pytest.raises(SamplingError, match="see each other"):
        fit(module(PAIRS, packing="none"), DirectPreference("leaky", 0.1, 0.1), max_steps=1)


@pytest.fixture
def pinning(monkeypatch):
    """There is no pinned memory without an accelerator, so a flag stands for it."""

    def pin(tensor):
        pinned = tensor.clone()
        pinned.flag = True
        return pinned

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: hasattr(tensor, "flag"))


def pin_as_torch_before_2_11(value):
    if isinstance(value, MutableMapping):
        clone = copy.copy(value)
        clone.update({key: pin_as_torch_before_2_11(item) for key, item in value.items()})
        return clone
    if isinstance(value, Mapping):
        return dict(value)
    return value.pin_memory() if hasattr(value, "pin_memory") else value


@pytest.mark.parametrize(
    "pin", [pin_as_torch_before_2_11, torch.utils.data._utils.pin_memory.pin_memory]
)
def test_pinning_keeps_the_type_and_the_copy_does_not_block(pinning, monkeypatch, pin):
    batch = next(iter(module([PAIRS[0] | {"n": 1}] * 4, varlen=True, keep="n").train_dataloader()))
    pinned = pin(batch)
    tensors = [
        value
        for value in (*vars(pinned).values(), *pinned.values(), pinned.columns["n"])
        if torch.is_tensor(value)
    ]
    assert isinstance(pinned, LanguageModelBatch) and list(pinned) == PLAIN + VARLEN
    assert all(tensor.is_pinned() for tensor in tensors)
    assert not (batch.input_ids.is_pinned() or batch["cu_seq_lens_q"].is_pinned())

    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: non_blocking)
    cuda = torch.device("cuda")
    assert pinned.to(cuda).columns == {"n": True}
    assert pinned.to(cuda).labels and pinned.to(cuda)["cu_seq_lens_k"]
    assert not (batch.to(cuda).labels or pinned.to("mps").labels or pinned.to(cuda, False).labels)
