"""What the two Hydra commands share."""

import functools
import operator
import os
import sys
from collections.abc import Callable
from pathlib import Path

import hydra
from hydra.errors import InstantiationException
from omegaconf import DictConfig, OmegaConf

from lightning_sampling.errors import SamplingError

_PACKAGE = Path(__file__).parents[1]
# Inside the package when it came from a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

OmegaConf.register_new_resolver("lightning_sampling.product", operator.mul, replace=True)


def command(config_name: str) -> Callable[[Callable[[DictConfig], None]], Callable[[], None]]:
    """`hydra.main`, with bad input reported as its message and not as a traceback."""

    def decorate(run: Callable[[DictConfig], None]) -> Callable[[], None]:
        @functools.wraps(run)
        def guarded(config: DictConfig) -> None:
            # As `python -m` does, so that an import path can name a module in this folder.
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            try:
                run(config)
            except (SamplingError, InstantiationException) as error:
                reason = error if isinstance(error, SamplingError) else error.__cause__
                if (
                    not isinstance(reason, SamplingError)
                    or os.environ.get("HYDRA_FULL_ERROR") == "1"
                ):
                    raise
                sys.exit(f"error: {reason}")

        main: Callable[[], None] = hydra.main(str(CONF), config_name, version_base="1.3")(guarded)
        return main

    return decorate
