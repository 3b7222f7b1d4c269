"""The steps around a product, in the framework's own ops. They keep gradients, and can be traced."""

from math import inf, prod

from qlayers._engines.engine import Norm
from qlayers._framework.protocol import Framework, Tensor
from shared_kernels.epilogue import Gate


def apply_norm(framework: Framework, x: Tensor, norm: Norm) -> Tensor:
    wide = x.to(framework.library.float32)
    scaled = (wide * ((wide * wide).mean(-1, keepdim=True) + norm.eps).rsqrt()).to(x.dtype)
    return (_computable(framework, scaled) * _computable(framework, norm.gain)).to(x.dtype)


def apply_gate(framework: Framework, halves: Tensor, gate: Gate, invariant: bool = False) -> Tensor:
    """From `[..., 2 * N]`, gates first, to `[..., N]`."""
    *leading, width = halves.shape
    if invariant and framework.on_cpu(halves) and prod(leading) > 1:
        # There the last bit of an activation depends on the element's place in its tensor.
        rows = [_gated(framework, row, gate) for row in halves.reshape([-1, width])]
        return framework.library.stack(rows).reshape([*leading, width // 2])
    return _gated(framework, halves, gate)


def _gated(framework: Framework, halves: Tensor, gate: Gate) -> Tensor:
    functional, wide, n = (
        framework.library.nn.functional,
        _computable(framework, halves),
        halves.shape[-1] // 2,
    )
    gates, ups = wide[..., :n], wide[..., n:]
    if gate.limit < inf:
        gates, ups = gates.clip(max=gate.limit), ups.clip(-gate.limit, gate.limit)
    slope, cubic, up_offset, erf = gate.curve
    if erf:
        active = functional.gelu(gates)
    elif cubic:
        active = gates * functional.sigmoid(slope * gates * (1 + cubic * gates * gates))
    else:
        active = functional.silu(gates) if slope == 1 else gates * functional.sigmoid(slope * gates)
    return (active * (ups + up_offset if up_offset else ups)).to(halves.dtype)


def add_residual(framework: Framework, y: Tensor, residual: Tensor) -> Tensor:
    """Their dtypes differ only under autocast, and the sum then has the residual's."""
    return (_computable(framework, y.to(residual.dtype)) + _computable(framework, residual)).to(
        residual.dtype
    )


def with_gradient_of(framework: Framework, values: Tensor, other: Tensor) -> Tensor:
    wide = _computable(framework, other)
    return (_computable(framework, values) + (wide - wide.detach())).to(values.dtype)


def _computable(framework: Framework, tensor: Tensor) -> Tensor:
    """On the CPU, Paddle has no 16-bit arithmetic."""
    return tensor.to(framework.library.float32) if framework.on_cpu(tensor) else tensor
