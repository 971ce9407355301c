"""Train a model on a mixture: `python -m lightning_sampling.train [overrides]`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from omegaconf import DictConfig, read_write

from lightning_sampling.command import command, seed_and_create_data
from lightning_sampling.root_config import split_config_flags

_SWEEP_KEYS = ("hydra.mode", "hydra.sweep", "hydra/sweeper", "hydra.launcher", "hydra/launcher")


@command("config", trains=True)
def main(config: DictConfig) -> None:
    with _isolate_job():
        data = seed_and_create_data(config)
        model = instantiate(config.model)
        instantiate(config.trainer).fit(model, datamodule=data, ckpt_path=config.get("ckpt_path"))


@contextmanager
def _isolate_job() -> Iterator[None]:
    """Let each job of a sweep start ranks of its own.

    Lightning starts the other ranks with this process's command line, so they would each run the
    whole sweep. It also leaves environment variables behind, which would tell the next job that its
    ranks have been started already.
    """
    hydra, arguments, environment = HydraConfig.get(), sys.argv, dict(os.environ)
    sys.argv = _single_job_arguments(arguments)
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


def _single_job_arguments(arguments: list[str]) -> list[str]:
    """Return a command line that runs only the current job of the given one."""
    flags = [f"--config-{key}={value}" for key, value in split_config_flags(arguments)[0].items()]
    overrides = HydraConfig.get().overrides
    settings = [item for item in overrides.hydra if not item.lstrip("+").startswith(_SWEEP_KEYS)]
    return [arguments[0], *flags, *overrides.task, *settings]


if __name__ == "__main__":
    main()
