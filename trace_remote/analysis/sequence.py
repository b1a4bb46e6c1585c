"""How a model fares as edits pile up, from what an edit in batches has recorded."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis.inputs import described
from trace_remote.analysis.intervals import summarise
from trace_remote.errors import TraceError

_SHARES = ("retention", "retention_exact", "NS")


def sequence_scores(edits: Any) -> xr.Dataset:
    """Retention, specificity, perplexity and fluency against the number of edits.

    Args:
        edits: An edit that was made with `batch=`; or several to compare, in a list or in a dict by their names.

    Returns:
        A dataset over `model` and `edits`. `retention` is the ES of the watched requests that have been edited in,
        and `retention_exact` their exact match. `NS` is that of all the watched requests, and `GE` is fluency. These
        four are times 100. `perplexity` is relative to the unedited model's. Each has a 95% interval, such as `NS_low`
        to `NS_high`, and a count of the requests, texts or paragraphs behind it, such as `NS_n`.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome", old="Paris")
        >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False, batch=1)
        >>> tr.analysis.sequence_scores(edit).retention.values.tolist()
        [[nan, 100.0]]
    """
    several = edits.values() if isinstance(edits, dict) else edits if isinstance(edits, list | tuple) else [edits]
    if not several or not all(isinstance(getattr(edit, "history", None), list) for edit in several):
        raise TraceError(f"This needs an edit, and got {described(edits)}: pass what tr.edit or tr.load_edit gives.")
    named = edits if isinstance(edits, Mapping) else {f"{edit.base.name} + {edit.label}": edit for edit in several}
    curves = [_curves(name, edit.history) for name, edit in named.items()]
    return xr.concat(curves, "model", join="outer").assign_coords(model=np.array(list(map(str, named)), dtype=object))


def _curves(name: str, history: list[dict[str, Any]]) -> xr.Dataset:
    steps = [step for step in history if "curve" in step]
    if not steps:
        raise TraceError(f"{name} has recorded no scores: make the edit with batch= (--batch), and watch above 0.")
    for before, step in itertools.pairwise(steps):
        if step["curve"][0]["edits"] < before["curve"][-1]["edits"] or step["watched"] != before["watched"]:
            raise TraceError(f"The parts of {name} were not made one on top of the other: pass them apart, in a list.")
    points = {point["edits"]: point for step in steps for point in step["curve"]}
    found: dict[str, xr.DataArray] = {}
    for measure in (*_SHARES, "GE", "perplexity"):
        rows = [point[measure] for point in points.values()]
        width = max(1, *map(len, rows))
        values = xr.DataArray([row + [np.nan] * (width - len(row)) for row in rows], dims=("edits", "prompt"))
        if measure == "perplexity":
            score = np.exp(summarise(values, measure))
        else:
            is_share = measure in _SHARES
            score = summarise(100.0 * values, measure, bounds=(0, 100 if is_share else np.inf), is_score=is_share)
        found |= {measure: score[measure], f"{measure}_low": score.low, f"{measure}_high": score.high}
        found[f"{measure}_n"] = values.count("prompt")
    return xr.Dataset(found, {"edits": list(points)})
