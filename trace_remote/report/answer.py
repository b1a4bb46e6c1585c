"""The top of the page: the verdict, and the figures and tables that it rests on."""

from __future__ import annotations

from collections import Counter
from typing import Any

import xarray as xr

from trace_remote import analysis
from trace_remote.report import comparison, controls, tables
from trace_remote.report.gallery import Gallery

MOST_RELATIONS = 40


def answer_section(datasets: dict[str, xr.Dataset], gallery: Gallery) -> dict[str, Any]:
    """Empty if no experiment bears on the verdict. A knockout must have its objects rates."""
    has_shares = bool(datasets.keys() & {"restoration", "severing", "knockout"})
    if not has_shares and "controls" not in datasets:
        return {}
    section: dict[str, Any] = {"sentences": analysis.verdicts(datasets)}
    if "controls" in datasets:
        section["controls"] = _controls(datasets["controls"], gallery)
    return section | (_shares(analysis.early_effects(datasets), gallery) if has_shares else {})


def _controls(dataset: xr.Dataset, gallery: Gallery) -> dict[str, Any]:
    effects = analysis.control_effects(dataset)
    are_several = effects.sizes["model"] > 1
    return {
        "figures": [
            gallery.add("controls", controls.control_intervals(effects)),
            gallery.add("single-layers", controls.single_layer_curves(effects)),
        ],
        "rows": controls.control_rows(effects),
        "pairs": controls.difference_rows(analysis.control_differences(dataset)) if are_several else [],
    }


def _shares(effects: xr.DataArray, gallery: Gallery) -> dict[str, Any]:
    shares = analysis.recall_shares(effects)
    section: dict[str, Any] = {
        "figure": gallery.add("shares", comparison.share_intervals(shares)),
        "shares": tables.finding_rows(shares, "attn_share", "model"),
    }
    if effects.sizes["model"] > 1:
        section["pairs"] = tables.finding_rows(analysis.share_differences(effects), "difference", "first", "second")
    if len(set(effects.relation.values)) > 1:
        largest = [name for name, _ in Counter(effects.relation.values).most_common(MOST_RELATIONS)]
        effects = effects.isel(prompt=effects.relation.isin(largest).values)
        section["n_relations"] = len(largest)
        by_relation = analysis.recall_shares(effects, by_relation=True)
        section["relations"] = tables.finding_rows(by_relation, "attn_share", "relation", "model")
    return section
