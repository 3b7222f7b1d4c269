"""A type checker knows what the public names take and return."""

import re
import subprocess
import sys

from tests.checks import ROOT

# A line that ends in an error code must be flagged with it, and no other line may be.
USER = """
from typing import Any, assert_type

import {lib}
from {lib} import Tensor, nn

import qlayers
import qlayers.{lib} as ql


def use(x: Tensor, model: nn.Sequential) -> None:
    weight = ql.quantize(x, "wint4")
    assert_type(ql.linear(x, weight), Tensor)
    assert_type(ql.functional.fp8_per_token_quant(x), tuple[Tensor, Tensor])
    assert_type(ql.functional.fp8_per_token_dequant(x, x, out_dtype={lib}.float16), Tensor)
    assert_type(ql.export_weight(weight, layout="machete"), tuple[Tensor, Tensor])
    assert_type(ql.quantize_model(model, "wint4"), nn.Sequential)
    assert_type(ql.load_checkpoint(model, "folder"), nn.Sequential)
    assert_type(ql.get_config("wint4", group_size=64), qlayers.QuantConfig)
    assert_type(weight.dequantize(), Tensor)
    assert_type(ql.Linear(weight)(x), Tensor)
    assert_type(ql.GatedMLP(8, 8, activation="gelu")(x, residual=x), Tensor)
    assert_type(ql.fuse(model), nn.Sequential)
    assert_type(ql.FusedMoE.from_float(x, x, 2, renormalize=False)(x, x), Tensor)
    assert_type(ql.RowParallelLinear(8, 8, reduce_results=False)(x), Tensor | Any)
    assert_type(ql.MoTRowParallelLinear(8, 8)(x, x, x), tuple[Tensor, Tensor | None] | Any)

    ql.RowParallelLinear(8, 8, reduce_result=False)  # call-arg
    ql.MoTQKVParallelLinear(8, 2, 2, tp_size="2")  # arg-type
    ql.FusedMoE.from_float(x, x, 2, renormalise=False)  # call-arg
    ql.Linear(weight)("x")  # arg-type
    ql.quantize("w", "wint4")  # arg-type
    ql.linear(x, x)  # arg-type
    ql.functional.mxfp4_quant(x, scale_rounding="down")  # arg-type
    ql.get_config("wint4", groupsize=64)  # call-overload
    ql.quantise(x, "wint4")  # attr-defined
"""


def test_mypy_flags_misuse_and_nothing_else(torch_cpu, paddle_cpu, tmp_path):
    expected = set()
    for lib in ("torch", "paddle"):
        (tmp_path / f"{lib}_user.py").write_text(USER.format(lib=lib))
        for number, line in enumerate(USER.splitlines(), 1):
            expected |= {(lib, str(number), code) for code in re.findall(r"  # ([a-z-]+)$", line)}
    # From the root, it shares the cache of the project's own check.
    command = [sys.executable, "-m", "mypy", *tmp_path.glob("*_user.py")]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert set(re.findall(r"(\w+)_user.py:(\d+): error: .*\[([a-z-]+)\]", report)) == expected, report
