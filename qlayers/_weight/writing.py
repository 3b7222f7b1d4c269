"""Writing floats to a quantized weight, as libraries do when they merge an adapter."""

import warnings
from collections.abc import Collection

import numpy as np

from qlayers._framework.host import to_array
from qlayers._framework.protocol import Framework, Module, Tensor, check_shape, check_tensor
from qlayers._weight.quantize import quantize
from qlayers._weight.weight import QuantizedWeight, build_weight
from shared_kernels.formats import FLOAT_DTYPES

FROZEN = (
    "a quantized layer's weight is frozen, so it cannot take gradients. Train an adapter beside it or a "
    ".clone() of it, or name the layer in `skip`"
)
_NAME = "the new value of a quantized weight"


def is_built_empty(layer: Module) -> bool:
    """Such a layer may hold only a shard, which cannot be quantized as the whole weight would be."""
    return hasattr(layer, "process_weights_after_loading")


def check_floats(framework: Framework, values: Tensor) -> None:
    """Codes from a state dict would otherwise pass for values."""
    check_tensor(framework, values, _NAME, [*FLOAT_DTYPES, "float64"])


def _undoes_last_write(weight: QuantizedWeight[Tensor], change: Tensor) -> bool:
    """Judged by the first row, which is all that is kept."""
    row = to_array(weight._framework, change[0]).copy()
    last, vars(weight)["_last_change"] = vars(weight).get("_last_change", row), row
    return bool(np.linalg.norm(row + last) < 0.5 * np.linalg.norm(row))


def _holds_exactly(weight: QuantizedWeight[Tensor], floats: Tensor) -> bool:
    held = weight._dequantize(weight._spec.dtype)
    return np.array_equal(to_array(weight._framework, held), to_array(weight._framework, floats))


def write_floats(
    weight: QuantizedWeight[Tensor], old: Tensor, new: Tensor, layers: Collection[Module]
) -> None:
    """Quantizes `new` in place of `old`, which is what the weight read as. The layers that hold it follow."""
    framework, device = weight._framework, weight._device
    check_floats(framework, new)
    check_shape(new, _NAME, old.shape)
    old = framework.copy(framework.copy(old, device, framework.dtype(new)), dtype="float32")
    change = framework.copy(new, device, "float32") - old
    if framework.all_finite(change) and not float(change.abs().max()):
        return  # Quantizing the same values again could change them, as those of a calibrated weight.
    if weight._spec.experts or any(map(is_built_empty, layers)):
        raise RuntimeError("this quantized layer takes new values only from its loaders or a state dict")
    floats = framework.copy(new, device, weight._spec.dtype)
    fresh = quantize(framework, floats, weight.config, _NAME, weight._spec.forced)
    if fresh._specs() == weight._specs():
        weight._load(fresh.state_dict())
    else:  # Act-order, or scales of another dtype, belonged to the old values.
        weight._become(build_weight(fresh._spec._replace(invariant=weight._is_invariant), fresh.state_dict()))
    for layer in list(layers):
        layer._register_weight()
    if _undoes_last_write(weight, change) and not _holds_exactly(weight, floats):
        warnings.warn(
            "undoing a write, as unmerging an adapter does, rounds a quantized weight once more and does not "
            "bring back its old values. Keep the adapter apart, or load the weight again",
            stacklevel=2,
        )
    elif float(((weight.dequantize() - old) * change).sum()) < 0.5 * float((change * change).sum()):
        warnings.warn(
            "most of a change to a quantized weight was smaller than its steps, and was rounded away. "
            "To merge an adapter, merge it into the float model and quantize that",
            stacklevel=2,
        )
