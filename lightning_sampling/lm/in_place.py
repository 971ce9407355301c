"""Former home of these names, kept until their importers have moved."""

from lightning_sampling.lm.documents import DocumentView as InPlace
from lightning_sampling.lm.documents import view_sample as InSample

__all__ = ["InPlace", "InSample"]
