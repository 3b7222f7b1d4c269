"""A compact Llama for Paddle on the tensor-parallel layers. It reads Hugging Face checkpoints.

python paddle_llama.py --scheme wint8
python local_ranks.py 3 paddle_llama.py --scheme wint8
"""

import argparse
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor, distributed, nn
from safetensors import safe_open

import qlayers.paddle as ql

Cache = list[Tensor]  # one layer's keys and values so far

# Where a checkpoint's separate projections go: the fused layer, and the shard id.
FUSED = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}


class RMSNorm(nn.Layer):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.weight = self.create_parameter([config.hidden_size])
        self.eps = config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Layer):
    """Each rank has some of the heads, and their part of the cache."""

    def __init__(self, config: SimpleNamespace, **options: Any) -> None:
        super().__init__()
        hidden, heads, self.head_size = config.hidden_size, config.num_attention_heads, config.head_dim
        self.qkv_proj = ql.QKVParallelLinear(
            hidden, self.head_size, heads, config.num_key_value_heads, **options
        )
        self.o_proj = ql.RowParallelLinear(heads * self.head_size, hidden, **options)
        self.kv_heads = self.qkv_proj.num_kv_heads

    def heads(self, x: Tensor) -> Tensor:
        """[tokens, width] to [KV heads, heads that share one, tokens, head size]."""
        return x.reshape([len(x), self.kv_heads, -1, self.head_size]).transpose([1, 2, 0, 3])

    def forward(self, x: Tensor, angles: Tensor, mask: Tensor, cache: Cache) -> Tensor:
        q, k, v = map(self.heads, self.qkv_proj(x).split(self.qkv_proj.output_partition_sizes, -1))
        queries, new = rotate(q, angles), [rotate(k, angles), v]
        cache[:] = [paddle.concat(pair, 2) for pair in zip(cache, new, strict=True)] if cache else new
        keys, values = cache
        scores = paddle.matmul(queries, keys, transpose_y=True) * self.head_size**-0.5 + mask
        mixed = paddle.matmul(nn.functional.softmax(scores), values)
        return self.o_proj(mixed.transpose([2, 0, 1, 3]).reshape([len(x), -1]))


class MLP(nn.Layer):
    def __init__(self, config: SimpleNamespace, **options: Any) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_up_proj = ql.MergedColumnParallelLinear(hidden, [inner, inner], **options)
        self.down_proj = ql.RowParallelLinear(inner, hidden, **options)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(nn.functional.silu(gate) * up)


class Block(nn.Layer):
    def __init__(self, config: SimpleNamespace, **options: Any) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(config), Attention(config, **options)
        self.post_attention_layernorm, self.mlp = RMSNorm(config), MLP(config, **options)

    def forward(self, x: Tensor, angles: Tensor, mask: Tensor, cache: Cache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), angles, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    """One sequence at a time, in float32. `options`, such as `quant_config`, go to the blocks' linears."""

    def __init__(self, config: SimpleNamespace, **options: Any) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.LayerList([Block(config, **options) for _ in range(config.num_hidden_layers)])
        self.norm = RMSNorm(config)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else ql.ReplicatedLinear(config.hidden_size, config.vocab_size)

    @classmethod
    def from_pretrained(cls, folder: str | Path, **options: Any) -> "Llama":
        settings = json.loads(Path(folder, "config.json").read_text())
        rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            raise ValueError("this example has only the default rotary embedding")
        head_dim = settings["hidden_size"] // settings["num_attention_heads"]
        config = SimpleNamespace(**{"head_dim": head_dim, **settings, **rope})
        if "quantization_config" in settings:
            with paddle.LazyGuard():
                model = cls(config, **options)
            as_in_files = {"model": model} | ({"lm_head": model.lm_head} if model.lm_head else {})
            ql.load_checkpoint(nn.LayerDict(as_in_files), folder)
            return model
        model = cls(config, **options)
        parameters = dict(model.named_parameters())
        with safe_open(Path(folder, "model.safetensors"), "paddle") as file:
            for key in file.offset_keys():
                *path, layer, name = key.removeprefix("model.").split(".")
                layer, shard_id = FUSED.get(layer, (layer, None))
                parameter, tensor = parameters[".".join([*path, layer, name])], file.get_tensor(key)
                if hasattr(parameter, "weight_loader"):
                    parameter.weight_loader(parameter, tensor.T, shard_id)
                else:
                    parameter.set_value(tensor.cast("float32"))
        for layer in model.sublayers():
            if hasattr(layer, "process_weights_after_loading"):
                layer.process_weights_after_loading()
        return model

    def forward(self, tokens: Tensor, caches: list[Cache] | None = None) -> Tensor:
        """Logits for each of `tokens`, which follow those already in `caches`."""
        caches = caches or [[] for _ in self.layers]
        start = caches[0][0].shape[2] if caches[0] else 0
        end, size = start + len(tokens), self.config.head_dim
        frequencies = 1 / self.config.rope_theta ** (paddle.arange(0, size, 2, dtype="float32") / size)
        angles = paddle.outer(paddle.arange(start, end, dtype="float32"), frequencies)
        mask = paddle.triu(paddle.full([len(tokens), end], -1e30), start + 1)
        x = self.embed_tokens(tokens)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, angles, mask, cache)
        x = self.norm(x)
        return (
            self.lm_head(x) if self.lm_head else paddle.matmul(x, self.embed_tokens.weight, transpose_y=True)
        )

    @paddle.no_grad()
    def generate(self, prompt: list[int], limit: int, stop: int) -> list[int]:
        caches: list[Cache] = [[] for _ in self.layers]
        tokens: list[int] = []
        while len(tokens) < limit and stop not in tokens[-1:]:
            tokens.append(int(self(paddle.to_tensor(tokens[-1:] or prompt), caches)[-1].argmax()))
        return tokens


def main() -> None:
    from demo import MODEL, chat_prompt, download
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Answers a prompt, on as many ranks as were started.")
    parser.add_argument("--model", default=MODEL, help="a Hub name or a folder")
    parser.add_argument("--revision", help="the branch, tag or commit of a Hub name")
    parser.add_argument("--scheme", help="unquantized by default")
    parser.add_argument("--prompt", default="What is gravity?")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()

    if distributed.get_world_size() > 1:
        distributed.init_parallel_env()
    folder = download(options.model, options.revision)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = Llama.from_pretrained(folder, quant_config=options.scheme)
    answer = model.generate(chat_prompt(tokenizer, options.prompt), options.tokens, tokenizer.eos_token_id)
    if distributed.get_rank() == 0:
        print(tokenizer.decode(answer, skip_special_tokens=True))


if __name__ == "__main__":
    main()
