"""A bias or an unquantized weight, which needs no staging: its parts are written as they come."""

from dataclasses import dataclass, field

from qlayers._framework.protocol import Framework, Tensor, check_shape, check_tensor
from qlayers._sharding.cutting import Source, check_float_weight, crop_floats
from qlayers._sharding.shard import Shard, Window
from shared_kernels.formats import FLOAT_DTYPES


@dataclass
class FloatParts:
    """The tensor begins as NaN, which tells whether a part was filled in some other way than by `write`."""

    framework: Framework
    shard: Shard
    written: set[int] = field(default_factory=set)

    def write(self, target: Tensor, source: Source) -> None:
        framework, is_bias, top = self.framework, target.ndim == 1, source.window.rows.start
        if is_bias:
            check_tensor(framework, source.tensor, source.label, FLOAT_DTYPES)
            check_shape(source.tensor, source.label, [len(source.window.rows)])
        else:
            check_float_weight(framework, source)
        for index, rows in source.rows.items():
            if is_bias:
                piece = source.tensor.detach()[rows.start - top : rows.stop - top]
            else:
                piece = crop_floats(framework, source, Window(rows, self.shard.columns))
            piece = framework.copy(piece, framework.device(target), framework.dtype(target))
            with framework.ops.scope(target):
                target.detach()[self._index(target, index)] = piece
            self.written.add(index)

    def missing(self, target: Tensor | None) -> list[int]:
        framework, parts = self.framework, range(len(self.shard.parts))
        if target is None or framework.device(target).platform == "meta":
            return [] if target is None else list(parts)
        unwritten = (index for index in parts if index not in self.written)
        return [i for i in unwritten if not framework.all_finite(target.detach()[self._index(target, i)])]

    def _index(self, target: Tensor, index: int) -> tuple[slice, ...]:
        rows = self.shard.local(index)
        return (slice(None), rows) if target.ndim == 2 and self.framework.transposed else (rows,)
