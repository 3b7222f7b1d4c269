"""Layers that `paddle.LazyGuard` holds back, and the ways in which they get memory."""

import copy
import pickle

import numpy as np
import pytest

from qlayers._framework.protocol import Device
from tests.checkpoints.files import holder
from tests.kits import random, same_bytes

KINDS = {
    "row": lambda ql, **options: ql.RowParallelLinear(64, 64, bias=True, **options),
    "mot": lambda ql, **options: ql.MoTLinear(64, 64, True, True, **options),
    "moe": lambda ql, **options: ql.FusedMoE(2, 1, 64, 64, has_bias=True, **options),
}


def platforms(kit, layer):
    return {kit.framework.device(parameter).platform for parameter in layer.parameters()}


def initialized(layer):
    for _, parameter in layer.named_parameters():
        parameter.initialize()
    return layer


ROUTES = {
    "initialize": initialized,
    "move": lambda layer: layer.to("cpu"),
    "cast": lambda layer: layer.to(dtype="bfloat16").to(dtype="float32"),
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
}


@pytest.mark.parametrize("route", [None, *ROUTES])
@pytest.mark.parametrize("config", [None, "wint8"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_lazy_layer_loads_as_a_real_one(paddle_cpu, rng, kind, config, route):
    kit, options = paddle_cpu, {"quant_config": config, "params_dtype": "float32"}
    real = KINDS[kind](kit.ql, **options)
    shapes = {name: p.shape for name, p in KINDS[kind](kit.ql).state_dict().items()}
    floats = {name: kit.tensor(random(rng, tuple(shape))) for name, shape in shapes.items()}
    inputs = [kit.tensor(random(rng, (3, width))) for width in ([64, 2] if kind == "moe" else [64])]

    def by_loaders(layer):
        for name, parameter in list(layer.named_parameters()):
            if name in floats:
                parameter.weight_loader(parameter, floats[name])

    by_loaders(real)
    for fill in by_loaders, lambda layer: layer.set_state_dict(real.state_dict()):
        with kit.lib.LazyGuard():
            layer = KINDS[kind](kit.ql, **options)
        assert platforms(kit, layer) == {"meta"}
        if route:
            layer = ROUTES[route](layer)
            assert platforms(kit, layer) == {"cpu"}
        with pytest.raises(RuntimeError, match=r"(never|not) loaded"):
            layer(*inputs)
        fill(layer)
        assert same_bytes(kit.state(layer), kit.state(real))
        assert same_bytes(kit.array(layer(*inputs)), kit.array(real(*inputs)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_lazy_layer_goes_to_the_current_device(paddle_cpu, kind, monkeypatch):
    """Not to that of its first tensor. A CPU is all that is needed to see which one it asks for."""
    with paddle_cpu.lib.LazyGuard():
        layer = KINDS[kind](paddle_cpu.ql)
    parameter = layer.parameters()[0]
    tensor = paddle_cpu.lib.ones(parameter.shape)

    def refuse(_, device):
        raise MemoryError(device)

    monkeypatch.setattr(type(paddle_cpu.framework), "default_device", lambda _: Device("xpu", 3))
    monkeypatch.setattr(type(layer), "_allocate", refuse)
    with pytest.raises(MemoryError) as asked:
        parameter.weight_loader(parameter, tensor)
    assert asked.value.args == (Device("xpu", 3),)


@pytest.mark.parametrize("route", ["loader", "set_value", "initialize"])
def test_a_lazy_head_stays_tied(paddle_cpu, rng, route):
    kit, values = paddle_cpu, random(rng, (8, 8))
    with kit.lib.LazyGuard():
        head = kit.ql.ColumnParallelLinear(8, 8, params_dtype="float32")
        model = holder(kit, embedding=kit.nn.Embedding(8, 8), head=head)
    weight = model.embedding.weight = head.weight
    if route == "loader":
        weight.weight_loader(weight, kit.tensor(values))
    else:
        if route == "initialize":
            initialized(model)
        weight.set_value(values)
    np.testing.assert_array_equal(kit.array(head(kit.lib.eye(8))), values)
    assert model.embedding.weight is head.weight
