"""Times the public layers beside their peers on an NVIDIA GPU, and prints the results as Markdown.

    python tests/benchmarks/bundle/prepare.py peers && bash peers/setup.sh
    PYTHONPATH=/tmp/peers/site python -m tests.benchmarks.gpu_all --points points.jsonl

Every contender is checked before it is timed. One that fails is reported on stderr and shown as n/a.
"""

import argparse
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch

from qlayers.cli.bench import TABLE_SCHEMES
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks import timing
from tests.benchmarks.gpu_decoder import decoder
from tests.benchmarks.gpu_functional import functional
from tests.benchmarks.gpu_fusing import compiled, fusing
from tests.benchmarks.gpu_host import host, startup
from tests.benchmarks.gpu_linear import PEAK_TFLOPS, cliffs, table
from tests.benchmarks.gpu_moe import moe
from tests.benchmarks.gpu_mot import mot
from tests.benchmarks.gpu_paths import PATHS, invariance, path_cliffs, path_moe, path_mot, paths
from tests.benchmarks.gpu_results import OURS, Results

SECTIONS = {
    one.__name__: one
    for one in (
        table,
        host,
        decoder,
        fusing,
        compiled,
        mot,
        moe,
        startup,
        cliffs,
        invariance,
        functional,
        paths,
        path_moe,
        path_mot,
        path_cliffs,
    )
}
DTYPES = "bfloat16", "float16"


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--sections", nargs="+", default=list(SECTIONS), choices=SECTIONS, help="run in the order given")
    add("--schemes", nargs="+", choices=TABLE_SCHEMES, help="only these, of the dense layers")
    add("--paths", nargs="+", default=list(PATHS), choices=PATHS, help="for the sections of that name")
    add("--tokens", nargs="+", type=int, help="other token counts for the dense layers")
    add("--dtypes", nargs="+", default=DTYPES, choices=DTYPES, help="for cliffs")
    add("--peak-tflops", type=float, help="the card's dense 16-bit peak, if it is no H100 SXM or H200 SXM")
    add("--points", type=Path, help="add every measurement to this file, as JSON lines")
    options = parser.parse_args()
    options.path_schemes, options.schemes = (
        options.schemes or TABLE_SCHEMES,
        options.schemes or shapes.SCHEMES,
    )
    return options


@torch.no_grad()
def main():
    options = parse_options()
    results, card = Results(options.points), timing.start()
    options.peak_tflops = options.peak_tflops or PEAK_TFLOPS.get(card)
    torch.manual_seed(0)
    versions = {"torch": torch.__version__, "humming": version("humming-kernels")}
    results.record(card=card, **versions)
    print(f"{card}, torch {versions['torch']}, Humming {versions['humming']}\n")
    we_failed = False
    for name in options.sections:
        print(f"## {name}\n\n{SECTIONS[name].__doc__}\n", flush=True)
        began = time.perf_counter()
        with results.attempt(OURS, section=name):
            SECTIONS[name](results, options)
        we_failed |= results.summarize_failures()
        print(f"{name} took {time.perf_counter() - began:.0f} s", file=sys.stderr)
    return int(we_failed)


if __name__ == "__main__":
    sys.exit(main())
