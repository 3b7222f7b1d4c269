"""Between a model's tensors and those of Hugging Face's files, by the model's own conversion statements."""

import re
from collections import defaultdict
from collections.abc import Container
from typing import Any, NamedTuple

from paddle_impl.layers import Linear
from qlayers._checkpoints.checkpoint import Checkpoint
from qlayers._checkpoints.experts import DOWN, GATE_UP
from qlayers._checkpoints.files.tensors import RECORD
from qlayers._checkpoints.joined import INTERLEAVED, Joined, join
from qlayers._checkpoints.walk import is_linear, walk
from qlayers._layers.foreign import is_split
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.experts import holds_fused_experts
from qlayers._models.quantize import Place

_PLACEHOLDER, _NUMBER = re.compile(r"\$(LAYER_ID|EXPERT_ID)\b"), re.compile(r"\$\w+|\b\d+\b")
_TURNED = "^T"
# On one rank, only `fused_qkv` does more than put its sources end to end.
_OPTIONS = {"fused_qkv", "num_heads", "num_key_value_groups", "fused_qkv_old", "fused_ffn", "axis"}
_OPTIONS |= {"dtype", "src_dtype", "dst_dtype"}


class Statement(NamedTuple):
    """As in `a.q.weight^T, a.k.weight^T, a.v.weight^T -> a.qkv.weight, fused_qkv, num_heads=8`."""

    sources: list[str]
    target: str
    options: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "Statement":
        sources, (target, *options) = (side.split(",") for side in "".join(text.split()).split("->")[:2])
        return cls(sources, target, dict(option.partition("=")[::2] for option in options))

    def about(self, name: str) -> "Statement | None":
        """With the numbers of this tensor's layer and expert, if it is the target."""
        pattern = _PLACEHOLDER.sub(r"(?P<\1>\\d+)", self.target.replace(".", r"\."))
        if not (numbers := re.fullmatch(pattern, name)):
            return None
        sources = [_PLACEHOLDER.sub(lambda found: numbers[found[1]], source) for source in self.sources]
        return self._replace(sources=sources, target=name)


class FormersNames:
    """A model with a statement that is beyond us is saved as it is held, and loads only from such files."""

    def __init__(self, model: Any) -> None:
        self.joined: dict[str, Joined] = {}
        self.turned: dict[str, tuple[int, ...]] = {}  # with their shapes in the model
        self.stand_ins: tuple[str, ...] = ()
        self._moved: dict[str, str] = {}  # by a module's path, the one that files have for it
        self._beyond: list[str] = []
        self._statements = defaultdict(list)
        for statement in map(Statement.parse, model._gen_aoa_config(model.config)["aoa_statements"]):
            self._statements[_NUMBER.sub("#", statement.target)].append(statement)
        modules = list(walk(Linear._models, model))
        for place, module in modules:
            if is_linear(Linear, module):
                self._note_linear(place, module)
            elif not (isinstance(module, MoEMixin) or holds_fused_experts(Linear._models, module)):
                self._note_other(place.path, module)
        paths = {place.path for place, _ in modules}  # A tied head is made from the embedding, which stays.
        self._moved = {path: stored for path, stored in self._moved.items() if stored not in paths}
        if self._beyond:
            self.joined, self.turned = {}, {}

    def adopt(self, checkpoint: Checkpoint, state: Container[str]) -> None:
        tensors = checkpoint.tensors
        if checkpoint.transposed:  # These are Paddle's own files.
            return
        owners = {name.rpartition(".")[0] for name in tensors.entries}
        stored = {part for path, layer in self.joined.items() for part in (*layer.parts, path + INTERLEAVED)}
        # Earlier releases saved every model as it was held.
        is_ours = RECORD in tensors.metadata and "paddleformers_version" in tensors.config
        is_as_held = is_ours and owners.isdisjoint(stored)
        if self._beyond and not is_as_held:
            raise NotImplementedError(
                f"qlayers does not know how PaddleFormers converts {self._beyond[0]} from files; "
                "load the floats with PaddleFormers, and then call quantize_model"
            )
        for path, old in self._moved.items():
            if old in owners and path not in owners:
                tensors.move(old, path)
        for name, shape in self.turned.items():
            if name in tensors and tensors.entries[name].shape == shape[::-1]:
                tensors.entries[name] = tensors.entries[name].transpose()
        for path, layer in () if is_as_held else self.joined.items():
            join(checkpoint, path, layer)

    def published(self, name: str) -> str:
        return name

    def expert_names(self, path: str) -> list[str]:
        return GATE_UP[0] + DOWN[0]

    def _about(self, name: str) -> Statement | None:
        found = (statement.about(name) for statement in self._statements[_NUMBER.sub("#", name)])
        if (statement := next(filter(None, found), None)) and not statement.options.keys() <= _OPTIONS:
            self._beyond.append(name)
        return statement

    def _note_other(self, path: str, module: Any) -> None:
        for own, tensor in module._parameters.items():
            if statement := self._about(name := f"{path}.{own}"):
                source, *others = statement.sources
                self._moved[path] = source.rpartition(".")[0]
                if others:
                    self._beyond.append(name)
                elif source.endswith(_TURNED):
                    self.turned[name] = tuple(tensor.shape)

    def _note_linear(self, place: Place, linear: Any) -> None:
        if not (statement := self._about(f"{place.path}.weight")):
            return
        parts = [source.removesuffix(f".weight{_TURNED}") for source in statement.sources]
        k, n = (
            (linear.in_features, linear.out_features) if isinstance(linear, Linear) else linear.weight.shape
        )
        is_share = is_split(Linear._models, linear) or getattr(linear, "tp_size", 1) > 1
        if not parts[1:]:
            self._moved[place.path] = statement.sources[0].rpartition(".")[0]
        elif is_share or set(parts) & set(statement.sources):
            self._beyond.append(statement.target)
        elif "fused_qkv" in statement.options:
            heads, groups = (int(statement.options[key]) for key in ("num_heads", "num_key_value_groups"))
            keys = groups * getattr(place.parent, "head_dim", n // (heads + 2 * groups))
            self.joined[place.path] = Joined(
                dict(zip(parts, (n - 2 * keys, keys, keys), strict=True)), k, groups
            )
        elif len(parts) == 2:
            self.joined[place.path] = Joined(dict.fromkeys(parts, n // 2), k)
        else:
            self._beyond.append(statement.target)
