"""Fabric calls `set_epoch` with the number of its own iterations, which is no epoch of ours."""

import sys


def is_called_by_fabric() -> bool:
    """Whether the sampler's `set_epoch`, which is our caller, was reached from Fabric's loader."""
    frame = sys._getframe(2)
    if frame.f_code.co_name != "_set_sampler_epoch" or frame.f_back is None:
        return False
    return type(frame.f_back.f_locals.get("self")).__name__ == "_FabricDataLoader"
