"""The `framework` back end against the CPU's quantizer and the float64 reference."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from qlayers._config.schemes import ACTIVATIONS
from qlayers._engines import floor
from qlayers._engines.engine import Method
from qlayers._engines.fallback import decoder
from qlayers._engines.fallback.codecs import tables
from qlayers._engines.fallback.engine import FEW_TOKENS, FrameworkEngine
from qlayers._framework.protocol import Device
from shared_kernels import cpu
from shared_kernels.backend import FLOOR_ROWS, Matrix
from shared_kernels.dlpack import pointer
from shared_kernels.formats import E4M3, E8M0, WHOLE, Format
from tests import reference
from tests.checks import DTYPES, assert_product
from tests.kernels import test_cpu_decode
from tests.kernels.test_cpu_decode import (
    NVFP4,
    WINT4,
    check_codes,
    check_every_scale,
    every_element,
    every_scale_dtype,
    name,
)
from tests.kernels.test_cpu_quantize import assert_same_bytes, poisoned, quantize, weights
from tests.kits import random, same_bytes
from tests.reference import dtype, random_planes

FORMATS = {
    f"{name(format)}-{format.scale_rounding}": format
    for format in (
        *test_cpu_decode.FORMATS,
        *ACTIVATIONS.values(),
        Format(E4M3, (128, 128), E8M0, scale_rounding="up"),
        replace(NVFP4, outer_scale=False),
    )
}
METHOD = Method("framework", "it is under test")
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """So that small matrices take several, the last one ragged."""
    monkeypatch.setattr(decoder, "SLICE_VALUES", 8000)
    monkeypatch.setattr(floor, "SCRATCH_VALUES", 8000)


@pytest.fixture
def kit(framework_kit):
    return framework_kit


def engine(kit, format, n, k, activations=None):
    device = kit.framework.device(kit.tensor(np.zeros(1, np.float32)))
    return FrameworkEngine(kit.framework, device, Matrix(format, n, k, activations), METHOD)


def quantized(kit, format, w, **options):
    return engine(kit, format, *w.shape).quantize(kit.tensor(w), **options).map(kit.array)


def dequantized(kit, format, tensors, k):
    return kit.array(
        engine(kit, format, len(tensors.codes), k).dequantize(tensors.map(kit.tensor), "float32")
    )


def column_major(kit, array):
    if array.dtype.name == E4M3.name:  # Paddle cannot transpose FP8.
        return column_major(kit, array.view(np.uint8)).view(kit.lib.float8_e4m3fn)
    return kit.tensor(array.T).t()


@every_format
def test_quantize_gives_the_cpus_bytes(kit, format):
    for w in (
        weights(1, 1),
        weights(3, 15),
        weights(259, 151),
        weights(70, 64, (-149, -115)),
        weights(70, 64, (-140, 125)),
        np.zeros((2, 40), np.float32),
    ):
        assert_same_bytes(quantized(kit, format, w), quantize(format, w))
    w = weights(35, 150)
    assert_same_bytes(quantized(kit, format, w, eps=1e-4), quantize(format, w, eps=1e-4))


@every_format
def test_non_finite_values_give_the_cpus_bytes(kit, format):
    for bad in (np.nan, -np.nan, np.inf, -np.inf):
        w = weights(9, 150)
        w[8, 149] = bad
        assert_same_bytes(quantized(kit, format, w), quantize(format, w))


@every_format
@pytest.mark.parametrize("source_dtype", DTYPES)
def test_source_may_have_any_strides_and_dtype(kit, format, source_dtype):
    w = weights(132, 150).astype(dtype(source_dtype))
    tensor = kit.tensor(w)
    for source, transposed, expected in (
        (tensor, True, w.T),
        (tensor[1::2, 3::2], False, w[1::2, 3::2]),
        (tensor.reshape([4, 33, 150])[:, 1:3], False, w.reshape(4, 33, 150)[:, 1:3].reshape(8, 150)),
    ):
        tensors = engine(kit, format, *expected.shape).quantize(source, transposed=transposed)
        assert_same_bytes(tensors.map(kit.array), quantize(format, expected))
    assert same_bytes(kit.array(tensor), w)


@every_format
def test_scales_may_be_given_or_go_into_a_strided_tensor(kit, format):
    w = weights(130, 150)
    expected = quantize(format, w)
    into = column_major(kit, poisoned(format, *w.shape).scales)
    found = engine(kit, format, *w.shape).quantize(kit.tensor(w), into=into)
    assert found.scales is into
    assert_same_bytes(found.map(kit.array), expected)

    if not format.zero_point:
        outer = None if expected.outer is None else kit.tensor(expected.outer)
        cpu.quantize(format, w * 3, expected, given="scales")
        assert_same_bytes(quantized(kit, format, w * 3, scales=into, outer=outer), expected)


def test_the_outer_scale_may_be_given(kit):
    w, outer = weights(40, 100, (-10, 10)), np.float32([0.013])
    expected = poisoned(NVFP4, *w.shape)._replace(outer=outer)
    cpu.quantize(NVFP4, w, expected, given="outer")
    assert_same_bytes(quantized(kit, NVFP4, w, outer=kit.tensor(outer)), expected)


@every_element
@pytest.mark.parametrize("scale", [0.5, 0.3, 0, np.nan])
def test_every_half_rounds_and_saturates_as_on_the_cpu(kit, element, scale):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)[None]
    format, scales = Format(element, (WHOLE, WHOLE), "float32"), np.float32([[scale]])
    expected = poisoned(format, *halves.shape)._replace(scales=scales)
    cpu.quantize(format, halves, expected, given="scales")
    assert_same_bytes(quantized(kit, format, halves, scales=kit.tensor(scales)), expected)


@every_format
@pytest.mark.parametrize("n, k", [(0, 32), (4, 0)])
def test_empty_matrices(kit, format, n, k):
    served = engine(kit, format, n, k)
    tensors = served.quantize(kit.framework.empty((n, k), "float32", served.device))
    assert tensors.map(lambda t: (tuple(t.shape), kit.framework.dtype(t))) == format.tensor_specs(n, k)
    assert list(served.dequantize(tensors, "float16", transposed=True).shape) == [k, n]

    bias, x = np.arange(n, dtype=np.float32), kit.tensor(np.ones((3, k), np.float32))
    assert same_bytes(kit.array(served.linear(tensors, x, kit.tensor(bias))), np.tile(bias, (3, 1)))


@every_element
def test_every_code_decodes(kit, element):
    check_codes(partial(dequantized, kit), element, np.arange(256)[:, None] + 5 * np.arange(7))


@every_scale_dtype
def test_every_scale_decodes(kit, scale_dtype):
    check_every_scale(partial(dequantized, kit), scale_dtype, 64)


@every_format
def test_dequantize_gives_the_cpus_bytes(kit, rng, format):
    tensors, served = random_planes(format, 259, 151, rng), engine(kit, format, 259, 151)
    strided = tensors.map(lambda tensor: column_major(kit, tensor))
    for out_dtype in DTYPES:
        expected = test_cpu_decode.dequantize(format, tensors, 151, out_dtype)
        assert same_bytes(kit.array(served.dequantize(tensors.map(kit.tensor), out_dtype)), expected)
        assert same_bytes(kit.array(served.dequantize(strided, out_dtype, transposed=True)), expected.T)


@every_format
def test_resident_planes_are_dense_and_overwritten_in_place(kit, rng, format):
    served, (first, second) = (
        engine(kit, format, 130, 150),
        (random_planes(format, 130, 150, rng) for _ in "12"),
    )
    resident = served.resident(first.map(lambda tensor: column_major(kit, tensor))).map(
        kit.framework.parameter
    )
    assert all(kit.framework.view(tensor).is_dense for tensor in resident.present())
    assert_same_bytes(served.plain(resident).map(kit.array), first)

    addresses = resident.map(pointer)
    served.overwrite(resident, second.map(kit.tensor))
    assert resident.map(pointer) == addresses
    assert_same_bytes(served.plain(resident).map(kit.array), second)


@every_format
@pytest.mark.parametrize("x_dtype", DTYPES)
@pytest.mark.parametrize("tokens", [3, FEW_TOKENS])
def test_linear_matches_float64(kit, rng, format, x_dtype, tokens):
    tensors, x = random_planes(format, 300, 151, rng), random(rng, (2, tokens, 151), x_dtype)
    bias, weight = random(rng, 300, x_dtype), reference.dequantize(format, tensors, 151)
    y = engine(kit, format, 300, 151).linear(tensors.map(kit.tensor), kit.tensor(x), kit.tensor(bias))
    assert kit.framework.dtype(y) == x_dtype
    rounded, on_floor = kit.on_gpu and format.block[1] != WHOLE, kit.on_gpu and 2 * tokens > FEW_TOKENS
    assert_product(kit.array(y), x, weight, bias, rounded, floor=on_floor)


@every_format
@pytest.mark.parametrize("x_dtype", DTYPES[:2])
@pytest.mark.parametrize("tokens", [1, 20, FEW_TOKENS + 1])
def test_other_devices_multiply_in_the_dtype_of_x(torch_cpu, rng, monkeypatch, format, x_dtype, tokens):
    """torch's CPU has the 16-bit ops of such a device."""
    kit, ops, seen = torch_cpu, type(torch_cpu.framework.ops), set()

    def matmul(_, x, weight):
        seen.update({x.dtype, weight.dtype})
        return x.float() @ weight.float().mT

    def linear(*arguments, real=ops.linear):
        seen.update({arguments[1].dtype, arguments[2].dtype})
        return real(*arguments)

    monkeypatch.setattr(decoder, "FLOAT32_PLATFORMS", ())
    for name_, stand_in in {"matmul": matmul, "linear": linear, "widens": lambda *_: True}.items():
        monkeypatch.setattr(ops, name_, stand_in)
    tensors, x = random_planes(format, 300, 160, rng), random(rng, (tokens, 160), x_dtype)
    bias, weight = random(rng, 300, x_dtype), reference.dequantize(format, tensors, 160)
    y = engine(kit, format, 300, 160).linear(tensors.map(kit.tensor), kit.tensor(x), kit.tensor(bias))
    assert seen == {getattr(kit.lib, x_dtype)}
    assert_product(kit.array(y), x, weight, bias, format.block[1] != WHOLE, floor=tokens > FEW_TOKENS)


@every_format
def test_few_tokens_scale_each_groups_sums(kit, rng, monkeypatch, format):
    """The CPU is made to take this path too. A token that is not finite spoils no other."""
    monkeypatch.setattr(decoder, "FLOAT32_PLATFORMS", ())
    tensors, x = random_planes(format, 300, 151, rng), random(rng, (3, 151))
    x[2, 150] = np.inf
    y = kit.array(engine(kit, format, 300, 151).linear(tensors.map(kit.tensor), kit.tensor(x), None))
    assert_product(y[:2], x[:2], reference.dequantize(format, tensors, 151))
    assert not np.isfinite(y[2]).any()


@pytest.mark.parametrize("activations", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations_are_quantized_as_on_the_cpu(kit, rng, activations):
    tensors, x = random_planes(WINT4, 70, 151, rng), random(rng, (60, 151))
    served, resident = engine(kit, WINT4, 70, 151, activations), tensors.map(kit.tensor)
    codes = quantize(activations, x)
    y = kit.array(served.linear(resident, kit.tensor(x), None))
    assert_product(
        y, reference.dequantize(activations, codes, 151), reference.dequantize(WINT4, tensors, 151)
    )
    given = served.quantized_linear(resident, activations, codes.map(kit.tensor), None, "float32")
    assert same_bytes(kit.array(given), y)


def test_a_static_input_scale_saturates(kit, rng):
    tensors, x = random_planes(WINT4, 8, 64, rng), random(rng, (5, 64), scale=10)
    served, scale = engine(kit, WINT4, 8, 64, ACTIVATIONS["fp8_per_tensor"]), np.float32([2**-8])
    y = served.linear(tensors.map(kit.tensor), kit.tensor(x), None, kit.tensor(scale))
    rounded = np.clip(x / scale, -448, 448).astype(dtype(E4M3.name)).astype(np.float64) * scale
    assert_product(kit.array(y), rounded, reference.dequantize(WINT4, tensors, 64))


def test_autocast_changes_nothing(kit, rng):
    served = engine(kit, NVFP4, 40, 96, NVFP4)
    operands = random_planes(NVFP4, 40, 96, rng).map(kit.tensor), kit.trainable(random(rng, (5, 96))), None
    expected = kit.array(served.linear(*operands))
    if kit.name == "torch":
        autocast = kit.lib.autocast(kit.device, kit.lib.bfloat16)
    else:
        autocast = kit.lib.amp.auto_cast(level="O2", dtype="bfloat16")
    with autocast:
        y = served.linear(*operands)
    assert same_bytes(kit.array(y), expected) and not kit.framework.needs_gradient(y, None)


def test_operands_are_checked_before_any_op(kit, rng, monkeypatch):
    served, resident = engine(kit, WINT4, 8, 64), random_planes(WINT4, 8, 64, rng).map(kit.tensor)
    monkeypatch.setattr(type(kit.framework), "ops", None)
    with pytest.raises(ValueError, match=r"\[\.\.\., 64\], got \[2, 63\]"):
        served.linear(resident, kit.tensor(random(rng, (2, 63))), None)
    with pytest.raises(ValueError, match="changed from outside"):
        served.linear(resident._replace(codes=resident.codes[:4]), kit.tensor(random(rng, (2, 64))), None)


def test_weights_are_handled_in_slices_and_never_viewed(kit, rng, monkeypatch):
    w, x = kit.tensor(random(rng, (1000, 128))), kit.tensor(random(rng, (2, 128)))
    served, ops, sizes = engine(kit, NVFP4, 1000, 128, NVFP4), type(kit.framework.ops), []

    def measured(op):
        def run(*arguments):
            result = op(*arguments)
            sizes.append(np.prod(result.shape))
            return result

        return run

    tables(kit.framework, served.device)  # They come from NumPy, through a view.
    monkeypatch.setattr(type(kit.framework), "view", lambda *_: pytest.fail("took a DLPack view"))
    for op in ("cast", "where", "concat", "take"):
        monkeypatch.setattr(ops, op, measured(getattr(ops, op)))
    served.linear(served.resident(served.quantize(w)), x, None)
    assert max(sizes) == FLOOR_ROWS * 128


@every_format
def test_ops_stay_on_the_weights_device_and_read_nothing_back(torch_cpu, format):
    """A meta tensor has no values to read, and mixes with no tensor of the current device."""
    framework, meta = torch_cpu.framework, Device("meta")
    served = FrameworkEngine(framework, meta, Matrix(format, 40, 100, format), METHOD)
    w, x, bias = (framework.empty(shape, "float16", meta) for shape in ((40, 100), (3, 100), (40,)))
    assert framework.device(served.linear(served.quantize(w), x, bias)) == meta


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [None, *ACTIVATIONS.values()], ids=["float", *ACTIVATIONS])
def test_a_captured_graph_replays_with_new_x(torch_gpu, rng, activations):
    kit, torch = torch_gpu, torch_gpu.lib
    served, x = engine(kit, NVFP4, 70, 151, activations), kit.tensor(random(rng, (4, 151), "float16"))
    resident, graph = random_planes(NVFP4, 70, 151, rng).map(kit.tensor), torch.cuda.CUDAGraph()
    served.linear(resident, x, None)  # cuBLAS cannot start up inside a capture.
    with torch.cuda.graph(graph):
        y = served.linear(resident, x, None)
    x.copy_(kit.tensor(random(rng, (4, 151), "float16")))
    graph.replay()
    assert same_bytes(kit.array(y), kit.array(served.linear(resident, x, None)))
