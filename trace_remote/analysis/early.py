"""What each module does for each fact at the last subject token, in the early layers that follow the first block."""

from __future__ import annotations

import logging
from typing import Any

import xarray as xr

from trace_remote.analysis.blocks import set_apart, without_verdict
from trace_remote.analysis.cautions import cautions, unusual_measures
from trace_remote.analysis.copies import originals
from trace_remote.analysis.inputs import Results, by_experiment, dataset_of, described, holds, require_dims, settings_of
from trace_remote.analysis.intervals import by_model
from trace_remote.analysis.measure import measure_of
from trace_remote.analysis.objects import NoCorpusError, fact_rates
from trace_remote.analysis.restoration import role_effects
from trace_remote.errors import TraceError
from trace_remote.windows import FIFTH, stages, window_at

log = logging.getLogger(__name__)

CHOICES = {
    "window of a fifth": ("variation_noise", "probability", FIFTH),
    "window of 1": ("variation_noise", "probability", "1"),
    "window of 10": ("variation_noise", "probability", "10"),
    "log-probability": ("variation_noise", "log_probability", FIFTH),
    "logit difference": ("variation_noise", "logit_difference", FIFTH),
    "swapped subject": ("variation_swap", "probability", FIFTH),
    "BOS switched": ("variation_bos", "probability", FIFTH),
}


def _early_mean(values: xr.DataArray, single: xr.Dataset, window: int | str = 1, span: int = 1) -> xr.DataArray:
    """Over the layers whose patches all lie in the early layers after the first block. NaN if there are none."""
    layers, later = int(single.n_layers), stages(int(single.n_layers))["later"]
    reach = (window_at(layer, window, layers) for layer in values.layer.values)
    is_early = values.layer.copy(data=[later.start <= first and stop + span - 1 <= later.stop for first, stop in reach])
    mean = values.sel(module=["attn", "mlp"]).compute().astype(float).where(is_early).mean("layer")
    return mean.drop_vars([name for name in mean.coords if name not in ("model", "prompt", "module")])


def _restoration(single: xr.Dataset) -> xr.DataArray:
    return _early_mean(role_effects(single).sel(role="subject_last"), single, settings_of(single)["window"])


def _severing(single: xr.Dataset) -> xr.DataArray:
    measure = measure_of(single)
    lost = measure.read(single, "unsevered").shift(layer=1) - measure.read(single, "severed_alone")
    return _early_mean(measure.sign * lost, single)


def _knockout(single: xr.Dataset) -> xr.DataArray:
    settings = settings_of(single)
    is_at_subject = settings["positions"] == settings["readout"] == "subject_last"
    fall = (single.objects_rate_clean - single.objects_rate).where(is_at_subject)
    return _early_mean(fall, single, span=settings["span"])


def _stacked(parts: dict[str, xr.DataArray], dim: str) -> xr.DataArray:
    with_models = [part if "model" in part.dims else part.expand_dims("model") for part in parts.values()]
    models = list(dict.fromkeys(model for part in with_models for model in part.model.values))
    return xr.concat(with_models, dim, join="outer").assign_coords({dim: list(parts)}).sel(model=models)


def _with_relations(effects: xr.DataArray, datasets: dict[str, xr.Dataset]) -> xr.DataArray:
    """Models and experiments are paired by fact, even where they were run under different names of its relation."""
    facts = originals(datasets.values())
    if (ids := facts.id[effects.prompt.values]).duplicated().any():
        effects = effects.assign_coords(prompt=ids.to_numpy(dtype=object)).groupby("prompt").first()
    labelled = effects.assign_coords(relation=("prompt", facts.relation[effects.prompt.values].to_numpy(dtype=object)))
    return labelled.transpose("model", ..., "experiment", "prompt", "module")


def early_effects(results: Results, corpus: Any = None) -> xr.DataArray:
    """What attention and the MLP do for each fact at the last subject token, in the early layers after the first.

    The early layers are the first half. A patch that reaches layer 0 is left out, since restoring the first block may
    only hand the clean token back: `control_effects` accounts for that block.

    Each experiment gives its own measure. For restoration it is the indirect effect. For severing it is what the hidden
    state's effect loses when one layer is pinned. For knockout it is the fall in the objects rate.

    Args:
        results: A store, or a dict of datasets by experiment, with at least one of the three. The knockout may be
            `fact_rates` of it, to choose k and the threshold.
        corpus: Paragraphs about the subjects, for the knockout, as for `objects_rate`.

    Returns:
        An array by model, experiment, fact and module. Its attribute `cautions` lists reasons for doubt, and
        `measures` names any score, corruption or direction that is not the default.

    Examples:
        >>> tr.analysis.early_effects(store["severing"]).shape
        (1, 1, 6, 2)
    """
    readers = {"restoration": _restoration, "severing": _severing, "knockout": _knockout}
    held, others = set_apart(by_experiment(results))
    datasets = {name: dataset for name in readers if (dataset := held.get(name)) is not None}
    if others and not datasets:
        raise TraceError(without_verdict(others[0]))
    for single in others:
        log.warning("%s", without_verdict(single))
    for name, dataset in datasets.items():
        rated = ("objects_rate",) if name == "knockout" and holds(dataset, "objects_rate") else ()
        dataset_of(dataset, name, dims=("module", "layer"), variables=rated)
    if "knockout" in datasets:
        try:
            datasets["knockout"] = fact_rates(datasets["knockout"], corpus)
        except NoCorpusError as error:
            if len(datasets) == 1:
                raise
            log.warning("Knockout is left out. %s", error)
            del datasets["knockout"]
    if not datasets:
        raise TraceError("There is nothing to compare: pass a store, or a dict, with a restoration or a severing.")
    effects = _stacked({name: by_model(readers[name], dataset) for name, dataset in datasets.items()}, "experiment")
    return (
        _with_relations(effects, datasets)
        .drop_attrs()
        .assign_attrs(cautions=cautions(datasets), measures=unusual_measures(datasets))
    )


def varied_effects(results: Results) -> xr.DataArray:
    """The `early_effects` of restoration and severing, under each other choice of method.

    Args:
        results: A store, or a dict of datasets by experiment, with runs of `tr.variations`.

    Returns:
        An array by model, `choice`, experiment, fact and module. A choice that was not run is NaN.

    Examples:
        >>> varied = tr.run(model, tr.variations(facts, tr.Noise(samples=1))[0], facts[:2])
        >>> tr.analysis.varied_effects(varied).sizes["choice"]
        7
    """
    held, dims = by_experiment(results), ("score", "restored_window", "module", "layer")
    names = dict.fromkeys(name for name, _, _ in CHOICES.values())
    datasets = {
        name: dataset_of(run, name, dims=dims).compute() for name in names if (run := held.get(name)) is not None
    }
    if not datasets:
        raise TraceError("There are no variations here: run the study with --robust, or with tr.variations(facts).")

    def effects(name: str, score: str, window: str) -> xr.DataArray:
        chosen = datasets[name].sel(score=score, restored_window=window)
        restoration = by_model(
            lambda single: _early_mean(single.score_restored - single.score_corrupted, single, window), chosen
        )
        severing = by_model(
            lambda single: _early_mean(single.score_below_restored - single.score_severed_alone, single),
            chosen,
        )
        # Severing has no window, so alone it would say nothing about one.
        return _stacked({"restoration": restoration, "severing": severing.where(restoration.notnull())}, "experiment")

    found = _stacked({choice: effects(*how) for choice, how in CHOICES.items() if how[0] in datasets}, "choice")
    return _with_relations(found.reindex(choice=list(CHOICES)), datasets)


def effects_of(given: Results | xr.DataArray, *, varied: bool = False) -> xr.DataArray:
    """The early or the varied effects that `given` is, or that follow from those results."""
    source = varied_effects if varied else early_effects
    if not isinstance(given, xr.DataArray) and (not isinstance(given, xr.Dataset) or holds(given, "n_tokens")):
        return source(given)
    needed = ("experiment", "prompt", "module", *["choice"] * varied)
    if not isinstance(given, xr.DataArray) or not all(name in given.coords for name in (*needed, "model")):
        raise TraceError(
            f"This needs each fact's effects, and got {described(given)}: pass tr.analysis.{source.__name__}(store)."
        )
    require_dims(given, *needed)
    if set(given.module.values) != {"attn", "mlp"}:
        raise TraceError("A share needs both attn and mlp: keep both modules in the selection.")
    return given.sel(module=["attn", "mlp"])
