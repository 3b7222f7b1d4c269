"""A compact Llama for Paddle that reads Hugging Face checkpoints. Its linears are plain `nn.Linear`."""

import json
from pathlib import Path
from types import SimpleNamespace

import paddle
from paddle import Tensor, nn
from safetensors.paddle import load_file

Cache = list[Tensor]  # one layer's keys and values so far


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias_attr=False)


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
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.kv_heads, self.head_size = config.num_key_value_heads, config.head_dim
        queries, keys = config.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        self.q_proj = linear(config.hidden_size, queries)
        self.k_proj = linear(config.hidden_size, keys)
        self.v_proj = linear(config.hidden_size, keys)
        self.o_proj = linear(queries, config.hidden_size)

    def heads(self, x: Tensor) -> Tensor:
        """[tokens, width] to [KV heads, heads that share one, tokens, head size]."""
        return x.reshape([len(x), self.kv_heads, -1, self.head_size]).transpose([1, 2, 0, 3])

    def forward(self, x: Tensor, angles: Tensor, mask: Tensor, cache: Cache) -> Tensor:
        queries = rotate(self.heads(self.q_proj(x)), angles)
        new = [rotate(self.heads(self.k_proj(x)), angles), self.heads(self.v_proj(x))]
        cache[:] = [paddle.concat(pair, 2) for pair in zip(cache, new, strict=True)] if cache else new
        keys, values = cache
        scores = paddle.matmul(queries, keys, transpose_y=True) * self.head_size**-0.5 + mask
        mixed = paddle.matmul(nn.functional.softmax(scores), values)
        return self.o_proj(mixed.transpose([2, 0, 1, 3]).reshape([len(x), -1]))


class MLP(nn.Layer):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = RMSNorm(config), MLP(config)

    def forward(self, x: Tensor, angles: Tensor, mask: Tensor, cache: Cache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), angles, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    """One sequence at a time, in float32."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.LayerList([Block(config) for _ in range(config.num_hidden_layers)])
        self.norm = RMSNorm(config)
        self.lm_head = None if config.tie_word_embeddings else linear(config.hidden_size, config.vocab_size)

    @classmethod
    def from_pretrained(cls, folder: str | Path) -> "Llama":
        settings = json.loads(Path(folder, "config.json").read_text())
        rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            raise ValueError("this example has only the default rotary embedding")
        head_dim = settings["hidden_size"] // settings["num_attention_heads"]
        model = cls(SimpleNamespace(**{"head_dim": head_dim, **settings, **rope}))
        state = {}
        for name, tensor in load_file(Path(folder, "model.safetensors")).items():
            is_linear = name.endswith(("proj.weight", "lm_head.weight"))
            state[name.removeprefix("model.")] = (tensor.T if is_linear else tensor).cast("float32")
        model.load_state_dict(state)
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
