"""Gathers a model's tensors and config, and chooses the format that holds them exactly."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from qlayers._checkpoints.experts import DOWN, GATE_UP, MIXTRAL_BLOCK
from qlayers._checkpoints.files.commit import holds_float_model, output_folder, staged, write_checkpoint
from qlayers._checkpoints.files.folder import read_config
from qlayers._checkpoints.files.tensors import spec_of
from qlayers._checkpoints.formats import compressed_tensors, native
from qlayers._checkpoints.formats.native import Layer
from qlayers._checkpoints.fused import FusedNames, PackedModules
from qlayers._checkpoints.joined import Joined
from qlayers._checkpoints.load.guard import check_not_half_loaded
from qlayers._checkpoints.walk import check_model, is_linear, is_quantized, routing_tables, tensors_of, walk
from qlayers._config.config import weight_format
from qlayers._framework.host import to_array
from qlayers._framework.protocol import FileNames, Framework, Lazy, Models, Module, Tensor
from qlayers._layers.linear import LinearMixin
from qlayers._layers.loading import LoadingMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.experts import holds_fused_experts
from qlayers._sharding.shard import Shard
from qlayers._weight.spec import G_IDX, NAMES, WeightSpec
from qlayers._weight.stamp import STAMP
from shared_kernels.formats import FLOAT_DTYPES, WHOLE

Arrays = dict[str, np.ndarray]
Rows = slice | np.ndarray
_STALE_KEYS = "quantization_config", "compression_config", "qlayers"


def save_checkpoint(
    layer_type: type[LinearMixin],
    lazy: Lazy,
    model: Module,
    target: str | os.PathLike[str],
    packed: PackedModules | None,
    overwrite: bool = False,
) -> None:
    check_model(layer_type, model, "saved")
    folder = output_folder(target)
    config, arrays = gather(layer_type, lazy, model, folder, packed)
    if not overwrite:
        check_keeps_floats(folder, config)
    specs = {name: spec_of(name, array) for name, array in arrays.items()}
    with staged(folder) as staging:
        write_checkpoint(staging, config, specs, arrays.items())


def check_keeps_floats(folder: Path, config: Mapping[str, Any]) -> None:
    if "quantization_config" in config and holds_float_model(folder):
        raise FileExistsError(
            f"{folder} holds a float model, whose weights this save would delete. "
            "Give another folder, or give save_checkpoint overwrite=True"
        )


def gather(
    layer_type: type[LinearMixin], lazy: Lazy, model: Module, folder: Path, packed: PackedModules | None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors that a checkpoint in `folder` would get."""
    framework, models = layer_type._framework, layer_type._models
    check_not_half_loaded(models, model)
    config = _without_quantization(_own_config(framework, model) or read_config(folder))
    modules = {place.path: module for place, module in walk(models, model)}
    linears = {path: m for path, m in modules.items() if is_linear(layer_type, m)}
    parallel: dict[str, Module] = {
        path: linears.pop(path) for path, m in modules.items() if isinstance(m, LoadingMixin)
    }
    moes = {m: path for path, m in reversed(modules.items()) if isinstance(m, MoEMixin)}  # by first name
    for path, layer in parallel.items():
        _check_whole(path, layer)
    state = tensors_of(layer_type, model, without=moes)
    owned = {models.address(tensor) for tensor in state.values()}
    state |= {
        name: table for name, table in routing_tables(modules.items()) if models.address(table) not in owned
    }
    if hollow := [name for name, tensor in state.items() if lazy.lacks_memory(tensor)]:
        raise ValueError(f"{hollow[0]} has no memory to save: it is offloaded, or was never loaded")
    for moe, path in moes.items():
        _check_whole(path, moe)
    quantized = {path: linear for path, linear in linears.items() if is_quantized(linear)}
    floats = [path for path in linears if path not in quantized]

    layers, arrays = {}, {}
    # compressed-tensors has no way to say that quantized weights are tied.
    tied = len({id(linear._weight) for linear in quantized.values()}) < len(quantized)
    names = FusedNames(model, packed, modules)
    # Experts are saved one by one, and libraries look for those only under a model's published names.
    file_names = models.file_names(model) or _MixtralNames(config)
    joined = file_names.joined
    expert_names = {path: file_names.expert_names(path) for path in moes.values()}
    experts = (split_experts(path, moe, expert_names[path]) for moe, path in reversed(moes.items()))
    taken = _take_layers(framework, quantized | parallel, names, joined, state)
    for path, spec, held in chain(taken, *experts):
        if "bias" in held:
            arrays[f"{path}.bias"] = held.pop("bias")
        if spec.config:
            layers[path] = Layer(spec.config, len(held["weight"]), spec.k, held)
        else:
            arrays[f"{path}.weight"] = held["weight"]
            floats.append(path)
    arrays |= _other_arrays(layer_type, state, {f"{path}.weight" for path in floats}.union(file_names.turned))
    for path, fused in joined.items():
        if path not in quantized:
            fused.split_floats(path, arrays)
    floats = [part for path in floats for part in (joined[path].parts if path in joined else [path])]
    floats += _other_float_layers(models, modules, arrays)
    if moes:
        layers = {_published_path(file_names, path): layer for path, layer in layers.items()}
        arrays = {file_names.published(name): array for name, array in arrays.items()}
        floats += [
            _published_path(file_names, path) for path in floats
        ]  # Readers differ on which they match.
    # Only a config with a model type lets transformers open the folder.
    misread = "model_type" in config and _transformers_misreads(moes, layers, all(expert_names.values()))
    misread |= compressed_tensors.loses_stacked_experts(config)
    options, write = choose_format(layers, floats, tied or misread or bool(file_names.stand_ins))
    if layers:
        config["quantization_config"] = options
    for path in list(layers):
        arrays |= {f"{path}.{name}": array for name, array in write(layers.pop(path)).items()}
    return config, arrays


def choose_format(
    layers: Mapping[str, Layer], float_linears: list[str], own: bool = False
) -> tuple[dict[str, Any], Callable[[Layer], dict[str, np.ndarray]]]:
    """The `quantization_config`, and what gives a layer's tensors in that format."""
    if not own and all(map(compressed_tensors.expresses, layers.values())):
        return compressed_tensors.options(layers, float_linears), compressed_tensors.tensors
    return native.options(layers), native.tensors


class _MixtralNames:
    """For a model that no library knows. Only its config can say that it is a Mixtral."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.joined: Mapping[str, Joined] = {}
        self.turned: Collection[str] = ()
        self.stand_ins: Collection[str] = ()
        self._is_mixtral = config.get("model_type") == "mixtral"

    def published(self, name: str) -> str:
        return name.replace(".mlp.", f".{MIXTRAL_BLOCK}.") if self._is_mixtral else name

    def expert_names(self, path: str) -> list[str]:
        return GATE_UP[self._is_mixtral] + DOWN[self._is_mixtral]


def _published_path(names: FileNames | _MixtralNames, path: str) -> str:
    weight = names.published(f"{path}.weight")
    return weight.removesuffix(".weight") if weight.endswith(".weight") else path


def _other_float_layers(models: Models, modules: dict[str, Module], arrays: Arrays) -> Iterator[str]:
    """Routers and float experts. Other engines build them from linears, which they take to be quantized."""
    for path, module in modules.items():
        if holds_fused_experts(models, module):
            yield compressed_tensors.all_under(path)
        elif np.ndim(arrays.get(f"{path}.weight", 0)) == 2 and "Embedding" not in type(module).__name__:
            yield path


def _take_layers(
    framework: Framework,
    layers: dict[str, Module],
    names: FusedNames,
    joined: Mapping[str, Joined],
    state: dict[str, Tensor],
) -> Iterator[tuple[str, WeightSpec, Arrays]]:
    """Takes the weights of our linears out of `state`. A shared weight keeps its first name."""
    seen = set()
    for path, layer in layers.items():
        spec, parallel = layer._weight._spec, isinstance(layer, LoadingMixin)
        state.pop(f"{path}.{STAMP}", None)
        held = {
            name: state.pop(key)
            for name in (*NAMES, *["bias"] * parallel)
            if (key := f"{path}.{name}") in state
        }
        if "weight" not in held:
            raise ValueError(f"{path} cannot be saved, as the model's state dict has no {path}.weight")
        if (identity := id(layer if parallel else layer._weight)) in seen:
            continue
        seen.add(identity)
        arrays = _to_arrays(framework, spec, held)
        if parallel:
            ways = names.candidates(path, [part.id for part in layer._shard.parts])
            yield from _split_rows(path, spec, _bands_of(layer._shard, ways), arrays)
        elif path in joined or spec.scale_layout:
            if (bias := state.pop(f"{path}.bias", None)) is not None:
                arrays["bias"] = to_array(framework, bias)
            bands = joined[path].ways(path) if path in joined else [{path: slice(None)}]
            yield from _split_rows(path, spec._replace(config=layer.quant_config), bands, arrays)
        else:
            yield path, spec._replace(config=layer.quant_config), arrays


def _to_arrays(framework: Framework, spec: WeightSpec, state: Mapping[str, Tensor]) -> Arrays:
    """Float weights come out as [N, K]."""
    arrays = {name: to_array(framework, tensor) for name, tensor in state.items()}
    return arrays | {"weight": arrays["weight"].T} if framework.transposed and not spec.config else arrays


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
    """That of a transformers or diffusers model, brought up to date with what was done to the model."""
    if hasattr(getattr(model, "config", None), "to_json_string"):
        config = json.loads(model.config.to_json_string())
        config["architectures"] = config.get("architectures") or [type(model).__name__]
    elif hasattr(model, "to_json_string"):
        config = json.loads(model.to_json_string())
    else:
        return None
    if hasattr(model, "dtype") and (dtype := framework.dtype_name(model.dtype)) in FLOAT_DTYPES:
        config["dtype"] = dtype
    if hasattr(model, "get_output_embeddings") and is_quantized(model.get_output_embeddings()):
        config["tie_word_embeddings"] = False
    return config


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key.lower() not in _STALE_KEYS
    }


def _bands_of(shard: Shard, ways: list[list[str]]) -> list[dict[str, Rows]]:
    return [{path: shard.local(i) if way[1:] else slice(None) for i, path in enumerate(way)} for way in ways]


def _split_rows(
    path: str, spec: WeightSpec, ways: Iterable[Mapping[str, Rows]], state: Arrays
) -> list[tuple[str, WeightSpec, Arrays]]:
    """A layer as its parts or as one fused matrix, in the first of the `ways` that keeps every value."""
    for way in ways:
        states = [band_of(spec, state, rows) for rows in way.values()]
        if all(states):
            return [(part, spec, band) for part, band in zip(way, states, strict=True)]
    raise ValueError(f"{path} has blocks of scales that fit neither its parts nor its whole matrix")


def band_of(spec: WeightSpec, state: Arrays, rows: Rows) -> Arrays:
    """Some rows, with scales in the config's own blocks. Empty if they vary within its blocks."""
    band = {}
    for name, array in state.items():
        if name in ("input_scale", G_IDX):
            band[name] = array
        elif name in ("weight", "bias"):
            band[name] = array[rows]
        else:
            assert spec.config
            held, wanted = spec.format("float32"), weight_format(spec.config, "float32")
            heights = held.block[0], wanted.block[0]
            if name == "weight_outer_scale":
                heights = 1 if held.outer_by_row else WHOLE, WHOLE
            own, height = (spec.n if side == WHOLE else side for side in heights)
            by_row = array[np.arange(spec.n)[rows] // own]
            band[name] = by_row[::height]
            if band[name][np.arange(len(by_row)) // height].tobytes() != by_row.tobytes():
                return {}
    return band


def _check_whole(path: str, layer: LoadingMixin | MoEMixin) -> None:
    if isinstance(layer, MoEMixin):
        if layer.tp_size > 1 or len(set(layer._local_experts())) < layer.num_experts:
            raise ValueError(
                f"{path} holds one rank's share of the experts, and a checkpoint holds them all. "
                "Save from a model built with tp_size=1 and ep_size=1: its checkpoint loads at any size"
            )
    elif len(layer._shard.columns) < layer._shard.k or any(len(p.rows) < p.size for p in layer._shard.parts):
        raise ValueError(
            f"{path} holds one rank's shard, and a checkpoint holds whole layers. "
            "Save from a model built with tp_size=1: its checkpoint loads at any size"
        )
    try:
        layer.process_weights_after_loading()
    except RuntimeError as error:
        raise ValueError(f"{path} cannot be saved: {error}") from None


def split_experts(
    path: str, layer: MoEMixin, wanted: list[str] | None
) -> Iterator[tuple[str, WeightSpec, Arrays]]:
    """Each matrix of each expert is saved as a linear."""
    experts = layer._local_experts()
    both = ([wanted[:2], *GATE_UP], [wanted[2:]]) if wanted else (GATE_UP, DOWN)
    for projection, names in zip(layer._sharded.values(), both, strict=True):
        for expert in range(layer.num_experts):
            held = projection.weight._read(experts.index(expert))
            state = _to_arrays(layer._framework, projection.spec, held)
            ways = [[f"{path}.{expert}.{name}" for name in way] for way in names]
            yield from _split_rows(path, projection.spec, _bands_of(projection.shard, ways), state)


def _transformers_misreads(
    moes: Iterable[MoEMixin], layers: Mapping[str, Layer], takes_one_by_one: bool
) -> bool:
    """Experts in compressed-tensors' format. It initializes at random whatever it misses."""
    if not (quantized := [moe for moe in moes if moe.quant_config]):
        return False
    unfit = compressed_tensors.misleads_transformers(layer.config for layer in layers.values())
    return unfit or not takes_one_by_one or any(moe.has_bias for moe in quantized)
