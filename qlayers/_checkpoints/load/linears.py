"""Loads quantized weights into float linears, which are swapped, and into `Linear`s."""

from collections import defaultdict

from qlayers._checkpoints.load.context import LoadContext, Step
from qlayers._checkpoints.load.foreign import QuantizingLoad
from qlayers._checkpoints.stored import PlainWeight, StoredLinear
from qlayers._config.config import with_scale_of
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device, Module
from qlayers._layers.foreign import float_matrix, is_split
from qlayers._layers.linear import LinearMixin, check_bias
from qlayers._models.quantize import Place, replace_linears, swap_obstacle
from qlayers._weight.spec import NAMES, WeightSpec
from qlayers._weight.weight import QuantizedWeight, build_weight
from shared_kernels.formats import FLOAT_DTYPES

TiedLinears = list[tuple[Place, Module]]  # linears with one weight between them


def plan_linears(context: LoadContext, linears: TiedLinears) -> list[Step]:
    """There is none for a weight that stays float."""
    groups = defaultdict(list)
    for place, linear in linears:
        ours = isinstance(linear, LinearMixin)
        groups[id(linear._weight) if ours else context.identity(linear.weight)].append((place, linear))
        context.linears.add(place.path)

    swaps: list[Step] = []
    for tied in groups.values():
        spec, device = _describe(context, tied[0][1])
        layers = [StoredLinear(context.checkpoint.tensors, place.path, spec.n, spec.k) for place, _ in tied]
        stored = [layer for layer in layers if layer.is_there()]
        if any(layer.marker() for layer in stored):
            swaps.append(LinearLoad(context, tied, stored, spec, device))
        elif config := context.chosen.get(tied[0][0].path):
            chosen = spec._replace(config=config)
            swaps.append(QuantizingLoad(context, tied, (stored or layers)[0].path, chosen, device))
        elif spec.config:
            problem = "is float, but the model's layer is quantized; load first, then quantize"
            raise (stored or layers)[0].error("weight", problem if stored else "is missing")
    return swaps


class LinearLoad:
    """Nothing else refers to the float weight that it replaces, so that goes when the swap does."""

    def __init__(
        self,
        context: LoadContext,
        tied: TiedLinears,
        stored: list[StoredLinear],
        spec: WeightSpec,
        device: Device,
    ) -> None:
        first, *others = stored
        plain = context.checkpoint.read(first) if first.marker() else None
        for other in others:
            if not (plain and other.marker() and plain.same_as(context.checkpoint.read(other))):
                raise other.refusal(f"differs from {first.path}, to which it is tied")
        assert plain
        self._context, self._tied, self._stored, self._device = context, tied, first, device
        plain = self._named_as_held(plain)
        self._spec = spec._replace(config=plain.config, scale_layout=plain.scale_layout)
        if not isinstance(tied[0][1], LinearMixin):
            self._check_swappable()
        assert plain.tensors.scales is not None
        # This raises if no method serves it.
        self._spec.engine(device, plain.tensors.scales.dtype.name, plain.g_idx is not None)
        context.replaced.update(f"{place.path}.{name}" for place, _ in tied for name in NAMES)

    def apply(self) -> None:
        context, (place, first) = self._context, self._tied[0]
        plain = self._named_as_held(context.checkpoint.read(self._stored))
        state = {
            name: to_tensor(context.framework, array, self._device) for name, array in plain.by_name().items()
        }
        if not isinstance(first, LinearMixin):
            replace_linears(context.layer_type, self._tied, build_weight(self._spec, state), context.users)
            return
        if first._weight._device == self._device and _same_kind(first._weight, plain):
            first._load_states({"": state}, f"{place.path}.")  # It is in place, for captured graphs.
            weight = first._weight
        else:
            weight = build_weight(self._spec, state)
        for _, linear in self._tied:
            linear._weight = weight
            linear._register_weight()

    def _named_as_held(self, plain: PlainWeight) -> PlainWeight:
        if isinstance(linear := self._tied[0][1], LinearMixin):
            return plain.named_as(linear.quant_config, linear._weight._scale_dtype)
        return plain

    def _check_swappable(self) -> None:
        context, spec, stored = self._context, self._spec, self._stored
        obstacle = swap_obstacle(context.layer_type._models, self._tied)
        if is_split(context.layer_type._models, self._tied[0][1]):
            obstacle = "it is split over several ranks"
        if spec.dtype not in FLOAT_DTYPES:
            obstacle = f"its dtype is {spec.dtype}"
        if obstacle:
            raise stored.refusal(f"is quantized, but its layer cannot be swapped: {obstacle}")
        for place, linear in self._tied:
            if (bias := linear.bias) is not None:
                # Where it is now will do, if it is going to be beside the weight.
                beside = context.device_of(bias) == self._device
                device = context.framework.device(bias) if beside else self._device
                check_bias(context.framework, bias, f"{place.path}.bias", spec.dtype, device, spec.n)


def _describe(context: LoadContext, linear: Module) -> tuple[WeightSpec, Device]:
    if isinstance(linear, LinearMixin):
        return linear._weight._spec, context.device_of(linear._weight._tensors["weight"])
    framework, weight = context.framework, float_matrix(context.layer_type._models, linear)
    n, k = weight.shape[::-1] if framework.transposed else weight.shape
    return WeightSpec(framework, None, n, k, framework.dtype(weight), context.method), context.device_of(
        weight
    )


def _same_kind(weight: QuantizedWeight, plain: PlainWeight) -> bool:
    """Whether their configs differ at most in the value of a static scale."""
    old, new = weight.config, plain.config
    lies_alike = weight._spec.scale_layout == plain.scale_layout
    return with_scale_of(old, new) == new and lies_alike and weight._act_order == (plain.g_idx is not None)
