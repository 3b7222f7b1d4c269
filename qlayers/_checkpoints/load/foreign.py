"""Steps for a framework's own float modules: unstacking experts, and quantizing linears as they load."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from qlayers._checkpoints.experts import DOWN, GATE_UP
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._checkpoints.load.context import LoadContext
from qlayers._checkpoints.stored import FLOATS, StoredLinear
from qlayers._checkpoints.walk import walk
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device, Module
from qlayers._layers.foreign import described, is_float_linear
from qlayers._models.experts import WEIGHTS, Layout, holds_fused_experts, layout_of, stacked_names
from qlayers._models.quantize import Place, replace_linears
from qlayers._weight.quantize import quantize
from qlayers._weight.spec import WeightSpec


@contextmanager
def experts_unstacked(context: LoadContext, model: Module) -> Iterator[None]:
    """Those that the files hold one by one, and no `FusedMoE` can run. A refusal puts them back."""
    models, tensors, stacked = context.layer_type._models, context.checkpoint.tensors, []
    owners: dict[str, list[str]] = defaultdict(list)
    for name in tensors.entries:
        owners[name.rpartition(".")[0]].append(name)
    for place, module in list(walk(models, model)):
        if not (own := stacked_names(models, module) if holds_fused_experts(models, module) else ()):
            continue
        if isinstance(layout := layout_of(context.framework, models, module), str):
            parts = {name: [name] for name in own if f"{place.path}.0.{name}" in owners}
        else:
            parts = _unlike_parts(tensors, owners, place.path, layout)
        if parts:
            models.replace(place.parent, place.name, twin := models.unstacked(module, parts))
            stacked.append((place, module))
            _part_from_stacks(context, twin, place.path)
    try:
        yield
    except BaseException:
        for place, module in stacked:
            models.replace(place.parent, place.name, module)
        raise


def _part_from_stacks(context: LoadContext, twin: Module, path: str) -> None:
    """An expert that stays float gets memory of its own, or it would keep all of the stack."""
    for place, linear in walk(context.layer_type._models, twin):
        stored = StoredLinear(context.checkpoint.tensors, f"{path}.{place.path}")
        if is_float_linear(context.layer_type._models, linear) and not stored.marker():
            linear.weight.data = context.framework.copy(linear.weight)


def _unlike_parts(
    tensors: Tensors, owners: dict[str, list[str]], path: str, layout: Layout
) -> dict[str, list[str]]:
    """By stack, the names of an expert's linears, if they have act-order or differ in their schemes."""
    parts = {
        stack: way
        for stack, ways in zip(WEIGHTS, (GATE_UP, DOWN), strict=True)
        for way in ways
        if f"{path}.0.{way[0]}" in owners
    }
    if len(parts) < len(WEIGHTS) or layout.interleaved or layout.has_bias:
        return {}
    for way in parts.values():
        layers = [owners.get(f"{path}.{e}.{part}", []) for e in range(layout.num_experts) for part in way]
        kinds = {
            tuple(sorted((name.rpartition(".")[2], tensors.entries[name].shape) for name in names))
            for names in layers
        }
        orders = (tensors.read(name).ravel() for names in layers for name in names if name.endswith("g_idx"))
        if len(kinds) > 1 or any((order[1:] < order[:-1]).any() for order in orders):
            return parts
    return {}


class QuantizingLoad:
    """Reads one float weight, and swaps its linears for layers that hold it quantized."""

    def __init__(
        self,
        context: LoadContext,
        tied: list[tuple[Place, Module]],
        path: str,
        spec: WeightSpec,
        device: Device,
    ) -> None:
        self._context, self._tied, self._spec, self._device = context, tied, spec, device
        row = described(context.layer_type._models, tied[0][1])
        transposed = context.checkpoint.transposed != bool(row and row.transposed)
        self._name, self._turned = f"{path}.weight", transposed != context.framework.transposed
        context.checkpoint.tensors.check(
            self._name, FLOATS, (spec.k, spec.n) if transposed else (spec.n, spec.k)
        )
        spec.engine(device, spec.dtype)  # This raises if no method serves it.
        context.replaced.update(f"{place.path}.weight" for place, _ in tied)

    def apply(self) -> None:
        context, spec = self._context, self._spec
        values = context.checkpoint.tensors.read(self._name).astype(spec.dtype, copy=False)
        floats = to_tensor(context.framework, values.T if self._turned else values, self._device)
        weight = quantize(context.framework, floats, spec.config, self._name, spec.forced)
        replace_linears(context.layer_type, self._tied, weight, context.users)
