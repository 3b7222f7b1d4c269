"""Random MoT and MoE operands that run on a kit and check themselves against the reference."""

import numpy as np

from qlayers._ops.moe import moe_experts
from qlayers._ops.mot import mot_linear
from shared_kernels.epilogue import Gate
from tests.kits import random, same_bytes
from tests.ops import reference
from tests.ops.experts import numerics, single, stack
from tests.ops.reference import assert_within


class Pair:
    def __init__(self, kit, rng, kind, dtype, n, k, biases=(True, True)):
        self.kit, self.dtype = kit, dtype
        self.weights, self.experts = zip(
            *(single(kit, rng, kind, dtype, n, k, b) for b in biases), strict=True
        )

    def __call__(self, x, lists):
        return mot_linear(self.kit.tensor(x), tuple(map(self.kit.tensor, lists)), self.weights)

    def check(self, x, lists, outputs=None):
        y, ids = map(self.kit.array, outputs or self(x, lists))
        rules = numerics(self.weights[0].engine, self.dtype)
        expected, bounds, owners = reference.mot(x.reshape(-1, x.shape[-1]), lists, self.experts, rules)
        assert y.dtype == x.dtype and same_bytes(ids, np.int32(owners).reshape(x.shape[:-1]))
        reference.assert_within(y, *(array.reshape(*x.shape[:-1], -1) for array in (expected, bounds)))


def split(rng, tokens, first):
    return np.split(rng.permutation(tokens), [first])


class Recorded:
    """A product that leaves its result in a list."""

    def __init__(self, product, results):
        self._product, self._results = product, results

    def __getattr__(self, name):
        return getattr(self._product, name)

    def __call__(self, x, rows, y, *rest):
        self._product(x, rows, y, *rest)
        self._results.append(y)


class Block:
    def __init__(self, kit, rng, kind, dtype="bfloat16", count=5, hidden=128, inner=64, bias=True, w2=None):
        self.kit, self.rng, self.dtype, self.hidden, self.gate = kit, rng, dtype, hidden, Gate()
        self.w13, self.first = stack(kit, rng, kind, dtype, count, 2 * inner, hidden, True, bias)
        second_kind, inputs = w2 or (kind, inner)
        self.w2, self.second = stack(kit, rng, second_kind, dtype, count, hidden, inputs, False, bias)
        self.results = []
        for engine in self.w13.engine, self.w2.engine:
            engine.product = lambda request, bind=engine.product: Recorded(bind(request), self.results)

    def inputs(self, tokens, top_k=2, experts=None):
        ids = np.argsort(self.rng.random((tokens, experts or len(self.first))))[:, :top_k]
        weights = np.float32(self.rng.uniform(0.1, 1, ids.shape))
        return random(self.rng, (tokens, self.hidden), self.dtype), np.int32(ids), weights

    def __call__(self, *operands, **options):
        def convert(value):
            return self.kit.tensor(value) if isinstance(value, np.ndarray) else value

        options = {name: convert(value) for name, value in options.items()}
        return moe_experts(*map(convert, operands), self.w13, self.w2, self.gate, **options)

    def check(self, x, ids, weights, y=None, x_format=None, **options):
        y = self.kit.array(self(x, ids, weights, **options) if y is None else y)
        middle, results = (self.kit.array(t).reshape(ids.size, -1) for t in self.results[-2:])
        rules, second = (numerics(weights.engine, self.dtype) for weights in (self.w13, self.w2))
        rules = rules._replace(activations=x_format or rules.activations)
        owners = reference.local_ids(ids, len(self.first), options.get("expert_map"))
        middle[owners < 0] = results[owners < 0] = 0
        factors = weights.ravel() if options.get("weight_on_input") else None

        inputs = reference.seen_by_slot(rules.activations, x, owners, self.first, ids.shape[1])
        assert_within(middle, *reference.products(inputs, owners, self.first, rules, self.gate, factors))
        middle = middle[:, options.get("columns", slice(None))]
        inputs = reference.seen_by_slot(second.activations, middle, owners, self.second)
        assert_within(results, *reference.products(inputs, owners, self.second, second))
        shares = weights if factors is None else np.ones(ids.shape)
        exact = np.zeros(results.shape)
        assert_within(
            y, *reference.combined(np.float64(results), exact, shares, options.get("addend"), self.dtype)
        )
        whole = reference.moe(
            x, ids, weights, self.first, self.second, self.gate, rules, second=second, **options
        )
        assert_within(y, *whole)
        assert y.dtype == x.dtype
        return y
