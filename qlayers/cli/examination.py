"""Runs one framework's checks in a process of its own, so that a crash or a hang is a finding."""

import multiprocessing
import os
import signal
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from qlayers import get_config
from qlayers._engines.selection import device_target
from qlayers.cli.checks import CHECKS, Case
from qlayers.cli.runtime import Runtime
from qlayers.cli.text import Report, describe_error, one_line, progress


class Request(NamedTuple):
    framework: str
    device: str | None
    layers: list[str]
    schemes: list[str]
    dtypes: list[str]


def examine(request: Request, timeout: int) -> Report:
    """`timeout` is in seconds, for each step."""
    report: Report = {"name": request.framework, "version": None, "devices": [], "checks": [], "error": None}
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with TemporaryDirectory() as scratch:
        (log := Path(scratch, "output")).touch()
        worker = context.Process(target=_work, args=(request, sender, log))
        worker.start()
        sender.close()
        try:
            if (step := _follow(receiver, report, timeout)) is not None:
                worker.join(1)
                said = log.read_text(errors="replace").strip().splitlines()[-3:]
                ending = f"{_ending(worker.exitcode, timeout)} while {step}"
                report["error"] = one_line(f"{ending}; its last output: {' '.join(said)}" if said else ending)
        finally:
            worker.kill()
            worker.join()
            receiver.close()
    return report


def _follow(receiver: Connection, report: Report, timeout: int) -> str | None:
    """Fills in the report. Returns the step that the worker never finished, if there is one."""
    step = "starting"
    with progress(f"Checking {report['name']}", unit="check") as bar:
        try:
            while receiver.poll(timeout):
                match receiver.recv():
                    case "step", step:
                        pass
                    case "found", facts, count:
                        report |= facts
                        bar.reset(count)
                    case "checked", check:
                        report["checks"].append(check)
                        bar.update()
                    case "done", error:
                        report["error"] = error
                        return None
        except EOFError:
            pass
    return step


def _ending(code: int | None, timeout: int) -> str:
    if code is None:
        return f"gave no answer for {timeout} s"
    return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


def _work(request: Request, sender: Connection, log: Path) -> None:
    with log.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    try:
        _run_checks(request, sender)
        sender.send(("done", None))
    except Exception as error:
        sender.send(("done", describe_error(error)))


def _run_checks(request: Request, sender: Connection) -> None:
    sender.send(("step", f"importing {request.framework}"))
    runtime = Runtime(request.framework)
    sender.send(("step", "looking for devices"))
    devices = runtime.find_devices(request.device)
    cases = list(product(devices, request.layers, request.schemes, request.dtypes))
    described = [{"name": str(d), "architecture": device_target(d).architecture} for d in devices]
    sender.send(("found", {"version": str(runtime.lib.__version__), "devices": described}, len(cases)))
    for device, layer, scheme, dtype in cases:
        sender.send(("step", f"checking {layer} {scheme} in {dtype} on {device}"))
        check: Report = {"device": str(device), "layer": layer, "scheme": scheme, "dtype": dtype}
        check |= dict.fromkeys(["method", "reason", "error"])
        try:
            for method in CHECKS[layer](
                Case(runtime, device, get_config(scheme), dtype, np.random.default_rng(0))
            ):
                check |= {"method": method.name, "reason": method.reason}
        except Exception as error:
            check["error"] = describe_error(error)
        sender.send(("checked", check))
