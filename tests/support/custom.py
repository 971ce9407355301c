"""A lab's own datasets and functions, importable as spawned workers need them."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass
class Labelled:
    image: torch.Tensor
    label: int


class Pictures(torch.utils.data.Dataset):
    def __init__(self, size, form):
        self.size, self.form = size, form

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        image = torch.full((3, 4, 4), index, dtype=torch.uint8)
        forms = {"tuple": (image, index), "dataclass": Labelled(image, index), "tensor": image}
        return forms.get(self.form, {"image": image, "label": index})


def is_multiple(row, of=2):
    return row["label"] % of == 0


def add_name(row):
    return {"name": f"no. {row['label']}"}


class Jitter:
    def __init__(self, most):
        self.most = most

    def __call__(self, row):
        return {**row, "label": row["label"] + self.most * np.random.rand()}


def labels_only(rows):
    return [row["label"] for row in rows]
