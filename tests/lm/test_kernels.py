"""Packed batches under flash attention, in models that leak, and on their way to a device."""

import copy
import sys
import warnings
from collections.abc import Mapping, MutableMapping
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch import LightningModule
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils as flash_utils

from lightning_sampling import LanguageModelBatch, SamplingDataModule, SamplingError, check_packing
from lightning_sampling.demo.pretrained import DirectPreference, FineTuning
from lightning_sampling.demo.tiny import Transformer
from lightning_sampling.lm.models import may_leak

from support.data import write_jsonl
from support.models import small_model
from support.ranks import fsdp2, on_ranks
from support.training import fit, trainer

pytestmark = pytest.mark.filterwarnings("error:.*see each other", "error:.*ambiguous collection")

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
        with pytest.warns(UserWarning, match="see each other. Flash attention needs lm.varlen"):
            assert keys(task, **lm) == PLAIN


def test_a_model_that_takes_seq_idx_gets_it():
    class Numbered(transformers.LlamaForCausalLM):
        def forward(self, input_ids, seq_idx=None, **keys):
            return super().forward(input_ids, **keys)

    batch, _ = fit(module(), Task(Numbered(small_model("llama").config)), max_steps=1).seen[0]
    lengths = batch.cu_seqlens.diff().tolist()
    assert batch["seq_idx"].dtype == torch.int32 and not batch["seq_idx"][:, 0].any()
    assert batch["seq_idx"].flatten().unique_consecutive(return_counts=True)[1].tolist() == lengths


def test_outside_a_trainer_an_installed_flash_attention_gets_one_warning(monkeypatch):
    assert list(next(iter(module().train_dataloader()))) == PLAIN
    Path("flash_attn.py").write_text("")
    monkeypatch.syspath_prepend(".")
    data = module()
    with pytest.warns(UserWarning, match="lm.varlen: true") as caught:
        list(data.train_dataloader()), list(data.train_dataloader())
    assert len(caught) == 1 and "flash_attn" not in sys.modules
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


def test_a_trainer_warns_once_when_packed_rows_meet_a_model_that_leaks():
    with pytest.warns(UserWarning, match="Lfm2ForCausalLM lets the documents") as caught:
        fit(module(), Task(small_model("lfm2")), max_epochs=2)
    assert sum("see each other" in str(warning.message) for warning in caught) == 1
    fit(module(packing="none"), Task(small_model("lfm2")), max_steps=1)


def sharded_fine_tuning(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = module({"dataset": DOCUMENTS, "val_split": 8})
        try:
            fit(data, FineTuning(folder, 0.1), devices=2, strategy=fsdp2(), max_steps=1)
        except SamplingError as error:
            warnings.warn(f"refused: {error}", stacklevel=1)
    return [str(warning.message) for warning in caught if "see each other" in str(warning.message)]


@pytest.mark.slow
def test_the_shipped_tasks_refuse_a_model_that_leaks():
    small_model("lfm2").save_pretrained("leaky")
    for warned, refused in on_ranks(2, sharded_fine_tuning, "leaky"):
        assert "may let the documents" in warned and refused.startswith("refused: ")
    fit(module(packing="none"), FineTuning("leaky", 0.1), max_steps=1)
    with pytest.raises(SamplingError, match="see each other"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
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
    batch = next(iter(module(PAIRS, varlen=True).train_dataloader()))
    pinned = pin(batch)
    tensors = [
        value for value in (*vars(pinned).values(), *pinned.values()) if torch.is_tensor(value)
    ]
    assert isinstance(pinned, LanguageModelBatch) and list(pinned) == PLAIN + VARLEN
    assert all(tensor.is_pinned() for tensor in tensors)
    assert not (batch.input_ids.is_pinned() or batch["cu_seq_lens_q"].is_pinned())

    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: non_blocking)
    cuda = torch.device("cuda")
    assert pinned.to(cuda).labels and pinned.to(cuda)["cu_seq_lens_k"]
    assert not (batch.to(cuda).labels or pinned.to("mps").labels or pinned.to(cuda, False).labels)
