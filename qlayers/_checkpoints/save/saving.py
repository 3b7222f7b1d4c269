"""Gathers a model's tensors and config, and chooses the format that holds them exactly."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from qlayers._checkpoints.files.commit import commit
from qlayers._checkpoints.files.folder import read_config
from qlayers._checkpoints.formats import compressed_tensors_writer, native
from qlayers._checkpoints.formats.expert_origins import MIXTRAL_BLOCK
from qlayers._checkpoints.formats.native import Layer
from qlayers._checkpoints.load.names import FusedNames, PackedModules, check_model, tensors_of, walk
from qlayers._checkpoints.save import expert_parts, parts
from qlayers._framework.host import to_array
from qlayers._framework.protocol import Framework, Lazy, Module, Tensor
from qlayers._layers.linear import LinearMixin
from qlayers._layers.loading import LoadingMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._weight.spec import NAMES, WeightSpec
from qlayers._weight.stamp import STAMP
from shared_kernels.formats import FLOAT_DTYPES

_STALE_KEYS = "quantization_config", "compression_config", "qlayers"


def save_checkpoint(
    layer_type: type[LinearMixin],
    lazy: Lazy,
    model: Module,
    target: str | os.PathLike[str],
    packed: PackedModules | None,
) -> None:
    check_model(layer_type, model, "saved")
    folder = Path(target).expanduser()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; give the checkpoint's folder")
    commit(folder, *gather(layer_type, lazy, model, folder, packed))


def gather(
    layer_type: type[LinearMixin],
    lazy: Lazy,
    model: Module,
    folder: Path,
    packed: PackedModules | None,
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors that a checkpoint in `folder` would get."""
    framework, models = layer_type._framework, layer_type._models
    config = _without_quantization(_own_config(framework, model) or read_config(folder))
    modules = {place.path: module for place, module in walk(models, model)}
    linears = {path: m for path, m in modules.items() if isinstance(m, (models.linear_type, layer_type))}
    parallel: dict[str, Module] = {
        path: linears.pop(path) for path, m in modules.items() if isinstance(m, LoadingMixin)
    }
    for path, layer in parallel.items():
        parts.check_whole(path, layer)
    mixtures = {m: path for path, m in reversed(modules.items()) if isinstance(m, MoEMixin)}  # by first name
    for mixture, path in mixtures.items():
        expert_parts.check_whole(path, mixture)
    state = tensors_of(layer_type, model, without=mixtures)
    if hollow := [name for name, tensor in state.items() if lazy.lacks_memory(tensor)]:
        raise ValueError(f"{hollow[0]} has no memory to save; load the model first")
    quantized = {path: linear for path, linear in linears.items() if _is_quantized(linear)}
    floats = [path for path in linears if path not in quantized]

    layers, arrays = _take_layers(framework, quantized, state), {}
    tied = len(layers) < len(quantized)  # which compressed-tensors has no way to say
    names = FusedNames(model, packed, modules)
    mixtral = bool(mixtures) and config.get("model_type") == "mixtral"
    experts = (expert_parts.split(path, mixture, mixtral) for mixture, path in reversed(mixtures.items()))
    for path, spec, held in chain(_take_parts(framework, parallel, names, state), *experts):
        if "bias" in held:
            arrays[f"{path}.bias"] = held.pop("bias")
        if spec.config:
            layers[path] = Layer(spec.config, len(held["weight"]), spec.k, held)
        else:
            arrays[f"{path}.weight"] = held["weight"]
            floats.append(path)
    arrays |= _other_arrays(layer_type, state, {f"{path}.weight" for path in floats})
    if mixtral:
        layers = {_mixtral_name(path): layer for path, layer in layers.items()}
        arrays = {_mixtral_name(name): array for name, array in arrays.items()}
    # Only a config with a model type lets transformers open the folder.
    misread = "model_type" in config and expert_parts.transformers_misreads(models, model, mixtures, layers)
    options, write = choose_format(layers, floats, tied or misread)
    if layers:
        config["quantization_config"] = options
    for path in list(layers):
        arrays |= {f"{path}.{name}": array for name, array in write(layers.pop(path)).items()}
    return config, arrays


def choose_format(
    layers: Mapping[str, Layer], float_linears: list[str], own: bool = False
) -> tuple[dict[str, Any], Callable[[Layer], dict[str, np.ndarray]]]:
    """The `quantization_config`, and what gives a layer's tensors in that format."""
    if not own and all(map(compressed_tensors_writer.expresses, layers.values())):
        return compressed_tensors_writer.options(layers, float_linears), compressed_tensors_writer.tensors
    return native.options(layers), native.tensors


def _mixtral_name(name: str) -> str:
    return name.replace(".mlp.", f".{MIXTRAL_BLOCK}.")


def _is_quantized(module: Module) -> bool:
    return isinstance(module, LinearMixin) and module.quant_config is not None


def _take_layers(
    framework: Framework, quantized: dict[str, Module], state: dict[str, Tensor]
) -> dict[str, Layer]:
    """Takes their weights out of `state`. A shared weight keeps its first name."""
    layers, seen = {}, set()
    for path, linear in quantized.items():
        held = _pop_weight(state, path)
        if id(linear._weight) not in seen:
            seen.add(id(linear._weight))
            arrays = {name: to_array(framework, tensor) for name, tensor in held.items()}
            layers[path] = Layer(linear.quant_config, linear.out_features, linear.in_features, arrays)
    return layers


def _take_parts(
    framework: Framework, parallel: dict[str, Module], names: FusedNames, state: dict[str, Tensor]
) -> Iterator[tuple[str, WeightSpec, dict[str, np.ndarray]]]:
    """Takes their weights and biases out of `state`. A layer with two names keeps the first."""
    seen = set()
    for path, layer in parallel.items():
        held = {name: to_array(framework, t) for name, t in _pop_weight(state, path, "bias").items()}
        if framework.transposed and not layer.quant_config:
            held["weight"] = held["weight"].T
        if id(layer) not in seen:
            seen.add(id(layer))
            yield from (
                (part, layer._weight._spec, band)
                for part, band in parts.split(path, layer, names, held).items()
            )


def _pop_weight(state: dict[str, Tensor], path: str, *also: str) -> dict[str, Tensor]:
    state.pop(f"{path}.{STAMP}", None)
    held = {name: state.pop(key) for name in (*NAMES, *also) if (key := f"{path}.{name}") in state}
    if "weight" not in held:
        raise ValueError(f"{path} cannot be saved, as the model's state dict has no {path}.weight")
    return held


def _other_arrays(
    layer_type: type[LinearMixin], state: dict[str, Tensor], linear_weights: set[str]
) -> dict[str, np.ndarray]:
    """A tied tensor keeps one name: the embedding's rather than the head's, as transformers expects."""
    framework, arrays = layer_type._framework, {}
    at_address: dict[int, list[np.ndarray]] = defaultdict(list)
    for name in sorted(state, key=linear_weights.__contains__):
        array = to_array(framework, state[name])
        array = array.T if framework.transposed and name in linear_weights else array
        earlier = at_address[layer_type._models.address(state[name])]
        if not array.size or not any(_same(array, other) or _same(array.T, other) for other in earlier):
            earlier.append(array)
            arrays[name] = array
    return arrays


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return (first.dtype, first.shape) == (second.dtype, second.shape) and first.tobytes() == second.tobytes()


def _own_config(framework: Framework, model: Module) -> dict[str, Any] | None:
    """That of a transformers model, brought up to date with what was done to the model."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return None
    config = json.loads(model.config.to_json_string())
    config["architectures"] = config.get("architectures") or [type(model).__name__]
    if hasattr(model, "dtype") and (dtype := framework.dtype_name(model.dtype)) in FLOAT_DTYPES:
        config["dtype"] = dtype
    if hasattr(model, "get_output_embeddings") and _is_quantized(model.get_output_embeddings()):
        config["tie_word_embeddings"] = False
    return config


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key.lower() not in _STALE_KEYS
    }
