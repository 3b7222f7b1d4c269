"""What three ranks check: `python -m tests.layers.parallel.rank torch|paddle [SmolLM2's folder]`."""

import copy
import pickle
import sys

import numpy as np
import pytest

from tests.checks import CONFIGS, assert_product
from tests.kits import PaddleKit, TorchKit, random, same_bytes
from tests.layers.parallel.loads import act_order, load, quantized, uneven

N, K = 48, 420


def assert_close(got, expected, dtype="float32"):
    """Each rank's term is rounded to the dtype before the sum."""
    step = {"float32": 2**-19, "float16": 2**-10, "bfloat16": 2**-7}[dtype]
    got, expected = got.astype(float), expected.astype(float)
    assert got.shape == expected.shape and (abs(got - expected) <= 2 * step * abs(expected).max()).all()


def check_layers(kit, rng, group, ranks):
    for name, dtype in [
        (None, "float32"),
        ("wint4-g64", "float16"),
        ("block-a16", "bfloat16"),
        ("act", "float32"),
    ]:
        config = CONFIGS["wint4-g32-zeros"] if name == "act" else name and CONFIGS[name]
        if name == "act":
            state, values = act_order(kit, rng, N, K, config)
        else:
            state, values = quantized(kit, uneven(rng, (N, K), dtype), config)
        bias, x = random(rng, N, dtype), random(rng, (2, 3, K), dtype)
        state["bias"] = kit.tensor(bias)
        common = {"bias": True, "quant_config": config, "params_dtype": dtype, "act_order": name == "act"}
        whole = kit.array(load(kit.parallel("Replicated", K, N, **common), state)(kit.tensor(x)))
        assert_product(whole, x, values, bias, rounded_weights=False)

        kinds = [("Column", N, "gather_output", True), ("Row", N, "input_is_parallel", False)]
        kinds += [("MergedColumn", [36, 12], "gather_output", True)] * (name != "block-a16")
        for kind, outputs, option, value in kinds:
            layer = load(kit.parallel(kind, K, outputs, tp_group=group, **common, **{option: value}), state)
            assert layer.tp_size == ranks
            assert_close(kit.array(layer(kit.tensor(x))), whole, dtype)
            assert list(layer(kit.tensor(x[:, :0])).shape) == [2, 0, N]
            if dtype == "float32":
                leaf, weights = kit.trainable(x), random(rng, whole.shape)
                (layer(leaf) * kit.tensor(weights)).sum().backward()
                assert_close(kit.array(leaf.grad), weights @ values)


def check_a_pair_of_layers(kit, rng, group):
    """As in an MLP: nothing is exchanged between the two, and a skipped bias comes back whole."""
    up, down, bias, x = (
        uneven(rng, (K, N)),
        uneven(rng, (N, K)),
        random(rng, N),
        kit.tensor(random(rng, (4, N))),
    )
    results = []
    for options in ({"disable_tp": True}, {"tp_group": group}):
        first = kit.ql.ColumnParallelLinear.from_float(kit.float_linear(up), "wint8", **options)
        options |= {"skip_bias_add": True, "return_bias": True}
        second = kit.ql.RowParallelLinear.from_float(kit.float_linear(down, bias), "mxfp4", **options)
        y, skipped = second(first(x))
        assert same_bytes(kit.array(skipped), bias)
        results.append(kit.array(y))
    assert_close(*results)

    assert_close(kit.array(copy.deepcopy(second)(first(x))[0]), results[0])
    opened = pickle.loads(pickle.dumps(second))
    if group is not None:
        with pytest.raises(RuntimeError, match="set tp_group"):
            opened(first(x))
        opened.tp_group = group
    assert_close(kit.array(opened(first(x))[0]), results[0])


def check_a_gated_mlp(kit, rng, group, ranks):
    """The residual and down's bias come once. Without being asked, it is not split."""
    floats = [
        kit.float_linear(uneven(rng, shape), random(rng, shape[0])) for shape in ((K, N), (K, N), (N, K))
    ]
    values, results = random(rng, (4, N)), []
    for options in {}, {"tp_size": ranks} if group is None else {"tp_group": group}:
        mlp, x = kit.ql.GatedMLP.from_float(*floats, "wint8", **options), kit.trainable(values)
        assert mlp.down_proj.tp_size == (ranks if options else 1)
        (y := mlp(x, residual=x)).sum().backward()
        results.append([kit.array(tensor) for tensor in (y, x.grad, mlp(x.detach(), residual=x.detach()))])
    for whole, split in zip(*results, strict=True):
        assert_close(split, whole)


def check_fleet(kit, rng, group):
    """Shares cut groups and blocks. fleet's own collectives need a GPU, so one rank is the reference."""
    from paddle.distributed import fleet

    fleet.fleet._user_defined_strategy = fleet.DistributedStrategy()
    tracker, nn = fleet.meta_parallel.get_rng_state_tracker(), kit.nn
    tracker.reset()
    tracker.add("model_parallel_rng", 1)
    group, x = group or kit.lib.distributed.get_group(), kit.tensor(random(rng, (4, N)))
    for config, is_split in ("wint4", True), ("block-a16", False), ("wint8", True):
        floats = [kit.float_linear(uneven(rng, shape), random(rng, shape[0])) for shape in ((K, N), (N, K))]
        options = {"has_bias": True, "mp_group": group}
        first = fleet.meta_parallel.ColumnParallelLinear(N, K, gather_output=not is_split, **options)
        second = fleet.meta_parallel.RowParallelLinear(K, N, input_is_parallel=is_split, **options)
        first.set_state_dict(
            {k: t.chunk(group.nranks, -1)[group.rank] for k, t in floats[0].state_dict().items()}
        )
        second.set_state_dict(
            {"weight": floats[1].weight.chunk(group.nranks)[group.rank], "bias": floats[1].bias}
        )
        with pytest.raises(TypeError, match="split over several ranks"):
            kit.ql.Linear.from_float(first, "wint8")
        with pytest.raises(ValueError, match="calibration needs whole layers"):
            kit.ql.quantize_model(nn.Sequential(first), "wint8", calibration=[x])
        split, whole = (
            kit.ql.quantize_model(nn.Sequential(one, nn.Tanh(), other), CONFIGS.get(config, config))
            for one, other in ((first, second), floats)
        )
        assert (type(split[0]), type(split[2])) == (kit.ql.ColumnParallelLinear, kit.ql.RowParallelLinear)
        assert_close(kit.array(split(x)), kit.array(whole(x)))


def check_llama(kit, folder, rank):
    from paddle_llama import Llama

    prompt = [1, 4093, 198, 1780, 314, 7296, 47, 2, 198, 1, 520, 9531, 198]
    results = []
    for disable_tp in [False, True][: 2 if rank == 0 else 1]:
        model = Llama.from_pretrained(folder, quant_config="wint4", disable_tp=disable_tp)
        assert model.layers[0].self_attn.qkv_proj.num_heads == (9 if disable_tp else 3)
        with kit.lib.no_grad():
            results.append((model(kit.lib.to_tensor(prompt)).numpy(), model.generate(prompt, 2, 2)))
    (logits, tokens), (whole_logits, whole_tokens) = results[0], results[-1]
    if rank == 0:
        print("TP=3 logits differ by at most", gap := abs(logits - whole_logits).max())
        assert gap < 2e-3 and tokens == whole_tokens


def main(name, folder=None):
    kit = {"torch": TorchKit, "paddle": PaddleKit}[name]("cpu")
    distributed = kit.lib.distributed
    distributed.init_process_group("gloo") if name == "torch" else distributed.init_parallel_env()
    rank, pair = distributed.get_rank(), distributed.new_group([1, 2])
    for group, ranks in [(None, 3), (pair, 2)]:
        if group is not None and rank == 0:
            with pytest.raises(ValueError, match="not a member"):
                kit.parallel("Row", K, N, tp_group=group)
        else:
            check_layers(kit, np.random.default_rng(ranks), group, ranks)
            check_a_pair_of_layers(kit, np.random.default_rng(ranks), group)
            check_a_gated_mlp(kit, np.random.default_rng(ranks), group, ranks)
            if name == "paddle":
                check_fleet(kit, np.random.default_rng(ranks), group)
    distributed.barrier()
    if folder:
        check_llama(kit, folder, rank)
    if name == "torch":
        distributed.destroy_process_group()
    print(f"rank {rank} passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
