"""A way to step into a framework's loop where the framework has no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replace_attribute(owner: object, name: str, value: Any) -> Iterator[None]:
    """Give one object another method or attribute for a while. Its class stays as it is."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(before)
