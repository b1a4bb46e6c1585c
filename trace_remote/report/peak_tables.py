"""The peaks of maps and curves, as rows of text with their layers, intervals and numbers of facts."""

from __future__ import annotations

import itertools
import math

import xarray as xr

from trace_remote import analysis
from trace_remote.analysis.brackets import with_interval
from trace_remote.analysis.doubts import FEW_FACTS, may_be_zero, rests_on_one_fact
from trace_remote.layer_names import layers_named
from trace_remote.report.attention import strongest_heads
from trace_remote.report.marks import EDGE_NAMES, ROLE_NAMES
from trace_remote.report.tables import NAMES

_LABELS = {
    "model": ("Model", {}),
    "module": ("Module", NAMES),
    "severed": ("Severed", NAMES | {"none": "Nothing"}),
    "role": ("Token", ROLE_NAMES),
    "edge": ("Attention cut", EDGE_NAMES),
}


def _cells(cell: xr.Dataset, name: str, scale: float, count: str = "n_facts") -> list[str]:
    """The value with its interval, its layers, its number of facts, and what a reader should know of it."""
    value, low, high = (scale * float(cell[variable]) for variable in (name, "low", "high"))
    digits = min(3, max(1, 2 - math.floor(math.log10(abs(value))))) if abs(value) > 0 else 1
    cautions = {
        "covers layer 0": cell.first_layer == 0,
        "interval includes zero": count == "n_facts" and may_be_zero(cell),
        "rests on one fact": "without_largest" in cell and rests_on_one_fact(cell, name),
        f"under {FEW_FACTS} {count.removeprefix('n_')}": 0 < cell[count] < FEW_FACTS,
    }
    return [
        with_interval(value, low, high, digits),
        layers_named(cell.first_layer, cell.last_layer),
        f"{float(cell[count].fillna(0)):.0f}",
        "; ".join(caution for caution, holds in cautions.items() if holds),
    ]


def peak_rows(summary: xr.Dataset, quantity: str, scale: float = 1, *, lowest: bool = False) -> list[list[str]]:
    """For each profile its peak, the peak without layer 0 if that is another, and any larger extreme of the other sign.

    An objects rate is no effect around zero, so it has only its lowest points.
    """
    count = "n_subjects" if "n_subjects" in summary else "n_facts"
    word, opposite = ("Lowest", "Highest") if lowest else ("Peak", "Lowest")
    first, later = (analysis.peaks(summary, lowest=lowest, without_layer_0=skips) for skips in (False, True))
    other = analysis.peaks(summary, lowest=not lowest)
    dims = [dim for dim in _LABELS if dim in first.dims]
    counted = count.removeprefix("n_").capitalize()
    rows = [[*(_LABELS[dim][0] for dim in dims), "Point", f"{quantity} [95% interval]", "Layers", counted, "Note"]]
    for labels in itertools.product(*(first[dim].values for dim in dims)):
        place = dict(zip(dims, labels, strict=True))
        points = {word: first.sel(place)}
        if points[word].first_layer == 0:
            points[f"{word} without layer 0"] = later.sel(place)
        if count == "n_facts" and abs(other.peak.sel(place)) > abs(points[word].peak):
            points[opposite] = other.sel(place)
        names = [_LABELS[dim][1].get(place[dim], str(place[dim])) for dim in dims]
        rows += [[*names, point, *_cells(cell, "peak", scale, count)] for point, cell in points.items()]
    return rows


def head_rows(heads: xr.Dataset) -> list[list[str]]:
    """One model's strongest heads."""
    measure = analysis.measure_of(heads)
    header = ["Head", f"Effect ({measure.unit}) [95% interval]", "Layers", "Facts", "Note"]
    return [
        header,
        *([str(int(head["head"])), *_cells(head, "effect", measure.scale)] for head in strongest_heads(heads)),
    ]
