"""PaddleFormers on a CPU. Its own loader and float model are the reference."""

import sys
from importlib import import_module
from unittest import mock

from tests.serving import models
from tests.serving.offline import scratch

# isort: split
import paddle

# These modules need PaddleFleet and a GPU. The plain classes of Qwen, GLM and DeepSeek only import them.
sys.modules["paddlefleet_ops"] = mock.MagicMock(**{"is_deep_ep_available.return_value": False})
sys.modules["paddleformers.transformers.gpt_provider"] = mock.MagicMock(
    GPTModelProvider=type("GPTModelProvider", (), {"transform_rules": {}})
)

_SETTINGS = {
    "ernie": {"num_nextn_predict_layers": 0},
    "gptoss": {"num_experts": models.EXPERTS, "layer_types": ["full_attention"] * models.LAYERS},
    "deepseek": {
        "num_nextn_predict_layers": 0,
        "num_key_value_heads": models.HEADS,
        "rope_scaling": {"type": "yarn", "factor": 1, "original_max_position_embeddings": 64},
    },
}


def write(kind, arrays=None, **settings):
    return models.write(scratch(), kind, arrays, **_SETTINGS.get(kind, {}) | settings)


def stock(kind, folder):
    # After a load that failed, Paddle would go by that folder's tensors.
    sys.modules["paddle.distributed.flex_checkpoint.dcp.load_state_dict"]._metadata_manager.clear()
    module = import_module(f"paddleformers.transformers.{models.KINDS[kind]['model_type']}.modeling")
    name = models.KINDS[kind]["architectures"][0]
    model = getattr(module, f"{name}Deprecated", getattr(module, name)).from_pretrained(
        str(folder), dtype="float32"
    )
    model.config.fuse_rms_norm = False  # which has no CPU kernel
    model.eval()
    for layer in model.sublayers():
        # Outside training, these reshape their routing weights where they should transpose them.
        layer.training = type(layer).__name__ == "GptOssExperts"
    return model


def run(model, tokens=models.TOKENS):
    result = model(paddle.to_tensor([tokens]))
    return result[0] if isinstance(result, tuple) else getattr(result, "logits", result)


@paddle.no_grad()
def logits(model, tokens=models.TOKENS):
    return run(model, tokens).numpy()


def quantized(model):
    """By path."""
    layers = model.named_sublayers()
    return {path: layer for path, layer in layers if getattr(layer, "quant_config", None)}
