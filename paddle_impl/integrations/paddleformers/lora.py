"""Importing this lets `LoRAModel` put adapters on our linears."""

import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any

from paddle import Tensor, nn
from paddleformers.peft import LoRAModel
from paddleformers.peft.lora.lora_layers import LoRALinear

from paddle_impl.integrations.wrapping import wrap
from paddle_impl.layers import Frozen, Linear

# What a `LoRALinear` has besides a linear layer's own attributes.
_ADAPTER = "r", "lora_alpha", "lora_dropout", "lora_A", "lora_B", "scaling", "merged", "disable_lora"


class QuantizedLoRALinear(Linear, LoRALinear):
    """Its adapter has the names that it would have in a float model, so a saved one suits either."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        y = super().forward(x)
        return y if self.disable_lora else y + self.lora_dropout(x) @ self.lora_A @ self.lora_B * self.scaling

    def merge(self) -> None:
        warnings.warn(
            "adapters on quantized layers stay apart, since rounding the sum would lose much of them. "
            "To merge them, load them onto the float model",
            stacklevel=3,
        )


def add_adapter(original: Callable[..., None], wrapper: Any, model: Any, path: str, config: Any) -> None:
    """In the place of `LoRAModel._find_and_replace_module`, which makes the adapter for a float stand-in."""
    layer = reduce(getattr, path.split("."), model)
    if not isinstance(layer, Frozen):
        return original(wrapper, model, path, config)
    if type(layer) is not Linear:
        raise NotImplementedError(
            f"{path} is a {type(layer).__name__} of qlayers, and only its plain Linear takes an adapter; "
            "leave it out of target_modules, or skip it when quantizing"
        )
    holder = nn.LayerDict({"floats": nn.Linear(layer.in_features, layer.out_features, bias_attr=False)})
    original(wrapper, holder, "floats", config)
    layer.__class__ = QuantizedLoRALinear
    for name in _ADAPTER:
        setattr(layer, name, getattr(holder["floats"], name))


def remove_adapter(original: Callable[..., None], wrapper: Any, path: str) -> None:
    """It usually follows `merge`, and would then drop what was trained."""
    if isinstance(reduce(getattr, path.split("."), wrapper.model), Frozen):
        raise NotImplementedError(f"{path} is quantized, so its adapter stays; disable_lora switches it off")
    original(wrapper, path)


wrap(LoRAModel, "_find_and_replace_module", add_adapter)
wrap(LoRAModel, "_find_and_restore_module", remove_adapter)
