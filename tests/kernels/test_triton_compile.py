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
    widened,
)
from shared_kernels.gpu import driver, launcher
from shared_kernels.mapping import Routing
from shared_kernels.triton import gemm, programs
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
PER_TOKEN_INT8 = Format(INT8, (1, WHOLE), "float32")
PER_GROUP = Format(E4M3, (1, 128), "float32")
BLOCKS = Format(E4M3, (128, 128), "float32")
MXFP6 = Format(E3M2, (1, 32), E8M0, scale_rounding="even")
MXFP8 = Format(E4M3, (1, 32), E8M0, scale_rounding="up")
NVFP4 = Format(E2M1, (1, 16), E4M3.name, outer_scale=True)


def covering_programs(target):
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
        yield programs.dequantize(format, dtype, aligned)
    yield programs.find_scales(
        NVFP4, block_rule(NVFP4), "float16", True, programs.ValuesKind("float16", False)
    )
    yield programs.find_scales(
        WINT8, block_rule(WINT8), "bfloat16", True, programs.ValuesKind("bfloat16", True)
    )
    yield programs.repack("pack", MXFP6, False)
    yield programs.repack("unpack", WINT8, True)
    yield programs.dequantize_packed(WINT4, "bfloat16", True)
    yield programs.route(Routing(2, True), 60, "bfloat16")
    yield programs.route(Routing(8, True, "sigmoid", 6, 2), 72, "float32")
    yield programs.group("int64", True, 384, True)
    yield programs.assign("int32", "int64")
    yield programs.combine("float32", "bfloat16", 4, True)
    # The largest tiles of the widest codes take the most shared memory.
    for format, x, out_dtype, size, side in [
        (WINT4, "bfloat16", "bfloat16", 0, 64),
        (replace(WINT8, block=(1, 32), zero_point=True), "bfloat16", "bfloat16", -1, 64),
        (NVFP4, "float16", "float32", 1, 64),
        (replace(MXFP6, element=E2M3), "float32", "float32", 0, 33),
        (ACT_ORDER, "bfloat16", "bfloat16", -1, 33),
        (MXFP8, "float16", "float16", -1, 64),
    ]:
        problem = gemm.Problem.of(target, format, x, out_dtype, side, side)
        yield gemm.dense_program(problem, problem.tiles[size])
    for format, x, out_dtype, gate, size, side in [
        (BLOCKS, widened(PER_GROUP, "float16"), "bfloat16", "swigluoai", -1, 64),
        (NVFP4, "float32", "float16", "gelu", -1, 33),
        (unquantized_format("bfloat16"), "float16", "float16", "gelu_tanh", 0, 33),
        (unquantized_format("float32"), "bfloat16", "bfloat16", None, -1, 64),
    ]:
        problem = gemm.Problem.of(target, format, x, out_dtype, side, side)
        yield gemm.mapped_program(problem, problem.tiles[size].tokens, CURVES.get(gate))
    for format, x, size in (
        (WINT8, PER_TOKEN_INT8, -1),
        (PER_TENSOR, PER_GROUP, 0),
        (PER_TENSOR, PER_TENSOR, -1),
    ):
        taken = x if x.element in target.fast_elements else widened(x, "float16")
        problem = gemm.Problem.of(target, format, taken, "bfloat16", 64, 64)
        yield gemm.mapped_program(problem, problem.tiles[size].tokens, None)


def parameter_bytes(compiled):
    if "ptx" in compiled.asm:
        entry = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
        return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
    described = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(\w+)", compiled.asm["amdgcn"])
    return [int(size) for size, kind in described if not kind.startswith("hidden")]


@pytest.mark.alike("sm_90", "sm_80", "gfx90a", "gfx942")
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.architecture)
@pytest.mark.parametrize(
    "index",
    [pytest.param(i, id=f"{program.kernel}-{i}") for i, program in enumerate(covering_programs(TARGETS[0]))],
)
def test_compiles_to_what_the_launcher_expects(target, index):
    program = list(covering_programs(target))[index]
    compiled, binary = program.compile(target), program.binary(target)
    assert binary.image.startswith(b"\x7fELF") and binary.name.encode() in binary.image
    assert parameter_bytes(compiled) == [4 if letter in "if" else 8 for letter in program.signature]
    assert binary.shared_bytes <= {"sm_90": 227, "sm_80": 99}.get(target.architecture, 64) * 1024
    if target.capability:
        ptx = compiled.asm["ptx"]
        assert re.search(rf"\.reqntid {binary.threads}\b", ptx)
        # The device's exponential and quick division are good to two units in the last place.
        if program.constants.get("GATE") or program.constants.get("ROUTING"):
            ptx = re.sub(r"(ex2\.approx|div\.full)\S*", "", ptx)
        assert not re.search(r"\.ftz|\.tf32|div\.full|\.approx", ptx)
        assert program.fused_multiply_add or "fma.rn.f32" not in ptx
    else:
        assembly = compiled.asm["amdgcn"]
        assert re.search(rf"\.max_flat_workgroup_size: {binary.threads}\b", assembly)
        assert ".amdhsa_float_denorm_mode_32 3" in assembly  # subnormals are kept
        assert not re.search(r"v_\w+(fp8|xf32)", assembly)


@pytest.mark.parametrize("format", [WINT4, BLOCKS, NVFP4], ids=["int4", "fp8", "nvfp4"])
def test_the_loop_prefetches_every_load_and_decodes_in_registers(format):
    problem = gemm.Problem.of(TARGETS[1], format, "bfloat16", "bfloat16", 64, 64)
    code = gemm.dense_program(problem, problem.tiles[0]).compile(TARGETS[1]).asm["ttgir"]
    loop = code[code.index("scf.for") : code.index("scf.yield")]
    assert "async_copy" in loop and not re.search("tt.load|convert_layout|local_alloc|inline_asm", loop)


def test_no_wgmma_reads_registers_past_its_span():
    problem = gemm.Problem.of(TARGETS[0], WINT8, "bfloat16", "bfloat16", 64, 64)
    code = gemm.dense_program(problem, problem.tiles[1]).compile(TARGETS[0]).asm["ttgir"]
    assert re.findall(r"pendings = (\d+)", code[code.index("scf.for") : code.index("scf.yield")])[-1] == "0"


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "gfx950"])
def test_fp8_has_a_fresh_sum_for_each_span(architecture):
    target = Target("rocm" if architecture.startswith("gfx") else "gpu", architecture)
    problem = gemm.Problem.of(target, PER_TENSOR, PER_TENSOR, "bfloat16", 64, 64)
    compiled = gemm.dense_program(problem, problem.tiles[-1]).compile(target)
    code = compiled.asm["ttgir"]
    sums = re.findall(r"dot(?:_scaled)? %\S+, %\S+, %(\w+).*f8E4M3FN", code)
    assert sums and all(re.search(rf"%{name} = arith.constant dense<0", code) for name in sums)
    assert compiled.metadata.shared <= target.shared_bytes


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


def test_the_nvidia_launcher_gets_a_product(monkeypatch):
    gpu, kernel = Mock(capability=90), create_autospec(launcher.Kernel)
    monkeypatch.setattr(driver, "device", lambda index: gpu)
    monkeypatch.setattr(launcher, "Kernel", kernel)
    monkeypatch.setattr("shared_kernels.triton.backend.device", Device)
    weight = QuantTensors(View(256, (2, 0), "uint8", (8192,), (1,)))
    TritonBackend("gpu", 0).gemm(Matrix(WINT8, 144, 64), weight, "float16", "float16")(
        1024, 3, 64, 0, 2048, 77
    )

    problem = gemm.Problem.of(TARGETS[0], WINT8, "float16", "float16", 144, 64)
    program = gemm.dense_program(problem, problem.tiles[0])
    binary = program.binary(TARGETS[0])
    kernel.assert_called_once_with(gpu, binary.image, "gemm", program.signature, 128, binary.shared_bytes)
    launch = kernel.return_value.call_args.args
    assert launch[:3] == (3, 1, 77) and struct.pack("".join(program.signature), *launch[3:])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("n", "k"), [(256, 7168), (576, 1536), (4096, 4096), (1024, 14336)])
def test_doubling_the_tokens_meets_every_split(dtype, n, k):
    problem = gemm.Problem.of(TARGETS[0], WINT8, dtype, dtype, n, k)
    every, doubling = (
        {gemm._tiling(problem, tokens, n, k)[2] for tokens in counts}
        for counts in (range(1, 2049), [2**power for power in range(12)])
    )
    assert every == doubling
