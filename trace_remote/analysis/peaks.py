"""The highest point of each profile over layers, as a number with its layers and its interval."""

from __future__ import annotations

from typing import Any

import xarray as xr

from trace_remote.analysis.coverage import COVERAGE, at_layer
from trace_remote.analysis.inputs import Results, holds, require_dims
from trace_remote.analysis.restoration import aie, peak_layer
from trace_remote.errors import TraceError
from trace_remote.validation import as_flag

_MEANS = ("aie", "effect", "change", "objects_rate")


def peaks(results: Results, *, lowest: bool = False, without_layer_0: bool = False) -> xr.Dataset:
    """Each module's peak: its value, the layers that it covers, its interval and the number of facts.

    The interval takes the peak's layer as given. The highest of many cells is partly chosen by chance, so its interval
    is a little hopeful.

    Args:
        results: A restoration's dataset or a store that holds it; or what `aie`, `severed_aie`, `objects_rate`,
            `head_effects` or `edge_effects` returns.
        lowest: Find the lowest point, as one would for a knockout.
        without_layer_0: Look only at the cells that don't cover layer 0, and so don't inherit the first block's effect.

    Returns:
        A dataset with the dimensions of that analysis but `layer`: for a restoration, model, module and token role. It
        has `peak` and the analysis's other variables there, such as `low`, `high` and `n_facts`. `peak_layer` is the
        cell's own layer, and it covers the layers from `first_layer` to `last_layer`. With no cell, these are NaN.

    Examples:
        >>> found = tr.analysis.peaks(store, without_layer_0=True).sel(role="subject_last", module="hidden")
        >>> found.first_layer.item() > 0, found.n_facts.item()
        (True, 6)
    """
    as_flag("lowest", lowest)
    as_flag("without_layer_0", without_layer_0)
    given: Any = results
    summary = given if any(holds(given, name, "low") for name in _MEANS) else aie(given)
    require_dims(summary, "layer")
    if "severed" in summary.coords:  # a hidden state is that of one layer
        summary = summary.assign_coords(window=1, first_layer=summary.layer, last_layer=summary.layer)
    if not holds(summary, *COVERAGE):
        raise TraceError("This needs the layers that each cell covers: select without drop=True.")
    summary = summary.rename({name: "peak" for name in _MEANS if name in summary})
    profile = summary.peak.where(summary.first_layer > 0) if without_layer_0 else summary.peak
    layer = peak_layer(-profile if lowest else profile)
    by_layer = [name for name in (*summary, *COVERAGE) if "layer" in summary[name].dims]
    there = {name: at_layer(summary[name], layer) for name in by_layer}
    return summary.drop_dims("layer").assign(there).assign(peak_layer=layer).set_coords(COVERAGE)
