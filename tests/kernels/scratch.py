"""Scratch for tests that call a back end's products themselves."""

import numpy as np

from shared_kernels.backend import Scratch
from shared_kernels.dlpack import pointer


def poisoned_scratch(tensor):
    """Its memory holds NaN at first. As from an allocator, a later call gets it as it was left."""
    held = {}

    def take(size, _):
        if size not in held:
            held[size] = tensor(np.full(size // 4, np.nan, np.float32))
        return pointer(held[size])

    return Scratch(take, lambda _: None)
