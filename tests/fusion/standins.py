"""The norm's reference, and a CPU stand-in for the fused CUDA kernels, so that their callers run anywhere."""

import numpy as np

from qlayers._engines.kernel.engine import KernelEngine
from shared_kernels.backend import FusedTokens
from shared_kernels.cpu.backend import CpuBackend
from shared_kernels.dlpack import CPU, View


def _scaled(x, eps, error=0.0):
    wide = x.astype(np.float64)
    return (wide / np.sqrt((wide**2).mean(-1, keepdims=True) + eps) * (1 + error)).astype(x.dtype)


def normed(x, gain, eps):
    return (np.float32(_scaled(x, eps)) * np.float32(gain)).astype(x.dtype)


def unambiguous(x, gain, eps):
    """The gain, but 0 in the few columns where float32's own error could decide how 16-bit x is rounded."""
    differ = (_scaled(x, eps, -2e-6) != _scaled(x, eps, 2e-6)).reshape(-1, len(gain)).any(0)
    return np.where(differ, np.zeros_like(gain), gain)


class _Fusing:
    def __init__(self, gemm, matrix, dtype):
        self._gemm, self._matrix, self._dtype = gemm, matrix, dtype

    def __call__(self, *arguments):
        self._gemm(*arguments)

    def fused(self, tokens, norm, residual):
        most = _fused_tokens(None, self._matrix, self._dtype)
        return self._multiply if tokens <= (most.norm if norm else most.residual) else None

    def _multiply(self, operands, x, tokens, x_stride, bias, y, stream):
        (residual, gain, eps), n, k = operands, self._matrix.outputs, self._matrix.k

        def array(address, shape, stride):
            return View(address, (CPU, 0), self._dtype, shape, (stride, 1)).numpy()

        if gain:
            held = normed(array(x, (tokens, k), x_stride), array(gain, (1, k), k), eps)
            x, x_stride = held.ctypes.data, k
        self._gemm(x, tokens, x_stride, bias, y, stream)
        if residual:
            out = array(y, (tokens, n), n)
            out[:] = np.float32(out) + np.float32(array(residual, (tokens, n), n))


def _fused_tokens(_, matrix, dtype):
    return FusedTokens(0 if matrix.activations or matrix.invariant else 4, 128)


def with_fused_kernels(kit, monkeypatch):
    """The kit, whose `fused` lists each step that a kernel has taken in, with the product's outputs."""
    if not kit.on_gpu:
        gemm = CpuBackend.gemm

        def fusing_gemm(backend, matrix, weight, dtype, out_dtype):
            plain = gemm(backend, matrix, weight, dtype, out_dtype)
            return _Fusing(plain, matrix, dtype) if dtype == out_dtype else plain

        monkeypatch.setattr(CpuBackend, "gemm", fusing_gemm)
        monkeypatch.setattr(CpuBackend, "fused_tokens", _fused_tokens)
    kit.fused, kit.dtype, fused = [], "bfloat16" if kit.on_gpu else "float32", KernelEngine.fused

    def noting(engine, resident, x, norm, residual):
        if linear := fused(engine, resident, x, norm, residual):
            kit.fused.append(("norm" if norm else "residual", engine.matrix.outputs))
        return linear

    monkeypatch.setattr(KernelEngine, "fused", noting)
    return kit


def fused_in(kit, call, *arguments, **options):
    """The result of a call without gradients, and the steps that kernels took in."""
    kit.fused.clear()
    with kit.lib.no_grad():
        return call(*arguments, **options), list(kit.fused)
