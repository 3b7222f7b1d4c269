"""FastDeploy's linear layers, loaded in each of its ways."""

import numpy as np
import pytest

from tests.checks import assert_product, seen_input
from tests.fastdeploy import layers as fd
from tests.fastdeploy.files import CLASSES, config_for, floats, oriented, quantized, rounded
from tests.kits import random

K = 384  # half of it cuts a block of 128
# A class, its size, and for each shard id the part's height and the rows that rank 1 of 2 holds.
KINDS = {
    "replicated": (fd.ReplicatedLinear, 96, {None: (96, slice(None))}),
    "column": (fd.ColumnParallelLinear, 320, {None: (320, slice(160, None))}),
    "row": (fd.RowParallelLinear, 96, {None: (96, slice(None))}),
    "merged": (fd.MergedColumnParallelLinear, 384, dict.fromkeys(["gate", "up"], (192, slice(96, None)))),
    "qkv": (
        fd.QKVParallelLinear,
        None,
        {"q": (192, slice(96, None)), "k": (48, slice(None)), "v": (48, slice(None))},
    ),
}


@pytest.fixture
def kit(paddle_cpu, monkeypatch):
    monkeypatch.setenv("FLAGS_weight_only_linear_arch", "80")
    monkeypatch.delenv("FD_USE_MACHETE", raising=False)
    return paddle_cpu


def check(kit, rng, layer, weight, bias=None, before=0):
    """`before` inputs are other ranks'. Blocks of activations stay where the whole layer has them."""
    np.testing.assert_array_equal(kit.weight_array(layer.quantized.dequantized_weight()), np.float32(weight))
    x = random(rng, (5, weight.shape[1]), "bfloat16")
    y = kit.array(layer(kit.tensor(x)))
    seen = seen_input({}, layer.quant_method.scheme, np.pad(x, [(0, 0), (before, 0)]))[:, before:]
    assert_product(y, seen, weight, bias, rounded_weights=False)


def second_rank(kind, config, format):
    layer_type, size, parts = KINDS[kind]
    layer = fd.build(layer_type, fd.settings(config, format=format, rank=1, ranks=2), K, size)
    return layer, parts, slice(K // 2 if kind == "row" else 0, None)


def where(id):
    return {"loaded_shard_id": id} if id else {}


@pytest.mark.parametrize("name", CLASSES)
def test_floats_from_a_state_dict(kit, rng, name):
    layer = fd.build(fd.ReplicatedLinear, fd.settings(config_for(kit, name), "default"), 256, 70, True)
    matrix, bias = floats(rng, 70, 256), random(rng, 70, "bfloat16")
    # bfloat16 arrives from Paddle's files as uint16.
    layer.load_state_dict(
        {"model.proj.weight": matrix.T.view(np.uint16), "model.proj.bias": kit.tensor(bias)}
    )
    weight = rounded(layer.quant_method.scheme, matrix)
    assert layer.quant_method.scheme.name == name and layer.weight_shape == [256, 70]
    check(kit, rng, layer, weight, bias)
    layer.add_bias = False  # as earlier releases say that the layer adds it
    check(kit, rng, layer, weight)


@pytest.mark.parametrize(
    ("name", "arch", "group"),
    [
        ("wint8", 80, -1),
        ("wint4", 90, -1),
        ("wint4", 70, 64),
        ("block_wise_fp8", 80, -1),
        ("wfp8afp8", 80, -1),
    ],
)
def test_codes_from_a_state_dict(kit, rng, monkeypatch, name, arch, group):
    monkeypatch.setenv("FLAGS_weight_only_linear_arch", str(arch))
    config = config_for(kit, name, True, **({"group_size": group} if group > 0 else {}))
    layer = fd.build(fd.ReplicatedLinear, fd.settings(config, "default", quantized=True), K, 160)
    tensors, weight = quantized(kit, rng, name, 160, K, arch=arch, group=group)
    state = dict(zip([layer.weight_key, layer.weight_scale_key], tensors.values(), strict=True), other=1)
    layer.load_state_dict(state)
    assert state == {"other": 1}
    check(kit, rng, layer, weight)


@pytest.mark.parametrize("format", ["paddle", "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_floats_are_staged_until_every_part_has_come(kit, rng, kind, format):
    layer, parts, columns = second_rank(kind, config_for(kit, "wint4"), format)
    staged, matrices = layer.weight, {id: floats(rng, n, K) for id, (n, _) in parts.items()}
    assert not staged._is_initialized()
    tensors = [("weight", oriented(kit, m, format), where(id)) for id, m in reversed(matrices.items())]
    fd.load_weights(layer, tensors[:-1], finish=False)
    assert layer.weight is staged
    fd.load_weights(layer, tensors[-1:])
    assert not staged._is_initialized() and not hasattr(layer, "weight")
    own = np.concatenate([matrices[id][rows, columns] for id, (_, rows) in parts.items()])
    check(kit, rng, layer, rounded(layer.quant_method.scheme, own))
    with pytest.raises(RuntimeError, match="already quantized"):
        staged.weight_loader(staged, tensors[0][1])


@pytest.mark.parametrize(
    ("name", "format"),
    [("wint4", "paddle"), ("block_wise_fp8", "torch"), ("block_wise_fp8", "paddle"), ("wfp8afp8", "torch")],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_holds_exactly_its_slice_of_a_quantized_checkpoint(kit, rng, kind, name, format):
    layer, parts, columns = second_rank(kind, config_for(kit, name, True), format)
    stored = {id: quantized(kit, rng, name, n, K, format) for id, (n, _) in parts.items()}
    tensors = [(key, t, where(id)) for id, (state, _) in stored.items() for key, t in state.items()]
    fd.load_weights(layer, [tensors[index] for index in rng.permutation(len(tensors))])
    own = np.concatenate([stored[id][1][rows, columns] for id, (_, rows) in parts.items()])
    check(kit, rng, layer, own, before=columns.start)
    assert all(name.startswith("quantized.") for name in layer.state_dict())


class Unread:
    """Like a slice of a safetensors file."""

    def __init__(self, array):
        self.get_shape, self.array = lambda: array.shape, array

    def __getitem__(self, index):
        return self.array[index]


@pytest.mark.parametrize("presharded", [False, True])
def test_parts_that_are_fused_on_disk(kit, rng, presharded):
    settings = fd.settings(config_for(kit, "wint8", True), rank=1, ranks=2, is_pre_sharded=presharded)
    layer = fd.build(fd.QKVParallelLinear, settings, K, None)
    state, weight = quantized(kit, rng, "wint8", 192 if presharded else 288, K)
    state["quant_weight"] = state.pop("weight")
    fd.load_weights(layer, [(name, Unread(kit.array(tensor)), {}) for name, tensor in state.items()])
    check(kit, rng, layer, weight[-192:])


def test_what_never_came_is_named(kit, rng):
    x = kit.tensor(random(rng, (1, K), "bfloat16"))
    layer, *_ = second_rank("merged", config_for(kit, "wint8"), "paddle")
    with pytest.raises(RuntimeError, match=r"model\.proj never loaded weight"):
        layer(x)
    fd.load_weights(layer, [("weight", kit.weight(floats(rng, 192, K)), where("up"))], finish=False)
    with pytest.raises(ValueError, match=r"model\.proj\.weight was not loaded in full"):
        layer(x)
    layer, *_ = second_rank("replicated", config_for(kit, "wint8", True), "paddle")
    with pytest.raises(RuntimeError, match=r"model\.proj never loaded weight_scale"):
        fd.load_weights(layer, [("weight", quantized(kit, rng, "wint8", 96, K)[0]["weight"], {})])


def test_refused_tensors_stay_in_the_state_dict(kit, rng, monkeypatch):
    def load(state):
        settings = fd.settings(config_for(kit, "wint8", True), "default", quantized=True)
        fd.build(fd.ReplicatedLinear, settings, K, 96).load_state_dict(state)

    codes, scales = quantized(kit, rng, "wint8", 96, K)[0].values()
    good = {"model.proj.quant_weight": codes, "model.proj.weight_scale": scales}
    for key, tensor in zip(good, (kit.weight(floats(rng, 96, K)), scales[:48]), strict=True):
        with pytest.raises((TypeError, ValueError), match=key):
            load(state := good | {key: tensor})
        assert state.keys() == good.keys()
    with pytest.raises(KeyError, match=r"has no model\.proj\.weight_scale"):
        load({"model.proj.quant_weight": codes})
    monkeypatch.delenv("FLAGS_weight_only_linear_arch")
    with pytest.raises(ValueError, match="FLAGS_weight_only_linear_arch must be"):
        load(good)


@pytest.mark.filterwarnings("ignore:Skip loading for")  # the empty parameters that carry loaders
def test_a_loaded_layer_goes_through_paddles_files(kit, rng, tmp_path):
    source, *_ = second_rank("row", config_for(kit, "block_wise_fp8", True), "torch")
    target, *_ = second_rank("row", config_for(kit, "block_wise_fp8", True), "torch")
    state, weight = quantized(kit, rng, "block_wise_fp8", 96, K, "torch")
    fd.load_weights(source, [(name, tensor, {}) for name, tensor in state.items()])
    kit.lib.save(source.state_dict(), str(tmp_path / "state"))
    target.set_state_dict(kit.lib.load(str(tmp_path / "state")))
    check(kit, rng, target, weight[:, K // 2 :], before=K // 2)


def test_what_cannot_be_served_is_refused_while_building(kit):
    class Gated(fd.ColumnParallelLinear):
        weight_loader = None

    cases = [
        (Gated, fd.settings(config_for(kit, "wint8", True)), "how Gated divides"),
        (fd.ReplicatedLinear, fd.settings(config_for(kit, "tensor_wise_fp8", True)), "Hadamard"),
    ]
    for kind, settings, message in cases:
        with pytest.raises(NotImplementedError, match=message):
            fd.build(kind, settings, 64, 64)


@pytest.mark.parametrize(
    ("variable", "k", "asked", "group"),
    [
        (None, 256, None, 128),
        ("1", 192, None, 64),
        ("1", 96, None, -1),
        ("0", 256, None, -1),
        ("0", 256, 32, 32),
    ],
)
def test_fd_use_machete_chooses_the_groups(kit, monkeypatch, variable, k, asked, group):
    if variable:
        monkeypatch.setenv("FD_USE_MACHETE", variable)
    layer = fd.build(fd.ReplicatedLinear, fd.settings(kit.ql.WINT4Config(True, group_size=asked)), k, 32)
    assert layer.quantized.quant_config == kit.ql.get_config("wint4", group_size=group)
