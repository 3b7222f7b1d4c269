"""auto-round, which stores each layer's integers as GPTQ or as AWQ does."""

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.formats.gptq import GptqReader

# The version of those that are stored as GPTQ does.
_VERSIONS = {
    **dict.fromkeys(["auto", "auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2"], "gptq"),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"], "gptq"),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], "gptq_v2"),
}


def auto_round_reader(settings: Settings) -> GptqReader:
    key = "packing_format" if settings.has("packing_format") else "backend"  # its earlier name
    return GptqReader(settings, _VERSIONS[settings.choice(key, among=_VERSIONS, default="auto")])
