"""The public functions, written once and bound to a framework by each entry point."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qlayers._config.config import ConfigLike
from qlayers._framework.modes import follow_autocast
from qlayers._framework.protocol import Lazy, Module, Tensor
from qlayers._layers.linear import LinearMixin, check_out_dtype
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.quantize import quantize_model
from qlayers._models.warmup import warmup
from qlayers._weight.exchange import export_weight, import_weight
from qlayers._weight.weight import QuantizedWeight, check_weight, quantize


class Functions:
    def __init__(
        self, layer_type: type[LinearMixin], lazy: Lazy, experts_type: type[MoEMixin] | None = None
    ) -> None:
        """`experts_type` takes the place of transformers' fused experts, in the framework that has them."""
        self._experts_type = experts_type
        self._layer_type, self._framework, self._lazy = layer_type, layer_type._framework, lazy

    def quantize(
        self, weight: Tensor, config: ConfigLike | None, *, method: str | None = None
    ) -> QuantizedWeight:
        """Quantizes a float weight on its own device. It is `[N, K]` in torch and `[K, N]` in Paddle."""
        return quantize(self._framework, weight, config, "weight", method)

    def linear(
        self,
        x: Tensor | tuple[Tensor, ...],
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        *,
        out_dtype: Any = None,
    ) -> Tensor:
        """Multiplies x, of shape `[..., K]`, by a quantized weight. The result has x's dtype.

        x may also be `(codes, scales)`. The result then has `out_dtype`: by default that of the
        float weight that was quantized.
        """
        framework, modes = self._framework, self._layer_type._modes
        check_weight(framework, weight)
        dtype = weight._spec.dtype
        if modes.any():
            if out_dtype is None or not isinstance(x, tuple):
                dtype, (x, bias) = follow_autocast(framework, modes, dtype, x, bias)
            weight = modes.traceable(weight)
        if isinstance(x, tuple):
            dtype = dtype if out_dtype is None else framework.dtype_name(out_dtype)
            return weight._quantized_linear(x, bias, dtype)
        check_out_dtype(framework, x, out_dtype)
        return weight._linear(x, bias)

    def quantize_model(
        self,
        model: Module,
        config: ConfigLike | None,
        skip: str | Iterable[str] | None = (),
        *,
        overrides: Mapping[str, ConfigLike | None] | None = None,
        progress: bool | None = None,
        method: str | None = None,
    ) -> Module:
        """Replaces the model's linear layers and transformers' fused experts in place, and returns the model.

        Layers that match a pattern in `skip` stay float, as do those tied to a weight that stays
        float. `overrides` maps patterns to other configs; the first match wins. A pattern is a
        glob over whole names in a layer's dotted path, or "re:" and a regular expression.
        The progress bar shows on a terminal, unless `progress` says otherwise.
        """
        quantize_model(
            self._layer_type, model, config, skip or (), overrides or {}, progress, method, self._experts_type
        )
        return model

    def warmup(self, model: Module, max_tokens: int = 8192, *, progress: bool | None = None) -> Module:
        """Compiles, on all cores, every kernel that up to `max_tokens` could take. Returns the model.

        Call it once the model is loaded, on its device and in its dtype. It runs no collective.
        """
        warmup(self._layer_type, model, max_tokens, progress)
        return model

    def load_checkpoint(
        self,
        model: Module,
        folder: str | os.PathLike[str],
        *,
        device: Any = None,
        packed_modules_mapping: Mapping[str, Sequence[str]] | None = None,
        paddle_arch: int | None = None,
        revision: str | None = None,
    ) -> Module:
        """Loads safetensors from a folder or a Hub name into the model, and returns the model.

        Linear layers that the files hold quantized become `Linear`s with those codes and scales.
        So do transformers' fused experts become `FusedMoE`s. Parallel layers read their own shards.
        Whatever cannot be loaded as it is stored is refused before the model is touched.

        The model may be built on the meta device or under `LazyGuard`. It ends up on `device`, if given.
        `packed_modules_mapping` names a fused layer's parts, as in `{"w13": ["w1", "w3"]}`.
        `paddle_arch` is needed for the output of Paddle's `weight_quantize`: the arch that it was made for.
        `revision` is the branch, tag or commit of a Hub name.
        """
        # Imported late, so that layers run where safetensors is not installed.
        from qlayers._checkpoints.load.loading import load_checkpoint

        load_checkpoint(
            self._layer_type,
            self._lazy,
            model,
            folder,
            device,
            packed_modules_mapping,
            paddle_arch,
            self._experts_type,
            revision,
        )
        return model

    def import_weight(
        self,
        codes: Tensor,
        scales: Tensor,
        config: ConfigLike,
        *,
        layout: str,
        arch: int | None = None,
        method: str | None = None,
    ) -> QuantizedWeight:
        """A weight with exactly these codes and scales, on their device. `config` says what they are.

        `layout` is "paddle" for what `paddle.nn.quant.weight_quantize` returns for `arch`,
        or "machete" for the int32 packing that FastDeploy hands to Machete's prepack.
        """
        return import_weight(self._framework, codes, scales, config, layout, arch, method)

    def export_weight(
        self, weight: QuantizedWeight, *, layout: str, arch: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The inverse of `import_weight`: the codes and scales of a symmetric INT4 or INT8 weight."""
        return export_weight(self._framework, weight, layout, arch)

    def save_checkpoint(
        self,
        model: Module,
        folder: str | os.PathLike[str],
        *,
        packed_modules_mapping: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Writes `model.safetensors` and `config.json`, which `load_checkpoint` reads in either framework.

        The format is compressed-tensors' where that holds every layer exactly, and otherwise our own.
        A checkpoint already in the folder stays whole until the new one is. Other files are kept.
        Fused layers and experts are saved as their parts, named as for loading. A rank's shard is refused.
        """
        from qlayers._checkpoints.save.saving import save_checkpoint

        save_checkpoint(self._layer_type, self._lazy, model, folder, packed_modules_mapping)
