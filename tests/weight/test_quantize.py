"""What quantizing stores."""

import numpy as np
import pytest

from qlayers import get_config
from qlayers._config.config import weight_format
from qlayers._weight.weight import build_weight
from shared_kernels.formats import QuantTensors
from tests import reference
from tests.checks import CONFIGS, DTYPES, cpu_quantize, stored_weight
from tests.kits import random, same_bytes

pytestmark = pytest.mark.filterwarnings("ignore:Skip loading for weight_format")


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
    tensors = cpu_quantize(format, weight)

    q = kit.ql.quantize(kit.weight(weight), config)
    state = kit.state(q)
    state.pop("input_scale", None)
    assert all(same_bytes(*pair) for pair in zip(state.values(), tensors.present(), strict=True))

    stored = stored_weight(state, config, 333)
    assert np.array_equal(kit.weight_array(q.dequantize()), stored.astype(np.float32))
    if format.element.is_integer:
        # Half a step, and at the ends of a range what rounding the scale adds to that.
        step = reference.spread(format, state["weight_scale"].astype(np.float64), *weight.shape)
        slack = 2**format.element.bits * {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-22}[dtype]
        assert (abs(stored - weight.astype(np.float64)) <= step * (0.5 + slack)).all()


@pytest.mark.parametrize("shape", [(1, 5), (3, 1001), (9, 2049), (32, 4096), (33, 4099), (5000, 3)], ids=str)
def test_a_scale_per_tensor_follows_its_largest_value_wherever_it_lies(kit, rng, shape):
    config = CONFIGS["tensor_wise_fp8"]
    for place in (0, rng.integers(shape[0] * shape[1]), -1):
        weight = random(rng, shape, "bfloat16")
        weight.flat[place] = -77
        state = kit.state(kit.ql.quantize(kit.weight(weight), config))
        tensors = cpu_quantize(weight_format(config, "bfloat16"), weight)
        assert state["weight_scale"].item() == np.float32(77) / 448
        assert same_bytes(state["weight"], tensors.codes)


def load_planes(kit, config, dtype, tensors, k):
    layer = kit.layer(
        np.ones((len(tensors.codes), k), reference.dtype(dtype)), get_config(config, activations=None)
    )
    # Built directly, as loading refuses the NaN scales that the kernels must still decode.
    state = dict(zip(layer._weight.state_dict(), tensors.map(kit.tensor).present(), strict=True))
    return kit.ql.Linear(build_weight(layer._weight._spec, state))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", ["wint4-g32", "wint8-g-1", "wfp8", "mxfp8", "mxfp6", "e2m3-a6", "mxfp4", "nvfp4"]
)
def test_every_code_decodes_exactly(kit, name, dtype):
    """Each row holds one code, in a column of its own, so that a NaN spoils no other."""
    format = weight_format(CONFIGS[name], dtype)
    count = 2**format.element.bits
    fields = np.full((256, 256), format.element.offset, np.uint8)
    np.fill_diagonal(fields, np.arange(256) % count)
    specs = format.tensor_specs(256, 256)
    scales = np.ones(specs.scales.shape, reference.dtype(format.scale_dtype)).view(specs.scales.dtype)
    tensors = QuantTensors(
        reference.pack(format.element, fields), scales, outer=specs.outer and np.ones(1, np.float32)
    )
    layer, expected = (
        load_planes(kit, CONFIGS[name], dtype, tensors, 256),
        reference.dequantize(format, tensors, 256),
    )
    assert np.array_equal(kit.weight_array(layer.dequantized_weight()), expected, equal_nan=True)
    for tokens in (1, 20):
        y = kit.array(layer(kit.tensor(np.ones((tokens, 256), reference.dtype(dtype)))))
        assert np.array_equal(y[-1].astype(np.float64), expected.diagonal(), equal_nan=True)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_scale_byte_decodes_exactly(kit, name):
    format = weight_format(CONFIGS[name], "bfloat16")
    k, specs = format.block[1], format.tensor_specs(256, format.block[1])
    fields = np.zeros((256, k), np.uint8)
    fields[:, 3] = 2  # 1.0
    scales = np.arange(256, dtype=np.uint8).view(specs.scales.dtype)[:, None]
    tensors = QuantTensors(
        reference.pack(format.element, fields), scales, outer=specs.outer and np.ones(1, np.float32)
    )
    layer, expected = load_planes(kit, name, "bfloat16", tensors, k), reference.dequantize(format, tensors, k)
    assert np.array_equal(kit.weight_array(layer.dequantized_weight()), expected, equal_nan=True)
    for tokens in (1, 20):
        y = kit.array(layer(kit.tensor(np.ones((tokens, k), reference.dtype("bfloat16")))))
        assert np.array_equal(y[-1].astype(np.float64), expected[:, 3], equal_nan=True)


def test_plain_layout(kit):
    def state(weight, config):
        arrays = kit.state(kit.layer(np.array([weight], np.float32), config))
        return arrays.pop("weight_format").tobytes().decode().strip(), {
            k: a.tolist() for k, a in arrays.items()
        }

    assert state([-16, 14, 2, 0, -2], "wint4") == (
        "v1 int4 1x128 weight_scale",
        {"weight": [[0xF0, 0x89, 0x07]], "weight_scale": [[2.0]]},
    )
    assert state([-1, 254, 0], get_config("wint8", symmetric=False)) == (
        "v1 int8 1x-1 weight_scale weight_zero_point",
        {"weight": [[-128, 127, -127]], "weight_scale": [[1.0]], "weight_zero_point": [[-127]]},
    )


def test_strided_weight_is_read_where_it_lies(kit, rng):
    whole = kit.tensor(random(rng, (90, 150), "float16"))
    for view in (whole.T, whole[3::2, 1:]):
        dense = kit.tensor(kit.array(view))
        assert same_bytes(
            kit.state(kit.ql.quantize(view, "wint4")), kit.state(kit.ql.quantize(dense, "wint4"))
        )


@pytest.mark.parametrize(
    "config",
    ["wint8", "wint4", CONFIGS["wint4-g32-zeros"], CONFIGS["wint4-g-1"], "block_wise_fp8", "mxfp6", "nvfp4"],
    ids=str,
)
def test_a_layer_holds_little_more_than_codes_and_scales(kit, rng, config):
    layer = kit.layer(random(rng, (1024, 4096), "bfloat16"), config)
    layer(kit.tensor(random(rng, (1, 4096), "bfloat16")))
    held = sum(np.prod(t.shape) * t.element_size() for t in [*layer.parameters(), *layer.buffers()])
    assert held == layer._weight.nbytes <= 1.03 * sum(array.nbytes for array in kit.state(layer).values())
