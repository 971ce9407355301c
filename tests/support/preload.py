"""Import once, in the fork server, what each rank would otherwise import for itself."""

import gc
from importlib import import_module

for name in (
    "pytest",
    "sklearn.metrics",
    "support.ranks",
    "support.training",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
):
    import_module(name)

# A full collection in a rank would walk all of that, and so copy the pages that it shares.
gc.freeze()
gc.set_threshold(700)  # Undo sitecustomize.py, so that ranks see the usual collections.
