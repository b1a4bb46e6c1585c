"""What a figure or a table is given: its analysis's output, or the results that this analysis takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xarray as xr

from trace_remote import analysis
from trace_remote.analysis.coverage import COVERAGE
from trace_remote.analysis.inputs import described, holds, require_dims
from trace_remote.errors import TraceError


@dataclass(frozen=True)
class Drawn:
    """The output of one analysis."""

    analyse: Callable[[Any], xr.Dataset]
    call: str
    """What a user writes to get it."""
    variables: tuple[str, ...]
    dims: tuple[str, ...] = ()

    def of_all(self, given: Any) -> xr.Dataset:
        """With the dimension `model`."""
        if not holds(given, *self.variables, *self.dims):
            try:
                given = self.analyse(given)
            except TraceError as error:
                is_raw = not isinstance(given, xr.Dataset | xr.DataArray) or holds(given, "n_tokens")
                raise TraceError(
                    f"This shows tr.analysis.{self.call}, and got {described(given)}"
                    + (f". {error}" if is_raw else ": pass that instead.")
                ) from error
        require_dims(given, *self.dims)
        given = with_models(given)
        if extra := [dim for dim in given.dims if dim not in ("model", *self.dims)]:
            raise TraceError(f"This shows one {extra[0]} at a time: choose it with .sel({extra[0]}=...).")
        if empty := [dim for dim, size in given.sizes.items() if not size]:
            raise TraceError(f"There is no {empty[0]} to show: select at least one.")
        if "layer" in self.dims and not given[self.variables[0]].count():
            raise TraceError("There is nothing to show, since no fact here has a measurement: run other facts.")
        return given

    def of_one(self, given: Any) -> xr.Dataset:
        """Without the layers that only deeper models have."""
        return one_model(self.of_all(given)).dropna("layer", how="all", subset=self.variables[:1])


def with_models(result: xr.Dataset) -> xr.Dataset:
    if "model" not in result.coords:
        raise TraceError("This needs the model's name: select the model without drop=True.")
    return result if "model" in result.dims else result.expand_dims("model")


def one_model(result: xr.Dataset) -> xr.Dataset:
    names = with_models(result).model.values
    if len(names) > 1:
        raise TraceError(f"This shows one model, and got {len(names)}: choose it with .sel(model={str(names[0])!r}).")
    return result.isel(model=0, missing_dims="ignore")


def one_fact(results: xr.Dataset) -> xr.Dataset:
    """The first fact of one model's results, which must have been measured."""
    if not analysis.is_measured(results).values[0]:
        raise TraceError(
            "This fact has no other subject to swap in, or no rival object: give tr.Swap or tr.LogitDifference a pool "
            "of facts with its relation."
        )
    return results.isel(prompt=0).compute()


def _varied_shares(given: Any) -> xr.Dataset:
    return analysis.recall_shares(given if isinstance(given, xr.DataArray) else analysis.varied_effects(given))


_BOUNDS = ("low", "high")
_OF_A_MAP = ("n_facts", "without_largest", *_BOUNDS, *COVERAGE)
AIE = Drawn(analysis.aie, "aie(restoration)", ("aie", *_OF_A_MAP), ("module", "role", "layer"))
GINI = Drawn(analysis.gini, "gini(restoration)", ("gini", "peak_layer", *COVERAGE), ("module", "scaling"))
SEVERED = Drawn(analysis.severed_aie, "severed_aie(severing)", ("aie", "n_facts", *_BOUNDS), ("severed", "layer"))
DROP_RATE = Drawn(
    analysis.drop_rate,
    "drop_rate(restoration, severing)",
    ("drop_rate", "peak_layer", *_BOUNDS, *COVERAGE),
    ("module", "severed"),
)
OBJECTS_RATE = Drawn(
    analysis.objects_rate,
    "objects_rate(knockout, corpus)",
    ("objects_rate", "n_subjects", *COVERAGE),
    ("module", "layer"),
)
HEADS = Drawn(analysis.head_effects, "head_effects(heads)", ("effect", *_OF_A_MAP), ("layer", "head"))
EDGES = Drawn(analysis.edge_effects, "edge_effects(edges)", ("change", *_OF_A_MAP), ("edge", "layer"))
EDIT_SCORES = Drawn(analysis.edit_scores, "edit_scores(evaluation)", ("S", "S_low", "n_requests"))
CONSISTENCY = Drawn(analysis.consistency_scores, "consistency_scores(consistency)", ("consistency", "unanimous"))
SHARES = Drawn(
    analysis.recall_shares, "recall_shares(tr.analysis.early_effects(store))", ("attn_share", *_BOUNDS), ("experiment",)
)
VARIED_SHARES = Drawn(
    _varied_shares,
    "recall_shares(tr.analysis.varied_effects(store))",
    ("attn_share", *_BOUNDS),
    ("choice", "experiment"),
)
