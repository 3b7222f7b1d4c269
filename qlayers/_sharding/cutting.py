"""Cuts a rank's pieces out of a checkpoint's tensors, and lays their scales out as the rank holds them."""

from math import prod
from typing import NamedTuple

import numpy as np

from qlayers._config.config import weight_format
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Framework, Tensor, check_shape, check_tensor
from qlayers._packing.columns import check_groups
from qlayers._packing.fields import check_scales, pack_fields, unpack_fields
from qlayers._sharding.shard import Shard, Window
from qlayers._weight.spec import G_IDX, WeightSpec
from shared_kernels.formats import E8M0, FLOAT_DTYPES, WHOLE, ceil_div

# Codes stay on the device, as uint8. All else is small, and is checked and cut on the host.
Piece = Tensor | np.ndarray


class Source(NamedTuple):
    """A tensor on its way in."""

    tensor: Tensor
    label: str  # for errors
    window: Window
    rows: dict[int, range]  # by each part's index, the rank's rows, counted as the window's are


class Cutter:
    """Each method checks a source, and returns pieces by part. None keeps a reference to the source."""

    def __init__(
        self, spec: WeightSpec, shard: Shard, act_order: bool, device: Device, scale_dtype: str
    ) -> None:
        self._spec, self._framework, self._shard = spec, spec.framework, shard
        self._act_order, self._device, self._scale_dtype = act_order, device, scale_dtype
        assert spec.config
        self._format, self._own = weight_format(spec.config, scale_dtype), spec.format(scale_dtype)

    def cut(self, name: str, source: Source) -> dict[int, Piece]:
        if name == "weight":
            return self._codes(source)
        if name == G_IDX:
            return self._groups(source)
        if name == "weight_zero_point":
            check_tensor(self._framework, source.tensor, source.label, ["int8"])
            return self._blocks(source, to_array(self._framework, source.tensor))
        if name in ("weight_scale", "weight_scale_inv"):
            return self._blocks(source, self._scales(source, self._format.scale_dtype))
        scales = self._one_to_a_part(source, self._scales(source, "float32").astype(np.float32))
        if name == "weight_outer_scale" and self._own.outer_by_row:
            return {index: scale.repeat(len(source.rows[index])) for index, scale in scales.items()}
        return dict(scales)

    def quantize(self, source: Source) -> dict[str, dict[int, Piece]]:
        """Each part of a float weight is quantized as if it were whole and alone, and then cut."""
        framework, format, shard = self._framework, self._format, self._shard
        check_float_weight(framework, source)
        if not framework.all_finite(source.tensor):
            raise ValueError(f"{source.label} holds NaN or inf, so it cannot be quantized")
        pieces: dict[str, dict[int, Piece]] = {}
        for index, rows in source.rows.items():
            part, window = shard.parts[index], shard.float_window(index, format, self._act_order)
            top = rows.start - part.rows.start
            needed = Window(range(top + window.rows.start, top + window.rows.stop), window.columns)
            floats = crop_floats(framework, source, needed)
            if framework.device(floats) != self._device:
                floats = framework.copy(floats, self._device)
            alone = self._spec._replace(
                n=len(window.rows), k=len(window.columns), scale_layout=None, gated=False
            )
            engine = alone.engine(self._device, self._scale_dtype)
            quantized = engine.quantize(floats, transposed=framework.transposed)
            for name, tensor in alone.by_name(quantized).items():
                found = Source(tensor, f"the {name} of {source.label}", window, {index: part.rows})
                pieces.setdefault(name, {}).update(self.cut(name, found))
            if self._act_order:
                pieces.setdefault(G_IDX, {})[index] = np.array(shard.columns, np.int32) // format.block[1]
        return pieces

    def _codes(self, source: Source) -> dict[int, Piece]:
        framework, element, (held_rows, held_columns) = self._framework, self._format.element, source.window
        check_tensor(framework, source.tensor, source.label, [element.storage, *FLOAT_DTYPES])
        shape = self._format.tensor_specs(len(held_rows), len(held_columns)).codes.shape
        check_shape(source.tensor, source.label, shape)
        octets = framework.reinterpret(source.tensor, "uint8")
        columns = _within(self._shard.columns, held_columns)
        first, last = columns.start * element.bits, columns.stop * element.bits
        pieces = {}
        for index, rows in source.rows.items():
            band = octets[_within(rows, held_rows)]
            if first % 8 == 0 and (last % 8 == 0 or columns.stop == len(held_columns)):
                pieces[index] = framework.copy(band[:, first // 8 : ceil_div(last, 8)], self._device)
            else:
                fields = unpack_fields(to_array(framework, band), element.bits, columns.stop)[:, columns]
                pieces[index] = to_tensor(framework, pack_fields(fields, element.bits), self._device)
        return pieces

    def _groups(self, source: Source) -> dict[int, Piece]:
        check_tensor(self._framework, source.tensor, source.label, ["int32", "int64"])
        check_shape(source.tensor, source.label, [self._shard.k])
        g_idx, group = to_array(self._framework, source.tensor), self._format.block[1]
        check_groups(g_idx, source.label, group, ceil_div(self._shard.k, group))
        return dict.fromkeys(source.rows, g_idx[self._shard.columns].astype(np.int32))

    def _scales(self, source: Source, dtype: str) -> np.ndarray:
        dtypes = ["uint8", E8M0] if dtype == E8M0 else FLOAT_DTYPES if dtype in FLOAT_DTYPES else [dtype]
        check_tensor(self._framework, source.tensor, source.label, dtypes)
        tensor = self._framework.reinterpret(source.tensor, "uint8") if dtype == E8M0 else source.tensor
        scales = to_array(self._framework, tensor)
        check_scales(scales, source.label)
        return scales

    def _blocks(self, source: Source, values: np.ndarray) -> dict[int, Piece]:
        """Each of the rank's blocks takes the value of the checkpoint's block in which it lies."""
        (height, width), (own_height, own_width) = self._format.block, self._own.block
        if height == WHOLE:
            repeats = {index: 1 if own_height == WHOLE else len(rows) for index, rows in source.rows.items()}
            return {i: v.repeat(repeats[i])[:, None] for i, v in self._one_to_a_part(source, values).items()}
        held_rows, held_columns = source.window
        spec = self._format.tensor_specs(len(held_rows), len(held_columns)).scales
        assert spec
        if width == WHOLE and values.shape == spec.shape[:1]:
            values = values[:, None]
        check_shape(values, source.label, spec.shape)
        if width != WHOLE and not self._act_order:
            start = self._shard.columns.start - self._spec.offset - held_columns.start
            values = values.take(np.arange(start, start + self._spec.span, own_width) // width, 1)
        return {
            index: values.take((np.array(rows[::own_height]) - held_rows.start) // height, 0)
            for index, rows in source.rows.items()
        }

    def _one_to_a_part(self, source: Source, values: np.ndarray) -> dict[int, np.ndarray]:
        """A fused tensor has one value for all its parts, or one for each."""
        count = len(source.rows)
        if prod(values.shape) not in (1, count):
            each = f", or one for each of its {count} parts" if count > 1 else ""
            raise ValueError(f"{source.label} must hold one value{each}, got shape {list(values.shape)}")
        return dict(zip(source.rows, np.resize(values, (count, 1)), strict=True))


def check_float_weight(framework: Framework, source: Source) -> None:
    check_tensor(framework, source.tensor, source.label, FLOAT_DTYPES)
    shape = [len(side) for side in source.window]
    check_shape(source.tensor, source.label, shape[::-1] if framework.transposed else shape)


def crop_floats(framework: Framework, source: Source, needed: Window) -> Tensor:
    """A view, in the framework's orientation."""
    index = tuple(map(_within, needed, source.window))
    return source.tensor.detach()[index[::-1] if framework.transposed else index]


def _within(needed: range, held: range) -> slice:
    if needed.start < held.start or needed.stop > held.stop:
        raise ValueError(f"a window over {held} does not hold all of {needed}, which this rank needs")
    return slice(needed.start - held.start, needed.stop - held.start)
