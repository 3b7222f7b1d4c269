"""What only a whole FastDeploy model can do: load again, and load formats that FastDeploy does not know."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from itertools import chain
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_impl.integrations.fastdeploy.method import FRAMEWORK, LAZY, QuantMethod, as_tensor, give_memory
from paddle_impl.integrations.fastdeploy.patches import wrap_if_there
from paddle_impl.integrations.wrapping import wrap
from paddle_impl.layers import Linear
from qlayers._checkpoints.checkpoint import Checkpoint
from qlayers._checkpoints.load.model import load_checkpoint
from qlayers._fastdeploy import checkpoint as files
from qlayers._fastdeploy import layers

Weights = Iterable[tuple[str, Any]]
_MODELS = "fastdeploy.model_executor.models.model_base"


def watch_models() -> None:
    """The wrappers leave alone a model that has no layer of ours."""
    if _MODELS in sys.modules:
        _wrap_once()


@cache
def _wrap_once() -> None:
    wrap(sys.modules[_MODELS].ModelForCasualLM, "__init__", _build)
    wrap_if_there("load_weight_utils", "get_weight_iterator", FolderWeights)
    wrap_if_there("utils", "process_weight_transpose", _transpose_once)
    wrap_if_there("utils", "need_memory_reconstruction", _needs_reconstruction)


class FolderWeights(Iterator[tuple[str, Tensor]]):
    """FastDeploy's iterator, with its folder, so that a rank can read only its own share from there."""

    def __init__(self, original: Callable[..., Weights], model_path: str, *others: Any, **options: Any):
        self.folder, self._weights = model_path, iter(original(model_path, *others, **options))

    def __next__(self) -> tuple[str, Tensor]:
        return next(self._weights)


def _build(original: Callable[..., None], model: nn.Layer, *arguments: Any, **options: Any) -> None:
    original(model, *arguments, **options)
    if hasattr(model, "load_weights"):
        vars(model)["load_weights"] = partial(_load_weights, model)


def _load_weights(model: Any, weights_iterator: Weights) -> Any:
    """Every call takes effect in the memory that the model already has."""
    load, parts = partial(type(model).load_weights, model), model.sublayers()
    served = [layer for layer in parts if isinstance(getattr(layer, "quant_method", None), QuantMethod)]
    if not served:
        return load(weights_iterator)
    theirs = [layer for layer in parts if layer not in served and layers.is_quantized(layer)]
    if theirs and vars(model).get("_has_loaded"):
        raise NotImplementedError(
            f"{files.layer_path(theirs[0])} is quantized by FastDeploy itself, which cannot load it a second "
            "time; give qlayers all quantized layers"
        )
    vars(model)["_has_loaded"] = True
    with paddle.no_grad(), _absorbing(parts, theirs), _taking_floats(model.fd_config):
        if served[0].quant_method.stored_path:
            weights_iterator = _load_ours(model, served, theirs, weights_iterator)
        elif not theirs and not any(layer.quant_method.takes_codes for layer in served):
            weights_iterator = files.only_floats(weights_iterator, getattr(weights_iterator, "folder", None))
        with _all_or_refusing(served):
            for layer in served:
                layer.quant_method.open(layer)
            result = load(weights_iterator)
        for layer in served:
            layer.quant_method.finish_if_whole(layer)
    return result


def _load_ours(model: Any, served: list[Any], theirs: list[Any], weights: Weights) -> Weights:
    """Loads our layers as `load_checkpoint` does, and gives the tensors that are left."""
    config = model.fd_config.quant_config
    known = config.files_of(model.fd_config.model_config)
    if isinstance(weights, FolderWeights):
        checkpoint = Checkpoint(weights.folder, config.weight_only_linear_arch)
    else:
        checkpoint = files.in_memory(FRAMEWORK, known.checkpoint, ((n, as_tensor(t)) for n, t in weights))
    by_path = {layer.quant_method.stored_path: layer for layer in served}
    ours, rest = files.split(checkpoint, by_path)
    holder = nn.Layer()
    # A later call may bring only some of the layers.
    for path in files.paths_in(ours, by_path):
        layer = by_path[path]
        layer.quant_method.prepare(layer)
        holder.add_sublayer(path, layer.quantized)
    load_checkpoint(Linear, LAZY, holder, ours, None, files.FUSED, None)
    quantized, rest = files.split(rest, filter(None, map(known.path_of, theirs)))
    prefixes = [getattr(layer, "prefix", None) or "" for layer in model.sublayers()]
    return chain(files.as_stored(FRAMEWORK, quantized), files.as_floats(FRAMEWORK, rest, prefixes))


@contextmanager
def _all_or_refusing(served: list[Any]) -> Iterator[None]:
    """Tensors take effect as they come, so a load that breaks off leaves old and new ones mixed."""
    for layer in served:
        layer.quant_method.is_mixed = False
    try:
        yield
    except BaseException:
        for layer in served:
            layer.quant_method.is_mixed = True
        raise


@contextmanager
def _taking_floats(fd_config: Any) -> Iterator[None]:
    """Under `dynamic_load_weight`, FastDeploy would otherwise hold every float weight until the end."""
    config = fd_config.quant_config
    before = config.is_checkpoint_bf16
    config.is_checkpoint_bf16 = before or layers.shares_memory(fd_config.load_config)
    try:
        yield
    finally:
        config.is_checkpoint_bf16 = before


@contextmanager
def _absorbing(parts: list[Any], theirs: list[Any]) -> Iterator[None]:
    """MLA decodes with a float copy of `kv_b_proj`. FastDeploy would make it once, and from bare codes."""
    attentions = [part for part in parts if hasattr(part, "kv_b_proj_bmm") and part.kv_b_proj not in theirs]
    for attention in attentions:
        attention.kv_b_proj_bmm.kv_b_proj = None
        vars(attention.kv_b_proj_bmm)["process_weights_after_loading"] = partial(_absorb_floats, attention)
    yield
    for attention in attentions:
        projection = attention.kv_b_proj
        if getattr(projection.quant_method, "takes_codes", False) and not projection.quantized._pending:
            _absorb(attention.kv_b_proj_bmm, projection.quantized.dequantized_weight())


def _absorb_floats(attention: Any) -> None:
    projection = attention.kv_b_proj
    if not getattr(projection.quant_method, "takes_codes", False):
        weight = projection.weight
        is_flipped = projection.quant_method.model_format == "torch" and not hasattr(weight, "is_transposed")
        _absorb(attention.kv_b_proj_bmm, weight.T if is_flipped else weight)


def _absorb(batched: Any, weight: Tensor) -> None:
    """From `[K, N]`, by FastDeploy's own code, into the tensors that a captured graph may hold."""
    held = {name: getattr(batched, name, None) for name in ("k_b_proj_weight", "v_b_proj_weight")}
    batched.kv_b_proj = nn.Layer()
    is_flipped = batched.fd_config.model_config.model_format == "torch"
    vars(batched.kv_b_proj)["weight"] = weight.detach().T if is_flipped else weight.detach()
    type(batched).process_weights_after_loading(batched)
    for name, old in held.items():
        new = FRAMEWORK.copy(getattr(batched, name))
        if old is not None:
            FRAMEWORK.assign(old, new)
        setattr(batched, name, new if old is None else old)


def _transpose_once(original: Callable[[Any, str], None], layer: Any, weight_name: str) -> None:
    """FastDeploy drops the loader of a float weight that it transposes. A second load would scramble it."""
    stored = getattr(layer, weight_name)
    if hasattr(stored, "is_transposed"):
        return
    attributes = {name: value for name, value in vars(stored).items() if name != "tensor_track"}
    original(layer, weight_name)
    if not layers.has_ours(layer.fd_config) or "weight_loader" not in attributes:
        return

    @wraps(attributes["weight_loader"])
    def load(param: Tensor, *arguments: Any, **options: Any) -> None:
        give_memory(param)
        vars(view := param.detach().mT).update(attributes)
        attributes["weight_loader"](view, *arguments, **options)

    vars(getattr(layer, weight_name)).update(weight_loader=load, is_transposed=True)


def _needs_reconstruction(original: Callable[[Any], bool], fd_config: Any) -> bool:
    """It would move our tensors to the host behind their layers' backs, which then could not fetch them."""
    return not layers.has_ours(fd_config) and original(fd_config)
