"""The page's part on pairs. Each run stands by itself, since a circuit takes several runs of one experiment."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis.brackets import with_interval
from trace_remote.analysis.doubts import FEW_FACTS
from trace_remote.analysis.inputs import holds, settings_of
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.pairs import (
    DEFAULT_SCORE,
    EXPERIMENTS,
    VARIABLES,
    pair_scores,
    settings_of_sites,
    strongest_sites,
)
from trace_remote.report.flags import flags_of
from trace_remote.report.gallery import Gallery
from trace_remote.report.marks import counted
from trace_remote.report.pairs import RANKED, SCORE_NAMES, pair_maps, patched_in_words
from trace_remote.report.repeat import words_of
from trace_remote.report.setting_names import setting_rows
from trace_remote.store.catalog import Store
from trace_remote.store.schema import PROVENANCE, relabelled

NAMED_SITES = 3


def pair_runs(results: Mapping[str, xr.Dataset]) -> list[tuple[str, xr.Dataset]]:
    """The kind of site and one model's results, for each run in view. A circuit's steps come from the logits down."""
    if isinstance(results, Store):
        found = ((run, results.dataset(run)) for run in results.runs if run.experiment in EXPERIMENTS)
        datasets = [relabelled(dataset, results._labels[run]) for run, dataset in found if dataset is not None]
    else:
        datasets = [dataset for name, dataset in results.items() if name in EXPERIMENTS]
    runs = [
        (sites, single)
        for dataset in datasets
        for sites, variable in VARIABLES.items()
        if holds(dataset, variable, "roles")
        for single in each_model(dataset)
    ]

    def order(run: tuple[str, xr.Dataset]) -> tuple:
        to = settings_of(run[1]).get("to", "logits")
        depth = -np.inf if to == "logits" else -max(int(head.partition(".")[0]) for head in to)
        return run[1].model.item(), list(VARIABLES).index(run[0]), depth

    return sorted(runs, key=order)


def pair_sections(runs: list[tuple[str, xr.Dataset]], gallery: Gallery) -> list[dict[str, Any]]:
    titles = [f"{results.model.item()}, {patched_in_words(sites, results)}" for sites, results in runs]
    settings = [settings_of(results) for _, results in runs]
    sections = []
    for run, title, own in zip(runs, titles, settings, strict=True):
        rivals = [other for other, its_title in zip(settings, titles, strict=True) if its_title == title]
        names = dict.fromkeys(name for other in rivals for name in other if name not in PROVENANCE[1:])
        differing = [name for name in names if any(other.get(name) != own.get(name) for other in rivals)]
        told_apart = ", ".join(f"{name}={own.get(name, 'none')!s:.30}" for name in differing)
        sections.append(_section(*run, f"{title} ({told_apart})" if differing else title, gallery))
    return sections


def _section(sites: str, results: xr.Dataset, title: str, gallery: Gallery) -> dict[str, Any]:
    model, settings, count = results.model.item(), settings_of_sites(results, sites), results.sizes["prompt"]
    best = strongest_sites(results, top=RANKED, sites=sites)
    digits = 3 if abs(best.effect).max() < 0.2 else 2
    shown = {site.site: with_interval(site.effect, site.low, site.high, digits) for site in best.itertuples()}
    section: dict[str, Any] = {
        "title": title,
        "is_estimate": sites == "estimates",
        "rows": [["Site", "Estimate (nats)" if sites == "estimates" else "Share of the gap"], *shown.items()],
        "settings": setting_rows(settings, int(results.n_layers)),
        "command": _command(sites, model, settings, results),
        "pairs": list(zip(*(results[name].values for name in ("text", "corrupted", "object", "foil")), strict=True)),
        "sentences": [],
        "cautions": [],
    }
    if len(best):
        section["figure"] = gallery.add(f"pairs-{title}", pair_maps(results, sites=sites))
    if sites == "estimates":
        return section
    scores = pair_scores(results)
    section["scores"] = [["Score", "Clean", "Corrupted", "Gap"]] + [
        [
            SCORE_NAMES[name].capitalize().replace("Kl", "KL"),
            *(_shown(scores.sel(score=name, run=run)) for run in scores.run.values),
        ]
        for name in scores.score.values
    ]
    gap = scores.sel(score=DEFAULT_SCORE, run="gap")
    section["cautions"] = _cautions(gap, results, settings)
    opening = f"{title}, {counted(count, 'pair')}: the gap in logit difference is {_shown(gap)}"
    if gap["mean"] <= 0 or gap.low <= 0 or not len(best):
        section["sentences"] = [f"{opening}. That is not clearly above zero, so shares of it mean little."]
        return section
    noun = {"blocks": "", "neurons": "neuron "}.get(sites, "head ")
    largest = best.site[:NAMED_SITES]
    named = ", ".join(f"{shown[site]} for {noun}{site}" for site in largest)
    among = " of those measured" * bool({"heads", "neurons"} & settings.keys())
    section["sentences"] = [f"{opening}. The largest shares{among} are {named}."]
    if any(re.match(r"(attn |mlp )?0[ .]", site) for site in largest):
        section["cautions"].append(
            "A patch in layer 0 may do no more than undo the change of token, so read it with care."
        )
    return section


def _shown(summary: xr.Dataset) -> str:
    return with_interval(summary["mean"], summary.low, summary.high, 2)


def _cautions(gap: xr.Dataset, results: xr.Dataset, settings: dict[str, Any]) -> list[str]:
    model, count, prompts = results.model.item(), results.sizes["prompt"], len(set(results.text.values))
    cautions = []
    if (wrong := count - int(gap.n_right)) > 0.2 * count:
        cautions.append(f"{model} favours the foil after the clean prompt in {wrong} of {counted(count, 'pair')}.")
    if prompts == 1:
        cautions.append("There is one clean prompt, so these effects say nothing of other prompts.")
    elif prompts < FEW_FACTS:
        cautions.append(f"With {prompts} clean prompts the intervals can't be relied on: use {FEW_FACTS} or more.")
    if settings["dtype"] in ("bfloat16", "float16"):
        cautions.append(
            f"{model} ran in {settings['dtype']}, whose rounding blurs small effects: check those in float32."
        )
    is_shared = {"key", "value"} & {*settings.get("parts", ()), settings.get("part")}
    if is_shared and (sharing := settings.get("heads_per_key", 1)) > 1:
        cautions.append(f"In {model}, {sharing} heads share each key and value, so they are patched there together.")
    return cautions


def _command(sites: str, model: str, settings: dict[str, Any], results: xr.Dataset) -> str:
    flags = flags_of("", model, settings)
    options: list[tuple[str, ...]] = [("--pairs", "FILE" if (source := min(results.source.values)) == "" else source)]
    if sites == "estimates":
        options += [("--screen",), ("--sites", "heads" if "head" in results.estimated_effect.dims else "neurons")]
    elif sites != "paths":
        options.append(("--sites", sites))
    for name, flag in {"to": "--paths-to", "tokens": "--positions"}.items():
        if name in settings and settings[name] != ["all"]:
            options.append((flag, *map(str, np.atleast_1d(settings[name]))))
    for name in ("part", "parts", "heads", "neurons", "points", "direction"):
        if name in settings:
            options.append((f"--{name}", *map(str, np.atleast_1d(settings[name]))))
    loading = [*flags.loading, *flags.fitting.values(), *([("--revision", flags.commit)] if flags.commit else [])]
    own = [word for option in options for word in option]
    return shlex.join(["trace-remote", "pairs", flags.model, *own, *words_of(loading)])
