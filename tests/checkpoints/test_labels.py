"""A key that changes the numbers is honoured, and where the tensors contradict a label, they count."""

import numpy as np
import pytest

from tests.checkpoints.files import GPTQ, gptq, holder, linear, model_for, sample, under, weight_of, write
from tests.reference import dtype

CT = "compressed_tensors_"
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}
N = K = 256


def coded(rng, element):
    """Random codes as they are stored, and their values."""
    if element != "e2m1":
        codes = rng.uniform(-100, 100, (N, K)).astype(dtype("int8" if element == "int8" else "float8_e4m3fn"))
        return codes, codes.astype(np.float64)
    nibbles, levels = rng.integers(0, 16, (N, K), np.uint8), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, np.hstack([levels, -levels])[nibbles]


def loaded(kit, folder, options, tensors, n, k):
    return kit.ql.load_checkpoint(holder(kit, proj=linear(kit, n, k)), write(folder, options, tensors)).proj


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        (GPTQ | {"dynamic": {"+:.*proj": {"bits": 8, "group_size": 128}}}, {"bits": 8, "group": 128}),
        (GPTQ | {"dynamic": {"-:.*proj": {}}}, {}),
        (GPTQ, {"group": 64}),
        (GPTQ, {"group": -1}),
        (GPTQ | {"bits": 8}, {}),
        (GPTQ | {"sym": True}, {}),
        (GPTQ | {"sym": True}, {"zeros": 8, "version": 2}),
        (GPTQ | {"sym": True, "format": "gptq_v2"}, {"zeros": 8}),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "act_bits": 16}, {}),
        (AUTO_ROUND | {"packing_format": "auto_round"}, {"version": 2}),
    ],
)
def test_gptq(kit, rng, tmp_path, options, stored):
    tensors, weight = gptq(rng, "proj", 16, 256, **stored)
    np.testing.assert_allclose(weight_of(kit, loaded(kit, tmp_path, options, tensors, 16, 256)), weight, 1e-6)


def test_what_shapes_cannot_settle_is_refused(kit, rng, tmp_path):
    options = GPTQ | {"group_size": 128, "dynamic": {"proj": {"group_size": 96}}}
    with pytest.raises(ValueError, match="fits groups of 96 and of 128"):
        loaded(kit, tmp_path, options, gptq(rng, "proj", 16, 160, group=128)[0], 16, 160)
    with pytest.raises(ValueError, match="has 2 bits"):
        loaded(kit, tmp_path, GPTQ, gptq(rng, "proj", 32, 64, bits=2)[0], 32, 64)


@pytest.mark.parametrize("divides", [False, True])
@pytest.mark.parametrize("shape", [(), (136,), (136, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("block", [None, [128, 128]], ids=str)
def test_fp8(kit, rng, tmp_path, divides, shape, block):
    codes = rng.standard_normal((136, 256)).astype(dtype("float8_e4m3fn"))
    scales = np.array(rng.uniform(2, 90, shape), np.float32)
    spread = np.kron(scales, np.ones((128, 128)))[:136] if shape == (2, 2) else scales.reshape(-1, 1)
    options = {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_block_size": block}
    options |= {"weight_scale_semantics": "inverse"} if divides else {}
    layer = loaded(kit, tmp_path, options, under("proj", weight=codes, weight_scale_inv=scales), 136, 256)
    expected = codes.astype(np.float64) / spread if divides else codes.astype(np.float64) * spread
    np.testing.assert_allclose(weight_of(kit, layer), expected, 3e-7)


@pytest.mark.parametrize("scale", ["weight_scale", "scale", "qscale_weight"])
@pytest.mark.parametrize("inputs", ["static", "dynamic", None])
def test_fp8_scales_under_each_writers_names(kit, rng, tmp_path, scale, inputs):
    codes, weight = coded(rng, "e4m3")
    name = "qscale_act" if scale == "qscale_weight" else "input_scale"
    tensors = under("proj", weight=codes, **{scale: np.float32([3]), name: np.float32([0.5])})
    layer = loaded(kit, tmp_path, {"quant_method": "fp8", "activation_scheme": inputs}, tensors, N, K)
    np.testing.assert_array_equal(weight_of(kit, layer), 3 * weight)
    assert layer.quant_config.input_scale == (None if inputs == "dynamic" else 0.5)


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


@pytest.mark.parametrize(
    ("options", "element", "scales", "block", "activations"),
    [
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "e4m3", "uint8", (1, 32), "mxfp8"),
        (
            {"quant_method": "fp8", "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
            "e2m1",
            "uint8",
            (1, 32),
            "mxfp8",
        ),
        (modelopt("MXFP8"), "e4m3", "uint8", (1, 32), "mxfp8"),
        (modelopt("MXFP4"), "e2m1", "uint8", (1, 32), "mxfp4"),
        (modelopt("W4A16_MXFP4"), "e2m1", "uint8", (1, 32), None),
        (modelopt("W4A8_MXFP4_FP8"), "e2m1", "uint8", (1, 32), "fp8_per_tensor"),
        (modelopt("W4A8_NVFP4_FP8"), "e2m1", "float8_e4m3fn", (1, 16), "fp8_per_tensor"),
        (modelopt("FP8_PB_WO"), "e4m3", "float32", (128, 128), None),
        (modelopt("W8A16"), "int8", "float32", (1, K), None),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_algorithms(kit, rng, tmp_path, options, element, scales, block, activations):
    (codes, weight), powers = coded(rng, element), rng.integers(-4, 4, (N // block[0], K // block[1]))
    stored = (powers + 127 if scales == "uint8" else 2.0**powers).astype(dtype(scales))
    tensors = {
        "weight": codes,
        "weight_scale": stored[:, None, :, None] if block[0] > 1 else stored.squeeze(),
    }
    tensors |= {"weight_scale_2": np.float32([1])} if block[1] == 16 else {}
    tensors |= {"input_scale": np.float32([0.5])} if activations == "fp8_per_tensor" else {}
    layer = loaded(kit, tmp_path, options, under("proj", **tensors), N, K)
    np.testing.assert_array_equal(weight_of(kit, layer), weight * np.kron(2.0**powers, np.ones(block)))
    assert layer.quant_config.activations == activations
    assert layer.quant_config.input_scale == tensors.get("input_scale")


def test_a_group_for_attention_is_passed_over(kit, tmp_path):
    options, tensors, expected = sample(CT + "fp8")
    group = {"weights": None, "input_activations": {"num_bits": 8, "type": "float"}}
    options["config_groups"]["other"] = group | {"targets": ["LlamaAttention"]}
    model = kit.ql.load_checkpoint(model_for(kit, tensors, expected), write(tmp_path, options, tensors))
    assert model.proj.quant_config.name == "tensor_wise_fp8"
    options["config_groups"]["other"] = group | {"targets": ["re:.*attn.o_proj$"]}
    with pytest.raises(ValueError, match="other: weights is missing"):
        kit.ql.load_checkpoint(model, write(tmp_path, options, tensors))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("weight_scale_semantics", "direct"),
        ("format", "float8_e5m2"),
        ("scale_fmt", "ue4m3"),
        ("expert_dtype", "int4"),
    ],
)
def test_fp8_keys_that_cannot_be_honoured(kit, tmp_path, key, value):
    with pytest.raises(ValueError, match=key):
        loaded(kit, tmp_path, {"quant_method": "fp8", key: value}, under("proj", weight=np.ones(1)), 1, 1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (CT + "w4a16", {"ignore": ["re:pro"]}),
        (CT + "w4a16", {"sparsity_config": {"format": "dense", "global_sparsity": 0.5}}),
        (CT + "fp8", {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}),
        (CT + "w4a16", {"format": "dense"}),
        ("awq_gemm", {"zero_point": False}),
        ("awq_gemm", {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}),
        ("modelopt_nvfp4", {"kv_cache_quant_algo": "FP8"}),
    ],
    ids=str,
)
def test_notes_that_change_no_weight(kit, tmp_path, name, options):
    own, tensors, expected = sample(name)
    clean = kit.ql.load_checkpoint(model_for(kit, tensors, expected), write(tmp_path, own, tensors))
    noted = kit.ql.load_checkpoint(model_for(kit, tensors, expected), write(tmp_path, own | options, tensors))
    np.testing.assert_array_equal(weight_of(kit, noted.proj), weight_of(kit, clean.proj))


@pytest.mark.parametrize(
    "name", ["proj.k_scale", "attn.v_scale", "attn.impl.kv_scale", "a.k_proj.output_scale"]
)
def test_scales_of_a_kv_cache_are_named_and_dropped(kit, tmp_path, name):
    options, tensors, expected = sample("modelopt_nvfp4")
    write(tmp_path, options, tensors | {name: np.ones(1, np.float32)})
    with pytest.warns(UserWarning, match=f"KV cache stays float.*{name}"):
        assert kit.ql.load_checkpoint(model_for(kit, tensors, expected), tmp_path).proj.quant_config


def test_a_quantized_embedding(kit, rng, tmp_path):
    tensors, weight = gptq(rng, "table", 40, 64, order=rng.permutation(64))
    with pytest.warns(UserWarning, match="floats: table"):
        model = kit.ql.load_checkpoint(
            holder(kit, table=kit.lib.nn.Embedding(40, 64)), write(tmp_path, GPTQ, tensors)
        )
    np.testing.assert_allclose(kit.state(model)["table.weight"], weight, 1e-6)


def test_a_huge_number_as_an_option(kit):
    with pytest.raises(ValueError, match="input_scale must be a positive, finite"):
        kit.ql.get_config("tensor_wise_fp8", input_scale=10**400)
