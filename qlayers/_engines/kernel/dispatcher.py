"""Routing, grouping and combining on tensors, and how a back end's kernels do them."""

from qlayers._engines.engine import RowMap
from qlayers._framework.protocol import Device, Framework, Tensor
from shared_kernels.dlpack import pointer
from shared_kernels.formats import ceil_div
from shared_kernels.mapping import Dispatch, ExpertLoad, Routing, Tiles, most_tiles


class KernelDispatcher:
    def __init__(self, framework: Framework, device: Device, kernels: Dispatch) -> None:
        self._framework, self._device, self._kernels = framework, device, kernels

    def route(self, routing: Routing, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        shape = logits.shape[0], routing.top_k
        ids, weights = self._empty(shape), self._empty(shape, "float32")
        view = self._framework.view(logits)
        self._kernels.route(routing, view, _address(bias), pointer(ids), pointer(weights), self._stream())
        return ids, weights

    def group(self, ids: Tensor, expert_map: Tensor | None, load: ExpertLoad, width: int) -> RowMap:
        view, slots = self._framework.view, ids.shape[0]
        rows = self._unwritten(slots, load, most_tiles(slots, load.experts, width), width)
        map_view = None if expert_map is None else view(expert_map)
        self._kernels.group(
            view(ids), map_view, load.experts, pointer(rows.ids), tiles_of(rows), self._stream()
        )
        return rows

    def assign(self, lists: tuple[Tensor, Tensor], y: Tensor, load: ExpertLoad, width: int) -> RowMap:
        view = self._framework.view
        rows = self._unwritten(y.shape[0], load, sum(ceil_div(count, width) for count in load.counts), width)
        views = view(lists[0]), view(lists[1])
        self._kernels.assign(views, pointer(rows.ids), tiles_of(rows), view(y), self._stream())
        return rows

    def combine(self, y: Tensor, ids: Tensor, weights: Tensor | None, addend: Tensor | None) -> Tensor:
        view = self._framework.view(y)
        out = self._empty((view.shape[0], view.shape[2]), view.dtype)
        self._kernels.combine(
            view, pointer(ids), _address(weights), _address(addend), pointer(out), self._stream()
        )
        return out

    def _unwritten(self, slots: int, load: ExpertLoad, capacity: int, width: int) -> RowMap:
        tiles = self._empty((capacity, width)), self._empty((1 + capacity,))
        return RowMap(self._empty((slots,)), load, *tiles, capacity, width)

    def _empty(self, shape: tuple[int, ...], dtype: str = "int32") -> Tensor:
        return self._framework.empty(shape, dtype, self._device)

    def _stream(self) -> int:
        return self._framework.stream(self._device)


def tiles_of(rows: RowMap) -> Tiles:
    return Tiles(pointer(rows.slots), pointer(rows.experts), rows.capacity, rows.width)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else pointer(tensor)
