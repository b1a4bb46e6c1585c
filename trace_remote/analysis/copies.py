"""Copies of one fact. An id changes with a fact's relation, and with a request's paraphrases, but the fact does not."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr

_CONTENT = ["text", "subject", "object", "mention", "contrast"]


def _facts(dataset: xr.Dataset) -> pd.DataFrame:
    """By id. `mention` tells apart the facts whose subjects are different mentions of one name.

    `contrast` tells apart the pairs that share their clean prompt.
    """
    names = ("text", "subject", "object", "relation")
    facts = pd.DataFrame({name: _by_fact(dataset[name]) for name in names}, np.atleast_1d(dataset.prompt))
    starts = dataset.subject_start.max("model") if "model" in dataset.dims else dataset.subject_start
    repeats = [text.count(subject) > 1 for text, subject in zip(facts.text, facts.subject, strict=True)]
    is_of_pairs = "corrupted" in dataset and "foil" in dataset
    contrast = _by_fact(dataset.corrupted.fillna("") + " " + dataset.foil.fillna("")) if is_of_pairs else ""
    return facts.assign(mention=np.where(repeats, starts, -1), contrast=contrast)


def _by_fact(labels: xr.DataArray) -> np.ndarray:
    """Facts that are paired across groups have each group's own words, and are known by all of them together."""
    if "model" not in labels.dims:
        return np.atleast_1d(labels)
    return np.array([" / ".join(sorted(set(row))) for row in labels.transpose("prompt", "model").values], dtype=object)


def _ranked(facts: pd.DataFrame, *first: str) -> pd.DataFrame:
    """The copy to keep comes first: that of the larger relation, so that a renamed relation stays in one piece."""
    sizes = facts.relation.map(facts.relation.value_counts()).where(facts.relation != "", 0)
    order = [*first, "size", "relation"]
    return facts.sort_index().assign(size=sizes).sort_values(order, ascending=[name == "relation" for name in order])


def has_copies(dataset: xr.Dataset) -> bool:
    return "prompt" in dataset.dims and bool(_facts(dataset).duplicated(_CONTENT).any())


def without_copies(results: xr.Dataset) -> xr.Dataset:
    """One model's dataset with each fact once: the copy with the most measurements, such as paraphrases."""
    if not has_copies(results):
        return results
    filled = np.zeros(results.sizes["prompt"], dtype=int)
    for values in results.data_vars.values():
        if "prompt" in values.dims and values.ndim <= 3 and "position" not in values.dims:
            present = values != "" if values.dtype == object else values.notnull()
            filled += present.sum([dim for dim in values.dims if dim != "prompt"]).values
    facts = _facts(results).reset_index(drop=True).assign(filled=filled)
    return results.isel(prompt=np.sort(_ranked(facts, "filled").drop_duplicates(_CONTENT).index))


def originals(datasets: Iterable[xr.Dataset]) -> pd.DataFrame:
    """For each id in any of the datasets, the `id` and the `relation` of the copy that stands for its fact."""
    facts = pd.concat(map(_facts, datasets))
    facts = _ranked(facts[~facts.index.duplicated()])
    return facts.assign(id=facts.index).groupby(_CONTENT, dropna=False)[["id", "relation"]].transform("first")
