"""A layer passes as the framework's own linear, and its `weight` as the floats that it stands for."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest

from tests.checks import assert_layer
from tests.fusion.test_fuse import block_of
from tests.kits import random, same_bytes

N, K = 16, 64


@pytest.fixture
def layer(kit, rng):
    return kit.layer(random(rng, (N, K)), "wint4", random(rng, N))


@pytest.fixture
def torch(kit):
    if kit.name != "torch":
        pytest.skip("Paddle has no lazy tensors")
    return kit.lib


def forbid_decoding(layer, monkeypatch):
    monkeypatch.setattr(layer._weight, "_dequantize", lambda *_: pytest.fail("the weight was decoded"))


@pytest.mark.parametrize("config", ["wint4", "wfp8afp8", "nvfp4"])
def test_it_reads_as_floats(kit, rng, config):
    layer = kit.layer(random(rng, (N, K), "float16"), config)
    assert isinstance(layer, kit.nn.Linear) and kit.framework.dtype(layer.weight) == "float16"
    assert same_bytes(kit.array(layer.weight), kit.array(layer.dequantized_weight()).astype(np.float16))
    assert same_bytes(
        kit.array(kit.cast(layer, "float32").weight.T), kit.array(layer.dequantized_weight()).T.copy()
    )
    again = kit.ql.quantize(layer.weight, "wint8")
    assert same_bytes(kit.state(again), kit.state(kit.ql.quantize(layer.dequantized_weight(), "wint8")))


def set_data(layer, new):
    layer.weight.data = new


def add_to_data(layer, new):
    layer.weight.data *= 0
    layer.weight.data += new


def set_items(layer, new):
    layer.weight[:] = new


WRITES = {
    "assign": lambda layer, new: setattr(layer, "weight", new),
    "copy": lambda layer, new: layer.weight.data.copy_(new, True),
    "chain": lambda layer, new: layer.weight.zero_().add_(new),
    **{write.__name__: write for write in (set_data, add_to_data, set_items)},
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_quantizes_again_in_place(kit, rng, layer, write):
    address, new = layer.weight.data_ptr(), kit.weight(random(rng, (N, K)))
    write(layer, new)
    assert same_bytes(kit.state(layer._weight), kit.state(kit.ql.quantize(new, "wint4")))
    assert layer.weight.data_ptr() == address
    assert_layer(kit, layer, random(rng, (3, K)))


def test_a_write_through_a_view_takes_effect(kit, layer):
    layer.weight.T[1].fill_(0)
    assert np.flatnonzero(~kit.array(layer.dequantized_weight()).any(0)).tolist() == [1]


UNTRACED_WRITES = {
    "initializer": lambda lib, weight, new: lib.nn.initializer.Assign(new.numpy())(weight),
    "out": lambda lib, weight, new: lib.add(new, lib.zeros_like(new), out=weight),
    "get_tensor": lambda lib, weight, new: weight.get_tensor().set(new.numpy(), lib.CPUPlace()),
    "view": lambda lib, weight, new: weight.data[:].detach().reshape([-1]).set_value(new.flatten()),
}


@pytest.mark.parametrize("write", UNTRACED_WRITES.values(), ids=UNTRACED_WRITES)
@pytest.mark.parametrize("is_held", [False, True])
def test_paddle_s_writes_to_bare_memory_take_effect(paddle_cpu, rng, write, is_held):
    kit = paddle_cpu
    layer, new = kit.layer(random(rng, (N, K)), "wint4"), kit.weight(random(rng, (N, K)))
    held = layer.weight if is_held else None
    write(kit.lib, layer.weight, new)
    assert_layer(kit, layer, random(rng, (3, K)))
    assert same_bytes(kit.state(layer._weight), kit.state(kit.ql.quantize(new, "wint4")))
    assert held is None or same_bytes(kit.array(held), kit.array(layer.dequantized_weight()))


@pytest.mark.parametrize("user", ["tied", "copy", "fused"])
def test_others_see_such_a_write(paddle_cpu, rng, user):
    kit, block = paddle_cpu, block_of(paddle_cpu, rng)
    x, tied = kit.tensor(random(rng, (3, 256))), kit.ql.Linear(block.k._weight)
    if user == "fused":
        kit.ql.fuse(block)
    kit.lib.nn.initializer.Constant(0)(held := block.k.weight)
    y = block(x)[:, -128:] if user == "fused" else (tied if user == "tied" else copy.deepcopy(block.k))(x)
    assert not kit.array(y).any() and not kit.array(held).any()


def test_paddle_s_views_may_take_gradients(paddle_cpu, rng):
    view = paddle_cpu.layer(random(rng, (N, K)), "wint4").weight.detach()
    view.stop_gradient = False
    view.T.sum().backward()
    assert (view.grad == 1).all()


@pytest.mark.filterwarnings("error")
def test_an_exact_restore_gives_no_warning(kit, rng):
    layer = kit.layer(random(rng, (N, K)), "mxfp4")
    values = layer.dequantized_weight()
    layer.weight, layer.weight = values * 0, values
    assert same_bytes(kit.array(layer.dequantized_weight()), kit.array(values))


def test_paddle_s_writes_that_cannot_take_effect_raise(paddle_cpu, rng):
    kit, lib = paddle_cpu, paddle_cpu.lib
    layer, other = (kit.layer(random(rng, (N, K)), "wint4") for _ in range(2))
    with pytest.raises(RuntimeError, match="frozen"):
        layer.weight.stop_gradient = False
    lib.nn.initializer.Constant(np.nan)(layer.weight)
    with pytest.raises(ValueError, match="NaN"):
        layer.state_dict()
    lib.transpose(layer.weight, [1, 0]).fill_(0)
    with pytest.raises(RuntimeError, match="did not reach its layer"):
        layer.state_dict()
    old = layer.weight
    layer.set_state_dict(other.state_dict())
    old[:1].fill_(0)
    with pytest.raises(RuntimeError, match="did not reach its layer"):
        layer.state_dict()
    assert same_bytes(kit.state(layer), kit.state(other))


def test_a_bad_write_changes_nothing(kit, rng, layer):
    before = kit.state(layer)
    for values, error, message in [
        (np.full((N, K), np.nan, np.float32), ValueError, "NaN"),
        (np.ones((N, K), np.int8), TypeError, "must have dtype"),
        (random(rng, (N + 1, K)), ValueError, "must have shape"),
    ]:
        with pytest.raises(error, match=message):
            layer.weight = kit.weight(values)
    assert same_bytes(kit.state(layer), before)


def test_the_same_values_keep_their_codes(kit, layer):
    state = kit.state(layer)
    state["weight"] = state["weight"] & 0x33 | 0x88  # Rounding to nearest would use the whole range.
    kit.load(layer, {name: kit.tensor(array) for name, array in state.items()})
    layer.weight = layer.dequantized_weight()
    assert same_bytes(kit.state(layer), state)


def test_a_change_that_is_rounded_away_warns(kit, rng, layer):
    with pytest.warns(UserWarning, match="rounded away"):
        layer.weight.add_(kit.weight(random(rng, (N, K), scale=1e-3)))


def test_shapes_and_products_decode_nothing(kit, torch, rng, layer, monkeypatch):
    weight, x = layer.weight, kit.tensor(random(rng, (3, K))).requires_grad_()
    expected = layer(x)
    (gradient,) = torch.autograd.grad(torch.nn.functional.linear(x, weight).sum(), x)
    assert torch.equal(gradient, *torch.autograd.grad(expected.sum(), x))
    forbid_decoding(layer, monkeypatch)
    assert (weight.shape, weight.dtype, weight.device) == ((N, K), x.dtype, x.device)
    assert isinstance(weight, torch.nn.Parameter) and weight.data.T.shape == (K, N)
    with torch.inference_mode():
        assert torch.equal(torch.nn.functional.linear(x, weight, layer.bias), expected)
        assert torch.equal(x @ weight.T, torch.nn.functional.linear(x, weight))
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torch.equal(torch.nn.functional.linear(x, weight, layer.bias), layer(x))


def test_the_parameters_are_those_of_a_linear(torch, layer):
    assert {name: p.shape for name, p in layer.named_parameters()} == {"weight": (N, K), "bias": (N,)}
    assert layer.weight.numel() * layer.weight.element_size() == layer._weight.nbytes
    with pytest.raises(RuntimeError, match="frozen"):
        layer.requires_grad_()


def test_new_data_casts_the_layer_and_keeps_the_parameter(kit, torch, layer):
    weight, codes = layer.weight, kit.state(layer._weight)
    for parameter in layer.parameters():
        parameter.data = parameter.data.half()
    assert layer.weight is weight and same_bytes(kit.state(layer._weight), codes)
    assert layer(torch.ones(K).to(weight)).dtype == torch.float16


def test_copies_are_ordinary_floats(torch, layer):
    expected = layer.dequantized_weight()
    torch.save([layer.weight, layer.weight.data], stream := io.BytesIO())
    parameter, data = torch.load(io.BytesIO(stream.getvalue()))
    assert torch.equal(parameter, expected) and parameter.nbytes == layer.weight.nbytes
    for copied in data, copy.deepcopy(layer.weight), layer.weight.clone():
        assert type(copied) is torch.Tensor and torch.equal(copied, expected)
        copied.zero_()
    assert torch.equal(layer.weight, expected)


def test_a_move_takes_the_codes_unless_it_asks_for_memory(kit, torch, layer):
    assert type(layer.weight.to("meta")) is type(layer.weight)
    assert type(kit.framework.copy(layer.weight, "meta")) is torch.Tensor


def test_its_memory_is_never_handed_out(torch, layer):
    for use in (torch.from_dlpack, lambda weight: setattr(layer.bias, "data", weight.data)):
        with pytest.raises(RuntimeError, match="no floats in memory"):
            use(layer.weight)
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.cpu().numpy()[0] = 0


def test_a_parallel_layer_is_written_only_by_its_loaders(kit, torch, rng):
    layer = kit.parallel("Column", K, N, quant_config="wint8", tp_rank=1, tp_size=2)
    layer.weight.weight_loader(layer.weight, random(rng, (N, K)))
    assert torch.equal(layer.weight, layer.dequantized_weight()) and layer.weight.shape == (N // 2, K)
    with pytest.raises(RuntimeError, match="only from its loaders"):
        layer.weight.zero_()


def test_a_dropped_layer_frees_its_weight_at_once(kit, rng):
    layer = kit.layer(random(rng, (N, K)), "wint4")
    assert layer.weight.shape
    held = weakref.ref(layer._weight)
    gc.disable()
    try:
        del layer
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_new_data_moves_the_codes(cuda_kit, torch_cpu, rng):
    layer = torch_cpu.layer(random(rng, (N, K)), "wint4", random(rng, N))
    weight, codes = layer.weight, torch_cpu.state(layer)
    for kit in (cuda_kit, torch_cpu):
        for parameter in layer.parameters():
            parameter.data = parameter.data.to(kit.device)
        assert layer.weight is weight and same_bytes(kit.state(layer), codes)
        assert_layer(kit, layer, random(rng, (3, K)))
