"""What each of two processes checks: `python -m tests.layers.moe.rank torch|paddle`."""

import pickle
import sys

import numpy as np
import pytest

from tests.kits import PaddleKit, TorchKit, random
from tests.layers.moe.mixtures import Mixture
from tests.layers.parallel.rank import assert_close


def shared_experts(kit, floats, **options):
    up = kit.ql.ColumnParallelLinear.from_float(floats[0], None, disable_tp=options.get("disable_tp", False))
    return kit.nn.Sequential(up, kit.ql.RowParallelLinear.from_float(floats[1], None, **options))


def check(kit, name, dtype, pair):
    rng = np.random.default_rng(0)
    mixture = Mixture(kit, rng, name, dtype, count=5, inner=192)
    floats = [
        kit.float_linear(random(rng, (160, 160), dtype, 0.1), random(rng, 160, dtype)) for _ in range(2)
    ]
    x, logits = map(kit.tensor, mixture.inputs(12))
    alone = mixture.layer(disable_tp=True, shared_experts=shared_experts(kit, floats, disable_tp=True))
    expected, rank = kit.array(alone(x, logits)), kit.lib.distributed.get_rank()
    ways = [
        {},
        {"ep_size": 2},
        {"expert_map": [[0, -1, 1, -1, -1], [-1, 2, -1, 1, 0]][rank]},
        {"ep_group": pair, "num_redundant_experts": 1, "log2phy": [[0, 5], [1, 1], [2, 2], [3, 3], [4, 4]]},
    ]
    # The shared experts are whole on each rank, summed by themselves, or left for the layer to sum.
    for way in ways:
        for sharing in {"disable_tp": True}, {}, {"reduce_results": False}:
            layer = mixture.layer(shared_experts=shared_experts(kit, floats, **sharing), **way)
            assert (layer.tp_size, layer.ep_size) == ((1, 2) if way else (2, 1))
            assert_close(kit.array(layer(x, logits)), expected, dtype)
    assert list(layer(x[:0], logits[:0]).shape) == [0, 160]

    for twice in {"tp_size": 2, "ep_size": 2}, {"tp_size": 2, "ep_group": pair}:
        with pytest.raises(ValueError, match="takes 4 processes"):
            mixture.blank(**twice)

    opened = pickle.loads(pickle.dumps(layer))
    with pytest.raises(RuntimeError, match="set ep_group"):
        opened(x, logits)
    opened.ep_group = pair
    assert_close(kit.array(opened(x, logits)), expected, dtype)


def check_gradients(kit, pair):
    """Every rank gets those of a single process, for its inputs and for whole shared experts."""
    rng = np.random.default_rng(0)
    mixture = Mixture(kit, rng, "wint4-g32-zeros", "float32", count=5, hidden=64, inner=96)
    floats = [kit.float_linear(random(rng, (64, 64), scale=0.1)) for _ in range(2)]
    inputs, grad = mixture.inputs(12), kit.tensor(random(rng, (12, 64)))

    def gradients(sharing, **way):
        x, logits = map(kit.trainable, inputs)
        whole = kit.float_linear(kit.weight_array(floats[0].weight))
        shared = kit.nn.Sequential(whole, shared_experts(kit, floats, **sharing))
        (mixture.layer(shared_experts=shared, **way)(x, logits) * grad).sum().backward()
        return [kit.array(tensor.grad) for tensor in (x, logits, whole.weight)]

    expected = gradients({"disable_tp": True}, disable_tp=True)
    for way in {}, {"ep_group": pair}:
        for sharing in {"disable_tp": True}, {}, {"reduce_results": False}:
            for got, wanted in zip(gradients(sharing, **way), expected, strict=True):
                assert_close(got, wanted, "float32")


def main(name):
    kit = {"torch": TorchKit, "paddle": PaddleKit}[name]("cpu")
    distributed = kit.lib.distributed
    distributed.init_process_group("gloo") if name == "torch" else distributed.init_parallel_env()
    pair = distributed.new_group([0, 1])
    for config, dtype in (None, "float32"), ("block-a16", "float32"), ("wint4-g128", "bfloat16"):
        check(kit, config, dtype, pair)
    check_gradients(kit, pair)
    distributed.barrier()
    if name == "torch":
        distributed.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
