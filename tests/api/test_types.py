"""A type checker knows what the public names take and return."""

import re
import subprocess
import sys

from tests.checks import ROOT

# A line that ends in an error code must be flagged with it, and no other line may be.
USER = """
from typing import assert_type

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
