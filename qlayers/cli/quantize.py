"""Quantize a float checkpoint, tensor by tensor, with no model code and no framework."""

import re
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from qlayers._checkpoints.checkpoint import quantized_paths
from qlayers._checkpoints.files.commit import commit
from qlayers._checkpoints.files.folder import find_folder, read_config
from qlayers._checkpoints.files.settings import read_settings
from qlayers._checkpoints.files.tensors import Tensors, nbytes
from qlayers._checkpoints.save.streaming import Conversion
from qlayers.cli import linears, options
from qlayers.cli.text import Report, in_order, progress, scheme_label, size

# Tokenizers, processors, templates, generation settings, the model's own code and its licence.
_SUFFIXES = "json", "txt", "model", "jinja", "tiktoken", "spm", "codes", "py"
_COMPANIONS = *(f"*.{suffix}" for suffix in _SUFFIXES), "LICENSE*", "NOTICE*"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder of safetensors, or a Hub name")
    parser.add_argument("--revision", metavar="REV", help="the branch, tag or commit of a Hub name")
    parser.add_argument("--scheme", required=True, metavar="S", help=f"one of {options.SCHEME_NAMES}")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write")
    for flag, effect in ("--skip", "stay float"), ("--include", "are quantized, even if in doubt"):
        help = f"layers that {effect}: a glob over whole names, or re: and a regular expression; repeatable"
        parser.add_argument(flag, action="append", default=[], metavar="PATTERN", help=help)
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint that DIR holds")
    parser.add_argument("--dry-run", action="store_true", help="report what would be done, and write nothing")
    options.add_scheme_options(parser)


def run(arguments: Namespace) -> Report:
    config = options.config_from(arguments.scheme, arguments)
    folder = find_folder(arguments.model, *_COMPANIONS, revision=arguments.revision)
    output = Path(arguments.output).expanduser()
    tensors, model_config = open_float(folder), read_config(folder)
    _check_output(output, tensors, arguments.overwrite)

    verdicts = linears.classify(tensors, model_config, arguments.skip, arguments.include)
    paths = in_order(name.removesuffix(".weight") for name, reason in verdicts.items() if not reason)
    floats = {name: reason for name in in_order(verdicts) if (reason := verdicts[name])}
    if not paths:
        raise ValueError(f"{folder} has nothing to quantize: {_summarize(floats) or 'it holds no matrix'}")
    conversion = Conversion(tensors, config, paths, _float_linears(floats, paths))
    companions = _companions(folder)
    total = sum(entry.nbytes for entry in tensors.entries.values())
    if not arguments.dry_run:
        with progress("Quantizing", total=total, unit="B", unit_scale=True) as bar:
            model_config |= {"quantization_config": conversion.options}
            commit(output, model_config, conversion.specs, conversion.chunks(bar.update), companions)
    return {
        "output": str(output),
        "written": not arguments.dry_run,
        "config": config.to_dict(),
        "format": conversion.options["quant_method"],
        "source_bytes": total,
        "bytes": nbytes(conversion.specs.values()),
        "quantized": paths,
        "float": [
            {"name": name, "reason": reason.code, "detail": reason.text, "can_include": not reason.firm}
            for name, reason in floats.items()
        ],
        "copied": [file.name for file in companions],
    }


def render(report: Report) -> Iterator[str]:
    written = report["written"]
    yield f"{'Wrote' if written else 'Would write'} {report['output']}"
    yield f"  layers  {len(report['quantized'])} as {scheme_label(report['config'])}"
    yield f"  size    {size(report['source_bytes'])} -> {size(report['bytes'])}"
    own = report["format"] == "qlayers"
    readers = ", which needs load_checkpoint: see the manual on checkpoints" if own else ""
    yield f"  format  {report['format']}{readers}"
    yield f"  copied  {', '.join(report['copied']) or 'nothing'}"
    groups = defaultdict(list)
    for tensor in report["float"]:
        advice = "; --include overrules this" if tensor["can_include"] else ""
        groups[tensor["detail"] + advice].append(tensor["name"])
    for reason, names in groups.items():
        yield f"Float: {reason}"
        yield from (f"  {line}" for line in _folded(names))
    if not written:
        yield "Quantized:"
        yield from (f"  {line}" for line in _folded(report["quantized"]))


def open_float(folder: Path) -> Tensors:
    tensors = Tensors(folder)
    if paths := quantized_paths(tensors):
        raise ValueError(f"{folder} is already quantized, as {paths[0]} shows; give the float model")
    if read_settings(tensors):
        raise ValueError(f"{folder} is already quantized, as its config says; give the float model")
    return tensors


def _check_output(output: Path, source: Tensors, overwrite: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise NotADirectoryError(f"{output} is a file; give a folder to write")
    files = {source.listing, *(entry.file for entry in source.entries.values())}
    # The source's files may be links into the output.
    if any(output.samefile(path.parent) for file in files for path in (file, file.resolve())):
        raise ValueError(f"{output} holds the source, which quantizing would destroy; give another folder")
    if not overwrite and (held := [*output.glob("*.safetensors"), *output.glob("config.json")]):
        raise FileExistsError(f"{output} already has {held[0].name}; give --overwrite to replace it")


def _float_linears(floats: dict[str, linears.Reason], quantized: list[str]) -> list[str]:
    """For the `ignore` of compressed-tensors, whose readers take every other linear to be quantized."""
    others = linears.EMBEDDING, linears.NOT_A_MATRIX, linears.FUSED_EXPERTS
    paths = [name.removesuffix(".weight") for name, reason in floats.items() if reason not in others]
    heads = [re.escape(path) for path in quantized if re.fullmatch(linears.TIED_HEADS, path)]
    exceptions = f"(?!({'|'.join(heads)})$)" if heads else ""
    return [*paths, f"re:{exceptions}({linears.TIED_HEADS})$"]


def _companions(folder: Path) -> list[Path]:
    files = {file for pattern in _COMPANIONS for file in folder.glob(pattern) if file.is_file()}
    unwanted = re.compile(r"\..*|config\.json|.*\.index\.json")
    return sorted(file for file in files if not unwanted.fullmatch(file.name))


def _summarize(floats: dict[str, linears.Reason]) -> str:
    examples = {reason.text: name for name, reason in reversed(floats.items())}
    return "; ".join(f"{name}: {text}" for text, name in examples.items())


def _folded(names: list[str]) -> Iterator[str]:
    """Names that differ only in their numbers take one line."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    for pattern, members in alike.items():
        yield f"{pattern} ({len(members)})" if members[1:] else members[0]
