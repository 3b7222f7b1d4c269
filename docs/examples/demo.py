"""Quantizes a small Llama, runs it in PyTorch and in Paddle, and compares the results."""

import argparse
import importlib.util
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import logging

import qlayers
import qlayers.cli

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


class TorchModel:
    """The transformers model, with its layers swapped."""

    def __init__(self, folder: str, config: qlayers.QuantConfig | str | None, cpu: bool = False) -> None:
        import torch

        import qlayers.torch as ql

        self.torch, self.device = torch, "cuda" if torch.cuda.is_available() and not cpu else "cpu"
        self.model = ql.from_pretrained(folder, config, dtype="float32", device_map=self.device)

    def logits(self, tokens: list[int]) -> np.ndarray:
        with self.torch.no_grad():
            return self.model(self.torch.tensor([tokens], device=self.device)).logits[0].cpu().numpy()

    def generate(self, prompt: list[int], limit: int, stop: int) -> list[int]:
        ids = self.torch.tensor([prompt], device=self.device)
        settings = {"max_new_tokens": limit, "do_sample": False, "eos_token_id": stop, "pad_token_id": stop}
        output = self.model.generate(ids, attention_mask=ids.new_ones(ids.shape), **settings)
        return output[0, len(prompt) :].tolist()


class PaddleModel:
    """The Llama of paddle_llama.py. A GPU build of Paddle uses the GPU by itself."""

    def __init__(self, folder: str, config: qlayers.QuantConfig | str | None, cpu: bool = False) -> None:
        import paddle
        from paddle_llama import Llama

        if cpu:
            paddle.set_device("cpu")
        self.paddle, self.device = paddle, paddle.get_device()
        self.model = Llama.from_pretrained(folder, quant_config=config)
        self.generate = self.model.generate

    def logits(self, tokens: list[int]) -> np.ndarray:
        with self.paddle.no_grad():
            return self.model(self.paddle.to_tensor(tokens)).numpy()


def download(model: str, revision: str | None = None) -> str:
    """The default model is pinned, so that its figures can be reproduced."""
    if Path(model).is_dir():
        return model
    revision = revision or (REVISION if model == MODEL else None)
    wanted = ["*.json", "merges.txt", "model.safetensors"]
    return snapshot_download(model, revision=revision, allow_patterns=wanted)


def chat_prompt(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def sample_texts(tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """The first 384 tokens of two pages of Python's own help."""
    return [tokenizer(" ".join(topics[name].split())).input_ids[:384] for name in ("objects", "execmodel")]


def logits_of(model: TorchModel | PaddleModel, texts: list[list[int]]) -> np.ndarray:
    return np.concatenate([model.logits(text) for text in texts])


def kl_divergence(exact: np.ndarray, other: np.ndarray) -> float:
    """Mean over tokens, in nats."""

    def log_softmax(logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    p, q = log_softmax(exact), log_softmax(other)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def megabytes(tensors: Iterable[Any]) -> float:
    return sum(np.prod(tensor.shape) * tensor.element_size() for tensor in tensors) / 1e6


def scheme_name(name: str) -> str:
    try:
        return qlayers.get_config(name).name
    except ValueError as error:  # argparse would drop the message, which lists the schemes
        raise argparse.ArgumentTypeError(error) from None


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hub name or a folder")
    parser.add_argument("--revision", help="the branch, tag or commit of a Hub name")
    parser.add_argument("--schemes", nargs="+", default=["wint8", "wint4"], type=scheme_name)
    help = "also calibrate this scheme, and run its checkpoint; wint4 if none is named"
    parser.add_argument("--calibrate", nargs="?", const="wint4", type=scheme_name, metavar="S", help=help)
    parser.add_argument("--prompt", default="What is gravity?")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--cpu", action="store_true", help="leave the GPU unused")
    options = parser.parse_args(arguments)

    logging.disable_progress_bar()
    folder = download(options.model, options.revision)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = chat_prompt(tokenizer, options.prompt)
    texts = sample_texts(tokenizer)
    frameworks = {"torch": TorchModel, "paddle": PaddleModel}

    exact: dict[str, np.ndarray] = {}

    def show(title: str, source: str, scheme: str | None) -> None:
        print(f"\n{title}")
        logits = {}
        for name, kind in frameworks.items():
            if not importlib.util.find_spec(name):
                print(f"  {name:6} is not installed")
                continue
            model = kind(source, scheme, options.cpu)
            logits[name] = logits_of(model, texts)
            kl = kl_divergence(exact.setdefault(name, logits[name]), logits[name])
            model.generate(prompt, 2, tokenizer.eos_token_id)  # compiles the kernels
            start = time.perf_counter()
            answer = model.generate(prompt, options.tokens, tokenizer.eos_token_id)
            speed = len(answer) / (time.perf_counter() - start)
            size = megabytes(model.model.parameters())
            print(f"  {name:6} on {model.device}: {size:4.0f} MB, {speed:5.1f} tokens/s, KL {kl:.4f}")
            print(f"    {tokenizer.decode(answer, skip_special_tokens=True)!r}")
        if len(logits) == 2:
            gap = abs(logits["torch"] - logits["paddle"]).max()
            print(f"  the two frameworks' logits differ by at most {gap:.1e}")

    show("float32", folder, None)
    for scheme in options.schemes:
        show(scheme, folder, scheme)
    if scheme := options.calibrate:
        print(f"\nCalibrating {scheme} on text that the model writes, which takes a few minutes on a CPU")
        with tempfile.TemporaryDirectory() as output:
            command = ["quantize", folder, "--scheme", scheme, "--calibrate", "self", "-o", output]
            if status := qlayers.cli.main(command + ["--device", "cpu"] * options.cpu):
                raise SystemExit(status)
            show(f"{scheme}, calibrated", output, None)


if __name__ == "__main__":
    main()
