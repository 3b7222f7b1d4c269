"""vLLM's kernels that are built on CUTLASS: its FP8 GEMMs, and Machete."""

from functools import partial

import qlayers.torch as ql
from tests.benchmarks.bundle.calls import clones, tuned_layers
from tests.benchmarks.bundle.codes import fp8_blocks, fp8_codes, integers, per_group, words
from tests.benchmarks.bundle.libraries import UINT4B8, UINT8B128, vllm_ops


def _cutlass_scaled_mm(planes, quantize, copies):
    ops = vllm_ops()

    def run(state, x):
        (w, w_scales), (codes, scales) = state, quantize(x)
        y = x.new_empty(len(x), len(w))
        ops.cutlass_scaled_mm(y, codes, w.T, scales, w_scales.T, None)
        return y

    return [partial(run, state) for state in clones(planes, copies)]


def cutlass_block_fp8(weight, copies):
    """vLLM's CUTLASS GEMM for block_wise_fp8."""
    return _cutlass_scaled_mm(fp8_blocks(weight), partial(per_group, aligned=False), copies)


def cutlass_fp8(weight, copies):
    """vLLM's CUTLASS GEMM for wfp8afp8, which swaps A and B at few tokens."""
    return _cutlass_scaled_mm(fp8_codes(weight.float(), 1), ql.functional.fp8_per_token_quant, copies)


def _machete(name, weight, copies, bits, group, kind):
    ops, dtype = vllm_ops(), weight.dtype
    codes, scales = integers(weight, bits, group)
    packed = ops.machete_prepack_B(words(codes + 2 ** (bits - 1), bits), dtype, kind, dtype)
    schedules = ops.machete_supported_schedules(dtype, kind, dtype, None, None, None, None)

    def run(state, schedule, x):
        return ops.machete_mm(x, state[0], kind, None, state[1], None, group, None, None, schedule)

    return tuned_layers(
        (name, *weight.shape), run, clones((packed, scales.T.contiguous()), copies), [None, *schedules]
    )


def machete(weight, copies):
    """vLLM's Machete for wint4 (groups of 128). It tries every schedule that it was built with."""
    return _machete("machete", weight, copies, 4, 128, UINT4B8)


def machete_w8(weight, copies):
    """The same for wint8 (a scale per channel)."""
    return _machete("machete_w8", weight, copies, 8, weight.shape[1], UINT8B128)
