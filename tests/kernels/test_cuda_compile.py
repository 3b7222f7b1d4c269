"""What can be checked of the CUDA kernels with no GPU."""

import itertools

import pytest

from qlayers._config import weight_format
from shared_kernels.cuda import backend, gemm, prepack
from shared_kernels.cuda.compiler import Program
from shared_kernels.cuda.tiling import choose_tiling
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


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: f"sm_{chip.capability}")
@pytest.mark.parametrize(
    "config, dtype", list(zip(["wint4-g128", "wint8-g-1-zeros", "wint8-g32-zeros"], DTYPES, strict=True))
)
def test_kernels_compile(chip, config, dtype):
    format = weight_format(CONFIGS[config], dtype)
    programs = [
        backend.conversion_program(format, dtype),
        prepack.prepack_program(format),
        backend.copy_program(2),
    ]
    for tokens in (1, 300):
        programs.append(
            gemm.program(format, dtype, True, choose_tiling(chip, format, 4096, 4096, dtype, tokens))
        )
    for program in programs:
        assert program.binary(chip.capability).startswith(b"\x7fELF")


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match='identifier "Item" is undefined'):
        Program("copy.cu", {"AXES": 2}).binary(90)


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: f"sm_{chip.capability}")
def test_every_tiling_fits_its_chip(chip):
    shapes = [(1, 1), (576, 1536), (28672, 4096), (4096, 14336)]
    for config, dtype, (n, k), tokens in itertools.product(
        CONFIGS.values(), DTYPES, shapes, (1, 4, 9, 100, 5000)
    ):
        format = weight_format(config, dtype)
        assert (
            choose_tiling(chip, format, n, k, dtype, tokens).shared_bytes(format, dtype) <= chip.shared_bytes
        )


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_the_prepack_adds_under_3_percent(config):
    format = weight_format(config, "bfloat16")
    for n, k in LLAMA:
        groups = 1 if config.group_size == -1 else k // config.group_size
        plain = n * (k * format.element.bits // 8 + groups * (2 + format.zero_point))
        assert plain <= prepack.packed_bytes(format, n, k) <= 1.03 * plain
