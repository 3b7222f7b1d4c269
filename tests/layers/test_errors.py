"""Bad input is refused by name, and the layer goes on working."""

import numpy as np
import pytest

from tests.checks import assert_layer
from tests.kits import random


@pytest.fixture
def layer(kit, rng):
    layer = kit.layer(random(rng, (8, 64)), "wint4", random(rng, 8))
    assert_layer(kit, layer, random(rng, (2, 64)))  # so that later calls find a plan waiting
    yield layer
    assert_layer(kit, layer, random(rng, (2, 64)))


@pytest.mark.parametrize(
    "x, error, message",
    [
        (np.zeros((2, 63), np.float32), ValueError, r"\[\.\.\., 64\], got \[2, 63\]"),
        (np.zeros((0, 65), np.float32), ValueError, r"64\], got \[0, 65\]"),
        (np.zeros((), np.float32), ValueError, r"64\], got \[\]"),
        (np.zeros((2, 64), np.float16), TypeError, "float32, got float16"),
        (np.zeros((2, 64), np.float64), TypeError, "float32, got float64"),
        (np.zeros((2, 64), np.int32), TypeError, "float32, got int32"),
    ],
)
def test_wrong_x(kit, layer, x, error, message):
    with pytest.raises(error, match=message):
        layer(kit.tensor(x))


@pytest.mark.parametrize("config", ["wint4", None])
def test_wrong_operands_of_the_function(kit, rng, config):
    q, x = kit.ql.quantize(kit.weight(random(rng, (8, 64))), config), kit.tensor(random(rng, (2, 64)))
    kit.ql.linear(x, q, kit.tensor(random(rng, 8)))
    with pytest.raises(ValueError, match=r"bias must have shape \[8\], got \[7\]"):
        kit.ql.linear(x, q, kit.tensor(random(rng, 7)))
    with pytest.raises(TypeError, match="bias must have dtype float32, got float16"):
        kit.ql.linear(x, q, kit.tensor(random(rng, 8, "float16")))
    with pytest.raises(TypeError, match=f"bias must be a {kit.name} tensor, got numpy.ndarray"):
        kit.ql.linear(x, q, random(rng, 8))
    with pytest.raises(TypeError, match=f"x must be a {kit.name} tensor, got numpy.ndarray"):
        kit.ql.linear(random(rng, (2, 64)), q)
    with pytest.raises(TypeError, match="bfloat16 or float16 or float32, got int64"):
        kit.ql.linear(kit.tensor(np.zeros((2, 64), np.int64)), q)
    with pytest.raises(TypeError, match="expected the QuantizedWeight"):
        kit.ql.linear(x, x)


def test_the_other_frameworks_objects(torch_cpu, paddle_cpu, rng):
    weight, x = random(rng, (8, 64)), random(rng, (2, 64))
    for mine, other in ((torch_cpu, paddle_cpu), (paddle_cpu, torch_cpu)):
        layer, q = mine.layer(weight, "wint4"), mine.ql.quantize(mine.weight(weight), "wint4")
        mine.ql.linear(mine.tensor(x), q)
        for call in (layer, lambda t: mine.ql.linear(t, q), lambda t: mine.ql.quantize(t, "wint4")):  # noqa: B023
            with pytest.raises(TypeError, match=f"must be a {mine.name} tensor, got {other.name}"):
                call(other.tensor(x))
        with pytest.raises(TypeError, match=f"expected a {other.name} weight, got a {mine.name}"):
            other.ql.linear(other.tensor(x), q)
        with pytest.raises(TypeError, match=f"expected a {mine.name}.nn.Linear, got {other.name}"):
            mine.ql.Linear.from_float(other.float_linear(weight), "wint4")


def test_wrong_device(gpu_kit, rng):
    layer, x = gpu_kit.layer(random(rng, (8, 64)), "wint4"), gpu_kit.tensor(random(rng, (2, 64)))
    layer(x)
    with pytest.raises(ValueError, match="gpu:0, got cpu"):
        layer(x.cpu())
    with pytest.raises(ValueError, match="cpu, got gpu:0"):
        layer.to("cpu")(x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weight_that_is_not_finite(kit, rng, value, dtype):
    weight = random(rng, (8, 64), dtype)
    weight[5, 60] = value
    with pytest.raises(ValueError, match=r"the weight of Linear.* holds NaN or inf"):
        kit.layer(weight, "wint8")


@pytest.mark.parametrize("shape", [(8,), (2, 8, 8), (0, 8)])
def test_weight_that_is_no_matrix(kit, shape):
    with pytest.raises(ValueError, match="must be a matrix"):
        kit.ql.quantize(kit.tensor(np.zeros(shape, np.float32)), "wint8")


def test_replacing_the_parameter_is_refused(kit, rng):
    layer = kit.layer(random(rng, (8, 64)), "wint8")
    layer._parameters["weight"] = kit.float_linear(random(rng, (8, 64))).weight
    with pytest.raises(RuntimeError, match="cannot be assigned"):
        layer(kit.tensor(random(rng, (1, 64))))


def test_assigning_a_scale_is_refused(kit, rng):
    layer = kit.layer(random(rng, (8, 64)), {"name": "tensor_wise_fp8", "input_scale": 0.1})
    for use in (lambda: layer(kit.tensor(random(rng, (1, 64)))), layer.state_dict):
        with pytest.raises(RuntimeError, match="input_scale cannot be assigned"):
            layer.input_scale = kit.float_linear(random(rng, (1, 1)), random(rng, 1)).bias
            use()


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused(torch_cpu, rng):
    from torch.fx.experimental.proxy_tensor import make_fx

    torch, layer = torch_cpu.lib, torch_cpu.layer(random(rng, (8, 64)), "wint8")
    x = torch_cpu.tensor(random(rng, (64, 3))).T
    for trace in (lambda: torch.jit.trace(layer, x), lambda: make_fx(layer)(x)):
        with pytest.raises(RuntimeError, match="cannot be traced"):
            trace()


def test_swapping_a_tensors_memory_is_noticed(torch_cpu, rng):
    layer, x = torch_cpu.layer(random(rng, (8, 64)), "wint8"), random(rng, (1, 64))
    assert_layer(torch_cpu, layer, x)
    layer.weight_scale.data = 2 * layer.weight_scale.data
    layer.weight.share_memory_()
    assert_layer(torch_cpu, layer, x)
    codes = layer._weight._tensors["weight"]
    codes.data = codes.data[:4].clone()
    with pytest.raises(ValueError, match=r"changed from outside.*\[8, 64\], got \[4, 64\]"):
        layer(torch_cpu.tensor(x))
