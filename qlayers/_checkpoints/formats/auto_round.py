"""auto-round, which stores its integers as GPTQ or as AWQ does."""

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.formats.awq import AwqReader
from qlayers._checkpoints.formats.gptq import GptqReader

_LAYOUTS = {
    **dict.fromkeys(["auto", "auto_round:auto_gptq", "auto_round:gptq"], "gptq"),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], "gptq_v2"),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"], "awq"),
}


def auto_round_reader(settings: Settings) -> GptqReader | AwqReader:
    key = "packing_format" if settings.has("packing_format") else "backend"  # its earlier name
    layout = _LAYOUTS[settings.choice(key, among=_LAYOUTS, default="auto")]
    return AwqReader(settings) if layout == "awq" else GptqReader(settings, layout)
