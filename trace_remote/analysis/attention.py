"""What single heads and single edges of attention do for a fact."""

from __future__ import annotations

from collections.abc import Mapping

import xarray as xr

from trace_remote.analysis.inputs import Results, dataset_of
from trace_remote.analysis.intervals import by_model, summarise
from trace_remote.errors import TraceError


def _summary(name: str, values: xr.DataArray) -> xr.Dataset:
    values = values.drop_vars("metadata").compute()
    counts = values.count("prompt")
    return summarise(values, name).assign(n_facts=counts.max([dim for dim in counts.dims if dim != "edge"]))


def head_effects(heads: Results) -> xr.Dataset:
    """Each head's mean `effect` on p(object), by layer and head, with its 95% interval `low` to `high`.

    It is what restoring the head gives back, or what zeroing it takes away: positive for a head that helps.
    """
    if isinstance(heads, Mapping) and "head_restoration" in heads and "head_knockout" in heads:
        raise TraceError(
            "There are two experiments on heads: pass store['head_restoration'] or store['head_knockout']."
        )
    heads = dataset_of(heads, "head_restoration", "head_knockout")
    is_restoration = "p_head_restored" in heads

    def average(own: xr.Dataset) -> xr.Dataset:
        effect = own.p_head_restored - own.p_corrupted if is_restoration else own.p_clean - own.p_head_zeroed
        return _summary("effect", effect)

    return by_model(average, heads).assign_attrs(experiment="restoring" if is_restoration else "zeroing")


def edge_effects(edge_knockout: Results) -> xr.Dataset:
    """The mean relative `change` of p(object), in percent, by edge and layer, with its 95% interval.

    `n_facts` is by edge, since a prompt that is all subject has no other tokens to cut.
    """

    def average(own: xr.Dataset) -> xr.Dataset:
        return _summary("change", 100 * (own.p_edge_cut / own.p_clean.where(own.p_clean > 0) - 1))

    return by_model(average, dataset_of(edge_knockout, "edge_knockout"))
