"""Quantizes weights and activations into the plain forms that the peers start from."""

import torch

import qlayers.torch as ql


def per_group(x, aligned=True):
    return ql.functional.fp8_per_token_group_quant(
        x, group_size=128, column_major_scales=True, scale_tma_aligned=aligned
    )


def fp8_codes(values, dims):
    scales = values.abs().amax(dims, keepdim=True).clamp(min=1e-10) / 448
    return (values / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def fp8_blocks(weight):
    """[..., N, K] -> codes, and scales [..., N / 128, K / 128]."""
    *experts, n, k = weight.shape
    codes, scales = fp8_codes(weight.float().reshape(*experts, n // 128, 128, k // 128, 128), (-3, -1))
    return codes.view(weight.shape), scales.view(*experts, n // 128, k // 128)


def fp8_groups(rows):
    codes, scales = fp8_codes(rows.float().unflatten(1, (-1, 128)), -1)
    return codes.flatten(1), scales[..., 0]


def integers(weight, bits, group):
    """Signed codes [N, K], and scales [N, K / group] in the weight's dtype."""
    top, groups = 2 ** (bits - 1) - 1, weight.float().unflatten(1, (-1, group))
    scales = (groups.abs().amax(2).clamp(min=1e-10) / top).to(weight.dtype)
    codes = (groups / scales.float()[..., None]).round().clamp(-top - 1, top)
    return codes.flatten(1).to(torch.int16), scales


def mxfp4(weight):
    """E2M1 codes [N, K], and powers of two [N, K / 32] in bf16."""
    groups = weight.float().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2).clamp(min=1e-10) / 6).log2().ceil().exp2()
    edges = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=weight.device)
    codes = torch.bucketize(groups.abs() / scales[..., None], edges, out_int32=True) + 8 * (groups < 0)
    return codes.flatten(1), scales.to(weight.dtype)


def words(codes, bits):
    """Unsigned codes [N, K] -> column-major int32 [K * bits / 32, N], the lowest k in the lowest bits."""
    codes = codes.to(torch.uint8)
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return codes.contiguous().view(torch.int32).T
