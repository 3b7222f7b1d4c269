"""Each format gives the weight that its writer meant."""

import json

import numpy as np
import pytest

from tests.checkpoints.files import (
    GPTQ,
    SAMPLES,
    gptq,
    holder,
    linear,
    model_for,
    sample,
    under,
    weight_of,
    words,
    write,
)
from tests.checks import assert_layer
from tests.kits import random, same_bytes
from tests.layers.parallel.loads import assert_rank
from tests.reference import dtype

# The scheme and the activations of each sample.
SCHEMES = {
    "awq_gemm": ("wint4", None),
    "compressed_tensors_fp8": ("tensor_wise_fp8", "fp8_per_tensor"),
    "compressed_tensors_fp8_block": ("block_wise_fp8", "fp8_per_group"),
    "compressed_tensors_fp8_dynamic": ("wfp8afp8", "fp8_per_token"),
    "compressed_tensors_mxfp4a16": ("mxfp4", None),
    "compressed_tensors_mxfp6a16": ("mxfp6", None),
    "compressed_tensors_mxfp8": ("mxfp8", "mxfp8"),
    "compressed_tensors_nvfp4a16": ("nvfp4", None),
    "compressed_tensors_w4a16": ("wint4", None),
    "compressed_tensors_w4afp8": ("wint4", "fp8_per_token"),
    "compressed_tensors_w8a16": ("wint8", None),
    "compressed_tensors_w8a8": ("w8a8", "int8_per_token"),
    "gptq_v1": ("wint4", None),
    "modelopt_nvfp4": ("nvfp4", None),
}


def assert_loads(kit, folder, expected):
    layer = kit.ql.load_checkpoint(holder(kit, proj=linear(kit, *expected.shape)), folder).proj
    np.testing.assert_array_equal(weight_of(kit, layer), expected.astype(np.float32))
    return layer


def fp8_codes(rng, n, k):
    return random(rng, (n, k), "float8_e4m3fn", 20)


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_samples_give_their_weight_and_run(kit, rng, name):
    _, tensors, expected = sample(name)
    model = model_for(kit, tensors, expected)
    assert kit.ql.load_checkpoint(model, SAMPLES / name) is model
    config, state, weight = model.proj.quant_config, kit.state(model), weight_of(kit, model.proj)
    assert (config.name, config.activations) == SCHEMES[name]
    if expected.dtype == np.float32:  # The writer multiplied its two scales first: up to three roundings.
        np.testing.assert_allclose(weight, expected, rtol=3 * 2.0**-24)
    else:
        np.testing.assert_array_equal(weight.astype(expected.dtype).astype("f4"), expected.astype("f4"))
    for key in tensors.keys() & {"proj.bias", "proj.input_scale"}:
        assert state[key].tolist() == tensors[key].tolist()
    assert_layer(kit, model.proj, random(rng, (3, expected.shape[1]), expected.dtype.name))


@pytest.mark.parametrize(("version", "format", "stored"), [(1, "gptq", 0x77), (2, "gptq_v2", 0x88)])
def test_gptq_codes_at_the_zero_point_are_zero(kit, rng, tmp_path, version, format, stored):
    tensors, _ = gptq(rng, "proj", 16, 64, version=version, codes=8, zeros=8)
    assert set(tensors["proj.qzeros"].tobytes()) == {stored}
    write(tmp_path, GPTQ | {"sym": True, "checkpoint_format": format}, tensors)
    assert assert_loads(kit, tmp_path, np.zeros((16, 64))).quant_config.symmetric


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("bits", "group", "ours"), [(4, 256, 128), (4, 96, 32), (8, 64, 64), (8, -1, -1)])
def test_gptq_bits_and_groups(kit, rng, tmp_path, version, bits, group, ours):
    tensors, expected = gptq(rng, "proj", 24, 416, bits, group, version)
    options = {
        "bits": bits,
        "group_size": group,
        "desc_act": True,
        "format": ["gptq", "gptq_v2"][version - 1],
    }
    assert (
        assert_loads(kit, write(tmp_path, GPTQ | options, tensors), expected).quant_config.group_size == ours
    )


@pytest.mark.parametrize(("bits", "group"), [(4, 128), (4, 256), (8, 96)])
def test_gptq_act_order_loads_runs_and_is_saved(kit, rng, tmp_path, bits, group):
    tensors, expected = gptq(rng, "proj", 24, 416, bits, group, order=rng.permutation(416))
    write(tmp_path, GPTQ | {"bits": bits, "group_size": group, "desc_act": True}, tensors)
    layer = assert_loads(kit, tmp_path, expected)
    assert layer.method.name == kit.method
    assert_rank(kit, rng, layer, expected)
    kit.ql.save_checkpoint(holder(kit, proj=layer), tmp_path)
    assert same_bytes(kit.state(assert_loads(kit, tmp_path, expected)), kit.state(layer))


def test_compressed_tensors_act_order_and_reloads(kit, rng, tmp_path):
    weights = {"num_bits": 4, "group_size": 32, "actorder": "group"}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    model, in_order = holder(kit, proj=linear(kit, 8, 128)), np.arange(128, dtype=np.int32) // 32
    for g_idx in (in_order, rng.permutation(in_order), rng.permutation(in_order), in_order):
        codes, scales = rng.integers(0, 16, (8, 128)), random(rng, (8, 4), "float16")
        tensors = under("proj", weight_packed=words(codes, 4), weight_scale=scales, weight_g_idx=g_idx)
        write(tmp_path, {"quant_method": "compressed-tensors", "config_groups": groups}, tensors)
        assert_rank(kit, rng, kit.ql.load_checkpoint(model, tmp_path).proj, (codes - 8) * scales[:, g_idx])


def test_awq_subtracts_every_zero_point(kit, rng, tmp_path):
    codes, zeros = rng.integers(0, 16, (32, 16)), np.arange(16)[None]
    order = np.arange(16).reshape(2, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    qweight, qzeros = words(codes[:, order], 4), words(zeros[:, order], 4)
    tensors = under("proj", qweight=qweight, qzeros=qzeros, scales=np.ones((1, 16), np.float16))
    write(tmp_path, {"quant_method": "awq", "bits": 4, "group_size": 32}, tensors)
    assert_loads(kit, tmp_path, (codes - zeros).T)


def test_compressed_tensors_groups_of_layers(kit, rng, tmp_path):
    """Packed zero points with odd sides, INT8 per tensor, and a layer that stays float."""
    codes, zeros = rng.integers(0, 16, (13, 75)), rng.integers(0, 16, (13, 3))
    scales, bytes_ = random(rng, (13, 3), "float16"), rng.integers(-128, 128, (13, 75), np.int8)
    int4 = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
    groups = {
        "all": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "tensor"}},
        "some": {"targets": ["re:^u"], "weights": int4},
    }
    tensors = {
        **under(
            "up", weight_packed=words(codes, 4), weight_scale=scales, weight_zero_point=words(zeros.T, 4).T
        ),
        **under("down", weight=bytes_, weight_scale=np.array(0.25, np.float32)),
        **under("head", weight=random(rng, (13, 75))),
    }
    write(
        tmp_path, {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["head"]}, tensors
    )
    model = holder(kit, **{name: linear(kit, 13, 75) for name in ("up", "down", "head")})
    kit.ql.load_checkpoint(model, tmp_path)
    group = np.arange(75) // 32
    np.testing.assert_array_equal(weight_of(kit, model.up), (codes - zeros[:, group]) * scales[:, group])
    np.testing.assert_array_equal(weight_of(kit, model.down), bytes_ * 0.25)
    np.testing.assert_array_equal(kit.weight_array(model.head.weight), tensors["head.weight"])


@pytest.mark.parametrize(
    ("scale_dtype", "side", "scale_format"),
    [
        ("float32", 128, None),
        ("bfloat16", 256, None),
        ("float32", 128, "ue8m0"),
        ("uint8", 128, "ue8m0"),
        ("float8_e8m0fnu", 128, None),
    ],
)
def test_block_fp8_with_ragged_edges(kit, rng, tmp_path, scale_dtype, side, scale_format):
    codes, rows, columns = fp8_codes(rng, 130, 300), np.arange(130) // side, np.arange(300) // side
    powers = rng.integers(-9, -2, (rows[-1] + 1, columns[-1] + 1))
    stored = (powers + 127 if scale_dtype == "uint8" else 2.0**powers).astype(dtype(scale_dtype))
    options = {"quant_method": "fp8", "weight_block_size": [side, side], "scale_fmt": scale_format}
    write(tmp_path, options, under("proj", weight=codes, weight_scale_inv=stored))
    layer = assert_loads(kit, tmp_path, codes.astype(np.float64) * 2.0 ** powers[rows][:, columns])
    assert layer.quant_config.scale_rounding == ("up" if scale_format else None)


@pytest.mark.parametrize(
    "options",
    [
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        {"quant_method": "fp8", "activation_scheme": "static"},
    ],
)
def test_static_fp8(kit, rng, tmp_path, options):
    codes, scale = fp8_codes(rng, 8, 64), np.array(0.125, np.float32)
    write(
        tmp_path, options, under("proj", weight=codes, weight_scale=scale, input_scale=np.array(1 / 16, "f4"))
    )
    assert assert_loads(kit, tmp_path, codes.astype(np.float64) / 8).quant_config.input_scale == 0.0625


def calibrated_nvfp4(writer):
    """The sample's weight, under inputs whose outer scale is 1/64."""
    if writer == "modelopt":
        options, tensors, expected = sample("modelopt_nvfp4")
        return (
            options | {"quant_algo": "NVFP4"},
            tensors | {"proj.input_scale": np.array(1 / 64, "f4")},
            expected,
        )
    options, tensors, expected = sample("compressed_tensors_nvfp4a16")
    group = options["config_groups"]["group_0"]
    group["input_activations"] = group["weights"] | {"dynamic": "local"}
    return options, tensors | {"proj.input_global_scale": np.array([64], "f4")}, expected


@pytest.mark.parametrize("writer", ["modelopt", "compressed-tensors"])
def test_calibrated_nvfp4(kit, rng, tmp_path, writer):
    options, tensors, expected = calibrated_nvfp4(writer)
    layer = kit.ql.load_checkpoint(model_for(kit, tensors, expected), write(tmp_path, options, tensors)).proj
    assert (layer.quant_config.activations, layer.quant_config.input_scale) == ("nvfp4", 1 / 64)
    assert kit.state(layer)["input_scale"].tolist() == [1 / 64]
    assert_layer(kit, layer, random(rng, (3, expected.shape[1]), expected.dtype.name))


def test_ascend_mxfp8(kit, rng, tmp_path):
    codes, scales = fp8_codes(rng, 8, 80), rng.integers(118, 126, (8, 3), np.uint8)
    write(tmp_path, None, under("proj", weight=codes, weight_scale=scales))
    (tmp_path / "model.safetensors").rename(tmp_path / "quant_model_weights.safetensors")
    (tmp_path / "quant_model_description.json").write_text(json.dumps({"proj.weight": "W8A8_MXFP8"}))
    expected = codes.astype(np.float64) * 2.0 ** (scales[:, np.arange(80) // 32] - 127.0)
    assert assert_loads(kit, tmp_path, expected).quant_config.activations == "mxfp8"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("gptq_v1", "quantize_config.json", {"bits": 4, "group_size": 128, "sym": False}),
        (
            "gptq_v1",
            "config.json",
            {"Quantization_Config": {"QUANT_METHOD": "GPTQ", "Bits": 4, "Group_Size": 128}},
        ),
        ("gptq_v1", "config.json", {"text_config": {"quantization_config": GPTQ | {"group_size": 128}}}),
        ("gptq_v1", "quantize_config.json", {"bits": "4", "group_size": 128.0, "sym": "False"}),
        ("awq_gemm", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
        ("modelopt_nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_NVFP4"}}),
    ],
)
def test_configs_as_people_save_them(torch_cpu, tmp_path, name, file, content, encoding):
    kit, (_, tensors, expected) = torch_cpu, sample(name)
    write(tmp_path, None, tensors)
    (tmp_path / file).write_text(json.dumps(content, indent=2), encoding, newline="\r\n")
    folders = tmp_path, SAMPLES / name
    assert same_bytes(
        *(kit.state(kit.ql.load_checkpoint(model_for(kit, tensors, expected), f)) for f in folders)
    )
