"""Plain Paddle in the place of the GPU kernels that a float model needs."""

import paddle
from paddle.nn import functional as F


class Attention:
    """Causal, with no rotary, sinks or cache."""

    def forward(self, q, k, v, qkv, latent, rotary_key, layer, step):
        return _attend(q, k, v, qkv, latent, rotary_key, layer.num_heads, layer.kv_num_heads, layer.head_dim)


@paddle.jit.marker.unified  # A graph takes it whole, as it does a compiled op.
def _attend(q, k, v, qkv, latent, rotary_key, heads, kv_heads, size):
    if qkv is not None:
        q, k, v = qkv.reshape([-1, heads + 2 * kv_heads, size]).split([heads, kv_heads, kv_heads], 1)
        k, v = (part.astype("float32").repeat_interleave(heads // kv_heads, 1) for part in (k, v))
    elif k is None:  # MLA's decoding, in which all heads attend to the latent vectors
        v = latent[:, None]
        k = paddle.concat([v, rotary_key], -1)
        q = q.reshape([q.shape[0], -1, k.shape[-1]])
    dtype = q.dtype
    q, k, v = (part.astype("float32").transpose([1, 0, 2]) for part in (q, k, v))
    scores = q @ k.transpose([0, 2, 1]) / size**0.5
    mixed = F.softmax(scores + paddle.triu(paddle.full_like(scores, -1e9), 1)) @ v
    return mixed.transpose([1, 0, 2]).flatten(1).astype(dtype)


@paddle.jit.marker.unified
def rms_norm(x, norm_weight, norm_bias=None, epsilon=1e-6, begin_norm_axis=1, bias=None, residual=None, **_):
    total = x.astype("float32") if residual is None else x.astype("float32") + residual.astype("float32")
    scale = paddle.rsqrt((total * total).mean(-1, keepdim=True) + epsilon)
    return (total * scale * norm_weight.astype("float32")).astype(x.dtype), total.astype(x.dtype)


def swiglu(x, **options):
    gate, up = x.astype("float32").chunk(2, -1)
    return (F.silu(gate) * up).astype(x.dtype)


def swiglu_oai(x):
    gate, up = x[:, 0::2].clip(max=7), x[:, 1::2].clip(-7, 7)
    return gate * F.sigmoid(1.702 * gate) * (up + 1)


def float_experts(method, layer, x, gate, *arguments, **options):
    """Every expert on every token, weighted by the router. For one group of experts, all on this rank."""
    if method.quant_config is not None:
        raise NotImplementedError("the harness has no kernel for FastDeploy's quantized experts")
    is_sigmoid, bias = layer.topk_method == "noaux_tc", layer.gate_correction_bias
    scores = (F.sigmoid if is_sigmoid else F.softmax)(gate(x).astype("float32"))
    chosen = (scores if bias is None else scores + bias).topk(layer.top_k)[1]
    shares = scores.take_along_axis(chosen, 1)
    if layer.renormalize or not is_sigmoid:
        shares = shares / shares.sum(-1, keepdim=True)
    if is_sigmoid:
        shares = shares * layer.routed_scaling_factor
    shares, total = paddle.zeros_like(scores).put_along_axis(chosen, shares, 1), 0

    def product(x, name, expert):
        y = x.astype("float32") @ getattr(layer, f"{name}_weight")[expert].astype("float32")
        return y + getattr(layer, f"{name}_bias")[expert] if layer.with_bias else y

    join = swiglu_oai if layer.activation == "swigluoai" else swiglu
    for expert in range(layer.num_experts):
        y = product(join(product(x, "up_gate_proj", expert)), "down_proj", expert)
        total = total + shares[:, expert : expert + 1] * y
    return total.astype(x.dtype)


def all_reduce(x, group, **options):
    """fleet's own needs a stream, which gloo has not."""
    paddle.distributed.all_reduce(x, group=group)
    return x


def all_gather(x, group):
    paddle.distributed.all_gather(parts := [], x, group)
    return paddle.concat(parts, -1)
