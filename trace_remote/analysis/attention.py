"""What single heads and single edges of attention do for a fact."""

from __future__ import annotations

import xarray as xr

from trace_remote.analysis.intervals import by_model, require, summarise


def _summary(name: str, values: xr.DataArray, own: xr.Dataset) -> xr.Dataset:
    return summarise(values.drop_vars("metadata").compute(), name).assign(n_facts=own.sizes["prompt"])


def head_effects(heads: xr.Dataset) -> xr.Dataset:
    """Each head's mean `effect` on p(object), by layer and head, with its 95% interval `low` to `high`.

    It is what restoring the head gives back, or what zeroing it takes away: positive for a head that helps.
    """
    is_restoration = isinstance(heads, xr.Dataset) and "p_head_restored" in heads
    require(heads, "p_head_restored" if is_restoration else "p_head_zeroed", "head_restoration or head_knockout")

    def average(own: xr.Dataset) -> xr.Dataset:
        effect = own.p_head_restored - own.p_corrupted if is_restoration else own.p_clean - own.p_head_zeroed
        return _summary("effect", effect, own)

    return by_model(average, heads).assign_attrs(experiment="restoring" if is_restoration else "zeroing")


def edge_effects(edge_knockout: xr.Dataset) -> xr.Dataset:
    """The mean relative `change` of p(object), in percent, by edge and layer, with its 95% interval."""
    require(edge_knockout, "p_edge_cut", "edge_knockout")
    return by_model(lambda own: _summary("change", 100 * (own.p_edge_cut / own.p_clean - 1), own), edge_knockout)
