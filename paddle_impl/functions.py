"""The public functions, bound to Paddle."""

import paddle

from paddle_impl.integrations.paddleformers.pretrained import load_pretrained
from paddle_impl.layers import Linear
from paddle_impl.lazy import PaddleLazy
from paddle_impl.moe import FusedExperts
from qlayers._api.functions import Functions

FUNCTIONS: Functions[paddle.Tensor, paddle.dtype] = Functions(
    Linear, PaddleLazy(), load_pretrained, FusedExperts
)
