"""A record, and the safetensors file that holds one."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from qlayers._parity.excerpts import Excerpt, Sketch

FORMAT_VERSION = 1
_KEY = "qlayers_record"  # in the file's metadata
ROOT = "(model)"  # stands for the empty path


class Layer(NamedTuple):
    kind: str  # its class
    is_leaf: bool  # One that holds other layers records no inputs: theirs say more.
    weights: dict[str, Sketch]
    scheme: str | None = None
    method: str | None = None
    activations: str | None = None  # the element to which it quantizes its input
    top_k: int | None = None  # of our MoE layer


class Call(NamedTuple):
    path: str
    number: int  # among its layer's calls
    inputs: list[Excerpt]
    outputs: list[Excerpt]


@dataclass
class Record:
    framework: str
    fused: dict[str, list[str]]  # by a fused layer's name, those of its parts
    layers: dict[str, Layer] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)  # in the order in which they returned
    is_complete: bool = True  # The last calls may not have fitted.


def write_record(record: Record, path: Path) -> None:
    tensors: dict[str, np.ndarray] = {}
    description = vars(record) | {
        "format_version": FORMAT_VERSION,
        "layers": {name: _describe_layer(name, layer, tensors) for name, layer in record.layers.items()},
        "calls": [_describe_call(call, tensors) for call in record.calls],
    }
    with TemporaryDirectory(prefix=".recording-", dir=path.parent) as staging:
        (staged := Path(staging, "record")).write_bytes(save(tensors, {_KEY: json.dumps(description)}))
        os.replace(staged, path)


def stored_bytes(item: Call | Layer, path: str) -> int:
    """At least what it adds to the file."""
    tensors: dict[str, np.ndarray] = {}
    entry = _describe_call(item, tensors) if isinstance(item, Call) else _describe_layer(path, item, tensors)
    header = {"": json.dumps({path: entry}), **dict.fromkeys(tensors, " " * 100)}
    return len(json.dumps(header)) + sum(tensor.nbytes for tensor in tensors.values())


def _describe_layer(path: str, layer: Layer, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    weights = {name: _store(f"{path}:{name}", sketch, tensors) for name, sketch in layer.weights.items()}
    return layer._asdict() | {"weights": weights}


def _describe_call(call: Call, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    return call._asdict() | {
        f"{side}s": [
            _store(f"{call.path}:{call.number}:{side}{i}", e, tensors) for i, e in enumerate(excerpts)
        ]
        for side, excerpts in (("input", call.inputs), ("output", call.outputs))
    }


def _store(name: str, kept: Excerpt | Sketch, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    tensors[name] = np.ascontiguousarray(kept.values)
    return {"tensor": name, "shape": kept.shape, "dtype": kept.dtype}


def is_record(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return _KEY in (file.metadata() or {})
    except SafetensorError:
        return False


def read_record(path: Path) -> Record:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if not is_record(path):
        raise ValueError(f"{path} is not a whole file that `record` wrote")
    with safe_open(path, "numpy") as file:
        try:
            description = json.loads(file.metadata()[_KEY])
            if (version := description.pop("format_version")) == FORMAT_VERSION:
                return _rebuilt(description, file)
        except (AttributeError, KeyError, RecursionError, SafetensorError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error!r:.200}") from error
    raise ValueError(
        f"{path} has format {version!r:.20}, and this qlayers reads {FORMAT_VERSION}; upgrade it"
    )


def _rebuilt(description: dict[str, Any], file: Any) -> Record:
    def load(kind: type, entry: dict[str, Any]) -> Any:
        return kind(tuple(entry["shape"]), entry["dtype"], file.get_tensor(entry["tensor"]))

    for entry in description["layers"].values():
        entry["weights"] = {name: load(Sketch, weight) for name, weight in entry["weights"].items()}
    for entry in description["calls"]:
        entry |= {side: [load(Excerpt, excerpt) for excerpt in entry[side]] for side in ("inputs", "outputs")}
    layers = {path: Layer(**entry) for path, entry in description["layers"].items()}
    calls = [Call(**entry) for entry in description["calls"]]
    return Record(description["framework"], description["fused"], layers, calls, description["is_complete"])
