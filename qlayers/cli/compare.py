"""Compare two files from `ql.record`, and find the first layer at which they diverge."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from qlayers._parity.comparison import compare, conclusion
from qlayers.cli.text import Report, table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the record to compare with, whose paths are reported")
    parser.add_argument("b", metavar="B", help="the other record")
    parser.add_argument(
        "--skip", action="extend", nargs="+", default=[], metavar="PATTERN", help="layers to leave out"
    )
    parser.add_argument(
        "--rename",
        action="extend",
        nargs="+",
        default=[],
        type=_renaming,
        metavar="OLD=NEW",
        help="a name in B's paths, and A's for it",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.0,
        metavar="E",
        help="a further relative error that each layer may add",
    )


def run(arguments: Namespace) -> Report:
    return compare(arguments.a, arguments.b, arguments.skip, dict(arguments.rename), arguments.tolerance)


def render(report: Report) -> Iterator[str]:
    columns = {"Weights": "weight_error", "Input": "input_error", "Output": "error", "Allowed": "allowed"}
    rows = [
        [
            layer["path"] + (f" (call {layer['call'] + 1})" if layer["call"] else ""),
            *(None if layer[key] is None else f"{layer[key]:.1e}" for key in columns.values()),
            layer["cause"] or "",
        ]
        for layer in report["layers"]
    ]
    yield from table(["Layer", *columns, "Diverges by"], rows)
    yield ""
    yield from conclusion(report)


def _renaming(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not (old and equals):
        raise ArgumentTypeError(f"expected OLD=NEW, got {text!r}")
    return old, new
