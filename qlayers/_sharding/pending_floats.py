"""A `PendingWeight` for unquantized experts, which an engine may prepack and so must get whole."""

from collections.abc import Callable

from qlayers._framework.protocol import Device, Tensor
from qlayers._sharding.cutting import Source, check_float_weight, crop_floats
from qlayers._sharding.pending import PendingWeight
from qlayers._sharding.shard import Window
from qlayers._weight.spec import State


class PendingFloats(PendingWeight):
    def add(self, name: str, source: Source, device: Device) -> None:
        framework = self.spec.framework
        check_float_weight(framework, source)
        for index, rows in source.rows.items():
            piece = crop_floats(framework, source, Window(rows, self.shard.columns))
            self.pieces[index] = {name: framework.copy(piece, device, self.spec.dtype)}

    def state(self, device: Device, current: Callable[[], State]) -> dict[str, Tensor]:
        framework, pieces = self.spec.framework, []
        for index in range(len(self.shard.parts)):
            if index in self.pieces:
                piece = self.pieces[index]["weight"]
            else:
                whole, rows = current()["weight"], self.shard.local(index)
                piece = whole[:, rows] if framework.transposed else whole[rows]
            is_ready = (framework.device(piece), framework.dtype(piece)) == (device, self.spec.dtype)
            pieces.append(piece if is_ready else framework.copy(piece, device, self.spec.dtype))
        with framework.ops.scope(pieces[0]):
            return {"weight": framework.ops.concat(pieces, int(framework.transposed))}
