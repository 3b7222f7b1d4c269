"""A layer's `weight`: a tensor that reads as floats, and holds codes."""

import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from math import prod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qlayers._framework.modes import follow_autocast
from qlayers._weight.weight import QuantizedWeight, _unpickle
from qlayers._weight.writing import FROZEN, check_floats, is_built_empty, write_floats
from torch_impl.graphs.linear import Operands
from torch_impl.graphs.ops import FRAMEWORK
from torch_impl.inference import MATMULS
from torch_impl.modes import TorchModes

_MODES, _aten = TorchModes(), torch.ops.aten
_MOST_OPERANDS = 8
_NO_MEMORY = "a quantized weight has no floats in memory to share, save or offload; its .clone() has"
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # torch 2.6 lacks it.


class WeightTensor(Tensor):
    """The float `[N, K]` matrix that a quantized weight stands for, or a view of some of it.

    A product with all of it takes the kernels, and any other op gets the decoded values. A write
    quantizes them again. Views are of this class too, so that a write through one is not lost.
    """

    _held: Any  # the QuantizedWeight
    _whole_dtype: torch.dtype  # which a view may not have
    _layers: "weakref.WeakSet[Any]"  # those that hold the weight, which follow a write
    _aliases: dict[int, Tensor]  # the operands that were last handed out
    _is_hf_initialized = True  # as its layer is

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate makes a parameter by calling the class of the one that it replaces."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def over(cls, held: Any, dtype: torch.dtype, device: torch.device, part: Tensor | None = None) -> Self:
        """`part` has the shape and strides of a view."""
        with torch.inference_mode(False):
            part = _outline(held, dtype) if part is None else part
            tensor: Any = Tensor._make_wrapper_subclass(
                cls, part.shape, part.stride(), part.storage_offset(), dtype=part.dtype, device=device
            )
        vars(tensor).update(_held=held, _whole_dtype=dtype, _layers=weakref.WeakSet(), _aliases={})
        return tensor

    @classmethod
    def of(cls, layer: Any, weight: Any, own: Any) -> "WeightTensor":
        """A layer's parameter for this weight. Layers that share a weight and a dtype share it too."""
        kind = getattr(torch, layer._input_dtype), weight._tensors["weight"].device
        shared = vars(weight).get("_parameter", lambda: None)()
        for tensor in (shared, own):
            if isinstance(tensor, cls) and tensor._held is weight and (tensor.dtype, tensor.device) == kind:
                break
        else:
            tensor = cls.over(weight, *kind)
            vars(tensor)["_is_param"], weight._parameter = True, weakref.ref(tensor)
        if tensor is not own and isinstance(own, cls):
            own._layers.discard(layer)
        tensor._layers.add(layer)
        return tensor

    def _is_whole(self) -> bool:
        return (self.shape, self.dtype) == (_shape(self._held), self._whole_dtype) and self.is_contiguous()

    def _within(self, whole: Tensor) -> Tensor:
        """The same view of another tensor."""
        return whole.view(-1).view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def _decode_whole(self) -> Tensor:
        held, dtype = self._held, FRAMEWORK.dtype_name(self._whole_dtype)
        if not held._spec.experts:
            return held._dequantize(dtype).to(self.device).contiguous()
        return torch.stack([held._dequantize(dtype, e) for e in range(held._spec.experts)]).to(self.device)

    def _decode(self) -> Tensor:
        return self._outline() if self.is_meta else self._within(self._decode_whole())

    def _outline(self) -> Tensor:
        return self._within(_outline(self._held, self._whole_dtype))

    def _times(self, x: Any, bias: Tensor | None) -> Tensor | None:
        """`x @ self.T + bias` on the kernels, unless the operands are not theirs."""
        held, dtype = self._held, FRAMEWORK.dtype(self)
        if self.is_meta or self.ndim != 2 or not self._is_whole() or isinstance(x, WeightTensor):
            return None
        if _MODES.any():
            dtype, (x, bias) = follow_autocast(FRAMEWORK, _MODES, dtype, x, bias)
            held = _MODES.traceable(traced_operands(self, held))
        fits = FRAMEWORK.dtype(x) == dtype and (bias is None or bias.shape == self.shape[:1])
        return held._linear(x, bias) if fits else None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, product = kwargs or {}, None
        with torch._C.DisableTorchFunctionSubclass():
            if func is nn.functional.linear:
                given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
                if isinstance(given["weight"], cls):
                    product = given["weight"]._times(given["input"], given.get("bias"))
            elif func in MATMULS and not kwargs and isinstance(args[1], cls) and args[1].ndim == 2:
                product = cls._times(args[1].T, args[0], None)  # type: ignore[arg-type]
            return func(*args, **kwargs) if product is None else product

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # as under `inference_mode`
            return result
        if func.is_view:
            return tree_map_only(Tensor, first._view, func(first._outline(), *args[1:], **kwargs))
        if func is _aten._to_copy.default and first._moves_whole(**kwargs):
            return cls.over(first._held.to(kwargs["device"]), first.dtype, kwargs["device"])
        if func is _aten.record_stream.default:
            for tensor in first._held._operands:
                tensor.record_stream(args[1])
            return None
        if func._schema.is_mutable:
            return _run_and_write_back(func, args, kwargs)
        args, kwargs = tree_map_only(cls, cls._decode, (args, kwargs))
        return func(*args, **kwargs)

    def _view(self, part: Tensor) -> Self:
        view = self.over(self._held, self._whole_dtype, self.device, part)
        view._layers = self._layers
        return view

    def _moves_whole(
        self, device: Any = None, dtype: Any = None, memory_format: Any = None, **_: Any
    ) -> bool:
        """Whether a copy only changes the device, so that the codes can travel in place of floats."""
        is_move = device not in (None, self.device) and dtype in (None, self.dtype)
        is_move &= memory_format != torch.contiguous_format  # That asks for memory to read.
        return is_move and self._is_whole() and isinstance(self._held, QuantizedWeight)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Any) -> None:
        """Takes the values' device and dtype too, as libraries cast and offload parameters in this way."""
        layers, held = list(self._layers), self._held
        names = [name for layer in layers for name, tensor in layer._registered.items() if tensor is self]
        if not names:
            raise RuntimeError("a view of a quantized layer's weight cannot be given other data")
        is_codes = isinstance(values, WeightTensor) and values._is_whole() and values.shape == self.shape
        if is_codes and values._held is not held and not any(map(is_built_empty, layers)):
            for layer in layers:
                layer._weight = values._held
        elif not (is_codes and values._held is held):
            write_floats(held, self._decode(), values, layers)
        for layer in layers:
            layer._convert_to(FRAMEWORK.device(values), FRAMEWORK.dtype(values))
        # The layers have a new parameter by now, but the caller goes on using this one.
        fresh = layers[0]._registered[names[0]]
        if fresh is not self and fresh.is_meta == self.is_meta:
            Tensor.data.__set__(self, fresh)  # type: ignore[attr-defined]
            vars(self).update(vars(fresh), _aliases={})  # The old ones would keep their memory.
            self._held._parameter = weakref.ref(self)
            for layer in layers:
                layer._register_weight()

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise RuntimeError(FROZEN)
        return self

    def data_ptr(self) -> int:
        """The address of the codes, which a reload keeps. There are no floats to read at it."""
        return self._held._tensors["weight"].data_ptr()

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory behind it, apart from tensors that its layer has as parameters of their own."""
        listed = {id(tensor) for layer in self._layers for tensor in layer._parameters.values()}
        held = sum(t.nbytes for t in self._held._tensors.values() if id(t) not in listed)
        return held * self.numel() // prod(_shape(self._held))

    def element_size(self) -> Any:
        """A fraction, so that `numel() * element_size()` still measures a model's memory."""
        return self.nbytes / max(self.numel(), 1)

    def share_memory_(self) -> Self:
        for tensor in self._held._operands:
            tensor.share_memory_()
        return self

    def pin_memory(self, device: Any = None) -> Self:
        """A move packs the codes anew, so there is nothing to pin. Floats would take far more memory."""
        return self

    def is_pinned(self, device: Any = None) -> bool:
        return False

    def is_shared(self) -> bool:
        return self._held._operands[0].is_shared()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self._decode().numpy(force=force)
        array.flags.writeable = False  # A write to it would be lost.
        return array

    def tolist(self) -> Any:
        return self._decode().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightTensor({self._decode()})"

    def _refuse(self, *arguments: Any, **options: Any) -> Any:
        raise RuntimeError(_NO_MEMORY)

    # These go around torch's ops, straight to the memory.
    apply_ = map_ = storage = __dlpack__ = _refuse
    __dlpack_c_exchange_api__: Any = None

    def __format__(self, spec: str) -> str:
        return format(self._decode(), spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A parameter keeps its codes, so that an exported program stays small."""
        if not isinstance(self, nn.Parameter):
            return self.clone().__reduce_ex__(protocol)
        version, _, *saved = self._held.__reduce__()[1]
        return _reopen, (self.dtype, version, *saved)

    # Compilers take it apart into the operands of its products.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if "diffusers.hooks.group_offloading" in sys.modules:  # It asks too, and may be imported at any time.
            import_module("torch_impl.integrations.group_offloading")
        notes = self._held._form, self._whole_dtype, self.dtype, self.storage_offset()
        return [f"_operand{index}" for index in range(len(self._held._operands))], notes

    @staticmethod
    def __tensor_unflatten__(operands: dict[str, Tensor], notes: Any, shape: Any, strides: Any) -> Tensor:
        (form, whole_dtype, dtype, offset), tensors = notes, list(operands.values())
        part = torch.empty(0, dtype=dtype, device="meta").as_strided(shape, strides, offset)
        return WeightTensor.over(Operands(tensors, form), whole_dtype, tensors[0].device, part)


def _shape(held: Any) -> tuple[int, ...]:
    spec = held._spec
    return (spec.experts, spec.n, spec.k) if spec.experts else (spec.n, spec.k)


def _outline(held: Any, dtype: torch.dtype) -> Tensor:
    """The whole matrix, without memory."""
    return torch.empty(_shape(held), dtype=dtype, device="meta")


def _reopen(dtype: torch.dtype, version: int, *saved: Any) -> WeightTensor:
    """Pickles name this function, so it stays here."""
    held = _unpickle(version, FRAMEWORK, *saved)
    return nn.Parameter(WeightTensor.over(held, dtype, held._tensors["weight"].device), False)  # type: ignore[return-value]


torch.serialization.add_safe_globals([_reopen])


def traced_operands(parameter: Tensor, weight: Any) -> Any:
    """`torch.export` knows only a module's parameters, so there a product takes its operands from one."""
    if not (_is_exporting() and isinstance(parameter, WeightTensor)):
        return weight
    # Dynamo would make constants of attributes, and a saved program would hold the codes twice.
    read = torch.ops.export.access_subclass_inner_tensor if torch.compiler.is_dynamo_compiling() else getattr
    operands = [read(parameter, f"_operand{i}") for i in range(len(weight._operands))]
    return Operands(operands, weight._form, weight._residual_tokens)


def _operand(index: int) -> property:
    """Compilers would take a Parameter for another subclass to look inside."""

    def read(tensor: WeightTensor) -> Tensor:
        held = tensor._held._operands[index]
        if type(held) is nn.Parameter:
            with torch._C._DisableTorchDispatch():  # A compiler's fake mode may be on.
                # It is kept, as Dynamo tells tensors apart by `id`, which a freed one would pass on.
                tensor._aliases[index] = held = held.detach()
        return held

    return property(read)


for _index in range(_MOST_OPERANDS):
    setattr(WeightTensor, f"_operand{_index}", _operand(_index))


def _can_take_data(tensor: Tensor, data: Tensor) -> bool:
    """torch asks this in `tensor.data = data`, which would leave an ordinary tensor with no memory."""
    if isinstance(data, WeightTensor) and not isinstance(tensor, WeightTensor):
        raise RuntimeError(_NO_MEMORY)
    return _aten._has_compatible_shallow_copy_type.default.decompose(tensor, data)


# Only tensor subclasses have this dispatch key.
_ATEN = torch.library.Library("aten", "IMPL")
_ATEN.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")


def _run_and_write_back(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an op that writes to its arguments, on decoded copies, and quantizes those that it wrote to."""
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"a quantized weight cannot change its shape or its memory, as {func} would")
    if func is _aten.copy_.default and isinstance(args[0], WeightTensor):
        check_floats(FRAMEWORK, args[1])
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    targets = {t._held: t for t in tree_leaves(written) if isinstance(t, WeightTensor) and not t.is_meta}
    before = {held: target._decode_whole() for held, target in targets.items()}
    floats = {held: values.clone() for held, values in before.items()}

    def decode(tensor: WeightTensor) -> Tensor:
        return tensor._within(floats[tensor._held]) if tensor._held in floats else tensor._decode()

    args, kwargs = tree_map_only(WeightTensor, decode, (args, kwargs))
    result = func(*args, **kwargs)
    for held, target in targets.items():
        write_floats(held, before[held], floats[held], target._layers)
    return result
