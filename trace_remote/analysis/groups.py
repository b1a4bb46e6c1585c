"""Set groups of facts side by side along `model`, so that whatever compares models compares them."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from trace_remote.analysis.copies import originals, without_copies
from trace_remote.analysis.inputs import Results, by_experiment, described, holds, require_dims
from trace_remote.analysis.membership import StoredFact, labeller
from trace_remote.errors import TraceError
from trace_remote.ids import content_id
from trace_remote.validation import require_count

log = logging.getLogger(__name__)

FEWEST = 5
MOST = 12

Cell = tuple[str, str]
"""A model and a group."""


def grouped(
    results: Results,
    by: str | Mapping[Any, Any] | Callable[[Any], Any] = "relation",
    *,
    fewest: int = FEWEST,
    most: int = MOST,
) -> Any:
    """Turn groups of facts into the things that are compared, in the place of models.

    Facts of different groups that have the same subject and object, such as one fact in two templates, get the same
    label along `prompt`, so that intervals pair them. A warning names whatever is left out.

    Args:
        results: A store, an experiment's dataset, or a dict of datasets by their experiments' names.
        by: "relation", "subject", "object" or "source". Or a dict from facts, or their ids, to labels, such as
            `read_groups` gives. Or a function that gives a fact's label from its `prompt`, `subject`, `object`,
            `relation`, `source` and `id`. A list of labels puts a fact in several groups, and None or "" in none.
        fewest: Leave out any group with fewer facts than this.
        most: Keep only this many groups, the largest.

    Returns:
        A dataset, if one was given, and otherwise a dict of datasets by experiment. Along `model` stand the groups,
        the largest first; with several models their labels are like "gpt2: capital". The coordinates `group` and
        `model_name` hold the two parts. The attribute `left_out` has the warnings' text, and `grouped_by` has `by`
        if that is a name.

    Raises:
        TraceError: If fewer than two groups are left.

    Examples:
        >>> halves = {fact: "early" if index < 3 else "late" for index, fact in enumerate(facts)}
        >>> tr.analysis.grouped(store, halves, fewest=3)["severing"].model.values.tolist()
        ['early', 'late']
    """
    require_count("fewest", fewest, 10**9)
    require_count("most", most, 10**9, least=2)
    label, datasets = labeller(by), _datasets(results)
    facts, stands_for = _facts(datasets.values())
    groups = {fact.id: label(fact) for fact in facts.values()}
    ran = {name: _facts_run(dataset, stands_for) for name, dataset in datasets.items()}
    # A selection also holds the facts that were passed over.
    measured = [found for name, found in ran.items() if name != "selection"] or list(ran.values())
    studied = {fact for found in measured for ids in found.values() for fact in ids}
    cells, notes = _cells(measured, groups, fewest, most)
    if unlabelled := sum(not groups[fact] for fact in studied):
        notes.insert(0, f"{unlabelled} of the {len(studied)} facts are in no group, and are left out.")
    if (count := len({group for _, group in cells})) < 2:
        problem = f"A comparison takes two groups with at least {fewest} facts each, and here there are {count}."
        raise TraceError(" ".join([problem, *notes, "Study more facts (-n), or group them in another way."]))
    for note in notes:
        log.warning("%s", note)
    prompts = _prompt_labels(facts, groups, {group for _, group in cells}, studied)
    are_several = len({model for found in measured for model in found}) > 1
    name_of_by = by if isinstance(by, str) else ""
    regrouped = {}
    for name, dataset in datasets.items():
        parts = []
        for model, group in cells:
            rows = {
                prompts[group][fact]: row for fact, row in ran[name].get(model, {}).items() if group in groups[fact]
            }
            if rows:
                relations = [facts[stands_for[fact]].relation for fact in dataset.prompt.values[list(rows.values())]]
                parts.append(_part(dataset, model, group, rows, relations, are_several))
        if parts:
            regrouped[name] = _joined(parts, dataset).assign_attrs(left_out=" ".join(notes), grouped_by=name_of_by)
    return regrouped[next(iter(datasets))] if isinstance(results, xr.Dataset) else regrouped


def _datasets(results: Results) -> dict[str, xr.Dataset]:
    held = {"": results} if isinstance(results, xr.Dataset) else by_experiment(results)
    names = [name for name in held if not name.startswith("pair_") and name != "activations"]
    datasets = {name: dataset for name in names if (dataset := held.get(name)) is not None}
    if not datasets:
        raise TraceError("There are no results to group: none of the chosen facts is in the store.")
    for dataset in datasets.values():
        if not holds(dataset, "n_tokens", "text"):
            raise TraceError(f"Groups need each fact's results, and got {described(dataset)}: group before analysing.")
        if "group" in dataset.coords:
            raise TraceError("These results are grouped already: group them once, by a function that gives a tuple.")
        require_dims(dataset, "model", "prompt")
    return datasets


def _facts(datasets: Iterable[xr.Dataset]) -> tuple[dict[str, StoredFact], dict[str, str]]:
    """Each fact once, by id; and for the id of every copy, the one that stands for it."""
    datasets = list(datasets)
    stands_for = originals(datasets).id.to_dict()
    names = ("prompt", "text", "subject", "object", "relation", "source")
    rows = (row for dataset in datasets for row in zip(*(dataset[name].values for name in names), strict=True))
    return {row[0]: StoredFact(*row) for row in rows if stands_for[row[0]] == row[0]}, stands_for


def _facts_run(dataset: xr.Dataset, stands_for: dict[str, str]) -> dict[str, dict[str, int]]:
    """By model, its facts, each with its place along `prompt`."""
    places = {fact: place for place, fact in enumerate(dataset.prompt.values)}
    found = {}
    for index, model in enumerate(dataset.model.values):
        single = dataset.isel(model=index)
        if (was_run := single.n_tokens.notnull().values).any():
            ids = without_copies(single.isel(prompt=was_run)).prompt.values
            found[model] = {stands_for[fact]: places[fact] for fact in ids}
    return found


def _cells(
    measured: list[dict[str, dict[str, int]]], groups: dict[str, list[str]], fewest: int, most: int
) -> tuple[list[Cell], list[str]]:
    """Those that are kept, in their order; and sentences on the others."""
    sizes: Counter[Cell] = Counter()
    for found in measured:
        sizes |= Counter((model, group) for model, ids in found.items() for fact in ids for group in groups[fact])
    models = list(dict.fromkeys(model for found in measured for model in found))
    totals: Counter[str] = Counter()
    for (_, group), size in sizes.items():
        totals[group] += size * (size >= fewest)
    ranked = sorted(+totals, key=lambda group: (-totals[group], group))
    notes = []
    small = sorted((cell for cell in sizes if sizes[cell] < fewest), key=lambda cell: (-sizes[cell], cell))
    if small:
        names = [f"{_label(*cell, len(models) > 1)} ({sizes[cell]})" for cell in small]
        notes.append(f"Groups with fewer than {fewest} facts are left out: {_some(names)}.")
    if ranked[most:]:
        notes.append(f"Only the {most} largest of {len(ranked)} groups are compared. Left out: {_some(ranked[most:])}.")
    return [(model, group) for model in models for group in ranked[:most] if sizes[model, group] >= fewest], notes


def _some(names: list[str], shown: int = 12) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def _label(model: str, group: str, are_several: bool) -> str:
    return f"{model}: {group}" if are_several else group


def _prompt_labels(
    facts: dict[str, StoredFact], groups: dict[str, list[str]], kept: set[str], studied: set[str]
) -> dict[str, dict[str, str]]:
    """By group and id. A group's first fact about a subject and an object is paired with each other group's first."""
    seen: Counter[tuple[str, str, str]] = Counter()
    paired: dict[tuple[str, str, int], dict[str, str]] = defaultdict(dict)
    for fact in sorted(facts.values(), key=lambda fact: (fact.id not in studied, fact.relation, fact.prompt, fact.id)):
        for group in kept.intersection(groups[fact.id]):
            paired[fact.subject, fact.object, seen[group, fact.subject, fact.object]][group] = fact.id
            seen[group, fact.subject, fact.object] += 1
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    for key, members in paired.items():
        for group, fact_id in members.items():
            labels[group][fact_id] = fact_id if len(set(members.values())) == 1 else content_id(list(key))
    return labels


def _of_facts(dataset: xr.Dataset) -> list[Any]:
    """The labels that are the same for every model, such as a fact's text."""
    return [name for name, values in dataset.coords.items() if values.dims == ("prompt",) and name != "prompt"]


def _part(
    dataset: xr.Dataset, model: str, group: str, rows: dict[str, int], relations: list[str], are_several: bool
) -> xr.Dataset:
    part = dataset.sel(model=[model]).isel(prompt=list(rows.values()))
    names = {"model": _label(model, group, are_several), "group": group, "model_name": model}
    part = part.assign_coords({name: ("model", np.array([text], dtype=object)) for name, text in names.items()})
    part = part.assign_coords(
        prompt=np.array(list(rows), dtype=object), relation=("prompt", np.array(relations, dtype=object))
    )
    return part.assign_coords({name: (("model", "prompt"), part[name].values[None]) for name in _of_facts(dataset)})


def _joined(parts: list[xr.Dataset], dataset: xr.Dataset) -> xr.Dataset:
    """As the store joins models. A fact's labels are by `model` only where paired facts differ in them."""
    text = {name: "" for name, values in dataset.variables.items() if values.dtype == object and values.ndim > 2}
    joined = xr.concat(
        parts, "model", data_vars="minimal", coords="minimal", compat="override", join="outer", fill_value=text
    )
    for name in _of_facts(dataset):
        filled = joined[name].values
        missing = pd.isna(filled)
        first = filled[missing.argmin(0), np.arange(filled.shape[1])]
        filled = np.where(missing, first, filled)
        joined.coords[name] = ("prompt", first) if (filled == first).all() else (("model", "prompt"), filled)
    return joined
