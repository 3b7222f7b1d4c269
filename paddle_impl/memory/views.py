"""The same memory under another shape or dtype.

With `FLAGS_use_stride_kernel=0` Paddle has no views: indexing copies, `view` of a dtype raises, and
`view` of a shape may return the old shape. The functions here share memory under either setting.
"""

from typing import Any

from paddle import Tensor
from paddle.base import core, framework

from paddle_impl.memory.places import on_device_of, typed_place

_FLAGS = core.globals()


def contiguous(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor.detach()
    # contiguous() changes the tensor that it is called on, even through detach(), so it gets a view.
    with on_device_of(tensor):
        return tensor.detach().transpose(list(range(tensor.ndim))).contiguous()


def reshape(dense: Tensor, shape: tuple[int, ...]) -> Tensor:
    return dense.view(list(shape)) if _FLAGS["FLAGS_use_stride_kernel"] else _alias(dense, shape, dense.dtype)


def reinterpret(tensor: Tensor, dtype: Any) -> Tensor:
    """Another size of dtype changes the length of the last axis."""
    if dtype == tensor.dtype:
        return tensor
    if _FLAGS["FLAGS_use_stride_kernel"]:
        return tensor.view(dtype)
    *leading, last = tensor.shape
    return _alias(tensor, (*leading, last * tensor.element_size() // core.size_of_dtype(dtype)), dtype)


def _alias(dense: Any, shape: tuple[int, ...], dtype: Any) -> Tensor:
    alias = Tensor()
    memory = alias.get_tensor()
    memory._share_data_with(dense.get_tensor())
    memory._set_dims(list(shape))
    # This sets the dtype, and keeps memory that is large enough.
    memory._mutable_data(typed_place(dense.place), framework.paddle_type_to_proto_type[dtype])
    return alias
