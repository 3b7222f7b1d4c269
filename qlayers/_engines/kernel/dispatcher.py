"""Routing, grouping and combining on tensors, and how a back end's kernels do them."""

from math import prod

from qlayers._engines.engine import Logits, RowMap
from qlayers._framework.protocol import Device, Framework, Tensor
from shared_kernels.dlpack import View, pointer
from shared_kernels.formats import ceil_div
from shared_kernels.mapping import Choosing, Dispatch, ExpertLoad, Quantizing, Routing, Tiles, most_tiles


class KernelDispatcher:
    def __init__(self, framework: Framework, device: Device, kernels: Dispatch) -> None:
        self._framework, self._device, self._kernels = framework, device, kernels

    def route(self, routing: Routing, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ids, weights = self._choices(source := Logits(routing, logits, bias))
        self._kernels.route(self._choosing(source, ids, weights), self._stream())
        return ids, weights

    def group(self, ids: Tensor | Logits, expert_map: Tensor | None, load: ExpertLoad, width: int) -> RowMap:
        """The launch is left to the product, which may have x quantized in it."""
        chosen, weights = self._choices(ids) if isinstance(ids, Logits) else (ids, None)
        view, slots = self._framework.view, prod(chosen.shape)
        rows = self._unwritten(slots, load, most_tiles(slots, load.experts, width), width)

        def fill(beside: Quantizing | None) -> bool:
            source = self._choosing(ids, chosen, weights) if isinstance(ids, Logits) else view(ids)
            map_view = None if expert_map is None else view(expert_map)
            return self._kernels.group(
                source, map_view, load.experts, pointer(rows.ids), tiles_of(rows), self._stream(), beside
            )

        return rows._replace(weights=weights, fill=fill)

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

    def _choices(self, logits: Logits) -> tuple[Tensor, Tensor]:
        """Room for ids and weights."""
        shape = logits.values.shape[0], logits.routing.top_k
        return self._empty(shape), self._empty(shape, "float32")

    def _choosing(self, logits: Logits, ids: Tensor, weights: Tensor) -> Choosing:
        view = self._framework.view(logits.values)
        flat = View(pointer(ids), view.device, "int32", (view.shape[0] * logits.routing.top_k,), (1,))
        return Choosing(logits.routing, view, _address(logits.bias), flat, pointer(weights))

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
