"""Matches a model with a checkpoint, and finds every fault while the model is still untouched."""

import warnings
from collections import defaultdict, deque

from qlayers._checkpoints.load.context import LoadContext, Step
from qlayers._checkpoints.load.copies import Copy, choose_copies
from qlayers._checkpoints.load.experts import plan_experts
from qlayers._checkpoints.load.names import FusedNames, PackedModules, tensors_of, walk
from qlayers._checkpoints.load.shards import Fill
from qlayers._checkpoints.load.swaps import plan_swaps
from qlayers._framework.protocol import Module, some_of
from qlayers._layers.linear import LinearMixin
from qlayers._layers.loading import LoadingMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.lazy import Placeholders

_KV_SCALES = "k_scale", "v_scale", "kv_scale"


class Plan:
    """Each kind of layer makes steps. Whatever they leave of the state dict is copied as it is."""

    def __init__(self, job: LoadContext, model: Module, packed: PackedModules | None) -> None:
        layer_type, models = job.layer_type, job.layer_type._models
        modules = list(walk(models, model))
        paths = {place.path for place, _ in modules}
        linears, parallel = [], defaultdict(list)
        for place, module in modules:
            if isinstance(module, LoadingMixin):
                parallel[module].append(place.path)
            elif isinstance(module, (models.linear_type, layer_type)):
                linears.append((place, module))
        quantized = [
            module for _, module in linears if isinstance(module, LinearMixin) and module.quant_config
        ]
        mixtures = [module for _, module in modules if isinstance(module, MoEMixin)]
        state = tensors_of(layer_type, model, without=[*parallel, *quantized, *mixtures])

        self.steps: deque[Step] = deque([*plan_experts(job, modules), *plan_swaps(job, linears)])
        names, others = FusedNames(model, packed, paths), set(map(job.identity, state.values()))
        for layer, places in parallel.items():
            tied = not layer.quant_config and job.identity(layer._weight._tensors["weight"]) in others
            self.steps.append(Fill(job, places, layer, names, tied))

        differ = job.framework.transposed != job.checkpoint.transposed
        transposed = {f"{place.path}.weight" for place, _ in linears if differ}
        self.tensors = [tensor for name, tensor in state.items() if name not in job.replaced]
        copies = [Copy(name, t, name in transposed) for name, t in state.items() if name not in job.replaced]
        self.copies = choose_copies(job, copies)
        self.placeholders = Placeholders(layer_type, job.lazy, model, self.tensors, job.replaced)
        _check_unused(job, paths)


def _check_unused(job: LoadContext, modules: set[str]) -> None:
    """A part that the model lacks is worth a warning. One that changes a part it has is an error."""
    tensors, unused = job.checkpoint.tensors, []
    for name in sorted(tensors.entries.keys() - job.used):
        owner, _, last = name.rpartition(".")
        if owner in job.linears and last == "bias" and not tensors.read(name).any():
            continue  # AutoGPTQ gave every layer a bias
        if last in _KV_SCALES:
            raise tensors.error(name, "is for a quantized KV cache, which is not supported")
        if owner in job.linears or (owner in modules and "scale" in last):
            raise tensors.error(name, "has no place in the model, and dropping it would change results")
        unused.append(name)
    if unused:
        warnings.warn(f"{tensors.listing}: the model has no place for {some_of(unused)}", stacklevel=5)
