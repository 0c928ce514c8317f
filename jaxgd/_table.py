"""What a traced function sees in place of a DataFrame."""

from collections import Counter
from collections.abc import Hashable, Iterable
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp

from ._pytree import PyTree


@jax.tree_util.register_pytree_with_keys_class
class Table:
    """The numeric columns of a DataFrame: by name, as `t["a"]` or `t.a`, and else as a matrix."""

    __array_ufunc__ = None  # so that a NumPy array leaves `array * table` to this class

    def __init__(
        self,
        columns: dict[Hashable, Any],
        left_out: tuple[Hashable, ...] = (),
        has_rival: bool = False,
    ) -> None:
        """A rival is another table with these columns in another order."""
        self._columns, self._left_out, self._has_rival = columns, left_out, has_rival

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Hashable]:
        items = [(jax.tree_util.DictKey(name), column) for name, column in self._columns.items()]
        return items, (tuple(self._columns), self._left_out, self._has_rival)

    @classmethod
    def tree_unflatten(cls, outline: Any, columns: Iterable[Any]) -> Table:
        names, *rest = outline
        return cls(dict(zip(names, columns)), *rest)

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return Table({one: self[one] for one in name})
        if isinstance(name, tuple) and any(isinstance(i, slice | EllipsisType) for i in name):
            return self.to_numpy()[name]
        if name not in self._columns:
            raise KeyError(self._lacks(name))
        return self._columns[name]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._columns:
            return self[name]
        if name in ("dtype", "ndim", "shape"):
            return getattr(self[list(self._columns)].to_numpy(), name)
        if name in ("T", "astype", "reshape"):
            return getattr(self.to_numpy(), name)
        raise AttributeError(name if name.startswith("_") else self._lacks(name))

    def _lacks(self, name: Hashable) -> str:
        return (
            f"the DataFrame has no numeric column {name!r}; there are {list(self._columns)}. "
            "Convert dates and durations to numbers, and a category c to "
            "c.cat.codes.where(c.notna())."
        )

    def to_numpy(self) -> jax.Array:
        if self._left_out:
            raise ValueError(
                f"a DataFrame is used as a matrix, but its columns {list(self._left_out)} do not "
                "hold numbers or are missing, so positions are unclear. Read columns by name, or "
                f"say which you mean, as in frame[{list(self._columns)}]."
            )
        if self._has_rival:
            raise ValueError(
                "two DataFrames have the same columns in different orders, and one is used as a "
                f"matrix. Say which order you mean, as in frame[{list(self._columns)}]."
            )
        return jnp.stack(list(self._columns.values()), axis=-1)

    __jax_array__ = to_numpy
    values = iloc = property(to_numpy)


def _as_matrix(operator: str) -> Any:
    return lambda table, *other: getattr(table.to_numpy(), operator)(*other)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    for _operator in (f"__{_name}__", f"__r{_name}__", "__neg__"):
        setattr(Table, _operator, _as_matrix(_operator))


def _is_table(node: Any) -> bool:
    return isinstance(node, Table)


def _tables_in(tree: PyTree) -> list[Table]:
    return list(filter(_is_table, jax.tree.leaves(tree, _is_table)))


def mark_rivals(tree: PyTree) -> None:
    tables = _tables_in(tree)
    orders = Counter(map(frozenset, {tuple(table._columns) for table in tables}))
    for table in tables:
        table._has_rival = orders[frozenset(table._columns)] > 1


def column_names(tree: PyTree) -> tuple[tuple[Hashable, ...], ...]:
    return tuple(tuple(table._columns) for table in _tables_in(tree))


def with_columns(
    tree: PyTree, earlier: tuple[tuple[Hashable, ...], ...], keeps_others: bool
) -> PyTree:
    """A function that reads a table as a matrix needs the same columns, in order, each time."""

    def arrange(node: Any) -> Any:
        if not isinstance(node, Table):
            return node
        names = max(earlier, key=lambda names: len(node._columns.keys() & names), default=())
        shared = {name: node[name] for name in names if name in node._columns}
        if not shared:
            return Table(node._columns)
        missing = tuple(name for name in names if name not in shared)
        return Table(shared | node._columns if keeps_others else shared, missing)

    return jax.tree.map(arrange, tree, is_leaf=_is_table)
