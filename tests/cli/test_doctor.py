"""`qlayers doctor` passes where the numbers are right, and fails in every other case."""

import os

import numpy as np
import pytest

from qlayers import get_config
from qlayers._config.schemes import SCHEMES
from qlayers.cli import doctor
from qlayers.cli.checks import CHECKS, Case
from qlayers.cli.runtime import Runtime
from shared_kernels import cpu
from tests.checks import DTYPES, ROOT

ONE_CHECK = "--layer=linear", "--scheme=wint8", "--dtype=float32", "--device=cpu"


def check(kit, scheme, dtype, layer="linear"):
    runtime = Runtime(kit.name)
    device = runtime.find_devices("gpu" if kit.on_gpu else "cpu")[0]
    return list(CHECKS[layer](Case(runtime, device, get_config(scheme), dtype, np.random.default_rng(0))))


@pytest.mark.parametrize(("scheme", "dtype"), [(name, DTYPES[i % 3]) for i, name in enumerate(SCHEMES)])
def test_checks_pass(kit, scheme, dtype):
    assert [method.name for method in check(kit, scheme, dtype)] == [kit.method]


@pytest.mark.parametrize("layer", ["mot", "moe"])
@pytest.mark.parametrize(("scheme", "dtype"), [("wint4", "float32"), ("block_wise_fp8", "bfloat16")])
def test_checks_of_experts_pass(kit, layer, scheme, dtype):
    assert [method.name for method in check(kit, scheme, dtype, layer)] == [kit.method]


@pytest.mark.parametrize("layer", ["mot", "moe"])
def test_checks_catch_tokens_that_change_places(torch_cpu, monkeypatch, layer):
    kind = torch_cpu.ql.MoTLinear if layer == "mot" else torch_cpu.ql.FusedMoE
    sound = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x, *rest: sound(self, x.roll(1, 0), *rest))
    with pytest.raises(ValueError, match="for 70 tokens are wrong"):
        check(torch_cpu, "wfp8afp8", "bfloat16", layer)


def nudge_one_output(format, tensors, x, bias, y, gate):
    y[-1, -1] *= 1.02


def lose_one_output(format, tensors, x, bias, y, gate):
    y[0, 0] = np.nan


def double_weights(format, tensors, out):
    out *= 2


@pytest.mark.parametrize(
    ("kernel", "fault", "finding"),
    [
        ("gemm", nudge_one_output, r"1 of 200 outputs for 1 tokens are wrong: \[0, 199\]"),
        ("gemm", lose_one_output, "is nan"),
        ("dequantize", double_weights, "away from the float ones"),  # the reference has this fault too
    ],
)
def test_checks_catch_faults(torch_cpu, monkeypatch, kernel, fault, finding):
    sound = getattr(cpu, kernel)
    monkeypatch.setattr(cpu, kernel, lambda *arguments: (sound(*arguments), fault(*arguments)))
    with pytest.raises(ValueError, match=finding):
        check(torch_cpu, "wint4", "bfloat16")


def test_checks_catch_weights_that_differ_from_the_cpus(torch_cpu, monkeypatch):
    sound = torch_cpu.ql.Linear.dequantized_weight
    monkeypatch.setattr(torch_cpu.ql.Linear, "dequantized_weight", lambda layer: sound(layer) * 1.001)
    with pytest.raises(ValueError, match="weights are wrong"):
        check(torch_cpu, "wint8", "float32")


def test_the_command_passes(qlayers, paddle_cpu):
    text = qlayers("doctor", "--framework=paddle", *ONE_CHECK).out
    assert "the weight is on the CPU" in text and text.endswith("All 1 checks passed.\n")


def test_wrong_numbers_fail_the_command(qlayers, torch_cpu, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from shared_kernels import cpu\n"
        "sound = cpu.gemm\n"
        "def faulty(format, tensors, x, bias, y, gate):\n"
        "    y.fill(0) if format.element.bits == 4 else sound(format, tensors, x, bias, y, gate)\n"
        "cpu.gemm = faulty\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    report = qlayers.report("doctor", "--framework=torch", *ONE_CHECK, "--scheme=wint4", status=1)
    good, bad = report["frameworks"][0]["checks"]
    assert (good["error"], good["method"], bad["method"]) == (None, "cpu", "cpu")
    assert report["packages"]["torch"] and not report["ok"]
    text = "\n".join(doctor.render(report))
    assert "linear wint4 in float32: 200 of 200 outputs" in text and text.endswith("1 of 2 checks passed.")


@pytest.mark.parametrize(
    ("code", "finding"),
    [
        (
            "import os; os.write(2, b'bad heap'); os.kill(os.getpid(), 9)",
            "while importing paddle; its last output: bad heap",
        ),
        ("import time; time.sleep(600)", "gave no answer for 1 s"),
        ("raise ImportError('libcudnn is missing')", "libcudnn is missing"),
    ],
    ids=["crash", "hang", "import"],
)
def test_a_broken_framework_is_reported(qlayers, tmp_path, monkeypatch, code, finding):
    (tmp_path / "paddle.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    timeout = ["--timeout=1"] * ("sleep" in code)
    text = qlayers("doctor", "--framework=paddle", *timeout, status=1).out
    assert finding in text and "paddle did not finish" in text


def test_checking_nothing_is_a_failure(qlayers, monkeypatch):
    monkeypatch.setattr(doctor, "installed_frameworks", list)
    assert "neither torch nor paddle" in qlayers("doctor", status=1).out


@pytest.mark.gpu
def test_the_command_on_a_gpu(qlayers, cuda_kit):
    report = qlayers.report(
        "doctor", "--framework=torch", "--device=cuda:0", "--scheme=wint4", "--dtype=bfloat16"
    )
    (found,) = (framework["checks"] for framework in report["frameworks"])
    assert [(check["device"], check["method"]) for check in found] == 3 * [("gpu:0", "cuda")] and report[
        "cuda_driver"
    ]
