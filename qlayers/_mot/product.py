"""The product of two experts' weights with their tokens, however the weights are held."""

from typing import NamedTuple

from qlayers._engine import check_operands
from qlayers._framework import Framework, Tensor
from qlayers._mapping.mot import mot_linear
from qlayers._mapping.product import Weights
from qlayers._weight_kinds import Quantized

Lists = tuple[Tensor, Tensor]  # the text's tokens, and the image's


class Expert(NamedTuple):
    weight: Quantized
    bias: Tensor | None

    def operand(self) -> Weights:
        weight = self.weight
        return Weights(weight._engine, weight._resident, self.bias, weight._input_scale)


def routed_linear(x: Tensor, lists: Lists, text: Expert, vae: Expert) -> tuple[Tensor, Tensor]:
    """What `mot_linear` returns: y, and each token's expert. Gradients reach x and the biases."""
    framework = text.weight._framework
    if _fit_one_launch(text.weight, vae.weight):
        y, ids = mot_linear(text.weight._stored_columns(x), lists, (text.operand(), vae.operand()))
    else:
        y, ids = _one_at_a_time(x, lists, text, vae)
    if framework.needs_gradient(x, text.bias) or framework.needs_gradient(x, vae.bias):
        # y is recorded as each expert's dense product, and the choice hands each its own tokens' gradients.
        text_y, vae_y = (
            framework.with_gradient(lambda *_: framework.copy(y), weight._for_backward(), x, bias)
            for weight, bias in (text, vae)
        )
        return by_expert(framework, ids, text_y, vae_y), ids
    return y, ids


def by_expert(framework: Framework, ids: Tensor, text: Tensor | None, vae: Tensor | None) -> Tensor:
    """Each token's row of its expert's `[..., N]` or `[N]`, and zeros if it has none. It keeps gradients."""
    ops, some = framework.ops, vae if text is None else text
    assert some is not None
    dtype, owners = framework.dtype(some), framework.reshape(ids, (*ids.shape, 1))
    # On the CPU, Paddle cannot choose among 16-bit floats.
    widens = dtype != "float32" and framework.on_cpu(ids)
    rows = ops.full((1,), 0, "float32" if widens else dtype, ids)
    for expert, values in enumerate((text, vae)):
        if values is not None:
            chosen = owners == ops.full((1,), expert, "int32", ids)
            rows = ops.where(chosen, ops.cast(values, "float32") if widens else values, rows)
    return ops.cast(rows, dtype) if widens else rows


def _fit_one_launch(text: Quantized, vae: Quantized) -> bool:
    """A reload may change an act-order weight's columns under a captured graph, so those never do."""
    return (
        text._engine.matrix == vae._engine.matrix
        and text.method.name == vae.method.name
        and (text._input_scale is None) == (vae._input_scale is None)
        and not (text._act_order or vae._act_order)
        and text._recipe.offset == vae._recipe.offset
    )


def _one_at_a_time(x: Tensor, lists: Lists, text: Expert, vae: Expert) -> tuple[Tensor, Tensor]:
    """Each launch still multiplies only its own expert's tokens."""
    framework = text.weight._framework
    for weight, bias in text, vae:
        check_operands(framework, weight._device, weight.out_features, weight.in_features, x, bias)
    nobody = framework.empty((0,), "int32", text.weight._device)
    (text_y, text_ids), (vae_y, vae_ids) = (
        mot_linear(expert.weight._stored_columns(x), own, (expert.operand(),) * 2)
        for expert, own in ((text, (lists[0], nobody)), (vae, (nobody, lists[1])))
    )
    ids = framework.ops.maximum(text_ids, vae_ids)
    return by_expert(framework, ids, text_y, vae_y), ids
