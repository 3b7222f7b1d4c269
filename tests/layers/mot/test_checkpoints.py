"""Both experts through save_checkpoint and load_checkpoint, and the example that loads BAGEL's names."""

import numpy as np
import pytest

from tests.checkpoints.files import holder, read
from tests.checks import CONFIGS
from tests.kits import random, same_bytes
from tests.layers.mot.pairs import K, N, assert_routes, build, fill, share
from tests.layers.parallel.loads import uneven
from tests.ops.reference import Expert


def block(kit, name=None, **options):
    options |= {"quant_config": CONFIGS.get(name), "params_dtype": "bfloat16"}
    return holder(
        kit,
        qkv_proj=build(kit, "QKV", K, 16, 4, 2, True, True, **options),
        o_proj=build(kit, "Row", 2 * K, N, False, True, reduce_results=False, **options),
    )


@pytest.mark.parametrize("name", [None, "wint4-g128", "static"])
def test_round_trip_to_any_rank(layer_kit, rng, tmp_path, name):
    kit, model = layer_kit, block(layer_kit, name)
    qkv, o = fill(kit, rng, model.qkv_proj, name), fill(kit, rng, model.o_proj, name)
    kit.ql.save_checkpoint(model, tmp_path)
    fresh = kit.ql.load_checkpoint(block(kit), tmp_path)
    assert same_bytes(kit.state(fresh), kit.state(model))

    second = kit.ql.load_checkpoint(block(kit, tp_rank=1, tp_size=2), tmp_path)
    assert_routes(kit, rng, second.qkv_proj, share(qkv, np.r_[32:64, 80:96, 112:128]))
    assert_routes(kit, rng, second.o_proj, share(o, columns=slice(K, None), bias=False))

    fill(kit, rng, fresh.o_proj, name)
    assert_routes(kit, rng, kit.ql.load_checkpoint(fresh, tmp_path).o_proj, o)


def test_experts_stored_as_separate_linears_in_different_schemes(host_kit, rng, tmp_path):
    kit, weight, mapping = host_kit, uneven(rng, (N, K)), {"proj.gen_exp": ["proj_moe_gen"]}
    plain = holder(
        kit, proj=kit.float_linear(weight), proj_moe_gen=kit.layer(uneven(rng, (N, K)), "wfp8afp8")
    )
    kit.ql.save_checkpoint(plain, tmp_path / "plain")
    model = holder(kit, proj=build(kit, "", K, N))
    kit.ql.load_checkpoint(model, tmp_path / "plain", packed_modules_mapping=mapping)
    experts = [
        Expert(np.float64(w)) for w in (weight, kit.weight_array(plain.proj_moe_gen.dequantized_weight()))
    ]
    assert_routes(kit, rng, model.proj, experts)

    kit.ql.save_checkpoint(model, tmp_path / "fused", packed_modules_mapping=mapping)
    assert same_bytes(*(read(tmp_path / folder / "model.safetensors") for folder in ("plain", "fused")))


def test_a_missing_expert_is_refused(host_kit, rng, tmp_path):
    kit = host_kit
    kit.ql.save_checkpoint(holder(kit, proj=kit.float_linear(random(rng, (N, K)))), tmp_path)
    with pytest.raises(ValueError, match=r"proj\.gen_exp\.weight.*missing"):
        kit.ql.load_checkpoint(holder(kit, proj=build(kit, "", K, N)), tmp_path)


def test_the_example(torch_cpu):
    import bagel_block

    assert bagel_block.main([]) < 1e-5 < bagel_block.main(["--scheme", "wint8"]) < 0.02
