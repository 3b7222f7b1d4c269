"""Every Triton kernel compiles for each vendor, and takes the parameters that a launch passes."""

import re
import struct
from dataclasses import replace
from unittest.mock import Mock, create_autospec

import pytest

from shared_kernels.backend import Matrix
from shared_kernels.dlpack import View
from shared_kernels.epilogue import CURVES
from shared_kernels.formats import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E8M0,
    INT4,
    INT8,
    WHOLE,
    Format,
    QuantTensors,
    unquantized_format,
)
from shared_kernels.gpu import driver, launcher
from shared_kernels.triton import programs
from shared_kernels.triton.backend import TritonBackend, rejection
from shared_kernels.triton.codec import block_rule, outer_rule
from shared_kernels.triton.compiler import Target
from shared_kernels.triton.device import Device
from tests.checks import run_python

pytest.importorskip("triton")

TARGETS = [Target("gpu", "sm_90"), Target("gpu", "sm_80"), Target("rocm", "gfx90a"), Target("rocm", "gfx942")]
WINT4 = Format(INT4, (1, 128), "float16", zero_point=True)
WINT8 = Format(INT8, (1, WHOLE), "bfloat16")
ACT_ORDER = Format(INT4, (1, 1), "float16")
PER_TENSOR = Format(E4M3, (WHOLE, WHOLE), "float32")
PER_GROUP = Format(E4M3, (1, 128), "float32")
BLOCKS = Format(E4M3, (128, 128), "float32")
MXFP6 = Format(E3M2, (1, 32), E8M0, scale_rounding="even")
MXFP8 = Format(E4M3, (1, 32), E8M0, scale_rounding="up")
NVFP4 = Format(E2M1, (1, 16), E4M3.name, outer_scale=True)


def covering_programs(ptx):
    """Each branch of each kernel at least once."""
    yield programs.copy(1, 1)
    yield programs.copy(4, 3)
    yield programs.find_extremes("bfloat16", True)
    yield programs.find_scales(PER_TENSOR, outer_rule(NVFP4), "float32", False)
    for format, dtype, aligned in [
        (WINT4, "float16", True),
        (WINT8, "float32", False),
        (MXFP6, "bfloat16", False),
        (MXFP8, "float32", True),
        (NVFP4, "bfloat16", True),
    ]:
        yield programs.find_scales(format, block_rule(format), dtype, aligned)
        yield programs.find_codes(format, block_rule(format), dtype, aligned)
        yield programs.dequantize(format, dtype, aligned, ptx)
    for format, x, out_dtype, size, aligned in [
        (WINT4, "bfloat16", "bfloat16", 0, True),
        (WINT8, "float16", "float16", 2, True),
        (NVFP4, "float16", "float32", 1, True),
        (replace(MXFP6, element=E2M3), "float32", "float32", 0, False),
        (ACT_ORDER, "bfloat16", "bfloat16", 1, False),
        (BLOCKS, PER_GROUP, "bfloat16", 1, True),
        (MXFP8, MXFP8, "float16", 0, False),
    ]:
        yield programs.gemm(format, x, out_dtype, programs.gemm_tiles(format, x)[size], aligned, ptx)
    for format, x, out_dtype, gate, width, aligned in [
        (WINT4, "bfloat16", "bfloat16", "silu", 16, True),
        (BLOCKS, PER_GROUP, "bfloat16", "swigluoai", 64, True),
        (NVFP4, "float32", "float16", "gelu", 32, False),
        (unquantized_format("bfloat16"), "float16", "float16", "gelu_tanh", 16, False),
        (unquantized_format("float32"), "bfloat16", "bfloat16", None, 128, True),
    ]:
        yield programs.mapped_gemm(format, x, out_dtype, CURVES.get(gate), width, aligned, ptx)


def parameter_bytes(compiled):
    if "ptx" in compiled.asm:
        entry = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
        return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
    described = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(\w+)", compiled.asm["amdgcn"])
    return [int(size) for size, kind in described if not kind.startswith("hidden")]


@pytest.mark.alike("sm_90", "sm_80")
@pytest.mark.alike("gfx90a", "gfx942")
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.architecture)
@pytest.mark.parametrize(
    "index", [pytest.param(i, id=f"{program.kernel}-{i}") for i, program in enumerate(covering_programs(0))]
)
def test_compiles_to_what_the_launcher_expects(target, index):
    program = list(covering_programs(target.capability))[index]
    compiled, binary = program.compile(target), program.binary(target)
    assert binary.image.startswith(b"\x7fELF") and binary.name.encode() in binary.image
    assert parameter_bytes(compiled) == [4 if letter in "if" else 8 for letter in program.signature]
    assert binary.shared_bytes <= {"sm_90": 227, "sm_80": 99}.get(target.architecture, 64) * 1024
    if target.capability:
        ptx = compiled.asm["ptx"]
        assert re.search(rf"\.reqntid {binary.threads}\b", ptx)
        if program.constants.get("GATE"):  # The device's exponential is good to two units in the last place.
            ptx = re.sub(r"ex2\.approx\S*", "", ptx)
        assert not re.search(r"\.ftz|\.tf32|div\.full|\.approx", ptx)
        assert program.fused_multiply_add or "fma.rn.f32" not in ptx
    else:
        assembly = compiled.asm["amdgcn"]
        assert re.search(rf"\.max_flat_workgroup_size: {binary.threads}\b", assembly)
        assert ".amdhsa_float_denorm_mode_32 3" in assembly  # subnormals are kept
        assert not re.search(r"v_\w+(fp8|xf32)", assembly)


@pytest.mark.parametrize("format", [WINT4, BLOCKS], ids=["int4", "fp8"])
def test_only_the_ptx_branch_has_assembly(format):
    for ptx in (0, 90):
        compiled = programs.dequantize(format, "float16", True, ptx).compile(TARGETS[0])
        assert ("elementwise_inline_asm" in compiled.asm["ttir"]) == bool(ptx)


def test_compiles_without_a_framework(tmp_path, monkeypatch):
    monkeypatch.setenv("QLAYERS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = """
from shared_kernels.triton import compiler, programs
for target in ("gpu", "sm_90"), ("rocm", "gfx942"):
    print(programs.copy(2, 2).binary(compiler.Target(*target)).threads)
"""
    assert run_python(code, blocked=["torch", "paddle"]).split() == ["128", "256"]


def test_a_rejected_target_gets_a_reason_and_makes_no_noise(capfd):
    assert rejection("gpu", "sm_90") is None and rejection("rocm", "gfx942") is None
    assert "cannot compile for gfx936" in rejection("dcu", "gfx936")
    assert "cannot compile for sm_20" in rejection("gpu", "sm_20")
    assert "xpu" in rejection("xpu", "")
    assert capfd.readouterr() == ("", "")


def test_a_missing_triton_is_a_reason():
    code = "from shared_kernels.triton.backend import rejection; print(rejection('gpu', 'sm_90'))"
    assert "not installed" in run_python(code, blocked=["triton"])


@pytest.mark.parametrize(
    ("variable", "ptx", "expected"),
    [("", None, True), ("0", None, False), ("0", True, True), ("", False, False)],
)
def test_the_nvidia_launcher_gets_the_chosen_branch(monkeypatch, variable, ptx, expected):
    gpu, kernel = Mock(chip=driver.Chip(90, 132, 227 * 1024)), create_autospec(launcher.Kernel)
    monkeypatch.setenv("QLAYERS_TRITON_PTX", variable)
    monkeypatch.setattr(driver, "device", lambda index: gpu)
    monkeypatch.setattr(launcher, "Kernel", kernel)
    monkeypatch.setattr("shared_kernels.triton.backend.device", Device)
    codes, scales = (
        View(256, (2, 0), "int8", (40, 64), (64, 1)),
        View(512, (2, 0), "bfloat16", (40, 1), (1, 1)),
    )
    gemm = TritonBackend("gpu", 0, ptx=ptx).gemm(
        Matrix(WINT8, 40, 64), QuantTensors(codes, scales), "float16", "float16"
    )
    gemm(1024, 3, 64, 0, 2048, 77)

    program = programs.gemm(
        WINT8, "float16", "float16", programs.gemm_tiles(WINT8, "float16")[0], True, 90 * expected
    )
    binary = program.binary(TARGETS[0])
    kernel.assert_called_once_with(gpu, binary.image, "gemm", program.signature, 128, binary.shared_bytes)
    launch = kernel.return_value.call_args.args
    assert launch[:3] == (2, 1, 77) and struct.pack("".join(program.signature), *launch[3:])
