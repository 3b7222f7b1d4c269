"""The `qlayers` command. Its flags and its JSON are public; the modules in this package are not."""

import argparse
import json
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import NoReturn

from tqdm import tqdm

import qlayers
from qlayers._checkpoints.files.folder import brief
from qlayers.cli import bench, compare, doctor, evaluate, inspect, quantize
from qlayers.cli.text import describe_error, one_line

REPORT_VERSION = 1
# Each has `add_arguments(parser)`, `run(arguments)`, which returns a report, and `render(report)`.
_COMMANDS = {
    "quantize": quantize,
    "inspect": inspect,
    "evaluate": evaluate,
    "compare": compare,
    "doctor": doctor,
    "bench": bench,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    command = _COMMANDS[arguments.command]
    try:
        with _as_a_command():
            report = command.run(arguments)
    except KeyboardInterrupt:
        _say("error: interrupted")
        return 130
    except Exception as error:
        if arguments.traceback:
            raise
        _say(f"error: {describe_error(error)}")
        return 1
    if arguments.json:
        _print(json.dumps({"format_version": REPORT_VERSION, **report}, indent=2, allow_nan=False))
    else:
        _print("\n".join(command.render(report)))
    return 0 if report.get("ok", True) else 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say(f"error: {message} (see `{self.prog} --help`)")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    # An abbreviation would stop working once another flag began the same way.
    parser = _Parser("qlayers", description="Quantized linear layers.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"qlayers {qlayers.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(own)
        own.add_argument("--json", action="store_true", help="report as JSON")
        own.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Keeps stdout for the report and warnings to a line, and cleans up after `kill` as after Ctrl-C."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _say(message: str) -> None:
    tqdm.write(f"qlayers: {brief(one_line(message))}", sys.stderr)


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
