"""A tensor-parallel layer as the layers to save: its parts, or one fused matrix."""

import numpy as np

from qlayers._checkpoints.load.names import FusedNames
from qlayers._config.config import weight_format
from qlayers._layers.loading import LoadingMixin
from qlayers._sharding.shard import Shard
from qlayers._weight.spec import G_IDX, WeightSpec
from shared_kernels.formats import WHOLE

Arrays = dict[str, np.ndarray]


def check_whole(path: str, layer: LoadingMixin) -> None:
    shard = layer._shard
    if len(shard.columns) < shard.k or any(len(part.rows) < part.size for part in shard.parts):
        raise ValueError(
            f"{path} holds one rank's shard, and a checkpoint holds whole layers. "
            "Save from a model built with tp_size=1: its checkpoint loads at any size"
        )
    try:
        layer.process_weights_after_loading()
    except RuntimeError as error:
        raise ValueError(f"{path} cannot be saved: {error}") from None


def split(path: str, layer: LoadingMixin, names: FusedNames, state: Arrays) -> dict[str, Arrays]:
    """By path, in the first way that keeps every value. `state` has the bias too, and floats as [N, K]."""
    ways = names.candidates(path, [part.id for part in layer._shard.parts])
    return split_rows(path, layer._weight._spec, layer._shard, ways, state)


def split_rows(
    path: str, spec: WeightSpec, shard: Shard, ways: list[list[str]], state: Arrays
) -> dict[str, Arrays]:
    for way in ways:
        bands = [shard.local(index) for index in range(len(way))] if way[1:] else [slice(0, shard.n)]
        states = [_band(spec, state, rows) for rows in bands]
        if all(states):
            return dict(zip(way, states, strict=True))
    raise ValueError(f"{path} has blocks of scales that fit neither its parts nor its whole matrix")


def _band(spec: WeightSpec, state: Arrays, rows: slice) -> Arrays:
    """Some rows, with scales at the config's own grain. Empty if they vary within its blocks."""
    band = {}
    for name, array in state.items():
        if name in ("input_scale", G_IDX):
            band[name] = array
        elif name in ("weight", "bias"):
            band[name] = array[rows]
        else:
            assert spec.config
            held, wanted = spec.format("float32"), weight_format(spec.config, "float32")
            heights = held.block[0], wanted.block[0]
            if name == "weight_outer_scale":
                heights = 1 if held.outer_by_row else WHOLE, WHOLE
            own, height = (spec.n if side == WHOLE else side for side in heights)
            by_row = array[np.arange(rows.start, rows.stop) // own]
            band[name] = by_row[::height]
            if band[name][np.arange(len(by_row)) // height].tobytes() != by_row.tobytes():
                return {}
    return band
