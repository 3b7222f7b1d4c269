"""Runs a model so that each block gets its trial, on the arguments that the model gives it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from qlayers._calibration.calls import Batch, intercepting
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Module
from qlayers._fusion.trials import LEADING, random_input
from qlayers._layers.linear import LinearMixin


class Survey(ABC):
    def __init__(self, layer_type: type[LinearMixin], model: Module) -> None:
        self._layer_type, self._models, self._model = layer_type, layer_type._models, model
        self._paths: dict[Module, str] = {}
        self._waiting: dict[
            Module, list[Module]
        ] = {}  # the blocks that are yet to be tried, with their linears
        self.left: dict[str, list[str]] = defaultdict(list)
        self._visit(model, "")

    @abstractmethod
    def _consider(self, module: Module) -> None:
        """Has it wait, if it is worth a trial."""

    @abstractmethod
    def _try(self, block: Module, linears: list[Module], call: Callable[[], Any]) -> Any:
        """Gives the call's result. If that raises, the block goes on waiting."""

    @abstractmethod
    def install(self) -> None:
        """Changes the model as the trials allow."""

    def _visit(self, module: Module, path: str) -> None:
        if module not in self._paths:
            self._paths[module] = path or "the model"
            for name, child in self._models.children(module):
                self._visit(child, f"{path}.{name}" if path else name)

    def _leave(self, module: Module, reason: str) -> None:
        self.left[reason].append(self._paths[module])

    def run(self, example: Any) -> None:
        for module in self._paths:
            if type(module).forward is not self._models.module_type.forward:  # type: ignore[attr-defined]
                self._consider(module)
        if not self._waiting:
            return
        with intercepting(list(self._waiting), self._observe):
            if example is not None:
                Batch(self._layer_type._framework, example).feed(self._model)
            for guess in self._guesses() if example is None else ():
                with suppress(Exception):  # A wrong guess only proves nothing.
                    guess()
        for block in self._waiting:
            self._leave(block, "no trial reached it; give fuse an example of the model's input")

    def _guesses(self) -> Iterator[Callable[[], object]]:
        """Tokens for the model, then floats for it, and for each block that is still to be tried."""
        framework, model = self._layer_type._framework, self._model
        linears = [module for module in self._paths if isinstance(module, self._layer_type)]
        if any(isinstance(module, framework.library.nn.Embedding) for module in self._paths):
            tokens = to_tensor(
                framework, np.arange(np.prod(LEADING)).reshape(LEADING) % 2, linears[0]._device
            )
            yield partial(model, tokens)
            if self._waiting:
                yield partial(model, input_ids=tokens, decoder_input_ids=tokens)
        for block, own in [(model, linears[:1]), *self._waiting.items()]:
            if block in self._waiting or (block is model and self._waiting):
                yield partial(block, random_input(own))

    def _observe(self, block: Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        call = partial(forward, *arguments, **options)
        if (linears := self._waiting.get(block)) is None:
            return call()
        result = self._try(block, linears, call)
        del self._waiting[block]
        return result
