"""qlayers for PaddlePaddle."""

import paddle as _paddle

from qlayers import _shadowing

_shadowing.check("paddle_impl")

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
from paddle_impl.lazy import PaddleLazy as _Lazy
from paddle_impl.memory.pinned import unpinning as _unpinning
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
from qlayers._api.functions import Functions as _Functions
from qlayers._weight.weight import QuantizedWeight

__all__ = [
    "BlockWiseFP8Config",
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
    "TensorWiseFP8Config",
    "WFP8AFP8Config",
    "WINT4Config",
    "WINT8Config",
    "WeightOnlyConfig",
    "export_weight",
    "functional",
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

functional: _Functional[_paddle.Tensor, _paddle.dtype] = _Functional(Linear._framework)
vars(functional).update(
    {name: _unpinning(getattr(functional, name)) for name in vars(_Functional) if not name.startswith("_")}
)

_functions: _Functions[_paddle.Tensor, _paddle.dtype] = _Functions(Linear, _Lazy())
export_weight = _functions.export_weight
import_weight = _functions.import_weight
linear = _functions.linear  # A type checker keeps this signature.
linear = _recordable(linear)
load_checkpoint = _functions.load_checkpoint
quantize = _unpinning(_functions.quantize)
quantize_model = _functions.quantize_model
record = _functions.record
save_checkpoint = _functions.save_checkpoint
warmup = _functions.warmup
