"""Launches the kernels around a mapped product: routing, sorting slots into tiles, and combining."""

from functools import cache

from shared_kernels.cuda.compiler import CUDA_TYPES, Program
from shared_kernels.cuda.grouping import INDICES, TILES, Grouping, indices
from shared_kernels.cuda.plain import RUN
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import ceil_div
from shared_kernels.gpu.driver import Device
from shared_kernels.gpu.launcher import Kernel
from shared_kernels.mapping import Tiles

_ASSIGNING_THREADS = 1024
_MOST_TOKENS = 4096  # that one block of `assign` keeps track of
_FEW_TOKENS = 64  # for which `combine` is bound by latency


class CudaDispatch(Grouping):
    def assign(self, lists: tuple[View, View], ids: int, tiles: Tiles, y: View, stream: int) -> None:
        tokens, n = y.shape
        share = min(max(32, ceil_div(tokens, self._device.chip.multiprocessors)), _MOST_TOKENS)
        rows = y.pointer, n * ITEM_BYTES[y.dtype] // 2, tokens
        arguments = *indices(lists[0]), *indices(lists[1]), ids, *tiles, *rows, share
        _assigner(self._device)(ceil_div(tokens, share), 1, stream, *arguments)

    def combine(self, y: View, ids: int, weights: int, addend: int, out: int, stream: int) -> None:
        tokens, top_k, n = y.shape
        few = tokens <= _FEW_TOKENS
        blocks = ceil_div(tokens * ceil_div(n, RUN), _combining_threads(few))
        kernel = _combiner(self._device, y.dtype, top_k, few)
        kernel(blocks, 1, stream, y.pointer, ids, weights, addend, out, tokens, n)


def assign_program() -> Program:
    return Program("moe/assign.cu", {"THREADS": _ASSIGNING_THREADS, "MOST_TOKENS": _MOST_TOKENS})


def combine_program(dtype: str, top_k: int, few: bool) -> Program:
    constants = {"Float": CUDA_TYPES[dtype], "THREADS": _combining_threads(few), "TOP_K": top_k, "EAGER": few}
    return Program("moe/combine.cu", constants)


def _combining_threads(few: bool) -> int:
    """Small blocks spread few tokens' loads over more SMs."""
    return 64 if few else 128


@cache
def _assigner(device: Device) -> Kernel:
    binary, signature = assign_program().binary_for(device), [INDICES, INDICES, "P", TILES, *"Pqii"]
    return Kernel(device, binary, "assign", signature, _ASSIGNING_THREADS, overlap=True)


@cache
def _combiner(device: Device, dtype: str, top_k: int, few: bool) -> Kernel:
    binary = combine_program(dtype, top_k, few).binary_for(device)
    return Kernel(device, binary, "combine", "PPPPPii", _combining_threads(few), overlap=True, bulk=not few)
