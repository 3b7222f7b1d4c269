"""qlayers for PaddlePaddle."""

import paddle as _paddle

from qlayers import _shadowing

_shadowing.check("paddle_impl")

from paddle_impl.functions import FUNCTIONS as _FUNCTIONS
from paddle_impl.graphs.calls import outside_graphs as _outside_graphs
from paddle_impl.graphs.calls import recordable as _recordable
from paddle_impl.integrations.fastdeploy.configs import (
    BlockWiseFP8Config,
    TensorWiseFP8Config,
    WeightOnlyConfig,
    WFP8AFP8Config,
    WINT4Config,
    WINT8Config,
)
from paddle_impl.integrations.fastdeploy.registration import register_fastdeploy
from paddle_impl.layers import Linear
from paddle_impl.memory.pinned import unpinning as _unpinning
from paddle_impl.mlp import GatedMLP, MoTGatedMLP
from paddle_impl.moe import FusedMoE
from paddle_impl.mot import (
    MoTLinear,
    MoTMergedColumnParallelLinear,
    MoTQKVParallelLinear,
    MoTRowParallelLinear,
)
from paddle_impl.parallel import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from qlayers import get_config
from qlayers._api.functional import Functional as _Functional
from qlayers._weight.weight import QuantizedWeight

__all__ = [
    "BlockWiseFP8Config",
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
    "TensorWiseFP8Config",
    "WFP8AFP8Config",
    "WINT4Config",
    "WINT8Config",
    "WeightOnlyConfig",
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
    "register_fastdeploy",
    "save_checkpoint",
    "warmup",
]

functional: _Functional[_paddle.Tensor, _paddle.dtype] = _outside_graphs(_Functional(Linear._framework))

evaluate = _FUNCTIONS.evaluate
export_weight = _FUNCTIONS.export_weight
from_pretrained = _FUNCTIONS.from_pretrained
fuse = _FUNCTIONS.fuse
import_weight = _FUNCTIONS.import_weight
linear = _FUNCTIONS.linear  # A type checker keeps this signature.
linear = _recordable(linear)
load_checkpoint = _FUNCTIONS.load_checkpoint
quantize = _unpinning(_FUNCTIONS.quantize)
quantize_model = _FUNCTIONS.quantize_model
record = _FUNCTIONS.record
save_checkpoint = _FUNCTIONS.save_checkpoint
warmup = _FUNCTIONS.warmup
