"""`FusedMoE` as a torch module."""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from qlayers._engines.engine import Engine
from qlayers._layers.moe.layer import MoEMixin
from qlayers._layers.moe.tables import TABLES
from qlayers._ops.steps import Mixture, Router
from torch_impl.graphs.moe import traced_mix, traced_route
from torch_impl.layers import Loadable
from torch_impl.weight import WeightTensor, traced_operands


class FusedMoE(MoEMixin[Tensor], Loadable):
    __doc__ = MoEMixin.__doc__

    def __setattr__(self, name: str, value: Any) -> None:
        _watch_registrations()
        super().__setattr__(name, value)
        if name in TABLES:
            for module in [module for module, layers in _layers_in.items() if self in layers]:
                _find_owners([self], module)

    def _traced(self, stem: str) -> Any:
        return traced_operands(self._parameters[f"{stem}weight"], self._sharded[stem].weight)

    def _route(self, engine: Engine, router: Router, *operands: Any) -> tuple[Tensor, Tensor]:
        if is_compiling():
            return traced_route(self._traced("w13_"), router, *operands)
        return super()._route(engine, router, *operands)

    def _mix(self, mixture: Mixture, *operands: Any) -> Tensor:
        if is_compiling():
            stacks = [self._traced(stem) for stem in self._sharded]
            return traced_mix(stacks, self._mix_is_recorded(mixture, *operands), mixture, *operands)
        return super()._mix(mixture, *operands)


class FusedExperts(FusedMoE):
    """Stands in for transformers' fused experts, and is called as they are."""

    def _presented(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Its parameters are counted and cast as the float module's are, so its scales are left empty."""
        for stem, weight in self._weights().items():
            for name in weight._specs().keys() - {"weight", "bias"}:
                tensors[stem + name] = self._stand_in(stem + name, "uint8")
            tensors[f"{stem}weight"] = WeightTensor.of(self, weight, self._registered.get(f"{stem}weight"))
        return tensors

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """Llama 4 makes no choices: it gives every token to each expert in turn, already weighted."""
        if top_k_index is None:
            rows, device = len(hidden_states), hidden_states.device
            top_k_index = torch.arange(rows, device=device)[:, None] // max(rows // self.num_experts, 1)
            top_k_weights = torch.ones(rows, 1, device=device)
        return super().forward(hidden_states, topk_ids=top_k_index, topk_weights=top_k_weights)


# torch replaces a buffer when it casts or moves it, and any tensor under `assign=True`. So a layer must know
# which module owns a routing table. It cannot see its parents, and learns of them as it is put into them.
_layers_in = WeakIdKeyDictionary()  # For each module, a WeakSet of the layers anywhere inside it.


@cache
def _watch_registrations() -> None:
    """These hooks are global, so only a process that has a `FusedMoE` gets them."""
    nn.modules.module.register_module_module_registration_hook(_on_child)
    nn.modules.module.register_module_parameter_registration_hook(_on_tensor)
    nn.modules.module.register_module_buffer_registration_hook(_on_tensor)


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or is_compiling():  # Slicing a ModuleList makes a module, and must not break a graph.
        return
    _find_owners(_layers_in.get(parent, ()), child)
    if arrivals := [child] if isinstance(child, FusedMoE) else _layers_in.get(child):
        _layers_in.setdefault(parent, WeakSet()).update(arrivals)
        _find_owners(arrivals, parent)


def _on_tensor(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    for layer in () if is_compiling() else _layers_in.get(module, ()):
        layer._follow_owner(module, [(name, tensor)])


def _find_owners(layers: Iterable[FusedMoE], root: nn.Module) -> None:
    for layer in layers:
        for module in root.modules() if layer._unowned_tables() else ():
            layer._follow_owner(module, [*module._parameters.items(), *module._buffers.items()])
