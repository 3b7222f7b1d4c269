"""Loads quantized weights into plain linears, which are swapped, and into `Linear`s."""

from collections import defaultdict

from qlayers._checkpoints.formats.plain import Plain
from qlayers._checkpoints.formats.stored import StoredLinear
from qlayers._checkpoints.load.context import LoadContext
from qlayers._config.config import with_scale_of
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device, Module
from qlayers._layers.linear import LinearMixin, check_bias
from qlayers._models.quantize import Place, replace_linears, swap_obstacle
from qlayers._weight.spec import NAMES, WeightSpec
from qlayers._weight.weight import QuantizedWeight, build_weight
from shared_kernels.formats import FLOAT_DTYPES

Sharers = list[tuple[Place, Module]]  # linears with one weight between them


def plan_swaps(job: LoadContext, linears: Sharers) -> list["Swap"]:
    """There is none for a weight that stays float."""
    groups = defaultdict(list)
    for place, linear in linears:
        ours = isinstance(linear, LinearMixin)
        groups[id(linear._weight) if ours else job.identity(linear.weight)].append((place, linear))
        job.linears.add(place.path)

    swaps = []
    for sharers in groups.values():
        spec, device = _describe(job, sharers[0][1])
        layers = [StoredLinear(job.checkpoint.tensors, place.path, spec.n, spec.k) for place, _ in sharers]
        stored = [layer for layer in layers if layer.is_there()]
        if any(layer.mark() for layer in stored):
            swaps.append(Swap(job, sharers, stored, spec, device))
        elif spec.config:
            problem = "is float, but the model's layer is quantized; load first, then quantize"
            raise (stored or layers)[0].error("weight", problem if stored else "is missing")
    return swaps


class Swap:
    """Nothing else refers to the float weight that it replaces, so that goes when the swap does."""

    def __init__(
        self, job: LoadContext, sharers: Sharers, stored: list[StoredLinear], spec: WeightSpec, device: Device
    ) -> None:
        first, *others = stored
        plain = job.checkpoint.read(first) if first.mark() else None
        for other in others:
            if not (plain and other.mark() and plain.same_as(job.checkpoint.read(other))):
                raise other.error(other.mark() or "weight", f"differs from {first.path}, to which it is tied")
        assert plain
        self._job, self._sharers, self._stored, self._device = job, sharers, first, device
        plain = self._named_as_held(plain)
        self._spec = spec._replace(config=plain.config, scale_layout=None)
        if not isinstance(sharers[0][1], LinearMixin):
            self._check_swappable()
        assert plain.tensors.scales is not None
        # This raises if no method serves it.
        self._spec.engine(device, plain.tensors.scales.dtype.name, plain.g_idx is not None)
        job.used.update(*(layer.taken for layer in stored))
        job.replaced.update(f"{place.path}.{name}" for place, _ in sharers for name in NAMES)

    def apply(self) -> None:
        job, (place, first) = self._job, self._sharers[0]
        plain = self._named_as_held(job.checkpoint.read(self._stored))
        arrays = plain.by_name(self._spec)
        state = {name: to_tensor(job.framework, array, self._device) for name, array in arrays.items()}
        if not isinstance(first, LinearMixin):
            replace_linears(job.layer_type, self._sharers, build_weight(self._spec, state), job.users)
            return
        if first._weight._device == self._device and _same_kind(first._weight, plain):
            first._load_weight(state, f"{place.path}.")  # in place, so that captured graphs see it
            weight = first._weight
        else:
            weight = build_weight(self._spec, state)
        for _, linear in self._sharers:
            linear._weight = weight
            linear._register_weight()

    def _named_as_held(self, plain: Plain) -> Plain:
        if isinstance(linear := self._sharers[0][1], LinearMixin):
            return plain.named_as(linear.quant_config, linear._weight._scale_dtype)
        return plain

    def _check_swappable(self) -> None:
        job, spec, stored = self._job, self._spec, self._stored
        obstacle = swap_obstacle(job.layer_type._models, self._sharers, [])
        if spec.dtype not in FLOAT_DTYPES:
            obstacle = f"its dtype is {spec.dtype}"
        if obstacle:
            reason = obstacle.partition(";")[0]  # the rest is advice for quantize_model
            raise stored.error(str(stored.mark()), f"is quantized, but its layer cannot be swapped: {reason}")
        for place, linear in self._sharers:
            if (bias := linear.bias) is not None:
                # Where it is now will do, if it is going to be beside the weight.
                device = job.framework.device(bias) if job.device_of(bias) == self._device else self._device
                check_bias(job.framework, bias, f"{place.path}.bias", spec.dtype, device, spec.n)


def _describe(job: LoadContext, linear: Module) -> tuple[WeightSpec, Device]:
    framework, weight = job.framework, linear.weight
    if isinstance(linear, LinearMixin):
        return linear._weight._spec, job.device_of(linear._weight._tensors["weight"])
    n, k = weight.shape[::-1] if framework.transposed else weight.shape
    return WeightSpec(framework, None, n, k, framework.dtype(weight)), job.device_of(weight)


def _same_kind(weight: QuantizedWeight, plain: Plain) -> bool:
    """Whether their configs differ at most in the value of a static scale."""
    old, new = weight.config, plain.config
    return with_scale_of(old, new) == new and weight._act_order == (plain.g_idx is not None)
