"""From a float matrix to a `QuantizedWeight`, rounded to nearest."""

from qlayers._config.config import ConfigLike, get_config
from qlayers._framework.host import with_memory
from qlayers._framework.protocol import Framework, Tensor, check_tensor, filled
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import QuantizedWeight, build_weight
from shared_kernels.formats import FLOAT_DTYPES


def spec_for(
    framework: Framework, weight: Tensor, config: ConfigLike | None, name: str, forced: str | None = None
) -> WeightSpec:
    """Raises if this float weight cannot be quantized."""
    config = get_config(config)
    check_tensor(framework, weight, name, FLOAT_DTYPES)
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise ValueError(f"{name} must be a matrix with no empty side, got shape {list(weight.shape)}")
    n, k = weight.shape[::-1] if framework.transposed else weight.shape
    spec = WeightSpec(framework, config, n, k, framework.dtype(weight), forced)
    if config:
        spec.engine(framework.device(weight), spec.dtype)
        if not framework.all_finite(weight):
            raise ValueError(f"{name} holds NaN or inf, so it cannot be quantized")
    return spec


def quantize(
    framework: Framework, weight: Tensor, config: ConfigLike | None, name: str, forced: str | None = None
) -> QuantizedWeight[Tensor]:
    weight = with_memory(weight)
    return quantize_by(spec_for(framework, weight, config, name, forced), weight)


def quantize_by(spec: WeightSpec, weight: Tensor) -> QuantizedWeight[Tensor]:
    """For a weight that `spec_for` has passed."""
    framework, device = spec.framework, spec.framework.device(weight)
    if spec.config is None:
        return build_weight(spec, {"weight": framework.copy(weight)})
    state = spec.by_name(spec.engine(device, spec.dtype).quantize(weight, transposed=framework.transposed))
    if spec.config.input_scale is not None:
        state["input_scale"] = filled(framework, (1,), spec.config.input_scale, "float32", device)
    return build_weight(spec, state)
