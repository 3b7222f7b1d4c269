"""Runs programs on one GPU of any vendor."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from shared_kernels.gpu import driver, hip, launcher
from shared_kernels.triton.compiler import SCRATCH_POINTERS, Program, Target

PLATFORMS = ("gpu", "rocm", "dcu")
H200_FLOPS_PER_BYTE = driver.Chip(90, 132, 0).flops_per_byte
# Dense 16-bit FLOPs for a byte of memory traffic, by AMD's data sheets. Hygon publishes none.
_FLOPS_PER_BYTE = {"gfx908": 150, "gfx90a": 117, "gfx942": 247, "gfx950": 315, "gfx1100": 128, "gfx1201": 305}


class Device:
    def __init__(self, platform: str, index: int) -> None:
        self._load: Callable[..., Callable[..., None]]
        if platform == "gpu":
            gpu = driver.device(index)
            self.target = Target(platform, f"sm_{gpu.capability}")
            self.flops_per_byte = gpu.chip.flops_per_byte
            self._load = partial(launcher.Kernel, gpu)
        elif platform in PLATFORMS:
            self.target = Target(platform, hip.architecture(index))
            self.flops_per_byte = _FLOPS_PER_BYTE.get(self.target.architecture, H200_FLOPS_PER_BYTE)
            self._load = partial(hip.Kernel, index)
        else:
            raise ValueError(f"expected a platform among {PLATFORMS}, got {platform!r}")
        self._kernels: dict[Program, Callable[..., None]] = {}

    def launch(self, program: Program, grid: int, stream: int, *arguments: Any) -> None:
        kernel = self._kernels.get(program)
        if kernel is None:
            image, name, threads, shared_bytes = program.binary(self.target)
            kernel = self._kernels[program] = self._load(
                image, name, program.signature, threads, shared_bytes
            )
        if grid:
            kernel(grid, 1, stream, *arguments, *SCRATCH_POINTERS)


device = cache(Device)
