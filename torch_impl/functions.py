"""The public functions, bound to PyTorch."""

import torch

from qlayers._api.functions import Functions
from torch_impl.integrations.pretrained import load_pretrained
from torch_impl.layers import Linear
from torch_impl.lazy import TorchLazy
from torch_impl.moe import FusedExperts

FUNCTIONS: Functions[torch.Tensor, torch.dtype] = Functions(
    Linear, TorchLazy(), load_pretrained, FusedExperts
)
