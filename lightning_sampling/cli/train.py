"""Train a model on a mixture."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch import seed_everything
from omegaconf import DictConfig, read_write

from lightning_sampling.cli.command import command

_FLAGS_WITH_VALUE = ("--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd")


@command("config")
def main(config: DictConfig) -> None:
    with _one_job():
        seed_everything(config.seed, verbose=False)
        data, model = instantiate(config.data), instantiate(config.model)
        instantiate(config.trainer).fit(model, datamodule=data, ckpt_path=config.ckpt_path)


@contextmanager
def _one_job() -> Iterator[None]:
    """Let each job of a sweep start ranks of its own.

    Lightning starts the other ranks with this process's command line, so they would each run the
    whole sweep, and it leaves variables behind by which the next job would think them started.
    """
    hydra, arguments, environment = HydraConfig.get(), sys.argv, dict(os.environ)
    flags = []
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        if argument.partition("=")[0] in _FLAGS_WITH_VALUE:
            flags += [argument] if "=" in argument else [argument, following]
    of_sweep = ("hydra.mode", "hydra.sweep", "hydra/sweeper", "hydra.launcher", "hydra/launcher")
    of_job = [item for item in hydra.overrides.hydra if not item.lstrip("+").startswith(of_sweep)]
    sys.argv = [arguments[0], *flags, *hydra.overrides.task, *of_job]
    with read_write(hydra):  # type: ignore[arg-type]
        hydra.run.dir = hydra.runtime.output_dir
    try:
        yield
        if dist.is_available() and dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
    finally:
        sys.argv = arguments
        os.environ.clear()
        os.environ.update(environment)
