"""A layer's `weight`: decoded floats. Paddle has no lazy tensors, so each reading makes them anew."""

import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import paddle
from paddle import Tensor
from paddle.device import is_current_stream_capturing
from paddle.utils import map_structure

from paddle_impl.graphs.calls import never_translated
from paddle_impl.graphs.ops import eager, python_op
from paddle_impl.memory.places import on_device_of
from paddle_impl.memory.views import reinterpret
from qlayers._weight.writing import FROZEN, write_floats

_LOST = (
    "a write to a view or an old reading of a quantized weight did not reach its layer; use weight.set_value"
)
_VIEWS = "__getitem__ chunk detach flatten reshape split squeeze t transpose unbind unsqueeze view".split()  # noqa: SIM905


class _View(Tensor):
    """It keeps the reading whose memory it shares, which can then pass a write on."""

    _reading: "WeightTensor"


class WeightTensor(_View):
    """The float `[K, N]` matrix that a layer multiplies by. Its own methods write to the layer.

    Initializers and `out=` write to its memory and leave no trace. So it is compared with what it was at
    each use of the layer, and once more when it is dropped.
    """

    _layer: Any
    _witness: "Witness"
    _as_read: Tensor

    @never_translated
    def set_value(self, value: Any) -> None:
        assign(self._layer, value)
        self._refresh(floats_of(self._layer))

    def copy_(self, other: Tensor, blocking: bool = True) -> Tensor:  # type: ignore[override]
        self.set_value(other)
        return self

    data = property(lambda self: self, set_value)

    @property
    def stop_gradient(self) -> bool:
        return True

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        if not stop:
            raise RuntimeError(FROZEN)

    def data_ptr(self) -> int:
        """The address of the codes, which a reload keeps."""
        return self._layer._weight._tensors["weight"].data_ptr()

    def get_tensor(self) -> Any:
        """What it returns points into the reading without keeping it."""
        self._witness.lent = self
        return super().get_tensor()

    def _refresh(self, floats: Tensor) -> None:
        if _differ(plain := Tensor.detach(self), floats):
            self._layer._framework.assign(plain, floats)
            self._witness.forget()
        self._as_read = floats

    @never_translated
    def _pass_on(self) -> None:
        if is_current_stream_capturing() or not _differ(plain := Tensor.detach(self), self._as_read):
            return
        layer, before, self._as_read = self._layer, self._as_read, self._layer._framework.copy(plain)
        self._witness.forget()
        if _differ(before, floats_of(layer)):
            raise RuntimeError(_LOST)
        self.set_value(self._as_read)

    def __del__(self) -> None:
        if "_layer" in vars(self) and not sys.is_finalizing():
            try:
                with nullcontext() if paddle.in_dynamic_mode() else eager():
                    self._pass_on()
            except Exception as error:  # Its traceback would keep this tensor.
                self._witness.error = error.with_traceback(None)


def _differ(first: Tensor, second: Tensor) -> bool:
    """In any bit. It waits for the device."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    words = paddle.int32 if first.shape[-1] * first.element_size() % 4 == 0 else paddle.uint8
    with on_device_of(first):
        return bool((reinterpret(first, words) != reinterpret(second, words)).any())


def _writing_back(name: str) -> Callable[..., Any]:
    def method(self: WeightTensor, *arguments: Any, **options: Any) -> Tensor:
        getattr(values := floats_of(self._layer), name)(*arguments, **options)
        return self.copy_(values)

    return method


def _keeping_reading(make: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: _View, *arguments: Any, **options: Any) -> Any:
        def keep(result: Tensor) -> Tensor:
            if not (
                isinstance(result, Tensor) and result.stop_gradient and result._is_shared_buffer_with(self)
            ):
                return result
            result._share_underline_tensor_to(view := _View())
            view._reading = vars(self).get("_reading", self)
            return view

        return map_structure(keep, make(self, *arguments, **options))

    return method


for _name in dir(Tensor):
    if _name == "__setitem__" or (_name[-1] == "_" and _name[0] != "_" and _name != "copy_"):
        setattr(WeightTensor, _name, _writing_back(_name))
for _name in _VIEWS:
    setattr(_View, _name, _keeping_reading(getattr(Tensor, _name)))
for _name in "T", "mT", "data":
    setattr(_View, _name, property(_keeping_reading(getattr(Tensor, _name).__get__)))


class Witness:
    """Counts the in-place ops on other views of a layer's decoded floats, and keeps none of their memory."""

    def __init__(self) -> None:
        self._tensor: Any = None
        self._seen = 0
        self.error: Exception | None = None  # of a write whose reading was dropped
        self.lent: WeightTensor | None = None  # kept until the layer's next use

    def watched(self, floats: Tensor) -> Tensor:
        if self._tensor is None:
            self._tensor = floats.view(floats.shape)
        floats._share_buffer_to(self._tensor)
        view = self._tensor.view(floats.shape)  # Views share their count.
        self._tensor._clear_data()
        self.forget()
        return view

    def forget(self) -> None:
        self._seen = self._tensor.inplace_version

    def check(self, weight: Any) -> None:
        if (reading := _held_reading(weight)) is not None:
            self.lent = None
            reading._pass_on()
        error = self.error or (RuntimeError(_LOST) if self._seen != self._tensor.inplace_version else None)
        if error:
            self.error = None
            self.forget()
            raise error


def _held_reading(weight: Any) -> WeightTensor | None:
    return vars(weight).get("_parameter", lambda: None)()


@never_translated
def floats_of(layer: Any) -> Tensor:
    return layer._current_weight()._dequantize(layer._input_dtype).contiguous()


@never_translated
def read(layer: Any) -> Any:
    """While a reading is held, later ones refresh it, so that `is` still tells which weights are tied."""
    if not paddle.in_dynamic_mode():  # A constant would not follow a reload.
        spec = [layer.in_features, layer.out_features], getattr(paddle, layer._input_dtype)
        return python_op(lambda _: [floats_of(layer)], [paddle.zeros([1])], [spec])[0]
    floats, tensor = floats_of(layer), _held_reading(layer._weight)
    if is_current_stream_capturing():  # Nothing can be compared, and the graph must decode anew.
        return floats
    if tensor is not None and tensor.dtype == floats.dtype and tensor.place._equals(floats.place):
        tensor._refresh(floats)
        return tensor
    witness = vars(layer._weight).setdefault("_witness", Witness())
    witness.watched(floats)._share_underline_tensor_to(tensor := WeightTensor())
    tensor._as_read, tensor._witness, tensor._layer = layer._framework.copy(floats), witness, layer
    layer._weight._parameter = weakref.ref(tensor)
    return tensor


@never_translated
def assign(layer: Any, values: Any) -> None:
    values = Tensor.view(values, values.shape) if isinstance(values, Tensor) else paddle.to_tensor(values)
    write_floats(layer._weight, floats_of(layer), values, [layer])
