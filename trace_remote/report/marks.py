"""The colours, names and marks that figures share."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, SupportsInt

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trace_remote.analysis.measure import Measure

COLOURS = {"none": "#8a8a8a", "attn": "#d55e00", "mlp": "#0072b2"}  # Okabe and Ito's, for colour-blind readers
FIRST_BLOCK = "#009e73"
HOLDS_LAYER_0 = "Covers layer 0"
_FOLDERS = re.compile(r"^(?:(?!: | \+ )[^@])*/")
"""Up to the last slash of the model's own name. Its revision, adapter or group may have slashes too."""
ROLE_NAMES = {
    "before_subject": "Before the subject",
    "subject_first": "First subject token",
    "subject_middle": "Middle subject tokens",
    "subject_last": "Last subject token",
    "first_subsequent": "First subsequent token",
    "further": "Further tokens",
    "last": "Last token",
}

EDGE_NAMES = {"subject": "To the subject", "others": "To the other tokens", "itself": "To itself"}


def short_names(models: Iterable[str], width: int) -> list[str]:
    """Without their organisations, if they still differ, and in lines of `width` characters."""
    names = list(models)
    short = [_FOLDERS.sub("", name) for name in names]
    return [textwrap.fill(name, width) for name in (short if len(set(short)) == len(short) else names)]


def row_height(names: Sequence[str], least: float) -> float:
    """In inches, to hold any of these labels."""
    return max(least, 0.03 + 0.115 * max(name.count("\n") + 1 for name in names))


def corrupted_by(measure: Measure) -> str:
    """For a title. Noise goes without saying."""
    return "" if measure.corruption == "noise" else ", subjects swapped"


def measured_as(measure: Measure) -> str:
    """For the title of a figure whose axes don't show the measure."""
    return f" ({measure})" if measure.unusual() else ""


def label_layers(axes: Axes, xlabel: str, ylabel: str = "") -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def label_rows(axes: Axes, labels: Sequence[str], shown: bool = True) -> None:
    """From the top down."""
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_yticks(range(len(labels) * shown), labels if shown else [], parse_math=False)


def band(axes: Axes, x: Any, curve: xr.Dataset, variable: str, colour: str, **line: Any) -> None:
    """A curve with its interval."""
    axes.plot(x, curve[variable], color=colour, markersize=2.5, **line)
    axes.fill_between(x, curve.low, curve.high, color=colour, alpha=0.15, linewidth=0)


def shade_first_block(axes: Axes, cells: xr.Dataset, scale: float = 1, shift: float = 0) -> None:
    """Behind the points of a curve that cover layer 0. A point stands at `scale * (layer + shift)`."""
    if len(held := layers_holding_0(cells)):
        ends = scale * (held.min() + shift - 0.5), scale * (held.max() + shift + 0.5)
        axes.axvspan(*ends, color=FIRST_BLOCK, alpha=0.13, linewidth=0, zorder=0, label=HOLDS_LAYER_0)


def layers_holding_0(cells: xr.Dataset | xr.DataArray) -> np.ndarray:
    return cells.layer.values[cells.first_layer.values == 0]


def note_missing(axes: Axes, x: float, rows: Iterable[float], **style: Any) -> None:
    """Where a bar of no length would read as zero."""
    for row in rows:
        axes.annotate("n/a", (x, row), xytext=(3, 0), textcoords="offset points", va="center", **style)


def counted(count: SupportsInt, noun: str = "fact") -> str:
    return f"{int(count):,} {noun}{'s' * (int(count) != 1)}"
