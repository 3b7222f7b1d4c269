"""A wheel built from a git URL works outside the checkout, with one framework at a time."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.checks import ROOT
from tests.cli.models import float_folder
from tests.kits import random

PACKAGES = "qlayers", "shared_kernels", "torch_impl", "paddle_impl"
USE = """
import sys, numpy as np, {name} as lib, qlayers.{name} as ql
model = lib.nn.Sequential()
model.fc = lib.nn.Linear(64, 32)
ql.load_checkpoint(model, "quantized")
assert isinstance(model.fc, ql.Linear)
np.save("y", model.fc(lib.ones([1, 64])).numpy())
ours = [module for name, module in sys.modules.items() if name.partition(".")[0] in {packages}]
assert all(module.__file__.startswith({site!r}) for module in ours if module.__spec__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel(rng, tmp_path):
    """One test, so that the installed kernels compile once."""
    names = [name for name in ("torch", "paddle") if pytest.importorskip(name)]
    # A repository of its own has the changes that are not yet committed, and lacks what git ignores.
    tree, site, pip = tmp_path / "tree", tmp_path / "site", (sys.executable, "-m", "pip")
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    shutil.copy(ROOT / ".gitignore", tree)
    for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "All"]:
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *step, cwd=tree)
    url = f"git+{tree.as_uri()}"
    run(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, url)
    run(*pip, "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    sources = {path.relative_to(tree) for name in PACKAGES for path in (tree / name).rglob("*.*")}
    assert {".cu", ".cuh", ".py"} <= {path.suffix for path in sources}
    assert not [path for path in sources if not (site / path).is_file()]
    assert not (site / "tests").exists()
    (metadata,) = site.glob("*.dist-info/METADATA")
    assert re.search(r"^Requires-Dist: huggingface.hub[^;\n]*$", metadata.read_text(), re.MULTILINE)
    shutil.rmtree(tree)

    def without(*blocked):
        (blocker := tmp_path / "-".join(["without", *blocked])).mkdir(exist_ok=True)
        (blocker / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({blocked}))")
        return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": f"{blocker}{os.pathsep}{site}"}}

    weight, bias = random(rng, (32, 64)), random(rng, 32)
    float_folder(tmp_path / "float", {"fc.weight": weight, "fc.bias": bias})
    run(site / "bin" / "qlayers", "quantize", "float", "--scheme=wint8", "-o", "quantized", **without(*names))
    for name, other in (names, names[::-1]):
        run(sys.executable, "-c", USE.format(name=name, packages=PACKAGES, site=str(site)), **without(other))
        # Each of the 64 weights is within half a step.
        error = abs(np.load(tmp_path / "y.npy")[0] - weight.astype(np.float64).sum(1) - bias)
        assert (error < 64 * abs(weight).max(1) / 254).all()
    assert "wint8" in run(sys.executable, "-m", "qlayers", "inspect", "quantized", **without(*names))
