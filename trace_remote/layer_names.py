"""How figures, tables and the terminal name the layers that a cell covers."""

from __future__ import annotations

import math
from typing import SupportsFloat

from trace_remote.windows import window_at


def layers_named(first: SupportsFloat, last: SupportsFloat) -> str:
    """As in "layers 0 to 3"."""
    first, last = float(first), float(last)
    if math.isnan(first):
        return "n/a"
    return f"layer {first:.0f}" if first == last else f"layers {first:.0f} to {last:.0f}"


def _reach(size: int, is_centred: bool) -> tuple[int, int]:
    """How many layers of a window lie below its cell's own, and how many above."""
    below = size - window_at(size, size, 2 * size)[0] if is_centred else 0
    return below, size - 1 - below


def window_named(size: int, *, is_centred: bool = True) -> str:
    """For an axis whose layer is called L: "layers L to L+4"."""
    below, above = _reach(size, is_centred)
    return "layer L alone" if size == 1 else f"layers L{f'−{below}' * (below > 0)} to L{f'+{above}' * (above > 0)}"


def window_described(size: int, *, is_centred: bool = True) -> str:
    """For a sentence: "5 layers, from 2 below its own to 2 above"."""
    below, above = _reach(size, is_centred)
    if size == 1:
        return "its own layer alone"
    if below and above:
        return f"{size} layers, from {below} below its own to {above} above"
    return f"{size} layers, its own and the {size - 1 if size > 2 else 'one'} {'below' if below else 'above'}"
