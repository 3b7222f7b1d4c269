"""A model's modules and tensors, by the names that a checkpoint has for them."""

from collections.abc import Iterable, Iterator

from qlayers._framework.protocol import Models, Module, Tensor
from qlayers._layers.foreign import is_float_linear
from qlayers._layers.linear import LinearMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._layers.moe.tables import SAVED_TABLES
from qlayers._models.quantize import Place, check_module
from qlayers._weight.holder import omitting_weights


def check_model(layer_type: type[LinearMixin], model: Module, done: str) -> None:
    check_module(layer_type, model)
    if is_linear(layer_type, model):
        raise TypeError(
            f"a lone linear cannot be {done}; put it in a model, under its name in the checkpoint"
        )


def tensors_of(
    layer_type: type[LinearMixin], model: Module, without: Iterable[Module] = ()
) -> dict[str, Tensor]:
    """The state dict, less the weights of some of our layers: unpacking those would double their memory."""
    with omitting_weights(without):
        state = model.state_dict(keep_vars=True)
    return {name: t for name, t in state.items() if isinstance(t, layer_type._framework.tensor_type)}


def routing_tables(modules: Iterable[tuple[str, Module]]) -> Iterator[tuple[str, Tensor]]:
    """Those of each `FusedMoE`, under its own path. A file has one there if no module owns it."""
    for path, module in modules:
        for name in SAVED_TABLES if isinstance(module, MoEMixin) else ():
            if (table := getattr(module, name)) is not None:
                yield f"{path}.{name}", table


def walk(models: Models, parent: Module, prefix: str = "") -> Iterator[tuple[Place, Module]]:
    for name, child in models.children(parent):
        yield Place(prefix + name, parent, name), child
        yield from walk(models, child, f"{prefix}{name}.")


def is_linear(layer_type: type[LinearMixin], module: Module) -> bool:
    return isinstance(module, layer_type) or is_float_linear(layer_type._models, module)


def is_quantized(module: Module) -> bool:
    return isinstance(module, LinearMixin) and module.quant_config is not None
