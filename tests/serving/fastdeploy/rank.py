"""One of two processes. Each compares its share of a parallel model with the whole model, run alone."""

import sys

from tests.serving import models
from tests.serving.fastdeploy import harness

# isort: split
import paddle

from tests.serving.fastdeploy.conftest import schemes, weights
from tests.serving.models import error

EXPERTS_APART = "--enable_expert_parallel", "--data_parallel_size", 2, "--tensor_parallel_size", 1


def check_experts_apart(rank, folder, flags):
    """Each rank has a prompt of its own, and half of the experts."""
    whole, half = (
        harness.load(folder, *flags),
        harness.load(folder, *flags, *EXPERTS_APART, rank=rank, ranks=2),
    )
    for model, count in (whole, models.EXPERTS), (half, models.EXPERTS // 2):
        stacks = [layer for name, layer in model.named_sublayers() if name.endswith("experts.quantized")]
        assert {len(layer.dequantized_weights()[0]) for layer in stacks} == {count}
    tokens = models.TOKENS[: 6 - 2 * rank][:: 1 - 2 * rank]
    expected = harness.logits(whole, tokens)
    for phase in ("prefill", "decode", "prefill"):
        assert error(harness.logits(half, tokens, phase), expected) < 1e-4
        # A rank with no request still serves the other's tokens.
        if rank == 0:
            assert error(harness.logits(half, tokens, phase), expected) < 1e-4
        else:
            for layer in half.sublayers():
                if hasattr(layer, "moe_intermediate_size") and hasattr(layer, "quantized"):
                    y = layer(paddle.zeros([0, models.HIDDEN]), lambda x: x[:, : models.EXPERTS])
                    assert y.shape == [0, models.HIDDEN]


def check_tensor_parallel(rank, folder, flags):
    whole, half = harness.load(folder, *flags), harness.load(folder, *flags, rank=rank, ranks=2)
    assert schemes(half).keys() == schemes(whole).keys()
    assert error(harness.logits(half), harness.logits(whole)) < 1e-4


def check_reloading(rank, folder, flags):
    """The first flag is a folder of other weights."""
    later, *flags = flags
    whole = harness.load(later, *flags)
    for apart in (), EXPERTS_APART:
        half = harness.load(folder, *flags, *apart, rank=rank, ranks=2)
        half.load_weights(weights(later))
        assert error(harness.logits(half), harness.logits(whole)) < 1e-4


def check_both(rank, folder, flags):
    """Attention is tensor parallel, and the experts are apart. Sequence parallelism needs an all-to-all."""
    apart = "--enable_expert_parallel", "--disable_sequence_parallel_moe"
    whole, half = harness.load(folder, *flags), harness.load(folder, *flags, *apart, rank=rank, ranks=2)
    for phase in ("prefill", "decode"):
        assert error(harness.logits(half, phase=phase), harness.logits(whole)) < 1e-4


def main(*cases):
    harness.start()
    paddle.distributed.init_parallel_env()
    for check, folder, *flags in map(str.split, cases):
        globals()[f"check_{check}"](paddle.distributed.get_rank(), folder, flags)
        print("passed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
