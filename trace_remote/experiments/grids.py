"""Branches laid out along named dimensions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.errors import TraceError
from trace_remote.experiments.patches import RUNS, Branch, as_branch

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Dims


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


def with_unpatched(grids: Any, owner: str, prefix: str, is_corrupted: bool) -> dict[str, Grid]:
    """An experiment's grids and its unpatched runs, by the names that they have in the results."""
    if not isinstance(grids, dict) or not grids or not all(isinstance(grid, Grid) for grid in grids.values()):
        raise TraceError(f"{owner}.grids() must give a dict from each variable's name to its Grid.")
    if taken := grids.keys() & set(RUNS):
        raise TraceError(f"The name {taken.pop()!r} is that of an unpatched run: give the grid another.")
    unpatched = {run: Grid(lambda run=run: Branch(into=run)) for run in RUNS[: 1 + is_corrupted]}
    return {f"{prefix}_{name}".rstrip("_"): grid for name, grid in (unpatched | grids).items()}


def grid_schema(
    variables: dict[str, Grid], scores: list[str], last: tuple[str, ...] = ()
) -> tuple[Dims, dict[str, list[Any]]]:
    """The variables' dimensions, and their labels. With `scores` there is a first one for these; `last` follow."""
    labels: dict[str, list[Any]] = {"score": scores} if scores else {}
    first = tuple(labels)
    for name, grid in variables.items():
        if "position" in grid._labels:
            raise TraceError(
                f"The dimension 'position' of {name} must be range(len(encoding.prompt)): give None for the "
                "positions that you leave out."
            )
        labels |= grid._labels
    for name, grid in variables.items():
        if odd := [dim for dim in grid._dimensions if grid._labels.get(dim) != labels.get(dim)]:
            raise TraceError(f"{name} has other values of {odd[0]!r} than another grid: name them differently.")
    return {name: (*first, *grid._dimensions, *last) for name, grid in variables.items()}, labels


def branches_of(variables: dict[str, Grid], model: Model, encoding: Encoding, is_corrupted: bool) -> dict[str, Any]:
    """The `branches` and `vectors` of the engine's case."""
    branches = [branch for grid in variables.values() for branch in grid._cells.values()]
    patches = (patch for branch in branches for patch in branch.patches if not isinstance(patch.value, str))
    wired = [branch._wire(model, encoding, is_corrupted) for branch in branches]
    return {"branches": wired, "vectors": {patch._source: patch._vector for patch in patches}}


def split_among(variables: dict[str, Grid], values: np.ndarray) -> dict[str, np.ndarray]:
    """(branch, ...) as each variable's (*dimensions, ...)."""
    ends = np.cumsum([len(grid._cells) for grid in variables.values()])
    if len(values) < ends[-1]:  # the fact could not be measured
        values = np.full((ends[-1], *values.shape[1:]), gap(values), values.dtype)
    return {
        name: grid._filled(own)
        for (name, grid), own in zip(variables.items(), np.split(values, ends[:-1]), strict=True)
    }


def gap(values: np.ndarray) -> Any:
    """What stands for no value among these."""
    return "" if values.dtype == object else np.nan


def _is_list(values: Any) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str)
