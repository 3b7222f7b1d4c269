"""A model's size and KL divergence under every scheme: `python -m tests.benchmarks.accuracy`.

It runs in torch if that is installed, and else in Paddle with PaddleFormers.
"""

import argparse
import re
import sysconfig
import time
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer
from transformers.utils import logging

from docs.examples import demo
from qlayers import get_config
from qlayers._config.schemes import SCHEMES
from qlayers.cli.models import ModelRuntime

VARIANTS = {
    "wint4": [
        {"symmetric": False},
        {"group_size": 64},
        {"group_size": 64, "symmetric": False},
        {"group_size": 32},
        {"group_size": 32, "symmetric": False},
    ],
    "mxfp6": [{"element": "e2m3"}],
    "mxfp4": [{"activations": "mxfp4"}],
    "nvfp4": [{"activations": "nvfp4"}],
}


def texts_of(folder: str) -> dict[str, list[list[int]]]:
    """Two pages of Python's help, and the start of its licence, in rows of 384 tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    licence = " ".join(Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text().split())
    rows = np.reshape(tokenizer(licence, verbose=False).input_ids[: 4 * 384], (4, 384))
    return {"help": demo.sample_texts(tokenizer), "licence": rows.tolist()}


def logits_of(runtime: ModelRuntime, model: Any, row: list[int]) -> np.ndarray:
    with runtime.lib.no_grad():
        tokens = runtime.tensor(np.array([row]), runtime.framework.device(next(iter(model.parameters()))))
        return runtime.array(model(tokens, return_dict=True).logits[0])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=demo.MODEL, help="a Hub name or a folder")
    parser.add_argument("--revision", help="the branch, tag or commit of a Hub name")
    parser.add_argument("--only", default=".*", help="a pattern for rows, as in 'wint4,group_size=64|.*fp4'")
    parser.add_argument("--texts", nargs="+", default=["help"], choices=["help", "licence"])
    parser.add_argument("--calibrate", action="store_true", help="also on text that the model writes")
    parser.add_argument("--calibration-tokens", type=int, help="default: as in the product")
    return parser.parse_args()


def main() -> None:
    arguments, runtime = parse_arguments(), ModelRuntime("cpu")
    logging.disable_progress_bar()
    folder = demo.download(arguments.model, arguments.revision)
    texts = {name: rows for name, rows in texts_of(folder).items() if name in arguments.texts}
    model = runtime.load(Path(folder))
    exact = {name: [logits_of(runtime, model, row) for row in rows] for name, rows in texts.items()}
    print(f"{runtime.framework.name}, float32: {demo.megabytes(model.parameters()):.1f} MB")
    ways: dict[str, Any] = {"nearest": None}
    if arguments.calibrate:
        start = time.process_time()
        ways["calibrated"] = runtime.batches(model, Path(folder), None, arguments.calibration_tokens)
        print(f"Writing the text took {time.process_time() - start:.0f} s of CPU")

    def divergence(model: Any, name: str) -> float:
        found = (logits_of(runtime, model, row) for row in texts[name])
        return float(np.mean(list(map(demo.kl_divergence, exact[name], found))))

    print(f"| Scheme | Rounding | Model (MB) | {' | '.join(f'KL on {name}' for name in texts)} | CPU (s) |")
    for scheme in SCHEMES:
        for options in [{}, *VARIANTS.get(scheme, [])]:
            label = ",".join([scheme, *(f"{option}={value}" for option, value in options.items())])
            for way, batches in ways.items() if re.fullmatch(arguments.only, label) else ():
                del model
                start, config = time.process_time(), get_config(scheme, **options)
                model = runtime.ql.from_pretrained(folder, config, calibration=batches, dtype="float32")
                seconds, size = time.process_time() - start, demo.megabytes(model.parameters())
                figures = " | ".join(f"{divergence(model, name):.4f}" for name in texts)
                print(f"| {label} | {way} | {size:.1f} | {figures} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
