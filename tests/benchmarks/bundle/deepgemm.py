"""DeepGEMM, in block FP8."""

from functools import partial

import torch

from shared_kernels.formats import ceil_div
from tests.benchmarks.bundle.calls import Gemm, clones
from tests.benchmarks.bundle.codes import fp8_blocks, fp8_groups, per_group
from tests.benchmarks.bundle.libraries import deep_gemm

# "contiguous" pads each expert's rows to 128.
LAYOUTS = "masked", "contiguous", "contiguous64"


def deepgemm(weight, copies):
    """DeepGEMM's fp8_gemm_nt, with PDL as vLLM has it. N and K are multiples of 128."""
    dg = deep_gemm()

    def run(state, x):
        y = x.new_empty(len(x), len(weight))
        dg.set_pdl(True)
        dg.fp8_gemm_nt(per_group(x), tuple(state), y)
        return y

    return [partial(run, state) for state in clones(fp8_blocks(weight), copies)]


def deepgemm_moe(w13, w2):
    """Routing, gathering and quantizing are done ahead, and are not timed.

    `calls_for(ids [T, top k], x [T, hidden], inner [T * top k, intermediate], layout)` gives the two `Gemm`s.
    """
    weights, experts = [fp8_blocks(w13), fp8_blocks(w2)], len(w13)

    def calls_for(ids, x, inner, layout):
        flat, device = ids.flatten().long(), x.device
        counts, mean = flat.bincount(minlength=experts), ceil_div(len(flat), experts)
        each, firsts = torch.arange(experts, device=device), counts.cumsum(0) - counts
        ranks = flat.argsort(stable=True).argsort() - firsts[flat]
        if layout == "masked":
            step = ceil_div(int(counts.max()), 128) * 128
            starts, height = each * step, experts * step
        else:
            step = {"contiguous": 128, "contiguous64": 64}[layout]
            padded = ceil_div(counts, step) * step
            starts, height = padded.cumsum(0) - padded, int(padded.sum())
        places = starts[flat] + ranks

        def gemm(rows, w):
            (codes, scales), (_, n, k) = fp8_groups(rows), w[0].shape
            a = torch.zeros(height, k, dtype=torch.uint8, device=device)
            a[places] = codes.view(torch.uint8)
            a, y = a.view(codes.dtype), x.new_zeros(height, n)
            a_scales = torch.ones(k // 128, height, device=device).T
            a_scales[places] = scales
            dg = deep_gemm()
            if layout == "masked":
                a, y, a_scales = (one.unflatten(0, (experts, step)) for one in (a, y, a_scales))
                a_scales = a_scales.mT.contiguous().mT
                launch = partial(dg.m_grouped_fp8_gemm_nt_masked, (a, a_scales), w, y, counts.int(), mean)
            else:
                owners = torch.full([height], -1, dtype=torch.int32, device=device)
                owners[places] = flat.int()
                launch = partial(dg.m_grouped_fp8_gemm_nt_contiguous, (a, a_scales), w, y, owners)

            def run():
                dg.set_pdl(True)
                dg.set_mk_alignment_for_contiguous_layout(64 if layout == "contiguous64" else 128)
                launch()

            return Gemm(run, y, places)

        return [gemm(x.repeat_interleave(ids.shape[1], dim=0), weights[0]), gemm(inner, weights[1])]

    return calls_for
