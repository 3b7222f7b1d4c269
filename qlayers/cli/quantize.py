"""Quantize a float checkpoint, tensor by tensor. Only calibration needs a framework."""

import filecmp
import re
import shutil
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from qlayers import QuantConfig
from qlayers._checkpoints.checkpoint import quantized_paths
from qlayers._checkpoints.files.commit import output_folder, staged, write_checkpoint
from qlayers._checkpoints.files.folder import find_folder
from qlayers._checkpoints.files.settings import read_settings
from qlayers._checkpoints.files.tensors import INDEX, Tensors, nbytes
from qlayers._checkpoints.formats.compressed_tensors import all_under
from qlayers._checkpoints.save.streaming import Conversion
from qlayers.cli import calibration, linears, options
from qlayers.cli.renaming import add_transformers_names
from qlayers.cli.text import Report, in_order, progress, scheme_label, size

# Tokenizers, processors, templates, generation settings, the model's own code and its licence.
_SUFFIXES = "json", "txt", "model", "jinja", "tiktoken", "spm", "codes", "py"
COMPANIONS = *(f"*.{suffix}" for suffix in _SUFFIXES), "LICENSE*", "NOTICE*"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder of safetensors, or a Hub name")
    parser.add_argument("--revision", metavar="REV", help="the branch, tag or commit of a Hub name")
    parser.add_argument("--scheme", required=True, metavar="S", help=f"one of {options.SCHEME_NAMES}")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write")
    for flag, effect in ("--skip", "stay float"), ("--include", "are quantized, even if in doubt"):
        help = f"layers that {effect}: a glob over whole names, or re: and a regular expression; repeatable"
        parser.add_argument(flag, action="append", default=[], metavar="PATTERN", help=help)
    help = (
        "another scheme for some layers, as in mlp=wint4,group_size=64; repeatable, and the first match wins"
    )
    parser.add_argument(
        "--override", action="append", default=[], type=options.override, metavar="PATTERN=S", help=help
    )
    parser.add_argument(
        "--max-shard-size", type=options.byte_count, metavar="SIZE", help="as in 5GB; default: one file"
    )
    help = "write this format or fail; default: compressed-tensors, wherever transformers reads that rightly"
    parser.add_argument("--format", choices=("compressed-tensors", "qlayers"), help=help)
    parser.add_argument("--overwrite", action="store_true", help="replace files that DIR holds")
    parser.add_argument("--dry-run", action="store_true", help="report what would be done, and write nothing")
    options.add_scheme_options(parser)
    calibration.add_arguments(parser)


def run(arguments: Namespace) -> Report:
    config = options.config_from(arguments.scheme, arguments)
    folder = find_folder(arguments.model, *COMPANIONS, revision=arguments.revision)
    tensors, output = open_float(folder), output_folder(arguments.output)
    companions, left_out = _companions(tensors, output)
    _check_output(output, tensors, companions, arguments.overwrite)

    total = sum(entry.nbytes for entry in tensors.entries.values())
    verdicts = linears.classify(tensors, arguments.skip, arguments.include)
    paths = in_order(name.removesuffix(".weight") for name, reason in verdicts.items() if not reason)
    floats = {name: reason for name in in_order(verdicts) if (reason := verdicts[name])}
    if not paths:
        raise ValueError(f"{folder} has nothing to quantize: {_summarize(floats) or 'it holds no matrix'}")
    configs = _configs(paths, config, arguments.override)
    convert = partial(Conversion, tensors, configs, _ignored(floats, paths), arguments.format)
    conversion = convert({})  # It refuses what it cannot write, before calibration takes its time.
    if calibrated := calibration.calibrated_layers(folder, tensors, configs, arguments):
        conversion = convert(calibrated)
    if not arguments.dry_run:
        if "ignore" in conversion.options and "model_type" in tensors.config:
            add_transformers_names(conversion.options, folder, floats, set(paths))
        with progress("Quantizing", total=total, unit="B", unit_scale=True) as bar, staged(output) as staging:
            for file in companions:
                (staging / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / file, staging / file)
            saved, chunks = (
                tensors.config | {"quantization_config": conversion.options},
                conversion.chunks(bar.update),
            )
            write_checkpoint(staging, saved, conversion.specs, chunks, arguments.max_shard_size)
    return {
        "output": str(Path(arguments.output).expanduser()),
        "written": not arguments.dry_run,
        "config": config.to_dict(),
        "calibration": arguments.calibrate,
        "format": conversion.options["quant_method"],
        "source_bytes": total,
        "bytes": nbytes(conversion.specs.values()),
        "quantized": paths,
        "float": [
            {"name": name, "reason": reason.code, "detail": reason.text, "can_include": not reason.firm}
            for name, reason in floats.items()
        ],
        "overridden": {path: own.to_dict() for path, own in configs.items() if own != config},
        "copied": [file.as_posix() for file in companions],
        "left_out": left_out,
    }


def render(report: Report) -> Iterator[str]:
    written = report["written"]
    yield f"{'Wrote' if written else 'Would write'} {report['output']}"
    schemes = Counter(
        scheme_label(report["overridden"].get(path, report["config"])) for path in report["quantized"]
    )
    yield from (f"  layers  {count} as {label}" for label, count in schemes.items())
    if report["calibration"]:
        yield f"  text    {report['calibration']}"
    yield f"  size    {size(report['source_bytes'])} -> {size(report['bytes'])}"
    own = report["format"] == "qlayers"
    readers = ", which needs load_checkpoint: see the manual on checkpoints" if own else ""
    yield f"  format  {report['format']}{readers}"
    yield f"  copied  {', '.join(report['copied']) or 'nothing'}"
    if report["left_out"]:
        yield f"  not copied  {', '.join(report['left_out'])}"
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


def _check_output(output: Path, source: Tensors, companions: list[Path], overwrite: bool) -> None:
    if not output.exists():
        return
    folder, files = (
        source.listing.parent,
        {source.listing, *(entry.file for entry in source.entries.values())},
    )
    # The source's files may be links into the output, and the source may be where a subfolder would go.
    homes = {path.parent for file in files for path in (file, file.resolve())}
    targets = {output, *((output / file).parent for file in companions)}
    if any(target.exists() and target.samefile(home) for target in targets for home in homes):
        raise ValueError(f"{output} holds the source, which quantizing would destroy; give another folder")
    held = [*output.glob("*.safetensors"), *output.glob(INDEX), *output.glob("config.json")]
    for file in companions:
        if (output / file).exists() and not filecmp.cmp(folder / file, output / file, shallow=False):
            held.append(output / file)
    if held and not overwrite:
        raise FileExistsError(
            f"{output} already has {held[0].relative_to(output)}; give --overwrite to replace it"
        )


def _configs(
    paths: list[str], default: QuantConfig, overrides: list[tuple[str, QuantConfig]]
) -> dict[str, QuantConfig]:
    configs = dict.fromkeys(paths, default)
    for pattern, config in reversed(overrides):
        configs |= dict.fromkeys(linears.matching("--override", pattern, paths), config)
    return configs


def _ignored(floats: dict[str, linears.Reason], quantized: list[str]) -> list[str]:
    """For the `ignore` of compressed-tensors, whose readers take every other linear to be quantized."""
    paths = [name.removesuffix(".weight") for name, reason in floats.items() if reason.is_layer]
    stacks = dict.fromkeys(name.rpartition(".")[0] for name, reason in floats.items() if reason.is_stack)
    # A tied head is often absent from the files, and a model may call its routers otherwise than they do.
    unseen = [linears.TIED_HEADS]
    if linears.ROUTER in floats.values():
        unseen.append(rf"(.*\.)?({linears.ROUTERS})")
    included = [re.escape(path) for path in quantized if re.fullmatch("|".join(unseen), path)]
    exceptions = f"(?!({'|'.join(included)})$)" if included else ""
    return [*paths, *map(all_under, stacks), *(f"re:{exceptions}({pattern})$" for pattern in unseen)]


def _companions(tensors: Tensors, output: Path) -> tuple[list[Path], list[str]]:
    """The files to copy with the weights, and the names of all that is neither read nor copied."""
    folder, copied, left_out = tensors.listing.parent, [], []
    read = {tensors.listing, folder / "config.json", *(entry.file for entry in tensors.entries.values())}
    # sentence-transformers keeps a model's last layers in subfolders, with their weights.
    modules = (
        (folder / "modules.json").read_text(errors="replace") if (folder / "modules.json").is_file() else ""
    )

    def visit(parent: Path, whole: bool) -> None:
        for path in sorted(parent.iterdir()):
            if path in read or path.name.startswith((".", "__pycache__")) or path.resolve() == output:
                continue
            relative = path.relative_to(folder)
            if path.is_file() and (whole or _is_companion(path)):
                copied.append(relative)
            elif not path.is_dir() or folder.resolve().is_relative_to(path.resolve()):
                left_out.append(relative.as_posix())
            elif (needed := whole or f'"{path.name}"' in modules) or not any(
                map(_holds_weights, path.iterdir())
            ):
                visit(path, needed)
            else:
                left_out.append(f"{relative.as_posix()}/")

    visit(folder, False)
    return copied, left_out


def _is_companion(file: Path) -> bool:
    return any(map(file.match, COMPANIONS)) and not file.name.endswith(".index.json")


def _holds_weights(file: Path) -> bool:
    """A subfolder with such a file is another form of the model, as `onnx/` and `original/` are."""
    return file.suffix in (".safetensors", ".bin", ".pt", ".pth", ".onnx", ".gguf", ".pdparams")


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
