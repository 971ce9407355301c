"""The commands and the Hydra configs, as a user runs them."""

import csv
import functools
import io
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hydra import compose, initialize_config_dir
from hydra.utils import get_object, instantiate
from tqdm import tqdm

from lightning_sampling import prepare, preview, train
from lightning_sampling.cache import progress
from lightning_sampling.command import CONF
from lightning_sampling.demo.data import library_code
from lightning_sampling.integrations.datamodule import core_of

from support.data import ROOT, write_jsonl
from support.ranks import needs_hydra_main, on_ranks, run

SHORT = "trainer.max_epochs=1", "trainer.limit_train_batches=3", "trainer.enable_progress_bar=false"
SMALL = "model.width=8", "model.layers=1", "model.heads=1"


cached_library_code = functools.cache(library_code)


@pytest.fixture(autouse=True)
def parse_the_library_once(monkeypatch):
    """Parsing the demo's code would otherwise be a third of the time of each command."""
    monkeypatch.setattr("lightning_sampling.demo.data.library_code", cached_library_code)


def counts(command, *overrides):
    return json.loads(command(preview, "format=json", *overrides))["counts"]


@pytest.mark.slow
def test_overrides(command):
    write_jsonl("rows.jsonl", [{"text": "x" * 127}] * 5)
    figures = json.loads(command(preview, "format=json", "data.sources.code.fraction=0.1"))
    assert figures["counts"]["code"] == figures["sources"]["code"]["available_samples"] // 10
    assert counts(command, "+data.sources.mine.path=rows.jsonl")["mine"] == 5
    assert list(counts(command, "~data.sources.code")) == ["prose"]
    assert counts(command, "data/sources=[code,digits]") == {"code": 600, "digits": 200}
    assert counts(command, "experiment=anneal", "epoch=2") == {
        "code": 600,
        "digits": 240,
        "prose": 360,
    }
    assert "on 2 ranks" in command(preview, "trainer=ddp", "plot=mix.png")
    assert {path.name for path in Path().iterdir()} == {".cache", "mix.png", "rows.jsonl"}


def test_prepare_fills_the_cache_and_says_what_that_took(command, monkeypatch, capsys):
    for name in "ab":
        write_jsonl(f"{name}.jsonl", [{"text": f"{number}{name * 126}"} for number in range(5)])
    source = "+data.sources.mine={path:'*.jsonl',val_split:2}"
    overrides = source, "~data.sources.code", "~data.sources.prose"
    bars = io.StringIO()
    monkeypatch.setattr(
        progress, "_Lines", lambda desc, total, **_: tqdm(None, desc, total, file=bars)
    )
    assert re.sub(r"[\d.]+ s\b", "T", command(prepare, *overrides)).splitlines() == [
        "mine  converting  2 shards in T",
        "mine  tokenizing  2 shards in T",
        "mine  samples     train 8, val 2",
        f"Ran 4 shards in T. The cache is {Path('.cache').absolute()}.",
    ]
    assert re.search("sources.mine: tokenizing: 100%.* 10/10 .*shard 2 of 2", bars.getvalue())
    again = command(prepare, *overrides)
    assert "tokenizing  cached" in again and "Ran 0 shards" in again
    assert {path.name for path in Path().iterdir()} == {".cache", "a.jsonl", "b.jsonl"}


def test_bad_input_is_one_message(command):
    with pytest.raises(
        SystemExit, match="^error: sources.code.fracton: 0.5 .*Did you mean fraction"
    ):
        command(train, "+data.sources.code.fracton=0.5")


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("path", sorted(CONF.glob("*/**/*.yaml")), ids=lambda path: path.stem)
def test_every_config_gives_a_batch_of_its_sources(path, hub):
    group = path.parent.relative_to(CONF).as_posix()
    choice = f"[{path.stem}]" if group == "data/sources" else path.stem
    overrides = [f"{group}={choice}"]
    if path.stem in ("sampling", "sft", "dpo") and group != "model":
        overrides.append(f"+data.sources.mine.path={ROOT}/docs/data/pairs.jsonl")
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose("config", overrides)
    data = instantiate(config.data)
    # A trainer would tell a stage at a share of the steps how many there are.
    core_of(data).mixture.place_stages(100)
    batch = next(iter(data.train_dataloader()))
    assert len(next(iter(batch.values()))) == config.data.batch_size
    assert set(data.origin.sources) <= set(config.data.sources) == set(data.preview().counts)
    for key in ("model", "trainer"):
        assert callable(get_object(config[key]._target_))


@pytest.mark.slow
def test_the_demo_shows_its_mixture_and_a_falling_loss_by_source():
    output = run(
        "trainer.max_epochs=2",
        program=str(Path(sys.executable).with_name("lightning-sampling-train")),
    )
    losses = [
        float(loss) for loss in re.findall(r"val_loss +code \S+ +prose \S+ +overall (\S+)", output)
    ]
    assert output.count("all seen") == 1 and len(losses) == 2 and losses[1] < losses[0] < 3.5
    columns = next(csv.reader(next(Path().rglob("metrics.csv")).open()))
    assert {"train_loss/code", "val_loss/prose"} <= set(columns)


@pytest.mark.slow
def test_the_adaptive_experiment_logs_its_shares(command):
    intervals = "trainer.callbacks.every_n_steps=1", "trainer.callbacks.warmup_steps=0"
    command(train, "experiment=adaptive", "trainer.max_steps=10", "data.batch_size=8", *intervals)
    rows = csv.DictReader(next(Path().rglob("metrics.csv")).read_text().splitlines())
    shares = [float(row["share/noise"]) for row in rows if row["share/noise"]]
    assert len({1 / 3, *shares}) == 3


@pytest.mark.slow
def test_the_planned_experiment_goes_on_with_a_longer_context(command):
    run = json.loads(command(preview, "experiment=planned", "format=json"))["run"]
    assert [stage["batch_size"] for stage in run["stages"]] == [8, 16, 32, 32]
    assert run["tokens"] == pytest.approx(400_000, rel=0.02)
    assert run["stages"][-1]["steps"] == run["steps"] // 5
    short = "experiment=planned", "trainer.limit_val_batches=0", *SMALL
    command(train, *short, "trainer.max_steps=5")
    longer = "data.lm.max_length=256", "data.on_mismatch=continue", "trainer.max_steps=7"
    with pytest.warns(UserWarning, match="have not: sources.code, sources.digits, sources.prose"):
        command(train, *short, *longer, "ckpt_path=outputs/planned/last.ckpt")


@pytest.mark.slow
def test_a_sweep_gives_each_job_its_own_ranks():
    sweep = "trainer=ddp,fsdp", "data.sources.code.max_samples=96", *SHORT, *SMALL, "--multirun"
    output = run("-m", "lightning_sampling.train", *sweep)
    assert output.count("on 2 ranks") == output.count("val_loss") == 2
    whole, sharded = sorted(Path("multirun").rglob("*.ckpt"))
    assert (
        whole.is_file()
        and len(list(sharded.glob("*.distcp"))) == 2
        and not Path("outputs").exists()
    )


@pytest.mark.slow
def test_a_step_is_traced_from_the_command_line_or_a_checkpoint(command):
    write_jsonl("rows.jsonl", [{"text": f"row {n} <b>\x1b[2J"} for n in range(90)])
    overrides = "data/sources=[]", "+data.sources.mine.path=rows.jsonl", "data.batch_size=2"
    text = command(preview, *overrides, "step=1", "epoch=2", "world_size=2")
    found = re.findall(r"rank (\d)  mine  row (\d+)\n    row (\d+) <b>\\x1b\[2J<eos>", text)
    assert {rank for rank, *_ in found} == {"0", "1"} and all(
        row == printed for _, row, printed in found
    )
    assert "<b>" not in command(preview, *overrides, "step=1", "format=html")

    command(train, *overrides, "trainer.max_steps=2")
    path = next(Path().rglob("*.ckpt")).rename("stop.ckpt")
    saved = command(preview, *overrides, f"ckpt_path={path}", "format=json")
    assert saved == command(preview, *overrides, "step=2", "format=json")
    assert counts(command, *overrides, f"ckpt_path={path}", "epoch=0") == counts(
        command, *overrides
    )
    assert "epoch 0  train_loss" in command(train, *overrides, f"ckpt_path={path}")


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("experiment", ["sft", "dpo"])
def test_the_fine_tuning_experiments(command, experiment):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    ).save_pretrained("small")
    tokenizer.save_pretrained("small")
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
    rows = {
        "sft": {"messages": [question, answer]},
        "dpo": {"prompt": [question], "chosen": "Hello", "rejected": "No"},
    }
    write_jsonl("rows.jsonl", [rows[experiment]] * 4)
    overrides = "+data.sources.mine.path=rows.jsonl", "model.name=small", "model.lr=0.01"
    output = command(train, f"experiment={experiment}", *overrides, "trainer.max_epochs=2")
    first, second = map(float, re.findall(r"train_loss +mine (\S+)", output))
    assert second < first


APP = """
import hydra, sys
from omegaconf import OmegaConf

@hydra.main("conf", "config", version_base="1.3")
def main(config):
    print(OmegaConf.to_yaml(config), "torch" in sys.modules)

main()
"""


@pytest.mark.slow
@needs_hydra_main
def test_a_users_own_app_gets_the_data_group_and_nothing_else():
    Path("app.py").write_text(APP), Path("conf").mkdir()
    Path("conf/config.yaml").write_text(
        "defaults: [{data: sampling}, _self_]\ndata: {batch_size: 32}"
    )
    output = run("app.py", "data/sources=[c4]", "+data.sources.mine.path=x.txt")
    assert all(
        word in output for word in ("SamplingDataModule", "allenai/c4", "x.txt", "batch_size: 32")
    )
    assert output.endswith("False\n")
    assert "\ntrainer: ddp\n" in run("app.py", "+trainer=ddp"), "a plain value, not our group"
    assert "trainer" not in run("app.py", "--help")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_the_loss_spike_routine_of_the_docs(command):
    page = (ROOT / "docs/resume.md").read_text()
    find, skip, exclude = map(shlex.split, re.findall(r"^python -m \S+ (.*ckpt.*)", page, re.M))

    def trained(name, steps, *overrides):
        options = f"trainer.max_steps={steps}", "trainer.enable_progress_bar=false"
        saver = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,every_n_train_steps:1}"
        more = f"+trainer.callbacks=[{saver}]", f"hydra.run.dir={name}", "data.batch_size=2"
        command(train, *options, *more, *SMALL, "trainer.limit_val_batches=0", *overrides)
        next(Path(name).rglob("*.ckpt")).rename(f"{name}.ckpt")

    def rows(step, name, *overrides):
        arguments = f"global_step={step}", f"ckpt_path={name}.ckpt", "format=json", *overrides
        return [(r["source"], r["row"]) for r in json.loads(command(preview, *arguments))["rows"]]

    trained("earlier", 25)
    trained("last", 36, "ckpt_path=earlier.ckpt")
    assert "Global step 30" in command(preview, *find)
    trained("skipped", 31, *skip)
    assert rows(27, "skipped") == rows(27, "last")
    assert rows(30, "skipped") == rows(35, "last")

    source, row = rows(30, "last")[0]
    blocked = exclude[1].replace("code", source).replace("17,204", str(row))
    trained("excluded", 31, exclude[0], blocked)
    assert (source, row) not in rows(30, "excluded")
    assert (source, row) in rows(30, "last", blocked)


def train_in_this_process(*overrides):
    shared = "trainer.max_epochs=2", "data.epoch_size=42", "trainer.enable_progress_bar=false"
    shared += "++trainer.log_every_n_steps=1", "seed=5", "++data.sources.code.max_val_samples=9"
    shared += ("++data.sources.prose.max_val_samples=20",)
    sys.argv = ["train", *shared, *SMALL, *overrides]
    train.main()


def logged_in(*folders):
    """By step and name. A later run's value replaces that of the run which it has resumed."""
    values = {}
    for folder in folders:
        (path,) = Path(folder).glob("**/metrics.csv")
        for row in csv.DictReader(path.read_text().splitlines()):
            values |= {
                (row["step"], key): float(row[key]) for key in row if "loss" in key and row[key]
            }
    return values


@pytest.mark.slow
def test_a_job_on_two_ranks_that_is_stopped_and_resumed_logs_the_numbers_of_one_rank(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    train_in_this_process("data.batch_size=8", "hydra.run.dir=one")
    two = "data.batch_size=4", "trainer=ddp"
    on_ranks(2, train_in_this_process, *two, "hydra.run.dir=first", "++trainer.max_steps=3")
    (path,) = Path("first").glob("**/*.ckpt")
    resume = f"ckpt_path='{path}'"
    on_ranks(2, train_in_this_process, *two, "hydra.run.dir=rest", resume, "seed=6")
    expected, found = logged_in("one"), logged_in("first", "rest")
    assert {"loss", "train_loss/overall", "val_loss/code"} < {key for _, key in expected}
    assert {key: found[key] for key in expected} == pytest.approx(expected, 1e-4)
