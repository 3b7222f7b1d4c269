"""After `warmup` no call compiles or loads a kernel, and a second process compiles none."""

import json

import numpy as np
import pytest

from tests.checks import run_python
from tests.kits import random

SCRIPT = """
import json
import numpy as np
from numba.core import event
from shared_kernels.cuda import compiler
from shared_kernels.gpu import driver
from tests import kits

counts = dict(loaded=0, compiled=0)

def count(owner, name, key):
    function = getattr(owner, name)
    def counted(*arguments):
        counts[key] += 1
        return function(*arguments)
    setattr(owner, name, counted)

count(driver.Device, "load", "loaded")
count(compiler, "_compile", "compiled")
kit, rng = kits.{kind}("{device}"), np.random.default_rng(0)

def floats(*shape):
    return kits.random(rng, shape, "bfloat16", 0.1)

def experts(*shape):
    return kit.tensor(floats(*shape).swapaxes(1, 2) if kit.framework.transposed else floats(*shape))

model = kit.Module()
model.linear = kit.layer(floats(2048, 256), "wint4")
model.mot = kit.ql.MoTLinear.from_float(*(kit.float_linear(floats(64, 256)) for _ in "ab"), "wfp8afp8")
model.moe = kit.ql.FusedMoE.from_float(experts(4, 128, 256), experts(4, 256, 64), 2, "wfp8afp8")

def loads(work):
    before = counts["loaded"]
    with event.install_recorder("numba:compiler_lock") as numba:
        work()
    return counts["loaded"] - before + len(numba.buffer)

def serve():
    for tokens in (1, 2, 3, 5, 17, 33, 70, 131, 200, 299):
        x, order = kit.tensor(floats(tokens, 256)), kit.tensor(np.arange(tokens))
        model.linear(x), model.linear(kit.tensor(floats(tokens, 259))[:, 3:])
        model.mot(x), model.mot(x, order[: tokens // 3], order[tokens // 3 :])
        model.moe(x, kit.tensor(floats(tokens, 4)))

print(json.dumps([loads(lambda: kit.ql.warmup(model, 300)), loads(serve), counts["compiled"]]))
"""


def run(kind, device):
    return json.loads(run_python(SCRIPT.format(kind=kind, device=device)).splitlines()[-1])


@pytest.mark.parametrize("kind", ["TorchKit", "PaddleKit"])
def test_nothing_compiles_afterwards_on_the_cpu(torch_cpu, paddle_cpu, kind):
    warming, serving, _ = run(kind, "cpu")
    assert warming > 0 and serving == 0


@pytest.mark.gpu
def test_nothing_compiles_afterwards_or_in_a_second_process(cuda_kit, monkeypatch, tmp_path):
    monkeypatch.setenv("QLAYERS_CACHE_DIR", str(tmp_path))
    _, serving, compiled = run("TorchKit", "cuda")
    assert compiled > 0 and serving == 0
    assert run("TorchKit", "cuda")[1:] == [0, 0]


def test_it_changes_no_result(cpu_kit, rng):
    layer, x = (
        cpu_kit.layer(random(rng, (8, 40)), "wint8", random(rng, 8)),
        cpu_kit.tensor(random(rng, (3, 40))),
    )
    before = cpu_kit.array(layer(x))
    assert cpu_kit.ql.warmup(layer) is layer
    assert np.array_equal(cpu_kit.array(layer(x)), before)


def test_bad_calls_are_refused(cpu_kit):
    with pytest.raises(TypeError, match=r"model, got builtins\.list"):
        cpu_kit.ql.warmup([])
    with pytest.raises(ValueError, match="max_tokens must be a positive integer, got 0"):
        cpu_kit.ql.warmup(cpu_kit.Module(), 0)
    with pytest.raises(RuntimeError, match="weight"):
        cpu_kit.ql.warmup(cpu_kit.ql.ReplicatedLinear(8, 8, quant_config="wint8"))
