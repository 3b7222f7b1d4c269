"""MoT on every engine, and the unquantized matrices that it brings."""

import numpy as np
import pytest

from qlayers._ops.mot import mot_linear
from tests.checks import assert_product
from tests.kits import random, same_bytes
from tests.ops.experts import KINDS, each_engine, engine_for, numerics, single
from tests.ops.harness import Pair, split
from tests.reference import dtype as numpy_dtype


@pytest.mark.parametrize(("kind", "dtype"), KINDS)
@each_engine
def test_every_kind(kit, rng, kind, dtype):
    pair = Pair(kit, rng, kind, dtype, 203, 361)
    text, vae = split(rng, 90, 7)
    pair.check(random(rng, (90, 361), dtype), (text, vae[3:]))


@pytest.mark.parametrize("kind", ["bfloat16", "wint4-g128", "wfp8afp8", "block_wise_fp8"])
@each_engine
def test_few_tokens_to_many(kit, rng, kind):
    pair = Pair(kit, rng, kind, "bfloat16", 192, 320)
    for tokens, first in (1, 1), (1, 0), (5, 2), (300, 150), (2600, 34):
        pair.check(random(rng, (tokens, 320), "bfloat16"), split(rng, tokens, first))


@pytest.mark.parametrize("biases", [(True, False), (False, True), (False, False)])
@each_engine
def test_each_token_gets_its_own_experts_bias(kit, rng, biases):
    Pair(kit, rng, "bfloat16", "bfloat16", 64, 96, biases).check(
        random(rng, (9, 96), "bfloat16"), split(rng, 9, 4)
    )


@pytest.mark.parametrize("kind", ["bfloat16", "static"])
def test_any_lists(kit, rng, kind):
    pair, x = Pair(kit, rng, kind, "bfloat16", 64, 96), random(rng, (2, 6, 96), "bfloat16")
    for text, vae in [
        ([], [3, 11, 0]),
        ([7, 2], []),
        ([], []),
        ([5, 1, 1, 9], [9, 4, 4, 5]),
        ([12, -1, 3, 2**31 - 1], [-(2**31), 8, 400]),
        ([-5], [12]),
    ]:
        pair.check(x, (np.int32(text), np.int64(vae)))
        pair.check(x, (np.int64(text), np.int32(vae)))
    pair.check(x, (np.int64([2**32 + 1, 2]), np.int64([3 - 2**32, 4])))

    order, wide = rng.permutation(12), random(rng, (3, 6, 200), "bfloat16")
    lists = kit.tensor(order)[::2], kit.tensor(np.int32(order))[1::3]
    outputs = mot_linear(kit.tensor(wide)[::2, :, 1:193:2], lists, pair.weights)
    pair.check(wide[::2, :, 1:193:2], (order[::2], order[1::3]), outputs)


def test_no_tokens(kit, rng):
    y, ids = Pair(kit, rng, "wfp8afp8", "bfloat16", 64, 96)(
        random(rng, (2, 0, 96), "bfloat16"), split(rng, 3, 1)
    )
    assert (list(y.shape), list(ids.shape)) == ([2, 0, 64], [2, 0])


@each_engine
def test_zero_input_gives_the_bias(kit, rng):
    pair = Pair(kit, rng, "static", "bfloat16", 64, 96)
    ones, scale = kit.tensor(np.ones(64, numpy_dtype("bfloat16"))), kit.tensor(np.float32([0.01]))
    pair.weights = tuple(weights._replace(bias=ones, input_scale=scale) for weights in pair.weights)
    assert (kit.array(pair(np.zeros((9, 96), numpy_dtype("bfloat16")), split(rng, 9, 4))[0]) == 1).all()


@each_engine
def test_a_nan_stays_in_its_token(kit, rng):
    pair = Pair(kit, rng, "wfp8afp8", "bfloat16", 64, 96)
    x, lists = random(rng, (9, 96), "bfloat16"), split(rng, 9, 4)
    clean = kit.array(pair(x, lists)[0])
    x[0, 5] = np.nan
    y = kit.array(pair(x, lists)[0])
    assert np.isnan(y[0]).all() and same_bytes(y[1:], clean[1:])


@each_engine
def test_a_replaced_expert_is_followed(kit, rng):
    pair = Pair(kit, rng, "wint4-g128", "bfloat16", 64, 96)
    x, lists = random(rng, (9, 96), "bfloat16"), split(rng, 9, 4)
    pair.check(x, lists)
    weights, expert = single(kit, rng, "wint4-g128", "bfloat16", 64, 96)
    pair.weights, pair.experts = (pair.weights[0], weights), (pair.experts[0], expert)
    pair.check(x, lists)


def test_bad_operands(cpu_kit, rng):
    kit = cpu_kit
    first, second = Pair(kit, rng, "static", "float32", 8, 32).weights
    x, indices = kit.tensor(random(rng, (4, 32))), kit.tensor(np.arange(2))
    for operands, message in [
        ((x[:, :8], (indices, indices), (first, second)), r"x must have shape \[..., 32\]"),
        ((x, (x[0], indices), (first, second)), "text_indices must have dtype int32 or int64"),
        ((x, (indices, indices[None]), (first, second)), "vae_indices must be a vector"),
        ((x, (indices, [1]), (first, second)), "vae_indices must be a .* tensor"),
        ((x, (indices, indices), (first, second._replace(bias=x[0]))), r"bias must have shape \[8\]"),
        ((x, (indices, indices), (first, second._replace(input_scale=None))), "input_scale, or neither"),
        ((x, (indices, indices), (first, second._replace(input_scale=x[0]))), "input_scale must have shape"),
        (
            (x, (indices, indices), (first, single(kit, rng, "w8a8", "float32", 8, 32)[0])),
            "one shape and format",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mot_linear(*operands)


@pytest.mark.parametrize(("kind", "dtype"), KINDS[:6])
def test_an_unquantized_matrix_is_kept_and_multiplied(kit, rng, kind, dtype):
    engine = engine_for(kit, kind, dtype, 75, 203, "mot")
    old, weight, bias = random(rng, (75, 203), kind), random(rng, (75, 203), kind), random(rng, 75, dtype)
    resident = engine.resident(engine.quantize(kit.tensor(old)))
    engine.overwrite(resident, engine.quantize(kit.tensor(weight.T), transposed=True))
    plain = engine.plain(resident)
    assert same_bytes(kit.array(plain.codes), weight.view(np.uint8)) and kit.array(plain.scales) == [[1]]
    assert same_bytes(kit.array(engine.dequantize(plain, "float32", transposed=True)), np.float32(weight.T))
    for tokens in 1, 40:
        x = random(rng, (tokens, 203), dtype)
        y = kit.array(engine.linear(resident, kit.tensor(x), kit.tensor(bias)))
        assert_product(y, x, np.float64(weight), bias, numerics(engine, dtype).rounded_weights)
