"""A BAGEL-shaped decoder block in torch, whose four projections are MoT layers.

python bagel_block.py --scheme wfp8afp8 --device cuda

It saves a random block under BAGEL's names, with a float linear for each expert and projection, loads
that into the fused block, and compares the two. Rotary embeddings and the q and k norms are left out.
"""

import argparse
import tempfile
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import qlayers.torch as ql


class Sizes(NamedTuple):
    hidden: int
    inner: int
    head: int
    heads: int
    kv_heads: int


BAGEL, SMALL = Sizes(3584, 18944, 128, 28, 4), Sizes(256, 640, 32, 8, 2)


class Block(nn.Module):
    packed_modules_mapping = {  # noqa: RUF012
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "qkv_proj.gen_exp": ["q_proj_moe_gen", "k_proj_moe_gen", "v_proj_moe_gen"],
        "o_proj.gen_exp": ["o_proj_moe_gen"],
        "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.gate_up_proj.gen_exp": ["mlp_moe_gen.gate_proj", "mlp_moe_gen.up_proj"],
        "mlp.down_proj.gen_exp": ["mlp_moe_gen.down_proj"],
    }

    def __init__(self, sizes: Sizes, scheme: str | None) -> None:
        super().__init__()
        hidden, inner, head, heads, kv_heads = self.sizes = sizes
        options = {"quant_config": scheme, "return_bias": False}
        add_norms(self, hidden)
        self.self_attn, self.mlp = attention, mlp = nn.Module(), nn.Module()
        attention.qkv_proj = ql.MoTQKVParallelLinear(
            hidden, head, heads, kv_heads, bias=True, vae_bias=True, **options
        )
        attention.o_proj = ql.MoTRowParallelLinear(heads * head, hidden, **options)
        mlp.gate_up_proj = ql.MoTMergedColumnParallelLinear(hidden, [inner, inner], **options)
        mlp.down_proj = ql.MoTRowParallelLinear(inner, hidden, **options)

    def forward(self, x: Tensor, text: Tensor, vae: Tensor) -> Tensor:
        attention, mlp = self.self_attn, self.mlp
        qkv = attention.qkv_proj(apart(self, "input_layernorm{}", x, text, vae), text, vae)
        q, k, v = qkv.split(attention.qkv_proj.output_partition_sizes, -1)
        x = x + attention.o_proj(attend(q, k, v, self.sizes.head), text, vae)
        gate_up = mlp.gate_up_proj(apart(self, "post_attention_layernorm{}", x, text, vae), text, vae)
        gate, up = gate_up.chunk(2, -1)
        return x + mlp.down_proj(functional.silu(gate) * up, text, vae)


class FloatBlock(nn.Module):
    """The same with fourteen plain linears."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden, inner, head, heads, kv_heads = self.sizes = sizes
        add_norms(self, hidden)
        self.self_attn = nn.Module()
        for expert in "", "_moe_gen":
            for name, count in {"q": heads, "k": kv_heads, "v": kv_heads}.items():
                self.self_attn.add_module(f"{name}_proj{expert}", nn.Linear(hidden, count * head))
            self.self_attn.add_module(f"o_proj{expert}", nn.Linear(heads * head, hidden, bias=False))
            shapes = {"gate_proj": (hidden, inner), "up_proj": (hidden, inner), "down_proj": (inner, hidden)}
            linears = {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
            self.add_module(f"mlp{expert}", nn.ModuleDict(linears))

    def forward(self, x: Tensor, text: Tensor, vae: Tensor) -> Tensor:
        def call(path: str, x: Tensor) -> Tensor:
            return apart(self, path, x, text, vae)

        normed = call("input_layernorm{}", x)
        q, k, v = (call(f"self_attn.{name}_proj{{}}", normed) for name in "qkv")
        x = x + call("self_attn.o_proj{}", attend(q, k, v, self.sizes.head))
        normed = call("post_attention_layernorm{}", x)
        gate, up = call("mlp{}.gate_proj", normed), call("mlp{}.up_proj", normed)
        return x + call("mlp{}.down_proj", functional.silu(gate) * up)


def add_norms(block: nn.Module, hidden: int) -> None:
    for name in "input_layernorm", "post_attention_layernorm":
        for expert in "", "_moe_gen":
            block.add_module(name + expert, nn.RMSNorm(hidden, eps=1e-6))


def apart(block: nn.Module, path: str, x: Tensor, text: Tensor, vae: Tensor) -> Tensor:
    """Gathers each expert's tokens, runs its module, and scatters the results."""
    first = block.get_submodule(path.format(""))(x[text])
    y = first.new_zeros(len(x), first.shape[1])
    y[text], y[vae] = first, block.get_submodule(path.format("_moe_gen"))(x[vae])
    return y


def attend(q: Tensor, k: Tensor, v: Tensor, head: int) -> Tensor:
    q, k, v = (t.unflatten(-1, (-1, head)).transpose(0, 1)[None] for t in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)[0].transpose(0, 1).flatten(1)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description="A BAGEL-shaped block on MoT layers")
    parser.add_argument("--scheme", help="unquantized by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--full-size", action="store_true", help="the sizes of BAGEL-7B")
    options = parser.parse_args(arguments)
    sizes = BAGEL if options.full_size else SMALL

    torch.manual_seed(0)
    with torch.device(options.device):
        plain, fused = FloatBlock(sizes), Block(sizes, options.scheme)
        # An image's tokens lie between two of text, which mark its start and end.
        x, text, vae = torch.randn(66, sizes.hidden), torch.tensor([0, 65]), torch.arange(1, 65)
    with tempfile.TemporaryDirectory() as folder:
        ql.save_checkpoint(plain, folder)
        ql.load_checkpoint(fused, folder)

    expected, got = plain(x, text, vae) - x, fused(x, text, vae) - x
    error = ((got - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    method = fused.mlp.down_proj.method.name
    print(f"{options.scheme or 'unquantized'} on {method}: the worst token's relative error is {error:.1e}")
    return error


if __name__ == "__main__":
    main()
