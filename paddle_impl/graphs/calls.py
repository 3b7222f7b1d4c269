"""`to_static`: a whole call becomes one Python op, which runs the layer as it is at that time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import signature
from typing import Any

import paddle
from paddle import Tensor, in_dynamic_mode, nn
from paddle.base import core
from paddle.jit import marker
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder
from paddle.jit.dy2static.py_layer import StaticPyLayerContext
from paddle.jit.sot.opcode_translator.executor.variables.callable import LayerVariable
from paddle.jit.sot.utils import FallbackError
from paddle.pir import Value
from paddle.utils import flatten, pack_sequence_as

from paddle_impl.graphs.ops import amp_as, amp_state, eager, python_op
from paddle_impl.integrations.wrapping import wrap
from paddle_impl.memory.pinned import held_tensors, unpinning
from qlayers._api.functional import Functional
from qlayers._weight.engine import RELOADED
from qlayers._weight.holder import WeightHolder

_set_translator = core.set_eval_frame
core.eval_frame_skip_file_prefix((__file__,))


def recordable(function: Callable[..., Any]) -> Any:
    """For a function of x, or a layer's `forward`."""
    return _untranslated(function, _record)


def outside_graphs(functional: Functional[Tensor, paddle.dtype]) -> Functional[Tensor, paddle.dtype]:
    """A graph breaks at each function. A whole one can hold `weight_only_linear`, as it can Paddle's."""
    for name in (name for name in dir(Functional) if not name.startswith("_")):
        in_program = _record if name == "weight_only_linear" else _refuse
        setattr(functional, name, _untranslated(getattr(functional, name), in_program))
    return functional


def never_translated(function: Callable[..., Any]) -> Any:
    """For one that sees to static programs itself."""
    return _untranslated(function, lambda function, arguments, options: function(*arguments, **options))


def _is_eager() -> bool:
    """False under either kind of `to_static`."""
    _set_translator(translator := _set_translator(None))
    return translator is None and in_dynamic_mode()


is_eager: Callable[[], bool] = marker.force_dynamic(marker.unified(_is_eager, for_sot=False))


def hide_from_translator(kind: type, is_hidden: Callable[[Any, str], bool]) -> None:
    """Without `full_graph`, `to_static` looks first among a layer's parameters, where the codes are."""

    def access(original: Callable[..., Any], variable: Any, name: str, *others: Any, **options: Any) -> Any:
        if isinstance(variable.value, kind) and is_hidden(variable.value, name):
            raise FallbackError("a quantized layer's weight is decoded when it is read")
        return original(variable, name, *others, **options)

    wrap(LayerVariable, "getattr", access)
    wrap(LayerVariable, "setattr", access)


def _untranslated(function: Callable[..., Any], in_program: Callable[..., Any]) -> Any:
    eager_function = unpinning(function)

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not in_dynamic_mode():
            try:
                return in_program(function, arguments, options)
            except Exception:
                # Paddle would hand this program's freed parameters to the next one at its address, and crash.
                _global_parameter_recorder.pop(paddle.pir.core.default_main_program())
                raise
        # Without `full_graph`, the graph breaks here, and Paddle must not translate what is called.
        translator = _set_translator(None)
        try:
            return eager_function(*arguments, **options)
        finally:
            _set_translator(translator)

    call.__signature__ = signature(function)  # type: ignore[attr-defined]
    return marker.force_dynamic(marker.unified(call, for_sot=False))


def _record(function: Callable[..., Any], arguments: Any, options: Any) -> Any:
    bound = signature(function).bind(*arguments, **options)  # so that x is the first tensor
    return _Call(function, (bound.args, bound.kwargs)).record()


def _refuse(function: Callable[..., Any], *_: Any) -> Any:
    raise NotImplementedError(
        f"to_static cannot trace functional.{function.__name__}; call it outside, or give full_graph=False"
    )


class _Call:
    def __init__(self, function: Callable[..., Any], given: tuple[Any, Any]) -> None:
        self._function, self._given = function, given
        self._leaves = list(map(_as_value, flatten(given)))  # A parameter or a constant may be an input.
        self._amp = amp_state()  # A program keeps the AMP that it was traced under.
        self._inputs = [leaf for leaf in self._leaves if isinstance(leaf, Value)]
        roots = (leaf for leaf in self._leaves if isinstance(leaf, nn.Layer))
        self._layers = [layer for root in roots for layer in root.sublayers(True)]

    def record(self) -> Any:
        if any(getattr(layer, size, 1) > 1 for layer in self._layers for size in ("tp_size", "ep_size")):
            # On several threads, ranks could begin independent collectives in different orders.
            paddle.set_flags({"FLAGS_enable_pir_in_executor_trace_run": True})
        # A trial makes the usual checks now, and shows what the results are like.
        with eager(), paddle.no_grad():
            result = self._run([self._sample(value) for value in self._inputs])
        outputs, x = [leaf for leaf in flatten(result) if leaf is not None], self._inputs[0]
        specs = [([*x.shape[:-1], y.shape[-1]] if y.ndim == x.ndim else y.shape, y.dtype) for y in outputs]
        values = iter(self._with_gradient(specs))
        return pack_sequence_as(result, [leaf if leaf is None else next(values) for leaf in flatten(result)])

    def _sample(self, value: Value) -> Tensor:
        if value.shape[-1:] == [-1] and value.ndim > 1 and value is self._inputs[0]:
            raise ValueError(f"to_static must know the last axis of x, got shape {value.shape}")
        shape = [1 if length < 0 else length for length in value.shape]
        sample, held = paddle.ones(shape).cast(value.dtype), held_tensors(self._leaves)
        return sample._copy_to(held[0].place, True) if held else sample

    def _run(self, tensors: Sequence[Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(leaf, Value) else leaf for leaf in self._leaves]
        arguments, options = pack_sequence_as(self._given, leaves)
        # to_static turns its own arguments' tuples into lists.
        arguments = [tuple(given) if isinstance(given, list) else given for given in arguments]
        with amp_as(self._amp):
            return self._function(*arguments, **options)

    def _outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [leaf for leaf in flatten(self._run(tensors)) if leaf is not None]

    def _forward(self, *tensors: Tensor) -> list[Tensor]:
        with paddle.no_grad():
            return [y.clone() if y.persistable else y for y in self._outputs(tensors)]

    def _state(self, *_: Tensor) -> list[Tensor]:
        state = hash(tuple((id(tensor), tensor.inplace_version) for tensor in held_tensors(self._leaves)))
        return [paddle.to_tensor([state], "int64")]

    def _with_gradient(self, specs: list[Any]) -> list[Value]:
        trained = [tensor for tensor in held_tensors(self._leaves) if not tensor.stop_gradient]
        places = [place for place, value in enumerate(self._inputs) if not value.stop_gradient]
        wanting = [self._inputs[place] for place in places] + list(map(_as_value, trained))
        if not (wanting and paddle.is_grad_enabled()):
            return python_op(self._forward, self._inputs, specs)

        def backward(seen: Tensor, *tensors: Tensor) -> list[Tensor]:
            """A Python op keeps nothing between passes, so the forward runs again."""
            if seen.item() != self._state()[0].item():
                raise RuntimeError(RELOADED)
            inputs, grads = [t.detach() for t in tensors[: len(self._inputs)]], tensors[len(self._inputs) :]
            for place in places:
                inputs[place].stop_gradient = False
            # Not `paddle.grad`: inside a user's own call of it, a second one frees the first's graph.
            with paddle.enable_grad(), _stand_ins(self._layers, trained) as parameters:
                pairs = [
                    (y, g) for y, g in zip(self._outputs(inputs), grads, strict=True) if not y.stop_gradient
                ]
                paddle.autograd.backward([y for y, _ in pairs], [g for _, g in pairs])
            sources = [inputs[place] for place in places] + parameters
            return [paddle.zeros_like(source) if source.grad is None else source.grad for source in sources]

        given = self._inputs + wanting[len(places) :]
        context, grad_specs = StaticPyLayerContext(), [(value.shape, value.dtype) for value in wanting]

        def record_forward(*_: Value) -> list[Value]:
            state = python_op(self._state, wanting, [([1], paddle.int64)])
            outputs = python_op(self._forward, self._inputs, specs)
            context.save_for_backward(*state, *self._inputs)
            return outputs

        def record_backward(*grads: Value) -> list[Value | None]:
            found = iter(python_op(backward, [*context.saved_tensor(), *grads], grad_specs))
            return [next(found) if place in places else None for place in range(len(self._inputs))] + [*found]

        return [*flatten(paddle.static.nn.static_pylayer(record_forward, given, record_backward))]


@contextmanager
def _stand_ins(layers: list[nn.Layer], parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """New leaves take these parameters' places, so that a backward pass leaves their gradients alone."""
    leaves = {id(parameter): parameter.detach() for parameter in parameters}
    for leaf in leaves.values():
        leaf.stop_gradient = False
    tables: list[dict[str, Any]] = [layer._parameters for layer in layers]
    for holder in (layer for layer in layers if isinstance(layer, WeightHolder)):  # for experts' biases
        tables += [holder._registered, *(getattr(one, "_extras", {}) for one in holder._weights().values())]
    with ExitStack() as undo:
        for table in tables:
            undo.callback(table.update, own := {name: t for name, t in table.items() if id(t) in leaves})
            table.update({name: leaves[id(tensor)] for name, tensor in own.items()})
        yield list(leaves.values())


def _as_value(leaf: Any) -> Any:
    """Anything but a tensor stays as it is."""
    return paddle.pir.core._convert_into_value(leaf)
