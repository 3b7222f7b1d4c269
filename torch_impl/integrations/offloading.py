"""accelerate moves and offloads a module tensor by tensor. A layer of ours moves and loads whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.hooks import AlignDevicesHook


def take_over(layer: Any, attached: Any) -> None:
    """Called once accelerate has attached a hook, which has put its own tensors among the parameters."""
    layer._register_weight()
    for hook in getattr(attached, "hooks", [attached]):
        if type(hook) is AlignDevicesHook and hook.offload:
            hook.__class__ = _OffloadingHook
            hook.offload_layer(layer)
        elif isinstance(hook, AlignDevicesHook) and not hook.offload and hook.execution_device is not None:
            layer._apply(lambda tensor, device=hook.execution_device: tensor.to(device), recurse=False)


class _OffloadingHook(AlignDevicesHook):
    """Between calls the layer is on the meta device, and its state dict is in the hook's map."""

    def offload_layer(self, layer: Any) -> None:
        layer.to_empty(device="meta", recurse=False)

    def _onload_layer(self, layer: Any, device: Any) -> None:
        names: dict[str, Any] = {}
        layer._save_to_state_dict(names, "", True)
        state, errors = {name: self.weights_map[name] for name in names}, []  # type: ignore[var-annotated]
        layer.to_empty(device=device, recurse=False)
        layer._load_from_state_dict(state, "", {}, False, [], [], errors)
        if errors:
            raise RuntimeError(f"an offloaded quantized layer could not be loaded: {errors[0]}")

    @contextmanager
    def _leaving_parameters(self) -> Iterator[None]:
        self.offload = False
        try:
            yield
        finally:
            self.offload = True

    def pre_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        self._onload_layer(module, "cpu" if self.execution_device is None else self.execution_device)
        with self._leaving_parameters():
            return super().pre_forward(module, *args, **kwargs)

    def post_forward(self, module: Any, output: Any) -> Any:
        self.offload_layer(module)
        with self._leaving_parameters():
            return super().post_forward(module, output)

    def detach_hook(self, module: Any) -> Any:
        if (device := next(iter(self.original_devices.values()))).type != "meta":
            self._onload_layer(module, device)
        return module
