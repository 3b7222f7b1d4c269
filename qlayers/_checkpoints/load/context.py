"""What the steps of one load have in common."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from qlayers._checkpoints.checkpoint import Checkpoint, Decoded
from qlayers._checkpoints.files.tensors import Region, Tensors
from qlayers._config.config import QuantConfig
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device, Framework, Lazy, Tensor
from qlayers._layers.linear import LinearMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._sharding.pending import PendingWeight

HOST = Device("cpu")


class Step(Protocol):
    """Loads one layer. Making it finds every fault and changes nothing, and keeps none of what it read."""

    def apply(self) -> None: ...


@dataclass
class LoadContext:
    layer_type: type[LinearMixin]
    lazy: Lazy
    checkpoint: Checkpoint
    device: Device  # for tensors that have no memory yet
    experts_type: type[MoEMixin] | None = None  # for transformers' fused experts
    method: str | None = None  # for the layers that are made
    chosen: dict[str, QuantConfig] = field(default_factory=dict)  # by path, float layers to quantize
    # Each step adds to these two as it is made.
    linears: set[str] = field(default_factory=set)  # paths in the files, under which nothing may be left over
    replaced: set[str] = field(default_factory=set)  # tensors in the model
    users: Counter[int] = field(default_factory=Counter)  # by address, the names that a tensor has

    @property
    def framework(self) -> Framework:
        return self.layer_type._framework

    def device_of(self, tensor: Tensor) -> Device:
        return self.device if self.lazy.lacks_memory(tensor) else self.framework.device(tensor)

    def identity(self, tensor: Tensor) -> int:
        """Equal for tensors that are tied."""
        return self.layer_type._models.address(tensor) or id(tensor)


def check_finite(tensors: Tensors, name: str, values: np.ndarray, stage: PendingWeight) -> None:
    """NaN cannot be quantized, and in a float weight it means that a part was never loaded."""
    config, dtype = stage.spec.config, stage.spec.dtype
    if config:  # Larger values could overflow the scales of an integer scheme.
        dtype = stage.scale_dtype if config._scheme.is_affine else "float32"
    with np.errstate(over="ignore"):
        if not np.isfinite(values.astype(dtype)).all():
            raise tensors.error(name, f"holds NaN, inf or a value beyond {dtype}")


def write_bands(framework: Framework, region: Region | Decoded, target: Tensor, transposed: bool) -> None:
    dtype, device = framework.dtype(target), framework.device(target)
    for rows, band in region.bands():
        band = band.T if transposed else band.reshape(-1, *target.shape[1:])
        source = to_tensor(framework, band.astype(dtype, copy=False), device)
        with framework.ops.scope(target):
            framework.ops.write(target, source, (slice(None), rows) if transposed else rows)
