"""Finds the norms and residual adds around linears, and hands the products those that a trial proves."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from qlayers._framework.protocol import Module
from qlayers._fusion.blocks import Fusion, is_fused
from qlayers._fusion.deferral_trials import prove_norm, takers_of
from qlayers._fusion.deferrals import Deferrals, ProvenNorm
from qlayers._fusion.survey import Survey
from qlayers._layers.deferred import Line, Scope
from qlayers._layers.linear import LinearMixin
from qlayers._layers.mot import MoTMixin
from qlayers._layers.siblings import is_bare


class DeferralSurvey(Survey):
    """A block is a module with a norm of any kind. Its linears are its children and grandchildren."""

    def __init__(self, layer_type: type[LinearMixin], model: Module) -> None:
        super().__init__(layer_type, model)
        self._proven: dict[Module, tuple[dict[Module, ProvenNorm], list[Module]]] = {}
        self._claimed: set[Module] = set()  # A module waits for one block alone.
        self._harmless: set[Line] = set()

    def _children(self, module: Module) -> list[Module]:
        return list(dict.fromkeys(child for _, child in self._models.children(module)))

    def _linears(self, module: Module) -> list[Module]:
        """Those of its children whose whole forward is one dense product."""
        layers = (child for child in self._children(module) if isinstance(child, self._layer_type))
        return [one for one in layers if getattr(one, "tp_size", 1) == 1 and not isinstance(one, MoTMixin)]

    def _holders(self, block: Module) -> list[Module]:
        return [child for child in self._children(block) if self._linears(child)]

    def _block_linears(self, block: Module) -> list[Module]:
        return [layer for parent in (block, *self._holders(block)) for layer in self._linears(parent)]

    def _norms(self, block: Module, linears: Iterable[Module]) -> dict[Module, int]:
        """The children that hold nothing but vectors as long as some linear's input, and that length."""
        norms, widths = {}, {layer.in_features for layer in linears}
        for child in self._children(block):
            shapes = {tuple(tensor.shape) for tensor in self._models.own_tensors(child)}
            if not self._children(child) and shapes in [{(width,)} for width in widths]:
                norms[child] = shapes.pop()[0]
        return norms

    def _consider(self, module: Module) -> None:
        linears = self._block_linears(module)
        has_kernel = any(layer._weight._residual_tokens or _norm_tokens(layer) for layer in linears)
        if not (has_kernel and self._norms(module, linears)):
            return
        inside = (child for parent in (module, *self._holders(module)) for child in self._children(parent))
        if "forward" not in vars(module) and all(is_bare(self._models, child) for child in inside):
            self._waiting[module] = linears
        else:
            self._leave(module, "hooks or a replaced forward would see its norms and residuals")

    def _try(self, block: Module, linears: list[Module], call: Callable[[], Any]) -> Any:
        """Each is tried on top of those before it, so the last trial that passes is of the whole."""
        result, widths = call(), self._norms(block, linears)
        trial = partial(takers_of, self._layer_type, self._harmless, call, result)
        norms: dict[Module, ProvenNorm] = {}
        has_kernel = any(map(_norm_tokens, linears))
        for norm in filter(self._is_free, widths if has_kernel else ()):
            if not (proven := prove_norm(self._layer_type, norm)):
                self._leave(norm, "it is no RMS norm with a plain gain and an eps of its own")
            elif (takers := trial(norms | {norm: proven}, []).get(norm)) and takers.issubset(linears):
                if most_tokens := min(map(_norm_tokens, takers)):
                    norms[norm] = proven._replace(most_tokens=most_tokens)
            else:
                self._leave(norm, "its result is not just the input of quantized linears")

        added: list[Module] = []
        for parent in block, *self._holders(block):
            last = [
                layer
                for layer in self._linears(parent)
                if layer.out_features in widths.values()
                and layer._weight._residual_tokens
                and self._is_free(layer)
            ]
            for layer in last:
                added += [layer] if layer in trial(norms, [*added, layer]) else []
            if last and not set(last).intersection(added):
                self._leave(last[-1], "its result is not just added to a residual")
        if norms or added:
            self._proven[block] = norms, added
            self._claimed.update(norms, added)
        return result

    def _is_free(self, module: Module) -> bool:
        return not (module in self._claimed or vars(module).keys() & {"_fusion", "_scope"})

    def install(self) -> None:
        layer_type = self._layer_type
        for block, (norms, added) in self._proven.items():
            if not is_fused(block):
                Fusion(self._models, block, [], None).install(block)
            scope = Scope(layer_type._framework, layer_type._modes, self._harmless)
            block._fusion.deferrals = Deferrals(layer_type, scope, norms, added)
        for block in self._proven:  # now that every module has its class
            block._fusion.watch(block, self._holders(block), self._block_linears(block))


def _norm_tokens(layer: Module) -> int:
    return layer._weight._norm_tokens(layer._input_dtype)
