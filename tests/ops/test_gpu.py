"""What only a GPU shows: graphs whose routing changes, launches, and offsets past 32 bits."""

import numpy as np
import pytest

from qlayers._engines.engine import ExpertWeights
from qlayers._ops.moe import moe_experts
from qlayers._ops.mot import mot_linear
from qlayers._ops.routing import route
from shared_kernels.epilogue import Gate
from shared_kernels.gpu.launcher import Kernel
from shared_kernels.mapping import Routing
from tests.kits import random, same_bytes
from tests.ops import reference
from tests.ops.experts import engine_for, numerics, random_matrix
from tests.ops.harness import Block, Pair, split

pytestmark = pytest.mark.gpu


def captured(torch, call):
    """A graph and its outputs. Capturing fails if anything waits for the device."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


@pytest.mark.parametrize("kind", ["wint4-g128", "block_wise_fp8", "static", "tensor_wise_fp8"])
def test_moe_replays_with_other_routing_and_weights(torch_gpu, rng, kind):
    kit, block, routing = torch_gpu, Block(torch_gpu, rng, kind), Routing(2, True)
    engine, expert_map = block.w13.engine, np.int32([0, -1, 1, 2, -1, 3, 4, -1])
    x, logits = kit.tensor(block.inputs(40)[0]), kit.tensor(random(rng, (40, 8)))
    map_tensor = kit.tensor(expert_map)

    def call():
        choices = route(engine, logits, routing)
        return *choices, block(x, *choices, expert_map=map_tensor)

    graph, (ids, weights, y) = captured(kit.lib, call)
    for favoured in [], [2, 5], [1, 4], [0]:  # at random, on two experts, all elsewhere, and uneven
        values, scores = block.inputs(40)[0], random(rng, (40, 8))
        scores[:, favoured] += 9
        x.copy_(kit.tensor(values))
        logits.copy_(kit.tensor(scores))
        tensors, weight = random_matrix(kit, rng, engine)
        engine.overwrite(engine.expert(block.w13.resident, 1), tensors)
        block.first[1] = block.first[1]._replace(weight=weight)
        graph.replay()
        assert np.array_equal(kit.array(ids), reference.route(scores, routing)[0])
        first = block.check(values, kit.array(ids), kit.array(weights), y, expert_map=expert_map)
        graph.replay()
        assert same_bytes(kit.array(y), first)


@pytest.mark.parametrize("kind", ["bfloat16", "wfp8afp8", "static"])
def test_mot_replays_with_other_lists(torch_gpu, rng, kind):
    kit, pair = torch_gpu, Pair(torch_gpu, rng, kind, "bfloat16", 192, 320)
    x, lists = kit.tensor(random(rng, (90, 320), "bfloat16")), tuple(map(kit.tensor, split(rng, 90, 7)))
    graph, outputs = captured(kit.lib, lambda: mot_linear(x, lists, pair.weights))
    for dropped in 0, 20, 0:
        values, (text, vae) = random(rng, (90, 320), "bfloat16"), split(rng, 90, 7)
        vae[:dropped] = -1
        for tensor, array in zip((x, *lists), (values, text, vae), strict=True):
            tensor.copy_(kit.tensor(array))
        graph.replay()
        pair.check(values, (text, vae), outputs)


@pytest.mark.parametrize(("kind", "quantizes"), [("wint4-g128", 0), ("block_wise_fp8", 1)])
def test_cuda_launches_nothing_else(cuda_kit, rng, monkeypatch, kind, quantizes):
    kit, block, pair = cuda_kit, Block(cuda_kit, rng, kind), Pair(cuda_kit, rng, kind, "bfloat16", 192, 128)
    x, logits = kit.tensor(block.inputs(1)[0]), kit.tensor(random(rng, (1, 5), "bfloat16"))
    lists, launch, names = tuple(map(kit.tensor, split(rng, 1, 1))), Kernel.__call__, []
    monkeypatch.setattr(Kernel, "__call__", lambda self, *a: names.append(self._name) or launch(self, *a))
    for name in "scope", "cast":
        monkeypatch.setattr(kit.framework.ops, name, None)
    monkeypatch.setattr(type(kit.framework), "clear", None)
    block(x, *route(block.w13.engine, logits, Routing(2)), addend=x)
    mot_linear(x, lists, pair.weights)
    product = ["quantize"] * quantizes + ["gemm"]
    expected = ["route", "group", "gemm", *product, "combine", "assign", *product]  # `group` quantizes x
    assert [name.partition("_")[0] for name in names] == expected


@pytest.mark.parametrize("kind", ["wint4-g128", "wfp8afp8"])
def test_a_stack_past_32_bit_offsets(torch_gpu, rng, kind):
    """Only the experts that are chosen are ever written. The last begins past 2^32 bytes."""
    kit, count, hidden, inner = torch_gpu, 520, 8192, 1024
    chosen, stacks, experts = [0, count // 2, count - 1], [], []
    for n, k, gated in (2 * inner, hidden, True), (hidden, inner, False):
        engine = engine_for(kit, kind, "bfloat16", n, k, "moe", gated)
        stacks.append(ExpertWeights(engine, engine.stack(count)))
        experts.append([])
        for index in chosen:
            plain = engine.quantize(kit.lib.randn(n, k, device="cuda").mul_(k**-0.5))
            engine.overwrite(engine.expert(stacks[-1].resident, index), plain)
            experts[-1].append(reference.Expert(np.float64(kit.array(engine.dequantize(plain, "float32")))))
    x, weights = random(rng, (3, hidden), "bfloat16"), np.ones((3, 1), np.float32)
    y = moe_experts(*map(kit.tensor, (x, np.int32(chosen)[:, None], weights)), *stacks, Gate())
    rules = numerics(engine, "bfloat16")
    expected, bounds = reference.moe(x, np.arange(3)[:, None], weights, *experts, Gate(), rules)
    reference.assert_within(kit.array(y), expected, bounds)
