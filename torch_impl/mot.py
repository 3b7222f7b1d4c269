"""The MoT layers as Torch classes."""

from typing import Any

from torch import Tensor
from torch.compiler import disable, is_compiling

from qlayers._mot import layers
from torch_impl import parallel


class _Routed(layers.MoTMixin):
    def _routed_product(self, *operands: Any) -> tuple[Tensor, Tensor]:
        product = layers.MoTMixin._routed_product
        # Dynamo cannot follow raw pointers, so the graph breaks around the product.
        return (disable(product) if is_compiling() else product)(self, *operands)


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
