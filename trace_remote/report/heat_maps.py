"""Heat maps over layers, with the marks that say how far each cell can be trusted."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from trace_remote.analysis.doubts import FEW_FACTS, may_be_zero, rests_on_one_fact
from trace_remote.report.marks import FIRST_BLOCK, HOLDS_LAYER_0, layers_holding_0

POSITIVE, NEGATIVE = "#8073ac", "#e08214"  # of the colour map
FAINTEST = 0.03
"""Of the colour scale. A fainter cell looks white, so there is nothing to warn of."""
MAY_BE_ZERO, ONE_FACT = "95% interval includes zero", "Rests on one fact"


def heat_map(axes: Axes, values: xr.DataArray, scale: xr.DataArray | None = None) -> AxesImage:
    """Layers run across. Purple is positive and orange negative, up to the largest value in `scale`."""
    limit = float(abs(values if scale is None else scale).fillna(0).max()) or 1
    first, last = int(values.layer.min()), int(values.layer.max())
    cells = values.reindex(layer=range(first, last + 1)).transpose(..., "layer").values
    axes.spines[:].set_visible(True)
    extent = (first - 0.5, last + 0.5, len(cells) - 0.5, -0.5)
    image = axes.imshow(cells, cmap="PuOr", vmin=-limit, vmax=limit, aspect="auto", interpolation="none", extent=extent)
    if np.isnan(cells).any():  # such cells are transparent
        hatched: dict[str, Any] = {"facecolor": "#cfcfcf", "edgecolor": "#707070", "hatch": "//////", "linewidth": 0}
        axes.add_patch(Rectangle((0, 0), 1, 1, transform=axes.transAxes, zorder=-1, label="Not measured", **hatched))
    if len(held := layers_holding_0(values)):
        frame = Rectangle((held.min() - 0.5, -0.5), np.ptp(held) + 1, len(cells), fill=False, label=HOLDS_LAYER_0)
        axes.add_patch(frame).set(edgecolor=FIRST_BLOCK, linewidth=1.3, clip_on=False, zorder=3)
    return image


def mark_doubts(image: AxesImage, summary: xr.Dataset, name: str, noun: str = "fact") -> None:
    """On the map of `summary[name]`, a cross where the mean rests on one fact, and else a dot where it may be zero."""
    summary = summary.transpose(..., "layer")
    shows = abs(summary[name]) >= FAINTEST * image.get_clim()[1]
    is_alone = rests_on_one_fact(summary, name)
    size = float(np.clip(90 / summary.sizes["layer"], 2.2, 3.6))
    alone = ONE_FACT.replace("fact", noun)
    for cells, marker, label in ((may_be_zero(summary) & ~is_alone, ".", MAY_BE_ZERO), (is_alone, "x", alone)):
        rows, columns = np.nonzero((cells & shows).values)
        if len(rows):
            (line,) = image.axes.plot(summary.layer.values[columns], rows, marker, color="black", label=label)
            line.set(markersize=size, markeredgewidth=0.6, path_effects=[withStroke(linewidth=1.4, foreground="white")])


def role_counts(axes: Axes, counts: xr.DataArray) -> list[str]:
    """Each role's number of facts, with a dagger, which the key explains, where they are few."""
    numbers = counts.fillna(0).values.astype(int)
    if (numbers < FEW_FACTS).any():
        axes.plot([], [], " ", label=f"† Under {FEW_FACTS} facts")
    return [f"{number}{'†' * int(number < FEW_FACTS)}" for number in numbers]


def colour_bar(image: AxesImage, values: xr.DataArray, **place: Any) -> Axes:
    """Cut off below the least of the `values`."""
    bar = image.axes.figure.colorbar(image, ticks=MaxNLocator(4, steps=[1, 2, 5, 10]), **place)
    limits = np.fmin(0, float(values.min())), image.get_clim()[1]
    bar.ax.set(**{"xlim" if bar.orientation == "horizontal" else "ylim": limits})
    return bar.ax
