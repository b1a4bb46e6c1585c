"""Whether an experiment's values fit the dimensions and labels that it declares."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from trace_remote.errors import TraceError


def require_fit(
    rows: Sequence[Mapping[str, Any]], dims: Mapping[str, Any], labels: Mapping[str, Any], taken: Collection[str]
) -> None:
    """`rows` hold each fact's values. `taken` are the names that every result has already."""
    for name, axes in dims.items():
        if not isinstance(axes, tuple | list) or len(set(axes)) < len(axes):
            raise TraceError(f"The dims of {name} are {axes!r}: write a tuple of distinct names, such as ('layer',).")
        if clash := [dim for dim in axes if dim in taken or dim in rows[0]]:
            raise TraceError(f"{name} can't have a dimension {clash[0]!r}, a name that is in use: rename or drop it.")
    if odd := [name for row in rows for name in row.keys() ^ rows[0].keys()]:
        raise TraceError(f"label() gives {odd[0]} for some facts only: give it for all, as NaN where there is none.")
    if clash := [name for name in rows[0] if name in taken]:
        raise TraceError(f"Every result has a {clash[0]!r} already: give that variable another name in label().")
    declared = {dim for axes in dims.values() for dim in axes}
    if stray := [dim for dim in labels if dim not in declared]:
        raise TraceError(f"labels() names {stray[0]!r}, which is in no variable's dims: add it there, or remove it.")
    for dim, sizes in _sizes(rows, dims).items():
        _require_labels(dim, sizes, labels)


def _sizes(rows: Sequence[Mapping[str, Any]], dims: Mapping[str, Any]) -> dict[str, dict[str, list[int]]]:
    """By dimension and variable, each fact's number of values."""
    sizes: dict[str, dict[str, list[int]]] = {}
    for row in rows:
        for name, values in row.items():
            axes, shape = tuple(dims.get(name, ())), np.shape(values)
            if len(shape) != len(axes):
                raise TraceError(
                    f"label() gives {name} the shape {tuple(shape)}, but its dims are {axes}: name each of its axes "
                    f"in dims[{name!r}], without model and prompt."
                )
            for dim, size in zip(axes, shape, strict=True):
                sizes.setdefault(dim, {}).setdefault(name, []).append(size)
    return sizes


def _require_labels(dim: str, sizes: dict[str, list[int]], labels: Mapping[str, Any]) -> None:
    if len({max(lengths) for lengths in sizes.values()}) > 1:
        found = " and ".join(f"{max(lengths)} in {name}" for name, lengths in sizes.items())
        raise TraceError(f"The dimension {dim!r} has the lengths {found}: make them equal, or use two dimensions.")
    counts = sorted({size for lengths in sizes.values() for size in lengths})
    if dim not in labels:
        if dim == "module":
            raise TraceError(
                f"The experiment does not say which {counts[-1]} modules it measures: add a method such as "
                "`def labels(self): return {'module': ['hidden', 'mlp']}`, in the order of the values."
            )
        return
    given = labels[dim]
    if np.ndim(given) != 1 or len(set(given)) < len(given):
        raise TraceError(f"labels() gives {given!r} for {dim!r}: give a list of distinct labels.")
    if counts != [len(given)]:
        raise TraceError(
            f"labels() gives {len(given)} labels for {dim!r}, but {next(iter(sizes))} has "
            f"{' or '.join(map(str, counts))} values along it: give one label for each."
        )
