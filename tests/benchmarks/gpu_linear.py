"""Dense layers beside their peers: the main table, and the search for cliffs at other sizes."""

from functools import partial

import torch

import qlayers.torch as ql
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks import peers, timing
from tests.benchmarks.gpu_results import OURS, cell, print_table, speedup, weights_of

# Dense 16-bit TFLOPS, from NVIDIA's data sheets. FP8 has twice as many.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}
CLIFF = 0.8


def table(results, options):
    """Microseconds summed over Llama-3-8B's four projections, in bf16."""
    token_counts = options.tokens or shapes.TABLE_TOKENS
    contenders = peers.contenders_of(options.schemes, bundled=True)
    weights = compiled_weights(shapes.TABLE_MODELS, "bfloat16", contenders, token_counts)
    bandwidth = timing.bytes_per_microsecond()
    results.record(section="table", bytes_per_microsecond=bandwidth)
    print(f"Memory's limit is the measured {bandwidth / 1e6:.2f} TB/s.", end=" ")
    print(f"The tensor cores' is {cell(options.peak_tflops, '{:g}')} TFLOPS, and twice that in FP8.\n")
    for model, projections in weights.items():
        races = measure(results, projections, contenders, token_counts, 9, section="table", model=model)
        totals = [summed(race) for race in races.values()]
        for scheme in options.schemes:
            rivals = peers.peers_of(scheme, bundled=True)
            rows = {
                peers.title(one): [cell(times.get(one)) for times in totals]
                for one in [(OURS, scheme), *rivals]
            }
            rows["Fastest peer over qlayers"] = [
                cell(speedup(t, scheme, rivals), "**{:.2f}**") for t in totals
            ]
            limits = _limits(projections.values(), scheme, token_counts, bandwidth, options.peak_tflops)
            rows["Share of the limit"] = [
                f"{least / times[OURS, scheme]:.0%} {limit}" if (OURS, scheme) in times else cell(None)
                for (least, limit), times in zip(limits, totals, strict=True)
            ]
            print_table(f"`{scheme}`, M", token_counts, rows)


def cliffs(results, options):
    """The fastest peer's time over ours, summed over a model's projections, and for the worst of them."""
    token_counts = options.tokens or shapes.CLIFF_TOKENS
    contenders = peers.contenders_of(options.schemes)
    for dtype in options.dtypes:
        points = []
        for model, weights in compiled_weights(shapes.CLIFF_MODELS, dtype, contenders, token_counts).items():
            races = measure(results, weights, contenders, token_counts, 5, section="cliffs", model=model)
            rows = {}
            for scheme in options.schemes:
                rivals, cells = peers.peers_of(scheme), rows.setdefault(f"`{scheme}`", [])
                for tokens, race in races.items():
                    ratios = {name: ratio for name in race if (ratio := speedup(race[name], scheme, rivals))}
                    points += [(r, f"`{scheme}`, {model}, {name}, M={tokens}") for name, r in ratios.items()]
                    total = speedup(summed(race), scheme, rivals)
                    cells.append(f"{total:.2f} ({min(ratios.values()):.2f})" if total else cell(None))
            print_table(f"{model}, {dtype}, M", token_counts, rows)
        under = sum(ratio < CLIFF for ratio, _ in points)
        print(f"In {dtype}, {under} of {len(points)} single points are under {CLIFF}. The worst:\n")
        print(*(f"- {ratio:.2f}: {where}" for ratio, where in sorted(points)[:5]), "", sep="\n", flush=True)


def compiled_weights(models, dtype, contenders, token_counts):
    """Random weights by model and projection, with every contender's kernels compiled for them."""
    weights = {
        model: {
            name: peers.random_weight(*shape, dtype=getattr(torch, dtype)) for name, shape in sizes.items()
        }
        for model, sizes in models.items()
    }
    every = [weight for projections in weights.values() for weight in projections.values()]
    peers.compile_linears(contenders, every, token_counts)
    return weights


def measure(results, weights, contenders, token_counts, rounds, **labels):
    """Microseconds by token count, projection and contender."""
    races = {tokens: {} for tokens in token_counts}
    for projection, weight in weights.items():
        (n, k), dtype = weight.shape, str(weight.dtype).removeprefix("torch.")
        labels |= {"projection": projection, "n": n, "k": k, "dtype": dtype}
        layers = {}
        for contender in contenders:
            with results.attempt(*contender, **labels):
                count = timing.copies(_weight_bytes(weight, contender[1]))
                layers[contender] = peers.make_copies(contender, weight, count)
        for tokens in token_counts:
            x = peers.normal(tokens, k, dtype=weight.dtype)
            expected = x.float() @ weight.float().T
            entries = {
                one: partial(peers.checked_calls, many, one[1], [x], expected) for one, many in layers.items()
            }
            races[tokens][projection] = results.race(entries, rounds, **labels, tokens=tokens)
    return races


def summed(race):
    """Over the projections, for the contenders that ran them all."""
    first, *_ = every = list(race.values())
    return {one: sum(times[one] for times in every) for one in first if all(one in times for times in every)}


def _weight_bytes(weight, scheme):
    return weight.numel() * shapes.WEIGHT_BITS.get(weights_of(scheme), 8) / 8


def _limits(weights, scheme, token_counts, bandwidth, peak_tflops):
    """For each token count, the fewest microseconds that the card allows, and which limit sets them."""
    stored = sum(_weight_bytes(weight, scheme) for weight in weights)
    token_bytes = sum(sum(weight.shape) * weight.itemsize for weight in weights)
    token_flops = sum(2 * weight.numel() for weight in weights)
    for tokens in token_counts:
        bounds = [((stored + tokens * token_bytes) / bandwidth, "memory")]
        if peak_tflops:
            peak = peak_tflops * 1e6 * (2 if ql.get_config(scheme).activations else 1)
            bounds.append((tokens * token_flops / peak, "tensor cores"))
        yield max(bounds)
