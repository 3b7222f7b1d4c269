"""Plain linears that files hold as several. `tests/serving` runs PaddleFormers' own models."""

import numpy as np
import pytest
from safetensors import safe_open

from tests.kits import random

K, SIZES = 128, {"q": 128, "k": 64, "v": 64}
STATEMENT = "q.weight^T, k.weight^T, v.weight^T -> qkv.weight, fused_qkv, num_heads=4, num_key_value_groups=2"


def fused_model(kit):
    model = type("Model", (kit.Module,), {"_gen_aoa_config": lambda *_: {"aoa_statements": [STATEMENT]}})()
    model.config, model.qkv = None, kit.nn.Linear(K, sum(SIZES.values()))
    return model


def stored_paths(folder):
    with safe_open(folder / "model.safetensors", "numpy") as file:
        return {name.partition(".")[0] for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("scheme", [None, "wint4", "block_wise_fp8", "tensor_wise_fp8", "nvfp4"])
def test_parts_go_in_by_groups_of_heads_and_come_out_again(paddle_cpu, rng, tmp_path, scheme):
    kit, model = paddle_cpu, fused_model(paddle_cpu)
    apart = kit.nn.LayerDict(
        {name: kit.float_linear(random(rng, (n, K)), random(rng, n)) for name, n in SIZES.items()}
    )
    kit.ql.save_checkpoint(kit.ql.quantize_model(apart, scheme), tmp_path / "first")
    kit.ql.load_checkpoint(model, tmp_path / "first")
    kit.ql.save_checkpoint(model, tmp_path / "second")
    assert stored_paths(tmp_path / "second") == set(SIZES)
    kit.ql.load_checkpoint(again := fused_model(kit), tmp_path / "second")
    x = kit.tensor(random(rng, (3, K)))
    expected = np.concatenate([kit.array(apart[name](x)).reshape(3, 2, -1) for name in SIZES], -1)
    for one in model, again:
        np.testing.assert_allclose(kit.array(one.qkv(x)), expected.reshape(3, -1), rtol=1e-5, atol=1e-4)


def test_blocks_that_lie_across_parts_are_saved_under_another_name(paddle_cpu, rng, tmp_path):
    kit, x = paddle_cpu, paddle_cpu.tensor(random(rng, (3, K)))
    model = kit.ql.quantize_model(fused_model(kit), "block_wise_fp8")
    kit.ql.save_checkpoint(model, tmp_path)
    assert stored_paths(tmp_path) == {"qkv_interleaved"}
    kit.ql.load_checkpoint(again := fused_model(kit), tmp_path)
    assert np.array_equal(kit.array(again.qkv(x)), kit.array(model.qkv(x)))
