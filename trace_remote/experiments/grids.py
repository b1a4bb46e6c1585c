"""Branches laid out along named dimensions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from trace_remote.errors import TraceError
from trace_remote.experiments.patches import Branch, as_branch


class Grid:
    """A branch for each combination of some named values. It becomes one variable of an experiment's results.

    Args:
        make: A function that takes one value of each dimension, by name. It gives a `Patch`, a list of them or a
            `Branch`; or None, for a cell that is to be NaN.
        **dimensions: Each dimension's name and values, which become its labels. Only a dimension that counts from 0,
            as `range(n)` does, may differ in length between facts.

    Examples:
        >>> tr.Grid(lambda module, layer: tr.Patch(module, layer), module=["attn", "mlp"], layer=range(6))
        <Grid of module: 2, layer: 6>
    """

    def __init__(self, make: Callable[..., Any], /, **dimensions: Iterable[Any]) -> None:
        if not callable(make) or not all(_is_list(values) for values in dimensions.values()):
            raise TraceError(
                "A Grid takes a function and a list for each of its arguments, as in "
                "Grid(lambda layer: Patch('mlp', layer), layer=range(12))."
            )
        self._make = make
        self._dimensions = {name: list(values) for name, values in dimensions.items()}

    def __repr__(self) -> str:
        return f"<Grid of {', '.join(f'{name}: {len(values)}' for name, values in self._dimensions.items())}>"

    @cached_property
    def _cells(self) -> dict[int, Branch]:
        """By their flat index."""
        points = itertools.product(*self._dimensions.values())
        made = (self._make(**dict(zip(self._dimensions, point, strict=True))) for point in points)
        return {index: as_branch(cell) for index, cell in enumerate(made) if cell is not None}

    @property
    def _labels(self) -> dict[str, list[Any]]:
        """Of the dimensions that are not simply numbered."""
        return {
            name: values if all(isinstance(value, Integral) for value in values) else list(map(str, values))
            for name, values in self._dimensions.items()
            if values != list(range(len(values)))
        }

    def _filled(self, values: np.ndarray) -> np.ndarray:
        """(cell, ...) as (*dimensions, ...)."""
        shape = [len(labels) for labels in self._dimensions.values()]
        flat = np.full((np.prod(shape, dtype=int), *values.shape[1:]), gap(values), values.dtype)
        flat[list(self._cells)] = values
        return flat.reshape((*shape, *values.shape[1:]))


def gap(values: np.ndarray) -> Any:
    """What stands for no value among these."""
    return "" if values.dtype == object else np.nan


def _is_list(values: Any) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str)
