"""Random experts in NumPy, the layers made of them, and a check of a layer against float64."""

import numpy as np

from qlayers._config.config import activation_format, weight_format
from shared_kernels.epilogue import Gate
from shared_kernels.mapping import Routing
from tests import reference as formats
from tests.checks import CONFIGS, cpu_quantize
from tests.kits import random
from tests.layers.parallel.loads import uneven
from tests.ops import reference
from tests.ops.experts import numerics
from tests.ops.reference import Expert

PARTS = "w1", "w3", "w2"


def stacked(kit, array):
    """`[E, N, K]` in the framework's orientation."""
    return kit.tensor(array.swapaxes(1, 2) if kit.framework.transposed else array)


def load(layer, part, expert, state):
    for name, tensor in state.items():
        parameter = getattr(layer, f"{'w2' if part == 'w2' else 'w13'}_{name}")
        parameter.weight_loader(parameter, tensor, f"experts.{expert}.{part}.{name}", part, expert)


class Mixture:
    """Every part has a size of its own, so that a neighbour's scale would show."""

    def __init__(self, kit, rng, name, dtype="bfloat16", count=4, hidden=160, inner=96, bias=True):
        self.kit, self.rng, self.config, self.dtype = kit, rng, name and CONFIGS[name], dtype
        self.count, self.hidden, self.inner = count, hidden, inner
        self.floats, self.values, self.biases, self.input_scales = {}, {}, {}, {}
        for key in ((part, expert) for part in PARTS for expert in range(count)):
            self.renew(*key)
            if bias:
                self.biases[key] = random(rng, len(self.floats[key]), dtype, 0.5)

    def renew(self, part, expert):
        shape = (self.hidden, self.inner) if part == "w2" else (self.inner, self.hidden)
        floats = uneven(self.rng, shape, self.dtype, self.rng.uniform(0.2, 1) / shape[1] ** 0.5)
        self.floats[part, expert], self.values[part, expert] = floats, floats.astype(float)
        if self.config:
            format = weight_format(self.config, self.dtype)
            self.values[part, expert] = formats.dequantize(format, cpu_quantize(format, floats), shape[1])
            self.input_scales[part, expert] = self.config.input_scale

    def fused(self, arrays, *parts):
        return np.stack([np.concatenate([arrays[part, e] for part in parts]) for e in range(self.count)])

    def layer(self, top_k=2, **options):
        kit = self.kit
        if self.biases:
            options["w13_bias"] = kit.tensor(self.fused(self.biases, "w1", "w3"))
            options["w2_bias"] = kit.tensor(self.fused(self.biases, "w2"))
        w13, w2 = (stacked(kit, self.fused(self.floats, *parts)) for parts in (PARTS[:2], PARTS[2:]))
        return kit.ql.FusedMoE.from_float(w13, w2, top_k, self.config, **options)

    def blank(self, top_k=2, **options):
        usual = {"quant_config": self.config, "params_dtype": self.dtype, "device": self.kit.device}
        sizes = self.count, top_k, self.hidden, self.inner
        return self.kit.ql.FusedMoE(*sizes, has_bias=bool(self.biases), **usual | options)

    def state(self, part, expert):
        """What a checkpoint would hold. Each part is given a static input scale of its own."""
        kit, key = self.kit, (part, expert)
        state = kit.ql.quantize(kit.weight(self.floats[key]), self.config).state_dict()
        if "input_scale" in state:
            scale = np.float32(self.config.input_scale * (1 + expert + PARTS.index(part) / 4))
            state["input_scale"], self.input_scales[key] = kit.tensor(np.float32([scale])), float(scale)
        return state | ({"bias": kit.tensor(self.biases[key])} if self.biases else {})

    def fill(self, layer):
        for key in self.floats:
            load(layer, *key, self.state(*key))
        return layer

    def inputs(self, tokens):
        return random(self.rng, (tokens, self.hidden), self.dtype), random(self.rng, (tokens, self.count))

    def experts(self, rank=0, ranks=1):
        """A tensor-parallel rank's w13 and w2."""
        own, first, second = slice(rank * self.inner // ranks, (rank + 1) * self.inner // ranks), [], []
        for e in range(self.count):
            weight, bias = (
                np.concatenate([arrays[part, e][own] for part in PARTS[:2]]) if arrays else None
                for arrays in (self.values, self.biases)
            )
            scales = [self.input_scales.get((part, e)) for part in PARTS]
            first.append(Expert(weight, bias, scales[0] and max(scales[:2])))
            second.append(
                Expert(self.values["w2", e][:, own], None if rank else self.biases.get(("w2", e)), scales[2])
            )
        return first, second

    def expected(self, layer, x, ids, weights, gate=None, whole=False, **options):
        """y and its bounds, for the layer's slice of each expert unless `whole`."""
        rules = [numerics(weight._engine, x.dtype.name) for weight in layer._weights().values()]
        assert rules[0].activations == (self.config and activation_format(self.config))
        experts = self.experts() if whole else self.experts(layer.tp_rank, layer.tp_size)
        return reference.moe(x, ids, weights, *experts, gate or Gate(), rules[0], second=rules[1], **options)

    def check(self, layer, tokens=9, routing=None, correction=None, **options):
        """Runs the layer, and compares its routing and then its result with float64."""
        kit, (x, logits) = self.kit, self.inputs(tokens)
        y = kit.array(layer(kit.tensor(x), kit.tensor(logits)))
        weights, ids = map(kit.array, layer.select_experts(kit.tensor(x), kit.tensor(logits)))
        best, shares, _ = reference.route(logits, routing or Routing(layer.top_k, True), correction)
        assert np.array_equal(ids, best) and y.dtype == x.dtype
        reference.assert_within(weights, shares, 2.0**-19 * shares)
        reference.assert_within(y, *self.expected(layer, x, ids, weights, **options))

    def assert_held(self, layer, experts=None):
        """The layer holds exactly its slices of these experts."""
        for tensor, matrices in zip(
            layer.dequantized_weights(), self.experts(layer.tp_rank, layer.tp_size), strict=True
        ):
            held = self.kit.array(tensor)
            held = held.swapaxes(1, 2) if self.kit.framework.transposed else held
            np.testing.assert_array_equal(
                held, np.float32([matrices[e].weight for e in experts or range(self.count)])
            )
