"""Models whose blocks add other terms than attention and an MLP. No verdict between those two is true of them."""

from __future__ import annotations

from collections.abc import Mapping

import xarray as xr

from trace_remote.analysis.inputs import holds, settings_of
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.measure import measure_of
from trace_remote.term_names import TOKEN_INPUTS, what_is_traced


def with_own_modules(single: xr.Dataset) -> xr.Dataset:
    """One model's restoration, without the modules that only other models in its store have."""
    own = ["hidden", *settings_of(single).get("terms", ("attn", "mlp"))]
    if "module" not in single.dims or ("terms" not in settings_of(single) and single.module.isin(own).all()):
        return single
    return single.sel(module=[module for module in own if module in single.module.values])


def set_apart(results: Mapping[str, xr.Dataset]) -> tuple[Mapping[str, xr.Dataset], list[xr.Dataset]]:
    """The results without such models; and the restoration of each, which is all that they have."""
    restoration = results.get("restoration")
    if restoration is None or not holds(restoration, "metadata", "n_tokens"):
        return results, []
    others = [with_own_modules(single) for single in each_model(restoration) if "terms" in settings_of(single)]
    if not others:
        return results, []
    kept = {name: own for name in results if name != "restoration" and (own := results.get(name)) is not None}
    if restoration.model.size > len(others):
        usual = restoration.drop_sel(model=[single.model.item() for single in others])
        kept["restoration"] = with_own_modules(usual)
    return kept, others


def without_verdict(single: xr.Dataset) -> str:
    """What can be said of one such model's restoration."""
    name, settings = single.model.item(), settings_of(single)
    sentence = f"{name} has no verdict between attention and the MLPs: {what_is_traced(settings['terms'])}."
    may_leak = settings.get("token_inputs") and measure_of(single).corruption == "noise"
    return f"{sentence} It {TOKEN_INPUTS}" if may_leak else sentence
