"""Where the files hold a layer's experts: one by one, as linears, or stacked in one tensor."""

from itertools import product

from qlayers._checkpoints.files.folder import model_types
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._checkpoints.stored import FLOATS, StoredLinear
from qlayers._models.experts import WEIGHTS

# The names of an expert's matrices: of w13's parts or of all of it, and of w2.
GATE_UP = ["gate_proj", "up_proj"], ["w1", "w3"], ["gate_up_proj"], ["up_gate_proj"]
DOWN = ["down_proj"], ["w2"]
MATRICES = {name for way in (*GATE_UP, *DOWN) for name in way}
# What Mixtral's files call the block that transformers calls `mlp`.
MIXTRAL_BLOCK = "block_sparse_moe"
# By the ending of a stacked tensor's name, what each expert's share of it is called.
_STACKED = {
    **{end: f"weight{end}" for end in ("", "_blocks", "_scale", "_scale_inv", "_scale_2")},
    **{
        f"_{own}": own
        for own in ("bias", "weight_scale", "weight_scale_2", "input_scale", "activation_scale")
    },
    "_scales": "weight_scale",
}


def unstack(tensors: Tensors, path: str, like_gpt_oss: bool = False) -> None:
    """Puts views in the place of stacked experts, so that they read as if they were stored one by one.

    Floats and FP8 are `[E, N, K]` or `[E, K, N]`, and MXFP4 is `[E, N, K / 32, 16]`.
    """
    entries, packed = tensors.entries, f"{path}.{WEIGHTS[0]}_blocks" in tensors
    names = [f"{path}.{name}{'_blocks' * packed}" for name in WEIGHTS]
    kinds = model_types(tensors.config)
    if not any(name in tensors for name in names):
        first = StoredLinear(tensors, f"{path}.0.{WEIGHTS[0]}")
        if "gpt_oss" in kinds and "qlayers" not in tensors.config and first.is_there():
            raise first.refusal("may have its gate and up rows in halves or in turns; store them apart")
        return
    for name in names:
        if name not in tensors:
            raise tensors.error(name, "is missing")
        if len(shape := entries[name].shape) != 3 + packed or 0 in shape:
            raise tensors.error(name, f"must have a matrix for each expert, got shape {list(shape)}")
    # One of the two matrices may be square, but never both.
    gate_up, (count, inner, hidden, *_) = (entries[name].shape for name in names)
    per_byte = 2 if entries[names[0]].dtype in ("uint8", "int8") else 1  # FP4 packs along K.
    transposed = gate_up == (count, hidden // per_byte, 2 * inner * per_byte)
    interleaved = packed or ("gpt_oss" in kinds if kinds else like_gpt_oss and transposed)
    split = interleaved or entries[names[0]].dtype in FLOATS  # Blocks of scales may lie across gate and up.

    for stack, (ending, own) in product(WEIGHTS, _STACKED.items()):
        if (name := f"{path}.{stack}{ending}") not in tensors:
            continue
        shared = entries[name].shape in ((), (1,))  # One scale may serve all experts.
        if not shared and (entries[name].shape[0] != count or 0 in entries[name].shape):
            raise tensors.error(name, f"must hold {count} experts, got shape {list(entries[name].shape)}")
        whole = entries.pop(name)
        for expert in range(count):
            view = whole._replace(stacked=True) if shared else whole.layer(expert)
            view = view.transpose() if transposed else view
            if stack == WEIGHTS[0] and split and view.shape and view.shape[0] % 2 == 0:
                rows, half = range(view.shape[0]), view.shape[0] // 2
                halves = (rows[0::2], rows[1::2]) if interleaved else (rows[:half], rows[half:])
                for part, own_rows in zip(GATE_UP[0], halves, strict=True):
                    entries[f"{path}.{expert}.{part}.{own}"] = view.take_rows(own_rows)
            else:
                entries[f"{path}.{expert}.{stack}.{own}"] = view
