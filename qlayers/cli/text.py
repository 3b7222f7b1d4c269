"""How reports, errors and progress look in a terminal."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from qlayers import get_config

Report = dict[str, Any]  # plain data, as `--json` prints it
_NUMBER = re.compile(r"-|\d[\d.e+-]*( ?[a-zA-Z%]+)?")


def progress(title: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar on stderr, if that is a terminal."""
    return tqdm(items, title, disable=None, leave=False, **options)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Columns of numbers are aligned to the right."""
    lines = [list(header), *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    styles = [
        f"{'>' if all(map(_NUMBER.fullmatch, column[1:])) else '<'}{max(map(len, column))}"
        for column in zip(*lines, strict=True)
    ]
    for line in lines:
        yield "  ".join(map(format, line, styles)).rstrip()


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def scheme_label(config: dict[str, Any]) -> str:
    """Its name, and the options that are not that name's defaults."""
    defaults = get_config(config["name"]).to_dict()
    changed = {key: value for key, value in config.items() if value != defaults[key]}
    options = (
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in changed.items()
    )
    return " ".join([config["name"], *options])


def one_line(text: str) -> str:
    return " ".join(text.split())


def describe_error(error: BaseException) -> str:
    """The errors that qlayers and the system raise explain themselves. Others need their type."""
    explained = isinstance(error, (ValueError, OSError, ImportError)) and str(error)
    return one_line(explained or f"{type(error).__name__}: {error}").removesuffix(":")


def in_order(names: Iterable[str]) -> list[str]:
    """Layer 2 comes before layer 10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(12), name))
