"""The norms and linears of a block whose results wait, for a product to take the norm or a residual in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from qlayers._framework.protocol import Module
from qlayers._fusion.overrides import Override
from qlayers._layers.deferred import PendingNorm, Scope
from qlayers._layers.linear import LinearMixin


class ProvenNorm(NamedTuple):
    """A module that computes an RMS norm, with the parameter and the attribute of these names."""

    gain: str
    eps: str
    dtype: str
    most_tokens: int = 1  # that the products after it take a norm for


class _NormOverride(Override):
    """The gain and eps are read at each call. Any other change ends the waiting."""

    def __init__(
        self, layer_type: type[LinearMixin], scope: Scope, proven: ProvenNorm, gain_type: type
    ) -> None:
        super().__init__(layer_type._models)
        self._deferred_type, self._scope, self._proven = layer_type._deferred_type, scope, proven
        self._gain_type = gain_type  # FSDP and others put a subclass in its place.

    def note(self, name: str, value: Any) -> None:
        if name not in (self._proven.gain, self._proven.eps):
            super().note(name, value)

    def run(self, module: Module, forward: Callable[..., Any], arguments: Any, options: Any) -> Any:
        scope, proven, framework = self._scope, self._proven, self._scope.framework
        x = arguments[0] if len(arguments) == 1 and not options else None
        gain, eps = module._parameters.get(proven.gain), getattr(module, proven.eps, None)
        if (
            isinstance(x, framework.tensor_type)
            and type(gain) is self._gain_type
            and isinstance(eps, float)
            and not self._is_changed
            and forward is self._tried_forward
            and scope.takes(x, gain, proven.most_tokens)
            and framework.dtype(x) == framework.dtype(gain) == proven.dtype
        ):
            return self._deferred_type(scope, PendingNorm(scope.held(x), scope.held(gain), eps, module))
        return forward(module, *arguments, **options)


class Deferrals:
    """Made, it changes the norms and linears. Their results wait only inside `scope.run`."""

    def __init__(
        self,
        layer_type: type[LinearMixin],
        scope: Scope,
        norms: Mapping[Module, ProvenNorm],
        linears: Sequence[Module],
    ) -> None:
        self.scope, self._norms, self._linears = scope, list(norms), list(linears)
        for norm, proven in norms.items():
            _NormOverride(layer_type, scope, proven, type(norm._parameters[proven.gain])).install(norm)
        for layer in linears:
            layer.__dict__["_scope"] = scope

    def remove(self) -> None:
        for norm in self._norms:
            norm._fusion.remove(norm)
        for layer in self._linears:
            del layer.__dict__["_scope"]
