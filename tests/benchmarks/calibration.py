"""Calibration's time and memory on a few blocks shaped as Llama-3-8B's, with random weights."""

import argparse
import time
from itertools import pairwise

import torch
import transformers

import qlayers.torch as ql

BLOCKS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", default="wint4")
    parser.add_argument("--blocks", type=int, default=2, help="the first also pays for compiling")
    parser.add_argument("--tokens", type=int, default=32768, help="in batches of 8 rows of 256")
    parser.add_argument("--shrink", type=int, default=1, help="divides the widths")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=4096 // options.shrink,
        intermediate_size=14336 // options.shrink,
        num_hidden_layers=options.blocks,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        batches = torch.randint(config.vocab_size, (options.tokens // 256, 256)).split(8)
    starts: dict[torch.nn.Module, float] = {}

    def note(block: torch.nn.Module, _: object = None) -> None:
        """A block is first entered when the one before it has been calibrated."""
        if block not in starts:
            torch.get_device_module(device).synchronize()
            starts[block] = time.perf_counter()
            if times := [end - start for start, end in pairwise(starts.values())]:
                minutes = (times[0] + (BLOCKS - 1) * max(times[1:] or times)) / 60
                print(f"block {len(times)}: {times[-1]:.1f} s, so {minutes:.1f} min for {BLOCKS}", flush=True)

    for block in model.layers:
        block.register_forward_pre_hook(note)
    ql.quantize_model(model, options.scheme, calibration=batches)
    note(model)
    if device.type == "cuda":
        print(f"{torch.cuda.get_device_name()}: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at the peak")


if __name__ == "__main__":
    main()
