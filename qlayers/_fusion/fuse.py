"""`fuse`: first linears are joined, and then their products take in norms and residuals."""

import warnings
from typing import Any

from qlayers._calibration.calls import evaluating
from qlayers._framework.protocol import Module, some_of
from qlayers._fusion.blocks import is_fused
from qlayers._fusion.deferring import DeferralSurvey
from qlayers._fusion.joining import JoinSurvey
from qlayers._layers.linear import LinearMixin
from qlayers._models.quantize import check_module, modules_of


def fuse(layer_type: type[LinearMixin], model: Module, example: Any) -> None:
    check_module(layer_type, model)
    modules = list(modules_of(layer_type._models, model))
    for block in filter(is_fused, modules):
        block._fusion.renew(block)
    left: dict[str, dict[str, None]] = {}
    for survey in JoinSurvey(layer_type, model), DeferralSurvey(layer_type, model):
        with evaluating(modules), layer_type._modes.inference()():
            survey.run(example)
        survey.install()
        for reason, paths in survey.left.items():
            left[reason] = left.get(reason, {}) | dict.fromkeys(paths)
    for reason, named in left.items():
        warnings.warn(f"fuse leaves {some_of(list(named))}: {reason}", stacklevel=3)
