"""Whole models: shards, float tensors, ties, reloads and Hub names."""

import weakref

import numpy as np
import pytest

from qlayers._checkpoints.files.folder import find_folder
from tests.checkpoints.files import GPTQ, gptq, holder, linear, weight_of, write
from tests.checks import assert_layer
from tests.kits import random


def stack(kit, rng, count=3):
    """A model, its tensors and its weights."""
    layers = [gptq(rng, f"layers.{i}", 64, 64) for i in range(count)]
    tensors = {name: tensor for held, _ in layers for name, tensor in held.items()}
    model = holder(kit, layers=kit.nn.Sequential(*(linear(kit, 64, 64) for _ in layers)))
    return model, tensors, [weight for _, weight in layers]


def assert_weights(kit, model, weights):
    np.testing.assert_array_equal([weight_of(kit, layer) for layer in model.layers], weights)


def test_a_sharded_model(kit, rng, tmp_path):
    model, tensors, weights = stack(kit, rng)
    model.norm = kit.nn.LayerNorm(64).to(kit.device)
    model.embedding = kit.nn.Embedding(10, 64).to(kit.device)
    model.square = linear(kit, 64, 64, bias=True)
    model.register_buffer("steps", kit.tensor(np.array(0)))
    model.register_buffer("scratch", kit.tensor(np.zeros(2)), False)
    shapes = {"norm.weight": 64, "norm.bias": 64, "embedding.weight": (10, 64), "square.bias": 64}
    floats = {name: random(rng, shape, "bfloat16") for name, shape in shapes.items()} | {"steps": np.array(7)}
    square = random(rng, (64, 64))
    tensors |= floats | {"square.weight": square, "layers.0.bias": np.zeros(64, np.float16)}

    model.eval()
    kit.ql.load_checkpoint(model, str(write(tmp_path, GPTQ, tensors, shards=3)))
    assert_weights(kit, model, weights)
    np.testing.assert_array_equal(kit.weight_array(model.square.weight), square)
    state = kit.state(model)
    assert all(state[name].tolist() == tensor.tolist() for name, tensor in floats.items())
    assert not model.layers[0].training
    assert_layer(kit, model.layers[2], random(rng, (2, 64)))


def test_ties_are_kept(kit, rng, tmp_path):
    model = holder(kit, **{name: linear(kit, 8, 64) for name in "abcd"})
    model.b.weight, model.d.weight, model.again = model.a.weight, model.c.weight, model.a
    (tensors, expected), floats = gptq(rng, "b", 8, 64), random(rng, (8, 64))
    kit.ql.load_checkpoint(model, write(tmp_path, GPTQ, tensors | {"d.weight": floats}))
    assert model.a.weight is model.b.weight and model.c.weight is model.d.weight and model.again is model.a
    np.testing.assert_array_equal(weight_of(kit, model.a), expected)
    np.testing.assert_array_equal(kit.weight_array(model.c.weight), floats)


def test_a_head_stays_tied_to_its_embedding(kit, rng, tmp_path):
    model = holder(kit, head=linear(kit, 10, 64), embedding=kit.nn.Embedding(10, 64).to(kit.device))
    table = model.embedding.weight
    model.head.weight = kit.framework.parameter(table.detach().T) if kit.framework.transposed else table
    stored = random(rng, (10, 64))
    kit.ql.load_checkpoint(model, write(tmp_path, None, {"embedding.weight": stored}))
    np.testing.assert_array_equal(kit.array(model.embedding.weight), stored)
    np.testing.assert_array_equal(kit.weight_array(model.head.weight), stored)


def test_an_unquantized_layer_takes_a_float_weight(kit, rng, tmp_path):
    model, stored = holder(kit, proj=kit.layer(random(rng, (8, 64)), None)), random(rng, (8, 64))
    kit.ql.load_checkpoint(model, write(tmp_path, None, {"proj.weight": stored}))
    np.testing.assert_array_equal(weight_of(kit, model.proj), stored)


def test_a_reload_keeps_every_address(kit, rng, tmp_path):
    model, tensors, _ = stack(kit, rng)
    kit.ql.load_checkpoint(model, write(tmp_path, GPTQ, tensors))
    before = list(model.parameters())
    addresses = [parameter.data_ptr() for parameter in before]
    _, tensors, weights = stack(kit, rng)
    kit.ql.load_checkpoint(model, write(tmp_path, GPTQ, tensors))
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert_weights(kit, model, weights)


def test_a_quantized_layer_takes_the_scheme_of_the_files(kit, rng, tmp_path):
    model, tensors, weights = stack(kit, rng)
    layer = kit.ql.quantize_model(model, "block_wise_fp8").layers[0]
    kit.ql.load_checkpoint(model, write(tmp_path, GPTQ, tensors))
    assert model.layers[0] is layer
    assert_weights(kit, model, weights)
    assert_layer(kit, layer, random(rng, (2, 64)))


def test_float_layers_are_freed_along_the_way(kit, rng, tmp_path, monkeypatch):
    model, tensors, _ = stack(kit, rng)
    floats, alive = [weakref.ref(layer.weight) for layer in model.layers], []
    models = kit.ql.Linear._models
    replace = models.replace

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in floats))
        replace(*arguments)

    monkeypatch.setattr(models, "replace", counting)
    kit.ql.load_checkpoint(model, write(tmp_path, GPTQ, tensors))
    assert alive == [3, 2, 1]


def test_a_part_that_the_model_lacks_is_named(kit, rng, tmp_path):
    model, tensors, _ = stack(kit, rng)
    with pytest.warns(UserWarning, match="no place for draft.weight") as caught:
        kit.ql.load_checkpoint(model, write(tmp_path, GPTQ, tensors | {"draft.weight": random(rng, 4)}))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("name", ["model.safetensors", "consolidated.safetensors"])
def test_a_second_copy_of_the_weights_is_not_fetched(tmp_path, monkeypatch, name):
    select = pytest.importorskip("huggingface_hub.utils").filter_repo_objects
    needed = {"config.json", name, "2_Dense/model.safetensors"}
    others = {"consolidated.safetensors", "original/model.safetensors"} if name[0] == "m" else set()

    def download(_, **patterns):
        for file in select(needed | others, **patterns):
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert find_folder("owner/model") == tmp_path
    assert {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.*")} == needed


def test_hub_names(kit, rng, tmp_path, monkeypatch):
    model, tensors, weights = stack(kit, rng)
    repositories = {("owner/model", "v2"): write(tmp_path, GPTQ, tensors)}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: repositories[name, revision]
    )
    assert_weights(kit, kit.ql.load_checkpoint(model, "owner/model", revision="v2"), weights)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        kit.ql.load_checkpoint(model, "./owner/model")
