"""Time quantized layers of your own shapes against the framework's float linear."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from qlayers import QuantConfig
from qlayers._config.platforms import METHODS, preferred_methods
from qlayers._config.schemes import SCHEMES
from qlayers._engines.selection import device_target
from qlayers._framework.protocol import Device, Tensor
from qlayers.cli import options
from qlayers.cli.runtime import FRAMEWORKS, NO_FRAMEWORK, Runtime, installed_frameworks, random
from qlayers.cli.text import Report, progress, scheme_label, table
from qlayers.cli.timing import microseconds
from shared_kernels.formats import FLOAT_DTYPES

# A model reads each weight from memory. So calls take turns on copies that together outgrow the cache.
_COLD_BYTES, _MOST_COPIES = 260_000_000, 32
Layer = Callable[[Tensor], Tensor]

LLAMA_SHAPES = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)  # Llama-3-8B's four projections
TABLE_TOKENS = 1, 16, 64, 256, 1024, 4096
# Every scheme, and the other pairs of weights and activations that checkpoints are published in.
TABLE_SCHEMES = *SCHEMES, "wint4+fp8", "wint4+int8", "mxfp4+fp8", "mxfp4+mxfp4", "nvfp4+nvfp4"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="*", type=_shape, metavar="NxK", help="outputs by inputs: 14336x4096")
    parser.epilog = "With no shapes, it times every method and scheme on Llama-3-8B's four projections."
    help = f"repeatable; any of {options.SCHEME_NAMES}, or a pair as in wint4+fp8 (default: wint4 and wint8)"
    parser.add_argument("--scheme", action="append", metavar="S", help=help)
    parser.add_argument("--tokens", type=_counts, metavar="M,M", help="default: 1,16,256")
    parser.add_argument("--framework", choices=FRAMEWORKS, help="default: the first that is installed")
    parser.add_argument("--device", metavar="D", help="as in cpu or gpu:1 (default: an accelerator, if any)")
    parser.add_argument("--dtype", choices=FLOAT_DTYPES, help="default: float32 on the CPU, else bfloat16")
    parser.add_argument("--method", choices=METHODS, help="force a method")
    parser.add_argument("--eager", action="store_true", help="time calls from Python even where graphs exist")
    options.add_scheme_options(parser)


def run(arguments: Namespace) -> Report:
    shapes = arguments.shapes or LLAMA_SHAPES
    schemes, tokens = (
        (("wint4", "wint8"), (1, 16, 256)) if arguments.shapes else (TABLE_SCHEMES, TABLE_TOKENS)
    )
    configs = [options.config_from(name, arguments) for name in arguments.scheme or schemes]
    if not (names := [arguments.framework] if arguments.framework else installed_frameworks()):
        raise ImportError(NO_FRAMEWORK)
    bench = _Bench(Runtime(names[0]), arguments)
    cases = [(config, method) for config in configs for method in bench.methods(config)]
    tokens = arguments.tokens or tokens
    rows = (row for n, k in shapes for row in bench.rows(n, k, cases, tokens))
    results = list(progress("Timing", rows, total=len(shapes) * len(cases) * len(tokens), unit="case"))
    return {
        "framework": names[0],
        "version": str(bench.runtime.lib.__version__),
        "device": str(bench.device),
        "architecture": device_target(bench.device).architecture,
        "dtype": bench.dtype,
        "timing": "graph" if bench.used_graphs else "eager",
        "results": results,
        "summed": not arguments.shapes,
    }


def render(report: Report) -> Iterator[str]:
    where = report["device"] + (f" ({report['architecture']})" if report["architecture"] else "")
    how = "replayed from a graph" if report["timing"] == "graph" else "called from Python"
    yield f"{report['framework']} {report['version']} on {where}, {report['dtype']}, {how}"
    yield from (_summed_table if report["summed"] else _table)(report["results"])


def _summed_table(results: Sequence[Report]) -> Iterator[str]:
    races: dict[tuple[str, str], dict[int, list[Report]]] = defaultdict(lambda: defaultdict(list))
    for row in results:
        races[row["method"], scheme_label(row["config"])][row["tokens"]].append(row)

    def speedup(race: list[Report]) -> str:
        return f"{sum(row['float_us'] for row in race) / sum(row['quantized_us'] for row in race):.2f}"

    yield "The float layers' time over the quantized ones', summed over Llama-3-8B's four projections"
    counts = dict.fromkeys(f"M={row['tokens']}" for row in results)
    titles = sorted(races, key=lambda title: list(METHODS).index(title[0]))
    yield from table(
        ["Method", "Scheme", *counts], ([*one, *map(speedup, races[one].values())] for one in titles)
    )


def _table(results: Sequence[Report]) -> Iterator[str]:
    rows = (
        [
            *("x".join(map(str, row["shape"])), scheme_label(row["config"]), row["method"], row["tokens"]),
            *(f"{row['float_us']:.1f} us", f"{row['quantized_us']:.1f} us", f"{row['speedup']:.2f}x"),
        ]
        for row in results
    )
    yield from table(["Shape", "Scheme", "Method", "Tokens", "Float", "Quantized", "Speedup"], rows)


class _Bench:
    def __init__(self, runtime: Runtime, arguments: Namespace) -> None:
        if not (devices := runtime.find_devices(arguments.device)):
            present = ", ".join(map(str, runtime.find_devices(None)))
            raise ValueError(f"{runtime.framework.name} has no device {arguments.device}; it has {present}")
        self.runtime, self.arguments, self.used_graphs = runtime, arguments, False
        self.device: Device = min(devices, key=lambda device: device.platform == "cpu")
        self.dtype: str = arguments.dtype or ("float32" if self.device.platform == "cpu" else "bfloat16")
        if (runtime.framework.name, self.device.platform) == ("paddle", "cpu") and self.dtype != "float32":
            raise ValueError(f"Paddle has no {self.dtype} linear on the CPU to compare with; use float32")

    def methods(self, config: QuantConfig) -> Iterator[str | None]:
        """For shapes of the user's, only the one that a layer would get."""
        if self.arguments.shapes or self.arguments.method:
            yield self.arguments.method
            return
        weight = self.runtime.weight(np.ones((128, 128), self.dtype), self.device)
        for method in preferred_methods(device_target(self.device).platform, config.name, "linear"):
            with suppress(ValueError):  # It cannot serve here.
                yield self.runtime.ql.quantize(weight, config, method=method).method.name

    def rows(
        self, n: int, k: int, cases: Sequence[tuple[QuantConfig, str | None]], token_counts: Sequence[int]
    ) -> Iterator[Report]:
        runtime, rng = self.runtime, np.random.default_rng(0)
        floats = random(rng, (n, k), self.dtype, 0.02)
        weight = runtime.weight(floats, self.device)
        inputs = {m: runtime.tensor(random(rng, (m, k), self.dtype), self.device) for m in token_counts}
        layers = [self._float_layer(weight) for _ in range(_copies(floats.nbytes))]
        baseline = {tokens: self._time(layers, x) for tokens, x in inputs.items()}
        for config, method in cases:
            quantized = runtime.ql.quantize(weight, config, method=method)
            layers = [runtime.ql.Linear(quantized.to(self.device)) for _ in range(_copies(quantized.nbytes))]
            for tokens, x in inputs.items():
                time = self._time(layers, x)
                yield {
                    "shape": [n, k],
                    "tokens": tokens,
                    "config": config.to_dict(),
                    "method": quantized.method.name,
                    "float_us": baseline[tokens],
                    "quantized_us": time,
                    "speedup": baseline[tokens] / time,
                }

    def _float_layer(self, weight: Tensor) -> Any:
        """The framework's own module, so that both sides pay for a module's call."""
        framework, layer = self.runtime.framework, self.runtime.lib.nn.Linear(1, 1)
        layer.weight, layer.bias = framework.parameter(framework.copy(weight)), None
        return layer

    def _time(self, layers: Sequence[Layer], x: Tensor) -> float:
        devices, calls = self.runtime.devices, [partial(layer, x) for layer in layers]
        synchronize = partial(devices.synchronize, self.device)

        def call_all() -> None:
            for call in calls:
                call()

        with self.runtime.framework.ops.scope(x):
            if not self.arguments.eager and self.device.platform != "cpu":
                call_all()  # Nothing may compile while a graph is captured.
                synchronize()
                if replay := devices.capture(call_all, self.device):
                    self.used_graphs = True
                    return microseconds([replay], synchronize) / len(calls)
            return microseconds(calls, synchronize)


def _copies(nbytes: int) -> int:
    return min(_MOST_COPIES, _COLD_BYTES // nbytes + 1)


def _shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", text)):
        raise ArgumentTypeError(f"expected outputs by inputs, as in 14336x4096, got {text!r}")
    return int(match[1]), int(match[2])


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(options.positive, text.split(","))))
