"""The code samples run."""

import re

import pytest

from tests.checks import ROOT, run_python


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/compilers.md",
        "docs/fastdeploy.md",
        "docs/layers.md",
        "docs/moe.md",
        "docs/mot.md",
        "docs/parallel.md",
        "docs/schemes.md",
    ],
)
def test_samples_run(torch_cpu, paddle_cpu, page):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert samples
    run_python("\n".join(samples))
