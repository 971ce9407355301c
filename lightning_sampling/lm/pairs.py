"""Former home of these names, kept until their importers have moved."""

from lightning_sampling.lm.sample import train_both_answers as both_trained

__all__ = ["both_trained"]
