"""Quantized weights to and from the tensors that Paddle's and FastDeploy's own kernels take."""

import numpy as np

from qlayers._config.config import ConfigLike, QuantConfig, get_config, weight_format
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Framework, Tensor, check_tensor
from qlayers._packing import paddle_layouts as layouts
from qlayers._packing.fields import from_plain, to_plain
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import QuantizedWeight, build_weight, check_weight
from shared_kernels.formats import FLOAT_DTYPES, WHOLE

_CODE_DTYPES = {"paddle": "int8", "machete": "int32"}


def import_weight(
    framework: Framework,
    codes: Tensor,
    scales: Tensor,
    config: ConfigLike,
    layout: str,
    arch: int | None,
    method: str | None,
) -> QuantizedWeight:
    config, bits = _check(get_config(config), layout, arch)
    check_tensor(framework, codes, "codes", [_CODE_DTYPES[layout]])
    check_tensor(framework, scales, "scales", FLOAT_DTYPES, device := framework.device(codes))
    if len(codes.shape) != 2 or 0 in codes.shape:
        raise ValueError(f"codes must be a matrix with no empty side, got shape {list(codes.shape)}")
    stored, values = to_array(framework, codes), to_array(framework, scales)
    signed = layouts.unpack_weight_only(stored, bits, arch) if arch else layouts.unpack_machete(stored, bits)

    (n, k), dtype = signed.shape, values.dtype.name
    spec = weight_format(config, dtype).tensor_specs(n, k).scales
    assert spec
    if np.atleast_2d(values).shape != spec.shape[::-1]:
        raise ValueError(
            f"scales must have shape {list(spec.shape[::-1])} for {config.name} with group_size "
            f"{config.group_size}, N={n} and K={k}, got {list(values.shape)}. Per channel is group_size=-1"
        )
    if not np.isfinite(values.astype(np.float32)).all():
        raise ValueError("scales holds NaN or inf")
    arrays = {"weight": to_plain(signed, bits), "weight_scale": np.atleast_2d(values).T.astype(spec.dtype)}
    if config.input_scale is not None:
        arrays["input_scale"] = np.array([config.input_scale], np.float32)
    state = {name: to_tensor(framework, array, device) for name, array in arrays.items()}
    return build_weight(WeightSpec(framework, config, n, k, dtype, method), state)


def export_weight(
    framework: Framework, weight: QuantizedWeight, layout: str, arch: int | None
) -> tuple[Tensor, Tensor]:
    check_weight(framework, weight)
    config, bits = _check(weight.config, layout, arch)
    state = weight.state_dict()
    if others := state.keys() - {"weight", "weight_scale", "input_scale"}:
        raise ValueError(f"the {layout} layout has no place for {', '.join(sorted(others))}")
    codes = from_plain(to_array(framework, state["weight"]), bits, weight.in_features)
    scales = to_array(framework, state["weight_scale"]).T
    stored = layouts.pack_weight_only(codes, bits, arch) if arch else layouts.pack_machete(codes, bits)
    if layout == "paddle" and config.group_size == WHOLE:
        scales = scales[0]
    return to_tensor(framework, stored, weight._device), to_tensor(framework, scales, weight._device)


def _check(config: QuantConfig | None, layout: str, arch: int | None) -> tuple[QuantConfig, int]:
    """The config and its bits, if the layout can hold it."""
    if layout not in _CODE_DTYPES:
        raise ValueError(f'layout must be "paddle" or "machete", got {layout!r}')
    if layout == "paddle":
        layouts.check_arch(arch)
    elif arch is not None:
        raise ValueError(f"Machete has one layout, and takes no arch; got {arch!r}")
    if config is None or config.element not in ("int4", "int8") or not config.symmetric:
        given = config and config.name + ("" if config.symmetric else " with zero points")
        raise ValueError(f"the {layout} layout holds symmetric INT4 or INT8, not {given or 'a float weight'}")
    if layout == "paddle" and config.group_size not in (WHOLE, 64, 128):
        raise ValueError(f"the paddle layout takes group_size -1, 64 or 128, not {config.group_size}")
    return config, int(config.element[-1])
