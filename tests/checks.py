"""Element-by-element comparison with float64."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

from qlayers import get_config
from qlayers._config import weight_format
from shared_kernels.formats import Planes
from tests import reference

ROOT = Path(__file__).parents[1]
DTYPES = ["bfloat16", "float16", "float32"]
CONFIGS = {
    f"{name}-g{group}{'' if symmetric else '-zeros'}": get_config(name, group_size=group, symmetric=symmetric)
    for name in ("wint4", "wint8")
    for group in (-1, 32, 64, 128)
    for symmetric in (True, False)
}


def stored_weight(state, config, k):
    """The float64 weight that a state dict stands for, by the independent decoder."""
    planes = Planes(state["weight"], state["weight_scale"], state.get("weight_zero_point"))
    return reference.dequantize(weight_format(get_config(config), planes.scales.dtype.name), planes, k)


def assert_product(y, x, weight, bias=None, rounded_weights=True):
    """`y` is `x @ weight.T + bias` to within the roundings that a kernel may make.

    Those are one of the result, FP32 accumulation, and with `rounded_weights` one of each weight
    to a 16-bit x's dtype. The last are independent, so they add in quadrature.
    """
    assert y.shape == (*x.shape[:-1], len(weight))
    info, wide = ml_dtypes.finfo(y.dtype), x.astype(np.float64)
    offset = 0 if bias is None else bias.astype(np.float64)
    expected = wide @ weight.T + offset
    bound = float(info.eps) * 0.5 * abs(expected) + float(info.smallest_subnormal)
    bound += 2.0**-24 * (8 + np.sqrt(x.shape[-1])) * (abs(wide) @ abs(weight).T + abs(offset))
    if x.itemsize == 2:
        bound += 2.0**-23 * x.shape[-1] / 16 * abs(expected)  # tensor cores truncate their running sum
        if rounded_weights:
            step = ml_dtypes.finfo(x.dtype)
            spacing = np.maximum(abs(weight), float(step.smallest_normal) * (weight != 0)) * float(step.eps)
            bound += 1.5 * np.sqrt(wide**2 @ spacing.T**2)
    error = abs(y.astype(np.float64) - expected)
    wrong = ~(error <= bound)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} wrong, first at {np.argwhere(wrong)[0]}: "
        f"got {y[wrong][0]}, expected {expected[wrong][0]} within {bound[wrong][0]}"
    )


def assert_layer(kit, layer, x):
    """Runs `layer` on the array `x`, and checks it against its own state dict."""
    state, y = kit.state(layer), kit.array(layer(kit.tensor(x)))
    assert y.dtype == x.dtype
    weight = stored_weight(state, layer.quant_config, layer.in_features)
    assert_product(y, x, weight, state.get("bias"), kit.on_gpu and layer.quant_config.group_size != -1)
    return y


def run_python(code, blocked=()):
    """Runs `code` in a new interpreter in which the `blocked` packages cannot be imported."""
    prelude = f"import sys; sys.modules.update(dict.fromkeys({list(blocked)}))\n"
    done = subprocess.run([sys.executable, "-c", prelude + code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
