"""FastDeploy's settings: its configs and its environment variables."""

import os
from typing import Protocol

from qlayers._config.config import QuantConfig
from qlayers._engines.selection import device_target
from qlayers._framework.protocol import Device, Module
from qlayers._packing.paddle_layouts import check_arch
from shared_kernels.formats import WHOLE

ARCH_FLAG = "FLAGS_weight_only_linear_arch"


class FastDeployConfig(Protocol):
    is_checkpoint_bf16: bool
    weight_only_linear_arch: int | None

    def _scheme(self, layer: Module, prequantized: bool) -> QuantConfig: ...


def flagged_arch() -> int | None:
    if not (text := os.environ.get(ARCH_FLAG)):
        return None
    return check_arch(int(text) if text.isdecimal() else text, ARCH_FLAG)  # type: ignore[arg-type]


def stored_arch(flagged: int | None, device: Device) -> int:
    """Without the flag, FastDeploy takes a checkpoint to be laid out for the GPU that it runs on."""
    if flagged is None and device.platform == "gpu" and (target := device_target(device)).architecture:
        flagged = target.capability
    return check_arch(flagged, ARCH_FLAG)


def linear_group_size(k: int) -> int:
    """FastDeploy quantizes in groups for Machete, and by channel otherwise."""
    if os.environ.get("FD_USE_MACHETE", "1") != "1":
        return WHOLE
    return next((size for size in (128, 64) if k % size == 0), WHOLE)


def is_chosen_plugin(name: str) -> bool:
    return name in (word.strip() for word in os.environ.get("FD_PLUGINS", "").split(","))
