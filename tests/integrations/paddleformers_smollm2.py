"""`python -m tests.integrations.paddleformers_smollm2 FOLDER`, where PaddleFormers is installed."""

import sys

import numpy as np
import paddle
from paddleformers.transformers import AutoModelForCausalLM
from tokenizers import Tokenizer

import qlayers.paddle as ql

TEXT = (
    "Gravity is the force that pulls objects toward one another. It keeps the Moon in orbit around the "
    "Earth, and the Earth in orbit around the Sun. The more mass an object has, the stronger its pull."
)


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", convert_from_hf=True)
    model.config.fuse_rms_norm = False  # which has no CPU kernel
    model.eval()
    return model


def log_probabilities(model, ids):
    logits = model(ids)
    logits = logits[0] if isinstance(logits, tuple) else getattr(logits, "logits", logits)
    return paddle.nn.functional.log_softmax(logits[0].cast("float64")).numpy()


def main(folder):
    ids = paddle.to_tensor([Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT).ids])
    for scheme, most in {"wint8": 0.01, "wint4": 0.6}.items():
        model, twin = load(folder), load(folder)
        expected = log_probabilities(model, ids)
        ql.quantize_model(model, scheme)
        layers = {name: layer for name, layer in model.named_sublayers() if isinstance(layer, ql.Linear)}
        assert layers and not any(isinstance(layer, paddle.nn.Linear) for layer in model.sublayers())
        found = log_probabilities(model, ids)
        divergence = (np.exp(expected) * (expected - found)).sum(-1).mean()
        # The float model with the same rounded weights must agree closely.
        for name, layer in twin.named_sublayers():
            if name in layers:
                layer.weight.set_value(layers[name].dequantized_weight())
        gap = abs(log_probabilities(twin, ids) - found).max()
        print(
            f"{scheme}: KL {divergence:.4f} over {ids.shape[1]} tokens, {len(layers)} layers, gap {gap:.1e}"
        )
        assert 0 < divergence < most and gap < 2e-3


if __name__ == "__main__":
    with paddle.no_grad():
        main(sys.argv[1])
