"""qlayers for PyTorch."""

import typing as _typing

from qlayers import _shadowing

_shadowing.check("torch_impl")

from qlayers import get_config
from qlayers._api.functional import Functional as _Functional
from qlayers._weight.weight import QuantizedWeight
from torch_impl.functions import FUNCTIONS as _FUNCTIONS
from torch_impl.layers import Linear
from torch_impl.mlp import GatedMLP, MoTGatedMLP
from torch_impl.modes import outside_graphs as _outside_graphs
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
    "GatedMLP",
    "Linear",
    "MergedColumnParallelLinear",
    "MoTGatedMLP",
    "MoTLinear",
    "MoTMergedColumnParallelLinear",
    "MoTQKVParallelLinear",
    "MoTRowParallelLinear",
    "QKVParallelLinear",
    "QuantizedWeight",
    "ReplicatedLinear",
    "RowParallelLinear",
    "evaluate",
    "export_weight",
    "from_pretrained",
    "functional",
    "fuse",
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

evaluate = _FUNCTIONS.evaluate
export_weight = _FUNCTIONS.export_weight
from_pretrained = _FUNCTIONS.from_pretrained
fuse = _FUNCTIONS.fuse
import_weight = _FUNCTIONS.import_weight
linear = _FUNCTIONS.linear
load_checkpoint = _FUNCTIONS.load_checkpoint
quantize = _FUNCTIONS.quantize
quantize_model = _FUNCTIONS.quantize_model
record = _FUNCTIONS.record
save_checkpoint = _FUNCTIONS.save_checkpoint
warmup = _FUNCTIONS.warmup

if _typing.TYPE_CHECKING:  # A checker would let a module with `__getattr__` have any name.
    from torch_impl.integrations.transformers import QLayersConfig as QLayersConfig
else:

    def __getattr__(name: str) -> type:
        """`QLayersConfig` needs transformers, so it is imported on first use and left out of `__all__`."""
        if name != "QLayersConfig":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torch_impl.integrations.transformers import QLayersConfig

        return QLayersConfig
