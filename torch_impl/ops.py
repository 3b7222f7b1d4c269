"""PyTorch's spelling of the ops that the `framework` back end computes with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from qlayers._framework.ops import Index

_DIAGONAL = 32
_CUBLAS_WIDENS = bool(torch.version.cuda) and hasattr(torch.ops.aten.mm, "dtype")  # from torch 2.8


class TorchOps:
    @contextmanager
    def scope(self, like: Tensor) -> Iterator[None]:
        kind = like.device.type
        casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        with torch.no_grad(), torch.autocast(kind, enabled=False) if casting else nullcontext():
            yield

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=like.device)

    def arange(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=like.device)

    def is_dense(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous()

    def rows(self, tensor: Tensor, rows: slice) -> Tensor:
        return tensor[rows]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        target = getattr(torch, dtype)
        if tensor.dtype in (torch.int8, torch.uint8) and target.itemsize > 1:
            # On a GPU, `to` looks up both dtypes for every element. This has a kernel for each pair.
            wide = torch.empty(tensor.shape, dtype=target, device=tensor.device)
            torch._foreach_copy_([wide], [tensor])
            return wide
        return tensor.to(target, copy=True, memory_format=torch.contiguous_format)

    def write(self, target: Tensor, source: Tensor, at: Index = ()) -> None:
        if target.itemsize == 1:  # Not every device knows every one-byte dtype.
            target, source = target.view(torch.uint8), source.view(torch.uint8)
        target[at].copy_(source)

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(condition, chosen, otherwise)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.maximum(a, b)

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.minimum(a, b)

    def max(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.amax(axis, keepdim=True)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def sum(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.sum(axis, keepdim=True)

    def cumsum(self, vector: Tensor) -> Tensor:
        return vector.cumsum(0, dtype=torch.int32)

    def exp(self, tensor: Tensor) -> Tensor:
        return torch.exp(tensor)

    def gelu(self, tensor: Tensor) -> Tensor:
        return torch.nn.functional.gelu(tensor)

    def argsort(self, tensor: Tensor) -> Tensor:
        return tensor.argsort(dim=-1, stable=True).int()

    def count_below(self, ascending: Tensor, values: Tensor) -> Tensor:
        return torch.searchsorted(ascending, values, out_int32=True)

    def take(self, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return table.index_select(axis, indices)

    def put(self, vector: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        return vector.scatter(0, indices.long(), values)

    def matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.dtype != torch.float32 and self.widens(x):
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return (x @ weight.T).float()

    def scale_rows(self, matrix: Tensor, scales: Tensor) -> Tensor:
        (n, k), on_tensor_cores = matrix.shape, self.widens(matrix) and matrix.itemsize == 2
        if not on_tensor_cores or n % _DIAGONAL:
            return matrix * scales
        # Broadcasting runs at 40% of memory's speed. Diagonal matrices give the same values at full speed.
        diagonals = torch.diag_embed(scales.reshape(-1, _DIAGONAL))
        return torch.bmm(diagonals, matrix.view(-1, _DIAGONAL, k)).view(n, k)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, columns: slice) -> Tensor:
        if bias is None:
            torch.mm(x, weight.T, out=y[:, columns])
        else:
            torch.addmm(bias, x, weight.T, out=y[:, columns])
        return y

    def widens(self, like: Tensor) -> bool:
        return like.is_cuda and _CUBLAS_WIDENS
