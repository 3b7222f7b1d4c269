"""Calibrating PaddleFormers' models: as they load, and on the command line."""

import numpy as np
import paddle
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import qlayers.paddle as ql
from qlayers.cli import main
from qlayers.cli import models as runtimes
from tests.serving.formers.conftest import logits, stock, write
from tests.serving.models import TOKENS
from tests.serving.offline import scratch

WORDS = np.random.default_rng(0).integers(3, 30, (20, 64))  # so few that the layers' inputs are correlated
TEXT = " ".join(map(str, WORDS[:16].ravel()))


def with_tokenizer(kind, **settings):
    tokenizer = Tokenizer(models.WordLevel({"a": 0} | {str(n): n for n in range(1, 128)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = write(kind, **settings)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def gain(model, folder):
    """Its error over that of rounding to nearest."""
    original, nearest = (ql.from_pretrained(folder, config) for config in (None, "wint4"))
    found, plain = (ql.evaluate(one, original, [paddle.to_tensor(WORDS[16:])]) for one in (model, nearest))
    return found.error / plain.error


@pytest.mark.parametrize("given", [[TEXT], "self"], ids=["text", "self"])
@pytest.mark.parametrize("kind", ["llama", "qwen3moe"])
def test_from_pretrained_calibrates(kind, given):
    folder = with_tokenizer(kind)
    assert gain(ql.from_pretrained(folder, "wint4", calibration=given), folder) < 0.9


@pytest.mark.parametrize("kind", ["llama", "ernie_dense", "qwen2", "qwen3moe", "glm", "gptoss"])
def test_a_model_writes_with_all_that_it_wrote_in_view(kind):
    model, seen = stock(kind, write(kind)), []

    def choose(_, scores):
        seen.append(scores.numpy()[0])
        return paddle.nn.functional.one_hot(paddle.to_tensor([TOKENS[1 + len(seen)]]), scores.shape[1])

    ql.Linear._models.generate(model, paddle.to_tensor([TOKENS[:2]]), 4, choose)
    np.testing.assert_allclose(seen, logits(model)[0, 1:5], atol=1e-3)


@pytest.mark.parametrize("kind", ["qwen3moe", "gptoss"])
def test_stacked_experts_gain(kind):
    folder, (*seen, unseen) = write(kind, fd_fallback=True), paddle.to_tensor(WORDS).split(5)
    models = [ql.quantize_model(stock(kind, folder), "wint4", calibration=given) for given in (seen, None)]
    found, plain = (ql.evaluate(model, stock(kind, folder), [unseen]).layers for model in models)
    paths = [path for path in found if path.endswith("experts")]
    assert len(paths) == 2 and all(found[path] < 0.9 * plain[path] for path in paths)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3moe"])
def test_the_command_writes_what_python_makes(kind, monkeypatch, capsys):
    """Qwen's layers are joined in the model, and apart in its files."""
    monkeypatch.setattr(runtimes, "_LIBRARIES", {"paddle": "paddleformers"})
    folder, output, text = with_tokenizer(kind), scratch(), scratch() / "text"
    text.write_text(TEXT)
    assert not main(f"quantize {folder} --scheme wint4 --calibrate {text} -o {output}".split())
    assert "has no layer with these weights" not in capsys.readouterr().err
    expected = ql.from_pretrained(folder, "wint4", calibration=text)
    assert np.array_equal(logits(ql.from_pretrained(output)), logits(expected))
