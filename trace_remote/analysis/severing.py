"""How much of the hidden state's effect is lost when a module can't respond to it."""

from __future__ import annotations

import xarray as xr

from trace_remote.analysis.inputs import Results, dataset_of, require_dims, settings_of
from trace_remote.analysis.intervals import by_model, count_facts, effect_bounds, summarise, summarise_ratio
from trace_remote.analysis.measure import measure_of
from trace_remote.analysis.restoration import gini
from trace_remote.errors import TraceError


def severed_aie(severing: Results) -> xr.Dataset:
    """The AIE of the last subject token's hidden state, with nothing, attention or the MLP severed.

    Effects are in the unit of the score: probabilities by default, and otherwise nats.

    Args:
        severing: A severing's dataset, or a store that holds it.

    Returns:
        A dataset with `aie` and its 95% interval `low` to `high`, by model, `severed` and layer; and `n_facts`.

    Examples:
        >>> tr.analysis.severed_aie(store).severed.values.tolist()
        ['none', 'attn', 'mlp']
    """
    severing = dataset_of(severing, "severing", dims=("module",))
    measure = measure_of(severing)

    def average(results: xr.Dataset) -> xr.Dataset:
        both = [measure.effect(results, "unsevered").expand_dims(module=["none"]), measure.effect(results, "severed")]
        values = xr.concat(both, "module").rename(module="severed").drop_vars("metadata").compute()
        return summarise(values, "aie", bounds=effect_bounds(measure.score)).assign(n_facts=count_facts(values))

    return measure.label(by_model(average, severing))


def drop_rate(restoration: Results, severing: Results | None = None) -> xr.Dataset:
    """The percentage of the hidden state's AIE that severing a module removes, at that module's peak layer.

    There are two ways to sever. With "all_layers", the hidden state is restored at the peak, and the module is pinned
    above it. With "peak_layer", only the peak is pinned, and the state just below it is restored. The rate is NaN where
    there is no layer below or no positive AIE to lose, and for "all_layers" if the run pinned only some layers.

    Args:
        restoration: A restoration's dataset or its `aie`, which gives the peaks; or a store with both experiments.
        severing: A severing's dataset, with the same score, corruption and direction. Leave it out with a store.

    Returns:
        A dataset with `drop_rate` by model, module and `severed`, and `peak_layer`. The 95% interval `low` to `high`
        takes the peak as given. It is infinite if the hidden state's AIE can't be told from 0.

    Examples:
        >>> tr.analysis.drop_rate(store).drop_rate.dims
        ('model', 'module', 'severed')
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
    if (measure := measure_of(severing)) != measure_of(peaks):
        raise TraceError(
            f"The restoration measures {measure_of(peaks)}, and the severing {measure}, so the peaks of one don't hold "
            "for the other: run both with the same score, corruption and direction."
        )

    def rates(results: xr.Dataset) -> xr.Dataset:
        if results.model.item() not in peaks.model.values:
            raise TraceError(f"There is no restoration of {results.model.item()} to find its peak layers in: run one.")
        pinned_all = settings_of(results).get("layers", "all") == "all"
        results = results.drop_vars("metadata").compute()
        peak = (peaks.sel(model=results.model.item()) if "model" in peaks.dims else peaks).sel(
            module=results.module.values
        )

        def at_peak(all_layers: xr.DataArray, alone: xr.DataArray) -> xr.DataArray:
            both = xr.concat([all_layers, alone], "severed").assign_coords(severed=["all_layers", "peak_layer"])
            return (
                both.sel(layer=peak.fillna(results.layer[0]).astype(int))
                .drop_vars("layer")
                .astype(float)
                .where(peak >= 0)
            )

        unsevered = measure.effect(results, "unsevered")
        plain = at_peak(unsevered, unsevered.shift(layer=1))
        severed = at_peak(
            measure.effect(results, "severed").where(pinned_all), measure.effect(results, "severed_alone")
        )
        found = summarise_ratio(100 * (plain - severed), plain, "drop_rate")
        has_effect = plain.where(severed.notnull()).sum("prompt") > 0
        return found.where(has_effect).assign(peak_layer=peak).transpose("module", "severed")

    return measure.label(by_model(rates, severing))
