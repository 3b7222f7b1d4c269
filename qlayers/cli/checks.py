"""The numeric checks of `doctor`. Each builds a layer on a device and compares it with float64."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from qlayers import Method, QuantConfig
from qlayers._config.config import activation_format, weight_format
from qlayers._framework.protocol import Device, Tensor
from qlayers._packing.quantize import dequantize_array, quantize_array
from qlayers.cli.runtime import Runtime, random
from shared_kernels.formats import E4M3, Format

# No tile or group divides these. Few tokens and many take different kernels.
N, K, EXPERTS, TOKENS = 200, 712, 5, (1, 70)
# By bits: about 1.5 times what rounding costs normally distributed weights, relative to their norm.
_WEIGHT_ERROR = {8: 0.04, 6: 0.08, 4: 0.17}
_EIGHT_BIT_ERROR = 0.1  # likewise, for quantizing the activations twice


class Case(NamedTuple):
    runtime: Runtime
    device: Device
    config: QuantConfig
    dtype: str
    rng: np.random.Generator

    def random(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return random(self.rng, shape, self.dtype, scale)

    def tensor(self, array: np.ndarray) -> Tensor:
        return self.runtime.tensor(array, self.device)

    def native_device(self) -> object:
        tensor = self.runtime.framework.empty((1,), "float32", self.device)
        return getattr(tensor, "place", None) or tensor.device


def check_linear(case: Case) -> Iterator[Method]:
    runtime, floats, bias = case.runtime, case.random(N, K, scale=0.05), case.random(N)
    layer = runtime.ql.Linear(
        runtime.ql.quantize(runtime.weight(floats, case.device), case.config), case.tensor(bias)
    )
    yield layer.method
    weight = checked_weight(case, floats, runtime.weight_array(layer.dequantized_weight()))
    for tokens in TOKENS:
        x = case.random(tokens, K)
        check_product(case, runtime.array(layer(case.tensor(x))), x, weight, bias)


def check_mot(case: Case) -> Iterator[Method]:
    runtime, experts = case.runtime, [(case.random(N, K, scale=0.05), case.random(N)) for _ in range(2)]
    options = {"quant_config": case.config, "params_dtype": case.dtype, "device": case.native_device()}
    layer = runtime.ql.MoTLinear(K, N, bias=True, vae_bias=True, **options)
    yield layer.method
    for expert, (floats, bias) in zip((layer, layer.gen_exp), experts, strict=True):
        expert.weight.weight_loader(expert.weight, runtime.weight(floats, case.device))
        expert.bias.weight_loader(expert.bias, case.tensor(bias))
    x, lists = case.random(TOKENS[-1], K), np.split(case.rng.permutation(TOKENS[-1]), [9])
    y = runtime.array(layer(case.tensor(x), *map(case.tensor, lists)))
    for expert, (floats, bias), tokens in zip((layer, layer.gen_exp), experts, lists, strict=True):
        weight = checked_weight(case, floats, runtime.weight_array(expert.dequantized_weight()))
        check_product(case, y, x, weight, bias, tokens)


def check_moe(case: Case) -> Iterator[Method]:
    """Rounding between the two products can flip a code, so each token is compared as a whole."""
    runtime = case.runtime
    floats = [case.random(EXPERTS, 2 * N, K, scale=0.05), case.random(EXPERTS, K, N, scale=0.05)]
    layer = runtime.ql.FusedMoE.from_float(*(runtime.weight(w, case.device) for w in floats), 2, case.config)
    yield layer.method
    w13, w2 = (runtime.weight_array(w).astype(np.float64) for w in layer.dequantized_weights())
    for expert in range(EXPERTS):
        checked_weight(case, floats[1][expert], w2[expert])
    allowed = (
        _EIGHT_BIT_ERROR if case.config.activations else max(4 * float(ml_dtypes.finfo(case.dtype).eps), 1e-5)
    )
    for tokens in TOKENS:
        x, logits = case.random(tokens, K), case.rng.standard_normal((tokens, EXPERTS), np.float32)
        scores = np.exp(logits) * (logits >= np.sort(logits)[:, -2:-1])
        gate, up = np.split(x.astype(np.float64) @ w13.swapaxes(1, 2), 2, -1)
        each = (gate / (1 + np.exp(-gate)) * up) @ w2.swapaxes(1, 2)
        expected = np.einsum("te,eth->th", scores / scores.sum(1, keepdims=True), each)
        y = runtime.array(layer(case.tensor(x), case.tensor(logits))).astype(np.float64)
        errors = np.linalg.norm(y - expected, axis=1) / np.linalg.norm(expected, axis=1)
        _compare(f"relative errors for {tokens} tokens", errors, np.zeros(tokens), np.full(tokens, allowed))


# By kind of layer. A check yields its layer's method, so that a failure can name it, and then raises or ends.
CHECKS: dict[str, Callable[[Case], Iterator[Method]]] = {
    "linear": check_linear,
    "mot": check_mot,
    "moe": check_moe,
}


def checked_weight(case: Case, floats: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A layer's dequantized `values` in float64, if they are near `floats` and the same as on the CPU."""
    format = weight_format(case.config, case.dtype)
    expected, wide = _round_trip(format, floats), floats.astype(np.float64)
    _compare("weights", values, expected, 2.0**-22 * abs(expected))
    error = np.linalg.norm(values - wide) / np.linalg.norm(wide)
    if not error <= _WEIGHT_ERROR[format.element.bits]:
        raise ValueError(f"the weights are {error:.1%} away from the float ones")
    return expected


def check_product(
    case: Case,
    y: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    rows: np.ndarray | slice = slice(None),
) -> None:
    """Allows each rounding that a kernel may make, and no more."""
    inputs, on_cpu = activation_format(case.config), case.device.platform == "cpu"
    seen = (_round_trip(inputs, x) if inputs else x.astype(np.float64))[rows]
    product, offset = seen @ weight.T, bias.astype(np.float64)
    spread = np.sqrt(seen**2 @ weight.T**2)  # independent roundings add in quadrature
    step = float(ml_dtypes.finfo(x.dtype).eps)
    allowed = step * abs(product + offset)
    allowed += 2.0**-24 * (8 + np.sqrt(x.shape[-1])) * (abs(seen) @ abs(weight).T + abs(offset))  # FP32 sums
    if not on_cpu:
        allowed += 2 * step * spread  # tensor cores take weights in x's dtype
        if inputs and inputs.element == E4M3:
            allowed += 2.0**-8 * (spread + abs(product))  # and keep 14 bits of FP8 sums
    _compare(f"outputs for {len(x)} tokens", y[rows], product + offset, allowed)


def _round_trip(format: Format, matrix: np.ndarray) -> np.ndarray:
    return dequantize_array(format, quantize_array(format, matrix), matrix.shape[1]).astype(np.float64)


def _compare(what: str, got: np.ndarray, expected: np.ndarray, allowed: np.ndarray) -> None:
    if got.shape != expected.shape:
        raise ValueError(f"the {what} have shape {list(got.shape)}, not {list(expected.shape)}")
    got = got.astype(np.float64)
    if (wrong := ~(abs(got - expected) <= allowed)).any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(
            f"{wrong.sum()} of {wrong.size} {what} are wrong: "
            f"{list(at)} is {got[at]:.6g}, not {expected[at]:.6g} within {allowed[at]:.2g}"
        )
