"""Collects a rank's pieces of a quantized weight, until they make a state that it can take whole."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Tensor
from qlayers._sharding.cutting import Cutter, Piece, Source
from qlayers._sharding.shard import Shard
from qlayers._weight.spec import G_IDX, State, WeightSpec
from shared_kernels.formats import FLOAT_DTYPES

Key = tuple[int, int]  # an expert's place on the rank, and the index of a part


@dataclass
class PendingWeight:
    """It never touches the weight, so whatever it refuses costs nothing. A linear layer is expert 0.

    The tensors of a part belong together: a part is replaced by all of them, or stays as it is.
    """

    spec: WeightSpec
    shard: Shard
    act_order: bool
    scale_dtype: str  # of affine schemes
    fixed: bool = False  # whether scale_dtype must stay; the first load settles it otherwise
    loaded: set[int] = field(default_factory=set)  # the experts whose values the weight holds
    pieces: dict[Key, dict[str, Piece]] = field(default_factory=dict)
    input_scales: dict[Key, float] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The tensors that make a part."""
        specs = self.spec.state_specs(self.scale_dtype, self.act_order)
        return [name for name in specs if name != "input_scale"]

    def parts(self, expert: int) -> list[Key]:
        return [(expert, index) for index in range(len(self.shard.parts))]

    def is_full(self, expert: int) -> bool:
        return all(len(self.pieces.get(key, ())) == len(self.names) for key in self.parts(expert))

    def input_scale(self, expert: int) -> float:
        """Fused parts share their input, and the largest scale clips none of them. It is 0 if none came."""
        return max(self.input_scales.get(key, 0) for key in self.parts(expert))

    def add(self, name: str, source: Source, device: Device, expert: int = 0) -> None:
        config, keys = self.spec.config, [(expert, index) for index in source.rows]
        assert config
        cutter = Cutter(self.spec, self.shard, self.act_order, device, self.scale_dtype)
        if name == "input_scale":
            scales = {(expert, index): piece.item() for index, piece in cutter.cut(name, source).items()}
            if min(scales.values()) < np.finfo(np.float32).tiny:
                raise ValueError(f"{source.label} must be positive, got {min(scales.values())}")
            self.input_scales |= scales
            return
        if name == "weight" and self.spec.framework.dtype(source.tensor) in FLOAT_DTYPES:
            self._check_no_scale_waits(keys, source.label)
            tensors = cutter.quantize(source)
            if config.input_scale is not None:
                self.input_scales = dict.fromkeys(keys, config.input_scale) | self.input_scales
        else:
            tensors = {name: cutter.cut(name, source)}
            if name == "weight_scale":
                tensors[name] = {i: self.exact(piece, source.label) for i, piece in tensors[name].items()}
        for key in keys:  # A part that was whole begins again.
            self.pieces[key] = self._unfinished(key) | {name: by[key[1]] for name, by in tensors.items()}

    def drop_unfinished(self) -> None:
        """Forgets the parts of which only some tensors came, so that none meets those of a later load."""
        self.pieces = {key: tensors for key, tensors in self.pieces.items() if not self._unfinished(key)}

    def exact(self, scales: np.ndarray, label: str) -> np.ndarray:
        """Scales in the dtype that the weight must keep, if it must keep one."""
        if not (self.fixed and self.spec.config and self.spec.config._scheme.is_affine):
            return scales
        with np.errstate(over="ignore"):
            cast = scales.astype(np.float32).astype(self.scale_dtype)
        if not np.array_equal(cast.astype(np.float32), scales.astype(np.float32)):
            raise ValueError(
                f"{label} is {scales.dtype.name}, and the layer's {self.scale_dtype} scales cannot hold it"
                " exactly; build the layer with scale_dtype='float32' to load scales of any dtype in place"
            )
        return cast

    def missing(self, expert: int) -> list[tuple[str, Key]]:
        """Each name and part that must still come."""
        parts, config = self.parts(expert), self.spec.config
        begun = [key for key in parts if key in self.pieces or expert not in self.loaded]
        absent = [(name, key) for name in self.names for key in begun if name not in self.pieces.get(key, ())]
        if config and config.input_scale is not None:
            absent += [("input_scale", key) for key in parts if key not in self.input_scales]
        return absent

    def state(self, device: Device, current: Callable[[], State], expert: int = 0) -> dict[str, Tensor]:
        """The matrix's state, but for `input_scale`. Parts that did not come are taken from `current()`."""
        framework, old, state = self.spec.framework, {} if self.is_full(expert) else current(), {}
        for name in self.names:
            pieces = [
                self.pieces[key][name] if key in self.pieces else self._kept(name, old[name], key[1])
                for key in self.parts(expert)
            ]
            if name == "weight":
                pieces = [p if framework.device(p) == device else framework.copy(p, device) for p in pieces]
                with framework.ops.scope(pieces[0]):
                    octets = framework.ops.concat(pieces, 0) if pieces[1:] else pieces[0]
                state[name] = framework.reinterpret(octets, self.spec.format("float32").element.storage)
            else:
                state[name] = to_tensor(framework, self._joined(name, pieces), device)
        return state

    def settle(self, expert: int, scale_dtype: str) -> None:
        """The weight has taken a state for this expert, and holds scales of this dtype."""
        self.loaded.add(expert)
        self.fixed, self.scale_dtype = True, scale_dtype
        for key in self.parts(expert):
            self.pieces.pop(key, None)

    def _unfinished(self, key: Key) -> dict[str, Piece]:
        tensors = self.pieces.get(key, {})
        return {} if len(tensors) == len(self.names) else tensors

    def _check_no_scale_waits(self, keys: list[Key], label: str) -> None:
        """Codes that were cast to floats would be quantized again, and their scales dropped."""
        if names := [name for key in keys for name in self._unfinished(key) if name != "weight"]:
            raise ValueError(
                f"{label} is float, but a {names[0]} came for it; give the codes in their own dtype"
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
        joined = np.concatenate([piece.astype(dtype) for piece in pieces])
        # Another expert may have settled the dtype since these scales came.
        return self.exact(joined, name) if name == "weight_scale" else joined
