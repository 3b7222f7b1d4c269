"""The packages import in one direction, and each framework works without the other."""

import ast
import graphlib
import inspect
import re

import pytest

from tests.checks import ROOT, run_python

FRAMEWORKS = {"torch", "paddle"}
FORBIDDEN = {
    "shared_kernels": {*FRAMEWORKS, "qlayers", "torch_impl", "paddle_impl"},
    "qlayers": {*FRAMEWORKS, "torch_impl", "paddle_impl"},
    "torch_impl": {"paddle", "paddle_impl", "shared_kernels.formats"},
    "paddle_impl": {"torch", "torch_impl", "shared_kernels.formats"},
}
# What an entry point exports for a library that works with its framework alone.
INTEGRATIONS = {
    "torch": set(),
    "paddle": {
        *("WeightOnlyConfig", "WINT8Config", "WINT4Config"),
        *("BlockWiseFP8Config", "TensorWiseFP8Config", "WFP8AFP8Config"),
        "register_fastdeploy",
    },
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test cannot follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_import_direction(package):
    for path in (ROOT / package).rglob("*.py"):
        forbidden = FORBIDDEN[package] | {"qlayers.torch", "qlayers.paddle", "humming", "torchao"}
        if path.parent.name == "qlayers" and path.stem in FRAMEWORKS:
            forbidden -= {path.stem, f"{path.stem}_impl"}
        if path.parent.name != "cli" and path.stem != "__main__":
            forbidden |= {"qlayers.cli"}
        found = [name for name in imports(path) if any(f"{name}.".startswith(f"{f}.") for f in forbidden)]
        assert not found, f"{path} imports {found}"


def import_graph():
    """Each module, and those of ours that it imports: at the top, in a function, or only for its types."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in FORBIDDEN
        for path in (ROOT / package).rglob("*.py")
    }
    return {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)} & paths.keys()
        for module, path in paths.items()
    }


def test_each_folder_imports_only_from_those_below_it_in_the_manual():
    order = re.findall(r"^  (cli|_\w+)/ ", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert set(order) == {path.parent.name for path in ROOT.glob("qlayers/*/__init__.py")}
    depth = {f"qlayers.{folder}": index for index, folder in enumerate(order)}
    for module, imported in import_graph().items():
        if own := depth.get(".".join(module.split(".")[:2])):
            above = [
                name
                for name in imported
                if name.startswith("qlayers") and depth.get(".".join(name.split(".")[:2]), -1) < own
            ]
            assert not above, f"{module} imports {above}"


def test_no_imports_form_a_cycle():
    assert list(graphlib.TopologicalSorter(import_graph()).static_order())


def test_few_files_lie_loose():
    assert len([path for path in (ROOT / "qlayers").iterdir() if path.is_file()]) <= 8


def test_the_twins_have_the_same_files():
    torch_files, paddle_files = (
        {p.name for p in (ROOT / f"{f}_impl").glob("*.py")} for f in ("torch", "paddle")
    )
    assert torch_files == paddle_files


def test_the_twins_export_the_same_names_and_arguments(torch_cpu, paddle_cpu):
    shared = set(torch_cpu.ql.__all__) & set(paddle_cpu.ql.__all__)
    for kit in (torch_cpu, paddle_cpu):
        assert set(kit.ql.__all__) - shared == INTEGRATIONS[kit.name]
    assert type(torch_cpu.ql.functional) is type(paddle_cpu.ql.functional)
    for name in shared - {"functional"}:
        assert inspect.signature(getattr(torch_cpu.ql, name)) == inspect.signature(
            getattr(paddle_cpu.ql, name)
        )


def test_the_core_needs_no_framework():
    code = "import qlayers; print(qlayers.get_config('wint4').group_size)"
    assert run_python(code, blocked=[*FRAMEWORKS, "cuda"]).strip() == "128"


@pytest.mark.parametrize("name", sorted(FRAMEWORKS))
def test_each_framework_works_alone(name):
    pytest.importorskip(name)
    code = f"""
import {name} as lib, qlayers.{name} as ql
model, x = lib.nn.Sequential(lib.nn.Linear(64, 32)), lib.randn([3, 64])
expected = model(x)
print(float((ql.quantize_model(model, "wint8")(x) - expected).abs().max()))
"""
    assert 0 < float(run_python(code, blocked=[*FRAMEWORKS - {name}, "cuda"]).split()[-1]) < 0.05
