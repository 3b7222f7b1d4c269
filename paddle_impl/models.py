"""Walks and changes Paddle models."""

import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from paddle import Tensor, nn
from paddle.jit.dy2static.program_translator import ASTStaticFunction, StaticFunction

from paddle_impl.inference import generate
from qlayers._framework.protocol import FileNames, ForeignLinear


def join_paddleformers(part: str) -> None:
    """Wraps some of its methods, if it is in use. They treat a model with no layer of ours as before."""
    if "paddleformers.transformers.model_utils" in sys.modules:
        import_module(f"paddle_impl.integrations.paddleformers.{part}")


def _from_fleet(*arguments: Any) -> nn.Layer:
    return import_module("paddle_impl.integrations.fleet").from_fleet(*arguments)


_FLEET = "paddle.distributed.fleet.layers.mpu.mp_layers"
_LINEARS = {
    "paddle.nn.layer.common.Linear": ForeignLinear(),
    f"{_FLEET}.ColumnParallelLinear": ForeignLinear(ranks="world_size", to_parallel=_from_fleet),
    f"{_FLEET}.RowParallelLinear": ForeignLinear(ranks="world_size", to_parallel=_from_fleet),
}


class PaddleModels:
    module_type: type = nn.Layer
    linear_type: type = nn.Linear
    linears: Mapping[str, ForeignLinear] = _LINEARS
    generate = staticmethod(generate)

    def children(self, module: nn.Layer) -> Iterable[tuple[str, nn.Layer]]:
        return [(name, child) for name, child in module._sub_layers.items() if child is not None]

    def own_tensors(self, module: nn.Layer) -> Iterable[Tensor]:
        return [*module.parameters(include_sublayers=False), *module.buffers(include_sublayers=False)]

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr() if tensor._is_initialized() else 0

    def obstacle(self, linear: nn.Layer) -> str | None:
        if linear._forward_post_hooks or linear._forward_pre_hooks:
            return "it has hooks"
        return None

    def is_hooked(self, module: nn.Layer) -> bool:
        return self.obstacle(module) is not None

    def is_compiled(self, module: nn.Layer) -> bool:
        return isinstance(module.forward, StaticFunction)

    def child(self, parent: nn.Layer, name: str) -> nn.Layer | None:
        return parent._sub_layers[name]

    def unstacked(self, experts: nn.Layer, parts: object = None) -> None:
        return None

    def replace(self, parent: nn.Layer, name: str, layer: nn.Layer) -> None:
        parent._sub_layers[name] = layer

    def finish(self, model: nn.Layer, is_loaded: bool = False) -> None:
        join_paddleformers("lora")
        for layer in model.sublayers(include_self=True):
            if isinstance(layer.forward, ASTStaticFunction):  # The other kind checks its layers at each call.
                layer.forward.program_cache.clear()  # What it has traced holds the old ones.

    def file_names(self, model: nn.Layer) -> FileNames | None:
        if not hasattr(type(model), "_gen_aoa_config"):
            return None
        return import_module("paddle_impl.integrations.paddleformers.names").FormersNames(model)
