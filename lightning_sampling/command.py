"""Turn a function into a Hydra command that reports bad input briefly and shows no secrets."""

import argparse
import functools
import logging
import operator
import os
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from lightning.pytorch import seed_everything
from omegaconf import DictConfig, OmegaConf

from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.integrations.datamodule import SamplingDataModule
from lightning_sampling.redaction import redact, redact_known_secrets, register_secrets
from lightning_sampling.root_config import refuse_unnamed_root, rewrite_arguments

_PACKAGE = Path(__file__).parent
# The configs lie inside the package when it came from a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_NO_FOLDER = (
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
)

OmegaConf.register_new_resolver("lightning_sampling.product", operator.mul, replace=True)


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


# A sweep logs the overrides of each job, which may hold a token or a password.
logging.getLogger("hydra._internal.core_plugins.basic_launcher").addFilter(_redact_log_record)


def command(
    config_name: str, own_keys: Collection[str] = (), *, trains: bool = False
) -> Callable[[Callable[[DictConfig], None]], Callable[[], None]]:
    """Decorate a function as `hydra.main` does, but print a `SamplingError` with no traceback.

    Args:
        config_name: Our root config, in place of which the user may name one.
        own_keys: The arguments that only our root config declares.
        trains: Whether the command trains the demo. Any other leaves no folder of logs behind, and
            is more likely to be meant for the project that it is run in.
    """

    def decorate(run: Callable[[DictConfig], None]) -> Callable[[], None]:
        @functools.wraps(run)
        def run_job(config: DictConfig) -> None:
            # An import path in the config may name a module in this folder, as under `python -m`.
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            _redact_saved_configs(config)
            try:
                run(config)
            except Exception as error:
                reason = error.__cause__ if isinstance(error, InstantiationException) else error
                if isinstance(reason, SamplingError) and os.environ.get("HYDRA_FULL_ERROR") != "1":
                    sys.exit(f"error: {reason}")
                # Hydra prints the overrides with a traceback, so it must not if they hold a secret.
                overrides = str(HydraConfig.get().overrides.task)
                if redact(overrides) != overrides:
                    sys.exit(redact(traceback.format_exc()))
                raise

        @functools.wraps(run)
        def main() -> None:
            given, settings = sys.argv, () if trains else _NO_FOLDER
            if not trains:
                refuse_unnamed_root(given[1:], config_name)
            arguments = [given[0], *rewrite_arguments(given[1:], CONF, own_keys, settings)]
            with (
                mock.patch.object(sys, "argv", arguments),
                # From Python 3.14, argparse refuses a help text of Hydra 1.3's that is no string.
                mock.patch.object(argparse.ArgumentParser, "_check_help", create=True),
            ):
                hydra.main(str(CONF), config_name, version_base="1.3")(run_job)()

        return main

    return decorate


def seed_and_create_data(config: DictConfig) -> Any:
    """Seed the global generators, and return the data module that the config describes.

    Every command starts this way, so that `preview` and `prepare` see the data that `train` does.
    """
    if config.get("seed") is not None:
        seed_everything(config.seed, verbose=False)
    if not isinstance(options := config.get("data", config.get("datamodule")), DictConfig):
        raise SamplingError(
            f"data: the config has no such mapping, only {join_names(map(str, config))}. Put the "
            "module's options under data or datamodule."
        )
    if "_target_" not in options:
        return SamplingDataModule(**{str(key): options[key] for key in options})
    try:
        return instantiate(options)
    except InstantiationException as error:
        if options.get("_recursive_", True) and "required positional" in str(error.__cause__):
            raise SamplingError(
                f"data: Hydra has called a function of a row with no row ({error.__cause__}). Set "
                "_recursive_: false beside data._target_."
            ) from error
        raise


def _redact_saved_configs(config: DictConfig) -> None:
    """Remove secrets from the configs that Hydra has saved beside the logs, which people share."""
    register_secrets(OmegaConf.to_container(config))
    settings = HydraConfig.get()
    saved: list[Path] = []
    if settings.output_subdir is not None:
        saved += Path(settings.runtime.output_dir, settings.output_subdir).glob("*.yaml")
    if settings.mode == RunMode.MULTIRUN:
        saved += Path(settings.runtime.cwd, settings.sweep.dir).glob("multirun.yaml")
    for path in saved:
        text = path.read_text("utf-8")
        if redact_known_secrets(text) != text:
            path.write_text(redact_known_secrets(text), "utf-8")
