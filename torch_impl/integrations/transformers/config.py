"""What `from_pretrained` takes as its `quantization_config`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from transformers.utils.quantization_config import QuantizationConfigMixin

from qlayers._config.config import ConfigLike, ConfigOptions, get_config

METHOD: Any = "qlayers"  # transformers annotates it with an enum of its own methods


class QLayersConfig(QuantizationConfigMixin):
    """A `quantization_config` that makes transformers' `from_pretrained` quantize each layer as it is read.

    Args:
        config: A scheme's name, a dict or a `QuantConfig`.
        skip: Patterns of layers that stay float, as in `quantize_model`. Default: none.
        overrides: Other configs, by pattern. The model's head stays float unless one matches it.
        method: Forces "cpu", "cuda", "triton", "native" or "framework". Default: the best for the device.
        **options: The scheme's options, as for `get_config`.

    Example:
        >>> ql.QLayersConfig("wint4", skip="down_proj", group_size=64).to_dict()["skip"]
        ['down_proj']
    """

    def __init__(
        self,
        config: ConfigLike | None,
        skip: str | Iterable[str] | None = (),
        *,
        overrides: Mapping[str, ConfigLike | None] | None = None,
        method: str | None = None,
        **options: Unpack[ConfigOptions],
    ) -> None:
        # Plain data, as transformers writes these attributes out as JSON.
        self.quant_method = METHOD
        self.config = _settled(config, **options)
        self.skip = [skip] if isinstance(skip, str) else list(skip or ())
        # Pairs, because the first match wins and transformers sorts the keys of what it writes.
        self.overrides = [(pattern, _settled(other)) for pattern, other in dict(overrides or {}).items()]
        self.method = method

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """Takes what `to_dict` gives, or the `quantization_config` of a checkpoint in our own format."""
        settings = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if "config" in settings:
            made = cls(**settings)
        else:
            made = cls(None)
            made.__dict__ = dict(config_dict)  # `load_checkpoint` judges it
        unused = made.update(**kwargs)
        return (made, unused) if return_unused_kwargs else made


def _settled(config: Any, **options: Any) -> dict[str, Any] | None:
    settled = get_config(config, **options)
    return settled.to_dict() if settled else None
