"""A real model, which `make test-serving` has downloaded."""

from pathlib import Path

import demo
import numpy as np
import paddle
import pytest
from tokenizers import Tokenizer

import qlayers.paddle as ql
from tests.serving.formers.conftest import logits, quantized, stock
from tests.serving.offline import scratch

TEXT = (
    "Gravity is the force that pulls objects toward one another. It keeps the Moon in orbit around the "
    "Earth, and the Earth in orbit around the Sun. The more mass an object has, the stronger its pull."
)


def log_probabilities(model, tokens):
    return paddle.nn.functional.log_softmax(paddle.to_tensor(logits(model, tokens), "float64")).numpy()


@pytest.fixture(scope="module")
def original():
    """PaddleFormers takes minutes to load it."""
    folder = scratch()
    for file in Path(demo.download(demo.MODEL)).iterdir():  # PaddleFormers writes into the folder.
        (folder / file.name).symlink_to(file)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    return folder, tokens, (model := stock("llama", folder)), log_probabilities(model, tokens)


@pytest.mark.filterwarnings("error:.*stays float")  # The head is the embedding.
@pytest.mark.parametrize(("scheme", "most"), [("wint8", 0.01), ("wint4", 0.6)])
def test_smollm2(original, scheme, most):
    folder, tokens, twin, expected = original
    model = ql.from_pretrained(folder, scheme, dtype="float32")
    layers, found = quantized(model), log_probabilities(model, tokens)
    divergence = (np.exp(expected) * (expected - found)).sum(-1).mean()
    # The float model with the same rounded weights must agree closely.
    for name, layer in twin.named_sublayers():
        if name in layers:
            layer.weight.set_value(layers[name].dequantized_weight())
    gap = abs(log_probabilities(twin, tokens) - found).max()
    print(f"{scheme}: KL {divergence:.4f} over {len(tokens)} tokens, gap {gap:.1e}")
    assert len(layers) == 210 and 0 < divergence < most and gap < 2e-3
    model.save_pretrained(saved := scratch())
    assert np.array_equal(log_probabilities(ql.from_pretrained(saved), tokens), found)
