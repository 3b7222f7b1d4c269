"""`qlayers inspect` reads every format without a model."""

import numpy as np
import pytest

from tests.checkpoints.files import GPTQ, SAMPLES, gptq, read, under, words, write
from tests.checks import stored_weight
from tests.cli.models import float_folder, small_model, small_tensors
from tests.packing.test_paddle_layouts import real

SAVED = SAMPLES.parent / "saved"


@pytest.mark.parametrize(
    "folder", [*sorted(SAMPLES.iterdir()), *sorted(SAVED.iterdir())], ids=lambda f: f.name
)
def test_samples_match_their_writers_weights(qlayers, tmp_path, folder):
    weights = read(folder / "expected.safetensors")
    expected = {f"{name.removesuffix('.weight')}.weight": weight for name, weight in weights.items()}
    report = qlayers.report("inspect", folder, "--reference", float_folder(tmp_path, expected))
    assert report["layers"]
    for layer in report["layers"]:
        weight = expected[f"{layer['name']}.weight"]
        assert layer["shape"] == list(weight.shape)
        assert layer["relative_error"] < (2**-8 if weight.itemsize == 2 else 2**-22)  # the writer's rounding
    stored = sum(tensor.nbytes for tensor in read(folder / "model.safetensors").values())
    assert (
        sum(item["bytes"] for item in report["layers"] + report["other_tensors"]) == report["bytes"] == stored
    )


@pytest.mark.parametrize(("bits", "n", "k"), [(4, 8, 64), (8, 16, 64), (4, 64, 64), (4, 8, 100)])
def test_gptq_shapes_are_found(qlayers, rng, tmp_path, bits, n, k):
    tensors, _ = gptq(rng, "proj", n, k, bits)
    (layer,) = qlayers.report("inspect", write(tmp_path, GPTQ | {"bits": bits}, tensors))["layers"]
    assert (layer["shape"], layer["config"]["name"]) == ([n, k], f"wint{bits}")


@pytest.mark.parametrize("bits", [4, 8])
def test_paddles_layout(qlayers, paddle_cpu, rng, tmp_path, bits):
    codes, scales, weight = real(paddle_cpu, rng, bits, 80)
    tensors = under("proj", quant_weight=codes, weight_scale=scales)
    folder = write(tmp_path, {"quantization": f"wint{bits}"}, tensors)
    reference = float_folder(tmp_path / "float", {"proj.weight": weight.T})
    assert "paddle_arch must be" in qlayers.error("inspect", folder)
    (layer,) = qlayers.report("inspect", folder, "--paddle-arch=80", "--reference", reference)["layers"]
    assert (layer["shape"], layer["max_error"]) == (list(weight.shape), 0)


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 96), (8, 64)])
def test_act_order(qlayers, rng, tmp_path, bits, group):
    codes, order = rng.integers(0, 2**bits, (8, 192)), rng.permutation(192)
    tensors, weight = gptq(rng, "proj", 8, 192, bits, group, codes=codes)
    tensors |= under("proj", qweight=words(codes[:, order], bits).T, g_idx=tensors["proj.g_idx"][order])
    folder = write(tmp_path, GPTQ | {"bits": bits, "group_size": group, "desc_act": True}, tensors)
    reference = float_folder(tmp_path / "float", {"proj.weight": weight[:, order]})
    assert qlayers.report("inspect", folder, "--reference", reference)["layers"][0]["max_error"] == 0


def test_errors_match_float64(qlayers, torch_cpu, rng, tmp_path):
    floats, out = small_tensors(rng), tmp_path / "out"
    source = float_folder(tmp_path / "float", floats)
    qlayers("quantize", source, "--scheme=wint4", "--group-size=32", "-o", out)
    model = torch_cpu.ql.load_checkpoint(small_model(torch_cpu), out)
    text = qlayers("inspect", out, "--reference", source).out
    layers = qlayers.report("inspect", out, "--reference", source)["layers"]
    assert [layer["name"] for layer in layers] == ["down_proj", "up_proj"]
    for layer in layers:
        module, weight = getattr(model, layer["name"]), floats[f"{layer['name']}.weight"].astype(np.float64)
        error = stored_weight(torch_cpu.state(module), module.quant_config, module.in_features) - weight
        assert layer["relative_error"] == pytest.approx(np.linalg.norm(error) / np.linalg.norm(weight), 1e-5)
        assert layer["max_error"] == pytest.approx(abs(error).max(), 1e-5)
        assert f"{layer['relative_error']:.2%}" in text
    assert "wint4 group_size=32" in text and "lm_head.weight" in text


def test_a_float_checkpoint_has_no_layers(qlayers, rng, tmp_path):
    source = float_folder(tmp_path, small_tensors(rng))
    assert qlayers.report("inspect", source)["layers"] == []
    assert "Other tensors: 4" in qlayers("inspect", source).out


def test_faults_are_named(qlayers, rng, tmp_path):
    folder, (tensors, _) = tmp_path / "gptq", gptq(rng, "proj", 8, 64)
    folder.mkdir()
    write(folder, GPTQ, tensors)
    other = float_folder(tmp_path / "other", {"proj.weight": np.ones((8, 32), np.float32)})
    assert "proj.weight must have shape [8, 64]" in qlayers.error("inspect", folder, "--reference", other)
    assert "already quantized" in qlayers.error("inspect", folder, "--reference", folder)
    tensors["proj.scales"][0, 0] = np.nan
    assert "proj.scales holds NaN" in qlayers.error("inspect", write(folder, GPTQ, tensors))
    assert "no quantization_config" in qlayers.error("inspect", write(folder, None, tensors))


def test_gpt_oss_experts(qlayers, rng, tmp_path):
    sizes, tensors, floats = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}, {}
    for name, n, k in ("experts.down_proj", 64, 96), ("experts.gate_up_proj", 192, 64):
        codes, scales = rng.integers(0, 16, (3, n, k), np.uint8), rng.integers(120, 125, (3, n, k // 32))
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(3, n, -1, 16)
        tensors[f"{name}_scales"] = np.uint8(scales)
        values = np.concatenate([sizes, -sizes])[codes] * 2.0 ** (scales.repeat(32, 2) - 127)
        floats[name] = np.ascontiguousarray(values.swapaxes(1, 2), np.float32)
    floats["experts.gate_up_proj"][2, 5, 7] += 0.5
    folder = write(tmp_path, {"quant_method": "mxfp4"}, tensors)
    report = qlayers.report("inspect", folder, "--reference", float_folder(tmp_path / "float", floats))
    assert [(layer["config"]["name"], layer["shape"], layer["max_error"]) for layer in report["layers"]] == [
        ("mxfp4", [3, 64, 96], 0),
        ("mxfp4", [3, 192, 64], 0.5),
    ]
    assert not report["other_tensors"] and "4.25 bits a weight" in qlayers("inspect", folder).out
    del tensors["experts.down_proj_blocks"]
    write(tmp_path, {"quant_method": "mxfp4"}, tensors)
    assert "down_proj_blocks is missing" in qlayers.error("inspect", folder)
