"""`residual=` reaches a kernel where one takes it, and gives the same bits either way."""

import numpy as np
import pytest

from tests.checks import CONFIGS, assert_layer
from tests.fusion.standins import fused_in
from tests.kits import TorchKit, random, same_bytes

N, K = 136, 256


def layer_of(kit, rng, name="wint4-g128", kind="Linear"):
    floats = kit.float_linear(random(rng, (N, K), kit.dtype, 0.1), random(rng, N, kit.dtype))
    return getattr(kit.ql, kind).from_float(floats, CONFIGS[name])


def added(y, residual):
    return (np.float32(y) + np.float32(residual)).astype(y.dtype)


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("name", ["wint4-g128", "block_wise_fp8"])
@pytest.mark.parametrize("kind", ["Linear", "RowParallelLinear"])
def test_the_kernel_adds_it(fusing_kit, rng, kind, name, tokens):
    kit, layer = fusing_kit, layer_of(fusing_kit, rng, name, kind)
    for _ in range(2):  # The second call takes the shortcut.
        x, residual = (random(rng, (1, tokens, width), kit.dtype) for width in (K, N))
        y, fused = fused_in(kit, layer, kit.tensor(x), residual=kit.tensor(residual))
        assert fused == [("residual", N)]
        assert same_bytes(kit.array(y), added(assert_layer(kit, layer, x), residual))


def test_a_residual_that_no_kernel_can_read(fusing_torch_kit, rng):
    kit, layer = fusing_torch_kit, layer_of(fusing_torch_kit, rng)
    x, memory = kit.tensor(random(rng, (3, K), kit.dtype)), kit.tensor(random(rng, 6 * N, kit.dtype))
    misaligned = [memory[1 : 3 * N + 1].view(3, N)] * kit.on_gpu
    assert fused_in(kit, layer, x, residual=memory[: 3 * N].view(3, N))[1]
    for residual in memory.view(3, 2 * N)[:, :N], memory[:N].expand(3, N), *misaligned:
        y, fused = fused_in(kit, layer, x, residual=residual)
        assert not fused and kit.lib.equal(y, layer(x) + residual)
    y, fused = fused_in(kit, layer, x[:0], residual=memory[:0].view(0, N))
    assert not fused and y.shape == (0, N)


def test_a_gradient_reaches_the_residual(fusing_kit, rng):
    kit, layer = fusing_kit, layer_of(fusing_kit, rng)
    residual = kit.trainable(random(rng, (3, N), kit.dtype))
    layer(kit.tensor(random(rng, (3, K), kit.dtype)), residual=residual).sum().backward()
    assert (kit.array(residual.grad) == 1).all()


def test_it_reaches_the_kernel_from_a_graph(fusing_kit, rng):
    kit, layer = fusing_kit, layer_of(fusing_kit, rng)

    def block(x, residual):
        return layer(x, residual=residual)

    if kit.name == "torch":
        graph = kit.lib.compile(block, fullgraph=True, backend="aot_eager")
    else:
        graph = kit.lib.jit.to_static(block, full_graph=True)
    x, residual = (kit.tensor(random(rng, (3, width), kit.dtype)) for width in (K, N))
    fused_in(kit, graph, x, residual)
    y, fused = fused_in(kit, graph, x, residual)
    assert fused == [("residual", N)] and same_bytes(kit.array(y), kit.array(block(x, residual)))


@pytest.mark.gpu
def test_every_gpu_method_gives_the_bits_of_a_separate_add(torch_gpu, rng):
    kit = torch_gpu
    kit.dtype = "float16"
    layer = layer_of(kit, rng)
    for tokens in 2, 2, 40:
        x, residual = (kit.tensor(random(rng, (tokens, width), kit.dtype)) for width in (K, N))
        assert kit.lib.equal(layer(x, residual=residual), layer(x) + residual)


@pytest.mark.gpu
def test_a_residual_that_the_previous_kernel_writes(rng):
    """In a graph, each product starts while the one before it still runs."""
    kit = TorchKit("cuda")  # Poisoning the outputs would put kernels between them.
    torch, layer = kit.lib, kit.layer(random(rng, (4096, 4096), "bfloat16", 0.01), "wint4")

    def chain(x, add):
        y = x
        for _ in range(20):
            y = add(x, y)
        return y

    for tokens in 1, 16:
        x, graph = kit.tensor(random(rng, (tokens, 4096), "bfloat16")), torch.cuda.CUDAGraph()
        expected = chain(x, lambda x, y: layer(x) + y)
        layer(x, residual=x)
        with torch.cuda.graph(graph):
            y = chain(x, lambda x, y: layer(x, residual=y))
        graph.replay()
        assert torch.equal(y, expected)
