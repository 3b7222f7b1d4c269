"""From how many tokens decoding a weight for the framework's matmul beats the Triton kernel on a card."""

from shared_kernels.formats import Format
from shared_kernels.triton.device import H200_FLOPS_PER_BYTE
from shared_kernels.triton.operands import SPAN

_WIDEST_TILE, _NARROWEST_TILE = 128, 16


def first_on_floor(x: Format | None, has_tensor_cores: bool, flops_per_byte: float) -> int:
    """The pass over the weight costs bytes and the kernel loses FLOPs, so this grows with their ratio."""
    if not has_tensor_cores:
        return _NARROWEST_TILE + 1
    tiles_on_an_h200 = 1 if x and x.block[1] == SPAN else 2  # Scaling x by groups slows the kernel.
    return _WIDEST_TILE * max(round(tiles_on_an_h200 * flops_per_byte / H200_FLOPS_PER_BYTE), 1) + 1
