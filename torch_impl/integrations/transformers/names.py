"""Between the names in a model's files and its own, by transformers' table of conversions."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from qlayers._checkpoints.checkpoint import Checkpoint, quantized_paths, read_layer
from qlayers._checkpoints.experts import MATRICES
from qlayers._checkpoints.stored import dequantize
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.experts import WEIGHTS, holds_fused_experts
from torch_impl.inference import forked_random
from torch_impl.integrations.unstacked import is_unstacked
from torch_impl.layers import Linear


class TransformersNames:
    def __init__(self, model: Any) -> None:
        self.joined: Mapping[str, Any] = {}
        self.turned: Collection[str] = ()
        self._model, rules = model, get_model_conversion_mapping(model)
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings: Any = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        # Legacy spellings and optional prefixes are read, but never written.
        current = get_model_conversion_mapping(model, add_legacy=False)
        self._reversed: Any = [
            rule.reverse_transform() for rule in current[::-1] if type(rule) is WeightRenaming
        ]
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._experts = {
            path
            for path, module in self._modules.items()
            if isinstance(module, MoEMixin) or holds_fused_experts(Linear._models, module)
        }

    @property
    def stand_ins(self) -> Collection[str]:
        """For `Conv1D`s, whose `nf` they keep, and for the matrices of stacked experts."""
        return [
            path
            for path, module in self._modules.items()
            if isinstance(module, Linear)
            and (hasattr(module, "nf") or is_unstacked(self._modules.get(path.rsplit(".", 2)[0])))
        ]

    def adopt(self, checkpoint: Checkpoint, state: Container[str]) -> None:
        """Gives the stored tensors the model's names and forms, and adds those that files leave out."""
        self._rename(checkpoint, state)
        if computed := list(self._never_saved(checkpoint.tensors.entries)):
            checkpoint.tensors.entries |= checkpoint.tensors.spill(computed)

    def _never_saved(self, stored: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Frozen tables that the model computes, such as Marian's sinusoids."""
        for name in self._model._keys_to_ignore_on_save or ():
            path, _, own = name.rpartition(".")
            if name not in stored and (module := self._modules.get(path)) and own in module._parameters:
                with forked_random():
                    first, second = (self._initialized(module, fill)._parameters[own] for fill in (0, 1))
                if torch.equal(first, second):  # Otherwise it is random, or is not set at all.
                    yield name, to_array(Linear._framework, first)

    def _initialized(self, module: Any, fill: float) -> Any:
        twin = deepcopy(module).to_empty(device="cpu")
        with torch.no_grad(), torch.device("cpu"):
            for parameter in twin.parameters():
                vars(parameter.fill_(fill)).pop("_is_hf_initialized", None)
            self._model._init_weights(twin)
        return twin

    def _rename(self, checkpoint: Checkpoint, state: Container[str]) -> None:
        tensors, quantized = checkpoint.tensors, set(quantized_paths(checkpoint.tensors))
        coded = {name for name in tensors.entries if _path(name) in quantized and not name.endswith(".bias")}
        if checkpoint.renamed or all(self._has_place(name, name in coded, state) for name in tensors.entries):
            return
        names: dict[str, str] = {}
        conversions: dict[str, Any] = {}
        for name in sorted(tensors.entries, key=dot_natural_key):
            # The table knows only float weights, so codes and scales go where their weight would.
            weight = f"{_path(name)}.weight" if name in coded else name
            renamed = rename_source_key(weight, self._renamings, [])[0]
            options = [
                *self._with_prefixes(_beside(renamed, name) if name in coded else renamed),
                *self._with_prefixes(name),
            ]
            new = next((option for option in options if self._has_place(option, name in coded, state)), None)
            converted, pattern = rename_source_key(renamed, [], self._converters)
            target = next((option for option in self._with_prefixes(converted) if option in state), None)
            if pattern and target and not (new and _path(target) in self._experts):
                rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
                conversions.setdefault(target, (rule, {}))[1][weight] = pattern
            elif (earlier := names.setdefault(new or options[0], name)) != name:
                raise tensors.error(name, f"and {earlier} are both the model's {new or options[0]}")
        made = tensors.spill(self._converted(checkpoint, conversions, quantized))
        tensors.entries = {new: tensors.entries[name] for new, name in names.items()} | made
        tensors.used.clear()
        checkpoint.renamed = True

    def published(self, name: str) -> str:
        """The name that transformers itself would save a tensor under, where it reads that back."""
        stored = rename_source_key(name, self._reversed, [])[0]
        return stored if rename_source_key(stored, self._renamings, [])[0] == name else name

    def sources(self, stored: Iterable[str]) -> dict[str, str | None]:
        """For each linear, which of these layers of its files it is, or is cut from."""
        found: dict[str, str | None] = {
            path: None for path, module in self._modules.items() if isinstance(module, torch.nn.Linear)
        }
        for path in sorted(stored, key=dot_natural_key):  # Some rules go by the names that came before.
            name, pattern = rename_source_key(f"{path}.weight", self._renamings, self._converters)
            rules = (rule.target_patterns for rule in self._converters if pattern in rule.source_patterns)
            first, *others = next(rules, [""])
            names = name, *(name.replace(first, other) for other in others)
            options = {_path(option) for one in names for option in self._with_prefixes(one)}
            found |= dict.fromkeys(
                options & found.keys() or set(self._with_prefixes(path)) & found.keys(), path
            )
        return found

    def expert_names(self, path: str) -> list[str] | None:
        """Those of gate, up and down, if transformers' loader can take these experts one by one."""
        for way in (["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]):
            targets = [rename_source_key(f"{path}.0.{name}.weight", [], self._converters)[0] for name in way]
            if targets == [f"{path}.{name}" for name in (WEIGHTS[0], *WEIGHTS)]:
                return way
        return None

    def _with_prefixes(self, name: str) -> list[str]:
        """A base model's files open in a model with a head, and the other way round."""
        prefix = f"{self._model.base_model_prefix}."
        return [name, name.removeprefix(prefix), prefix + name]

    def _has_place(self, name: str, coded: bool, state: Container[str]) -> bool:
        path, _, last = name.rpartition(".")
        owner, *expert = path.rsplit(".", 2)
        in_experts = (path in self._experts and last.startswith(WEIGHTS)) or (
            owner in self._experts and bool(expert) and expert[-1] in MATRICES
        )
        return name in state or in_experts or (coded and path in self._modules)

    def _converted(
        self, checkpoint: Checkpoint, conversions: dict[str, Any], quantized: set[str]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Conversions cut, join and permute floats, so a quantized weight is decoded for them."""

        def read(name: str) -> Any:
            if name.endswith(".weight") and _path(name) in quantized:
                checkpoint.decoded.append(_path(name))
                values = dequantize(*read_layer(checkpoint, _path(name)))
            else:
                values = checkpoint.tensors.read(name)
            return to_tensor(Linear._framework, values, Device("cpu")).reshape(values.shape)

        for target, (rule, sources) in conversions.items():
            converter = deepcopy(rule)
            for name, pattern in sources.items():
                converter.add_tensor(target, name, pattern, partial(read, name))
            try:
                results = converter.convert(target, model=self._model, config=self._model.config)
            except (RuntimeError, LookupError) as error:
                raise checkpoint.tensors.error(name, f"cannot be converted to {target}: {error}") from error
            for name, result in results.items():
                yield name, to_array(Linear._framework, result[0] if isinstance(result, list) else result)


def _path(name: str) -> str:
    return name.rpartition(".")[0]


def _beside(weight: str, stored: str) -> str:
    """The name for one of a quantized layer's tensors, given its weight's."""
    last = stored.rpartition(".")[2]
    return (
        weight.removesuffix("weight") + last
        if weight.endswith(".weight")
        else weight + last.removeprefix("weight")
    )
