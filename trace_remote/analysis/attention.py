"""What single heads and single edges of attention do for a fact."""

from __future__ import annotations

import math
from collections.abc import Mapping

import xarray as xr

from trace_remote.analysis.coverage import by_model_with_coverage
from trace_remote.analysis.doubts import summarise_with_doubts
from trace_remote.analysis.inputs import Results, dataset_of, is_result
from trace_remote.analysis.intervals import count_facts, effect_bounds
from trace_remote.analysis.margins import Bounds
from trace_remote.analysis.measure import measure_of
from trace_remote.errors import TraceError


def _summary(name: str, values: xr.DataArray, bounds: Bounds) -> xr.Dataset:
    values = values.drop_vars("metadata").compute()
    return summarise_with_doubts(values, name, bounds).assign(n_facts=count_facts(values, "edge"))


def head_effects(heads: Results) -> xr.Dataset:
    """Each attention head's mean effect on the score.

    The effect is what restoring the head gives back, or what corrupting or zeroing it takes away. It is positive for a
    head that helps. Effects are in the unit of the score: probabilities by default, and otherwise nats.

    Args:
        heads: What `restore_heads` or `knockout_heads` returns, or a store that holds one of the two.

    Returns:
        A dataset with `effect` and its 95% interval `low` to `high`, by model, layer and head; and `n_facts`.
        `without_largest` is the effect without the one fact that adds most to it. A cell patches the head of that
        number in a `window` of layers, from the coordinate `first_layer` to `last_layer`.

    Examples:
        >>> tr.analysis.head_effects(store["head_knockout"]).effect.shape
        (1, 6, 12)
    """
    if isinstance(heads, Mapping) and "head_restoration" in heads and "head_knockout" in heads:
        raise TraceError(
            "There are two experiments on heads: pass store['head_restoration'] or store['head_knockout']."
        )
    heads = dataset_of(heads, "head_restoration", "head_knockout")
    if is_result(heads, "head_knockout"):
        zeroed = by_model_with_coverage(
            lambda results: _summary("effect", results.p_clean - results.p_head_zeroed, (-1, 1)), heads, "head_window"
        )
        return zeroed.assign_attrs(experiment="zeroing")
    measure = measure_of(heads)
    patched = by_model_with_coverage(
        lambda results: _summary("effect", measure.effect(results, of="head_"), effect_bounds(measure.score)),
        heads,
        "head_window",
    )
    return measure.label(patched).assign_attrs(experiment=measure.patching)


def edge_effects(edge_knockout: Results) -> xr.Dataset:
    """How far p(object) changes when the last token may not attend to some tokens.

    Args:
        edge_knockout: What `knockout_edges` returns, or a store that holds it.

    Returns:
        A dataset with the mean relative `change`, in percent, and its 95% interval `low` to `high`, by model, edge and
        layer. `n_facts` is by edge, since a prompt that is all subject has no other tokens to cut.
        `without_largest` is the change without the one fact that adds most to it. An edge is cut in a `window` of
        layers, from the coordinate `first_layer` to `last_layer`.

    Examples:
        >>> tr.analysis.edge_effects(store).edge.values.tolist()
        ['subject', 'others', 'itself']
    """

    def average(results: xr.Dataset) -> xr.Dataset:
        change = 100 * (results.p_edge_cut / results.p_clean.where(results.p_clean > 0) - 1)
        return _summary("change", change, (-100, math.inf))

    return by_model_with_coverage(average, dataset_of(edge_knockout, "edge_knockout"), "edge_window")
