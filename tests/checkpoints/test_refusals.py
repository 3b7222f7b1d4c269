"""What cannot be loaded as it is stored is refused by name, and leaves the model as it was."""

import json

import numpy as np
import pytest

from tests.checkpoints.files import GPTQ, gptq, holder, linear, model_for, sample, write
from tests.kits import same_bytes

CT = "compressed_tensors_"


def assert_refused(kit, model, folder, message, error=ValueError):
    before, layers = kit.state(model), list(model.children())
    with pytest.raises(error, match=message) as caught:
        kit.ql.load_checkpoint(model, folder)
    assert len(str(caught.value)) < 2000
    assert same_bytes(kit.state(model), before)
    assert list(model.children()) == layers


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("gptq_v1", "quant_method", "bitsandbytes"),
        ("gptq_v1", "bits", 3),
        ("gptq_v1", "group_size", 0),
        ("gptq_v1", "checkpoint_format", "marlin"),
        ("gptq_v1", "group_size", 10**30),
        ("gptq_v1", "dynamic", {"+:proj": {"adapter": {"rank": 8}}}),
        ("gptq_v1", "act_bits", 8),
        ("gptq_v1", "data_type", "mx_fp"),
        ("gptq_v1", "rotation_config", {"hadamard_type": "hadamard"}),
        ("awq_gemm", "rotation", "hadamard"),
        ("awq_gemm", "adapter", {"rank": 8}),
        ("awq_gemm", "backend", "llm-awq"),
        ("awq_gemm", "version", "gemv"),
        ("awq_gemm", "w_bit", 8),
        ("modelopt_nvfp4", "quant_algo", "W4A8_AWQ"),
        ("modelopt_nvfp4", "has_zero_point", True),
        (CT + "w4a16", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        (CT + "w4a16", "sparsity_config", {"format": "sparse-24-bitmask"}),
        (CT + "w4a16", "ignore", ["re:a{99999999999999}"]),
        (CT + "w4a16", "ignore", ["re:" + "(" * 5000 + ")" * 5000]),
        (CT + "fp8_block", "config_groups.group_0.weights.sub_block_structure", [1, 32]),
        (CT + "fp8_dynamic", "config_groups.group_0.input_activations.strategy", None),
        (CT + "fp8_block", "config_groups.group_0.input_activations.scale_dtype", "torch.uint8"),
        (CT + "mxfp8", "config_groups.group_0.input_activations.scale_dtype", "torch.float32"),
        (CT + "w4a16", "ignore", ["re:("]),
        (CT + "w4a16", "config_groups.group_0.weights.num_bits", 2),
        (CT + "w8a8", "config_groups.group_0.input_activations.dynamic", False),
        (CT + "w8a8", "config_groups.group_0.input_activations.symmetric", False),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_options(kit, tmp_path, name, option, value):
    options, tensors, expected = sample(name)
    *sections, key = option.split(".")
    section = options
    for step in sections:
        section = section[step]
    section[key] = value
    assert_refused(kit, model_for(kit, tensors, expected), write(tmp_path, options, tensors), key)


def last_is(value):
    def change(tensor):
        tensor.flat[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "tensor", "change", "problem"),
    [
        (CT + "mxfp8", "weight_scale", last_is(255), "holds NaN"),
        (CT + "nvfp4a16", "weight_scale", last_is(np.nan), "holds NaN"),
        (CT + "nvfp4a16", "weight_scale", last_is(-1), "holds a negative"),
        (CT + "nvfp4a16", "weight_global_scale", last_is(0), "must be a positive"),
        (CT + "fp8", "weight", last_is(np.nan), "holds NaN"),
        (CT + "fp8", "input_scale", None, "is missing"),
        (CT + "fp8", "weight_scale", None, "is missing"),
        (CT + "fp8", "bias", None, "is missing"),
        (CT + "w4afp8", "weight", last_is(8), "holds codes that do not fit"),
        (CT + "w4a16", "weight_shape", last_is(255), "says"),
        ("gptq_v1", "scales", last_is(np.inf), "holds NaN or inf"),
        ("gptq_v1", "scales", np.transpose, "must have shape"),
        ("gptq_v1", "qweight", np.int64, "must have dtype int32"),
        ("gptq_v1", "g_idx", last_is(0), "must be an order"),
        ("gptq_v1", "bias", lambda _: np.ones(64, np.float16), "has no place"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda _: np.ones(256, np.float32), "has no place"),
    ],
)
def test_tensors(kit, tmp_path, name, tensor, change, problem):
    options, tensors, expected = sample(name)
    model, key = model_for(kit, tensors, expected), f"proj.{tensor}"
    old = tensors.pop(key, None)
    tensors |= {key: change(old)} if change else {}
    assert_refused(kit, model, write(tmp_path, options, tensors), f"model.safetensors: {key} {problem}")


def test_groups_of_16(kit, rng, tmp_path):
    write(tmp_path, GPTQ | {"group_size": 16}, gptq(rng, "proj", 8, 64, group=16)[0])
    assert_refused(kit, holder(kit, proj=linear(kit, 8, 64)), tmp_path, "proj.qweight has groups of 16")


@pytest.fixture
def model(kit, rng, tmp_path):
    """Its checkpoint is in `tmp_path`, in two shards."""
    write(tmp_path, GPTQ, gptq(rng, "a", 8, 64)[0] | gptq(rng, "b", 8, 64)[0], shards=2)
    return holder(kit, a=linear(kit, 8, 64), b=linear(kit, 8, 64))


@pytest.mark.parametrize(("kept", "detail"), [(-1, r"truncated in b\.\w+"), (20, ""), (0, "")])
def test_a_truncated_file(kit, model, tmp_path, kept, detail):
    file = tmp_path / "model-1.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    assert_refused(kit, model, tmp_path, f"model-1.safetensors is not a whole.*{detail}")


def test_a_missing_shard(kit, model, tmp_path):
    (tmp_path / "model-1.safetensors").unlink()
    assert_refused(kit, model, tmp_path, "model-1.safetensors is missing.*a.qzeros", FileNotFoundError)


def test_an_index_that_points_outside(kit, model, tmp_path):
    (inner := tmp_path / "inner").mkdir()
    for shard in ("../model-0.safetensors", str(tmp_path / "model-0.safetensors")):
        (inner / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.qweight": shard}}))
        assert_refused(kit, model, inner, "a.qweight in .*outside its folder")


@pytest.mark.parametrize(
    ("text", "padding", "message"),
    [
        ("{}", 9 << 20, "config.json is too large"),
        ("{", 0, "not valid JSON"),
        ("{}", 0, "no quantization_config"),
        ('{"quantization_config": {"quant_method": ' + "[" * 600 + "]" * 600 + "}}", 0, "nested"),
        ('{"a": ' * 100_000, 0, "nested"),
        (json.dumps({"quantization_config": [0] * 1_000_000}), 0, "must be a JSON object"),
        (json.dumps({"quantization_config": GPTQ | {"w_bit": "x" * 1_000_000}}), 0, "conflicting values"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_config(kit, model, tmp_path, text, padding, message):
    (tmp_path / "config.json").write_text(text + " " * padding)
    assert_refused(kit, model, tmp_path, message)


def test_pickles(kit, tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert_refused(kit, holder(kit), tmp_path, "pickles .* are never loaded", FileNotFoundError)


def test_a_layer_that_the_files_lack(kit, model, tmp_path):
    model.c = linear(kit, 8, 64)
    assert_refused(kit, model, tmp_path, "index.json: c.weight is missing")


def test_a_layer_that_cannot_be_swapped(kit, model, tmp_path):
    model.b.register_forward_pre_hook(lambda *_: None)
    assert_refused(kit, model, tmp_path, "b.qweight is quantized, but .* hooks")


def test_tied_layers_that_the_files_hold_apart(kit, model, tmp_path):
    model.b.weight = model.a.weight
    assert_refused(kit, model, tmp_path, "b.qweight differs from a")


def test_a_float_weight_for_a_quantized_layer(kit, tmp_path):
    write(tmp_path, None, {"proj.weight": np.ones((8, 64), np.float32)})
    model = kit.ql.quantize_model(holder(kit, proj=linear(kit, 8, 64)), "wint8")
    assert_refused(kit, model, tmp_path, "proj.weight is float")
