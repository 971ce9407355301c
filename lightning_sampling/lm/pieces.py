"""Former home of these names, kept until their importers have moved."""

from lightning_sampling.lm.sample import IGNORE_INDEX as IGNORED
from lightning_sampling.lm.sample import Piece, Pieces, count_documents
from lightning_sampling.lm.sample import join_pieces as joined

__all__ = ["IGNORED", "Piece", "Pieces", "count_documents", "joined"]
