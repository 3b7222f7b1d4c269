"""vLLM-Omni's Triton kernel for MoT."""

import qlayers.torch as ql
from tests.benchmarks.bundle.calls import clones, tuned_layers
from tests.benchmarks.bundle.codes import fp8_codes
from tests.benchmarks.bundle.libraries import site_module


def _configs(fp8):
    k = 128 if fp8 else 64
    tiles = (
        (128, 256, 8, 3),
        (128, 256, 8, 4),
        (256, 128, 8, 4),
        (128, 128, 4, 3),
        (128, 128, 8, 4),
        (64, 256, 4, 4),
    )
    return [
        {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k, "GROUP_SIZE_M": 8}
        | {"num_warps": warps, "num_stages": stages}
        for m, n, warps, stages in tiles
    ]


def omni_mot(text_weight, image_weight, copies, fp8=False):
    """In bf16 or as wfp8afp8. Its wheel has no tuned tiles, so six are tried beside its default, 64x64x32."""
    kernel, (n, k) = site_module("omni_mot_gemm"), text_weight.shape
    planes = (
        [*fp8_codes(text_weight.float(), 1), *fp8_codes(image_weight.float(), 1)]
        if fp8
        else [text_weight, image_weight]
    )

    def run(state, config, x, text_indices, image_indices):
        text, text_scales, image, image_scales = state if fp8 else (state[0], None, state[1], None)
        a, a_scales = ql.functional.fp8_per_token_quant(x) if fp8 else (x, None)
        y = x.new_empty(len(x), n)
        kernel.invoke_mot_gemm(
            a, text.T, image.T, y, None, None, text_indices, image_indices, a_scales,
            text_scales, image_scales, fp8, False, False, False, fp8, fp8,
            config or kernel.get_mot_default_config(len(x), n, k),
        )  # fmt: skip
        return y

    options = [None, *_configs(fp8)]
    return tuned_layers(("omni_mot_fp8" if fp8 else "omni_mot", n, k), run, clones(planes, copies), options)
