"""Experts in checkpoints: every format, each rank's share, saving, and what is refused."""

import json

import numpy as np
import pytest

from tests.checkpoints.files import GPTQ, SAMPLES, gptq, holder, read, sample, under, write
from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import PARTS, Mixture

pytestmark = pytest.mark.filterwarnings("error:.*has no place")

NAMES = dict(zip(PARTS, ["gate_proj", "up_proj", "down_proj"], strict=True))
RANK = {"tp_rank": 1, "tp_size": 2, "ep_rank": 1, "ep_size": 2, "reduce_results": False}


def loaded(kit, layer, folder):
    return kit.ql.load_checkpoint(holder(kit, moe=layer), folder).moe


def weights_of(kit, layer):
    arrays = map(kit.array, layer.dequantized_weights())
    return [array.swapaxes(1, 2) if kit.framework.transposed else array for array in arrays]


def gptq_experts(rng, **options):
    """Two experts with Mixtral's names, and their values. The first's zero points are all 0."""
    tensors, values = {}, {}
    for expert, part in ((expert, part) for expert in range(2) for part in PARTS):
        shape, zeros = (64, 96) if part == "w2" else (96, 64), None if expert else 8
        found, values[part, expert] = gptq(rng, f"moe.{expert}.{part}", *shape, zeros=zeros, **options)
        tensors |= found
    return tensors, values


@pytest.mark.parametrize(
    "name", [None, "wint4-g32-zeros", "static", "block_wise_fp8", "mxfp6", "nvfp4-static"]
)
def test_saved_experts_load_at_any_size(storage_kit, rng, tmp_path, name):
    kit, mixture = storage_kit, Mixture(storage_kit, rng, name)
    whole = mixture.fill(mixture.blank())
    kit.ql.save_checkpoint(holder(kit, moe=whole), tmp_path)
    assert "moe.3.up_proj.bias" in read(tmp_path / "model.safetensors")
    assert same_bytes(kit.state(loaded(kit, mixture.blank(quant_config=None), tmp_path)), kit.state(whole))
    rank = loaded(kit, mixture.blank(quant_config=None, **RANK), tmp_path)
    mixture.assert_held(rank, [2, 3])
    mixture.check(rank, expert_map=np.array([-1, -1, 2, 3]))

    for key in mixture.floats:
        mixture.renew(*key)
    kit.ql.save_checkpoint(holder(kit, moe=mixture.layer()), tmp_path)
    before = dict(rank.named_parameters())
    mixture.assert_held(loaded(kit, rank, tmp_path), [2, 3])
    assert all(tensor is before[key] for key, tensor in rank.named_parameters())


def test_a_scheme_that_files_name_otherwise_reloads_in_place(torch_cpu, rng, tmp_path):
    mixture = Mixture(torch_cpu, rng, "mxfp8-floor-a16", hidden=64, inner=32)
    before = list((layer := mixture.layer()).parameters())
    for key in mixture.floats:
        mixture.renew(*key)
    torch_cpu.ql.save_checkpoint(holder(torch_cpu, moe=(other := mixture.layer())), tmp_path)
    assert same_bytes(torch_cpu.state(loaded(torch_cpu, layer, tmp_path)), torch_cpu.state(other))
    assert all(old is new for old, new in zip(before, layer.parameters(), strict=True))


@pytest.mark.parametrize("name", [None, "wint8-g-1", "nvfp4"])
@pytest.mark.parametrize("way", ["apart", "fused", "transposed", "gpt_oss"])
def test_floats_are_quantized_as_they_arrive(host_kit, rng, tmp_path, name, way):
    mixture = Mixture(host_kit, rng, name, hidden=96, inner=48)  # w13 is square
    tensors = {}
    for (part, expert), floats in mixture.floats.items() if way == "apart" else ():
        tensors |= under(f"moe.{expert}.{NAMES[part]}", weight=floats, bias=mixture.biases[part, expert])
    for key, parts in [("gate_up_proj", PARTS[:2]), ("down_proj", PARTS[2:])] * (way != "apart"):
        weight, bias = mixture.fused(mixture.floats, *parts), mixture.fused(mixture.biases, *parts)
        if way == "gpt_oss" and parts[1:]:
            weight, bias = (array[:, np.arange(96).reshape(2, 48).T.ravel()] for array in (weight, bias))
        tensors |= {
            f"moe.{key}": weight if way == "fused" else weight.swapaxes(1, 2),
            f"moe.{key}_bias": bias,
        }
    (write(tmp_path, None, tensors) / "config.json").write_text(json.dumps({"model_type": way}))
    layer = loaded(host_kit, mixture.blank(**RANK), tmp_path)
    assert same_bytes(host_kit.state(layer), host_kit.state(mixture.layer(**RANK)))


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_other_writers_formats(torch_cpu, rng, tmp_path, name):
    """The sample's layer serves as the gate and as the up matrix, beside a float down matrix."""
    options, stored, expected = sample(name)
    (n, k), tensors = expected.shape, {}
    own = {key.removeprefix("proj."): tensor for key, tensor in stored.items() if key != "proj.bias"}
    for expert in range(2):
        tensors |= under(f"moe.{expert}.gate_proj", **own) | under(f"moe.{expert}.up_proj", **own)
        tensors[f"moe.{expert}.down_proj.weight"] = random(rng, (k, n))
    kit, folder = torch_cpu, write(tmp_path, options, tensors)
    layer = loaded(kit, kit.ql.FusedMoE(2, 1, k, n, tp_rank=1, tp_size=2), folder)
    linear = kit.ql.load_checkpoint(
        holder(kit, proj=kit.nn.Linear(k, n, "proj.bias" in stored)), SAMPLES / name
    )
    half = kit.array(linear.proj.dequantized_weight())[n // 2 :]
    assert np.array_equal(weights_of(kit, layer)[0], np.tile(half, (2, 2, 1)))


def test_gptq_with_mixtrals_names_and_unlike_experts(host_kit, rng, tmp_path):
    tensors, values = gptq_experts(rng)
    tensors["moe.1.w2.scales"] = np.float32(tensors["moe.1.w2.scales"])
    layer = host_kit.ql.FusedMoE(2, 1, 64, 96, tp_rank=1, tp_size=2)
    w13, w2 = weights_of(host_kit, loaded(host_kit, layer, write(tmp_path, GPTQ, tensors)))
    for expert in range(2):
        assert np.array_equal(w13[expert], np.vstack([values[part, expert][48:] for part in PARTS[:2]]))
        assert np.array_equal(w2[expert], values["w2", expert][:, 48:])


def test_refusals_leave_the_layer_as_it_was(host_kit, rng, tmp_path):
    kit, (tensors, _) = host_kit, gptq_experts(rng)
    layer = Mixture(kit, rng, "wint8-g-1", count=2, hidden=64, bias=False).layer()
    before, without = kit.state(layer), {key: t for key, t in tensors.items() if ".1.w2." not in key}
    for changed, message in [
        (without, r"moe\.1\.down_proj\.weight is missing"),
        (without | {"moe.1.w2.weight": random(rng, (64, 96))}, r"moe\.1\.w2\.weight is float"),
        (tensors | {"moe.1.w2.bias": random(rng, 64)}, r"w2\.bias has no place"),
        (tensors | gptq(rng, "moe.2.w1", 96, 64)[0], r"moe\.2\.w1\..* has no place"),
        (
            tensors | gptq(rng, "moe.1.w2", 64, 96, order=rng.permutation(96))[0],
            r"moe\.1\.w2.* has act-order",
        ),
        (tensors | {"moe.1.w2.scales": tensors["moe.1.w2.scales"] * np.nan}, "holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded(kit, layer, write(tmp_path, GPTQ, changed))
        assert same_bytes(kit.state(layer), before)


def test_only_whole_and_loaded_layers_are_saved(host_kit, rng, tmp_path):
    mixture = Mixture(host_kit, rng, None)
    for layer, message in [
        (mixture.layer(tp_rank=0, tp_size=2), "one rank's share"),
        (mixture.layer(ep_rank=0, ep_size=2), "one rank's share"),
        (mixture.blank(), "has not loaded w13_weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            host_kit.ql.save_checkpoint(holder(host_kit, moe=layer), tmp_path)
    assert not list(tmp_path.iterdir())
    shuffled = mixture.layer(num_redundant_experts=1, log2phy=[4, 2, 1, 3])
    host_kit.ql.save_checkpoint(holder(host_kit, moe=shuffled), tmp_path)
    mixture.assert_held(loaded(host_kit, mixture.blank(), tmp_path))


def test_floats_that_would_overflow_the_scales(host_kit, rng, tmp_path):
    kit = host_kit
    layer = Mixture(kit, rng, "wint8-g-1", "float16", count=2, hidden=64, inner=64, bias=False).layer()
    tensors = {f"moe.{e}.{part}.weight": random(rng, (64, 64)) for e in (0, 1) for part in ("w1", "w2", "w3")}
    before, tensors["moe.1.w2.weight"][3, 5] = kit.state(layer), 1e8
    with pytest.raises(ValueError, match=r"moe\.1\.w2\.weight .* beyond float16"):
        loaded(kit, layer, write(tmp_path, None, tensors))
    assert same_bytes(kit.state(layer), before)
