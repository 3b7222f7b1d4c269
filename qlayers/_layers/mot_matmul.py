"""The product of two experts' weights with their tokens, however the weights are held."""

from typing import Any, NamedTuple

from qlayers._engines.engine import ExpertWeights, check_operands
from qlayers._framework.protocol import Framework, Tensor
from qlayers._ops.mot import mot_linear
from qlayers._weight.engine import EngineWeight

Lists = tuple[Tensor, Tensor]  # the text's tokens, and the image's


class Expert(NamedTuple):
    weight: EngineWeight
    bias: Tensor | None

    def stored(self, x: Any, dtype: str) -> Any:
        """x, float or `(codes, scales)`, as this expert's engine takes it."""
        return self.weight._stored_rows(x, dtype) if isinstance(x, tuple) else self.weight._stored_columns(x)

    def operand(self) -> ExpertWeights:
        return self.weight._with_bias(self.bias)


def routed_linear(x: Any, lists: Lists, text: Expert, vae: Expert, dtype: str) -> tuple[Tensor, Tensor]:
    """What `mot_linear` returns: y, and each token's expert. Gradients reach a float x and the biases."""
    framework = text.weight._framework
    if _fit_one_launch(text.weight, vae.weight):
        y, ids = mot_linear(text.stored(x, dtype), lists, (text.operand(), vae.operand()))
    else:
        for weight, bias in () if isinstance(x, tuple) else (text, vae):
            check_operands(framework, weight._device, weight.out_features, weight.in_features, x, bias)
        y, ids = _one_at_a_time((text.stored(x, dtype), vae.stored(x, dtype)), lists, text, vae)
    if isinstance(x, tuple):
        leading = tuple(x[0].shape[:-1])
        return framework.reshape(y, (*leading, y.shape[-1])), framework.reshape(ids, leading)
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


def _fit_one_launch(text: EngineWeight, vae: EngineWeight) -> bool:
    """A reload may change an act-order weight's columns under a captured graph, so those never do."""
    return (
        text._engine.matrix == vae._engine.matrix
        and text.method.name == vae.method.name
        and (text._input_scale is None) == (vae._input_scale is None)
        and not (text._act_order or vae._act_order)
        and text._spec.offset == vae._spec.offset
    )


def _one_at_a_time(
    inputs: tuple[Tensor, Tensor], lists: Lists, text: Expert, vae: Expert
) -> tuple[Tensor, Tensor]:
    """Each launch still multiplies only its own expert's tokens."""
    framework = text.weight._framework
    nobody = framework.empty((0,), "int32", text.weight._device)
    (text_y, text_ids), (vae_y, vae_ids) = (
        mot_linear(x, own, (expert.operand(),) * 2)
        for x, expert, own in zip(inputs, (text, vae), ((lists[0], nobody), (nobody, lists[1])), strict=True)
    )
    ids = framework.ops.maximum(text_ids, vae_ids)
    return by_expert(framework, ids, text_y, vae_y), ids
