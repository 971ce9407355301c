"""Turn PIL images into tensors: pictures with their colours, and masks with their numbers.

The two differ for a palette image, whose pixels are numbers that stand for colours.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_sampling.sources.media import COLOUR_MODES, EIGHT_BIT_MODES

_MASK_NAME = re.compile("mask|seg|label|annot|trimap|instance|class|(^|_)gt($|_)", re.I)
_PICTURE_NAME = re.compile("im(a)?g|pic|photo|frame|jpe?g", re.I)


def is_image(value: object) -> bool:
    # Pillow is optional, and no value is an image unless Pillow has been imported.
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def picture_to_tensor(picture: Any) -> torch.Tensor:
    """Return a picture as `[channels, height, width]`, in shades of grey or in RGB."""
    if picture.mode in COLOUR_MODES or picture.mode == "1":
        picture = picture.convert("L" if picture.mode == "1" else "RGB")
    return _pixels_of(picture)


def settle_images(columns: dict[Any, list[Any]]) -> dict[Any, list[Any]]:
    """Return columns in which masks are tensors, and the pictures of a column have one mode.

    A column holds masks if its name says so, or if it follows another column of images and its name
    does not say that it holds pictures.
    """
    keys = [key for key, values in columns.items() if values and is_image(values[0])]
    for key in (key for key in keys if all(map(is_image, columns[key]))):
        if _MASK_NAME.search(str(key)) or (key != keys[0] and not _PICTURE_NAME.search(str(key))):
            columns[key] = list(map(_pixels_of, columns[key]))
        else:
            columns[key] = in_one_mode(columns[key])
    return columns


def in_one_mode(pictures: Sequence[Any]) -> list[Any]:
    """Return pictures as they are if they have one mode, and otherwise in RGB."""
    modes = {picture.mode for picture in pictures}
    if len(modes) > 1 and modes <= EIGHT_BIT_MODES:
        return [picture.convert("RGB") for picture in pictures]
    return list(pictures)


def _pixels_of(image: Any) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
