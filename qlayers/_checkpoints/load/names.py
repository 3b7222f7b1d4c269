"""Finds a model's layers and tensors, by the names that a checkpoint has for them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from qlayers._framework.protocol import Models, Module, Tensor
from qlayers._layers.linear import LinearMixin
from qlayers._models.quantize import Place, check_module

# By the last names in a fused layer's path, what stands there in the paths of its parts.
PackedModules = Mapping[str, Sequence[str]]
_PACKED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_gate_proj": ("gate_proj", "up_proj"),  # FastDeploy's name, though gate comes first there too
}


class FusedNames:
    def __init__(self, model: Module, given: PackedModules | None, paths: Iterable[str]) -> None:
        self._asked = {**(getattr(model, "packed_modules_mapping", None) or {}), **(given or {})}
        for key, names in self._asked.items():
            if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in (key, *names)):
                raise TypeError(f"packed_modules_mapping[{key!r}] must be a list of names, got {names!r}")
        self._paths = set(paths)

    def candidates(self, path: str, ids: Sequence[Any]) -> list[list[str]]:
        """The ways to store a layer with these parts, best first: one path for all parts, or one for each."""
        own = [[path], [f"{path}.{id}" for id in ids]] if ids[1:] else [[path]]
        steps = path.split(".")
        for start in range(len(steps)):
            key = ".".join(steps[start:])
            if names := self._asked.get(key, _PACKED.get(key)):
                paths = [path.removesuffix(key) + name for name in names]
                if len(names) in (1, len(ids)) and not self._paths.intersection(paths) - {path}:
                    return [paths, *own]
                if key in self._asked:
                    raise ValueError(
                        f"packed_modules_mapping gives {list(names)} for {path}, which needs one name or "
                        f"{len(ids)}, none of them that of another layer"
                    )
        return own


def check_model(layer_type: type[LinearMixin], model: Module, done: str) -> None:
    check_module(layer_type, model)
    if isinstance(model, (layer_type._models.linear_type, layer_type)):
        raise TypeError(
            f"a lone linear cannot be {done}; put it in a model, under its name in the checkpoint"
        )


def tensors_of(
    layer_type: type[LinearMixin], model: Module, without: Iterable[Module] = ()
) -> dict[str, Tensor]:
    """The state dict, less the weights of some of our layers: unpacking those would double their memory."""
    hidden = {id(layer): layer.__dict__ for layer in without}.values()
    for attributes in hidden:
        attributes["_weight_state"] = dict
    try:
        state = model.state_dict(keep_vars=True)
    finally:
        for attributes in hidden:
            del attributes["_weight_state"]
    return {name: t for name, t in state.items() if isinstance(t, layer_type._framework.tensor_type)}


def walk(models: Models, parent: Module, prefix: str = "") -> Iterator[tuple[Place, Module]]:
    for name, child in models.children(parent):
        yield Place(prefix + name, parent, name), child
        yield from walk(models, child, f"{prefix}{name}.")
