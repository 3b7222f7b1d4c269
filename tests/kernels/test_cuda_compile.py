"""What can be checked of the CUDA kernels with no GPU."""

import itertools
from math import prod

import pytest

from qlayers._config import activation_format, weight_format
from shared_kernels.backend import Matrix
from shared_kernels.cuda import conversion, gemm
from shared_kernels.cuda.compiler import Program
from shared_kernels.cuda.prepack import layout_of
from shared_kernels.cuda.tiling import Problem, choose_tiling
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.gpu.driver import Chip
from tests.checks import CONFIGS, DTYPES

pytest.importorskip("cuda.bindings")

CHIPS = [Chip(80, 108, 166912), Chip(89, 128, 101376), Chip(90, 132, 232448), Chip(120, 170, 101376)]
LLAMA = [
    (6144, 4096),
    (4096, 4096),
    (28672, 4096),
    (4096, 14336),
    (1024, 4096),
    (4096, 11008),
    (128256, 4096),
]


every_chip = pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: f"sm_{chip.capability}")


def problem_for(chip, config, dtype, n, k):
    matrix = Matrix(weight_format(config, dtype), n, k, activation_format(config))
    layout = layout_of(matrix, chip)
    if layout.eight_bit:
        return Problem(layout, n, k, matrix.activations.element.name, dtype, matrix.activations)
    return Problem(layout, n, k, dtype, dtype)


@every_chip
@pytest.mark.parametrize(
    "name, dtype",
    [
        ("wint4-g128", "bfloat16"),
        ("wint8-g32-zeros", "float32"),
        ("block_wise_fp8", "bfloat16"),
        ("w8a8", "float16"),
        ("mxfp6", "float16"),
        ("nvfp4", "bfloat16"),
    ],
)
def test_kernels_compile(chip, name, dtype):
    problem = problem_for(chip, CONFIGS[name], dtype, 4096, 4096)
    format = problem.layout.format
    programs = [
        conversion.quantize_program(format, dtype, "nothing", 4096),
        conversion.dequantize_program(format, dtype),
        conversion.copy_program(2),
        problem.layout.program(),
        *(gemm.program(problem, choose_tiling(chip, problem, tokens)) for tokens in (1, 300)),
    ]
    for program in programs:
        assert program.binary(chip.capability).startswith(b"\x7fELF")


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match='identifier "Item" is undefined'):
        Program("copy.cu", {"AXES": 2}).binary(90)


@every_chip
def test_every_tiling_fits_its_chip(chip):
    shapes = [(1, 1), (576, 1536), (28672, 4096), (4096, 14336)]
    for config, dtype, shape in itertools.product(CONFIGS.values(), DTYPES, shapes):
        problem = problem_for(chip, config, dtype, *shape)
        for tokens in (1, 4, 9, 100, 5000):
            assert choose_tiling(chip, problem, tokens).shared_bytes(problem) <= chip.shared_bytes


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_the_prepack_adds_under_3_percent(config):
    for n, k in LLAMA:
        layout = problem_for(CHIPS[2], config, "bfloat16", n, k).layout
        plain = sum(
            prod(spec.shape) * ITEM_BYTES[spec.dtype] for spec in layout.format.planes(n, k).present()
        )
        assert plain <= layout.size(n, k) <= 1.03 * plain
