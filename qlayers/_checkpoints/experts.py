"""Where the files hold a layer's experts: one by one, as linears, or stacked in one tensor."""

from itertools import product

from qlayers._checkpoints.files.folder import read_config
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._models.experts import WEIGHTS

# The names of an expert's matrices: of w13's parts or of all of it, and of w2.
GATE_UP = ["gate_proj", "up_proj"], ["w1", "w3"], ["gate_up_proj"], ["up_gate_proj"]
DOWN = ["down_proj"], ["w2"]
# What Mixtral's files call the block that transformers calls `mlp`.
MIXTRAL_BLOCK = "block_sparse_moe"
# By the ending of a stacked tensor's name, what each expert's share of it is called.
_STACKED = {"": "weight", "_bias": "bias", "_blocks": "weight_blocks", "_scales": "weight_scale"}


def unstack(tensors: Tensors, path: str, like_gpt_oss: bool = False) -> None:
    """Puts views in the place of stacked experts, so that they read as if they were stored one by one.

    Floats are `[E, N, K]` or `[E, K, N]`, and MXFP4 is `[E, N, K / 32, 16]`.
    """
    entries, packed = tensors.entries, f"{path}.{WEIGHTS[0]}_blocks" in tensors
    names = [f"{path}.{name}{'_blocks' * packed}" for name in WEIGHTS]
    if not any(name in tensors for name in names):
        return
    for name in names:
        if name not in tensors:
            raise tensors.error(name, "is missing")
        if len(shape := entries[name].shape) != 3 + packed or 0 in shape:
            raise tensors.error(name, f"must have a matrix for each expert, got shape {list(shape)}")
    # One of the two matrices may be square, but never both.
    gate_up, (count, inner, hidden, *_) = (entries[name].shape for name in names)
    transposed = gate_up == (count, hidden, 2 * inner)
    guess = "gpt_oss" if like_gpt_oss and transposed else None
    interleaved = packed or read_config(tensors.listing.parent).get("model_type", guess) == "gpt_oss"

    for stack, (ending, own) in product(WEIGHTS, _STACKED.items()):
        if (name := f"{path}.{stack}{ending}") not in tensors:
            continue
        if entries[name].shape[:1] != (count,):
            raise tensors.error(name, f"must hold {count} experts, got shape {list(entries[name].shape)}")
        for expert, view in enumerate(map(entries.pop(name).layer, range(count))):
            view = view.transpose() if transposed else view
            if interleaved and stack == WEIGHTS[0] and view.shape and view.shape[0] % 2 == 0:
                for first, part in enumerate(GATE_UP[0]):
                    entries[f"{path}.{expert}.{part}.{own}"] = view.every_other_row(first)
            else:
                entries[f"{path}.{expert}.{stack}.{own}"] = view
