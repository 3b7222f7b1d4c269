"""The public functions, written once and bound to a framework by each entry point."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from qlayers._calibration.calibrate import calibrate
from qlayers._calibration.calls import listed
from qlayers._calibration.evaluate import Evaluation, evaluate
from qlayers._config.config import ConfigLike
from qlayers._framework.modes import follow_autocast
from qlayers._framework.protocol import DTypeT, Lazy, TensorT
from qlayers._fusion.fuse import fuse
from qlayers._layers.linear import LinearMixin, check_out_dtype
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.quantize import Choices, quantize_model
from qlayers._models.warmup import warmup
from qlayers._weight.exchange import export_weight, import_weight
from qlayers._weight.quantize import quantize
from qlayers._weight.weight import QuantizedWeight, check_weight

ModelT = TypeVar("ModelT")


class Functions(Generic[TensorT, DTypeT]):
    def __init__(
        self,
        layer_type: type[LinearMixin],
        lazy: Lazy,
        load_pretrained: Callable[[Any], Any],
        experts_type: type[MoEMixin] | None = None,
    ) -> None:
        """`experts_type` takes the place of transformers' fused experts, in the framework that has them."""
        self._experts_type, self._load_pretrained = experts_type, load_pretrained
        self._layer_type, self._framework, self._lazy = layer_type, layer_type._framework, lazy

    def quantize(
        self, weight: TensorT, config: ConfigLike | None, *, method: str | None = None
    ) -> QuantizedWeight[TensorT]:
        """Quantizes a float weight on its own device, for `linear` or `Linear`.

        Args:
            weight: `[N, K]` in torch and `[K, N]` in Paddle; bfloat16, float16 or float32.
            config: A scheme's name, a dict or a `QuantConfig`. None keeps the floats.
            method: Forces "cpu", "cuda", "triton", "native" or "framework". Default: the best for the device.

        Example:
            >>> weight = ql.quantize(nn.Linear(256, 64).weight, "wint4")
            >>> weight.in_features, weight.out_features, weight.config.group_size
            (256, 64, 128)
        """
        return quantize(self._framework, weight, config, "weight", method)

    def linear(
        self,
        x: TensorT | tuple[TensorT, ...],
        weight: QuantizedWeight[TensorT],
        bias: TensorT | None = None,
        *,
        out_dtype: DTypeT | str | None = None,
    ) -> TensorT:
        """Computes `x @ W.T + bias`, `[..., N]`, where W is the `[N, K]` matrix that `weight` stands for.

        Args:
            x: Floats `[..., K]`, whose dtype the result has, or `(codes, scales)` from `functional`.
            weight: What `quantize` or `import_weight` returned.
            bias: `[N]`, in the result's dtype. Default: none.
            out_dtype: Of the result for `(codes, scales)`. Default: that of the weight that was quantized.

        Example:
            >>> weight = ql.quantize(nn.Linear(256, 64).weight, "wint4")
            >>> list(ql.linear(randn(2, 5, 256), weight).shape)
            [2, 5, 64]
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

    def from_pretrained(
        self,
        name: str | os.PathLike[str],
        config: ConfigLike | None = None,
        *,
        skip: str | Iterable[str] | None = (),
        overrides: Mapping[str, ConfigLike | None] | None = None,
        calibration: str | os.PathLike[str] | Iterable[Any] | None = None,
        method: str | None = None,
        model_class: type | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> Any:
        """Loads a published model onto quantized layers, ready to run, and never holds it in floats.

        A quantized checkpoint keeps its codes and scales. A float one is quantized as it loads.
        The model's class comes from transformers or diffusers in torch, and from PaddleFormers in Paddle.

        Args:
            name: A checkpoint's folder, or its name on the Hub.
            config: For a float checkpoint: a scheme's name, a dict or a `QuantConfig`.
                Default: the weights stay as they are stored.
            skip: Patterns of layers that stay float, as in `quantize_model`. Default: none.
            overrides: Other configs, by pattern. The model's head stays float unless one matches it.
            calibration: "self" for text that the model writes, a text file, a list of strings, or batches
                as in `quantize_model`. The whole float model is then loaded first. Default: none.
            method: Forces a method for the layers that are quantized. Default: the best for the device.
            model_class: Such as `AutoModel`. Default: the class that saved the model.
            revision: The branch, tag or commit of a Hub name. Default: its main branch.
            **options: For the library, such as `dtype`, `device_map`, `subfolder` and `token`.
                The dtype is by default the one that the model was saved in.

        Example:
            >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
            >>> model = ql.from_pretrained(name, "wint4", dtype="float32")  # doctest: +SKIP
        """
        from qlayers._api.pretrained import calibrating, find_pretrained
        from qlayers._checkpoints.load.model import load_checkpoint

        choices = Choices.of(config, skip, overrides, method)

        def load(model: Any, folder: os.PathLike[str], device: Any) -> None:
            load_checkpoint(
                self._layer_type,
                self._lazy,
                model,
                folder,
                device,
                None,
                None,
                self._experts_type,
                choices=choices,
            )

        source = find_pretrained(name, choices, model_class, options | {"revision": revision}, load)
        if calibration is not None:
            source.finish = calibrating(self._layer_type, self._experts_type, source, calibration)
            source.choices = choices = Choices.of(None, (), None, method)
        return self._load_pretrained(source)

    def quantize_model(
        self,
        model: ModelT,
        config: ConfigLike | None,
        skip: str | Iterable[str] | None = (),
        *,
        overrides: Mapping[str, ConfigLike | None] | None = None,
        calibration: Iterable[Any] | None = None,
        progress: bool | None = None,
        method: str | None = None,
    ) -> ModelT:
        """Replaces the model's linear layers and transformers' fused experts in place, and returns the model.

        A pattern is a glob over whole names in a layer's dotted path, or "re:" and a regular expression
        for all of it. A layer that is tied to a float weight, such as an embedding, stays float.

        Args:
            model: Any module of the framework that holds linear layers.
            config: A scheme's name, a dict or a `QuantConfig`. None quantizes only what `overrides` names.
            skip: Patterns of layers that stay float. Default: none.
            overrides: Other configs, by pattern. The first match wins. Default: none.
            calibration: Batches to call the model on, each a tensor, a tuple of arguments or a dict.
                Weights are then rounded for the least error in the layers' outputs. Default: to nearest.
            progress: Whether to show a progress bar. Default: on a terminal.
            method: Forces "cpu", "cuda", "triton", "native" or "framework". Default: the best for the device.

        Example:
            >>> model = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 64))
            >>> model = ql.quantize_model(model, "wint4", overrides={"2": "wint8"})
            >>> model[0].quant_config.name, model[2].quant_config.name
            ('wint4', 'wint8')
        """
        choices, fit = Choices.of(config, skip, overrides, method), None
        if calibration is not None:
            batches = listed(self._framework, calibration, "calibration")
            fit = partial(calibrate, self._layer_type, model, batches, progress)
        quantize_model(self._layer_type, model, choices, progress, self._experts_type, fit)
        return model

    def evaluate(self, model: ModelT, original: ModelT, batches: Iterable[Any]) -> Evaluation:
        """Measures how far a quantized model is from the float one, as a whole and layer by layer.

        Args:
            model: The quantized model.
            original: The float model that it was made from.
            batches: What to call both on, each a tensor, a tuple of arguments or a dict.

        Returns:
            `kl`, the mean KL divergence in nats, with the output's last axis taken as logits; `error`, the
            relative error of that output; and `layers`, each quantized layer's own by its path, worst first.

        Example:
            >>> import copy
            >>> original = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 64))
            >>> model = ql.quantize_model(copy.deepcopy(original), "wint8", overrides={"2": "wint4"})
            >>> result = ql.evaluate(model, original, [randn(32, 256)])
            >>> list(result.layers), result.kl < 0.01
            (['2', '0'], True)
        """
        return evaluate(self._layer_type, model, original, batches)

    def fuse(self, model: ModelT, example: Any = None) -> ModelT:
        """Gives one launch to linears that take the same input, such as Q, K and V, and returns the model.

        A gated MLP's activation becomes the epilogue of its gate and up. Where a kernel can, products also
        take in the RMS norm before them and the residual add after them. Only what a trial run proves is
        changed, and a warning names the rest. The state dict stays as it was, and no weight is held twice.

        Args:
            model: Quantized, and on its device. A move or a copy undoes what was fused.
            example: A small batch to try it on: a tensor, a tuple of arguments or a dict.
                Default: a few tokens, or random floats.

        Example:
            >>> model = ql.fuse(ql.quantize_model(nn.Sequential(nn.Linear(256, 64)), "wint4"))
        """
        fuse(self._layer_type, model, example)
        return model

    def warmup(self, model: ModelT, max_tokens: int = 8192, *, progress: bool | None = None) -> ModelT:
        """Compiles, on all cores, every kernel that the model's layers could take, and returns the model.

        It runs no collective, so each rank may call it on its own.

        Args:
            model: Loaded, on its device and in its dtype.
            max_tokens: The most tokens that one call will have. Default: 8192.
            progress: Whether to show a progress bar. Default: on a terminal.

        Example:
            >>> model = ql.quantize_model(nn.Sequential(nn.Linear(256, 64)), "wint4")
            >>> model = ql.warmup(model, max_tokens=16)
        """
        warmup(self._layer_type, model, max_tokens, progress)
        return model

    def record(
        self,
        model: object,
        path: str | os.PathLike[str],
        *,
        max_bytes: int = 256 << 20,
        packed_modules_mapping: Mapping[str, Sequence[str]] | None = None,
    ) -> AbstractContextManager[None]:
        """Within `with`, keeps what each of the model's layers takes and gives, for `qlayers compare`.

        It changes no result. The file is written at the end of the block, unless that raises.

        Args:
            model: Any module of the framework, quantized or float, on any device.
            path: A safetensors file. An earlier record there is replaced, and any other file is refused.
            max_bytes: The most that the file may take. To fit, it keeps fewer tokens. Default: 256 MiB.
            packed_modules_mapping: The names of fused layers' parts, as in `{"w13": ["w1", "w3"]}`.
                Default: the model's attribute of that name, and the usual names for QKV and gate-up.

        Example:
            >>> model = ql.quantize_model(nn.Sequential(nn.Linear(256, 64), nn.ReLU()), "wint4")
            >>> with ql.record(model, "layers.safetensors"):
            ...     y = model(randn(3, 256))
        """
        from qlayers._parity.recording import record

        return record(self._layer_type, model, Path(path).expanduser(), max_bytes, packed_modules_mapping)

    def load_checkpoint(
        self,
        model: ModelT,
        folder: str | os.PathLike[str],
        *,
        device: Any = None,
        packed_modules_mapping: Mapping[str, Sequence[str]] | None = None,
        paddle_arch: int | None = None,
        revision: str | None = None,
    ) -> ModelT:
        """Loads safetensors into the model, in place, and returns the model.

        Linears and transformers' fused experts that the files hold quantized become `Linear`s and
        `FusedMoE`s with exactly those codes and scales. Parallel layers read their own shards.
        Whatever cannot be loaded as it is stored is refused before the model is touched.

        Args:
            model: It may be built on the meta device or under `LazyGuard`.
            folder: A checkpoint's folder, or its name on the Hub.
            device: Where the model ends up. Default: where it is, or else on the framework's default.
            packed_modules_mapping: The names of fused layers' parts, as in `{"w13": ["w1", "w3"]}`.
                Default: the model's attribute of that name, and the usual names for QKV and gate-up.
            paddle_arch: For the output of Paddle's `weight_quantize`, the arch that it was made for.
            revision: The branch, tag or commit of a Hub name. Default: its main branch.

        Example:
            >>> ql.save_checkpoint(ql.quantize_model(nn.Sequential(nn.Linear(256, 64)), "wint4"), "int4")
            >>> model = ql.load_checkpoint(nn.Sequential(nn.Linear(256, 64)), "int4")
            >>> model[0].quant_config.name
            'wint4'
        """
        # Imported late, so that layers run where safetensors is not installed.
        from qlayers._checkpoints.load.model import load_checkpoint

        options = device, packed_modules_mapping, paddle_arch, self._experts_type, revision
        load_checkpoint(self._layer_type, self._lazy, model, folder, *options)
        return model

    def import_weight(
        self,
        codes: TensorT,
        scales: TensorT,
        config: ConfigLike,
        *,
        layout: str,
        arch: int | None = None,
        method: str | None = None,
    ) -> QuantizedWeight[TensorT]:
        """Makes a weight with exactly the codes and scales of another library's layout, on their device.

        Args:
            codes: int8 `[N * bits / 8, K]` for "paddle", int32 `[K * bits / 32, N]` for "machete".
            scales: Floats, `[groups, N]`, or `[N]` with one for each channel.
            config: What they are: symmetric "wint4" or "wint8", with their `group_size`.
            layout: "paddle" for what `paddle.nn.quant.weight_quantize` returns, or "machete" for the
                packing that FastDeploy hands to Machete's prepack.
            arch: The one that the "paddle" layout is made for, such as 80. That layout has no default.
            method: Forces "cpu", "cuda", "triton", "native" or "framework". Default: the best for the device.

        Example:
            >>> weight = ql.quantize(nn.Linear(256, 64).weight, "wint4")
            >>> codes, scales = ql.export_weight(weight, layout="paddle", arch=80)
            >>> same = ql.import_weight(codes, scales, "wint4", layout="paddle", arch=80)
            >>> bool((same.dequantize() == weight.dequantize()).all())
            True
        """
        return import_weight(self._framework, codes, scales, config, layout, arch, method)

    def export_weight(
        self, weight: QuantizedWeight[TensorT], *, layout: str, arch: int | None = None
    ) -> tuple[TensorT, TensorT]:
        """The inverse of `import_weight`: a weight's codes and scales in another library's layout.

        Args:
            weight: Symmetric INT4 or INT8.
            layout: "paddle" for what `paddle.nn.quant.weight_quantize` returns, or "machete" for the
                packing that FastDeploy hands to Machete's prepack.
            arch: The one that the "paddle" layout is made for, such as 80. That layout has no default.

        Example:
            >>> weight = ql.quantize(nn.Linear(256, 64).weight, "wint4")
            >>> codes, scales = ql.export_weight(weight, layout="machete")
            >>> list(codes.shape), list(scales.shape)
            ([32, 64], [2, 64])
        """
        return export_weight(self._framework, weight, layout, arch)

    def save_checkpoint(
        self,
        model: ModelT,
        folder: str | os.PathLike[str],
        *,
        packed_modules_mapping: Mapping[str, Sequence[str]] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes `model.safetensors` and `config.json`, which `load_checkpoint` reads in either framework.

        The format is compressed-tensors' where that holds every layer exactly, and otherwise our own.
        Fused layers and experts are saved as their parts.

        Args:
            model: Of quantized and float layers. One that holds only a rank's shard is refused.
            folder: A checkpoint already in it stays whole until the new one is. Other files are kept.
            packed_modules_mapping: The names of fused layers' parts, as in `{"w13": ["w1", "w3"]}`.
                Default: the model's attribute of that name, and the usual names for QKV and gate-up.
            overwrite: Lets a quantized model replace float weights in `folder`. Default: False.

        Example:
            >>> model = ql.quantize_model(nn.Sequential(nn.Linear(256, 64)), "wint4")
            >>> ql.save_checkpoint(model, "int4")
        """
        from qlayers._checkpoints.save.model import save_checkpoint

        save_checkpoint(self._layer_type, self._lazy, model, folder, packed_modules_mapping, overwrite)
