"""Walks and changes torch models."""

import sys
from collections.abc import Iterable, Mapping
from importlib import import_module

from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.nn.utils.parametrize import is_parametrized

from qlayers._framework.protocol import FileNames, ForeignLinear
from torch_impl.inference import generate
from torch_impl.integrations.unstacked import unstacked

_LINEARS = {
    "torch.nn.modules.linear.Linear": ForeignLinear(),
    "transformers.pytorch_utils.Conv1D": ForeignLinear(transposed=True),
    "transformers.models.falcon.modeling_falcon.FalconLinear": ForeignLinear(),
}


class TorchModels:
    module_type: type = nn.Module
    linear_type: type = nn.Linear
    linears: Mapping[str, ForeignLinear] = _LINEARS
    generate = staticmethod(generate)
    unstacked = staticmethod(unstacked)

    def children(self, module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
        return [(name, child) for name, child in module._modules.items() if child is not None]

    def own_tensors(self, module: nn.Module) -> Iterable[Tensor]:
        return [*module.parameters(recurse=False), *module.buffers(recurse=False)]

    def address(self, tensor: Tensor) -> int:
        # Views that differ give the same offset on the meta device, and the same address in a stand-in.
        if tensor.is_sparse or tensor.is_meta or nn.parameter.is_lazy(tensor):
            return 0
        return tensor.data_ptr() if any(tensor.stride()) or tensor.numel() == 1 else 0

    def obstacle(self, linear: nn.Module) -> str | None:
        if linear._forward_hooks or linear._forward_pre_hooks or is_parametrized(linear):
            return "it has hooks or parametrizations"
        return None

    def is_hooked(self, module: nn.Module) -> bool:
        return bool(
            self.obstacle(module)
            or module._backward_hooks
            or module._backward_pre_hooks
            or all_modules._global_forward_hooks
            or all_modules._global_forward_pre_hooks
            or all_modules._global_backward_hooks
            or all_modules._global_backward_pre_hooks
        )

    def is_compiled(self, module: nn.Module) -> bool:
        return False

    def child(self, parent: nn.Module, name: str) -> nn.Module | None:
        return parent._modules[name]

    def replace(self, parent: nn.Module, name: str, layer: nn.Module) -> None:
        parent._modules[name] = layer
        if name == "base_layer":  # peft has noted which way round the weight was.
            for module in (module for module in parent.modules() if hasattr(module, "fan_in_fan_out")):
                vars(module)["fan_in_fan_out"] = False

    def finish(self, model: nn.Module, is_loaded: bool = False) -> None:
        join_libraries()
        if is_loaded and _uses_transformers_5():
            import_module("torch_impl.integrations.transformers.stored_load").mark_initialized(model)

    def file_names(self, model: nn.Module) -> FileNames | None:
        if not (_uses_transformers_5() and isinstance(model, sys.modules["transformers"].PreTrainedModel)):
            return None
        return import_module("torch_impl.integrations.transformers.names").TransformersNames(model)


def join_libraries() -> None:
    """Teaches those that are in use to save our layers. They treat a model without any as before."""
    if _uses_transformers_5():
        import_module("torch_impl.integrations.transformers")
    if sys.modules.get("diffusers.models.modeling_utils"):
        import_module("torch_impl.integrations.diffusers")


def _uses_transformers_5() -> bool:
    """Or a later one. This imports nothing."""
    if not sys.modules.get("transformers.modeling_utils"):
        return False
    return int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5
