"""The router, and the tiles that grouping makes."""

import numpy as np
import pytest

from qlayers._ops.routing import checked_logits, route
from shared_kernels.mapping import ExpertLoad, Routing
from tests.kits import random, same_bytes
from tests.ops import reference
from tests.ops.experts import each_dispatcher, engine_for

# Experts, the routing, whether it has a correction bias, and the dtype of logits.
ROUTINGS = [
    (4, Routing(4), False, "float32"),
    (8, Routing(2, True), False, "bfloat16"),
    (16, Routing(1, scoring="sigmoid"), False, "float16"),
    (60, Routing(4, scale=1.5), True, "float32"),
    (128, Routing(8, True), False, "bfloat16"),
    (72, Routing(10, True, "sigmoid", 6, 2), False, "float32"),
    (160, Routing(6, False, "softmax", 8, 3, 16.0), False, "float32"),
    (256, Routing(8, True, "sigmoid", 8, 4, 2.5), True, "float32"),
    (12, Routing(3, True, "sigmoid", 12, 5), True, "float32"),
    (384, Routing(8, True, "sigmoid", scale=2.827), True, "bfloat16"),
    (100, Routing(40, True), False, "float32"),
]
every_routing = pytest.mark.parametrize(("experts", "routing", "biased", "dtype"), ROUTINGS)


@pytest.fixture
def engine(kit):
    return engine_for(kit, "bfloat16", "bfloat16", 8, 8, "moe")


def routed(kit, engine, logits, routing, bias):
    outputs = route(engine, kit.tensor(logits), routing, None if bias is None else kit.tensor(bias))
    ids, weights = map(kit.array, outputs)
    assert (ids.dtype, weights.dtype) == (np.int32, np.float32)
    return ids, weights


def assert_routing(ids, weights, logits, routing, bias):
    expected_ids, expected_weights, margins = reference.route(logits, routing, bias)
    clear = margins > 2e-6  # float32 cannot tell closer scores apart
    assert clear.mean() > 0.9
    assert np.array_equal(ids[clear], expected_ids[clear])
    bounds = 4e-6 * expected_weights + 2.0**-126  # below which float32 underflows
    reference.assert_within(weights[clear], expected_weights[clear], bounds[clear])


@every_routing
@each_dispatcher
def test_choices_and_weights(kit, rng, engine, experts, routing, biased, dtype):
    bias = random(rng, experts, scale=0.1) if biased else None
    for tokens in 1, 67:
        logits = random(rng, (tokens, experts), dtype, 1.5)
        assert_routing(*routed(kit, engine, logits, routing, bias), logits, routing, bias)


@every_routing
@each_dispatcher
def test_the_lower_index_wins_a_tie(kit, rng, engine, experts, routing, biased, dtype):
    logits = rng.integers(-1, 2, (20, experts)).astype(random(rng, 1, dtype).dtype)
    logits[0], logits[1, 1::2] = 0, -np.inf
    bias = np.full(experts, -2, np.float32) if biased else None
    assert_routing(*routed(kit, engine, logits, routing, bias), logits, routing, bias)


@every_routing
@each_dispatcher
def test_a_nan_spoils_its_own_weights_and_no_id(kit, rng, engine, experts, routing, biased, dtype):
    logits, bias = random(rng, (24, experts), dtype), random(rng, experts, scale=0.1) if biased else None
    logits[0], logits[1, -1], logits[2], logits[3, 1] = np.nan, np.nan, -np.inf, np.inf
    ids, weights = routed(kit, engine, logits, routing, bias)
    assert ids.min() >= 0 and ids.max() < experts and all(len(set(row)) == routing.top_k for row in ids)
    assert np.isnan(weights[:2]).all()
    assert_routing(ids[4:], weights[4:], logits[4:], routing, bias)


@each_dispatcher
def test_any_shapes_and_strides(kit, rng, engine):
    logits, bias, routing = (
        random(rng, (2, 15, 16), "bfloat16"),
        random(rng, 16, "bfloat16", 0.1),
        Routing(2, True),
    )
    tensor, bias_tensor = kit.tensor(logits), kit.tensor(bias)[::2]
    ids, weights = map(kit.array, route(engine, tensor[:, :, ::2], routing, bias_tensor))
    assert ids.shape == weights.shape == (2, 15, 2)
    assert_routing(
        ids.reshape(30, 2), weights.reshape(30, 2), logits.reshape(30, 16)[:, ::2], routing, bias[::2]
    )
    outputs = route(engine, tensor[1, :, 1::2], routing)
    assert_routing(*map(kit.array, outputs), logits[1, :, 1::2], routing, None)
    assert [list(t.shape) for t in route(engine, kit.tensor(logits[0, :0]), routing)] == [[0, 2]] * 2


def test_bad_routing(cpu_kit, rng):
    engine, logits = (
        engine_for(cpu_kit, "float32", "float32", 8, 8, "moe"),
        cpu_kit.tensor(random(rng, (3, 8))),
    )
    for routing, bias, message in [
        (Routing(9), None, "top_k must be from 1 to the 8"),
        (Routing(0), None, "top_k must be from 1"),
        (Routing(3, groups=4), None, "top_k must be from 1 to the 2"),
        (Routing(1, groups=3), None, "num_expert_group must divide"),
        (Routing(1, groups=2, top_groups=3), None, "topk_group must be"),
        (Routing(1, scoring="tanh"), None, "scoring_func must be"),
        (Routing(1, scale=np.nan), None, "routed_scaling_factor must be finite"),
        (Routing(1), logits, r"e_score_correction_bias must have shape \[8\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            route(engine, logits, routing, bias)


@pytest.mark.parametrize(
    ("slots", "experts", "width"), [(1, 1, 16), (8, 128, 16), (1025, 7, 64), (20000, 384, 32)]
)
@each_dispatcher
def test_tiles_name_each_slot_once_under_its_expert(kit, rng, engine, slots, experts, width):
    for ids in rng.integers(-1, experts + 1, slots), np.full(slots, experts - 1), np.arange(slots) % experts:
        rows = grouped(engine, kit.tensor(ids), None, ExpertLoad(slots, experts), width)
        assert_tiles(kit, rows, reference.local_ids(ids, experts))


@every_routing
@each_dispatcher
def test_grouping_logits_is_routing_and_then_grouping(kit, rng, engine, experts, routing, biased, dtype):
    """On `cuda` it is one launch, up to 32 tokens and 512 slots."""
    bias = random(rng, experts, scale=0.1) if biased else None
    places = np.int32(rng.integers(-1, 4, experts - 1))  # Experts share places, and the last has none.
    for tokens, mapped in (1, False), (12, True), (17, False), (32, True), (33, False):
        logits = random(rng, (tokens, experts), dtype, 1.5)
        logits[1:2], logits[2:3, 1] = 0, np.nan
        ids, weights = routed(kit, engine, logits, routing, bias)
        source = checked_logits(
            engine, kit.tensor(logits), routing, None if bias is None else kit.tensor(bias)
        )
        load = ExpertLoad(ids.size, 3 if mapped else experts)
        rows = grouped(engine, source, kit.tensor(places) if mapped else None, load, 8)
        assert same_bytes(kit.array(rows.weights), weights)
        assert_tiles(kit, rows, reference.local_ids(ids, load.experts, places if mapped else None))


def grouped(engine, *arguments):
    rows = engine.dispatcher.group(*arguments)
    if rows.fill:
        rows.fill(None)
    return rows


def assert_tiles(kit, rows, owners):
    header = kit.array(rows.experts)
    table = kit.array(rows.slots)[: header[0]]
    assert np.array_equal(kit.array(rows.ids), owners)
    assert header[0] == np.ceil(np.bincount(owners[owners >= 0]) / rows.width).sum() <= rows.capacity
    assert np.array_equal(np.sort(table[table != -1]), np.flatnonzero(owners >= 0))
    assert ((owners[table] == header[1 : 1 + header[0], None]) | (table == -1)).all()
