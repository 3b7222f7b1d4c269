"""One small transformer for both frameworks, with separate or fused projections and room for mistakes."""

import numpy as np

from tests.kits import random

WIDTH, KV, INNER, GROUPS = 64, 32, 96, 2
SHAPES = {
    "q_proj": (WIDTH, WIDTH),
    "k_proj": (KV, WIDTH),
    "v_proj": (KV, WIDTH),
    "o_proj": (WIDTH, WIDTH),
    "gate_proj": (INNER, WIDTH),
    "up_proj": (INNER, WIDTH),
    "down_proj": (WIDTH, INNER),
}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def float_weights():
    rng = np.random.default_rng(0)
    return [
        {
            name: (random(rng, shape, scale=0.12), random(rng, shape[0], scale=0.1))
            for name, shape in SHAPES.items()
        }
        for _ in range(2)
    ]


def interleave(parts, groups):
    """Along the first axis, one group of each part after another."""
    return np.concatenate(
        [piece for group in zip(*(np.split(p, groups) for p in parts), strict=True) for piece in group]
    )


def build(kit, weights=None, fused=False, groups=1, dtype="float32"):
    lib = kit.lib

    class Norm(kit.Module):
        eps = 1e-6

        def forward(self, x):
            return x * lib.rsqrt((x * x).mean(-1, keepdim=True) + self.eps)

    class Block(kit.Module):
        score_scale = residual_scale = 1.0

        def __init__(self, tensors):
            super().__init__()
            self.norm, tensors = Norm(), dict(tensors)
            for name, parts in FUSED.items() if fused else ():
                count = groups if name == "qkv_proj" else 1
                tensors[name] = [interleave(p, count) for p in zip(*map(tensors.pop, parts), strict=True)]
            for name, arrays in tensors.items():
                setattr(self, name, kit.float_linear(*(array.astype(dtype) for array in arrays)))

        def project(self, name, x, count=1):
            if not fused:
                return [getattr(self, part)(x) for part in FUSED[name]]
            y, parts, start = getattr(self, name)(x).reshape([len(x), count, -1]), [], 0
            for width in (SHAPES[part][0] // count for part in FUSED[name]):
                parts.append(y[:, :, start : start + width].reshape([len(x), -1]))
                start += width
            return parts

        def forward(self, x):
            q, k, v = self.project("qkv_proj", self.norm(x), groups)
            scores = lib.nn.functional.softmax((q[:, :KV] + q[:, KV:]) @ k.T * (self.score_scale / 8), -1)
            x = x + self.o_proj(lib.concat([scores @ v] * 2, -1))
            gate, up = self.project("gate_up_proj", x)
            return x * self.residual_scale + self.down_proj(lib.nn.functional.silu(gate) * up)

    return kit.nn.Sequential(*map(Block, weights or float_weights()))


def tokens(kit, count=9, dtype="float32"):
    return kit.tensor(random(np.random.default_rng(1), (count, WIDTH), dtype))
