"""What the Hydra commands share."""

import functools
import logging
import operator
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_sampling.errors import SamplingError
from lightning_sampling.redaction import note_secrets, scrubbed, without_secrets

_PACKAGE = Path(__file__).parents[1]
# Inside the package when it came from a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

OmegaConf.register_new_resolver("lightning_sampling.product", operator.mul, replace=True)


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrubbed(record.getMessage()), ()
    return True


# A sweep logs the overrides of each job.
logging.getLogger("hydra._internal.core_plugins.basic_launcher").addFilter(_scrub_record)


def command(config_name: str) -> Callable[[Callable[[DictConfig], None]], Callable[[], None]]:
    """`hydra.main`, with bad input reported as its message and not as a traceback."""

    def decorate(run: Callable[[DictConfig], None]) -> Callable[[], None]:
        @functools.wraps(run)
        def guarded(config: DictConfig) -> None:
            # As `python -m` does, so that an import path can name a module in this folder.
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            _scrub_saved_configs(config)
            try:
                run(config)
            except Exception as error:
                reason = error.__cause__ if isinstance(error, InstantiationException) else error
                if isinstance(reason, SamplingError) and os.environ.get("HYDRA_FULL_ERROR") != "1":
                    sys.exit(f"error: {reason}")
                # Hydra would print the overrides too.
                overrides = str(HydraConfig.get().overrides.task)
                if scrubbed(overrides) != overrides:
                    sys.exit(scrubbed(traceback.format_exc()))
                raise

        main: Callable[[], None] = hydra.main(str(CONF), config_name, version_base="1.3")(guarded)
        return main

    return decorate


def _scrub_saved_configs(config: DictConfig) -> None:
    """Hydra has saved the config beside the logs and checkpoints, which people share."""
    note_secrets(OmegaConf.to_container(config))
    settings = HydraConfig.get()
    saved: list[Path] = []
    if settings.output_subdir is not None:
        saved += Path(settings.runtime.output_dir, settings.output_subdir).glob("*.yaml")
    if settings.mode == RunMode.MULTIRUN:
        saved += Path(settings.runtime.cwd, settings.sweep.dir).glob("multirun.yaml")
    for path in saved:
        text = path.read_text("utf-8")
        if without_secrets(text) != text:
            path.write_text(without_secrets(text), "utf-8")
