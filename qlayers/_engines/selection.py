"""Which method serves a layer on a device, and why.

Back ends are imported late: Numba and Triton take a while to load, and a process may need neither.
"""

import os
import warnings
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import NamedTuple

from qlayers._config.config import ConfigLike, QuantConfig, activation_format, get_config, weight_format
from qlayers._config.platforms import (
    Target,
    check_layer,
    check_method,
    named_target,
    platform_name,
    preferred_methods,
    wrong_platform,
)
from qlayers._engines.engine import Engine, Method
from qlayers._engines.fallback.engine import FrameworkEngine
from qlayers._engines.kernel.engine import KernelEngine
from qlayers._engines.native.choice import failed_trial, fused_op
from qlayers._engines.native.engine import NativeEngine
from qlayers._framework.fused import FusedOp
from qlayers._framework.protocol import Device, Framework
from shared_kernels.backend import MappingBackend, Matrix
from shared_kernels.cuda import compiler
from shared_kernels.cuda.prepack import multiplies_in_8_bits
from shared_kernels.formats import spans_rows, unquantized_format
from shared_kernels.gpu import driver

_VARIABLE = "QLAYERS_METHOD"
INVARIANT_VARIABLE = "QLAYERS_BATCH_INVARIANT"
_ANY_SHAPE = 4096, 4096  # for a layer that is only named
_warned: set[str] = set()


UNQUANTIZED = Method("unquantized", "no config was given, so the framework's own matmul is used")


class _Request(NamedTuple):
    target: Target
    matrix: Matrix
    layer: str
    framework: Framework | None = None  # None for a device that is only named
    device: Device = Device("meta")


class _Choice(NamedTuple):
    method: Method
    faults: tuple[str, ...]  # of the methods ahead of it that should have served
    op: FusedOp | None  # the `native` method's


def select_method(
    config: ConfigLike | None,
    platform: str,
    *,
    architecture: str | int | None = None,
    layer: str = "linear",
    method: str | None = None,
) -> Method:
    """The method that a layer would get on a platform. It needs no device, and no package for one.

    Args:
        config: A scheme's name, a dict or a `QuantConfig`. None is unquantized.
        platform: Such as "cpu", "gpu", "rocm" or "xpu".
        architecture: A name such as "sm_80" or "gfx942", or a compute capability such as 80.
            Default: sm_90 for "gpu".
        layer: "linear", "mot" or "moe". Default: "linear".
        method: Forces one, or raises ValueError with the reason why it cannot serve. Default: the best.

    Example:
        >>> import qlayers
        >>> qlayers.select_method("wint4", "gpu", architecture=80).name
        'cuda'
    """
    config, target = get_config(config), named_target(platform, architecture)
    check_layer(layer)
    if config is None and layer == "linear":
        return UNQUANTIZED
    if config is None:
        matrix = Matrix(unquantized_format("bfloat16"), *_ANY_SHAPE)
    else:
        matrix = Matrix(weight_format(config, "bfloat16"), *_ANY_SHAPE, activation_format(config))
    matrix = _with_invariance(matrix, config)
    return _select(_Request(target, matrix, layer), config.name if config else None, method).method


def make_engine(
    framework: Framework,
    device: Device,
    matrix: Matrix,
    config: QuantConfig | None,
    forced: str | None = None,
    layer: str = "linear",
) -> Engine:
    """`config` is None for a matrix that is unquantized, or belongs to no layer.

    `layer` is "linear", "mot" or "moe".
    """
    check_layer(layer)
    if config or layer != "linear":
        matrix = _with_invariance(matrix, config)
    request = _Request(device_target(device), matrix, layer, framework, device)
    method, faults, op = _select(request, config.name if config else None, forced)
    for fault in faults:
        if fault not in _warned:
            _warned.add(fault)
            warnings.warn(f"qlayers falls back to {method.name}, as {fault}", RuntimeWarning, stacklevel=2)
    if op:
        return NativeEngine(framework, device, matrix, method, op)
    if method.name == "framework":
        return FrameworkEngine(framework, device, matrix, method)
    backend = _backend(method.name, device, os.environ.get(driver.ARCH_VARIABLE))
    if layer == "linear" and not backend.has_dense_gate:
        matrix = matrix._replace(gated=False)
    return KernelEngine(framework, device, matrix, method, backend)


def wants_invariance() -> bool:
    if (value := os.environ.get(INVARIANT_VARIABLE) or "0") not in ("0", "1"):
        raise ValueError(f"{INVARIANT_VARIABLE} must be 0 or 1, got {value!r}")
    return value == "1"


def _with_invariance(matrix: Matrix, config: QuantConfig | None) -> Matrix:
    if not wants_invariance():
        return matrix
    if config and matrix.activations and spans_rows(matrix.activations) and config.input_scale is None:
        raise ValueError(
            f"{config.name} with {config.activations} activations cannot be batch-invariant, as "
            f"{INVARIANT_VARIABLE}=1 asks: it finds one scale over all tokens. Give it a static input_scale"
        )
    return matrix._replace(invariant=True)


def _select(request: _Request, scheme: str | None, forced: str | None) -> _Choice:
    platform = request.target.platform
    remark = None
    if forced is not None:
        check_method(forced, "method")
        remark = f"forced by method={forced!r}"
    elif forced := os.environ.get(_VARIABLE):
        check_method(forced, _VARIABLE)
        remark = f"forced by {_VARIABLE}={forced}"
        # Models are built on the CPU and then moved.
        if platform == "cpu" and wrong_platform(forced, "cpu"):
            forced, remark = None, f"{_VARIABLE}={forced} applies once the weight is on a GPU"
    methods = (forced,) if forced else preferred_methods(platform, scheme, request.layer)
    if forced == "native" and scheme is None:  # Quantizers and float experts have nothing to fuse.
        methods += ("framework",)
    return _first_that_serves(methods, request, remark)


@lru_cache(maxsize=1024)
def _first_that_serves(methods: tuple[str, ...], request: _Request, remark: str | None) -> _Choice:
    target, matrix, layer, framework, device = request
    refusals: list[str] = []
    faults: list[str] = []
    for name in methods:
        op, obstacle = None, _obstacle(name, target)
        if matrix.invariant and name in ("native", "framework"):
            obstacle = f"the framework's products are not batch-invariant, as {INVARIANT_VARIABLE}=1 asks"
        elif name == "native":
            found = fused_op(framework.name if framework else None, target.platform, matrix, layer)
            if isinstance(found, FusedOp) and found.is_slow and "framework" in methods:
                found = f"{found.name} is slower than framework on {target.platform}"
            if isinstance(found, str):  # Most layers have no fused op, which is no cause for a warning.
                refusals.append(f"native cannot serve: {found}")
                continue
            op, obstacle = found, failed_trial(framework, device, found, matrix) if framework else None
        if obstacle:
            refusals.append(f"{name} cannot serve: {obstacle}")
            faults.append(refusals[-1])
            continue
        if op:
            reason = f"{target.architecture or target.platform}: {op.framework}'s own {op.name}"
        else:
            reason = _describe(name, target, matrix) + "; batch-invariant" * matrix.invariant
        return _Choice(Method(name, "; ".join(filter(None, [reason, *refusals, remark]))), tuple(faults), op)
    raise ValueError("; ".join(refusals) + (f" ({remark})" if remark else ""))


@cache
def _obstacle(method: str, target: Target) -> str | None:
    if method in ("cpu", "native", "framework"):
        return wrong_platform(method, target.platform)
    if obstacle := wrong_platform(method, target.platform) or target.fault:
        return obstacle
    return _cuda_obstacle(target) if method == "cuda" else _triton_obstacle(target)


def _cuda_obstacle(target: Target) -> str | None:
    if target.capability < 80:
        return f"it needs sm_80 or later, not {target.architecture}"
    return compiler.rejection(target.capability) if target.present else None


def _triton_obstacle(target: Target) -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed" if target.present else None
    if target.architecture is None:
        return None
    from shared_kernels.triton.backend import rejection

    return rejection(target.platform, target.architecture)


def _describe(method: str, target: Target, matrix: Matrix) -> str:
    where = target.architecture or target.platform
    if method == "cpu":
        return "the weight is on the CPU"
    if method == "cuda":
        return f"{where}: {_describe_cuda(target.capability, matrix)}"
    if method == "triton":
        return f"{where}: portable Triton kernels" + (
            ", slower than cuda" if target.platform == "gpu" else ""
        )
    return f"{where}: the framework's own ops decode the weight on every call, which is slower than a kernel"


def _describe_cuda(capability: int, matrix: Matrix) -> str:
    kernels = "wgmma" if capability == 90 else "mma.sync"
    if multiplies_in_8_bits(matrix.format, matrix.activations, capability):
        floor = ", and for many tokens the framework's matmul if that is faster on this card"
        return f"{kernels} on the 8-bit tensor cores" + floor * (capability != 90 and not matrix.invariant)
    if not matrix.invariant:
        kernels = (
            "mma.sync up to 4 tokens and wgmma above"
            if capability == 90
            else "mma.sync, and for many tokens the framework's matmul on decoded weights"
        )
    return f"activations are rounded and kept in 16 bits, then {kernels}" if matrix.activations else kernels


@cache
def _backend(method: str, device: Device, pose: str | None) -> MappingBackend:
    """`pose` is only a key: back ends read that variable when they are made."""
    if method == "cpu":
        from shared_kernels.cpu.backend import CpuBackend

        return CpuBackend()
    if method == "cuda":
        from shared_kernels.cuda.backend import CudaBackend

        return CudaBackend(device.number)
    from shared_kernels.triton.backend import TritonBackend

    return TritonBackend(device.platform, device.number)


def device_target(device: Device) -> Target:
    return _target(device, os.environ.get(driver.ARCH_VARIABLE))


@cache
def _target(device: Device, pose: str | None) -> Target:
    platform = platform_name(device.platform)
    try:
        return Target(platform, _architecture(device), present=True)
    except (OSError, RuntimeError) as error:
        return Target(platform, present=True, fault=f"the driver did not answer ({error})")


def _architecture(device: Device) -> str | None:
    if device.platform == "gpu":
        return f"sm_{driver.device(device.number).chip.capability}"
    if device.platform in ("rocm", "dcu"):
        from shared_kernels.gpu import hip

        return hip.architecture(device.number)
    return None
