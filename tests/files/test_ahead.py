"""Work in other threads keeps its order, and reads only a little ahead."""

from itertools import count, islice

import pytest

from lightning_sampling import SamplingError
from lightning_sampling.files.formats.ahead import ahead


def test_only_a_few_items_are_taken_early():
    items = count()
    assert list(islice(ahead(str, items), 50)) == [(n, str(n)) for n in range(50)]
    assert next(items) < 56


def test_an_error_of_the_items_comes_after_those_before_it():
    def items():
        yield from range(3)
        raise SamplingError("unreadable")

    found = ahead(str, items())
    assert [result for _, result in islice(found, 3)] == ["0", "1", "2"]
    with pytest.raises(SamplingError, match="unreadable"):
        next(found)
