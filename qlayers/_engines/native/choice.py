"""Finds the fused op for a matrix, and tries it before it is trusted."""

from functools import cache

import ml_dtypes
import numpy as np

from qlayers._engines.engine import Method
from qlayers._engines.fallback.engine import FEW_TOKENS, FrameworkEngine
from qlayers._engines.native.engine import NativeEngine
from qlayers._framework.fused import BAND, FUSED_OPS, FusedOp
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Framework
from shared_kernels.backend import Matrix
from shared_kernels.formats import Format, QuantTensors

_TRIAL = Method("native", "its op is being tried")
_TRIAL_COLUMNS = 256


def fused_op(framework: str | None, platform: str, matrix: Matrix, layer: str) -> FusedOp | str:
    """Or why there is none. A `framework` of None is any."""
    format, n, k, activations = matrix[:4]
    if layer != "linear" or activations:
        return "fused ops serve only linear layers with float activations"
    for op in FUSED_OPS:
        if framework in (None, op.framework) and platform in op.platforms and op.takes(format):
            multiple = max(op.k_multiple, format.block[1])
            if n % BAND or k % multiple or not (n and k):
                return f"{op.name} needs N to be a multiple of {BAND} and K of {multiple}, not [{n}, {k}]"
            return op
    return f"no fused op on {platform} takes this format"


def failed_trial(framework: Framework, device: Device, op: FusedOp, matrix: Matrix) -> str | None:
    """What is wrong with the op. The small case keeps K's remainder, by which an op may choose its kernel."""
    return _trial(framework, device, op, matrix.format, _TRIAL_COLUMNS + matrix.k % _TRIAL_COLUMNS)


@cache
def _trial(framework: Framework, device: Device, op: FusedOp, format: Format, k: int) -> str | None:
    rng, matrix = np.random.default_rng(0), Matrix(format, 2 * BAND, k)
    codes, scales = format.tensor_specs(matrix.n, k).present()
    arrays = QuantTensors(
        rng.integers(0, 256, codes.shape, np.uint8).view(codes.dtype),
        (rng.uniform(0.25, 1, scales.shape) / format.element.high).astype(scales.dtype),
    )
    plain = arrays.map(lambda array: to_tensor(framework, array, device))
    reference = FrameworkEngine(framework, device, matrix, _TRIAL)
    # Ops tend to have one kernel for a few tokens and another for more. The last count may pass the op by.
    for tokens in (1, 20, int(min(op.most_tokens, FEW_TOKENS)) + 1):
        x = to_tensor(framework, rng.standard_normal((tokens, k)).astype(scales.dtype), device)
        expected = to_array(framework, reference.linear(plain, x, None)).astype(np.float64)
        try:
            engine = NativeEngine(framework, device, matrix, _TRIAL, op)
            resident = engine.resident(plain)
            restored = engine.plain(resident).map(lambda tensor: to_array(framework, tensor))
            found = to_array(framework, engine.linear(resident, x, None)).astype(np.float64)
        except Exception as error:  # Each build has its own way to say that it lacks a kernel.
            return f"{op.name} failed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
        if not all(map(np.array_equal, restored.present(), arrays.present())):
            return f"the layout of {op.name} does not give the codes and scales back"
        rounding = max(float(ml_dtypes.finfo(scales.dtype).eps), 2.0**-18)
        if not (abs(found - expected) <= 2 * rounding * abs(expected).max()).all():
            return f"{op.name} disagrees with the framework method, by {abs(found - expected).max():.3g}"
    return None
