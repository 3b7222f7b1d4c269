"""MoE's experts on every engine: each product apart, their sum, and the whole."""

from math import inf

import numpy as np
import pytest

from qlayers._config.schemes import ACTIVATIONS
from qlayers._engines.engine import QuantizedRows
from qlayers._ops.moe import moe_experts
from shared_kernels.epilogue import Gate
from tests.checks import cpu_quantize
from tests.kits import random, same_bytes
from tests.ops.experts import KINDS, each_engine, random_matrix, stack
from tests.ops.harness import Block
from tests.ops.reference import assert_within
from tests.reference import dtype as numpy_dtype


@pytest.mark.parametrize(("kind", "dtype"), KINDS)
def test_every_kind_with_experts_on_another_rank(kit, rng, kind, dtype):
    block = Block(kit, rng, kind, dtype, count=3, hidden=203, inner=141)
    block.check(*block.inputs(23, 3, experts=5), expert_map=np.int32([-1, 2, 0, -1, 1]))


@pytest.mark.parametrize("kind", ["bfloat16", "wint4-g128", "wfp8afp8", "block_wise_fp8"])
@each_engine
def test_few_tokens_to_many(kit, rng, kind):
    block = Block(kit, rng, kind, count=6, hidden=192, inner=160 if kit.on_gpu else 32, bias=False)
    for tokens in (1, 16, 70, 250, 2100) if kit.on_gpu else (1, 16, 530):
        block.check(*block.inputs(tokens))


@pytest.mark.parametrize(("kind", "hidden", "inner"), [("block_wise_fp8", 320, 96), ("mxfp8", 352, 352)])
@each_engine
def test_ragged_blocks(kit, rng, kind, hidden, inner):
    block = Block(kit, rng, kind, count=2, hidden=hidden, inner=inner)
    block.check(*block.inputs(5))


@each_engine
def test_many_experts(kit, rng):
    block = Block(kit, rng, "bfloat16", count=131, hidden=32, inner=16)
    for tokens in (1, 4, 700) if kit.on_gpu else (4,):
        block.check(*block.inputs(tokens, 8))


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "swigluoai"])
@each_engine
def test_gates(kit, rng, function):
    for bias in False, True:
        block = Block(kit, rng, "float32", "float32", count=2, bias=bias)
        x, ids, weights = block.inputs(6)
        x[0] *= 60  # far into both tails
        for limit in inf, 0.75:
            block.gate = Gate(function, limit)
            block.check(x, ids, weights)
    x[1, 3] = np.nan
    assert np.isnan(kit.array(block(x, ids, weights))).all(1).tolist() == [0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("kind", ["wint4-g128", "tensor_wise_fp8"])
@each_engine
def test_uneven_loads(kit, rng, kind):
    block = Block(kit, rng, kind)
    x, ids, weights = block.inputs(70)
    block.check(x, np.full_like(ids, 3), weights)
    block.check(x, np.int64(ids % 2 * 4), weights.astype(x.dtype))
    block.check(x, rng.choice([-1, 0, 4, 5, 2**32 + 1, -(2**40)], ids.shape), weights)
    block.check(x, ids + 1, weights, expert_map=np.int32([0, 7, -3, 1, 1]))
    weights[0] = np.nan
    assert not kit.array(block(x, ids, weights, expert_map=np.int32([-1] * 5))).any()


@pytest.mark.parametrize("kind", ["wint4-g128", "wfp8afp8"])
@each_engine
def test_weight_on_input_and_shared_experts(kit, rng, kind):
    block = Block(kit, rng, kind)
    for on_input in False, True:
        block.check(*block.inputs(9), weight_on_input=on_input, addend=random(rng, (9, 128), "bfloat16"))


def test_a_gather_of_columns_and_another_format_for_w2(kit, rng):
    for second_kind in "wint4-g128", "w4afp8":
        block = Block(kit, rng, "wint4-g128", w2=(second_kind, 75))
        block.check(*block.inputs(90), columns=np.int32(rng.integers(0, 64, 75)))


@pytest.mark.parametrize("kind", ["static", "nvfp4-static"])
@each_engine
def test_one_static_scale_for_all_experts(kit, rng, kind):
    block = Block(kit, rng, kind)
    block.w13 = block.w13._replace(input_scale=block.w13.input_scale[:1])
    block.first = [expert._replace(input_scale=block.first[0].input_scale) for expert in block.first]
    block.check(*block.inputs(9))


@pytest.mark.parametrize(
    ("kind", "activations"),
    [
        ("wfp8afp8", "fp8_per_token"),
        ("block_wise_fp8", "fp8_per_group"),
        ("wint4-g128", "fp8_per_token"),
        ("mxfp4", "nvfp4"),
    ],
)
@each_engine
def test_activations_that_come_quantized(kit, rng, kind, activations):
    block, format = Block(kit, rng, kind, hidden=203), ACTIVATIONS[activations]
    x, ids, weights = block.inputs(90)
    rows = QuantizedRows(format, cpu_quantize(format, x).map(kit.tensor), "bfloat16")
    block.check(x, ids, weights, block(rows, ids, weights), format)


@pytest.mark.parametrize("kind", ["wint4-g128", "static"])
def test_any_shapes_and_strides(kit, rng, kind):
    block = Block(kit, rng, kind)
    operands = *block.inputs(6), random(rng, (6, 128), "bfloat16")
    *strided, addend = (kit.tensor(a.reshape(2, 3, -1).repeat(2, 2))[:, :, ::2] for a in operands)
    y = block(*strided, addend=addend)
    assert list(y.shape) == [2, 3, 128]
    block.check(*operands[:3], kit.framework.reshape(y, (6, 128)), addend=operands[3])
    block.results.clear()
    assert list(block(*(a[:0] for a in operands[:3])).shape) == [0, 128] and not block.results


@pytest.mark.parametrize("kind", ["wint4-g128", "wfp8afp8", "block_wise_fp8"])
@each_engine
def test_a_nan_stays_in_its_token(kit, rng, kind):
    block = Block(kit, rng, kind)
    x, ids, weights = block.inputs(9)
    clean = kit.array(block(x, ids, weights))
    x[0, 5] = weights[1, 1] = np.nan
    y = kit.array(block(x, ids, weights))
    assert np.isnan(y[:2]).all() and same_bytes(y[2:], clean[2:])


@pytest.mark.parametrize("kind", ["bfloat16", "wint4-g32-zeros", "block_wise_fp8", "nvfp4"])
def test_an_expert_is_overwritten_and_read_back_in_place(kit, rng, kind):
    block = Block(kit, rng, kind, count=3, hidden=75, inner=33)
    engine, inputs = block.w13.engine, block.inputs(9)
    block.check(*inputs)
    tensors, values = random_matrix(kit, rng, engine)
    engine.overwrite(engine.expert(block.w13.resident, 1), tensors)
    block.first[1] = block.first[1]._replace(weight=values)
    block.check(*inputs)
    back = engine.plain(engine.expert(block.w13.resident, 1))
    assert all(map(same_bytes, back.map(kit.array).present(), tensors.map(kit.array).present()))
    assert_within(kit.array(engine.dequantize(back, "float32")), values, 2.0**-22 * abs(values))


def test_kernels_are_bound_once_and_follow_moved_memory(torch_cpu, rng, monkeypatch):
    block, bound = Block(torch_cpu, rng, "wint4-g128"), []
    backend = block.w13.engine._backend
    monkeypatch.setattr(
        backend, "mapped_gemm", lambda *a, bind=backend.mapped_gemm: bound.append(a) or bind(*a)
    )
    for tokens in 1, 9:
        block.check(*block.inputs(tokens))
    assert len(bound) == 2
    block.w2.resident.scales.share_memory_()
    block.check(*block.inputs(9))
    assert len(bound) == 3


def test_bad_operands_are_refused_before_any_product(cpu_kit, rng):
    kit, block = cpu_kit, Block(cpu_kit, rng, "static", "float32", count=3, hidden=32, inner=16)
    x, ids, weights = map(kit.tensor, block.inputs(4))
    w13, w2, format = block.w13, block.w2, ACTIVATIONS["fp8_per_token"]
    narrow = cpu_quantize(format, random(rng, (4, 16))).map(kit.tensor)
    good = {"x": x, "ids": ids, "weights": weights, "w13": w13, "w2": w2, "gate": Gate()}
    for change, message in [
        ({"x": x[:, :8]}, "x must have shape"),
        ({"x": QuantizedRows(format, narrow, "float32")}, r"x's codes must have shape \[4, 32\]"),
        ({"x": QuantizedRows(ACTIVATIONS["int8_per_token"], narrow, "float32")}, "takes float8_e4m3fn"),
        ({"ids": ids[:3]}, "topk_ids must have x's leading shape"),
        ({"ids": weights}, "topk_ids must have dtype"),
        ({"weights": weights[:, :1]}, "topk_weights must have shape"),
        ({"gate": Gate("relu")}, "activation must be one of"),
        ({"gate": Gate(limit=0)}, "swiglu_limit must be positive"),
        ({"expert_map": ids}, "expert_map must have shape"),
        ({"addend": kit.tensor(np.zeros((4, 32), numpy_dtype("float16")))}, "output must have dtype float32"),
        ({"columns": ids[0]}, r"columns must have shape \[16\]"),
        ({"w2": w13}, "gated"),
        ({"w2": w2._replace(bias=w2.bias[:2])}, r"bias must have shape \[3, 32\]"),
        ({"w2": w2._replace(input_scale=w2.input_scale[:2])}, r"input_scale must have shape \[3\]"),
        ({"w2": w2._replace(resident=w13.resident)}, "changed from outside"),
        ({"w2": stack(kit, rng, "static", "float32", 2, 32, 16)[0]}, "as many experts"),
        ({"w2": stack(kit, rng, "static", "float32", 3, 32, 24)[0]}, "twice w2's 24 inputs"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            moe_experts(**good | change)
    assert not block.results
