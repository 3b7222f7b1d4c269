"""Launches the kernels around a mapped product: routing, sorting slots into tiles, and combining."""

from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import ceil_div
from shared_kernels.mapping import Choosing, Quantizing, Tiles
from shared_kernels.triton import programs
from shared_kernels.triton.device import Device
from shared_kernels.triton.operands import indices, strided


class TritonDispatch:
    def __init__(self, device: Device) -> None:
        self._launch = device.launch

    def route(self, choosing: Choosing, stream: int) -> None:
        routing, logits, bias, ids, weights = choosing
        tokens, experts = logits.shape
        program = programs.route(routing._replace(scale=1.0), experts, logits.dtype)
        self._launch(program, tokens, stream, *strided(logits), bias, ids.pointer, weights, routing.scale)

    def group(
        self,
        ids: View | Choosing,
        expert_map: View | None,
        experts: int,
        local_ids: int,
        tiles: Tiles,
        stream: int,
        beside: Quantizing | None,
    ) -> bool:
        if isinstance(ids, Choosing):
            self.route(ids, stream)
            ids = ids.ids
        program = programs.group(ids.dtype, bool(expert_map), experts, ids.shape[0] > programs.ITEMS)
        self._launch(
            program, experts, stream, *indices(ids), *indices(expert_map), experts, local_ids, *tiles
        )
        return False

    def assign(self, lists: tuple[View, View], ids: int, tiles: Tiles, y: View, stream: int) -> None:
        (tokens, n), program = y.shape, programs.assign(lists[0].dtype, lists[1].dtype)
        rows = y.pointer, tokens, n * ITEM_BYTES[y.dtype] // 2
        grid = ceil_div(tokens, program.constants["SHARE"])
        self._launch(program, grid, stream, *indices(lists[0]), *indices(lists[1]), ids, *tiles, *rows)

    def combine(self, y: View, ids: int, weights: int, addend: int, out: int, stream: int) -> None:
        tokens, top_k, n = y.shape
        program = programs.combine(y.dtype, y.dtype, top_k, n % 16 == 0)
        self._launch(
            program, tokens * ceil_div(n, programs.ITEMS), stream, y.pointer, ids, weights, addend, out, n
        )
