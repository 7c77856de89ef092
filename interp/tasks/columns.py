"""The arrays that users' tasks and relations read, which refuse a misspelt name or value."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from interp.errors import InputError, check_choice, unknown

ValueNames = Mapping[str, Sequence[str]]


class Column(np.ndarray):
    """An array that refuses a comparison which NumPy would silently answer with all False.

    `names` are the values that it holds as text, or those that its integers stand for.
    """

    name: str = ""
    names: Sequence[str] = ()

    @classmethod
    def of(cls, values: np.ndarray, name: str, names: Sequence[str] = ()) -> Self:
        column = values.view(cls)
        column.name, column.names = name, names
        return column

    def __eq__(self, other: Any) -> Any:
        self._check(other)
        return np.asarray(self) == np.asarray(other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.isin and len(args) > 1 and args[0] is self:
            for value in np.ravel(args[1]).tolist():
                self._check(value)
        return super().__array_function__(function, types, args, kwargs)

    def _check(self, value: Any) -> None:
        if self.dtype.kind == "U":
            if self.names and isinstance(value, str | int):
                check_choice(self.name, value, self.names)
        elif isinstance(value, str):
            remedy = f"Write {self.names.index(value)}" if value in self.names else "Write a number"
            raise InputError(
                f"Column {self.name or 'values'!r} holds integers. {remedy} in place of {value!r}."
            )


class Columns(dict[str, Column]):
    """Columns by name, with the nearest suggested for one that is missing."""

    def __init__(self, columns: Iterable[tuple[str, np.ndarray]], names: ValueNames) -> None:
        super().__init__()
        for name, values in columns:
            self[name] = Column.of(values, name, names.get(name, ()))

    def __missing__(self, name: str) -> Column:
        raise unknown("column", name, self)
