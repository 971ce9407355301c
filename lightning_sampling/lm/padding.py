"""Former home of these names, kept until their importers have moved."""

from lightning_sampling.lm.batch import has_label
from lightning_sampling.lm.batch import replace_with_padding as with_padding
from lightning_sampling.lm.sample import make_padding as padding
from lightning_sampling.lm.tokenizer import choose_pad_id as pad_id_of

__all__ = ["has_label", "pad_id_of", "padding", "with_padding"]
