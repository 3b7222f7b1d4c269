"""Fits a model's layers to a user's batches in one pass, and leaves the model as it was.

Each batch goes through the model twice at once: over the float layers, and over the quantized ones as
they are made. So a layer is fitted to the inputs that it will really get, and to the outputs that it had.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from tqdm.auto import tqdm

from qlayers._calibration.calls import Batch, evaluating, intercepting
from qlayers._calibration.lockstep import Run, Stop, attributes_by_run
from qlayers._calibration.targets import Call, ExpertsTarget, LastMoments, LinearTarget, Target
from qlayers._framework.protocol import Module, Tensor
from qlayers._layers.foreign import is_split
from qlayers._layers.linear import LinearMixin
from qlayers._models.experts import Conversion
from qlayers._models.quantize import Fitted, Plan, modules_of
from qlayers._weight.quantize import spec_for


def calibrate(
    layer_type: type[LinearMixin], model: Module, batches: list[Batch], progress: bool | None, plan: Plan
) -> Fitted:
    models = layer_type._models
    modules = list(modules_of(models, model))
    for (place, *_), _ in plan.linears:
        if is_split(models, place.module(models)):
            raise ValueError(
                f"{place.path} holds one rank's share, and calibration needs whole layers. "
                "Calibrate the model on one rank and save it: its checkpoint loads at any size"
            )
    targets, twins = _targets(layer_type, plan)
    # In the order in which the model defines them, which is that of its blocks.
    places = {id(module): place for place, module in enumerate(reversed(modules))}
    targets.sort(key=lambda target: places[id(target.owner)])

    def unstacked(module: Module, forward: Any, *arguments: Any, **options: Any) -> Any:
        return twins[module].forward(*arguments, **options)

    hidden = None if progress is None else not progress
    with (
        evaluating([*modules, *twins.values()]),
        intercepting(twins, unstacked),
        attributes_by_run(models.module_type),
        tqdm(desc="Calibrating", total=len(targets), unit="layer", disable=hidden, leave=False) as bar,
    ):
        _Pass(layer_type, model, batches, targets).run(bar.update)
    if starved := ", ".join(name for target in targets for name in target.starved):
        message = f"calibration saw too few tokens for these, which are rounded to nearest: {starved}"
        warnings.warn(message, stacklevel=4)
    return {target.path: target.fitted for target in targets if target.fitted is not None}


def _targets(layer_type: type[LinearMixin], plan: Plan) -> tuple[list[Target], dict[Module, Module]]:
    """And for each module of experts that become linears, a twin that has them already, in floats."""
    models, last_moments = layer_type._models, LastMoments()
    targets: list[Target] = []
    twins = {}
    for places, spec in plan.linears:
        linears = list(dict.fromkeys(place.module(models) for place in places))
        targets.append(LinearTarget(layer_type, places[0].path, linears, spec, last_moments))
    for places, conversion in plan.experts:
        module = places[0].module(models)
        if isinstance(conversion, Conversion):
            targets.append(ExpertsTarget(module, conversion))
            continue
        twins[module] = models.unstacked(module)
        for path, expert, name in conversion.places(twins[module]):
            linear = getattr(expert, name)
            spec = spec_for(layer_type._framework, linear.weight, conversion.config, path, conversion.method)
            targets.append(LinearTarget(layer_type, path, [linear], spec, last_moments))
            targets[-1].owner = module
    return targets, twins


class _Pass:
    def __init__(
        self, layer_type: type[LinearMixin], model: Module, batches: list[Batch], targets: list[Target]
    ) -> None:
        self._model, self._batches, self._targets = model, batches, targets
        self._inside = cache(lambda module: set(modules_of(layer_type._models, module)))
        self._numbers = {id(module): number for number, one in enumerate(targets) for module in one.modules}
        self._inference = layer_type._modes.inference(
            (target.matrix, partial(self._product, target.modules[0]))
            for target in targets
            if isinstance(target, LinearTarget)
        )
        # For each batch, its run over the quantized layers and then its run over the float ones.
        self._runs = [
            Run(partial(self._feed, batch), quantized) for batch in batches for quantized in (True, False)
        ]

    def run(self, advance_bar: Callable[[int], object]) -> None:
        runs, wanting = self._runs, len(self._targets)
        modules = (module for target in self._targets for module in target.modules)
        with intercepting(modules, self._forward), self._inference():
            try:
                for run in runs if wanting else ():
                    run.advance()
                # Runs part ways where a router sends them to different experts. The earliest goes first.
                while wanting and (numbers := [run.stop.target for run in runs if run.stop]):
                    target = self._targets[number := min(numbers)]
                    was_new = not target.layers
                    if calls := self._calls_at(number):
                        target.observe(calls)
                        advance_bar(was_new)
                    del calls
                    wanting -= not target.wants_calls
                    for run in [run for run in runs if wanting and run.stop and run.stop.target == number]:
                        run.advance()
            finally:
                for run in runs:
                    run.cancel()

    def _calls_at(self, number: int) -> list[Call]:
        waiting = [run.stop.arguments if run.stop and run.stop.target == number else () for run in self._runs]
        sides = zip(self._batches, waiting[::2], waiting[1::2], strict=True)
        return [Call(batch, own, exact[0] if exact else None) for batch, own, exact in sides if own]

    def _feed(self, batch: Batch) -> None:
        with self._inference():
            batch.feed(self._model)

    def _forward(self, module: Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if (run := Run.current()) is None:
            return forward(*arguments, **options)
        in_order = inspect.signature(forward).bind(*arguments, **options).args if options else arguments
        layer = self._arrive(run, module, in_order)
        with run.unwatched():
            return (forward if layer is None else layer)(*arguments, **options)

    def _product(self, linear: Module, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """For code that multiplies by a linear's weight without calling it."""
        if (run := Run.current()) is None or (layer := self._arrive(run, linear, (x,))) is None:
            return None
        return layer._product(x, bias, None)

    def _arrive(self, run: Run, module: Module, arguments: tuple[Any, ...]) -> Module | None:
        """Waits for the other runs, then gives the quantized layer if this run is to take it."""
        number = self._numbers[id(module)]
        if (target := self._targets[number]).wants_calls:
            # Modules that have returned would keep an activation for each batch and block.
            own = run.assignments.items()
            run.assignments = {key: assign for key, assign in own if target.owner in self._inside(key[0])}
            run.wait_at(Stop(number, arguments))
        return target.layers[id(module)] if run.quantized else None
