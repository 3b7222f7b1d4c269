"""Turns fleet's tensor-parallel linears into ours."""

from typing import Any

from paddle import nn
from paddle.distributed.fleet import meta_parallel

from paddle_impl.parallel import ColumnParallelLinear, RowParallelLinear
from qlayers._config.config import QuantConfig


def from_fleet(linear: Any, config: QuantConfig, method: str | None) -> nn.Layer:
    """The ranks exchange their shares, so that each gets its cut of the codes that one rank would make."""
    framework, share, bias = RowParallelLinear._framework, linear.weight.detach(), linear.bias
    (k, n), ranks = share.shape, linear.world_size
    options = {"params_dtype": share.dtype, "device": framework.device(share), "method": method}
    options |= {"bias": bias is not None, "quant_config": config, "tp_group": linear.model_parallel_group}
    layer: Any
    if isinstance(linear, meta_parallel.ColumnParallelLinear):
        layer = ColumnParallelLinear(k, n * ranks, gather_output=linear.gather_output, **options)
        whole = layer._tp.gathered(share, [n])
        bias = None if bias is None else layer._tp.gathered(bias.detach(), [n])
    else:
        layer = RowParallelLinear(k * ranks, n, input_is_parallel=linear.input_is_parallel, **options)
        whole = layer._tp.gathered(framework.copy(share.T), [k]).T
    layer._load("weight", whole)
    if bias is not None:
        layer._load("bias", bias)
    layer._finish_loading()
    layer.training = linear.training
    return layer
