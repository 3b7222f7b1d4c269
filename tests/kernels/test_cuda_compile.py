"""What can be checked of the CUDA kernels with no GPU."""

import itertools
import re
from math import prod

import pytest

from qlayers._config.config import activation_format, weight_format
from shared_kernels.backend import Matrix
from shared_kernels.cuda import compiler, conversion, dispatch, grouping
from shared_kernels.cuda.backend import problem_of, x_values
from shared_kernels.cuda.compiler import Program
from shared_kernels.cuda.gemm.choice import KERNELS, choose_tiling
from shared_kernels.cuda.gemm.floor import first_on_floor
from shared_kernels.cuda.gemm.mapped import tile_width
from shared_kernels.cuda.gemm.pipeline import Pipeline
from shared_kernels.cuda.gemm.wgmma import Wgmma8Bit
from shared_kernels.cuda.prepack import layout_of
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.epilogue import Gate
from shared_kernels.formats import unquantized_format
from shared_kernels.gpu.driver import Chip, posing
from shared_kernels.mapping import ExpertLoad, Routing, most_tiles
from tests.checks import CONFIGS, DTYPES

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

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


def assert_compiles(program, chip):
    if chip.capability not in nvrtc.nvrtcGetSupportedArchs()[1]:
        pytest.skip("this NVRTC is older than the chip")
    declared = re.findall(r"\bQL_(\w+)", "".join(program.files().values()))
    assert set(declared) - {"ARCH"} == set(program.constants), (
        f"{program.source} must declare what it is given"
    )
    assert program.binary(chip.capability).startswith(b"\x7fELF")


def problem_for(chip, config, dtype, n, k):
    matrix = Matrix(weight_format(config, dtype), n, k, activation_format(config))
    x = matrix.activations or dtype
    return problem_of(chip, matrix, x, dtype) or problem_of(chip, matrix, x_values(matrix, x, dtype), dtype)


@every_chip
@pytest.mark.alike("sm_80", "sm_89", "sm_120")
@pytest.mark.parametrize(
    "name, dtype",
    [
        ("wint4-g128", "bfloat16"),
        ("wint8-g32-zeros", "float32"),
        ("block_wise_fp8", "bfloat16"),
        ("tensor_wise_fp8", "float16"),
        ("w8a8", "float16"),
        ("w4afp8", "bfloat16"),
        ("mxfp6", "float16"),
        ("nvfp4", "bfloat16"),
    ],
)
def test_kernels_compile(chip, name, dtype):
    problem = problem_for(chip, CONFIGS[name], dtype, 4096, 4096)
    format = problem.layout.format
    teams = {conversion.team_for(chip, format, "nothing", n, 4096) for n in (1, 16, 100)}
    programs = [
        *(conversion.quantize_program(format, dtype, "nothing", team) for team in teams),
        conversion.dequantize_program(format, dtype),
        conversion.copy_program(2),
        problem.layout.program(),
        *(choose_tiling(chip, problem, tokens).program(problem) for tokens in (1, 300, 4096)),
    ]
    for program in programs:
        assert_compiles(program, chip)


@pytest.mark.parametrize("chip", CHIPS[1:3], ids=["sm_89", "sm_90"])
def test_kernels_for_plain_weights_compile(chip):
    problem = problem_for(chip, CONFIGS["block_wise_fp8"], "bfloat16", 4096, 4096)._replace(plain=True)
    for tokens in 16, 4096:
        assert_compiles(choose_tiling(chip, problem, tokens).program(problem), chip)


@pytest.mark.parametrize(
    ("name", "tokens"), [("wint4-g128", 1), ("wint4-g128", 64), ("block_wise_fp8", 4096)]
)
@pytest.mark.parametrize("gate", [Gate(), None], ids=["joined", "apart"])
def test_dense_kernels_for_a_gated_matrix_compile(name, tokens, gate):
    config, chip = CONFIGS[name], CHIPS[2]
    matrix = Matrix(weight_format(config, "bfloat16"), 4096, 4096, activation_format(config), True, gate=gate)
    problem = problem_of(chip, matrix, matrix.activations or "bfloat16", "bfloat16")
    assert_compiles(choose_tiling(chip, problem, tokens).program(problem), chip)


def test_the_floor_compiles_and_follows_the_card():
    config = CONFIGS["nvfp4-a4"]
    matrix = Matrix(weight_format(config, "float16"), 4096, 4096, activation_format(config))
    a100, rtx_4090 = Chip(80, 108, 166912, 2048, 2048, 1446), Chip(89, 128, 101376, 512, 512, 400)
    assert first_on_floor(CHIPS[2], matrix, "float16") is first_on_floor(a100, matrix, "float32") is None
    tokens = [
        first_on_floor(chip, matrix, "float16") for chip in (a100, a100._replace(memory_bytes=723), rtx_4090)
    ]
    assert 128 < tokens[0] < tokens[1] < tokens[2] and tokens[1] == pytest.approx(2 * tokens[0], abs=1)
    team = conversion.team_for(a100, matrix.activations, "nothing", 1000, 4096)
    assert_compiles(layout_of(matrix, a100).decoding_program("float16"), a100)
    assert_compiles(
        conversion.quantize_program(matrix.activations, "float16", "nothing", team, ("float16", True)), a100
    )


@pytest.mark.parametrize("name", ["w8a8", "w4a8"])
def test_the_8_bit_tensor_cores_have_a_floor_only_where_mma_sync_lags(name):
    matrix = Matrix(weight_format(CONFIGS[name], "bfloat16"), 4096, 4096, activation_format(CONFIGS[name]))
    a100, b200 = Chip(80, 108, 166912, 2048, 2048, 1446), Chip(100, 148, 232448, 8192, 2048, 4000)
    assert first_on_floor(a100, matrix, "bfloat16") is None and first_on_floor(b200, matrix, "bfloat16") > 128
    assert_compiles(layout_of(matrix, b200).decoding_program("bfloat16"), b200)


def test_a_card_poses_only_as_an_older_one():
    posed = posing(CHIPS[2], "80")
    assert (posed.capability, posed.shared_bytes, posed.shared_bytes_each(1)) == (80, 101376, 101376)
    assert posing(CHIPS[2], "90") == posing(CHIPS[2], None) == CHIPS[2]
    with pytest.raises(ValueError, match="QLAYERS_CUDA_ARCH must be one of 80, 86, 89 on this GPU, got '90'"):
        posing(CHIPS[1], "90")


def mapped_tiling(chip, problem, slots, experts):
    width = tile_width(chip, problem, ExpertLoad(slots, experts))
    return choose_tiling(chip, problem, most_tiles(slots, experts, width) * width, width)


@pytest.mark.parametrize("chip", CHIPS[::2], ids=["sm_80", "sm_90"])
def test_mapping_kernels_compile(chip):
    router, format = (
        grouping.Router(Routing(8, True, "sigmoid", 8, 4), 256, "float32"),
        activation_format(CONFIGS["wfp8afp8"]),
    )
    team = conversion.team_for(chip, format, "nothing", 1, 7168).launched_with(grouping._JOINT_THREADS)
    quantizer = grouping.Quantizer(format, "bfloat16", team, None)
    programs = [
        grouping.route_program(router),
        *(
            grouping.group_program(60, *parts)
            for parts in itertools.product((None, router), (None, quantizer))
        ),
        dispatch.assign_program(),
        *(dispatch.combine_program("bfloat16", 6, few) for few in (False, True)),
    ]
    unquantized = problem_of(chip, Matrix(unquantized_format("bfloat16"), 4096, 4096), "bfloat16", "bfloat16")
    for problem in unquantized, problem_for(chip, CONFIGS["block_wise_fp8"], "bfloat16", 4096, 4096):
        problem = problem._replace(layout=problem.layout._replace(gated=True), mapped=True, gate=Gate().curve)
        programs += [problem.layout.program(), mapped_tiling(chip, problem, 8000, 8).program(problem)]
    for program in programs:
        assert_compiles(program, chip)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_each_gemm_kernel_compiles_whichever_is_cheapest(kernel):
    offers = (
        (tiling.program(problem), chip)
        for chip, config, tokens in itertools.product(CHIPS, CONFIGS.values(), (1, 300))
        for problem in [problem_for(chip, config, "bfloat16", 4096, 4096)]
        for tiling in kernel.candidates(chip, problem, tokens, None)
    )
    assert_compiles(*next(offers))


def test_more_experts_than_the_kernel_can_count_are_refused():
    assert grouping.group_program(4096).binary(90).startswith(b"\x7fELF")
    with pytest.raises(ValueError, match="at most 4096 experts on one GPU, got 4097"):
        grouping.group_program(4097)


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match='identifier "QL_Item" is undefined'):
        Program("convert/copy.cu", {"AXES": 2}).binary(90)


def test_another_process_compiles_the_same_binary(monkeypatch, tmp_path):
    expected = conversion.copy_program(2).binary(90)
    monkeypatch.setenv("QLAYERS_CACHE_DIR", str(tmp_path))
    with compiler.in_processes():
        with pytest.raises(RuntimeError, match='identifier "QL_Item" is undefined'):
            Program("convert/copy.cu", {"AXES": 2}).binary(90)
        monkeypatch.setattr(compiler, "_compile_here", lambda *_: pytest.fail("it compiled in this process"))
        assert conversion.copy_program(2).binary(90) == expected


@every_chip
def test_every_tiling_fits_its_chip(chip):
    shapes = [(1, 1), (576, 1536), (28672, 4096), (4096, 14336)]
    for config, dtype, shape in itertools.product(CONFIGS.values(), DTYPES, shapes):
        problem = problem_for(chip, config, dtype, *shape)
        for tokens in (1, 4, 9, 100, 5000):
            assert choose_tiling(chip, problem, tokens).shared_bytes(problem) <= chip.shared_bytes
        problem = problem._replace(mapped=True)
        assert mapped_tiling(chip, problem, shape[1], 8).shared_bytes(problem) <= chip.shared_bytes


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_the_prepack_adds_under_3_percent(config):
    for n, k in LLAMA:
        layout = problem_for(CHIPS[2], config, "bfloat16", n, k).layout
        plain = sum(
            prod(spec.shape) * ITEM_BYTES[spec.dtype] for spec in layout.format.tensor_specs(n, k).present()
        )
        assert plain <= layout.size(n, k) <= 1.03 * plain


def order_of_sums(tiling):
    if not isinstance(tiling, Pipeline):
        return type(tiling), getattr(tiling, "warps", 1), getattr(tiling, "k_warps", 1)
    kernel = Wgmma8Bit if tiling.tokens_a else type(tiling)
    return kernel, tiling.split * (1 + tiling.halves), tiling.k_groups, tiling.stream_k


@every_chip
def test_invariant_tilings_of_a_problem_split_k_alike(chip):
    for (name, config), dtype, (n, k) in itertools.product(CONFIGS.items(), DTYPES[::2], LLAMA[1:4:2]):
        dense = problem_for(chip, config, dtype, n, k)._replace(invariant=True)
        mapped = dense._replace(mapped=True)
        widths = {tile_width(chip, mapped, ExpertLoad(slots, 8)) for slots in (1, 100, 8192)}
        tilings = [choose_tiling(chip, dense, tokens) for tokens in (1, 16, 200, 4096)]
        tilings.append(choose_tiling(chip, dense._replace(n=7 * n), 16))  # as when layers are joined
        tilings += [choose_tiling(chip, mapped, 8 * width, width) for width in widths]
        assert len(set(map(order_of_sums, tilings))) == 1, name
