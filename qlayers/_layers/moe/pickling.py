"""A `Projection` as a pickle: in the plain layout, which opens on any device."""

from typing import Any

from qlayers._config.config import get_config
from qlayers._framework.protocol import Framework
from qlayers._layers.moe.projection import Projection
from qlayers._sharding.shard import Part, Shard
from qlayers._weight.spec import WeightSpec
from qlayers._weight.stamp import STAMP

PICKLE_VERSION = 1  # also covers the attributes of the layer around it


def reduced(projection: Projection) -> tuple[Any, ...]:
    if any(stage.pieces for stage in projection.stages):
        raise RuntimeError("experts that are half loaded cannot be copied; finish loading them first")
    framework, spec, (parts, k, columns) = projection.framework, projection.spec, projection.shard
    state = {name: tensor for name, tensor in projection.state().items() if name != STAMP}
    return _unpickle, (
        PICKLE_VERSION,
        framework,
        (spec.config and spec.config.to_dict(), spec.dtype, spec.forced),
        ([tuple(part) for part in parts], k, columns),
        # As bytes, since Paddle cannot pickle FP8.
        {name: (framework.reinterpret(t, "uint8"), framework.dtype(t)) for name, t in state.items()},
        projection.loaded(),
        projection.asked_scale_dtype,
    )


def _unpickle(version: int, framework: Framework, *saved: Any) -> Projection:
    """Saved pickles name this function, so it stays here."""
    if version > PICKLE_VERSION:
        raise ValueError(
            f"these experts were saved in format {version} by a newer qlayers; upgrade to open them"
        )
    (config, dtype, forced), (parts, k, columns), octets, loaded, scale_dtype = saved
    shard = Shard(tuple(map(Part._make, parts)), k, columns)
    state = {name: framework.reinterpret(*pair) for name, pair in octets.items()}
    device = framework.device(state["weight"])
    # A method forced on one machine may not exist on this one.
    forced = None if device.platform == "cpu" and forced != "framework" else forced
    spec = WeightSpec(framework, get_config(config), shard.n, len(columns), dtype, forced)
    projection = Projection(spec, shard, len(state["weight"]), device, "bias" in state, scale_dtype)
    if device.platform != "meta":
        projection.take_state(state, loaded)
    return projection
