"""Launches the kernels around a mapped product: routing, sorting slots into tiles, and combining."""

from functools import cache

from shared_kernels.cuda.compiler import CUDA_TYPES, Program
from shared_kernels.cuda.plain import MATRIX, RUN, matrix_arguments
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import ceil_div
from shared_kernels.gpu.driver import Device
from shared_kernels.gpu.launcher import Kernel
from shared_kernels.mapping import Routing, Tiles

_THREADS, _TILING_THREADS = 128, 1024
_MOST_TOKENS = 4096  # that one block of `assign` keeps track of
_MOST_EXPERTS = 4096  # whose counts fit the shared memory of `group`
_INDICES, _TILES = "Pqii", "PPii"  # the structs of tiles.cu


class CudaDispatch:
    def __init__(self, device: Device) -> None:
        self._device = device

    def route(self, routing: Routing, logits: View, bias: int, ids: int, weights: int, stream: int) -> None:
        tokens, experts = logits.shape
        kernel = _router(self._device, routing._replace(scale=1.0), experts, logits.dtype)
        arguments = *matrix_arguments(logits), bias, ids, weights, tokens, routing.scale
        kernel(ceil_div(tokens * 32, _THREADS), 1, stream, *arguments)

    def group(
        self, ids: View, expert_map: View | None, experts: int, local_ids: int, tiles: Tiles, stream: int
    ) -> None:
        (slots,) = ids.shape
        # Every block reads all the ids, so more of them soon stop paying.
        share = max(_TILING_THREADS, ceil_div(slots, self._device.chip.multiprocessors // 2))
        mapping = (expert_map.pointer, *expert_map.shape) if expert_map else (0, 0)
        arguments = *_indices(ids), *mapping, local_ids, *tiles, share
        _grouper(self._device, experts)(ceil_div(slots, share), 1, stream, *arguments)

    def assign(self, lists: tuple[View, View], ids: int, tiles: Tiles, y: View, stream: int) -> None:
        tokens, n = y.shape
        share = min(max(32, ceil_div(tokens, self._device.chip.multiprocessors)), _MOST_TOKENS)
        rows = y.pointer, n * ITEM_BYTES[y.dtype] // 2, tokens
        arguments = *_indices(lists[0]), *_indices(lists[1]), ids, *tiles, *rows, share
        _assigner(self._device)(ceil_div(tokens, share), 1, stream, *arguments)

    def combine(self, y: View, ids: int, weights: int, addend: int, out: int, stream: int) -> None:
        tokens, top_k, n = y.shape
        blocks = ceil_div(tokens * ceil_div(n, RUN), _THREADS)
        _combiner(self._device, y.dtype, top_k)(
            blocks, 1, stream, y.pointer, ids, weights, addend, out, tokens, n
        )


def _indices(view: View) -> tuple[int, ...]:
    return view.pointer, view.strides[0], view.shape[0], view.dtype == "int64"


def route_program(routing: Routing, experts: int, dtype: str) -> Program:
    constants = {
        "Float": CUDA_TYPES[dtype],
        "THREADS": _THREADS,
        "EXPERTS": experts,
        "TOP_K": routing.top_k,
        "RENORMALIZE": routing.renormalize,
        "SOFTMAX": routing.scoring == "softmax",
        "GROUPS": routing.groups,
        "TOP_GROUPS": routing.top_groups,
    }
    return Program("moe/route.cu", constants)


def tiles_program(experts: int) -> Program:
    if experts > _MOST_EXPERTS:
        raise ValueError(
            f"the cuda method serves at most {_MOST_EXPERTS} experts on one GPU, got {experts}; "
            'spread them over more ranks, or use method="triton"'
        )
    return Program(
        "moe/tiles.cu", {"THREADS": _TILING_THREADS, "EXPERTS": experts, "MOST_TOKENS": _MOST_TOKENS}
    )


def combine_program(dtype: str, top_k: int) -> Program:
    return Program("moe/combine.cu", {"Float": CUDA_TYPES[dtype], "THREADS": _THREADS, "TOP_K": top_k})


@cache
def _router(device: Device, routing: Routing, experts: int, dtype: str) -> Kernel:
    binary = route_program(routing, experts, dtype).binary_for(device)
    return Kernel(device, binary, "route", [MATRIX, *"PPPif"], _THREADS, overlap=True)


@cache
def _grouper(device: Device, experts: int) -> Kernel:
    binary = tiles_program(experts).binary_for(device)
    return Kernel(device, binary, "group", [_INDICES, *"PiP", _TILES, "i"], _TILING_THREADS, overlap=True)


@cache
def _assigner(device: Device) -> Kernel:
    binary, signature = (
        tiles_program(2).binary_for(device),
        [_INDICES, _INDICES, "P", _TILES, *"Pqii"],
    )
    return Kernel(device, binary, "assign", signature, _TILING_THREADS, overlap=True)


@cache
def _combiner(device: Device, dtype: str, top_k: int) -> Kernel:
    binary = combine_program(dtype, top_k).binary_for(device)
    return Kernel(device, binary, "combine", "PPPPPii", _THREADS, overlap=True)
