"""qlayers for PyTorch."""

import typing as _typing

import torch as _torch

from qlayers import _shadowing

_shadowing.check("torch_impl")

from qlayers import get_config
from qlayers._api.functional import Functional as _Functional
from qlayers._api.functions import Functions as _Functions
from qlayers._weight.weight import QuantizedWeight
from torch_impl.layers import Linear
from torch_impl.lazy import TorchLazy as _Lazy
from torch_impl.modes import outside_graphs as _outside_graphs
from torch_impl.moe import FusedExperts as _FusedExperts
from torch_impl.moe import FusedMoE
from torch_impl.mot import (
    MoTLinear,
    MoTMergedColumnParallelLinear,
    MoTQKVParallelLinear,
    MoTRowParallelLinear,
)
from torch_impl.parallel import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)

__all__ = [
    "ColumnParallelLinear",
    "FusedMoE",
    "Linear",
    "MergedColumnParallelLinear",
    "MoTLinear",
    "MoTMergedColumnParallelLinear",
    "MoTQKVParallelLinear",
    "MoTRowParallelLinear",
    "QKVParallelLinear",
    "QuantizedWeight",
    "ReplicatedLinear",
    "RowParallelLinear",
    "export_weight",
    "functional",
    "get_config",
    "import_weight",
    "linear",
    "load_checkpoint",
    "quantize",
    "quantize_model",
    "record",
    "save_checkpoint",
    "warmup",
]

functional = _outside_graphs(_Functional(Linear._framework))

_functions: _Functions[_torch.Tensor, _torch.dtype] = _Functions(Linear, _Lazy(), _FusedExperts)
export_weight = _functions.export_weight
import_weight = _functions.import_weight
linear = _functions.linear
load_checkpoint = _functions.load_checkpoint
quantize = _functions.quantize
quantize_model = _functions.quantize_model
record = _functions.record
save_checkpoint = _functions.save_checkpoint
warmup = _functions.warmup

if _typing.TYPE_CHECKING:  # A checker would let a module with `__getattr__` have any name.
    from torch_impl.integrations.transformers import QLayersConfig as QLayersConfig
else:

    def __getattr__(name: str) -> type:
        """`QLayersConfig` needs transformers, so it is imported on first use and left out of `__all__`."""
        if name != "QLayersConfig":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torch_impl.integrations.transformers import QLayersConfig

        return QLayersConfig
