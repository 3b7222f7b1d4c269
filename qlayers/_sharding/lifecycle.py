"""The life of a layer that is built empty: it gets memory, is loaded, is finished, and may be reloaded."""

import weakref
from typing import Any, ClassVar

from qlayers._config.config import get_config
from qlayers._framework.protocol import Device, Lazy, Tensor, float_dtype, initial_device
from qlayers._sharding.cutting import Source
from qlayers._sharding.group import Collectives, Group
from qlayers._sharding.shard import Shard, ShardId
from qlayers._sharding.sharded import ShardedWeight, check_has_values
from qlayers._weight.holder import WeightHolder
from qlayers._weight.spec import State, WeightSpec
from qlayers._weight.stamp import Stamp
from qlayers._weight.weight import QuantizedWeight

Missing = list[tuple[str, int, ShardId]]  # parameters' names, each with an expert's place and a part's id


class Loader:
    """A parameter's `weight_loader`. It knows a name, so it still works once that parameter is replaced."""

    def __init__(self, layer: "LifecycleMixin", name: str) -> None:
        self._layer, self._name = weakref.proxy(layer), name  # A cycle would keep a dropped model's memory.

    def __call__(self, param: Tensor, *arguments: Any, **options: Any) -> Any:
        """Takes a checkpoint's whole tensor and keeps this rank's share. See the layer for the arguments."""
        loader = own if isinstance(own := getattr(param, "weight_loader", None), Loader) else self
        return loader._layer._weight_loader(loader._name, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # The copy of a layer makes its own.


class LifecycleMixin(WeightHolder):
    """Shared by the tensor-parallel, MoT and MoE layers. Each adds a `_weight_loader` of its own."""

    _collectives: ClassVar[Collectives]
    _lazy: ClassVar[Lazy]
    _sharded: dict[str, ShardedWeight]  # by stem
    _tp: Group
    _pending: bool  # whether a call must first check and finish what was loaded
    prefix: str

    @property
    def tp_group(self) -> Any:
        """The process group, or None for the default one. Set it again after opening a pickle."""
        return self._tp.handle

    @tp_group.setter
    def tp_group(self, handle: Any) -> None:
        self._join(handle)

    def _join(self, handle: Any) -> None:
        self._tp = self._tp.joined(handle)

    def process_weights_after_loading(self) -> None:
        """Makes all that was loaded take effect. The first call of the layer would do so too.

        Raises:
            RuntimeError: If a tensor has not come. It names each one, and nothing is lost.
        """
        self._finish_loading()

    def restore_weights_for_rl_loading(self) -> None:
        """Begins a reload. No address changes, and parts that are not loaded again stay as they are.

        A part of which only some tensors came, in a reload that broke off, is forgotten.
        """
        for sharded in self._sharded.values():
            sharded.stage.drop_unfinished()
        self._pending = True

    def _complaint(self, missing: Missing) -> str:
        """The end of a sentence about the layer that lacks these tensors."""
        raise NotImplementedError

    def _prepare_calls(self) -> None:
        """The last step of finishing a load."""

    def _new_weight(
        self, shard: Shard, options: tuple[Any, ...], act_order: bool = False, **kind: Any
    ) -> ShardedWeight:
        """`options` are the constructor's, as the user gave them, and `kind` has more fields of the spec."""
        framework, (config, dtype, scale_dtype, device, method) = self._framework, options
        dtype = float_dtype(framework, "params_dtype", framework.default_dtype() if dtype is None else dtype)
        scale_dtype = None if scale_dtype is None else float_dtype(framework, "scale_dtype", scale_dtype)
        spec = WeightSpec(framework, get_config(config), shard.n, len(shard.columns), dtype, method, **kind)
        return ShardedWeight(
            spec, shard, initial_device(framework, self._lazy, device), scale_dtype, act_order
        )

    @property
    def _owner(self) -> str:
        return self.prefix or type(self).__name__

    def _weights(self) -> dict[str, QuantizedWeight[Tensor]]:
        return {stem: sharded.weight for stem, sharded in self._sharded.items()}

    def _materialize(self, tensor: Tensor, label: str) -> None:
        """A layer on the meta device gets memory with its first tensor."""
        check_has_values(self._framework, tensor, label)
        self._allocate(self._lazy.home(self._framework.device(tensor)))

    def _allocate(self, device: Device) -> None:
        if self._device.platform == "meta":
            self._convert_weights(device, self._input_dtype)
            self._register_weight()

    def _expect(self, stem: str, *form: Any) -> None:
        """Makes ready for a checkpoint's weight. See `ShardedWeight.expect`."""
        self._pending = True
        self._sharded[stem].expect(*form)
        self._register_weight()

    def _receive(self, stem: str, name: str, source: Source, expert: int = 0) -> None:
        sharded = self._sharded[stem]
        sharded.load(name, source, expert, self._parameters.get(stem + "bias"))
        self._pending = True
        if sharded.weight._tensors["weight"] is not self._registered[stem + "weight"]:
            self._register_weight()  # The first scales may have come in another dtype than the blank ones'.

    def _missing(self) -> Missing:
        return [
            (stem + name, expert, sharded.shard.parts[index].id)
            for stem, sharded in self._sharded.items()
            for name, (expert, index) in sharded.missing(self._parameters.get(stem + "bias"))
        ]

    def _check_whole(self) -> None:
        if missing := self._missing():
            raise RuntimeError(f"{self._owner} {self._complaint(missing)}")

    def _commit(self) -> None:
        """Whatever reads the weights calls this first, so that all see the same reloaded parts."""
        self._check_parameters()
        for sharded in self._sharded.values():
            sharded.commit()
        self._register_weight()

    def _finish_loading(self) -> None:
        """For this layer's own weights and biases, whatever layers it holds."""
        if self._pending:
            self._check_whole()
            self._prepare_calls()
            self._commit()
            self._pending = False

    def _can_finish(self) -> bool:
        waiting = any(sharded.stage.pieces for sharded in self._sharded.values())
        return self._device.platform != "meta" and not waiting and not self._missing()

    def _finish_if_whole(self) -> None:
        """Leaves nothing to the first call, which a graph could not do."""
        self._attach_loaders()  # The framework may have replaced the bias.
        if self._pending and self._can_finish():
            self._finish_loading()

    def _convert_weights(self, device: Device, dtype: str) -> None:
        self._pending = True
        for sharded in self._sharded.values():
            sharded.convert(device, dtype)

    def _expected_stamp(self, stem: str) -> Stamp:
        share = f"rank {self._tp.rank}/{self._tp.size}" if self._tp.size > 1 else ""
        return super()._expected_stamp(stem)._replace(share=share)

    def _check_state(self, stem: str, state: State, prefix: str) -> None:
        self._sharded[stem].check_state(state, prefix)

    def _take_state(self, stem: str, state: State) -> None:
        self._materialize(state["weight"], "weight")
        self._sharded[stem].take_state(state)

    def _weight_parameters(self) -> dict[str, Tensor]:
        """A prepack holds the scales too. Empty parameters then stand for them, and carry their loaders."""
        held = super()._weight_parameters()
        specs = {
            stem + name: spec for stem, w in self._weights().items() for name, spec in w._specs().items()
        }
        return {
            name: held[name] if name in held else self._stand_in(name, specs[name].dtype) for name in specs
        }

    def _stand_in(self, name: str, dtype: str) -> Tensor:
        framework, device, old = self._framework, self._device, self._parameters.get(name)
        fits = old is not None and 0 in old.shape and framework.dtype(old) == dtype
        return (
            old
            if fits and framework.device(old) == device
            else framework.parameter(framework.empty((0,), dtype, device))
        )

    def _register_weight(self) -> None:
        super()._register_weight()
        self._attach_loaders()

    def _attach_loaders(self) -> None:
        for name in [*self._registered, "bias"]:
            tensor = self._parameters.get(name)
            if tensor is not None and getattr(tensor, "weight_loader", None) is None:
                tensor.weight_loader = Loader(self, name)
