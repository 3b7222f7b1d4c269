"""Steps for a framework's own float modules: unstacking experts, and quantizing linears as they load."""

from collections.abc import Iterator
from contextlib import contextmanager

from qlayers._checkpoints.load.context import LoadContext
from qlayers._checkpoints.stored import FLOATS
from qlayers._checkpoints.walk import walk
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device, Module
from qlayers._layers.foreign import described
from qlayers._models.experts import holds_fused_experts, layout_of, stacked_names
from qlayers._models.quantize import Place, replace_linears
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import quantize


@contextmanager
def experts_unstacked(context: LoadContext, model: Module) -> Iterator[None]:
    """Those that the files hold one by one, and no `FusedMoE` can run. A refusal puts them back."""
    models, names, stacked = context.layer_type._models, context.checkpoint.tensors.entries, []
    owners = {name.rpartition(".")[0] for name in names}
    for place, module in list(walk(models, model)):
        own = stacked_names(models, module) if holds_fused_experts(models, module) else ()
        is_apart = any(f"{place.path}.0.{name}" in owners for name in own)
        if is_apart and isinstance(layout_of(context.framework, models, module), str):
            models.replace(place.parent, place.name, models.unstacked(module))
            stacked.append((place, module))
    try:
        yield
    except BaseException:
        for place, module in stacked:
            models.replace(place.parent, place.name, module)
        raise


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
