"""Importing this makes diffusers' group offloading move a quantized weight whole.

From 0.44 on, diffusers takes a tensor subclass apart, moves the pieces and swaps the result in. Our codes
are packed for their device, and the layer would not learn of the swap.
"""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.hooks import group_offloading
from torch import Tensor

from qlayers._weight.weight import QuantizedWeight


def _is_whole(tensor: Tensor) -> bool:
    """The first weight is not, as diffusers is already taking it apart when this module is imported."""
    return isinstance(getattr(tensor, "_held", None), QuantizedWeight)


def _wrap(hooks: Any) -> None:
    move_pieces, swap_pieces = hooks._apply_to_inner_tensors, hooks._swap_wrapper_tensor

    def move(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        if not _is_whole(tensor):
            return move_pieces(tensor, convert)
        return tensor.detach().to(convert(torch.empty(1, device=tensor.device)).device)

    def swap(parameter: Any, moved: Tensor) -> None:
        if not _is_whole(parameter):
            swap_pieces(parameter, moved)
        elif parameter._layers:  # Else its layer is in the group too, and took a new parameter as it moved.
            parameter.data = moved if _is_whole(moved) else parameter.to(moved.device)

    hooks._apply_to_inner_tensors, hooks._swap_wrapper_tensor = move, swap


if hasattr(group_offloading, "_swap_wrapper_tensor"):  # Earlier releases assign to `.data`.
    _wrap(group_offloading)
