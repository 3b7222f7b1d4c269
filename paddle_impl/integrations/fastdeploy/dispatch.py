"""Expert parallelism: FastDeploy's runners carry the tokens over DeepEP, and our experts compute."""

from importlib import import_module
from typing import Any

import paddle
from paddle import Tensor

from paddle_impl.integrations.fastdeploy.method import FRAMEWORK
from paddle_impl.moe import FusedMoE


class Dispatch:
    def __init__(self, layer: Any) -> None:
        # It only makes the runners that the server's role needs, as for FastDeploy's own methods.
        backend = import_module("fastdeploy.model_executor.layers.moe.fused_moe_cutlass_backend")
        self._runners = backend.CutlassMoEMethod(None)
        self._runners.init_ep(layer)
        self._first = layer.ep_rank * layer.num_local_experts

    def __call__(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Every rank must call it, even with no tokens."""
        model, role = layer.fd_config.model_config, layer.fd_config.scheduler_config.splitwise_role
        is_prefill = model.moe_phase.phase == "prefill"
        runner = self._runners.ep_prefill_runner if is_prefill else self._runners.ep_decoder_runner
        # The two phases share a buffer, which the model's first MoE layer cleans. DeepSeek has its own key.
        first = model.moe_layer_start_index, getattr(model, "first_k_dense_replace", None)
        if role == "mixed" and layer.layer_idx in first:
            runner.clean_low_latency_buffer()
        step = self._prefill if is_prefill else self._decode
        return step(runner, layer.quantized, x, ids.cast("int64"), weights)

    def _prefill(self, runner: Any, experts: FusedMoE, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """A token comes once, with this rank's numbers for its experts and -1 for the others."""
        rows, places, shares, _, handle, event = runner.dispatch(x, ids, weights)
        if runner.ep_engine.async_finish:
            event.current_stream_wait()
        if rows.shape[0]:
            ids = paddle.where(places < 0, places, places + self._first).cast("int32")
            rows = experts(rows, topk_ids=ids, topk_weights=shares)
        y, event = runner.combine(rows, handle, shares)
        if runner.ep_engine.async_finish:
            event.current_stream_wait()
        return y

    def _decode(self, runner: Any, experts: FusedMoE, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Each expert has a run of slots, and the first few hold tokens. Nothing waits for the device."""
        slots, counts, handle = runner.dispatch(x, ids, weights, use_fp8=False)
        count, length, hidden = slots.shape
        is_empty = (paddle.arange(length, dtype=counts.dtype)[None] >= counts[:, None]).flatten()
        # A token fills at most `top_k` slots, which bounds the work. The filled ones come first.
        order = is_empty.cast("int32").argsort(stable=True)[: length * min(experts.top_k, count)]
        is_empty, rows = FRAMEWORK.take(is_empty, order, 0)[:, None], slots.reshape([-1, hidden])
        owners = (order // length + self._first).cast("int32")[:, None].masked_fill(is_empty, -1)
        # What an empty slot holds must not reach a scale that spans all tokens.
        tokens = FRAMEWORK.take(rows, order, 0).masked_fill(is_empty, 0)
        results = experts(tokens, topk_ids=owners, topk_weights=paddle.ones(owners.shape, "float32"))
        rows.index_put_([order], results)
        return runner.combine(rows.reshape(slots.shape), ids, weights, handle)
