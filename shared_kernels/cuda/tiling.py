"""Chooses a kernel and its tile sizes for a problem."""

from typing import NamedTuple

from shared_kernels.cuda.prepack import SLAB_ROWS, STEP, TILE_ROWS, groups_per_step, record_bytes
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import Format, ceil_div, round_up
from shared_kernels.gpu.driver import Device


class MmaTiling(NamedTuple):
    """The compile-time constants of gemm_mma.cu."""

    tokens: int
    tiles: int
    warps: int
    depth: int

    @property
    def rows(self) -> int:
        return self.tiles * TILE_ROWS

    @property
    def threads(self) -> int:
        return self.warps * 32

    def shared_bytes(self, format: Format, dtype: str) -> int:
        group_bytes = max(groups_per_step(format), 1) * (ITEM_BYTES[format.scale_dtype] + 1)
        stage = self.rows * (STEP * format.element.bits // 8 + group_bytes)
        stage += self.tokens * (STEP + 8) * ITEM_BYTES[dtype]
        return self.warps * max(self.depth * stage, round_up(self.tokens * (self.rows + 2) * 4, 16))


class WgmmaTiling(NamedTuple):
    """The compile-time constants of gemm_wgmma.cu."""

    tokens: int
    consumers: int
    tiles: int
    stages: int
    batch: int
    split: int
    resident: int

    @property
    def rows(self) -> int:
        return self.consumers * self.tiles * SLAB_ROWS

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * 128

    def stage_bytes(self, format: Format) -> int:
        return self.tokens * STEP * 2 + self.rows // SLAB_ROWS * record_bytes(format)

    def shared_bytes(self, format: Format, dtype: str) -> int:
        partial_sums = self.rows * self.tokens * 4 if self.split > 1 else 0
        return max(self.stages * self.stage_bytes(format), partial_sums) + self.stages * 16


Tiling = MmaTiling | WgmmaTiling


def choose_tiling(device: Device, format: Format, n: int, k: int, dtype: str, tokens: int) -> Tiling:
    if tokens <= 8 or dtype == "float32" or device.capability != 90:
        return MmaTiling(1 if tokens == 1 else 8 if tokens <= 8 else 16, 2, 4, 2)
    return WgmmaTiling(min(128, round_up(tokens, 32)), 2, 1, 3, 2, 2 if ceil_div(k, STEP) > 8 else 1, 1)
