"""A layer's `weight`: decoded floats. Paddle has no lazy tensors, so each reading makes them anew."""

import weakref
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_impl.graphs.ops import eager
from qlayers._weight.writing import write_floats


class WeightTensor(Tensor):
    """The float `[K, N]` matrix that a layer multiplies by. Its own methods write to the layer."""

    _layer: Any

    def set_value(self, value: Any) -> None:
        assign(self._layer, value)
        floats_of(self._layer)._share_buffer_to(self)

    def copy_(self, other: Tensor, blocking: bool = True) -> Tensor:  # type: ignore[override]
        self.set_value(other)
        return self

    def detach(self) -> Tensor:
        return self

    data = property(detach, set_value)

    def data_ptr(self) -> int:
        """The address of the codes, which a reload keeps."""
        return self._layer._weight._tensors["weight"].data_ptr()


def _writing_back(name: str) -> Callable[..., Any]:
    def method(self: WeightTensor, *arguments: Any, **options: Any) -> Tensor:
        getattr(values := floats_of(self._layer), name)(*arguments, **options)
        return self.copy_(values)

    return method


for _name in dir(Tensor):
    if _name == "__setitem__" or (_name[-1] == "_" and _name[0] != "_" and _name != "copy_"):
        setattr(WeightTensor, _name, _writing_back(_name))


class Witness:
    """Counts the in-place ops on views of a layer's decoded floats, though it keeps none of their memory."""

    def __init__(self) -> None:
        self._tensor: Any = None
        self._seen = 0

    def watched(self, floats: Tensor) -> Tensor:
        if self._tensor is None:
            self._tensor = floats.view(floats.shape)
        floats._share_buffer_to(self._tensor)
        view = self._tensor.view(floats.shape)  # Views share their count.
        self._tensor._clear_data()
        self._seen = self._tensor.inplace_version
        return view

    def check(self) -> None:
        seen, self._seen = self._seen, self._tensor.inplace_version
        if seen != self._seen:
            raise RuntimeError(
                "a write to a view of a quantized weight did not reach its layer; use weight.set_value"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def floats_of(layer: Any) -> Tensor:
    return layer._current_weight()._dequantize(layer._input_dtype).contiguous()


def read(layer: Any) -> WeightTensor:
    """While a reading is held, later ones refresh it, so that `is` still tells which weights are tied."""
    with eager():
        floats, tensor = floats_of(layer), vars(layer._weight).get("_parameter", lambda: None)()
        if tensor is None or tensor.dtype != floats.dtype:
            tensor = WeightTensor()
        witness = vars(layer)["_witness"] = layer._witness or Witness()
        witness.watched(floats)._share_underline_tensor_to(tensor)
    tensor._layer, layer._weight._parameter = layer, weakref.ref(tensor)
    return tensor


def assign(layer: Any, values: Any) -> None:
    values = values.view(values.shape) if isinstance(values, Tensor) else paddle.to_tensor(values)
    write_floats(layer._weight, floats_of(layer), values, [layer])
