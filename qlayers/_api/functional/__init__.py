"""`ql.functional`: quantizers, their inverses and FP8 products, on bare tensors."""

from qlayers._api.functional.eight_bit import EightBitQuantizers
from qlayers._api.functional.gemm import Fp8Products
from qlayers._api.functional.microscaling import MicroscalingQuantizers
from qlayers._api.functional.weight_only import WeightOnlyFunctions
from qlayers._framework.protocol import DTypeT, TensorT


class Functional(
    EightBitQuantizers[TensorT, DTypeT],
    MicroscalingQuantizers[TensorT, DTypeT],
    Fp8Products[TensorT, DTypeT],
    WeightOnlyFunctions[TensorT, DTypeT],
):
    """Quantizers return `(codes, scales)`, and each `*_dequant` takes them back, by default to float32.

    `x` is `[..., K]`. A float `weight` is `[N, K]` in torch and `[K, N]` in Paddle; its codes are
    `[N, K]` in both. Any input may be empty or strided, and none is changed.
    """
