"""Every rank holds exactly its slice of the whole weight, however the cut falls."""

import numpy as np
import pytest

from tests.checks import CONFIGS, assert_product
from tests.kits import random, same_bytes
from tests.layers.parallel.loads import act_order, assert_holds, assert_rank, load, quantized, uneven

KINDS = ["wint4-g128", "wint4-g32-zeros", "wint8-g-1-zeros", "wint8-g64-zeros", "static", "block_wise_fp8"]
KINDS += ["block-a16", "block-pow2", "w8a8", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "nvfp4-static", None]


def row_ranks(kit, n, k, config, ranks, **options):
    options |= {"reduce_results": False, "tp_size": ranks}
    for rank in range(ranks):
        layer = kit.parallel("Row", k, n, quant_config=config, tp_rank=rank, **options)
        yield layer, slice(rank * k // ranks, (rank + 1) * k // ranks)


@pytest.mark.parametrize("name", KINDS)
def test_any_cut_of_any_scheme(host_kit, rng, name):
    """The widths are odd, inside a group, a multiple of 16, and of 64."""
    kit, config = host_kit, name and CONFIGS[name]
    for n, k, ranks in [(9, 423, 3), (260, 40, 2), (6, 288, 2), (384, 384, 2)]:
        weight = uneven(rng, (n, k))
        state, values = quantized(kit, weight, config)
        for rank, (layer, columns) in enumerate(row_ranks(kit, n, k, config, ranks)):
            source = state if rank % 2 else {"weight": kit.weight(weight)}
            assert_rank(kit, rng, load(layer, source), values[:, columns], before=columns.start)
            layer = kit.parallel("Column", k, n, quant_config=config, tp_rank=rank, tp_size=ranks)
            assert_holds(kit, load(layer, source), np.split(values, ranks)[rank])


@pytest.mark.parametrize("n, k, ranks", [(1152, 256, 2), (256, 1152, 2), (128, 512, 8)])
def test_block_fp8_shards_are_slices_of_the_whole(kit, rng, n, k, ranks):
    state, values = quantized(kit, uneven(rng, (n, k), "bfloat16"), "block_wise_fp8")
    options = {"params_dtype": "bfloat16"}
    for rank, (layer, columns) in enumerate(row_ranks(kit, n, k, "block_wise_fp8", ranks, **options)):
        assert [name for name, _ in layer.named_parameters()] == ["weight", "weight_scale_inv"]
        if n < 1152:
            assert_rank(kit, rng, load(layer, state), values[:, columns], tokens=40, before=columns.start)
            assert layer._weight._engine.matrix.format.block == (128, 128)
        else:
            layer = kit.parallel("Column", k, n, False, "block_wise_fp8", tp_rank=rank, tp_size=2, **options)
            assert_rank(kit, rng, load(layer, state), np.split(values, 2)[rank], tokens=40)


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("shuffled", [False, True])
def test_int4_ranks_sum_to_the_whole(kit, rng, shuffled, tokens):
    config, bias = CONFIGS["wint4-g128-zeros"], random(rng, 72, "float16")
    if shuffled:
        state, values = act_order(kit, rng, 72, 896, config, "float16")
    else:
        state, values = quantized(kit, uneven(rng, (72, 896), "float16"), config)
    x, options = random(rng, (tokens, 896), "float16"), {"act_order": shuffled, "params_dtype": "float16"}
    for ranks in (1, 2):
        for layer, columns in row_ranks(kit, 72, 896, config, ranks, bias=True, **options):
            load(layer, state | {"bias": kit.tensor(bias)})
            assert_holds(kit, layer, values[:, columns])
            y = kit.array(layer(kit.tensor(x[:, columns])))
            assert_product(y, x[:, columns], values[:, columns], None if columns.start else bias, kit.on_gpu)
    assert layer._weight._engine.matrix.format.block == (1, 16 if shuffled else 64)


@pytest.mark.parametrize("name", ["wint4-g32", "wint8-g64-zeros"])
def test_act_order_at_its_most_uneven(host_kit, rng, name):
    """Ranks with none of most groups, and a last group that is ragged."""
    state, values = act_order(host_kit, rng, 5, 330, CONFIGS[name])
    for ranks in (1, 3, 30):
        for layer, columns in list(row_ranks(host_kit, 5, 330, CONFIGS[name], ranks, act_order=True))[-3:]:
            assert_rank(host_kit, rng, load(layer, state), values[:, columns])
            own = host_kit.state(layer)
            assert same_bytes(own["weight_scale"], host_kit.array(state["weight_scale"]))
            assert same_bytes(own["weight_g_idx"], host_kit.array(state["weight_g_idx"])[columns])


@pytest.mark.parametrize(
    "name, sizes, factors",
    [
        ("block_wise_fp8", [384, 64, 64], [1, 10, 100]),
        ("tensor_wise_fp8", [128, 32, 32], [1, 0.1, 0.01]),
        ("nvfp4", [72, 72], [1, 0.03]),
        ("block-a16", [10, 300, 6], [1, 10, 100]),
    ],
)
def test_fused_parts_equal_separate_layers(kit, rng, name, sizes, factors):
    config = CONFIGS[name]
    weights = [uneven(rng, (n, 256), "bfloat16", 0.05 * f) for n, f in zip(sizes, factors, strict=True)]
    parts = [quantized(kit, weight, config) for weight in weights]
    for rank, ranks in [(0, 1), (1, 2)]:
        expected = np.concatenate([np.split(values, ranks)[rank] for _, values in parts])
        options = {"tp_rank": rank, "tp_size": ranks, "params_dtype": "bfloat16"}
        by_part, fused = (
            kit.parallel("MergedColumn", 256, sizes, False, config, **options) for _ in range(2)
        )
        for index in reversed(range(len(sizes))):
            load(by_part, parts[index][0], index)
        assert_rank(kit, rng, by_part, expected, tokens=20)
        assert_holds(kit, load(fused, {"weight": kit.weight(np.concatenate(weights))}), expected)


@pytest.mark.parametrize("name", ["block_wise_fp8", "static", "nvfp4", "wint4-g64-zeros", None])
def test_an_already_fused_tensor_loads(host_kit, rng, name):
    """Its blocks run across the parts' edges."""
    config, bias = name and CONFIGS[name], random(rng, 576)
    state, values = quantized(host_kit, uneven(rng, (576, 160)), config)
    for rank, ranks in [(0, 1), (0, 2), (1, 2)]:
        layer = host_kit.parallel("QKV", 160, 48, 8, 2, True, config, tp_rank=rank, tp_size=ranks)
        rows = np.concatenate([np.split(part, ranks)[rank] for part in np.split(np.arange(576), [384, 480])])
        assert_rank(
            host_kit, rng, load(layer, state | {"bias": host_kit.tensor(bias)}), values[rows], bias[rows]
        )


def test_a_fused_tensor_with_a_scale_for_each_part(host_kit, rng):
    codes, scales = random(rng, (12, 32), "float8_e4m3fn"), np.float32([1, 0.1, 0.01])
    layer = host_kit.parallel("QKV", 32, 4, 1, quant_config=CONFIGS["static"])
    load(layer, {"weight": codes, "weight_scale": scales, "input_scale": np.float32([0.25, 0.5, 0.125])})
    assert layer.quant_config.input_scale == 0.5
    assert_rank(host_kit, rng, layer, codes.astype(float) * scales.repeat(4)[:, None])


@pytest.mark.parametrize("name", ["wfp8afp8", "block_wise_fp8"])
def test_two_kv_heads_on_four_ranks(host_kit, rng, name):
    sizes = {"q": 8 * 64, "k": 2 * 64, "v": 2 * 96}
    parts = {id: quantized(host_kit, uneven(rng, (n, 96)), name) for id, n in sizes.items()}
    for rank in range(4):
        layer = host_kit.parallel(
            "QKV", 96, 64, 8, 2, quant_config=name, v_head_size=96, tp_rank=rank, tp_size=4
        )
        assert (layer.num_heads, layer.num_kv_heads, layer.output_partition_sizes) == (2, 1, [128, 64, 96])
        for id, (state, _) in parts.items():
            load(layer, state, id)
        heads = [np.split(parts["q"][1], 4)[rank], *(np.split(parts[id][1], 2)[rank // 2] for id in "kv")]
        assert_rank(host_kit, rng, layer, np.concatenate(heads))


@pytest.mark.parametrize("name", ["wint8", "tensor_wise_fp8", "nvfp4"])
def test_an_outlier_on_another_rank_still_sets_the_scale(kit, rng, name):
    weight = random(rng, (16, 256), "bfloat16")
    weight[3, 200] = 300
    whole = kit.state(kit.ql.quantize(kit.weight(weight), name))
    for ranks in (1, 2, 4):
        layers = row_ranks(kit, 16, 256, name, ranks, params_dtype="bfloat16")
        states = [kit.state(load(layer, {"weight": kit.weight(weight)})) for layer, _ in layers]
        for key, array in whole.items():
            pieces = [state[key] for state in states]
            same = array.shape[-1] == 1
            assert all(same_bytes(p, array) for p in (pieces if same else [np.concatenate(pieces, 1)]))


@pytest.mark.parametrize("kind", ["Replicated", "Column", "Row"])
def test_disable_tp_keeps_everything_whole(host_kit, rng, kind):
    weight, bias = uneven(rng, (12, 64)), random(rng, 12)
    layer = host_kit.parallel(kind, 64, 12, True, "wint8", tp_rank=1, tp_size=2, disable_tp=True)
    load(layer, {"weight": host_kit.weight(weight), "bias": host_kit.tensor(bias)})
    assert same_bytes(host_kit.array(layer.bias), bias)
    assert_rank(host_kit, rng, layer, quantized(host_kit, weight, "wint8")[1], bias)


def test_random_fused_shapes_by_part_whole_and_reloaded(torch_cpu, rng):
    kit = torch_cpu
    for name in 6 * ["block-a16", "block_wise_fp8", "nvfp4", "tensor_wise_fp8", "wint4-g32-zeros"]:
        ranks, k = int(rng.integers(1, 6)), int(rng.integers(1, 200))
        sizes = (ranks * rng.integers(1, 12, rng.integers(1, 4)) * rng.choice([1, 2, 16, 32])).tolist()
        rank, config = int(rng.integers(ranks)), CONFIGS[name]
        layer = kit.parallel("MergedColumn", k, sizes, False, config, tp_rank=rank, tp_size=ranks)
        state, values = quantized(kit, uneven(rng, (sum(sizes), k)), config)
        load(layer, state)
        parts = np.split(values, np.cumsum(sizes)[:-1])
        for index in rng.permutation(len(sizes)):
            assert_holds(kit, layer, np.concatenate([np.split(part, ranks)[rank] for part in parts]))
            state, parts[index] = quantized(kit, uneven(rng, (sizes[index], k)), config)
            load(layer, state, index)
        assert_holds(kit, layer, np.concatenate([np.split(part, ranks)[rank] for part in parts]))
