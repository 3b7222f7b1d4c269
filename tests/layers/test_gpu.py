"""Streams, graphs, contexts and sizes, which only a GPU has."""

import ctypes
import gc
import os
import threading
from contextlib import contextmanager
from functools import reduce

import numpy as np
import pytest

from shared_kernels.gpu import driver
from shared_kernels.gpu.launcher import Kernel
from tests.checks import (
    CONFIGS,
    assert_layer,
    assert_product,
    on_floor,
    run_python,
    seen_input,
    stored_weight,
)
from tests.kits import random, same_bytes

pytestmark = pytest.mark.gpu
few_and_many = pytest.mark.parametrize("tokens", [1, 16, 200])


@pytest.fixture
def torch(torch_gpu):
    return torch_gpu.lib


@pytest.fixture(params=["wint4", "block_wise_fp8", "tensor_wise_fp8", "mxfp8"])
def layer(torch_gpu, rng, request):
    weight, bias = random(rng, (1024, 1024), "bfloat16", 0.03), random(rng, 1024, "bfloat16")
    return torch_gpu.layer(weight, request.param, bias)


@few_and_many
def test_runs_on_the_callers_stream_without_waiting(torch_gpu, torch, layer, rng, tokens):
    inputs = [random(rng, (tokens, 1024), "bfloat16") for _ in range(2)]
    expected = [assert_layer(torch_gpu, layer, x) for x in inputs]
    sources, streams = [torch_gpu.tensor(x) for x in inputs], [torch.cuda.Stream() for _ in inputs]
    # The first round loads kernels and fills the allocator, both of which may wait.
    for cycles in (1, 200_000_000):
        outputs = []
        for stream, source in zip(streams, sources, strict=True):
            with torch.cuda.stream(stream):
                x = torch.zeros_like(source)
                torch.cuda._sleep(cycles)
                outputs.append(layer(x.copy_(source)))
                assert cycles == 1 or not stream.query()
        torch.cuda.synchronize()
        assert all(map(same_bytes, map(torch_gpu.array, outputs), expected))


@few_and_many
@pytest.mark.parametrize("offset", [0, 1])
def test_graph_replays_with_new_x_and_new_weights(torch_gpu, torch, layer, rng, tokens, offset):
    x = torch.zeros(tokens, 1032, dtype=torch.bfloat16, device="cuda")[:, offset : offset + 1024]
    x.float() @ x.float().T  # cuBLAS, which the framework back end uses, cannot start inside a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(layer(x))
    for _ in range(2):
        x.copy_(torch_gpu.tensor(random(rng, (tokens, 1024), "bfloat16")))
        graph.replay()
        assert y.isfinite().all() and torch.equal(y, layer(layer(x)))
        other = torch_gpu.layer(
            random(rng, (1024, 1024), "bfloat16"), layer.quant_config, random(rng, 1024, "bfloat16")
        )
        layer.load_state_dict(other.state_dict())


@contextmanager
def without_dependent_launch():
    """Each kernel then waits for the one before it, even within a layer."""
    launch = Kernel.__call__

    def alone(kernel, *arguments):
        driver.call("cuCtxSynchronize")
        launch(kernel, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "__call__", alone)
        yield


def assert_overlap_changes_nothing(kit, work):
    with pytest.MonkeyPatch.context() as patch:  # poisoning would put a kernel between the layers
        patch.setattr(type(kit.framework), "empty", kit.framework.empty.unpoisoned)
        with without_dependent_launch():
            expected = work()
        for _ in range(5):
            kit.lib.cuda._sleep(40_000_000)  # so that the launches queue up
            assert kit.lib.equal(work(), expected)


@few_and_many
def test_overlapping_launches_give_the_bits_of_separate_ones(torch_gpu, rng, tokens):
    schemes = ["wint4", "wint8", "block_wise_fp8", "tensor_wise_fp8", "mxfp8"]
    layers = [torch_gpu.layer(random(rng, (2048, 2048), "bfloat16", 0.022), scheme) for scheme in schemes]
    x = torch_gpu.tensor(random(rng, (tokens, 2048), "bfloat16"))
    assert_overlap_changes_nothing(torch_gpu, lambda: reduce(lambda y, layer: layer(y), 6 * layers, x))


@few_and_many
def test_overlapping_experts_give_the_bits_of_separate_ones(cuda_kit, rng, tokens):
    def floats(*shape, scale=0.05):
        return cuda_kit.tensor(random(rng, shape, "bfloat16", scale))

    linears = [cuda_kit.float_linear(random(rng, (512, 512), "bfloat16", 0.045)) for _ in range(2)]
    mot = cuda_kit.ql.MoTLinear.from_float(*linears, "block_wise_fp8")
    moe = cuda_kit.ql.FusedMoE.from_float(floats(8, 512, 512), floats(8, 512, 256, scale=0.1), 2, "wint4")
    x, order = floats(tokens, 512, scale=1), cuda_kit.tensor(rng.permutation(tokens))

    def block(y, _):
        return moe(mot(y, order[: tokens // 3], order[tokens // 3 :]), y[:, :8])

    assert_overlap_changes_nothing(cuda_kit, lambda: reduce(block, range(3), x))


@few_and_many
@pytest.mark.parametrize("scheme", ["wint4", "block_wise_fp8"])
def test_a_call_right_after_a_reload_sees_it(cuda_kit, rng, scheme, tokens):
    layer, *others = (cuda_kit.layer(random(rng, (2048, 2048), "bfloat16"), scheme) for _ in range(3))
    x, engine = cuda_kit.tensor(random(rng, (tokens, 2048), "bfloat16")), layer._weight._engine
    weights = [engine.plain(other._weight._resident) for other in others]

    def reload_and_call(plain):
        engine.overwrite(layer._weight._resident, plain)  # a loader's last step, without its waits
        return layer(x)

    assert_overlap_changes_nothing(cuda_kit, lambda: cuda_kit.lib.stack([*map(reload_and_call, 3 * weights)]))
    assert cuda_kit.lib.equal(layer(x), others[-1](x))


def test_a_layer_on_a_device_that_is_not_current(torch_gpu, torch, layer, rng):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = random(rng, (20, 1024), "bfloat16")
    expected = assert_layer(torch_gpu, layer, x)
    y = layer.to("cuda:1")(torch_gpu.tensor(x).to("cuda:1"))
    assert torch.cuda.current_device() == 0 and same_bytes(torch_gpu.array(y), expected)


@few_and_many
def test_another_context_being_current(cuda_kit, rng, tokens):
    """To the launcher, this is what another device being current looks like."""
    weight, bias = random(rng, (1024, 1024), "bfloat16"), random(rng, 1024, "bfloat16")
    layer = cuda_kit.ql.Linear.from_float(cuda_kit.float_linear(weight, bias), "wint4", method="cuda")
    x = random(rng, (tokens, 1024), "bfloat16")
    tensor, y = cuda_kit.tensor(x), cuda_kit.lib.zeros(tokens, 1024, device="cuda").bfloat16()
    expected = assert_layer(cuda_kit, layer, x)
    ((gemm, *_),), seen = layer._weight._engine._bound.values(), []

    def elsewhere():
        other = driver.fetch("cuCtxCreate_v2", ctypes.c_void_p, 0, 0)
        gemm(tensor.data_ptr(), tokens, 1024, layer.bias.data_ptr(), y.data_ptr(), 0)
        seen.append(driver.fetch("cuCtxGetCurrent", ctypes.c_void_p) == other)
        driver.call("cuCtxDestroy_v2", ctypes.c_void_p(other))

    thread = threading.Thread(target=elsewhere)
    thread.start()
    thread.join()
    assert seen == [True] and same_bytes(cuda_kit.array(y), expected)


@pytest.mark.parametrize(
    "scheme, dtype",
    [("wint4", "bfloat16"), ("wint4", "float32"), ("w8a8", "bfloat16"), ("block_wise_fp8", "bfloat16")],
)
def test_outputs_past_2_to_the_31(torch_gpu, rng, scheme, dtype):
    layer, x = torch_gpu.layer(random(rng, (65536, 64), dtype), scheme), random(rng, (32769, 64), dtype)
    rows = [0, 16384, 32767, 32768]
    y = layer(torch_gpu.tensor(x))
    assert y.sum(1).isfinite().all()
    state = torch_gpu.state(layer)
    seen, weight = seen_input(state, scheme, x[rows]), stored_weight(state, scheme, 64)
    fp8_sums = scheme == "block_wise_fp8" and torch_gpu.method == "cuda"
    assert_product(torch_gpu.array(y[rows]), seen, weight, fp8_sums=fp8_sums, floor=on_floor(layer, len(x)))


def test_weights_past_2_to_the_31(torch_gpu, torch, rng):
    weight = torch.randn(2**17 + 64, 2**14, device="cuda", dtype=torch.bfloat16)
    q = torch_gpu.ql.quantize(weight, "wint8")
    tail = torch_gpu.state(torch_gpu.ql.quantize(weight[-100:], "wint8"))
    assert same_bytes({name: torch_gpu.array(t[-100:]) for name, t in q.state_dict().items()}, tail)
    for tokens in (1, 20):
        x = random(rng, (tokens, 2**14), "bfloat16")
        y = torch_gpu.ql.linear(torch_gpu.tensor(x), q)[:, -100:]
        assert_product(torch_gpu.array(y), x, stored_weight(tail, "wint8", 2**14), rounded_weights=False)


def test_only_the_prepack_stays_allocated(torch_gpu, torch):
    ones = torch.ones(64, 64, device="cuda", dtype=torch.bfloat16)
    torch.nn.functional.linear(ones, ones)  # torch keeps a workspace for cuBLAS from its first product on.
    before = torch.cuda.memory_allocated()
    model = torch.nn.Sequential(torch.nn.Linear(4096, 14336, False, "cuda", torch.bfloat16))
    torch_gpu.ql.quantize_model(model, "wint4")
    for tokens in (1, 512):
        model(torch.ones(tokens, 4096, device="cuda", dtype=torch.bfloat16))
    assert torch.cuda.memory_allocated() - before <= 1.03 * 14336 * (4096 // 2 + 32 * 2)


@pytest.mark.parametrize("device_is_current", [True, False])
def test_repeated_calls_give_their_scratch_back(cuda_kit, rng, monkeypatch, device_is_current):
    torch, layer = cuda_kit.lib, cuda_kit.layer(random(rng, (256, 512), "bfloat16"), "wfp8afp8")
    with monkeypatch.context() as patch:
        if not device_is_current:
            patch.setattr(torch._C, "_cuda_getDevice", lambda: 1)
        scratch = cuda_kit.framework.scratch(layer._weight._engine.device)
    monkeypatch.setattr(type(cuda_kit.framework), "scratch", lambda *_: scratch)
    x = cuda_kit.tensor(random(rng, (40, 512), "bfloat16"))
    expected = cuda_kit.array(layer(x))
    gc.collect()
    before = torch.cuda.memory_allocated()
    assert same_bytes(cuda_kit.array(layer(x)), expected)
    monkeypatch.setattr(Kernel, "__call__", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer(x)
    gc.collect()  # the traceback holds y
    assert torch.cuda.memory_allocated() == before


def test_cupy_runs_with_no_torch(torch_gpu):
    pytest.importorskip("cupy")
    if torch_gpu.method == "framework":
        pytest.skip("this back end is the framework's own ops")
    assert "checked 48" in run_python("from tests.cupy_framework import main; main()", blocked=["torch"])


@pytest.mark.parametrize("scheme", ["wint8", "wint4"])
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("float16", 1e-2)])
def test_a_real_model_matches_its_cpu_result(torch_gpu, torch, scheme, dtype, tolerance):
    from transformers import AutoModel, AutoTokenizer

    name = os.environ.get("QLAYERS_TEST_ENCODER", "sentence-transformers/all-MiniLM-L6-v2")
    sentences = ["A quantized layer keeps four bits of each weight.", "The train leaves at noon.", "Hi"]
    tokens = AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    on_cpu, on_gpu = (
        torch_gpu.ql.quantize_model(AutoModel.from_pretrained(name, dtype=dtype).to(device), scheme)
        for device in ("cpu", "cuda")
    )
    assert [m.method.name for m in on_gpu.modules() if isinstance(m, torch_gpu.ql.Linear)] == 37 * [
        torch_gpu.method
    ]
    assert same_bytes(torch_gpu.state(on_gpu), torch_gpu.state(on_cpu))
    with torch.no_grad():
        expected = on_cpu.float()(**tokens).last_hidden_state.numpy()
        got = on_gpu(**tokens.to("cuda")).last_hidden_state.float().cpu().numpy()
    assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("name", ["tensor_wise_fp8", "block_wise_fp8", "w4afp8", "nvfp4-a4", "nvfp4-static"])
@pytest.mark.parametrize("tokens", [3, 70])
def test_a_repeated_call_relies_on_nothing_in_its_scratch(torch_gpu, rng, name, tokens):
    layer = torch_gpu.layer(random(rng, (72, 400), "bfloat16"), CONFIGS[name])
    for scale in 1, 8:
        assert_layer(torch_gpu, layer, random(rng, (tokens, 400), "bfloat16", scale))
