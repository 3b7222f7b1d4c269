"""What the steps of one load have in common."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from qlayers._checkpoints.formats.checkpoint import Checkpoint
from qlayers._framework.protocol import Device, Framework, Lazy, Tensor
from qlayers._layers.linear import LinearMixin
from qlayers._layers.moe.layer import MoEMixin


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
    # Each step adds to these three as it is made.
    used: set[str] = field(default_factory=set)  # tensors in the files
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
