"""The options as frozen dataclasses. Each option is declared once, with its check and default."""

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.config.module import Config
from lightning_sampling.config.source import SourceConfig

__all__ = ["Config", "LanguageModelConfig", "SourceConfig"]
