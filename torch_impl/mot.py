"""The MoT layers as Torch classes."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from qlayers._layers import mot as layers
from qlayers._layers.mot_matmul import Expert, Lists, routed_linear, routed_quantized_linear
from torch_impl import parallel
from torch_impl.graphs.linear import traced_routed_linear, traced_routed_quantized_linear


class _Routed(layers.MoTMixin):
    def _routed_linear(self, x: Tensor, lists: Lists, text: Expert, vae: Expert) -> tuple[Tensor, Tensor]:
        return (traced_routed_linear if is_compiling() else routed_linear)(x, lists, text, vae)

    def _routed_quantized_linear(self, *operands: Any) -> tuple[Tensor, Tensor]:
        return (traced_routed_quantized_linear if is_compiling() else routed_quantized_linear)(*operands)


class MoTLinear(_Routed, layers.OneMatrixMixin, parallel.ReplicatedLinear):
    """Multiplies text tokens by its own weight and image tokens by `gen_exp`'s, in one product."""

    _plain_type = parallel.ReplicatedLinear
    _returns_bias = False


class MoTMergedColumnParallelLinear(_Routed, layers.MergedColumnMixin, parallel.MergedColumnParallelLinear):
    """`MergedColumnParallelLinear` with a second expert, `gen_exp`. It returns `(output, bias)`."""

    _plain_type = parallel.MergedColumnParallelLinear


class MoTQKVParallelLinear(_Routed, layers.QKVMixin, parallel.QKVParallelLinear):
    """`QKVParallelLinear` with a second expert, `gen_exp`. It returns `(output, bias)`."""

    _plain_type = parallel.QKVParallelLinear


class MoTRowParallelLinear(_Routed, layers.OneMatrixMixin, parallel.RowParallelLinear):
    """`RowParallelLinear` with a second expert, `gen_exp`. It returns `(output, bias)`."""

    _plain_type = parallel.RowParallelLinear
