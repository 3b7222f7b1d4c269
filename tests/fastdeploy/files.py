"""Matrices as FastDeploy's checkpoints hold them, each with the float64 `[N, K]` that it stands for."""

import numpy as np

from qlayers import get_config
from qlayers._config.config import weight_format
from tests import reference
from tests.checks import cpu_quantize
from tests.kits import random

CLASSES = {
    "wint8": "WINT8Config",
    "wint4": "WINT4Config",
    "block_wise_fp8": "BlockWiseFP8Config",
    "wfp8afp8": "WFP8AFP8Config",
    "tensor_wise_fp8": "TensorWiseFP8Config",
}


def config_for(kit, name, quantized=False, **options):
    return getattr(kit.ql, CLASSES[name]).from_config({"is_quantized": quantized, **options})


def floats(rng, n, k):
    """Rows differ in size, so that a neighbour's scale would show."""
    return (random(rng, (n, k), scale=k**-0.5) * rng.uniform(0.3, 2, (n, 1))).astype(
        reference.dtype("bfloat16")
    )


def oriented(kit, array, format):
    return kit.tensor(array if format == "torch" else array.T)


def rounded(scheme, matrix):
    format = weight_format(scheme, matrix.dtype.name)
    return reference.dequantize(format, cpu_quantize(format, np.ascontiguousarray(matrix)), matrix.shape[1])


def quantized(kit, rng, name, n, k, format="paddle", arch=80, group=-1):
    """Tensors by parameter name, and their values. Integers come from Paddle's own `weight_quantize`."""
    if name.startswith("wint"):
        assert k % 64 == 0, "weight_quantize corrupts the heap otherwise"
        matrix, top = floats(rng, n, k), 2 ** (int(name[-1]) - 1) - 1
        codes, scales = kit.nn.quant.weight_quantize(
            kit.weight(matrix), f"weight_only_int{name[-1]}", arch, group
        )
        steps = np.atleast_2d(kit.array(scales)).T.astype(np.float32).repeat(k if group < 0 else group, 1)
        ratio = (matrix.astype(np.float32) / steps).astype(np.float64)
        values = np.clip(np.trunc(ratio + np.copysign(0.5, ratio)), -top, top) * steps
        return {"weight": codes, "weight_scale": scales}, values
    scheme = weight_format(get_config(name), "float32")
    quantized = reference.random_planes(scheme, n, k, rng)
    quantized = quantized._replace(scales=quantized.scales / np.float32(4))
    codes = (
        quantized.codes if format == "torch" else quantized.codes.view(np.int8)
    )  # as Paddle's files have FP8
    scale_name = "weight_scale_inv" if name == "block_wise_fp8" else "weight_scale"
    tensors = {"weight": oriented(kit, codes, format), scale_name: oriented(kit, quantized.scales, format)}
    return tensors, reference.dequantize(scheme, quantized, k)
