"""Measure a quantized model against the float one on a text: its KL, and the error of each layer's output."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from math import isfinite

from qlayers._calibration.text import read_text
from qlayers._checkpoints.files.folder import find_folder
from qlayers.cli import options
from qlayers.cli.models import ModelRuntime
from qlayers.cli.quantize import COMPANIONS, open_float
from qlayers.cli.text import Report, table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="DIR", help="the quantized model's folder or Hub name")
    parser.add_argument("--revision", metavar="REV", help="the branch, tag or commit of a Hub name")
    parser.add_argument("--reference", required=True, metavar="MODEL", help="the float model")
    parser.add_argument("--reference-revision", metavar="REV", help="the revision of the float model")
    parser.add_argument("--text", required=True, metavar="TEXT_FILE", help="what both are to read")
    parser.add_argument(
        "--tokens",
        type=options.positive,
        default=2048,
        metavar="N",
        help="how many to read, in whole rows; default: 2048",
    )
    parser.add_argument("--device", metavar="D", help="cpu, gpu or gpu:N; default: a GPU if there is one")


def run(arguments: Namespace) -> Report:
    text, folder = read_text(arguments.text), find_folder(arguments.checkpoint, revision=arguments.revision)
    reference = find_folder(arguments.reference, *COMPANIONS, revision=arguments.reference_revision)
    open_float(reference)
    runtime = ModelRuntime(arguments.device)
    model, original = runtime.load(folder), runtime.load(reference)
    batches = runtime.batches(original, reference, text, arguments.tokens)
    result = runtime.ql.evaluate(model, original, batches)
    return {
        "tokens": sum(len(batch["input_ids"]) * batch["input_ids"].shape[1] for batch in batches),
        "kl": _finite(result.kl),
        "error": _finite(result.error),
        "layers": [{"name": path, "error": _finite(error)} for path, error in result.layers.items()],
    }


def render(report: Report) -> Iterator[str]:
    yield from table(
        ["Layer", "Error"], ([one["name"], _shown(one["error"], ".2%")] for one in report["layers"])
    )
    yield ""
    yield f"Error of the output: {_shown(report['error'], '.2%')}"
    yield f"KL from float: {_shown(report['kl'], '.4f')} nats a token, over {report['tokens']} tokens"


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if isfinite(value) else None


def _shown(value: float | None, style: str) -> str:
    return "not finite" if value is None else format(value, style)
