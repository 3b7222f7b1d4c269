"""What a trial can prove of a norm, and of what a block does with results that wait."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Framework, Module
from qlayers._fusion.deferrals import Deferrals, ProvenNorm
from qlayers._fusion.trials import LEADING, gives_again, values_of
from qlayers._layers.deferred import Deferred, Line, Scope
from qlayers._layers.linear import LinearMixin
from shared_kernels.formats import FLOAT_DTYPES

_OTHER_EPS = 0.375


def prove_norm(layer_type: type[LinearMixin], norm: Module) -> ProvenNorm | None:
    """Its own gain may be all ones or zeros, and its eps too small to show. So a twin gets others."""
    framework, gains = layer_type._framework, [name for name, p in norm._parameters.items() if p is not None]
    if not (len(gains) == len(list(layer_type._models.own_tensors(norm))) == 1):
        return None
    if (dtype := framework.dtype(norm._parameters[gains[0]])) not in FLOAT_DTYPES:
        return None
    for name, value in vars(norm).items():
        if type(value) is float:
            is_rms = partial(_is_rms_norm, framework, norm, proven := ProvenNorm(gains[0], name, dtype))
            if is_rms("float32", _OTHER_EPS) and is_rms("float32", value) and is_rms(dtype, value):
                return proven
    return None


def _is_rms_norm(framework: Framework, norm: Module, claim: ProvenNorm, dtype: str, eps: float) -> bool:
    own, rng = norm._parameters[claim.gain], np.random.default_rng(0)
    device, width = framework.device(own), own.shape[0]
    # Rows have many sizes, a mean and an outlier, so that centring or a clamp would show.
    rows = rng.standard_normal((*LEADING, width)) + 0.5
    rows[..., 0] = 40
    rows *= np.logspace(-3, 3, np.prod(LEADING)).reshape(*LEADING, 1)
    x, gain = (one.astype(np.float32).astype(dtype) for one in (rows, 4 * rng.standard_normal(width)))

    twin, given = object.__new__(type(norm)), to_tensor(framework, x, device)
    parameters = {claim.gain: framework.parameter(to_tensor(framework, gain, device))}
    vars(twin).update(vars(norm) | {"_parameters": norm._parameters | parameters, claim.eps: eps})
    try:
        result = type(norm).forward(twin, given)
        found, wide = values_of(framework, result), x.astype(np.float64)
    except Exception:
        return False
    expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + eps) * gain.astype(np.float64)
    bound = 1e-5 * abs(expected) if dtype == "float32" else 0.02 * abs(expected) + 1e-4
    is_alike = found.shape == x.shape and framework.dtype(result) == dtype
    return (
        is_alike
        and (abs(found - expected) <= bound).all()
        and np.array_equal(values_of(framework, given), wide)
    )


class _TrialScope(Scope):
    """It lets any number of tokens wait, and notes what becomes of them."""

    def __init__(self, layer_type: type[LinearMixin]) -> None:
        super().__init__(layer_type._framework, layer_type._modes, set())
        self.misled: set[Line] = set()
        self.takers: dict[Module, set[Module | None]] = defaultdict(set)
        self.made: list[weakref.ref[Deferred]] = []
        self._inputs: dict[int, bytes] = {}
        self._compiled_callers = self.modes.compiled_callers()

    def _are_few(self, x: Any, most_tokens: int) -> bool:
        return True

    def _note_misled(self, lines: list[Line]) -> None:
        self.misled.update(lines)

    def held(self, operand: Any) -> Any:
        """A copy would hide a change, which another mode would then refuse."""
        return operand.detach()

    def note_made(self, deferred: Deferred) -> None:
        self.made.append(weakref.ref(deferred))
        self._inputs[id(deferred)] = self._input_of(deferred)

    def note_use(self, deferred: Deferred, taker: Module | None) -> None:
        is_intact = self._inputs[id(deferred)] == self._input_of(deferred)
        is_eager = self.modes.compiled_callers() == self._compiled_callers  # A graph cannot check versions.
        self.takers[deferred._step.module].add(taker if is_intact and is_eager else None)

    def _input_of(self, deferred: Deferred) -> bytes:
        return values_of(self.framework, deferred._step.x).tobytes()


def takers_of(
    layer_type: type[LinearMixin],
    harmless: set[Line],
    call: Callable[[], Any],
    result: Any,
    norms: Mapping[Module, ProvenNorm],
    linears: Sequence[Module],
) -> Mapping[Module, set[Any]]:
    """For each of these modules, the layers whose products take its step in.

    Empty unless the call gives its result again, and has no other use for what waits: it may not compute
    with it, return it, keep it, or change its input in the meantime. Lines that ask for its type then
    join the `harmless`.
    """
    scope = _TrialScope(layer_type)
    deferrals = Deferrals(layer_type, scope, norms, linears)
    try:
        is_same = gives_again(layer_type._framework, partial(scope.run, call), result)
    finally:
        deferrals.remove()
    has_other_use = any(None in takers for takers in scope.takers.values()) or any(
        made() is not None for made in scope.made
    )
    if has_other_use or not is_same:
        return {}
    harmless |= scope.misled
    return dict(scope.takers)
