"""The transforms. Each takes a row and returns one."""

from typing import Any

import numpy as np
import torch
from PIL import Image

Row = dict[str, Any]


def to_tensor(row: Row, size: int) -> Row:
    pixels = np.array(row["image"].convert("L").resize((size, size)), np.float32) / 255
    return {"image": torch.from_numpy(pixels)[None], "label": row["label"]}


def load(row: Row, size: int) -> Row:
    """Open the picture that a manifest's row names."""
    with Image.open(row["file"]) as image:
        return to_tensor(row | {"image": image}, size)


def flip(row: Row) -> Row:
    # The generator is seeded for each row, so a resumed run flips the same pictures.
    return row | {"image": row["image"].flip(-1)} if torch.rand(()) < 0.5 else row
