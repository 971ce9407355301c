"""LightningCLI replaces a whole source where the user meant to change one of its options."""

import sys
from typing import Any

from lightning_sampling.config.datasets import is_bare_table
from lightning_sampling.config.options import names_of
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError


def refuse_cut_sources(sources: Any) -> None:
    """By the time that we are called, the source's other options are gone."""
    for name, source in sources.items() if isinstance(sources, dict) else ():
        is_cut = (
            type(source) is dict and len(source) == 1 and not source.keys() & {"path", "dataset"}
        )
        if is_cut and "jsonargparse" in sys.modules:
            ((key, value),) = source.items()
            first, *inner = str(key).split(".")
            if first not in names_of(SourceConfig) or is_bare_table(source):
                continue
            for step in reversed(inner):
                value = f"{{{step}: {value}}}"
            raise SamplingError(
                f"sources.{name}: has no data, only {key}. Give it a path or a dataset. Under "
                f"LightningCLI, --data.sources.{name}.{key} replaces the whole source, so write "
                f"all of it: --data.sources.{name}='{{path: ..., {first}: {value}}}'."
            )
