"""Triton's mapped product and dispatch under the interpreter, driven by the engine as on a GPU."""

import numpy as np
import pytest

from qlayers._engines import selection
from qlayers._engines.kernel import dispatcher, operands
from qlayers._engines.kernel import engine as _kernel_engine
from qlayers._engines.kernel import experts as kernel_product
from shared_kernels.epilogue import Gate
from tests.checks import assert_product
from tests.kernels.triton_interpreter import ARRAYS, backend, eight_bit  # noqa: F401
from tests.kits import random
from tests.ops import experts, harness, test_routing


@pytest.fixture
def kit(torch_cpu, backend, monkeypatch):  # noqa: F811
    """Torch on the CPU with Triton's kernels, which may touch any tensor that has been looked at."""

    def watched(look):
        def watch(*arguments):
            memory = arguments[-1].untyped_storage()
            ARRAYS.append(torch_cpu.lib.empty(0, dtype=torch_cpu.lib.uint8).set_(memory).numpy())
            return look(*arguments)

        return watch

    framework = type(torch_cpu.framework)
    monkeypatch.setattr(framework, "view", watched(framework.view))
    monkeypatch.setattr(framework, "stream", lambda *_: 0)
    for module in _kernel_engine, operands, dispatcher, kernel_product:
        monkeypatch.setattr(module, "pointer", watched(module.pointer))
    monkeypatch.setattr(selection, "_backend", lambda *_: backend)
    monkeypatch.setattr(harness, "numerics", lambda *a: experts.numerics(*a)._replace(rounded_weights=True))
    return torch_cpu


@pytest.mark.parametrize(
    ("kind", "dtype", "gate"),
    [
        ("bfloat16", "bfloat16", Gate()),
        ("float32", "float16", Gate("gelu_tanh")),
        ("wint4-g32-zeros", "float16", Gate("gelu", 0.75)),
        ("block_wise_fp8", "bfloat16", Gate("swigluoai", 1.5)),
        ("static", "float32", Gate()),
        ("nvfp4-static", "bfloat16", Gate()),
    ],
)
def test_moe(kit, rng, kind, dtype, gate):
    block = harness.Block(kit, rng, kind, dtype, count=3, hidden=35, inner=21)
    block.gate = gate
    x, ids, weights = block.inputs(19, experts=4)
    ids[:, 0] = 2  # more than a tile
    block.check(x, ids, weights, expert_map=np.int32([1, -1, 2, 0]), weight_on_input=kind == "bfloat16")


@pytest.mark.parametrize(
    ("kind", "biases", "tokens"),
    [("float16", (False, True), 300), ("wint4-g32-zeros", (True, False), 70), ("wfp8afp8", (True, True), 9)],
)
def test_mot(kit, rng, kind, biases, tokens):
    text, vae = harness.split(rng, tokens, 5)
    harness.Pair(kit, rng, kind, "float16", 70, 64, biases).check(
        random(rng, (tokens, 64), "float16"), (text, vae[1:])
    )


@pytest.mark.usefixtures("eight_bit")
@pytest.mark.parametrize("kind", ["wfp8afp8", "static", "tensor_wise_fp8", "w8a8"])
def test_experts_on_the_8_bit_tensor_cores(kit, rng, kind):
    pair, (text, vae) = harness.Pair(kit, rng, kind, "bfloat16", 70, 150), harness.split(rng, 140, 5)
    pair.check(random(rng, (140, 150), "bfloat16"), (text, vae[1:]))
    block = harness.Block(kit, rng, kind, count=3, hidden=35, inner=21)
    block.check(*block.inputs(19))
    for engine in pair.weights[0].engine, block.w13.engine, block.w2.engine:
        (gemm,) = engine._mapped.gemms()
        assert gemm._problem.x.element.bits == 8


def test_mot_settles_strays_and_tokens_in_both_lists(kit, rng):
    lists = rng.integers(-5, 310, 90), np.int32(rng.integers(-5, 310, 200))
    harness.Pair(kit, rng, "float16", "float16", 70, 16).check(random(rng, (300, 16), "float16"), lists)


@pytest.fixture
def engine(kit):
    return experts.engine_for(kit, "bfloat16", "bfloat16", 8, 8, "moe")


@pytest.mark.parametrize("case", test_routing.ROUTINGS[3:9])
def test_routes(kit, rng, engine, case):
    test_routing.test_the_lower_index_wins_a_tie(kit, rng, engine, *case)
    test_routing.test_a_nan_spoils_its_own_weights_and_no_id(kit, rng, engine, *case)


@pytest.mark.parametrize(("slots", "count", "width"), [(1, 1, 16), (600, 9, 16), (4200, 3, 128)])
def test_grouping(kit, rng, engine, slots, count, width):
    test_routing.test_tiles_name_each_slot_once_under_its_expert(kit, rng, engine, slots, count, width)


@pytest.mark.parametrize(("kind", "dtype"), experts.KINDS[:6])
def test_an_unquantized_linear(kit, rng, kind, dtype):
    (engine, resident, bias, _), expert = experts.single(kit, rng, kind, dtype, 37, 75)
    x = random(rng, (5, 75), dtype)
    y = kit.array(engine.linear(resident, kit.tensor(x), bias))
    assert_product(y, x, expert.weight, expert.bias, rounded_weights=kind != dtype)
