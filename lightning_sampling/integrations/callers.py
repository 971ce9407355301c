"""Find the trainer that is using a loader which it was given without the module.

No hook tells such a loader of its trainer, so only the stack can.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from traceback import walk_stack
from typing import Any

_MOST_FRAMES = 12


def calling_objects() -> Iterator[tuple[str, Any]]:
    """Give the name of each method that is running, the innermost first, and its `self`."""
    for frame, _ in islice(walk_stack(sys._getframe(1)), _MOST_FRAMES):
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_code.co_name, frame.f_locals.get("self")
