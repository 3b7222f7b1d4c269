"""The types that stand for shared keywords say what the constructors take."""

import inspect

from qlayers._layers import options, parallel
from qlayers._layers.moe.layer import MoEMixin


def keywords(mixin):
    parameters = inspect.signature(mixin.__init__).parameters.values()
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY and not p.name.startswith("_")}


def test_each_type_has_its_constructors_keywords():
    shared = keywords(parallel.ParallelMixin)
    assert options.ParallelOptions.__optional_keys__ == shared
    assert options.ColumnOptions.__optional_keys__ == shared | keywords(parallel.ColumnMixin)
    assert options.RowOptions.__optional_keys__ == shared | keywords(parallel.RowMixin)
    assert options.MoEOptions.__optional_keys__ == keywords(MoEMixin) - {"quant_config"}
