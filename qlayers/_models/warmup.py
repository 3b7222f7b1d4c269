"""Compiles all that a model's layers may launch: by calling each, then asking its engines for the rest."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tqdm.auto import tqdm

from qlayers._engines.engine import Engine
from qlayers._framework.protocol import Framework, Module, Tensor
from qlayers._layers.linear import LinearMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._layers.mot import MoTMixin
from qlayers._models.quantize import check_module, modules_of
from qlayers._sharding.lifecycle import LifecycleMixin
from qlayers._weight.engine import EngineWeight
from qlayers._weight.holder import WeightHolder
from shared_kernels.cuda.compiler import in_processes
from shared_kernels.epilogue import Gate

_CPU_TOKENS = 1, 16  # one count for each of its kernels
_MOST_AT_ONCE = 512  # Larger calls go one by one, to spare memory.


def warmup(layer_type: type[LinearMixin], model: Module, max_tokens: int, progress: bool | None) -> None:
    check_module(layer_type, model)
    if type(max_tokens) is not int or max_tokens < 1:
        raise ValueError(f"max_tokens must be a positive integer, got {max_tokens!r}")
    engines = {layer: engines_of(layer) for layer in modules_of(layer_type._models, model)}
    gates = {layer: gate for block in engines for layer, gate in _gates_of(block).items()}
    calls = [
        (tokens, partial(_rehearse, layer_type._framework, layer, used[0], tokens, gates.get(layer)))
        for layer, used in engines.items()
        if used
        for tokens in _token_counts(used[0], max_tokens)
    ]
    hidden = None if progress is None else not progress

    def run(jobs: Iterable[Callable[[], object]], threads: int | None, title: str) -> None:
        with in_processes(), ThreadPoolExecutor(threads) as pool:
            started = [pool.submit(job) for job in jobs]
            for job in tqdm(started, title, disable=hidden, leave=False):
                job.result()

    run((call for tokens, call in calls if tokens <= _MOST_AT_ONCE), os.cpu_count(), "Calling layers")
    variants = {job for used in engines.values() for engine in used for job in engine.variants(max_tokens)}
    run(variants, os.cpu_count(), "Compiling")
    run((call for tokens, call in calls if tokens > _MOST_AT_ONCE), 1, "Calling layers")


def engines_of(layer: Module) -> list[Engine]:
    if isinstance(layer, LifecycleMixin):
        layer._finish_loading()
    weights = layer._weights().values() if isinstance(layer, WeightHolder) else ()
    return [weight._engine for weight in weights if isinstance(weight, EngineWeight)]


def _gates_of(block: Module) -> dict[Module, Gate]:
    """A gated MLP says which of its layers has a gate for an epilogue."""
    return block._qlayers_gates() if hasattr(type(block), "_qlayers_gates") else {}


def _token_counts(engine: Engine, max_tokens: int) -> Sequence[int]:
    if engine.method.name in ("native", "framework"):
        return ()
    if engine.method.name == "cpu":
        return _CPU_TOKENS
    return sorted({min(2**power, max_tokens) for power in range(max_tokens.bit_length() + 1)})


def _rehearse(framework: Framework, layer: Module, engine: Engine, tokens: int, gate: Gate | None) -> None:
    """Calls the layer on zeros, without its collectives or any function of the user's."""

    def zeros(dtype: str, *shape: int) -> Tensor:
        tensor = framework.empty(shape, dtype, engine.device)
        framework.clear(tensor)
        return tensor

    is_moe = isinstance(layer, MoEMixin)
    dtype = layer._input_dtype
    k = layer.hidden_size if is_moe else layer._weight.in_features
    inputs = [zeros(dtype, tokens, k)]
    if tokens <= _CPU_TOKENS[-1]:
        inputs.append(zeros(dtype, tokens, k + 1)[:, 1:])  # one that has to be copied first
    for x in inputs:
        if is_moe:
            if layer.custom_routing_function is None and layer.hash_indices_table is None:
                for logits_dtype in {dtype, "float32"}:
                    layer.select_experts(x, logits := zeros(logits_dtype, tokens, layer.num_experts))
                    if tokens == 1:  # Few tokens are routed by the kernel that groups them.
                        layer._experts(
                            x, *layer._choose(x, (1,), logits, None, later=True), None, dtype, False
                        )
            choices = zeros("int32", tokens, layer.top_k), zeros("float32", tokens, layer.top_k)
            layer._experts(x, *choices, None, dtype, False)
            continue
        layer._product(x, None, None)
        if gate:
            layer._product(x, None, None, True, gate)
        if isinstance(layer, MoTMixin):
            order = framework.ops.arange(tokens, x)
            layer._routed_product(x, order[:1], order, None)
