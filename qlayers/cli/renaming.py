"""transformers renames some models' layers as it loads them, and then reads our config by its own names.

It would take a renamed float layer for a quantized one, and leave it random.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from qlayers.cli import linears

# No config needs other names for these, so a plain decoder is quantized without importing a framework.
_USUAL = re.compile(
    r"(.*\.)?(embed_(tokens|in|positions)|wte|wpe|shared|(word|tok)_embeddings|(mlp|block_sparse_moe)\.(gate|router))"
    r"\.weight|.*conv[^.]*\.weight|.*\.experts\..*"
)


def add_transformers_names(
    options: dict[str, Any], folder: Path, floats: Mapping[str, linears.Reason], quantized: Collection[str]
) -> None:
    """To compressed-tensors' `ignore` and `targets`, if transformers is installed and knows the model."""
    groups = [group["targets"] for group in options["config_groups"].values()]
    heads = linears.HEAD, linears.TIED
    if not groups[1:] and all(reason in heads or _USUAL.fullmatch(name) for name, reason in floats.items()):
        return
    sources: dict[str, str | None] = {}
    with suppress(Exception):  # Where it cannot build the model, it cannot misread it either.
        library = import_module("torch_impl.integrations.transformers.pretrained")
        sources = library.sources_of_linears(
            folder, [*quantized, *(n.removesuffix(".weight") for n in floats)]
        )
    for name, source in sources.items():
        for names in (g for g in groups if source in g) if source in quantized else [options["ignore"]]:
            if name not in names and name not in quantized:
                names.append(name)
