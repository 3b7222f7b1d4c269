"""SmolLM2's size and KL divergence under every scheme: `python -m tests.benchmarks.accuracy`."""

import argparse

import torch
from transformers import AutoTokenizer
from transformers.utils import logging

import qlayers.torch as ql
from docs.examples import demo
from qlayers._config.schemes import SCHEMES

VARIANTS = {
    "wint4": [
        {"symmetric": False},
        {"group_size": 64},
        {"group_size": 64, "symmetric": False},
        {"group_size": 32},
        {"group_size": 32, "symmetric": False},
    ],
    "mxfp6": [{"element": "e2m3"}],
    "mxfp4": [{"activations": "mxfp4"}],
    "nvfp4": [{"activations": "nvfp4"}],
}


def sizes(model: torch.nn.Module) -> str:
    """Of the linears that get quantized, and of the whole model."""
    linears = (
        tensor
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | ql.Linear) and name != "lm_head"
        for tensor in layer.parameters()
    )
    return f"{demo.megabytes(linears):.1f} | {demo.megabytes(model.parameters()):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=demo.MODEL, help="a Hub name or a folder")
    parser.add_argument("--revision", help="the branch, tag or commit of a Hub name")
    logging.disable_progress_bar()
    folder = demo.download(**vars(parser.parse_args()))
    texts = demo.sample_texts(AutoTokenizer.from_pretrained(folder))

    model = demo.TorchModel(folder, None)
    exact = demo.logits_of(model, texts)
    print("| Scheme | Options | Linears (MB) | Model (MB) | KL divergence |")
    print("|---|---|--:|--:|--:|")
    print(f"| float32 | | {sizes(model.model)} | 0 |")
    for name in SCHEMES:
        for options in [{}, *VARIANTS.get(name, [])]:
            model = demo.TorchModel(folder, ql.get_config(name, **options))
            kl = demo.kl_divergence(exact, demo.logits_of(model, texts))
            label = ", ".join(f"`{option}={value!r}`" for option, value in options.items())
            print(f"| `{name}` | {label} | {sizes(model.model)} | {kl:.4f} |", flush=True)


if __name__ == "__main__":
    main()
