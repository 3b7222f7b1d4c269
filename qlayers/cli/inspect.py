"""Show a checkpoint's layers: scheme, shape, size, and error against the float model."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from math import prod, sqrt

import numpy as np

from qlayers._checkpoints.checkpoint import Checkpoint, quantized_paths, read_layer
from qlayers._checkpoints.experts import unstack
from qlayers._checkpoints.files.folder import find_folder
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._checkpoints.stored import FLOATS, PlainWeight, StoredLinear, dequantize
from qlayers.cli.quantize import open_float
from qlayers.cli.text import Report, in_order, progress, scheme_label, size, table

_ROWS = 256  # compared at a time, as float64 is large


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="DIR", help="a folder of safetensors, or a Hub name")
    parser.add_argument("--revision", metavar="REV", help="the branch, tag or commit of a Hub name")
    parser.add_argument("--reference", metavar="MODEL", help="the float model to measure errors against")
    parser.add_argument("--reference-revision", metavar="REV", help="the revision of the float model")
    parser.add_argument("--paddle-arch", type=int, metavar="N", help="the arch of Paddle's packed weights")


def run(arguments: Namespace) -> Report:
    checkpoint = Checkpoint(arguments.checkpoint, arguments.paddle_arch, arguments.revision)
    reference = None
    if arguments.reference:
        reference = open_float(find_folder(arguments.reference, revision=arguments.reference_revision))
    entries, layers = checkpoint.tensors.entries, []
    others = {name: entries[name] for name in in_order(entries)}
    total = sum(entry.nbytes for entry in entries.values())
    for name, paths in progress("Reading", _layers(checkpoint.tensors, reference).items(), unit="layer"):
        errors, nbytes, rows = _Errors(reference) if reference else None, 0, 0
        for path in paths:
            stored, plain = read_layer(checkpoint, path)
            if errors:
                errors.add(stored, plain, checkpoint.transposed)
            for used in checkpoint.tensors.used:
                nbytes += entries[used].nbytes
                others.pop(entries[used].name, None)
            rows += stored.n
        experts = len({path.rpartition(".")[0] for path in paths})
        shape = [rows, stored.k] if paths == [name] else [experts, rows // experts, stored.k]
        layer = {"name": name, "config": plain.config.to_dict(), "shape": shape, "bytes": nbytes}
        layers.append(layer | (errors.report() if errors else {}))
    rest = [
        {"name": e.name, "dtype": e.dtype, "shape": list(e.shape), "bytes": e.nbytes} for e in others.values()
    ]
    return {"bytes": total, "layers": layers, "other_tensors": rest}


def render(report: Report) -> Iterator[str]:
    layers, others = report["layers"], report["other_tensors"]
    compared = any("relative_error" in layer for layer in layers)
    rows = [
        [*_cells(layer, scheme_label(layer["config"])), *(_error_cells(layer) if compared else [])]
        for layer in layers
    ]
    rows += [[*_cells(t, t["dtype"]), *[None] * 2 * compared] for t in others if len(t["shape"]) > 1]
    yield from table(["Layer", "Scheme", "Shape", "Size", "Bits", *["Error", "Largest"] * compared], rows)
    yield ""
    if layers:
        held, weights = sum(layer["bytes"] for layer in layers), sum(prod(layer["shape"]) for layer in layers)
        yield f"Quantized layers: {len(layers)}, {size(held)}, {8 * held / weights:.2f} bits a weight"
    yield f"Other tensors: {len(others)}, {size(sum(tensor['bytes'] for tensor in others))}"
    yield f"In all: {size(report['bytes'])}"
    if measured := [layer for layer in layers if layer.get("relative_error") is not None]:
        worst = max(measured, key=lambda layer: layer["relative_error"])
        yield f"Worst error: {worst['relative_error']:.2%} in {worst['name']}"


class _Errors:
    """Of one layer, over all the matrices that are added."""

    def __init__(self, reference: Tensors) -> None:
        self.reference = reference
        self._wrong = self._whole = self._largest = 0.0

    def add(self, stored: StoredLinear, plain: PlainWeight, transposed: bool) -> None:
        name, sides = f"{stored.path}.weight", (stored.n, stored.k)
        self.reference.check(name, FLOATS, sides[::-1] if transposed else sides)
        floats = self.reference.read(name).T if transposed else self.reference.read(name)
        if not np.isfinite(floats).all():
            raise self.reference.error(name, "holds NaN or inf")
        values = dequantize(stored, plain)
        if not np.isfinite(values).all():
            raise stored.refusal("stands for weights beyond the range of float32")
        for top in range(0, len(values), _ROWS):
            expected = floats[top : top + _ROWS].astype(np.float64)
            error = values[top : top + _ROWS] - expected
            self._wrong += np.square(error).sum()
            self._whole += np.square(expected).sum()
            self._largest = max(self._largest, float(abs(error).max()))

    def report(self) -> Report:
        relative = sqrt(self._wrong / self._whole) if self._whole else None
        return {"relative_error": relative, "max_error": self._largest}


def _layers(tensors: Tensors, reference: Tensors | None) -> dict[str, list[str]]:
    """By name, the matrices of each quantized layer. A stack of experts counts as one layer."""
    for owner in {name.rpartition(".")[0] for name in tensors.entries if name.endswith("_proj_blocks")}:
        for files in filter(None, (tensors, reference)):
            unstack(files, owner, like_gpt_oss=True)
    layers = defaultdict(list)
    for path in quantized_paths(tensors):
        blocks = tensors.entries.get(f"{path}.weight_blocks")
        layers[blocks.name.removesuffix("_blocks") if blocks else path].append(path)
    return {name: layers[name] for name in in_order(layers)}


def _cells(item: Report, scheme: str) -> list[str | None]:
    count = prod(item["shape"])
    bits = f"{8 * item['bytes'] / count:.2f}" if count else None
    return [item["name"], scheme, "x".join(map(str, item["shape"])), size(item["bytes"]), bits]


def _error_cells(layer: Report) -> list[str | None]:
    relative = layer["relative_error"]
    return [None if relative is None else f"{relative:.2%}", f"{layer['max_error']:.2e}"]
