"""Element-by-element comparison with float64."""

import subprocess
import sys
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np

from qlayers import get_config
from qlayers._config.config import activation_format, weight_format
from qlayers._config.schemes import SCHEMES
from qlayers._engines.fallback.engine import FEW_TOKENS
from shared_kernels import cpu
from shared_kernels.formats import QuantTensors
from tests import reference

ROOT = Path(__file__).parents[1]
DTYPES = ["bfloat16", "float16", "float32"]
INTEGER_CONFIGS = {
    f"{name}-g{group}{'' if symmetric else '-zeros'}": get_config(name, group_size=group, symmetric=symmetric)
    for name in ("wint4", "wint8")
    for group in (-1, 32, 64, 128)
    for symmetric in (True, False)
}
CONFIGS = {
    **INTEGER_CONFIGS,
    **{name: get_config(name) for name in SCHEMES if name not in ("wint4", "wint8")},
    "static": get_config("tensor_wise_fp8", input_scale=0.01),
    "block-pow2": get_config("block_wise_fp8", scale_rounding="up"),
    "block-a16": get_config("block_wise_fp8", activations=None),
    "mxfp8-floor-a16": get_config("mxfp8", scale_rounding="floor", activations=None),
    "e2m3-a6": get_config("mxfp6", element="e2m3", activations="mxfp6"),
    "mxfp4-a4": get_config("mxfp4", activations="mxfp4"),
    "nvfp4-a4": get_config("nvfp4", activations="nvfp4"),
    "nvfp4-static": get_config("nvfp4", activations="nvfp4", input_scale=0.002),
    "w4afp8": get_config("wint4", activations="fp8"),
    "w4a8": get_config("wint4", activations="int8"),
    "mxfp4-fp8": get_config("mxfp4", activations="fp8"),
}


def cpu_quantize(format, source, scales=None, outer=None):
    """The CPU kernels' tensors, which their own tests check against the written rules."""
    tensors = format.tensor_specs(*source.shape).map(lambda spec: np.empty(spec.shape, spec.dtype))
    given = {
        name: tensor for name, tensor in {"scales": scales, "outer": outer}.items() if tensor is not None
    }
    tensors = tensors._replace(**given)
    cpu.quantize(format, source, tensors, given=next(iter(given), "nothing"))
    return tensors


def stored_weight(state, config, k):
    """The float64 weight that a state dict stands for, by the independent decoder."""
    scales = state.get("weight_scale", state.get("weight_scale_inv"))
    tensors = QuantTensors(
        state["weight"], scales, state.get("weight_zero_point"), state.get("weight_outer_scale")
    )
    return reference.dequantize(weight_format(get_config(config), scales.dtype.name), tensors, k)


def seen_input(state, config, x):
    """The values of x that a layer multiplies: x itself, or what quantizing leaves of it."""
    format = activation_format(get_config(config))
    if not format or not x.size:
        return x
    static = {}
    if (scale := state.get("input_scale")) is not None:
        static = {"outer": scale} if format.outer_scale else {"scales": scale.reshape(1, 1)}
    tensors = cpu_quantize(format, x.reshape(-1, x.shape[-1]), **static)
    return reference.dequantize(format, tensors, x.shape[-1]).reshape(x.shape)


def spacing(values, dtype):
    info = ml_dtypes.finfo(dtype)
    return np.maximum(abs(values), float(info.smallest_normal) * (values != 0)) * float(info.eps)


def sums_in_fp8(method, config):
    """Whether a layer may take the FP8 tensor cores."""
    if not config or "fp8_" not in str(config.activations):
        return False
    if method == "triton":
        return config.element == "e4m3" and config.group_size == -1
    return method == "cuda" and config.element in ("e4m3", "int4", "e2m1")


def on_floor(layer, tokens):
    """Whether a layer that has been called hands this many tokens to the framework's matmul."""
    if layer.method.name in ("native", "framework"):
        return layer._weight._engine.device.platform != "cpu" and tokens > FEW_TOKENS
    bound = getattr(layer._weight._engine, "_bound", {}).values()
    return any(one.floor and tokens >= one.floor.tokens for one in bound)


def assert_product(y, x, weight, bias=None, rounded_weights=True, fp8_sums=False, floor=False):
    """`y` is `x @ weight.T + bias` to within the roundings that a kernel may make.

    Those are one of the result, FP32 accumulation, and with `rounded_weights` one of each weight
    to a 16-bit x's dtype. The last are independent, so they add in quadrature. With `fp8_sums`,
    each run of 128 products may be added with the 14 bits that FP8 tensor cores keep. On the `floor`,
    the framework multiplies in y's dtype, to which each weight and each quantized x is rounded once.
    """
    assert y.shape == (*x.shape[:-1], len(weight))
    info, wide = ml_dtypes.finfo(y.dtype), x.astype(np.float64)
    offset = 0 if bias is None else bias.astype(np.float64)
    product = wide @ weight.T
    expected = product + offset
    bound = float(info.eps) * 0.5 * abs(expected) + float(info.smallest_subnormal)
    bound += 2.0**-24 * (8 + np.sqrt(x.shape[-1])) * (abs(wide) @ abs(weight).T + abs(offset))
    if fp8_sums:
        bound += 2.0**-8 * (np.sqrt(wide**2 @ weight.T**2) + abs(product))
    if floor:
        bound += 2.0**-23 * x.shape[-1] / 16 * abs(expected)
        squares = wide**2 @ spacing(weight, y.dtype).T ** 2
        bound += 1.5 * np.sqrt(squares + (x.dtype != y.dtype) * spacing(wide, y.dtype) ** 2 @ weight.T**2)
    elif x.itemsize == 2:
        bound += 2.0**-23 * x.shape[-1] / 16 * abs(expected)  # tensor cores truncate their running sum
        if rounded_weights:
            bound += 1.5 * np.sqrt(wide**2 @ spacing(weight, x.dtype).T ** 2)
    error = abs(y.astype(np.float64) - expected)
    wrong = ~(error <= bound)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} wrong, first at {np.argwhere(wrong)[0]}: "
        f"got {y[wrong][0]}, expected {expected[wrong][0]} within {bound[wrong][0]}"
    )


def assert_layer(kit, layer, x):
    """Runs `layer` on the array `x`, and checks it against its own state dict."""
    config, state, y = layer.quant_config, kit.state(layer), kit.array(layer(kit.tensor(x)))
    assert y.dtype == x.dtype
    weight = stored_weight(state, config, layer.in_features)
    rounded = kit.on_gpu and config.group_size != -1
    fp8_sums, floor = sums_in_fp8(layer.method.name, config), on_floor(layer, prod(x.shape[:-1]))
    assert_product(y, seen_input(state, config, x), weight, state.get("bias"), rounded, fp8_sums, floor)
    return y


def run_python(code, blocked=()):
    """Runs `code` in a new interpreter in which the `blocked` packages cannot be imported."""
    prelude = f"import sys, tests; sys.modules.update(dict.fromkeys({list(blocked)}))\n"
    done = subprocess.run([sys.executable, "-c", prelude + code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
