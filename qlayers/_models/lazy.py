"""Gives memory to a model that was built without: on the meta device, or under `LazyGuard`."""

from collections.abc import Iterable, Iterator, MutableMapping

from qlayers._framework.protocol import Device, Framework, Lazy, Models, Module, Tensor, some_of
from qlayers._layers.linear import LinearMixin

Store = MutableMapping[str, Tensor]


class Placeholders:
    """Making one checks that every tensor without memory will get values."""

    def __init__(
        self,
        layer_type: type[LinearMixin],
        lazy: Lazy,
        model: Module,
        loaded: Iterable[Tensor],
        replaced: set[str],
    ) -> None:
        """The files fill the `loaded` tensors, and the `replaced` names are seen to by their layers."""
        self._framework: Framework = layer_type._framework
        self._lazy, filled = lazy, set(map(id, loaded))
        self._slots: list[tuple[Store, str, Tensor | None]] = []
        unfilled = []
        for prefix, module, ancestors in _lineage(layer_type._models, model, "", []):
            computed = None
            for store, name in list(self._empty_slots(module)):
                if id(store[name]) in filled:
                    self._slots.append((store, name, None))
                elif prefix + name not in replaced:
                    computed = lazy.computed_buffers(module, ancestors) if computed is None else computed
                    if name in computed:
                        self._slots.append((store, name, computed[name]))
                    else:
                        unfilled.append(prefix + name)
        if unfilled:
            raise ValueError(
                f"there is no memory behind {some_of(unfilled)}, and a checkpoint fills only the state dict. "
                "Make such tensors on a real device"
            )

    def materialize(self, device: Device) -> dict[int, Tensor]:
        """By each placeholder's id, the tensor in its place. Ties are kept."""
        framework, made = self._framework, {}
        for store, name, values, old in [(*slot, slot[0][slot[1]]) for slot in self._slots]:
            if id(old) not in made:
                if values is None:
                    memory = framework.empty(tuple(old.shape), framework.dtype(old), device)
                else:
                    memory = framework.copy(values, device)
                made[id(old)] = self._lazy.materialize(old, memory)
            store[name] = made[id(old)]
        return made

    def _empty_slots(self, module: Module) -> Iterator[tuple[Store, str]]:
        for store in (module._parameters, module._buffers, module.__dict__):
            for name, value in store.items():
                if isinstance(value, self._framework.tensor_type) and self._lazy.lacks_memory(value):
                    yield store, name


def _lineage(
    models: Models, module: Module, prefix: str, ancestors: list[Module]
) -> Iterator[tuple[str, Module, list[Module]]]:
    yield prefix, module, ancestors
    for name, child in models.children(module):
        yield from _lineage(models, child, f"{prefix}{name}.", [*ancestors, module])
