"""A mapped product in a framework's own ops.

The host does not know which expert a tile has, so each tile picks its weights on the device and
decodes them. There are never more tiles than slots, so few tokens decode few experts.
"""

from collections.abc import Iterator
from math import inf, prod

from qlayers._engines.engine import Engine, ExpertMatmul, ExpertRequest, QuantizedRows, RowMap
from qlayers._engines.fallback.decoder import Decoder, as_arrays, decode, operand_dtype
from qlayers._engines.fallback.dispatcher import sigmoid
from qlayers._engines.fallback.quantizer import round_trip
from qlayers._framework.arrays import Array, Workspace, concat, workspace
from qlayers._framework.protocol import Tensor
from shared_kernels.epilogue import Gate
from shared_kernels.formats import QuantTensors, ceil_div
from shared_kernels.mapping import ExpertLoad


class FrameworkExpertMatmul(ExpertMatmul):
    def __init__(self, engine: Engine, request: ExpertRequest) -> None:
        super().__init__(engine, request)
        for expert in request.experts:
            engine.check_resident(expert.resident, self._leading)

    def tile_width(self, load: ExpertLoad) -> int:
        # Counts that the host knows need no padding. Else a tile is the share of one expert.
        return 1 if load.counts else max(ceil_div(load.slots, load.experts), 1)

    def __call__(
        self,
        x: Tensor | QuantizedRows,
        rows: RowMap,
        y: Tensor,
        fanout: int = 1,
        factors: Tensor | None = None,
    ) -> None:
        (format, _, k), gate = self._engine.matrix[:3], self._request.gate
        count, places = rows.ids.shape[0], rows.capacity * rows.width
        with workspace(self._engine.framework, y) as space:
            values = self._values(space, x, rows, fanout)
            fanout = count // values.shape[0]
            table = space.array(rows.slots).reshape(places)
            results = []
            for run, tensors, bias in self._runs(space, rows):
                slots = table[run].at_least(0)
                sums = Decoder(format, tensors, k).sums(values.pick(slots // fanout))
                if factors is not None:
                    sums *= space.array(factors).column().pick(slots)
                if bias:
                    sums += bias
                results.append(join(gate, sums) if gate else sums)
            results.append(space.zeros((1, results[0].shape[1]), "float32"))
            sources = space.full((count + 1,), places, "int32")  # The last takes the padding.
            sources = sources.put(table.replaced(table < 0, count), space.arange(places))[:count]
            out = concat(results, 0).pick(sources).to(self._request.dtype)
            space.ops.write(y, out.reshape(*y.shape).tensor)

    def _values(self, space: Workspace, x: Tensor | QuantizedRows, rows: RowMap, fanout: int) -> Array:
        """A row for each slot if their scales differ, else for each row of x."""
        k = self._engine.matrix.k
        if isinstance(x, QuantizedRows):
            return decode(x.format, as_arrays(space, x.tensors), k)
        dtype = "float32" if self._x_format else operand_dtype(self._engine.device, self._request.dtype)
        values = space.array(x).to(dtype).reshape(prod(x.shape[:-1]), k)
        if not self._x_format:
            return values
        if self._scales_differ:
            values = values.pick(space.arange(rows.ids.shape[0]) // fanout)
        scale = self._static_scale(rows)
        return round_trip(self._x_format, values, None if scale is None else space.array(scale))

    def _runs(
        self, space: Workspace, rows: RowMap
    ) -> Iterator[tuple[slice, QuantTensors[Array], Array | None]]:
        """Runs of the table of slots that have one expert, with its tensors and bias."""
        experts = [
            (
                as_arrays(space, resident if self._leading else engine.plain(resident)),
                None if bias is None else space.array(bias).to("float32"),
            )
            for engine, resident, bias, _ in self._request.experts
        ]
        if not self._leading:
            first, second = rows.load.counts
            for run, expert in zip((slice(0, first), slice(first, first + second)), experts, strict=True):
                if run.stop > run.start:
                    yield run, *expert
            return
        ((stack, biases),) = experts
        for tile in range(rows.capacity):
            owner = space.array(rows.experts)[1 + tile : 2 + tile]
            tensors: QuantTensors[Array] = QuantTensors._make(
                tensor and tensor.pick(owner).reshape(*tensor.shape[1:]) for tensor in stack
            )
            yield slice(tile * rows.width, (tile + 1) * rows.width), tensors, biases and biases.pick(owner)


def join(gate: Gate, sums: Array) -> Array:
    half, limit = sums.shape[1] // 2, gate.limit
    gates, ups = sums[:, :half], sums[:, half:]
    if limit < inf:  # by comparing, which keeps a NaN
        gates = gates.replaced(gates > limit, limit)
        ups = ups.replaced(ups > limit, limit).replaced(ups < -limit, -limit)
    slope, cubic, up_offset, erf = gate.curve
    if erf:
        return gates.gelu() * (ups + up_offset)
    logits = (gates + gates * gates * gates * cubic if cubic else gates) * slope
    return gates * sigmoid(logits) * (ups + up_offset)
