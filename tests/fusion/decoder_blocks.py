"""A small decoder block in either framework, and its comparison with a fused copy."""

import copy
import warnings

from tests.fusion.standins import fused_in
from tests.fusion.test_fuse import assert_near
from tests.kits import random

K, INNER = 256, 384
ATTENTION, MLP = [("norm", 2 * K), ("residual", K)], [("norm", INNER), ("residual", K)]


def rms(norm, x, centre=False):
    wide = x.to(norm.lib.float32)
    wide = wide - wide.mean(-1, keepdim=True) if centre else wide
    return (wide * ((wide * wide).mean(-1, keepdim=True) + norm.eps).rsqrt()).to(x.dtype)


def llama_norm(norm, x):
    return norm.gain * rms(norm, x)


def attend(module, x):
    assert x.shape[-1] == K
    return module.o(module.q(x) * module.k(x).tanh())


def gate(module, x):
    return module.down(module.lib.nn.functional.silu(module.gate(x)) * module.up(x))


def llama(block, x):
    x = x + block.attention(block.first(x))
    return x + block.mlp(block.second(x))


class Forward:
    def forward(self, x):
        return self.function(self, x)


def module_of(kit, function, **members):
    name = f"{kit.name.title()}Module"  # Pickles look for it here.
    kind = globals().setdefault(
        name, type(name, (Forward, kit.Module), {"__module__": __name__, "lib": kit.lib})
    )
    module = kind()
    for key, value in {"function": function, **members}.items():
        setattr(module, key, value)
    return module


def gain_of(kit, rng):
    return kit.framework.parameter(kit.tensor((1 + random(rng, K, scale=0.3)).astype(kit.dtype)))


def block_of(kit, rng, function=llama, norm=llama_norm, scheme="wint4"):
    def linears(**shapes):
        return {
            name: kit.layer(random(rng, shape, kit.dtype, 0.05), scheme) for name, shape in shapes.items()
        }

    block = module_of(
        kit,
        function,
        first=module_of(kit, norm, gain=gain_of(kit, rng), other=1.0, eps=1e-5),
        attention=module_of(kit, attend, **linears(q=(K, K), k=(K, K), o=(K, K))),
        second=module_of(kit, norm, gain=gain_of(kit, rng), other=1.0, eps=1e-5),
        mlp=module_of(kit, gate, **linears(gate=(INNER, K), up=(INNER, K), down=(K, INNER))),
    )
    block.eval()
    return block


def pair_of(kit, block):
    """A fused copy and the block, and what `fuse` said."""
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("always", "fuse leaves")
        fused = kit.ql.fuse(copy.deepcopy(block))
    return (fused, block), [text for one in said if (text := str(one.message)).startswith("fuse leaves")]


def steps_of(kit, rng, blocks, tokens=2):
    """What kernels take in, once it is sure that both compute the same."""
    x = kit.tensor(random(rng, (1, tokens, K), kit.dtype, 3))
    (y, steps), (expected, _) = (fused_in(kit, block, x) for block in blocks)
    for pair in zip(*(one if isinstance(one, tuple) else [one] for one in (y, expected)), strict=True):
        assert isinstance(pair[0], kit.framework.tensor_type)
        assert_near(kit, *pair, 0.02 if kit.on_gpu else 1e-5)
    return steps
