"""A model's modules and tensors, by the names that a checkpoint has for them."""

from collections.abc import Iterable, Iterator

from qlayers._framework.protocol import Models, Module, Tensor
from qlayers._layers.linear import LinearMixin
from qlayers._models.quantize import Place, check_module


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


def is_quantized(module: Module) -> bool:
    return isinstance(module, LinearMixin) and module.quant_config is not None
