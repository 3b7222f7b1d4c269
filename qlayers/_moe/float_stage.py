"""A `Stage` for unquantized experts, which an engine may prepack and so must get whole."""

from collections.abc import Callable

from qlayers._framework import Device, Tensor
from qlayers._parallel.cutting import Source, check_float_weight, crop_floats
from qlayers._parallel.sharding import Window
from qlayers._parallel.staging import Stage
from qlayers._recipe import State


class FloatStage(Stage):
    def add(self, name: str, source: Source, device: Device) -> None:
        framework = self.recipe.framework
        check_float_weight(framework, source)
        for index, rows in source.rows.items():
            piece = crop_floats(framework, source, Window(rows, self.shard.columns))
            self.pieces[index] = {name: framework.copy(piece, device, self.recipe.dtype)}

    def state(self, device: Device, current: Callable[[], State]) -> dict[str, Tensor]:
        framework, pieces = self.recipe.framework, []
        for index in range(len(self.shard.parts)):
            if index in self.pieces:
                piece = self.pieces[index]["weight"]
            else:
                whole, rows = current()["weight"], self.shard.local(index)
                piece = whole[:, rows] if framework.transposed else whole[rows]
            is_ready = (framework.device(piece), framework.dtype(piece)) == (device, self.recipe.dtype)
            pieces.append(piece if is_ready else framework.copy(piece, device, self.recipe.dtype))
        with framework.ops.scope(pieces[0]):
            return {"weight": framework.ops.concat(pieces, int(framework.transposed))}
