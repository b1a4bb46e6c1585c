"""Cut a table's branches into passes that fit the budget."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from trace_remote.engine.patching.branches import take
from trace_remote.engine.patching.schedule import schedule

if TYPE_CHECKING:
    from trace_remote.engine.patching.branches import Strategy, Table

SHORT_TEXT = 64
"""Up to this many tokens, context and padding add little to a pass, so that counting its own tokens is enough."""
LEEWAY = 1.5
"""How far they may take a pass beyond its own tokens."""
ATTENTION_SPAN = 1024
"""In a row of this length, a token's masks and attention scores take as much memory as all its other values."""
MOST_CELLS = 2**20
"""A schedule is worked out in arrays of (branch, position)."""


def passes(table: Table, layers: int, strategy: Strategy, slots: int, row_length: int) -> list[np.ndarray]:
    """The table's rows, cut into passes of about `slots` tokens a sample."""
    packed = strategy.startswith("packed")
    # A packed branch joins at its own birth, so what counts is sharing context and touching one module only.
    # A plain one starts with its pass's earliest.
    module = np.zeros_like(table["case"])
    np.maximum.at(module, table["patches"][:, 0], table["patches"][:, 1])
    order = np.lexsort(
        (table["start"], table["birth"], table["case"], module) if packed else (table["end"], table["birth"])
    )
    runs = table["birth"][order] < layers
    running, recorded = order[runs], order[~runs]
    cut = _evenly(running, (table["end"] - table["start"] if packed else table["end"])[running], slots)
    cut += _evenly(recorded, table["end"][recorded] if strategy == "full" else table["is_read"][recorded].sum(1), slots)
    if table["length"] <= SHORT_TEXT:
        return cut
    # Every pass repeats the context, so one smaller than a single row would save little and cost much.
    most = max(LEEWAY * slots, _weight(1, LEEWAY * table["length"]))

    def halved(rows: np.ndarray) -> list[np.ndarray]:
        if len(rows) == 1 or _fits(take(table, rows), layers, strategy, row_length, most):
            return [rows]
        return [part for half in np.array_split(rows, 2) for part in halved(half)]

    return [part for rows in cut for part in halved(rows)]


def _evenly(rows: np.ndarray, cost: np.ndarray, most: int) -> list[np.ndarray]:
    count = -(-cost.sum() // max(most, 1))
    number = (cost.cumsum() - cost) * count // max(cost.sum(), 1)
    return [part for part in np.split(rows, np.flatnonzero(np.diff(number)) + 1) if len(part)]


def _fits(table: Table, layers: int, strategy: Strategy, row_length: int, most: float) -> bool:
    """Whether no block gets more than `most` from this pass, with context, padding and attention counted."""
    branches = len(table["case"])
    if branches * table["length"] > MOST_CELLS:
        return False
    if strategy.startswith("packed"):
        return all(_weight(*step["state"].shape) <= most for step, _ in schedule(table, layers, row_length) if step)
    return (strategy == "plain" and table["birth"].min() == layers) or _weight(branches, table["end"].max()) <= most


def _weight(rows: int, length: float) -> float:
    """The memory that these rows take in a block, in tokens of a short text."""
    return rows * length * (1 + length / ATTENTION_SPAN)
