"""How much of the hidden state's effect is lost when a module can't respond to it."""

from __future__ import annotations

import json

import xarray as xr

from trace_remote.analysis.inputs import Results, dataset_of, require_dims
from trace_remote.analysis.intervals import by_model, interval, resampled_means, summarise
from trace_remote.analysis.restoration import gini
from trace_remote.errors import TraceError


def severed_aie(severing: Results) -> xr.Dataset:
    """The hidden state's AIE at the last subject token by layer, with `severed` "none", "attn" or "mlp"."""
    severing = dataset_of(severing, "severing", dims=("module",))

    def average(own: xr.Dataset) -> xr.Dataset:
        p = xr.concat([own.p_unsevered.expand_dims(module=["none"]), own.p_severed], "module").rename(module="severed")
        return summarise((p - own.p_corrupted).drop_vars("metadata").compute(), "aie")

    return by_model(average, severing)


def drop_rate(restoration: Results, severing: Results | None = None) -> xr.Dataset:
    """100 (AIE - severed AIE) / AIE at each module's `peak_layer`, with a 95% interval that takes that peak as given.

    With `severed="all_layers"` the hidden state is restored at the peak, and the module is pinned above it. With
    `"peak_layer"` only the peak is pinned, and the state just below it is restored. The rate is NaN where there is no
    layer below or no positive AIE to lose, and for "all_layers" if the run pinned only some. A store that holds both
    experiments may be passed alone.
    """
    if severing is None and isinstance(restoration, xr.Dataset):
        raise TraceError(
            "The drop rate needs two experiments: write drop_rate(restoration, severing), or pass a store."
        )
    severing = dataset_of(restoration if severing is None else severing, "severing", dims=("module", "layer"))
    peaks = gini(restoration).peak_layer
    require_dims(peaks, "module")
    if "prompt" in peaks.dims or "model" not in peaks.coords:
        raise TraceError("The drop rate needs each model's peak layers: pass the restoration, or analysis.aie of it.")

    def rates(own: xr.Dataset) -> xr.Dataset:
        if own.model.item() not in peaks.model.values:
            raise TraceError(f"There is no restoration of {own.model.item()} to find its peak layers in: run one.")
        pinned_all = json.loads(own.metadata.item()).get("layers", "all") == "all"
        own = own.drop_vars("metadata").compute()
        peak = (peaks.sel(model=own.model.item()) if "model" in peaks.dims else peaks).sel(module=own.module.values)

        def at_peak(all_layers: xr.DataArray, alone: xr.DataArray) -> xr.DataArray:
            both = xr.concat([all_layers, alone], "severed").assign_coords(severed=["all_layers", "peak_layer"])
            return (both - own.p_corrupted).sel(layer=peak.astype(int)).drop_vars("layer").astype(float)

        plain = at_peak(own.p_unsevered, own.p_unsevered.shift(layer=1))
        severed = at_peak(own.p_severed.where(pinned_all), own.p_severed_alone)
        plain = plain.where(severed.notnull())  # so that both means are over the same facts
        severed = severed.where(plain.notnull())
        rate = _percent_lost(plain.mean("prompt"), severed.mean("prompt"))
        bounds = interval(_percent_lost(resampled_means(plain), resampled_means(severed)))
        return xr.Dataset(
            {
                "drop_rate": rate,
                **{end: bound.where((plain.count("prompt") > 1) & rate.notnull()) for end, bound in bounds.items()},
                "peak_layer": peak,
            }
        ).transpose("module", "severed")

    return by_model(rates, severing)


def _percent_lost(plain: xr.DataArray, severed: xr.DataArray) -> xr.DataArray:
    return 100 * (plain - severed) / plain.where(plain > 0)
