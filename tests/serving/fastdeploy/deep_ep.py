"""DeepEP's `Buffer`, as far as FastDeploy's runners use it, over gloo. Ranks exchange whole arrays."""

from types import SimpleNamespace

import numpy as np
import paddle

_DONE = SimpleNamespace(current_stream_wait=lambda: None)
_SIZES = SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0)


class Buffer:
    get_dispatch_config = get_combine_config = staticmethod(lambda ranks: _SIZES)
    get_low_latency_rdma_size_hint = staticmethod(lambda *_: 0)

    def __init__(self, group, *sizes, **options):
        self.group, self.is_clean = group, True

    def set_num_sms(self, count):
        pass

    def clean_low_latency_buffer(self, *sizes):
        self.is_clean = True

    def get_dispatch_layout(self, ids, experts, **options):
        return None, None, np.bincount(ids.numpy().ravel(), minlength=experts), None, _DONE

    def dispatch(self, x, num_tokens_per_expert, topk_idx, topk_weights, **options):
        """A rank gets each token that chose one of its experts, once. Ids become its own, or -1."""
        assert (topk_idx.dtype, topk_weights.dtype) == (paddle.int64, paddle.float32)
        self.is_clean, count = False, len(num_tokens_per_expert) // self.group.nranks
        rows, ids, weights, own = self._all_tokens(x, topk_idx, topk_weights)
        ids = np.where(ids // count == self.group.rank, ids % count, -1)
        taken = np.flatnonzero((ids >= 0).any(1))
        received = (paddle.to_tensor(array[taken]) for array in (rows, ids, weights * (ids >= 0)))
        counts = np.bincount(ids[ids >= 0], minlength=count).tolist()
        return *received, counts, (taken, rows.shape, own), _DONE

    def combine(self, x, handle, **options):
        """The plain sum over ranks."""
        taken, shape, own = handle
        part = np.zeros(shape, np.float32)
        part[taken] = x.numpy()
        return paddle.to_tensor(sum(self._gathered(part))[own]), None, _DONE

    def low_latency_dispatch(self, x, topk_idx, scales, most_tokens, experts, use_fp8, **options):
        """`[experts here, ranks * most_tokens, H]`. Only the first rows of each expert hold tokens."""
        assert self.is_clean and not use_fp8 and topk_idx.dtype == paddle.int64
        rows, ids, own = self._all_tokens(x, topk_idx)
        count = experts // self.group.nranks
        places = [np.nonzero(ids == self.group.rank * count + expert) for expert in range(count)]
        received = np.full((count, self.group.nranks * most_tokens, rows.shape[1]), np.nan, np.float32)
        for slots, (tokens, _) in zip(received, places, strict=True):
            slots[: len(tokens)] = rows[tokens]
        counts = paddle.to_tensor([len(tokens) for tokens, _ in places], "int32")
        return paddle.to_tensor(received), counts, (places, ids.shape, own), None, None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **options):
        """The weighted sum over each token's experts."""
        places, shape, own = handle
        part = np.zeros((*shape, x.shape[-1]), np.float32)
        for slots, place in zip(x.numpy(), places, strict=True):
            part[place] = slots[: len(place[0])]
        results = sum(self._gathered(part))[own]
        return paddle.to_tensor((results * topk_weights.numpy()[..., None]).sum(1)), None, None

    def _all_tokens(self, *tensors):
        """Those of all ranks, and which of them are this rank's."""
        by_rank = self._gathered([tensor.numpy() for tensor in tensors])
        first = sum(len(arrays[0]) for arrays in by_rank[: self.group.rank])
        return *map(np.concatenate, zip(*by_rank, strict=True)), slice(first, first + len(tensors[0]))

    def _gathered(self, value):
        values = []
        paddle.distributed.all_gather_object(values, value, self.group)
        return values
