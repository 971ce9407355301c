"""Show what a config would train on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch import seed_everything
from omegaconf import DictConfig, OmegaConf

from lightning_sampling.checkpoint.state import find_state
from lightning_sampling.cli.command import command
from lightning_sampling.config.options import Options
from lightning_sampling.errors import SamplingError, cause
from lightning_sampling.integrations.datamodule import core_of
from lightning_sampling.loading.lookup import Lookup
from lightning_sampling.plan.layout import Layout
from lightning_sampling.report.excerpts import rows_as_html, rows_as_text

_KEYS = ("epoch", "world_size", "step", "global_step", "show", "format", "plot", "ckpt_path")


@command("preview")
def main(config: DictConfig) -> None:
    options = Options({key: config[key] for key in _KEYS}, "", _KEYS)
    seed_everything(config.seed, verbose=False)
    form, data = options.choice("format", ("table", "json", "html")), instantiate(config.data)
    if source := options.text("show"):
        options.refuse(
            ["step", "global_step", "plot", "ckpt_path"], "does not go with show. Give one of them."
        )
        shown = data.show(source)
        documents = [document._asdict() for document in shown.documents]
        forms = {"table": shown, "html": shown._repr_html_()}
        print(forms.get(form) or json.dumps(documents, indent=2))
        return
    epoch, step = options.whole("epoch"), options.whole("step")
    world_size = options.whole("world_size", least=1)
    state = _saved_state(Path(config.ckpt_path)) if config.ckpt_path else None
    overrides = HydraConfig.get().overrides.task
    if state and not any(override.startswith("data.batch_size=") for override in overrides):
        data.batch_size = state["layout"]["batch_size"]
    core = core_of(data)
    ranks = world_size or (state["layout"]["world_size"] if state else _ranks(config))
    layout = core.layout(Layout(data.batch_size, ranks, data.drop_last, data.num_workers))
    if state:
        data.load_state_dict(state)
    present = core.present(layout)
    if not state:
        accumulation = OmegaConf.select(config, "trainer.accumulate_grad_batches", default=1)
        present = present.paced(0, (accumulation, 1))
    lookup, batches = Lookup(core.plan, present), []
    if (global_step := options.whole("global_step")) is not None:
        options.refuse(["epoch", "step"], "does not go with global_step. Give one of them.")
        batches = lookup.step(layout, global_step)
        epoch = batches[0].cursor.epoch
    elif state and step is None and epoch in (None, present.cursor.epoch):
        batches = lookup.step(layout, present.step, is_same_layout=False)[:1]
        epoch = batches[0].cursor.epoch
    elif step is not None:
        epoch = present.cursor.epoch if epoch is None else epoch
        batches = [lookup.batch(layout, epoch, step, is_any_layout=world_size is None)]

    preview = core.preview(layout, epoch or 0, present)
    if plot := options.text("plot"):
        figure = preview.plot()
        try:
            figure.savefig(plot, dpi=130)
        except (OSError, ValueError) as error:
            options.fail(
                "plot", f"cannot be written ({cause(error)}). Name a file such as mix.png."
            )
    if not batches:
        forms = {"table": str(preview), "html": preview._repr_html_()}
        print(forms.get(form) or json.dumps(preview.to_dict(), indent=2))
        return
    rows = [row for batch in batches for row in core.rows_of(present, batch)]
    layout, step, last = batches[0].layout, batches[0].batch_idx, batches[-1].batch_idx
    title = f"Epoch {epoch}, step {step}{f' to {last}' * (last > step)}"
    title += f", world size {layout.world_size}, batch size {layout.batch_size}"
    figures = {"epoch": epoch, "step": step, "world_size": layout.world_size, "rows": rows}
    if global_step is not None:
        title, figures = (
            f"Global step {global_step}. {title}",
            {"global_step": global_step, **figures},
        )
    forms = {"table": rows_as_text(title, rows), "html": rows_as_html(title, rows)}
    print(forms.get(form) or json.dumps(figures, indent=2))


def _ranks(config: DictConfig) -> int:
    """The data-parallel ranks that the trainer's config asks for."""
    devices = OmegaConf.select(config, "trainer.devices", default=1)
    if str(devices) in ("auto", "-1"):
        devices = max(torch.cuda.device_count(), 1)
    elif not str(devices).isdigit():
        devices = len(devices.strip(",").split(",") if isinstance(devices, str) else devices)
    strategy = OmegaConf.select(config, "trainer.strategy")
    peers = strategy.get("tensor_parallel_size") if isinstance(strategy, DictConfig) else 1
    ranks = int(devices) * int(OmegaConf.select(config, "trainer.num_nodes", default=1))
    return ranks // peers if isinstance(peers, int) else ranks


def _saved_state(path: Path) -> Mapping[str, Any]:
    # A sharded checkpoint is a folder, with all but the tensors in one small file.
    file = path / "meta.pt" if path.is_dir() else path
    try:
        state = find_state(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
    except Exception as error:
        raise SamplingError(
            f"ckpt_path: {path} cannot be read ({cause(error)}). Name a Trainer's checkpoint."
        ) from error
    if state is None:
        raise SamplingError(f"ckpt_path: {path} has no data state. Give epoch and step instead.")
    return state
