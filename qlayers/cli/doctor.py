"""Show what is installed and each scheme's method, and check the numbers on every device."""

import os
import platform
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_int
from importlib.metadata import PackageNotFoundError, version

import qlayers
from qlayers._config.platforms import LAYERS
from qlayers._config.schemes import SCHEMES
from qlayers.cli.examination import Request, examine
from qlayers.cli.options import positive
from qlayers.cli.runtime import FRAMEWORKS, NO_FRAMEWORK, installed_frameworks
from qlayers.cli.text import Report, table
from shared_kernels.formats import FLOAT_DTYPES
from shared_kernels.gpu import driver

_PACKAGES = (
    *("numpy", "numba", "ml_dtypes", "safetensors", "torch", "paddlepaddle", "paddlepaddle-gpu", "triton"),
    *("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"),
    *("huggingface_hub", "transformers", "compressed-tensors"),
)


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("what to check", "By default, everything that is present.")
    group.add_argument("--framework", choices=FRAMEWORKS)
    group.add_argument("--device", metavar="D", help="a platform or one device, as in cpu, gpu or xpu:1")
    group.add_argument("--layer", action="append", choices=LAYERS, help="repeatable")
    group.add_argument("--scheme", action="append", metavar="S", help="repeatable")
    group.add_argument("--dtype", action="append", choices=FLOAT_DTYPES, help="repeatable")
    help = "how long one check may take, compiling included (default: 300)"
    parser.add_argument("--timeout", type=positive, default=300, metavar="SECONDS", help=help)


def run(arguments: Namespace) -> Report:
    schemes = list(dict.fromkeys(qlayers.get_config(name).name for name in arguments.scheme or SCHEMES))
    layers = list(dict.fromkeys(arguments.layer or LAYERS))
    dtypes = list(dict.fromkeys(arguments.dtype or FLOAT_DTYPES))
    frameworks = [
        examine(Request(name, arguments.device, layers, schemes, dtypes), arguments.timeout)
        for name in ([arguments.framework] if arguments.framework else installed_frameworks())
    ]
    checks = [check for framework in frameworks for check in framework["checks"]]
    return {
        "ok": bool(checks) and not any(item["error"] for item in (*frameworks, *checks)),
        "qlayers": qlayers.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cuda_driver": _cuda_driver(),
        "packages": {name: _version(name) for name in _PACKAGES},
        "environment": {name: value for name, value in os.environ.items() if name.startswith("QLAYERS_")},
        "frameworks": frameworks,
    }


def render(report: Report) -> Iterator[str]:
    packages, frameworks = report["packages"], report["frameworks"]
    yield f"qlayers {report['qlayers']}, Python {report['python']}, {report['system']}"
    yield "NVIDIA driver: " + (f"CUDA {report['cuda_driver']}" if report["cuda_driver"] else "none")
    yield "Installed: " + ", ".join(f"{name} {number}" for name, number in packages.items() if number)
    yield "Not installed: " + (
        ", ".join(name for name, number in packages.items() if not number) or "nothing"
    )
    yield from (f"{name}={value}" for name, value in report["environment"].items())
    for framework in frameworks:
        yield from _render_framework(framework)
    checks = [check for framework in frameworks for check in framework["checks"]]
    passed = sum(not check["error"] for check in checks)
    yield ""
    if report["ok"]:
        yield f"All {passed} checks passed."
    elif checks or any(framework["error"] for framework in frameworks):
        stopped = "".join(f", and {each['name']} did not finish" for each in frameworks if each["error"])
        yield f"FAILED: {passed} of {len(checks)} checks passed{stopped}."
    else:
        yield f"FAILED: nothing was checked, as {'there is no such device' if frameworks else NO_FRAMEWORK}."


def _render_framework(framework: Report) -> Iterator[str]:
    for device in framework["devices"]:
        checks = [check for check in framework["checks"] if check["device"] == device["name"]]
        architecture = f" ({device['architecture']})" if device["architecture"] else ""
        yield f"\n{framework['name']} {framework['version']} on {device['name']}{architecture}"
        groups = defaultdict(list)
        for check in checks:
            groups[check["layer"], check["scheme"]].append(check)
        rows = [_row(group) for group in groups.values()]
        yield from (f"  {line}" for line in table(["Layer", "Scheme", "Numbers", "Method", "Why"], rows))
        for check in checks:
            if check["error"]:
                yield f"  {check['layer']} {check['scheme']} in {check['dtype']}: {check['error']}"
    if framework["error"]:
        yield f"\n{framework['name']} FAILED: {framework['error']}"


def _row(checks: list[Report]) -> list[str | None]:
    """For one scheme, in all its dtypes."""
    first = next((check for check in checks if check["method"]), checks[0])
    verdict = "FAILED" if any(check["error"] for check in checks) else "ok"
    return [first["layer"], first["scheme"], verdict, first["method"], first["reason"]]


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _cuda_driver() -> str | None:
    """It shows when a framework sees no GPU on a machine that has one."""
    try:
        number = driver.fetch("cuDriverGetVersion", c_int)
    except (OSError, RuntimeError):
        return None
    return f"{number // 1000}.{number % 1000 // 10}"
