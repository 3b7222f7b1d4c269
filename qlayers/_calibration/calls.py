"""Calling a model on a user's batches, and stepping into its modules' calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from math import prod
from typing import Any

import numpy as np

from qlayers._framework.host import to_array
from qlayers._framework.protocol import Device, Framework, Module, Tensor
from qlayers._models.experts import needs_training

_DECODER_INPUTS = "decoder_input_ids", "decoder_inputs_embeds", "labels"


class Batch:
    """The arguments of one call of a model."""

    def __init__(self, framework: Framework, given: Any) -> None:
        self._framework = framework
        self.device: Device | None = None  # to move its tensors to
        self._options = dict(given) if isinstance(given, Mapping) else {}
        self._arguments = () if isinstance(given, Mapping) else given
        if not isinstance(self._arguments, tuple | list):
            self._arguments = (given,)
        self._unmasked: list[np.ndarray] = []
        self._masks = [
            to_array(framework, mask) != 0
            for name, mask in self._options.items()
            if name.endswith("attention_mask") and _is_padding_mask(framework, mask)
        ]

    def feed(self, model: Module) -> Any:
        """The model gets copies, since it may write to its inputs."""
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            self._unmasked = self._decoder_tokens()
        return model(*self._copy(self._arguments), **self._copy(self._options))

    def keep(self) -> None:
        """Takes a copy, for a loader that fills the same memory with its next batch."""
        self._arguments, self._options = self._copy(self._arguments), self._copy(self._options)

    def _copy(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._copy, value))
        if type(value) is dict:
            return {name: self._copy(item) for name, item in value.items()}
        if isinstance(value, self._framework.tensor_type):
            return self._framework.copy(value, self.device)
        with suppress(TypeError, RuntimeError):  # A lock cannot be copied, nor a tensor with a history.
            return value if callable(value) else deepcopy(value)  # such as a KV cache
        return value

    def _decoder_tokens(self) -> list[np.ndarray]:
        """A mask for a decoder that has none. The encoder's may have the same shape, and is not for it."""
        given = [self._options[name] for name in _DECODER_INPUTS if self._options.get(name) is not None]
        is_masked = "decoder_attention_mask" in self._options
        return [np.ones(tuple(tokens.shape[:2]), bool) for tokens in given[:1] if not is_masked]

    def unpadded(self, tensor: Tensor, path: str) -> np.ndarray | None:
        """Which rows of an activation at this path are no padding, if the batch's masks say that some are."""
        known = self._masks + self._unmasked * ("encoder" not in path.split("."))
        sides = tuple(tensor.shape[:-1])
        turned = (mask.T if sides == mask.T.shape != mask.shape else mask for mask in known)
        masks = [mask.ravel() for mask in turned if mask.size == prod(sides)]
        return None if not masks or (kept := np.any(masks, 0)).all() else kept


def _is_padding_mask(framework: Framework, mask: Tensor) -> bool:
    is_tensor = isinstance(mask, framework.tensor_type)
    return is_tensor and len(mask.shape) == 2 and "float" not in framework.dtype(mask)


def listed(framework: Framework, batches: Iterable[Any], name: str) -> list[Batch]:
    # Iterating over one of these would make batches of its rows, keys or letters.
    if isinstance(batches, framework.tensor_type | Mapping | str) or not hasattr(batches, "__iter__"):
        raise TypeError(
            f"{name} must be a list of batches, each a tensor, a tuple of arguments or a dict; "
            f"got a {type(batches).__name__}"
        )
    found = []
    for batch in batches:
        found.append(Batch(framework, batch))
        if not isinstance(batches, list | tuple):
            found[-1].keep()
    if not found:
        raise ValueError(f"{name} holds no batches")
    return found


@contextmanager
def evaluating(modules: Iterable[Module]) -> Iterator[None]:
    """No dropout, no running statistics that change, and no KV cache, which grows with depth."""
    with ExitStack() as undo:
        for module in modules:
            config = getattr(module, "config", None)
            for owner, name, value in (
                (module, "training", needs_training(module)),
                (config, "use_cache", False),
            ):
                if getattr(owner, name, None) is (not value):
                    setattr(owner, name, value)
                    undo.callback(setattr, owner, name, not value)
        yield


@contextmanager
def intercepting(modules: Iterable[Module], handler: Callable[..., Any]) -> Iterator[None]:
    """A call of a module becomes `handler(module, its own forward, ...)`. Its parent sees the same module."""
    before = [(module, vars(module).get("forward")) for module in modules]
    try:
        for module, _ in before:
            module.__dict__["forward"] = partial(handler, module, module.forward)
        yield
    finally:
        for module, forward in before:
            module.__dict__.pop("forward", None)
            if forward is not None:
                module.__dict__["forward"] = forward
