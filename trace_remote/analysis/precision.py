"""How precise a study is: the widest of the intervals that its findings rest on."""

from __future__ import annotations

import xarray as xr

from trace_remote.analysis.controls import control_effects
from trace_remote.analysis.inputs import Results, by_experiment
from trace_remote.analysis.measure import measure_of
from trace_remote.analysis.restoration import aie
from trace_remote.analysis.severing import severed_aie
from trace_remote.errors import TraceError

_IN_EVERY_PROMPT = ["subject_first", "subject_last", "last"]
SUMMARIES = {
    "controls": control_effects,
    "restoration": lambda restoration: aie(restoration).sel(role=_IN_EVERY_PROMPT),
    "severing": severed_aie,
}


def margin_of_error(results: Results) -> xr.DataArray:
    """Half the width of the widest 95% interval among a study's mean effects. `study` takes it as its `precision`.

    It covers the controls, the severed AIE, and the AIE at the tokens that every prompt has: the subject's first and
    last, and the prompt's last.

    Args:
        results: A store, a dict of datasets, or one dataset, with controls, a restoration or a severing.

    Returns:
        One number for each model: in points of probability by default, and otherwise in nats.

    Examples:
        >>> bool(tr.analysis.margin_of_error(store) > 0)
        True
    """
    held, margins = by_experiment(results), []
    for name, summarise in SUMMARIES.items():
        if (dataset := held.get(name)) is not None:
            summary = summarise(dataset).reset_coords(drop=True)
            for prefix in (prefix for prefix in ("", "single_", "total_") if f"{prefix}low" in summary):
                width = summary[f"{prefix}high"] - summary[f"{prefix}low"]
                margins.append(measure_of(dataset).scale / 2 * width.max([dim for dim in width.dims if dim != "model"]))
    if not margins:
        raise TraceError(f"There is no mean effect here: pass the results of {' or '.join(SUMMARIES)}.")
    return xr.concat(margins, "effect", join="outer").max("effect").rename("margin_of_error")
