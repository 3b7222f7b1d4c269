"""Tells by names, shapes and config which of a float checkpoint's tensors are linear weights.

A tensor is quantized only on evidence that it is one. Whatever is in doubt stays float.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from qlayers._checkpoints.experts import unstack
from qlayers._checkpoints.files.folder import config_sections, model_types
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._models.experts import BIASES, WEIGHTS
from qlayers._models.quantize import _matches
from shared_kernels.formats import FLOAT_DTYPES


class Reason(NamedTuple):
    """Why a tensor stays float."""

    code: str
    text: str
    firm: bool = False  # `--include` cannot overrule it, as the result would be wrong.
    is_layer: bool = True  # Other readers may take it for a linear.
    is_stack: bool = False  # They may take it for a linear for each expert.


NOT_A_MATRIX = Reason("not_a_matrix", "not the 2-D weight of a layer", firm=True, is_layer=False)
FUSED_EXPERTS = Reason(
    "fused_experts", "experts stacked in a way that is not known", True, is_layer=False, is_stack=True
)
DTYPE = Reason("dtype", "not bfloat16, float16 or float32", firm=True)
EMBEDDING = Reason("embedding", "an embedding", firm=True)  # or a linear with such a name, as ALBERT has
TRANSPOSED = Reason("transposed", "stored [K, N], and not under a name of GPT-2's Conv1D", firm=True)
TIED = Reason("tied", "a head that may be tied to the embedding", firm=True)
SKIPPED = Reason("skipped", "matches --skip", firm=True)
SKIPPED_STACK = SKIPPED._replace(is_layer=False, is_stack=True)
HEAD = Reason("head", "an output head")
ROUTER = Reason("router", "a router or gate")
READ_DIRECTLY = Reason("read_directly", "the model's code goes around the plain linear layer")
UNKNOWN = Reason("unknown", "not a name that linear layers are known by")

# These match the last name in a layer's path that is not a number.
_LINEAR = re.compile(
    r".*(proj|dense|linear|qkv).*|(.*_)?(fc|lin)_?\d*(_.*)?|(to_)?([qkvo]|kv|out)|(query|key|value)(_global)?"
    r"|query_key_value|w([123qkvo]|i|i_\d|(q|kv)_[ab])|[cq]_attn|pooler",
)
_EMBEDDING = re.compile(r".*emb.*|wte|wpe|shared|.*_tokens?|.*_bias|codebook")
ROUTERS = r"(\w*_)?(gate|gating|router)|wg"
_ROUTER = re.compile(ROUTERS)
# A head that is tied is often left out of the files, so the config has to name it unseen.
TIED_HEADS = (
    r"(.*\.)?(\w*lm_head|embed_out|proj_out|vocab_projector|output_projection|pred_layer\.proj"
    r"|lm_loss|unembedding_projection|(\w*predictions|(lm_)?head)\.(decoder|out_proj))|decoder|output"
)
_HEAD = re.compile(r"(.*_)?head|classifier|score|qa_outputs|output_layer|seq_relationship")
_WIDENING = "c_attn", "c_fc"  # In every model that has them, they have more outputs than inputs.
_FROM_HIDDEN = re.compile(r"(q|k|v|qkv|up|gate|up_gate|gate_up)_proj")
# By the start of a `model_type`, its names for `experts.gate_up_proj` and `experts.down_proj`.
_OTHER_STACKS = {
    "aria": ("experts.fc1.weight", "experts.fc2.weight"),
    "granitemoe": ("input_linear.weight", "output_linear.weight"),
}

# Without qlayers, a model reads these weights as stored. They show by a tensor beside them (T5, Mamba),
_READ_BESIDE = {
    "wo": ("wi.weight", "wi_0.weight"),
    "out_proj": ("in_proj_weight", "D"),
    "x_proj": ("D",),
}
# and by the config's `model_type`.
_READ_IN = {
    None: "dt_proj|o_a_proj|weights_proj|project_q|embedding_proj_layer",
    "bloom": "dense|dense_4h_to_h",
    "deberta": "in_proj",
    "ibert": ".*",
    "nllb-moe": "fc2",
    "reformer": "value",
    "seamless_m4t": "fc2",
    "seamless_m4t_v2": "fc2",
    "wavlm": "(q|k|v|out)_proj",
}


def classify(tensors: Tensors, skip: Sequence[str], include: Sequence[str]) -> dict[str, Reason | None]:
    """For each tensor of two axes or more, why it stays float. None means that it is to be quantized.

    What is to be quantized becomes `[N, K]` in `tensors`: stacked experts are split, and `Conv1D`s turned.
    """
    renamed = _rename_stacks(tensors)
    model = _Model(tensors, tensors.config)
    found = {name: model.reason(name) for name, entry in tensors.entries.items() if len(entry.shape) > 1}
    for pattern in include:
        reasons = {name: found[name] for name in matching("--include", pattern, found)}
        if not (allowed := [name for name, reason in reasons.items() if not (reason and reason.firm)]):
            name, reason = next(iter(reasons.items()))
            raise ValueError(f"--include {pattern} cannot apply to {name}: {reason and reason.text}")
        found |= dict.fromkeys(allowed)
    for pattern in skip:
        found |= {name: found[name] or SKIPPED for name in matching("--skip", pattern, found)}
    for path in model.stacks:
        stack = [
            name for name in found if name.rpartition(".")[0] == path and name.endswith((*WEIGHTS, *BIASES))
        ]
        if any(found[name] == SKIPPED for name in stack):  # The two matrices are quantized together, or not.
            found |= {name: SKIPPED_STACK for name in stack if name.endswith(WEIGHTS)}
            continue
        before = set(tensors.entries)
        unstack(tensors, path)
        found = {name: reason for name, reason in found.items() if name not in stack}
        found |= dict.fromkeys(name for name in tensors.entries.keys() - before if name.endswith(".weight"))
    for name, reason in found.items():
        if not reason and model.is_conv1d(name.removesuffix(".weight")):
            tensors.entries[name] = tensors.entries[name].transpose()
    for name in renamed.keys() & found.keys():  # What stays float keeps its name.
        tensors.entries[renamed[name]], found[renamed[name]] = tensors.entries.pop(name), found.pop(name)
    return found


def _rename_stacks(tensors: Tensors) -> dict[str, str]:
    """Gives stacked experts the usual names. Returns the stored ones, by those."""
    renamed, kinds = {}, model_types(tensors.config)
    for family, endings in _OTHER_STACKS.items():
        for name in list(tensors.entries) if any(kind.startswith(family) for kind in kinds) else ():
            for ending, usual in zip(endings, WEIGHTS, strict=True):
                if name.endswith(ending) and len(tensors.entries[name].shape) == 3:
                    renamed[new := f"{name.removesuffix(ending)}experts.{usual}"] = name
                    tensors.entries[new] = tensors.entries.pop(name)
    return renamed


def matching(flag: str, pattern: str, names: Iterable[str]) -> list[str]:
    try:
        matched = [name for name in names if _matches(pattern, name.removesuffix(".weight"))]
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{flag} {pattern} is not a valid regular expression: {error}") from None
    if not matched:
        raise ValueError(f"{flag} {pattern} matches no layer")
    return matched


class _Model:
    def __init__(self, tensors: Tensors, config: dict[str, Any]) -> None:
        self._entries, sections = tensors.entries, list(config_sections(config))
        self._matrices = {
            name.removesuffix(".weight"): entry
            for name, entry in self._entries.items()
            if name.endswith(".weight") and len(entry.shape) == 2 and 0 not in entry.shape
        }
        owners = (name.rpartition(".")[0] for name in self._entries if name.endswith(f".{WEIGHTS[0]}"))
        self.stacks = [path for path in owners if self._is_stack(path)]
        kinds = [None, *model_types(config)]
        self._read_directly = re.compile("|".join(_READ_IN[kind] for kind in kinds if kind in _READ_IN))
        # transformers has long left the key out when it is true.
        ties = (section["tie_word_embeddings"] for section in sections if "tie_word_embeddings" in section)
        self._may_tie = bool(next(ties, bool(config)))
        self._has_conv1d = any(
            _last(path) in _WIDENING and entry.shape[0] < entry.shape[1]
            for path, entry in self._matrices.items()
        )
        self._check_orientation(tensors, config.get("hidden_size"))

    def reason(self, name: str) -> Reason | None:
        entry, path = self._entries[name], name.removesuffix(".weight")
        if name.endswith(WEIGHTS) and name.rpartition(".")[0] in self.stacks:
            return None
        if path not in self._matrices:
            return (
                FUSED_EXPERTS
                if len(entry.shape) == 3 and re.search("expert|moe|put_linear", name)
                else NOT_A_MATRIX
            )
        last = _last(path)
        if entry.dtype not in FLOAT_DTYPES:
            return DTYPE
        if re.fullmatch(TIED_HEADS, path):
            return TIED if self._may_tie and self._has_twin(path) else HEAD
        if _EMBEDDING.fullmatch(last) and not _LINEAR.fullmatch(last):
            return EMBEDDING
        if self._bias_side(path) == 1 and not self.is_conv1d(path):
            return TRANSPOSED
        if _HEAD.fullmatch(last) or path.endswith("predictions.dense"):
            return HEAD
        if any(map(_ROUTER.fullmatch, path.split("."))):
            return ROUTER
        beside = (path.removesuffix(last) + other for other in _READ_BESIDE.get(last, ()))
        if self._read_directly.fullmatch(last) or any(other in self._entries for other in beside):
            return READ_DIRECTLY
        return None if _LINEAR.fullmatch(last) else UNKNOWN

    def _is_stack(self, path: str) -> bool:
        """Whether it has gated experts, as `[E, N, K]` or as `[E, K, N]`."""
        gate_up, down = (self._entries.get(f"{path}.{name}") for name in WEIGHTS)
        if not (
            gate_up and down and len(down.shape) == 3 and all(down.shape) and gate_up.dtype == down.dtype
        ):
            return False
        count, rows, columns = down.shape
        return down.dtype in FLOAT_DTYPES and gate_up.shape in (
            (count, 2 * columns, rows),
            (count, columns, 2 * rows),
        )

    def _has_twin(self, head: str) -> bool:
        """Whether something that may be an embedding has this head's shape."""
        shape = self._matrices[head].shape
        alike = (path for path, entry in self._matrices.items() if entry.shape == shape and path != head)
        return any(not _LINEAR.fullmatch(_last(path)) for path in alike)

    def is_conv1d(self, path: str) -> bool:
        return self._has_conv1d and _last(path) in (*_WIDENING, "c_proj", "q_attn")

    def _bias_side(self, path: str) -> int | None:
        bias = self._entries.get(f"{path}.bias")
        return self._side(path, bias.shape[0]) if bias and len(bias.shape) == 1 else None

    def _side(self, path: str, length: object) -> int | None:
        """The axis of this weight that has that length, unless both or neither have."""
        shape = self._matrices[path].shape
        return shape.index(length) if shape.count(length) == 1 else None

    def _check_orientation(self, tensors: Tensors, hidden_size: object) -> None:
        """A square weight cannot show which way round it is, so all the others vote."""
        votes: Counter[bool] = Counter()
        for path in self._matrices:
            if (side := self._bias_side(path)) is not None and not self.is_conv1d(path):
                votes[side == 0] += 1
            elif _FROM_HIDDEN.fullmatch(_last(path)) and (side := self._side(path, hidden_size)) is not None:
                votes[side == 1] += 1
        if votes[False] > votes[True]:
            raise ValueError(
                f"{tensors.listing} holds linear weights as [K, N], as Paddle saves them; "
                "load the model, and use quantize_model and save_checkpoint"
            )


def _last(path: str) -> str:
    return next((name for name in reversed(path.split(".")) if not name.isdigit()), "").lower()
