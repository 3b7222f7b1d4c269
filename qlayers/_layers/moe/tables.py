"""The tensors that a `FusedMoE` routes by. They stay their owner's, who may load, cast or replace them."""

from collections.abc import Iterable
from typing import Any

from qlayers._framework.protocol import Module, Tensor
from qlayers._weight.holder import WeightHolder

SAVED_TABLES = "e_score_correction_bias", "hash_indices_table"  # A result depends on these.
TABLES = *SAVED_TABLES, "log2phy"


class _OwnedTable:
    """Looks a table up in its owner. One with no known owner is an ordinary attribute, which hides this."""

    def __set_name__(self, layer_type: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, layer_type: type) -> Any:
        if layer is None:
            return self
        key, parameters, buffers, first = layer._table_owners[self._name]
        return parameters[key] if key in parameters else buffers.get(key, first)


class TablesMixin(WeightHolder):
    e_score_correction_bias: Any = _OwnedTable()
    hash_indices_table: Any = _OwnedTable()
    log2phy: Any = _OwnedTable()
    # An owner's name for a table, its two dicts, and the tensor to keep if the owner deletes it.
    # The module itself would make a cycle, and could not be left out of the layer's pickle.
    _table_owners: dict[str, tuple[str, Any, Any, Tensor]]
    _remote_tables: tuple[str, ...] = ()  # those whose owners are on another device

    def _unowned_tables(self) -> dict[str, Tensor]:
        return {name: table for name in TABLES if (table := vars(self).get(name)) is not None}

    def _follow_owner(self, module: Module, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Takes the module for the owner of any table that is among these tensors of its own."""
        for key, tensor in tensors:
            for name, table in self._unowned_tables().items():
                if table is tensor:
                    self._table_owners[name] = key, module._parameters, module._buffers, vars(self).pop(name)

    def _tables_are_here(self) -> bool:
        tables = (getattr(self, name) for name in TABLES)
        return all(table is None or self._framework.device(table) == self._device for table in tables)

    def _bring_tables(self, layer_name: str) -> None:
        """This comes as late as it can, so that an owner has had the time to move its table."""
        framework, self._remote_tables = self._framework, ()
        for name in TABLES:
            if (table := getattr(self, name)) is None or framework.device(table) == self._device:
                continue
            if framework.device(table).platform == "meta":
                raise RuntimeError(f"{layer_name}.{name} is on the meta device; assign the loaded one")
            if name in vars(self):
                vars(self)[name] = framework.copy(table, self._device)
            else:
                self._remote_tables += (name,)

    def _router_tables(self) -> list[Tensor | None]:
        """The bias and the token table. A remote one is copied for each call, so it is never stale."""
        tables = [self.e_score_correction_bias, self.hash_indices_table]
        for index, name in enumerate(SAVED_TABLES if self._remote_tables else ()):
            if name in self._remote_tables and tables[index] is not None:
                tables[index] = self._framework.copy(tables[index], self._device)
        return tables
