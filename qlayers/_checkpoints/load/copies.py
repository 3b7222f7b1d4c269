"""Loads the tensors that no layer of ours takes: norms, embeddings, routers and float linears."""

from collections import defaultdict
from math import prod
from typing import Any, NamedTuple

import numpy as np

from qlayers._checkpoints.checkpoint import Decoded
from qlayers._checkpoints.files.tensors import Region
from qlayers._checkpoints.load.context import LoadContext, write_bands
from qlayers._checkpoints.stored import FLOATS, StoredLinear
from qlayers._framework.protocol import Module, Tensor


class _Copy(NamedTuple):
    name: str
    target: Tensor
    source: Region | Decoded


class Copies:
    """Writers keep one name of a tied tensor, or all of them."""

    def __init__(
        self, context: LoadContext, modules: dict[str, Module], state: dict[str, Tensor], transposed: set[str]
    ) -> None:
        """`modules` has the model itself under "". The `transposed` tensors are stored turned."""
        self._context, self._model, self._transposed = context, modules[""], transposed
        self._copies: list[_Copy] = []
        self._untied: list[tuple[Module, _Copy]] = []
        tensors, groups = context.checkpoint.tensors, defaultdict(list)
        for name, tensor in state.items():
            groups[context.identity(tensor), prod(tensor.shape)].append(name)
        for names in groups.values():
            stored = [name for name in names if name in tensors or self._is_quantized(name, state[name])]
            first, *others = (
                _Copy(name, state[name], self._source(name, state[name], modules))
                for name in stored or names[:1]
            )
            self._copies.append(first)
            for other in others:
                pairs = zip(first.source.bands(), other.source.bands(), strict=True)
                if all(np.array_equal(one, another) for (_, one), (_, another) in pairs):
                    continue
                # Fine-tuning and quantizing part a head from its embedding, and leave the config as it was.
                if not getattr(getattr(self._model, "config", None), "tie_word_embeddings", False):
                    raise tensors.error(other.name, f"differs from {first.name}, to which it is tied")
                self._untied.append((modules[other.name.rpartition(".")[0]], other))

    def apply(self, made: dict[int, Any]) -> None:
        """`made` has, by id, what has taken the place of each tensor that had no memory."""
        framework = self._context.framework
        for name, target, source in self._copies:
            self._write(name, made.get(id(target), target), source)
        for module, (name, shared, source) in self._untied:
            memory = framework.empty(
                tuple(shared.shape), framework.dtype(shared), self._context.device_of(shared)
            )
            self._write(name, memory, source)
            parameter = module._parameters[name.rpartition(".")[2]] = framework.parameter(memory)
            parameter.requires_grad = shared.requires_grad
            getattr(self._model, "all_tied_weights_keys", {}).pop(name, None)

    def _is_quantized(self, name: str, target: Tensor) -> bool:
        path, _, own = name.rpartition(".")
        is_matrix = own == "weight" and target.ndim == 2 and self._context.framework.dtype(target) in FLOATS
        return is_matrix and bool(StoredLinear(self._context.checkpoint.tensors, path).marker())

    def _source(self, name: str, target: Tensor, modules: dict[str, Module]) -> Region | Decoded:
        checkpoint, dtype = self._context.checkpoint, self._context.framework.dtype(target)
        shape = tuple(target.shape)[:: -1 if name in self._transposed else 1]
        if not self._is_quantized(name, target):
            checkpoint.tensors.check(name, FLOATS if dtype in FLOATS else (dtype,), shape)
            return checkpoint.tensors.whole(name)
        layer = StoredLinear(checkpoint.tensors, path := name.rpartition(".")[0], *shape)
        layer.class_name = type(modules.get(path)).__name__
        for _, band in (decoded := Decoded(checkpoint, layer)).bands():
            with np.errstate(over="ignore"):
                if not np.isfinite(band.astype(dtype)).all():
                    raise layer.refusal(f"stands for values beyond {dtype}")
        checkpoint.decoded.append(path)
        self._context.linears.add(path)
        return decoded

    def _write(self, name: str, target: Tensor, source: Region | Decoded) -> None:
        target = target.detach()
        write_bands(
            self._context.framework, source, target if target.ndim else target[None], name in self._transposed
        )
