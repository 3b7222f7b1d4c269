"""Compares two records, call by call, into a report of plain data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from qlayers._framework.protocol import some_of
from qlayers._models.quantize import _matches
from qlayers._parity.judging import Verdict, judge
from qlayers._parity.matching import Match, match
from qlayers._parity.records import ROOT, Call, Record, read_record

Report = dict[str, Any]
File = str | os.PathLike[str]
_COARSE = 0.02


def compare(a: File, b: File, skip: Sequence[str], rename: Mapping[str, str], tolerance: float) -> Report:
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be a relative error from 0 to below 1, got {tolerance!r}")
    records = [read_record(Path(file).expanduser()) for file in (a, b)]
    matches = match(records[0], records[1], rename)
    sides = [m.a.call for m in matches], [m.b.call for m in matches]
    notes = [*_notes(a, records[0], sides[0]), *_notes(b, records[1], sides[1])]
    end_alike = all(map(_ends_among, records, sides))  # One model may have a head that the other lacks.
    notes += [f"no layer matches {p!r}" for p in skip if not any(_is_named(found, p) for found in matches)]
    matches = [found for found in matches if not any(_is_named(found, pattern) for pattern in skip)]

    layers, noise, rounding = [], 0.0, 0.0
    first: dict[str, Any] | None = None
    for found in matches:
        is_result = end_alike and found.path == ROOT
        layers.append(entry := _entry(found, judge(found.a, found.b, noise, tolerance, is_result)))
        # A divergence counts too, so that the layers after it are not blamed for passing it on.
        noise = max(noise, entry["error"] or 0.0, entry["input_error"] or 0.0)
        first = first or (entry if entry["cause"] else None)
        rounding = rounding if first else noise
    if unlike := [entry["path"] for entry in layers if entry["error"] is None and not entry["cause"]]:
        notes.append(f"the outputs of {some_of(list(dict.fromkeys(unlike)))} are too unlike to be compared")
    if rounding > _COARSE:
        notes.append(f"errors grew to {rounding:.1e}, which hides all but gross mistakes in later layers")
    leaves = (entry for found, entry in zip(matches, layers, strict=True) if found.a.layer.is_leaf)
    if not first and all(entry["error"] is None for entry in leaves):
        examples = " and ".join(record.calls[0].path for record in records)
        raise ValueError(f"{a} and {b} have no layer to compare by its path; their first are {examples}")
    return {
        "ok": first is None,
        "first_divergence": first and first["path"],
        "cause": first and first["cause"],
        "reason": first and first["reason"],
        "layers": layers,
        "notes": notes,
    }


def conclusion(report: Report) -> Iterator[str]:
    yield from (f"Note: {note}" for note in report["notes"])
    if report["ok"]:
        errors = [layer["error"] for layer in report["layers"] if layer["error"] is not None]
        yield f"No divergence in {len(errors)} calls. The largest error is {max(errors):.1e}."
        return
    number = next(layer["call"] for layer in report["layers"] if layer["cause"])
    yield f"First divergence: {report['first_divergence']}" + (f", in call {number + 1}" if number else "")
    yield f"Cause: {report['cause']}. {report['reason'].replace('its', 'Its', 1)}."


def _ends_among(record: Record, matched: list[Call]) -> bool:
    last = [call.path for call in record.calls if record.layers[call.path].is_leaf][-1:]
    return any(call.path in last for call in matched)


def _is_named(found: Match, pattern: str) -> bool:
    return any(_matches(pattern, path) for path in (found.path, found.a.call.path, found.b.call.path))


def _entry(found: Match, verdict: Verdict) -> dict[str, Any]:
    def plain(error: float | None) -> float | None:
        return error if error is not None and isfinite(error) else None

    return {
        "path": found.path,
        "paths": [found.a.call.path, found.b.call.path],
        "call": found.a.call.number,
        "error": plain(verdict.output_error),
        "allowed": verdict.allowed,
        "input_error": plain(verdict.input_error),
        "weight_error": plain(verdict.weight_error),
        "cause": verdict.cause,
        "reason": verdict.reason,
    }


def _notes(file: File, record: Record, matched: list[Call]) -> Iterator[str]:
    """All that makes a comparison say less than it seems to."""
    keys, paths = {(call.path, call.number) for call in matched}, {call.path for call in matched}
    if alone := [path for path in record.layers if path not in paths]:
        yield f"only {file} has {some_of(alone)}"
    if extra := [
        call.path for call in record.calls if call.path in paths and (call.path, call.number) not in keys
    ]:
        yield f"{file} has more calls of {some_of(list(dict.fromkeys(extra)))}"
    if not record.is_complete:
        yield f"{file} lacks the calls after {record.calls[-1].path}, which did not fit in its max_bytes"
    outputs = [(call.path, excerpt) for call in record.calls for excerpt in call.outputs]
    if kept := [len(excerpt.values) for _, excerpt in outputs if not excerpt.is_whole]:
        yield f"{file} has at most {max(kept)} rows of each tensor, to fit in its max_bytes"
    if spoilt := next((path for path, e in outputs if e.is_float and np.isnan(e.values).any()), None):
        yield f"{file} has NaN, first from {spoilt}"
