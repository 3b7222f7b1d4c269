import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from qlayers import assert_parity
from qlayers._parity.records import read_record
from tests.kits import random, same_bytes
from tests.parity.models import build, tokens


@pytest.mark.parametrize("config", [None, "wint4", "wfp8afp8"])
def test_it_saves_what_layers_took_and_gave_and_changes_nothing(kit, tmp_path, config):
    model, x = kit.ql.quantize_model(build(kit), config), tokens(kit)
    expected, state = kit.array(model(x)), kit.state(model)
    with kit.ql.record(model, path := tmp_path / "new" / "record.safetensors"):
        assert same_bytes(kit.array(model(x)), expected)
    assert same_bytes(kit.array(model(x)), expected) and same_bytes(kit.state(model), state)
    assert not any("forward" in vars(module) for module in (model, model[0], model[0].q_proj))
    saved = load_file(path)
    assert same_bytes(saved["0.norm:0:input0"], kit.array(x)) and same_bytes(saved["1:0:output0"], expected)
    assert same_bytes(saved["0.k_proj:0:output0"], kit.array(model[0].k_proj(model[0].norm(x))))


def test_gradients_are_the_same(host_kit, rng, tmp_path):
    kit, x = host_kit, random(rng, (3, 64))
    model, leaves = kit.ql.quantize_model(build(kit), "wint8"), [kit.trainable(x), kit.trainable(x)]
    with kit.ql.record(model, tmp_path / "a"):
        model(leaves[0]).sum().backward()
    model(leaves[1]).sum().backward()
    assert same_bytes(*(kit.array(leaf.grad) for leaf in leaves))


def test_torchs_fused_path_stays_on(torch_cpu, tmp_path):
    layer, x = (
        torch_cpu.nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval(),
        tokens(torch_cpu)[None],
    )
    with torch_cpu.lib.no_grad():
        expected = layer(x)
        with torch_cpu.ql.record(layer, tmp_path / "a"):
            assert layer(x).equal(expected)
    assert [call.path for call in read_record(tmp_path / "a").calls] == ["(model)"]


def test_a_compiled_model_still_runs(torch_cpu, tmp_path):
    model, x = torch_cpu.nn.Sequential(torch_cpu.nn.Linear(64, 8)), tokens(torch_cpu)
    outer = torch_cpu.nn.Sequential(torch_cpu.lib.compile(model, backend="eager", fullgraph=True))
    with torch_cpu.ql.record(outer, tmp_path / "a"):
        assert outer(x).equal(model(x))


@pytest.mark.parametrize("full_graph", [False, True])
def test_so_does_a_static_one(paddle_cpu, recorded, full_graph):
    model, x = build(paddle_cpu), tokens(paddle_cpu)
    expected = paddle_cpu.array(model(x))
    static = paddle_cpu.lib.jit.to_static(model, full_graph=full_graph, backend=None)
    (call,) = read_record(recorded(paddle_cpu, static, x)).calls
    np.testing.assert_allclose(call.outputs[0].values.reshape(expected.shape), expected, atol=1e-5)


def test_an_input_is_saved_before_it_is_overwritten(torch_cpu, recorded):
    path = recorded(torch_cpu, torch_cpu.nn.Sequential(torch_cpu.nn.ReLU(inplace=True)))
    assert same_bytes(load_file(path)["0:0:input0"], torch_cpu.array(tokens(torch_cpu)))


def test_any_arguments_and_results(host_kit, tmp_path):
    kit, x = host_kit, tokens(host_kit)

    class Odd(kit.Module):
        def forward(self, x, *, more):
            return {"y": x, "rest": [None, "text", x[:0], x.sum(), x > 0, kit.lib.complex(x, x), *more]}

    model, codes = Odd(), kit.ql.functional.fp8_per_token_quant(x)
    for path in tmp_path / "a", tmp_path / "b":
        with kit.ql.record(model, path):
            assert list(inspect.signature(model.forward).parameters) == ["x", "more"]
            model(x, more=codes)
    (call,) = read_record(path).calls
    assert [e.dtype for e in call.inputs] == ["float32", "float8_e4m3fn", "float32"]
    assert [e.shape for e in call.outputs] == [(9, 64), (0, 64), (), (9, 64), (9, 64), (9, 1)]
    assert_parity(tmp_path / "a", path)


def test_copies_are_not_recorded(host_kit, tmp_path):
    kit, x = host_kit, tokens(host_kit)
    model = kit.ql.quantize_model(kit.nn.Sequential(kit.nn.Linear(64, 8)), "wint8")
    with kit.ql.record(model, tmp_path / "a"):
        expected = kit.array(model(x))
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert same_bytes(kit.array(twin(x)), expected) and twin.forward.__self__ is twin
    assert len(read_record(tmp_path / "a").calls) == 2


def test_threads(torch_cpu, tmp_path):
    model = build(torch_cpu)
    with torch_cpu.ql.record(model, tmp_path / "a"), ThreadPoolExecutor(4) as pool:
        list(pool.map(model, [tokens(torch_cpu)] * 8))
    assert [c.number for c in read_record(tmp_path / "a").calls if c.path == "1.o_proj"] == list(range(8))


@pytest.mark.parametrize("max_bytes", [70_000, 100_000, 300_000, 1_000_000])
def test_the_file_fits_and_still_compares(host_kit, recorded, max_bytes):
    kit, x = host_kit, tokens(host_kit, 200)
    whole, small = recorded(kit, build(kit), x), recorded(kit, build(kit), x, max_bytes=max_bytes)
    assert max_bytes / 3 < small.stat().st_size <= max_bytes < whole.stat().st_size
    assert "rows of each tensor" in assert_parity(whole, small)["notes"][0]
    (wrong := build(kit))[1].score_scale = 1.01
    with pytest.raises(AssertionError, match=r"First divergence: 1\.o_proj"):
        assert_parity(small, recorded(kit, wrong, x, max_bytes=2 * max_bytes))


def test_calls_that_do_not_fit_are_left_out_with_a_warning(host_kit, recorded, tmp_path):
    kit, model = host_kit, build(host_kit)
    with (
        pytest.warns(UserWarning, match="no more fit"),
        kit.ql.record(model, tmp_path / "a", max_bytes=90_000),
    ):
        for _ in range(5):
            model(tokens(kit))
    assert (tmp_path / "a").stat().st_size <= 90_000
    assert any(
        "lacks the calls after" in note
        for note in assert_parity(tmp_path / "a", recorded(kit, model))["notes"]
    )
    with pytest.raises(ValueError, match="nothing fits in max_bytes=100"):
        recorded(kit, model, max_bytes=100)


def test_no_file_is_lost(host_kit, recorded, tmp_path):
    kit, model = host_kit, build(host_kit)
    save_file({"weight": np.ones(3)}, weights := tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match="not a record"), kit.ql.record(model, weights):
        pytest.fail("the model would have run in vain")
    before = (path := recorded(kit, model)).read_bytes()
    with pytest.raises(KeyboardInterrupt), kit.ql.record(model, path):
        model(tokens(kit, 2))
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="the model was not called"), kit.ql.record(model, path):
        pass
    assert path.read_bytes() == before and "forward" not in vars(model)
    with kit.ql.record(model, path):
        model(tokens(kit, 2))
    assert path.read_bytes() != before and set(tmp_path.iterdir()) == {weights, path}


def test_bad_arguments(host_kit, recorded, tmp_path):
    with pytest.raises(TypeError, match=r"model, got builtins\.list"):
        recorded(host_kit, [])
    with pytest.raises(ValueError, match="max_bytes must be a positive integer, got '1GB'"):
        recorded(host_kit, build(host_kit), max_bytes="1GB")
    with pytest.raises(IsADirectoryError), host_kit.ql.record(build(host_kit), tmp_path):
        pass
