"""Show what a config would train on: `python -m lightning_sampling.preview [overrides]`.

`--config-name` names the root config of your own project, in place of the demo's.
By default the command prints an epoch's mixture. With `step` or `global_step` it prints the rows
of one step, and with `show` a source's first samples with their trained tokens. `ckpt_path` follows
the run in a checkpoint, and by itself prints the rows with which a resume would begin.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lightning_sampling.command import command, seed_and_create_data
from lightning_sampling.config.options import Options
from lightning_sampling.errors import SamplingError, describe_cause
from lightning_sampling.integrations.datamodule import core_of
from lightning_sampling.loader.lookup import FoundBatch, Lookup
from lightning_sampling.order.layout import Layout
from lightning_sampling.report.excerpts import format_rows_html, format_rows_text
from lightning_sampling.report.preview import Preview
from lightning_sampling.root_config import COMMAND_NODE
from lightning_sampling.state.format import find_state
from lightning_sampling.state.position import Position
from lightning_sampling.state.run_length import RunLength, count_steps, read_limits
from lightning_sampling.state.steering import Steering

_KEYS = ("epoch", "world_size", "step", "global_step", "show", "format", "plot", "ckpt_path")

_Output = tuple[str, str, Any]
"""A result as text, as HTML, and as values for `json`."""


class _Selection(NamedTuple):
    """The part of a run that the command line asks for. What it leaves out is None."""

    epoch: int | None
    step: int | None
    global_step: int | None
    world_size: int | None
    ckpt_path: str | None

    @classmethod
    def from_options(cls, options: Options) -> "_Selection":
        if (global_step := options.whole("global_step")) is not None:
            options.refuse(["epoch", "step"], "does not go with global_step. Give one of them.")
        epoch, step = options.whole("epoch"), options.whole("step")
        world_size = options.whole("world_size", least=1)
        return cls(epoch, step, global_step, world_size, options.get("ckpt_path") or None)


@command("preview", _KEYS)
def main(config: DictConfig) -> None:
    # In a user's own config, a key such as `epoch` or `format` means something else.
    declared = _KEYS if all(key in config for key in _KEYS) else ["ckpt_path"]
    given = {key: config.get(key) for key in declared} | dict(config.get(COMMAND_NODE, {}))
    options = Options(given, "", _KEYS)
    output_format = options.choice("format", ("table", "json", "html"))
    data = seed_and_create_data(config)
    if source := options.text("show"):
        options.refuse(
            ["step", "global_step", "plot", "ckpt_path"], "does not go with show. Give one of them."
        )
        text, html, values = _render_samples(data, source)
    else:
        text, html, values = _render_epoch_or_step(data, config, options)
    if output_format == "json":
        print(json.dumps(values, indent=2))
    else:
        print(html if output_format == "html" else text)


def _render_samples(data: Any, source: str) -> _Output:
    shown = data.show(source)
    return shown, shown._repr_html_(), [document._asdict() for document in shown.documents]


def _render_epoch_or_step(data: Any, config: DictConfig, options: Options) -> _Output:
    """Render the rows of the step that the options select, or else an epoch's mixture."""
    selection = _Selection.from_options(options)
    layout, position = _set_up_run(data, config, selection)
    core = core_of(data)
    batches = _select_batches(Lookup(core.plan, position), layout, position, selection)
    epoch = batches[0].cursor.epoch if batches else selection.epoch or 0
    preview = core.preview(layout, epoch, position, _read_run_length(config))
    _save_plot(preview, options)
    if not batches:
        return str(preview), preview._repr_html_(), preview.to_dict()
    rows = [row for batch in batches for row in core.rows_of(position, batch)]
    return _render_step(batches, rows, selection.global_step)


def _set_up_run(data: Any, config: DictConfig, selection: _Selection) -> tuple[Layout, Position]:
    """Return the layout and the position of a fresh run, or of the run in `ckpt_path`.

    A checkpoint's batch size and world size apply unless the command line gives others.
    """
    state = _read_state(Path(selection.ckpt_path)) if selection.ckpt_path else None
    overrides = HydraConfig.get().overrides.task
    if state and not any(override.startswith("data.batch_size=") for override in overrides):
        data.batch_size = Layout(**state["layout"]).rows_per_batch
    if (world_size := selection.world_size) is None:
        world_size = state["layout"]["world_size"] if state else _count_ranks(config)
    core = core_of(data)
    if state:
        data.load_state_dict(state)
    layout = core.layout(Layout(data.batch_size, world_size, data.drop_last, data.num_workers))
    length, steering = _read_run_length(config), Steering(core.plan, layout)
    position = core.present(layout)
    if length.has_end:
        steering.place_stages(position.step, lambda where: count_steps(length, steering, position))
    rate = length.accumulate_grad_batches, 1
    return layout, position if state else position.with_step_rate(0, rate)


def _read_run_length(config: DictConfig) -> RunLength:
    return read_limits(*(OmegaConf.select(config, f"trainer.{key}") for key in RunLength._fields))


def _select_batches(
    lookup: Lookup, layout: Layout, position: Position, selection: _Selection
) -> list[FoundBatch]:
    """Return the selected batches, or an empty list if a whole epoch is selected."""
    if selection.global_step is not None:
        return lookup.step(layout, selection.global_step)
    epoch = position.cursor.epoch if selection.epoch is None else selection.epoch
    if selection.step is not None:
        is_any_layout = selection.world_size is None
        return [lookup.batch(layout, epoch, selection.step, is_any_layout=is_any_layout)]
    if selection.ckpt_path and selection.epoch is None:
        # A checkpoint by itself selects the batch that a resume would begin with.
        return lookup.step(layout, position.step, is_same_layout=False)[:1]
    return []


def _render_step(
    batches: list[FoundBatch], rows: list[dict[str, Any]], global_step: int | None
) -> _Output:
    epoch, layout = batches[0].cursor.epoch, batches[0].layout
    first, last = batches[0].batch_idx, batches[-1].batch_idx
    steps = f"{first} to {last}" if last > first else f"{first}"
    title = (
        f"Epoch {epoch}, step {steps}, world size {layout.world_size}, "
        f"batch size {layout.rows_per_batch}"
    )
    values = {"epoch": epoch, "step": first, "world_size": layout.world_size, "rows": rows}
    if global_step is not None:
        title = f"Global step {global_step}. {title}"
        values = {"global_step": global_step, **values}
    return format_rows_text(title, rows), format_rows_html(title, rows), values


def _save_plot(preview: Preview, options: Options) -> None:
    """Write the preview's plot to the file that the `plot` option names, if it names one."""
    if not (path := options.text("plot")):
        return
    figure = preview.plot()
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        options.fail(
            "plot", f"cannot be written ({describe_cause(error)}). Name a file such as mix.png."
        )


def _count_ranks(config: DictConfig) -> int:
    """Return the number of data-parallel ranks that the trainer's config asks for."""
    devices = OmegaConf.select(config, "trainer.devices", default=1)
    if str(devices) in ("auto", "-1"):
        devices = max(torch.cuda.device_count(), 1)
    elif not str(devices).isdigit():
        devices = len(devices.strip(",").split(",") if isinstance(devices, str) else devices)
    strategy = OmegaConf.select(config, "trainer.strategy")
    peers = strategy.get("tensor_parallel_size") if isinstance(strategy, DictConfig) else 1
    ranks = int(devices) * int(OmegaConf.select(config, "trainer.num_nodes", default=1))
    return ranks // peers if isinstance(peers, int) else ranks


def _read_state(path: Path) -> Mapping[str, Any]:
    """Return the data state in a Trainer's checkpoint."""
    # A sharded checkpoint is a folder, with all but the tensors in one small file.
    file = path / "meta.pt" if path.is_dir() else path
    try:
        state = find_state(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
    except Exception as error:
        raise SamplingError(
            f"ckpt_path: {path} cannot be read ({describe_cause(error)}). Name a Trainer's "
            "checkpoint."
        ) from error
    if state is None:
        raise SamplingError(f"ckpt_path: {path} has no data state. Give epoch and step instead.")
    return state


if __name__ == "__main__":
    main()
