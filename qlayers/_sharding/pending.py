"""Collects a rank's pieces of one quantized weight, until they make a state that it can take whole."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qlayers._config.schemes import SCHEMES
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Tensor
from qlayers._sharding.cutting import Cutter, Piece, Source
from qlayers._sharding.shard import Shard
from qlayers._weight.spec import G_IDX, State, WeightSpec
from shared_kernels.formats import FLOAT_DTYPES


@dataclass
class PendingWeight:
    """It never touches the weight, so whatever it refuses costs nothing. One serves each expert of a MoE.

    The tensors of a part belong together: a part is replaced by all of them, or stays as it is.
    """

    spec: WeightSpec
    shard: Shard
    act_order: bool
    scale_dtype: str  # of integer schemes
    fixed: bool = False  # whether scale_dtype must stay; the first load settles it otherwise
    loaded: bool = False  # whether the weight holds values
    pieces: dict[int, dict[str, Piece]] = field(default_factory=dict)
    input_scales: dict[int, float] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"spec" if name == "recipe" else name: value for name, value in state.items()})

    @property
    def names(self) -> list[str]:
        """The tensors that make a part."""
        return [
            name for name in self.spec.state_specs(self.scale_dtype, self.act_order) if name != "input_scale"
        ]

    @property
    def is_full(self) -> bool:
        return all(len(self.pieces.get(i, ())) == len(self.names) for i in range(len(self.shard.parts)))

    @property
    def input_scale(self) -> float | None:
        """Fused parts share their input, and the largest scale clips none of them."""
        return max(self.input_scales.values(), default=None)

    def add(self, name: str, source: Source, device: Device) -> None:
        framework, config = self.spec.framework, self.spec.config
        assert config
        cutter = Cutter(self.spec, self.shard, self.act_order, device, self.scale_dtype)
        if name == "input_scale":
            scales = {index: piece.item() for index, piece in cutter.cut(name, source).items()}
            if min(scales.values()) < np.finfo(np.float32).tiny:
                raise ValueError(f"{source.label} must be positive, got {min(scales.values())}")
            self.input_scales |= scales
            return
        if name == "weight" and framework.dtype(source.tensor) in FLOAT_DTYPES:
            self._check_no_scale_waits(source)
            tensors = cutter.quantize(source)
            if config.input_scale is not None:
                self.input_scales = dict.fromkeys(source.rows, config.input_scale) | self.input_scales
        else:
            tensors = {name: cutter.cut(name, source)}
            if name == "weight_scale":
                tensors[name] = {i: self.exact(piece, source.label) for i, piece in tensors[name].items()}
        for index in source.rows:  # A whole part is beginning again.
            self.pieces[index] = self._unfinished(index) | {name: by[index] for name, by in tensors.items()}

    def drop_unfinished(self) -> None:
        """Forgets the parts of which only some tensors came, so that none meets those of a later load."""
        self.pieces = {
            index: tensors for index, tensors in self.pieces.items() if not self._unfinished(index)
        }

    def exact(self, scales: np.ndarray, label: str) -> np.ndarray:
        """Scales in the dtype that the weight must keep, if it must keep one."""
        assert self.spec.config
        if not self.fixed or SCHEMES[self.spec.config.name].scale_dtype:
            return scales
        with np.errstate(over="ignore"):
            cast = scales.astype(np.float32).astype(self.scale_dtype)
        if not np.array_equal(cast.astype(np.float32), scales.astype(np.float32)):
            raise ValueError(
                f"{label} is {scales.dtype.name}, and the layer's {self.scale_dtype} scales cannot hold it"
                " exactly; build the layer with scale_dtype='float32' to load scales of any dtype in place"
            )
        return cast

    def missing(self) -> list[tuple[str, int]]:
        """Each name and part that must still come."""
        parts, config = range(len(self.shard.parts)), self.spec.config
        begun = sorted(self.pieces) if self.loaded else parts
        absent = [(name, i) for name in self.names for i in begun if name not in self.pieces.get(i, ())]
        if config and config.input_scale is not None:
            absent += [("input_scale", i) for i in parts if i not in self.input_scales]
        return absent

    def state(self, device: Device, current: Callable[[], State]) -> dict[str, Tensor]:
        """The weight's state, but for `input_scale`. Parts that did not come are taken from `current()`."""
        framework, parts = self.spec.framework, range(len(self.shard.parts))
        old = {} if self.is_full else current()
        state = {}
        for name in self.names:
            pieces = [
                self.pieces[i][name] if i in self.pieces else self._kept(name, old[name], i) for i in parts
            ]
            if name == "weight":
                pieces = [p if framework.device(p) == device else framework.copy(p, device) for p in pieces]
                with framework.ops.scope(pieces[0]):
                    octets = framework.ops.concat(pieces, 0) if pieces[1:] else pieces[0]
                state[name] = framework.reinterpret(octets, self.spec.format("float32").element.storage)
            else:
                state[name] = to_tensor(framework, self._joined(name, pieces), device)
        return state

    def settle(self, scale_dtype: str) -> None:
        """The weight has taken a state, and holds scales of this dtype."""
        self.pieces, self.loaded, self.fixed, self.scale_dtype = {}, True, True, scale_dtype

    def _unfinished(self, index: int) -> dict[str, Piece]:
        tensors = self.pieces.get(index, {})
        return {} if len(tensors) == len(self.names) else tensors

    def _check_no_scale_waits(self, source: Source) -> None:
        """Codes that were cast to floats would be quantized again, and their scales dropped."""
        if waiting := [name for index in source.rows for name in self._unfinished(index) if name != "weight"]:
            raise ValueError(
                f"{source.label} is float, but a {waiting[0]} came for it; give the codes in their own dtype"
            )

    def _kept(self, name: str, tensor: Tensor, index: int) -> Piece:
        framework, rows = self.spec.framework, self.shard.local(index)
        if name == "weight":
            return framework.reinterpret(tensor, "uint8")[rows]
        if name == G_IDX:
            return to_array(framework, tensor)
        height = 1 if name == "weight_outer_scale" else self.spec.format(self.scale_dtype).block[0]
        return to_array(framework, tensor)[rows.start // height : -(-rows.stop // height)]

    def _joined(self, name: str, pieces: list[np.ndarray]) -> np.ndarray:
        if name == G_IDX:
            if not all(np.array_equal(piece, pieces[0]) for piece in pieces):
                raise ValueError(f"fused parts share their input, so they must have the same {G_IDX}")
            return pieces[0]
        dtypes = {piece.dtype.name for piece in pieces}
        dtype = self.spec.state_specs(dtypes.pop() if len(dtypes) == 1 else "float32")[name].dtype
        return np.concatenate([piece.astype(dtype) for piece in pieces])
