"""The solver on small matrices, against direct float64 versions of its steps."""

import numpy as np
import pytest

from qlayers._calibration.grid import Floats, Grid
from qlayers._calibration.solver import Rounding, solve
from qlayers._calibration.statistics import Arrays, Pair, heaviest_token
from qlayers._config.config import weight_format
from qlayers._framework.protocol import Device
from shared_kernels.formats import E2M1, E2M3, E3M2, E4M3, INT4, Format
from tests import reference
from tests.checks import CONFIGS, cpu_quantize
from tests.kits import random

WEIGHT_ONLY = ["wint4-g32", "wint4-g-1", "wint4-g64-zeros", "wint8-g-1", "wint8-g32-zeros", "wfp8"]
SCHEMES = [
    *WEIGHT_ONLY,
    "tensor_wise_fp8",
    "block_wise_fp8",
    "block-pow2",
    "mxfp8",
    "mxfp6",
    "mxfp4",
    "nvfp4",
]


def correlated(rng, tokens, k):
    mixing = np.eye(k, dtype=np.float32) * 0.2 + random(rng, (k, 8)) @ random(rng, (8, k)) / 8
    return random(rng, (tokens, k)) @ mixing * rng.lognormal(0, 0.5, k).astype(np.float32)


def loss(hessian, errors):
    errors = errors.astype(np.float64)
    return np.einsum("kn,kn->n", errors, hessian @ errors)


@pytest.fixture
def rounding(rng):
    x = correlated(rng, 300, 96)
    hessian = x.T @ x + 30 * np.eye(96, dtype=np.float32)
    return Rounding(Grid(np, Format(INT4, (1, 48), "float32"), (1, 48)), random(rng, (96, 40)), hessian)


def test_a_group_keeps_the_scale_that_rounds_it_best(rounding):
    """The first group, whose loss is what the inputs after it cannot make up for."""
    inputs = rounding._order[:48]
    weight, inverse = rounding._weight[inputs], np.linalg.inv(rounding._hessian.astype(np.float64))
    hessian, losses = np.linalg.inv(inverse[np.ix_(inputs, inputs)]), []
    for (scales,), _ in rounding._grid.candidates(weight):
        errors = np.zeros(weight.shape)
        for k in range(48):
            shift = np.linalg.solve(hessian[k:, k:], hessian[k:, :k] @ errors[:k])[0]
            errors[k] = weight[k] - ((weight[k] + shift) / scales).round().clip(-8, 7) * scales
        losses.append(loss(hessian, errors))
    found = loss(hessian, weight - rounding.levels[inputs] * rounding.scales[inputs[0] // 48])
    np.testing.assert_allclose(found, np.min(losses, 0), rtol=1e-3)


def test_each_input_is_rounded_from_the_best_unrounded_rest(rounding):
    weight, hessian = rounding._weight.astype(np.float64), rounding._hessian.astype(np.float64)
    order, steps = rounding._order, rounding.scales.repeat(48, 0)
    errors = weight - rounding.levels * steps
    for count, k in enumerate(order):
        done, rest = order[:count], order[count:]
        shift = np.linalg.solve(hessian[np.ix_(rest, rest)], hessian[np.ix_(rest, done)] @ errors[done])[0]
        best = ((weight[k] + shift) / steps[k]).clip(-8, 7)
        assert abs(rounding.levels[k] - best).max() < 0.501


def test_refitting_is_least_squares_for_each_scale_in_turn(rounding):
    weight, hessian, levels = rounding._weight, rounding._hessian.astype(np.float64), rounding.levels
    expected = rounding.scales.astype(np.float64)
    for group, own in enumerate(levels * (np.arange(96) // 48 == g)[:, None] for g in range(2)):
        target = weight - (levels - own) * expected.repeat(48, 0)
        expected[group] = (own * (hessian @ target)).sum(0) / loss(hessian, own)
    rounding.refit_scales()
    np.testing.assert_allclose(rounding.scales, expected, rtol=1e-4)


def test_descent_gives_each_code_in_turn_its_best_value(rounding):
    rounding.levels = rounding.levels[::-1].copy()  # far from the best, so that most must change
    weight, hessian, expected = rounding._weight, rounding._hessian.astype(np.float64), rounding.levels.copy()
    steps = rounding.scales.repeat(48, 0)
    rounding.descend()
    for k in rounding._order:
        losses = []
        for code in range(-8, 8):
            expected[k] = code
            losses.append(loss(hessian, weight - expected * steps))
        expected[k] = rounding.levels[k]
        assert (loss(hessian, weight - expected * steps) <= np.min(losses, 0) * (1 + 1e-5)).all()


@pytest.mark.parametrize("name", [E2M1.name, E2M3.name, E3M2.name, E4M3.name, "float16", "bfloat16"])
def test_floats_round_as_their_dtype_does(rng, name):
    floats = Floats.of(name)
    values = np.concatenate([random(rng, 999) * 2 ** rng.uniform(-12, 10, 999), 2.0 ** np.arange(-9, 9), [0]])
    values = values.astype(np.float32)
    expected = values.clip(-floats.largest, floats.largest).astype(name).astype(np.float32)
    assert (floats.nearest(np, values) == expected).all()


@pytest.mark.parametrize(("scheme", "weight"), [("wint4-g32", 1e4), ("mxfp4", 1e2)])
def test_a_sink_counts_for_a_bounded_number_of_tokens(torch_cpu, scheme, weight):
    x, format = np.diag(np.float32([1e4, 1, 1, 2, 1])), weight_format(CONFIGS[scheme], "float32")
    moments = Arrays(torch_cpu.framework, Device("cpu")).moments([Pair(x, None)], heaviest_token(format))
    np.testing.assert_allclose(moments.hessian, np.diag([weight, 1, 1, 4, 1]), rtol=1e-5)


def solved_loss(kit, arrays, format, weight, x):
    """The error in the outputs, by the independent decoder of the tensors that a layer would hold."""
    moments = arrays.moments([arrays.pair(kit.tensor(x), None)], heaviest_token(format))
    solution = solve(arrays.xp, format, arrays.rows(kit.tensor(weight.T)), moments)
    tensors = arrays.plain(format, solution).map(kit.array)
    assert tensors.map(lambda array: (array.shape, array.dtype.name)) == format.tensor_specs(*weight.shape)
    assert (tensors.scales.astype(np.float32) > 0).all()
    return loss(x.T @ x, (reference.dequantize(format, tensors, weight.shape[1]) - weight).T).sum()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_format_gains_on_ragged_blocks(torch_cpu, rng, scheme, dtype):
    format, x = weight_format(CONFIGS[scheme], dtype), correlated(rng, 2000, 150)
    weight = random(rng, (133, 150), scale=0.05)
    weight[3], weight[5, :64], x[:, 7] = 0, 0, 0
    nearest = reference.dequantize(format, cpu_quantize(format, weight), 150)
    found = solved_loss(torch_cpu, Arrays(torch_cpu.framework, Device("cpu")), format, weight, x)
    assert found < 0.5 * loss(x.T @ x, (nearest - weight).T).sum()


@pytest.mark.parametrize("scheme", ["wint4-g32-zeros", "tensor_wise_fp8", "block_wise_fp8", "mxfp4", "nvfp4"])
def test_a_frameworks_own_ops_do_as_well_as_numpy(lib, rng, scheme):
    """As on a GPU. One code that rounds the other way changes those after it, so only the losses agree."""
    format = weight_format(CONFIGS[scheme], "bfloat16")
    weight, x = random(rng, (133, 150), scale=0.05), correlated(rng, 500, 150)
    own = Arrays(lib.framework, lib.framework.device(lib.tensor(x)))
    own.xp = lib.lib
    expected = solved_loss(lib, Arrays(lib.framework, Device("cpu")), format, weight, x)
    assert solved_loss(lib, own, format, weight, x) == pytest.approx(expected, rel=0.05)
