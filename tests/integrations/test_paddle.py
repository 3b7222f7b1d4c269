"""Paddle's own machinery."""

from contextlib import nullcontext

import numpy as np
import pytest

from tests.checks import CONFIGS, assert_layer, run_python
from tests.kits import random, same_bytes


def model(kit, config):
    ql, options = kit.ql, {"quant_config": config, "params_dtype": "bfloat16"}
    return kit.nn.LayerDict(
        {
            "norm": kit.nn.LayerNorm(8),
            "qkv": ql.QKVParallelLinear(160, 16, 4, 2, bias=True, tp_rank=1, tp_size=2, **options),
            "moe": ql.FusedMoE(2, 1, 160, 64, **options),
        }
    )


@pytest.mark.parametrize("name", ["wint4-g64-zeros", "block_wise_fp8", "nvfp4"])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_saved_state_fills_a_new_model(paddle_cpu, rng, tmp_path, name, lazy):
    kit, config, path = paddle_cpu, CONFIGS[name], str(tmp_path / "model.pdparams")
    source = model(kit, config)
    shapes = {"weight": (160, 128), "bias": 128, "w13_weight": (2, 160, 128), "w2_weight": (2, 64, 160)}
    for key, parameter in list(source.named_parameters()):
        if (shape := shapes.get(key.split(".")[1])) and "norm" not in key:
            parameter.weight_loader(parameter, kit.tensor(random(rng, shape, "bfloat16", 0.1)))
    source["linear"] = kit.layer(random(rng, (24, 160), "bfloat16"), config)
    kit.lib.save(source.state_dict(), path)

    zeros = kit.float_linear(np.zeros((24, 160), random(rng, 1, "bfloat16").dtype))
    with kit.lib.LazyGuard() if lazy else nullcontext():
        target = model(kit, config)
        target["linear"] = kit.ql.Linear.from_float(zeros, config)
    for parameter in target.parameters() if lazy else ():
        parameter.initialize()
    assert target.set_state_dict(kit.lib.load(path)) == ([], [])
    assert same_bytes(kit.state(target), kit.state(source))
    x = random(rng, (3, 160), "bfloat16")
    assert_layer(kit, target["linear"], x)
    for key, inputs in {"qkv": [x], "moe": [x, random(rng, (3, 2))]}.items():
        first, second = (kit.array(m[key](*map(kit.tensor, inputs))) for m in (source, target))
        assert same_bytes(first, second) and first.any()


def test_a_lazy_float_weight_is_refused(paddle_cpu):
    with paddle_cpu.lib.LazyGuard():
        lazy = paddle_cpu.nn.Sequential(paddle_cpu.nn.Linear(64, 8))
    with pytest.raises(ValueError, match="real device"):
        paddle_cpu.ql.quantize_model(lazy, "wint8")
    assert isinstance(lazy[0], paddle_cpu.nn.Linear)


def test_it_imports_no_fastdeploy_and_survives_the_torch_proxy(paddle_cpu, tmp_path):
    (tmp_path / "fastdeploy.py").touch()
    code = f"""
sys.path.append({str(tmp_path)!r})
import paddle
paddle.enable_compat()
import qlayers.paddle as ql
from tests.fastdeploy import layers as fd
layer = fd.build(fd.ReplicatedLinear, fd.settings(ql.WINT8Config(True)), 128, 32, dtype="float32")
weight, x = paddle.randn([128, 32]) / 11, paddle.randn([3, 128])
fd.load_weights(layer, [("weight", weight, {{}})])
assert "fastdeploy" not in sys.modules
print(float((layer(x) - x @ weight).abs().max()))
"""
    assert 0 < float(run_python(code).split()[-1]) < 0.05
