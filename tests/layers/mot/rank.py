"""What each of two processes checks: `python -m tests.layers.mot.rank torch|paddle`."""

import pickle
import sys

import numpy as np

from tests.checks import CONFIGS
from tests.kits import PaddleKit, TorchKit, random, same_bytes
from tests.layers.mot.pairs import K, N, assert_routes, build, call, fill, split
from tests.layers.parallel.rank import assert_close


def check(kit, rng, kind, outputs, name, group, **options):
    options |= {"bias": True, "vae_bias": True, "quant_config": CONFIGS.get(name)}
    whole = build(kit, kind, K, outputs, disable_tp=True, **options)
    shard = build(kit, kind, K, outputs, tp_group=group, **options)
    experts, _ = (fill(kit, np.random.default_rng(1), layer, name) for layer in (whole, shard))
    assert shard.tp_size == shard.gen_exp.tp_size == 2
    x, lists, grad = random(rng, (11, K)), split(rng), random(rng, (11, N))
    y = assert_routes(kit, rng, whole, experts, x, lists)
    assert_close(kit.array(call(kit, shard, x, lists)[0]), y)
    assert_close(*(kit.array(layer(kit.tensor(x))[0]) for layer in (shard, whole)))

    leaves = kit.trainable(x), kit.trainable(x)
    for layer, leaf in zip((shard, whole), leaves, strict=True):
        (layer(leaf, *map(kit.tensor, lists))[0] * kit.tensor(grad)).sum().backward()
    assert_close(*(kit.array(leaf.grad) for leaf in leaves))

    twin = pickle.loads(pickle.dumps(shard))
    twin.tp_group = group
    assert_close(*(kit.array(layer.gen_exp(kit.tensor(x))[0]) for layer in (twin, whole)))
    if kind == "Row":
        shard.skip_bias_add = whole.skip_bias_add = True
        (y, bias), (whole_y, whole_bias) = (
            map(kit.array, call(kit, one, x, lists)) for one in (shard, whole)
        )
        assert_close(y, whole_y)
        assert same_bytes(bias, whole_bias)


def main(name):
    kit, rng = {"torch": TorchKit, "paddle": PaddleKit}[name]("cpu"), np.random.default_rng(0)
    distributed = kit.lib.distributed
    if name == "torch":
        distributed.init_process_group("gloo")
        group = distributed.group.WORLD
    else:
        group = distributed.init_parallel_env()
    for scheme in None, "wint4-g64":
        check(kit, rng, "Row", N, scheme, group, input_is_parallel=False)
        check(kit, rng, "MergedColumn", [48, 24], scheme, group, gather_output=True)
    print("passed", flush=True)
    distributed.barrier()
    if name == "torch":
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
