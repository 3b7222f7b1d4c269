"""vLLM's Marlin, which uses only sm_80's instructions."""

from functools import partial

import torch

from shared_kernels.formats import ceil_div
from tests.benchmarks.bundle.calls import Gemm, clones, tuned_layers
from tests.benchmarks.bundle.codes import integers, mxfp4, words
from tests.benchmarks.bundle.libraries import FP4, UINT4B8, UINT8B128, vllm_ops


def _marlin_planes(codes, scales, bits):
    """From unsigned codes [N, K], and scales [N, groups]."""
    n, k = codes.shape
    no_order = torch.empty(0, dtype=torch.int32, device=codes.device)
    packed = vllm_ops().gptq_marlin_repack(words(codes, bits).contiguous(), no_order, k, n, bits, False)
    if scales.shape[1] > 1:
        order = [i + 8 * j for i in range(8) for j in range(8)]
    else:
        order = [2 * i + j for i in range(4) for j in (0, 1, 8, 9, 16, 17, 24, 25)]
    return packed, scales.T.reshape(-1, len(order))[:, order].reshape(-1, n).contiguous()


def _marlin_locks(device, per_sm=1):
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    return torch.zeros(sms * per_sm, dtype=torch.int32, device=device)


def _marlin(name, weight, planes, kind, copies):
    ops, (n, k), locks = vllm_ops(), weight.shape, _marlin_locks(weight.device)

    def run(state, fp32_reduce, x):
        return ops.marlin_gemm(
            x, None, state[0], None, state[1], None, None, None, None, None, locks, kind,
            len(x), n, k, True, False, fp32_reduce, False,
        )  # fmt: skip

    return tuned_layers((name, n, k), run, clones(planes, copies), [True, False])


def marlin(weight, copies):
    """For wint4 (groups of 128). It also tries its reduction in 16 bits."""
    codes, scales = integers(weight, 4, 128)
    return _marlin("marlin", weight, _marlin_planes(codes + 8, scales, 4), UINT4B8, copies)


def marlin_w8(weight, copies):
    """The same for wint8 (a scale per channel)."""
    codes, scales = integers(weight, 8, weight.shape[1])
    planes = _marlin_planes(codes + 128, scales, 8)
    return _marlin("marlin_w8", weight, planes, UINT8B128, copies)


def marlin_mxfp4(weight, copies):
    """The same for mxfp4."""
    codes, scales = mxfp4(weight)
    packed, scales = _marlin_planes(codes, scales, 4)
    scales = scales.view(-1, 4)[:, [0, 2, 1, 3]].view(scales.shape)
    exponents = (scales.view(torch.int16) >> 7).to(torch.uint8).view(torch.float8_e8m0fnu)
    return _marlin("marlin_mxfp4", weight, (packed, exponents), FP4, copies)


def marlin_moe(w13, w2):
    """For wint4 experts: `calls_for(ids, x, inner)` gives the two `Gemm`s. It gathers x itself."""

    def planes(weight):
        codes, scales = integers(weight, 4, 128)
        return _marlin_planes(codes + 8, scales, 4)

    ops, experts, device = vllm_ops("_moe_C"), len(w13), w13.device
    weights = [[torch.stack(plane) for plane in zip(*map(planes, w), strict=True)] for w in (w13, w2)]
    locks = _marlin_locks(device, 4)

    def calls_for(ids, x, inner):
        rows, top_k = ids.numel(), ids.shape[1]
        block = next((size for size in (8, 16, 32, 48) if rows / experts / size < 0.9), 64)
        most = rows + experts * (block - 1)
        most = min(rows * block, most) if rows < experts else most
        tables = [
            torch.empty(size, dtype=torch.int32, device=device) for size in (most, ceil_div(most, block), 1)
        ]
        ops.moe_align_block_size(ids.int().contiguous(), experts, block, *tables, None)
        factors = torch.ones(ids.shape, device=device)

        def gemm(a, w, serves):
            n = w[1].shape[2]
            y = a.new_zeros(rows, n)
            run = partial(
                ops.moe_wna16_marlin_gemm, a, y, w[0], None, w[1], None, None, None, None, None, locks,
                *tables, factors, block, serves, False, UINT4B8, len(a), n, a.shape[1],
                True, False, True, False, -1, -1, -1,
            )  # fmt: skip
            return Gemm(run, y)

        return [gemm(x, weights[0], top_k), gemm(inner, weights[1], 1)]

    return calls_for
