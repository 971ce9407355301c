"""The digests by which a checkpoint knows a row. They never change."""

from datetime import date

import numpy as np
import pytest
import torch

from lightning_sampling.sources.digests import RowDigester


def digest(row, *arguments):
    return RowDigester(*arguments)(row)


def test_the_digests_are_those_that_checkpoints_hold():
    rows = [
        {"id": 7, "text": "é", "tags": [1, 2], "meta": {"x": 0.25, "day": date(2024, 6, 1)}},
        (np.arange(4, dtype=np.uint16), True, None, b"ab"),
        {"image": {"bytes": b"a picture", "path": None}},
    ]
    assert list(map(digest, rows)) == [
        6611610512486521904,
        3090772384465788425,
        7660483806620447087,
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 7}, {"a": "7", "b": None}),
        ({"a": 7.0, "b": float("nan")}, {"a": np.int32(7)}),
        ({"a": [1, 2]}, {"a": (1.0, 2.0)}),
        (torch.arange(3), np.arange(3)),
    ],
)
def test_a_value_counts_as_its_text(one, other):
    assert digest(one) == digest(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}),
        ({"a": [1, 23]}, {"a": [12, 3]}),
        ({"a": [[1], [2]]}, {"a": [[1, 2]]}),
        ({"a": 2**60}, {"a": 2**60 + 1}),
        (np.zeros((2, 3)), np.zeros((3, 2))),
    ],
)
def test_other_values_have_other_digests(one, other):
    assert digest(one) != digest(other)


def test_an_object_whose_content_cannot_be_seen_is_noted():
    digester = RowDigester(["a"])
    assert digester({"a": 1, "b": object()}) == digest({"a": 1}) and not digester.has_met_objects
    digester({"a": object()})
    assert digester.has_met_objects
