"""Python 3.14 keeps annotations as functions, and a fingerprint is as steady there as before."""

import pytest

from lightning_sampling.cache.fingerprint import fingerprint_user_code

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

    first = fingerprint_user_code((row := defined())())
    assert first.unseen == [] and row.__annotations__
    assert fingerprint_user_code(row()) == fingerprint_user_code(defined(before="\n\n")()) == first
    assert fingerprint_user_code(defined(size=6)()) != first
