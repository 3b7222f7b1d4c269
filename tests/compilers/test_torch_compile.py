"""`torch.compile` gives the bits of an eager call, from one graph."""

import copy

import pytest

from tests.checks import CONFIGS
from tests.compilers.cases import (
    CASES,
    K,
    N,
    assert_same,
    assert_same_gradients,
    first,
    share_tables,
)
from tests.kits import random
from tests.layers.parallel.loads import load, quantized

torch = pytest.importorskip("torch")


class Compiler:
    """Counts the graphs that it is given."""

    def __init__(self):
        self.graphs = []

    def __call__(self, function, fullgraph=True):
        return torch.compile(function, backend=self.backend, fullgraph=fullgraph, dynamic=True)

    def backend(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs.append(graph)  # only now, as a float option makes Dynamo begin again
        return compiled


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return Compiler()


def call(layer, *inputs):
    return layer(*inputs)


@pytest.mark.parametrize("name", CASES)
def test_one_graph_serves_any_tokens_weights_and_copies(torch_cpu, rng, compiler, name):
    kit, compiled = torch_cpu, compiler(call)
    case, other = (CASES[name](kit, rng, "float32") for _ in range(2))
    for layer, tokens in (
        (case.layer, 11),
        (case.layer, 8),
        (other.layer, 40),
        (copy.deepcopy(other.layer), 9),
    ):
        inputs = case.inputs(kit, rng, tokens)
        assert_same(kit, compiled(layer, *inputs), layer(*inputs))
    case.layer.load_state_dict(other.layer.state_dict())
    share_tables(case.layer, other.layer)
    assert_same(kit, compiled(case.layer, *inputs), other.layer(*inputs))
    assert len(compiler.graphs) == 1

    inputs = case.inputs(kit, rng, 11, "bfloat16")
    assert_same(kit, compiled(case.layer.bfloat16(), *inputs), other.layer.bfloat16()(*inputs))


@pytest.mark.parametrize("name", CASES)
def test_gradients(torch_cpu, rng, compiler, name):
    case = CASES[name](torch_cpu, rng, "float32")
    compiled = compiler(case.layer)
    assert_same_gradients(torch_cpu, rng, case, compiled)

    x, *rest = case.inputs(torch_cpu, rng, 9)
    y = first(compiled(x.requires_grad_(), *rest))
    case.layer.load_state_dict(case.layer.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["wint4", "mot", "moe"])
def test_autocast(torch_cpu, rng, compiler, name):
    case = CASES[name](torch_cpu, rng, "float32")
    inputs, compiled = case.inputs(torch_cpu, rng, 11), compiler(case.layer)
    with torch.autocast("cpu"), torch.inference_mode():
        assert_same(torch_cpu, compiled(*inputs), case.layer(*inputs))
    assert_same(torch_cpu, compiled(*inputs), case.layer(*inputs))


@pytest.mark.full
def test_a_recorded_moe_result_may_change_in_place(torch_cpu, rng):
    case = CASES["moe"](torch_cpu, rng, "float32")
    (x, logits), found = (tensor[None] for tensor in case.inputs(torch_cpu, rng, 3)), []
    for function in case.layer, torch.compile(case.layer, backend="eager", fullgraph=True):
        found += torch.autograd.grad(function(x.requires_grad_(), logits).mul_(2).sum(), x)
    torch.testing.assert_close(*found)


def test_moe_options(torch_cpu, rng, compiler):
    kit = torch_cpu
    case, compiled = CASES["moe"](kit, rng, "float32"), compiler(call)
    layer, (x, logits) = case.layer, case.inputs(kit, rng, 11)
    for layer.routed_scaling_factor in 2.5, 0.5:
        assert_same(kit, compiled(layer, x.requires_grad_(), logits), layer(x, logits))

    def chosen(x):
        weights, ids = layer.select_experts(x, logits, torch.arange(11))
        return layer(x, topk_ids=ids, topk_weights=weights)

    layer.hash_indices_table = kit.tensor(rng.integers(4, size=(11, 2)))
    assert_same(kit, compiler(chosen)(x.detach()), chosen(x))
    codes = kit.ql.functional.fp8_per_token_quant(x.detach())
    layer.hash_indices_table, layer.custom_routing_function = (
        None,
        lambda gating_output, **_: gating_output.topk(2),
    )
    assert_same(kit, compiled(layer, codes, logits), layer(codes, logits))


def test_the_function_and_quantized_input(torch_cpu, rng, compiler):
    ql, bias = torch_cpu.ql, torch_cpu.tensor(random(rng, N))

    def products(x, codes, weight):
        return ql.linear(x, weight, bias), ql.linear(codes, weight, out_dtype=torch.bfloat16)

    compiled = compiler(products)
    for tokens in 3, 20:
        weight = ql.quantize(torch_cpu.tensor(random(rng, (N, K))), "wfp8afp8")
        x = torch_cpu.tensor(random(rng, (2, tokens, K)))
        inputs = x, ql.functional.fp8_per_token_quant(x), weight
        assert_same(torch_cpu, compiled(*inputs), products(*inputs))
    assert len(compiler.graphs) == 1
    with pytest.raises(ValueError, match=rf"x must have shape \[..., {K}\]"):
        compiled(x[..., 1:], *inputs[1:])


def test_a_graph_breaks_around_functional(torch_cpu, rng, compiler):
    functional, x = torch_cpu.ql.functional, torch_cpu.tensor(random(rng, (3, K)))

    def rounded(x):
        return functional.fp8_per_token_dequant(*functional.fp8_per_token_quant(x * 2)) + 1

    assert_same(torch_cpu, compiler(rounded, fullgraph=False)(x), rounded(x))
    assert len(compiler.graphs) == 2 and not any("empty" in graph.code for graph in compiler.graphs)


@pytest.mark.parametrize("name", ["act-order", "moe"])
def test_a_graph_names_no_layer(torch_cpu, rng, compiler, name):
    """So a cache may hand it to any process."""
    for case in [CASES[name](torch_cpu, rng, "float32") for _ in range(2)]:
        torch.compiler.reset()
        compiler(call)(case.layer, *case.inputs(torch_cpu, rng, 11))
    one, other = (graph.code for graph in compiler.graphs)
    assert "torch.ops.qlayers" in one and one == other


def test_a_static_scale_is_no_constant(torch_cpu, rng, compiler):
    x, compiled = torch_cpu.tensor(random(rng, (3, K))), compiler(call)
    for scale in 0.01, 0.03:
        layer = torch_cpu.layer(random(rng, (N, K)), {"name": "tensor_wise_fp8", "input_scale": scale})
        assert_same(torch_cpu, compiled(layer, x), layer(x))
    assert len(compiler.graphs) == 1


def test_loading_that_is_not_finished(torch_cpu, rng, compiler):
    kit, config, x = torch_cpu, CONFIGS["wint4-g32-zeros"], torch_cpu.tensor(random(rng, (3, K)))
    layer, twin = (kit.parallel("MergedColumn", K, [48, 24], False, config) for _ in range(2))
    with pytest.raises(RuntimeError, match="never loaded"):
        compiler(layer, fullgraph=False)(x)
    torch.compiler.reset()
    twin.load_state_dict(load(layer, quantized(kit, random(rng, (N, K)), config)[0]).state_dict())
    assert_same(kit, compiler(twin)(x), layer(x))

    part, _ = quantized(kit, random(rng, (24, K)), config)
    with pytest.raises(Exception, match="process_weights_after_loading"):
        compiler(load(twin, part, 1))(x)
    assert_same(kit, compiler(twin, fullgraph=False)(x), load(layer, part, 1)(x))


def test_backward_keeps_no_float_weight(torch_cpu, rng):
    layer, saved = CASES["wint4"](torch_cpu, rng, "float32").layer, []
    compiled = torch.compile(layer, backend="aot_eager_decomp_partition", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        compiled(torch_cpu.trainable(random(rng, (2, K))))
    assert sum(saved) == layer._weight.nbytes


def everything(kit, rng, dtype):
    """A function of all the cases, and one that makes its inputs."""
    cases = [build(kit, rng, dtype) for build in CASES.values()]
    layers = torch.nn.ModuleList(case.layer for case in cases)

    def run(inputs):
        # On the CPU, an op of Inductor's own would cost minutes of C++.
        return [
            first(layer(x * 2 if kit.on_gpu else x, *rest))
            for layer, (x, *rest) in zip(layers, inputs, strict=True)
        ]

    return layers, run, lambda tokens: [case.inputs(kit, rng, tokens, dtype) for case in cases]


def assert_all_same(kit, got, expected):
    for name, one, other in zip(CASES, got, expected, strict=True):
        if name == "float":  # Inductor may add the bias in a kernel of its own.
            torch.testing.assert_close(
                one, other, rtol=0, atol=2 * torch.finfo(one.dtype).eps * other.abs().max().item()
            )
        else:
            assert_same(kit, one, other)


def test_inductor(torch_cpu, rng, compiler):
    _, run, inputs_for = everything(torch_cpu, rng, "float32")
    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for inputs in map(inputs_for, (11, 40)):
            assert_all_same(torch_cpu, compiled(inputs), run(inputs))


@pytest.mark.gpu
def test_reduce_overhead(cuda_kit, rng, compiler):
    from torch._dynamo.utils import counters

    kit = cuda_kit
    layers, run, inputs_for = everything(kit, rng, "bfloat16")
    compiled = torch.compile(run, fullgraph=True, dynamic=True, mode="reduce-overhead")
    counters.clear()
    with torch.no_grad():
        for step, tokens in enumerate([11] * 3 + [40] * 3 + [11]):  # warm up, record, replay
            if step == 6:
                layers.load_state_dict(everything(kit, rng, "bfloat16")[0].state_dict())
            inputs = inputs_for(tokens)
            torch.compiler.cudagraph_mark_step_begin()
            assert_all_same(kit, compiled(inputs), run(inputs))
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, False).new_graph_id().id >= 2


@pytest.mark.gpu
def test_moving_after_compiling(torch_gpu, torch_cpu, rng, compiler):
    case, compiled = CASES["act-order"](torch_cpu, rng, "bfloat16"), compiler(call)
    (x,) = case.inputs(torch_cpu, rng, 11, "bfloat16")
    for device in "cpu", "cuda":
        layer, x = case.layer.to(device), x.to(device)
        assert_same(torch_gpu, compiled(layer, x), layer(x))
