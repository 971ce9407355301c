"""Python 3.14 keeps annotations as functions, and a fingerprint is as steady there as before."""

import pytest

from lightning_sampling.storage.fingerprint import examine

CLASS = """
import abc, typing

class Row({base}):
    size: int = {size}
    def half(self) -> int: return self.size // 2
"""


@pytest.mark.parametrize("base", ["object", "abc.ABC", "typing.NamedTuple"])
def test_an_annotated_class_changes_only_with_its_code(base):
    def defined(size=4, before=""):
        exec(before + CLASS.format(base=base, size=size), scope := {"__name__": "__main__"})
        return scope["Row"]

    first = examine((row := defined())())
    assert first.unseen == [] and row.__annotations__
    assert examine(row()) == examine(defined(before="\n\n")()) == first
    assert examine(defined(size=6)()) != first
