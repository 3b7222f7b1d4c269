"""What quantizing stores."""

import numpy as np
import pytest

from qlayers import get_config
from qlayers._config import weight_format
from shared_kernels import cpu
from tests import reference
from tests.checks import CONFIGS, DTYPES, stored_weight
from tests.kits import random, same_bytes


def awkward_weight(rng, dtype):
    weight = random(rng, (70, 333), dtype, 0.05)
    weight[0] = 0
    weight[1] = abs(weight[1])
    weight[2] = -abs(weight[2])
    weight[3] *= weight.dtype.type(1e-4)
    weight[4, 5] = 1000
    weight[5] = rng.integers(-16, 15, 333) / 2  # ties
    weight[6] = -0.0
    return weight


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_every_framework_and_device_stores_the_same_bytes(kit, rng, config, dtype):
    weight = awkward_weight(rng, dtype)
    format = weight_format(config, dtype)
    planes = format.planes(*weight.shape).map(lambda spec: np.empty(spec.shape, spec.dtype))
    cpu.quantize(format, weight, planes)

    q = kit.ql.quantize(kit.weight(weight), config)
    state = kit.state(q)
    assert all(same_bytes(*pair) for pair in zip(state.values(), planes.present(), strict=True))

    stored = stored_weight(state, config, 333)
    assert same_bytes(kit.weight_array(q.dequantize()), stored.astype(np.float32))
    # Half a step, and at the ends of a range what rounding the scale adds to that.
    step = reference.spread(format, state["weight_scale"].astype(np.float64), *weight.shape)
    slack = 2**format.element.bits * {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-22}[dtype]
    assert (abs(stored - weight.astype(np.float64)) <= step * (0.5 + slack)).all()


def test_plain_layout(kit):
    state = kit.state(kit.layer(np.array([[-16, 14, 2, 0, -2]], np.float32), "wint4"))
    assert state["weight"].tolist() == [[0xF0, 0x89, 0x07]] and state["weight_scale"].tolist() == [[2.0]]
    state = kit.state(kit.layer(np.array([[-1, 254, 0]], np.float32), get_config("wint8", symmetric=False)))
    assert {name: array.tolist() for name, array in state.items()} == {
        "weight": [[-128, 127, -127]],
        "weight_scale": [[1.0]],
        "weight_zero_point": [[-127]],
    }


def test_strided_weight_is_read_where_it_lies(kit, rng):
    whole = kit.tensor(random(rng, (90, 150), "float16"))
    for view in (whole.T, whole[3::2, 1:]):
        dense = kit.tensor(kit.array(view))
        assert same_bytes(
            kit.state(kit.ql.quantize(view, "wint4")), kit.state(kit.ql.quantize(dense, "wint4"))
        )


@pytest.mark.parametrize(
    "config", ["wint8", "wint4", CONFIGS["wint4-g32-zeros"], CONFIGS["wint4-g-1"]], ids=str
)
def test_a_layer_holds_little_more_than_codes_and_scales(kit, rng, config):
    layer = kit.layer(random(rng, (1024, 4096), "bfloat16"), config)
    layer(kit.tensor(random(rng, (1, 4096), "bfloat16")))
    held = sum(kit.array(tensor).nbytes for tensor in [*layer.parameters(), *layer.buffers()])
    assert held == layer._weight.nbytes <= 1.03 * sum(array.nbytes for array in kit.state(layer).values())
