"""Paddle's `weight_quantize` layouts and Machete's packing, in and out."""

import numpy as np
import pytest

from qlayers import get_config
from tests.checkpoints.files import holder, linear, under, weight_of, words, write
from tests.checks import assert_layer
from tests.kits import random, same_bytes


def real(paddle_cpu, rng, bits, arch, group=-1, n=96, k=192, dtype="float16"):
    """What `weight_quantize` returns, and the weight that it stands for by Paddle's rounding rule."""
    assert k % 64 == 0, "weight_quantize corrupts the heap otherwise"
    floats = random(rng, (n, k), dtype, 0.05)
    quantize = paddle_cpu.nn.quant.weight_quantize
    tensors = quantize(paddle_cpu.weight(floats), f"weight_only_int{bits}", arch, group)
    codes, scales = map(paddle_cpu.array, tensors)
    steps = np.atleast_2d(scales).T[:, np.arange(k) // (k if group == -1 else group)].astype(np.float32)
    ratio, top = (floats.astype(np.float32) / steps).astype(np.float64), 2 ** (bits - 1) - 1
    return codes, scales, np.clip(np.trunc(ratio + np.copysign(0.5, ratio)), -top, top) * steps


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("arch", [70, 75, 80, 86, 89, 90, 100])
def test_paddles_real_output_goes_in_and_out(paddle_cpu, torch_cpu, rng, arch, bits):
    for group, dtype in [(-1, "float16"), (64, "bfloat16"), (128, "float16")]:
        codes, scales, expected = real(paddle_cpu, rng, bits, arch, group, dtype=dtype)
        config, layout = get_config(f"wint{bits}", group_size=group), {"layout": "paddle", "arch": arch}
        for kit in (paddle_cpu, torch_cpu):
            weight = kit.ql.import_weight(kit.tensor(codes), kit.tensor(scales), config, **layout)
            np.testing.assert_array_equal(kit.weight_array(weight.dequantize()), expected)
            exported = map(kit.array, kit.ql.export_weight(weight, **layout))
            assert all(map(same_bytes, exported, (codes, scales)))


@pytest.mark.parametrize(("bits", "group"), [(4, 128), (8, -1)])
def test_machete(kit, rng, bits, group):
    fields, scales = rng.integers(0, 2**bits, (13, 256)), random(rng, (2 if group > 0 else 1, 13), "float16")
    packed, config = words(fields, bits).T, get_config(f"wint{bits}", group_size=group)
    weight = kit.ql.import_weight(kit.tensor(packed), kit.tensor(scales), config, layout="machete")
    expected = (fields - 2 ** (bits - 1)) * scales.T.repeat(256 // len(scales), 1)
    np.testing.assert_array_equal(kit.weight_array(weight.dequantize()), expected)
    assert all(
        map(same_bytes, map(kit.array, kit.ql.export_weight(weight, layout="machete")), (packed, scales))
    )
    assert_layer(kit, kit.ql.Linear(weight), random(rng, (3, 256), "float16"))


@pytest.mark.parametrize(
    ("config", "k", "layout", "message"),
    [
        ("wint8", 64, {"layout": "paddle"}, "arch must be .* got None"),
        ("wint8", 64, {"layout": "marlin"}, "layout must be"),
        ("wint8", 64, {"layout": "machete", "arch": 90}, "takes no arch"),
        ("wint8", 96, {"layout": "paddle", "arch": 80}, "K of 64"),
        ("wint4", 60, {"layout": "machete"}, "multiple of 8"),
        ("wfp8", 64, {"layout": "machete"}, "not wfp8"),
        (None, 64, {"layout": "machete"}, "not a float weight"),
        ({"name": "wint4", "symmetric": False}, 64, {"layout": "machete"}, "zero points"),
        ({"name": "wint4", "group_size": 32}, 64, {"layout": "paddle", "arch": 80}, "not 32"),
    ],
)
def test_what_a_layout_cannot_hold(torch_cpu, rng, config, k, layout, message):
    weight = torch_cpu.ql.quantize(torch_cpu.weight(random(rng, (8, k))), config)
    with pytest.raises(ValueError, match=message):
        torch_cpu.ql.export_weight(weight, **layout)


@pytest.mark.parametrize(
    ("config", "scale", "message"),
    [("wint4", 1, r"shape \[2, 16\].*group_size=-1"), ("wint8", np.nan, "scales holds NaN")],
)
def test_scales_that_do_not_fit(torch_cpu, config, scale, message):
    tensors = map(torch_cpu.tensor, (np.zeros((8, 256), np.int8), np.full(8, scale, np.float16)))
    with pytest.raises(ValueError, match=message):
        torch_cpu.ql.import_weight(*tensors, config, layout="paddle", arch=80)


@pytest.mark.parametrize(
    ("options", "widths", "arch"),
    [
        ({"weight_quantize_algo": "weight_only_int4", "group_size": 64}, (4, 4), 80),
        ({"weight_quantize_algo": {"weight_only_int4": ["a"], "weight_only_int8": ["b"]}}, (4, 8), 70),
        ({"quantization": "wint8", "is_quantized": True, "kv_cache_quant_type": "int8"}, (8, 8), 90),
        ({"quantization": "mix_quant", "dense_quant_type": "wint8", "moe_quant_type": "wint4"}, (8, 4), 80),
    ],
)
def test_folders(cpu_kit, paddle_cpu, rng, tmp_path, options, widths, arch):
    kit, square = cpu_kit, random(rng, (8, 8))
    tensors, expected = {"square.weight": square.T}, {}
    for path, bits, name in zip("ab", widths, ("weight_scale", "quant_scale"), strict=True):
        codes, scales, expected[path] = real(paddle_cpu, rng, bits, arch, options.get("group_size", -1))
        tensors |= under(path, quant_weight=codes, **{name: scales})
    model = holder(kit, a=linear(kit, 96, 192), b=linear(kit, 96, 192), square=linear(kit, 8, 8))
    with pytest.raises(ValueError, match=r"a\.quant_weight .* paddle_arch must be"):
        kit.ql.load_checkpoint(model, write(tmp_path, options, tensors))
    kit.ql.load_checkpoint(model, tmp_path, paddle_arch=arch)
    np.testing.assert_array_equal([weight_of(kit, model.a), weight_of(kit, model.b)], [*expected.values()])
    np.testing.assert_array_equal(kit.weight_array(model.square.weight), square)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_quantize_algo": "llm.int8"}, "weight_quantize_algo"),
        ({"weight_quantize_algo": {"nf4": [".*"]}}, "weight_quantize_algo"),
        ({"quantization": "wint2"}, "quantization"),
        ({"quantization": "mix_quant", "dense_quant_type": "w4a8"}, "dense_quant_type"),
        ({"quantization": "wint8", "apply_hadamard": True}, "apply_hadamard"),
        ({"quantization": "wint4"}, r"quant_weight must have shape \[4, 64\]"),
    ],
)
def test_folders_that_are_refused(torch_cpu, tmp_path, options, message):
    tensors = under("a", quant_weight=np.zeros((8, 64), np.int8), weight_scale=np.ones(8, np.float16))
    model = holder(torch_cpu, a=linear(torch_cpu, 8, 64))
    with pytest.raises(ValueError, match=message):
        torch_cpu.ql.load_checkpoint(model, write(tmp_path, options, tensors), paddle_arch=80)
