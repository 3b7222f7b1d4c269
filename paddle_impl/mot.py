"""The MoT layers as Paddle classes."""

from paddle_impl import parallel
from paddle_impl.graphs.calls import recordable
from qlayers._layers import mot as layers


class _Routed(layers.MoTMixin):
    forward = recordable(layers.MoTMixin.forward)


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
