"""A LightningDataModule that mixes, samples, shards and resumes several datasets."""

from lightning_sampling.errors import SamplingError
from lightning_sampling.integrations.adaptive_mixing import AdaptiveMixing
from lightning_sampling.integrations.datamodule import SamplingDataModule
from lightning_sampling.integrations.step_mean import StepMean
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.lm.models import check_packing
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.loader.origin import Origin
from lightning_sampling.loader.pad_collate import PadCollate
from lightning_sampling.report.metric import SourceMean
from lightning_sampling.report.preview import Preview

__version__ = "0.2.0"

__all__ = [
    "AdaptiveMixing",
    "LanguageModelBatch",
    "LanguageModelSample",
    "Origin",
    "PadCollate",
    "Preview",
    "SamplingDataModule",
    "SamplingError",
    "SourceMean",
    "StepMean",
    "check_packing",
]
