"""Refuses, before the model is touched, the float weights that a layer could not hold."""

import numpy as np

from qlayers._checkpoints.files.tensors import Tensors
from qlayers._sharding.pending import PendingWeight


def check_finite(tensors: Tensors, name: str, values: np.ndarray, stage: PendingWeight) -> None:
    """NaN cannot be quantized, and in a float weight it means that a part was never loaded."""
    config, dtype = stage.spec.config, stage.spec.dtype
    if config:  # Larger values could overflow the scales of an integer scheme.
        dtype = stage.scale_dtype if config._scheme.is_affine else "float32"
    with np.errstate(over="ignore"):
        if not np.isfinite(values.astype(dtype)).all():
            raise tensors.error(name, f"holds NaN, inf or a value beyond {dtype}")
