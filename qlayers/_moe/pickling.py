"""A `Projection` as a pickle: in the plain layout, which opens on any device."""

from typing import Any

from qlayers._config import get_config
from qlayers._framework import Framework
from qlayers._moe.projection import Projection
from qlayers._parallel.sharding import Part, Shard
from qlayers._recipe import Recipe
from qlayers._stamp import STAMP

PICKLE_VERSION = 1  # also covers the attributes of the layer around it


def reduced(projection: Projection) -> tuple[Any, ...]:
    if any(stage.pieces for stage in projection.stages):
        raise RuntimeError("experts that are half loaded cannot be copied; finish loading them first")
    framework, recipe, (parts, k, columns) = projection.framework, projection.recipe, projection.shard
    state = {name: tensor for name, tensor in projection.state().items() if name != STAMP}
    return _unpickle, (
        PICKLE_VERSION,
        framework,
        (recipe.config and recipe.config.to_dict(), recipe.dtype, recipe.forced),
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
    recipe = Recipe(framework, get_config(config), shard.n, len(columns), dtype, forced)
    projection = Projection(recipe, shard, len(state["weight"]), device, "bias" in state, scale_dtype)
    if device.platform != "meta":
        projection.take_state(state, loaded)
    return projection
