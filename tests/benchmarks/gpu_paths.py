"""Every method and scheme beside floats. A Hopper card runs what other platforms would get."""

import os
from typing import NamedTuple
from unittest.mock import patch

from qlayers.cli.bench import TABLE_SCHEMES, TABLE_TOKENS
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks.gpu_linear import compiled_weights, measure, summed
from tests.benchmarks.gpu_moe import MARLIN, beside_marlin
from tests.benchmarks.gpu_mot import beside_floats
from tests.benchmarks.gpu_results import OURS, cell, print_table, speedup
from tests.benchmarks.peers import CUBLAS, INVARIANT


class Path(NamedTuple):
    title: str
    environment: dict
    schemes: tuple = TABLE_SCHEMES
    rivals: tuple = ()  # besides cuBLAS, each for its own scheme


PATHS = {
    "hopper": Path("`cuda`", {}, rivals=(("Humming", "wint4+fp8"),)),
    "sm80": Path("`cuda` as sm_80", {"QLAYERS_CUDA_ARCH": "80"}, rivals=(MARLIN, ("Marlin", "wint8"))),
    "triton": Path("`triton`", {"QLAYERS_METHOD": "triton"}),
    "native": Path("`native`", {"QLAYERS_METHOD": "native"}, ("wint4",)),
    "framework": Path("`framework`", {"QLAYERS_METHOD": "framework"}),
}


def paths(results, options):
    """cuBLAS's time in bf16 over ours, summed over Llama-3-8B's four projections. Then other peers'."""
    rows = {}
    for title, rival, (races,) in _races(results, options, shapes.TABLE_MODELS, "bfloat16", 9):
        rows[title] = [cell(speedup(summed(race), *rival), "{:.2f}") for race in races.values()]
    print_table("Method and scheme, M", options.tokens or TABLE_TOKENS, rows)


def path_cliffs(results, options):
    """The same for the worst single projection of three other models."""
    for dtype in options.dtypes:
        rows = {}
        for title, rival, models in _races(results, options, shapes.CLIFF_MODELS, dtype, 3):
            ratios = [
                [speedup(one, *rival) for races in models for one in races[m].values()] for m in models[0]
            ]
            rows[title] = [cell(min(filter(None, column), default=None), "{:.2f}") for column in ratios]
        print_table(f"Method and scheme, {dtype}, M", options.tokens or TABLE_TOKENS, rows)


def path_moe(results, options):
    """Microseconds for Qwen3-30B-A3B's experts in `wint4`: our whole layer, and Marlin's two GEMMs."""
    rows = {}
    for path in (PATHS[name] for name in options.paths if name in ("hopper", "sm80", "triton")):
        with patch.dict(os.environ, path.environment):
            times = beside_marlin(results, section="path_moe", path=path.title).values()
        rows[path.title] = [cell(race.get((OURS, "wint4"))) for race in times]
        rows[f"Marlin over {path.title}"] = [
            cell(speedup(race, "wint4", [MARLIN]), "{:.2f}") for race in times
        ]
    print_table("Method, M", shapes.MOE_TOKENS, rows)


def path_mot(results, options):
    """The section `mot` on the other paths that have kernels for it."""
    for path in (PATHS[name] for name in options.paths if name in ("sm80", "triton")):
        print(f"### {path.title}\n")
        with patch.dict(os.environ, path.environment):
            beside_floats(results, {}, section="path_mot", path=path.title)


def invariance(results, options):
    """The time with QLAYERS_BATCH_INVARIANT=1 over that without, summed over Llama-3-8B's projections."""
    token_counts, rows = options.tokens or TABLE_TOKENS, {}
    contenders = [(OURS, scheme) for scheme in options.schemes]
    for setting in "01":  # Threads compile ahead, and they all have one environment.
        with patch.dict(os.environ, QLAYERS_BATCH_INVARIANT=setting):
            (weights,) = compiled_weights(shapes.TABLE_MODELS, "bfloat16", contenders, token_counts).values()
    contenders += [(INVARIANT, scheme) for scheme in options.schemes]
    races = measure(results, weights, contenders, token_counts, 9, section="invariance").values()
    for scheme in options.schemes:
        rows[f"`{scheme}`"] = [
            cell(speedup(summed(race), scheme, [(INVARIANT, scheme)]), "{:.2f}") for race in races
        ]
    print_table("M", token_counts, rows)


def _races(results, options, models, dtype, rounds):
    """For each row of a table: its title, our scheme with its peer, and every model's races."""
    token_counts = options.tokens or TABLE_TOKENS
    for path in map(PATHS.get, options.paths):
        schemes = [scheme for scheme in path.schemes if scheme in options.path_schemes]
        rivals = [rival for rival in path.rivals if rival[1] in schemes]
        contenders = [CUBLAS, *((OURS, scheme) for scheme in schemes), *rivals]
        with patch.dict(os.environ, path.environment):
            races = [
                measure(results, weights, contenders, token_counts, rounds, path=path.title, model=model)
                for model, weights in compiled_weights(models, dtype, contenders, token_counts).items()
            ]
        for scheme in schemes:
            yield f"{path.title}, `{scheme}`", (scheme, [CUBLAS]), races
        for name, scheme in rivals:
            yield f"{path.title}, `{scheme}`, against {name}", (scheme, [(name, scheme)]), races
