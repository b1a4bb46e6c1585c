"""Whether a model gives one answer to all the wordings of a fact."""

from __future__ import annotations

import itertools
import json

import numpy as np
import pandas as pd
import regex
import xarray as xr

from trace_remote.analysis.inputs import Results, dataset_of
from trace_remote.analysis.intervals import by_model, each_model, summarise
from trace_remote.analysis.words import stop_words
from trace_remote.data.fact import find_whole
from trace_remote.errors import TraceError

# A full stop after "St" or an initial, or inside a number, does not end a clause.
_CLAUSE = regex.compile(r"[\W_]*(.*?)(?:[;!?\n。，]|,(?!\d)|(?<!\b\p{Lu}\p{Ll}?)\.(?!\d)|$)")
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}'’.,-]*")


def answer_in(text: str, objects: tuple[str, ...]) -> str:
    """The answer that a continuation gives: a known object, a name or number, or the words of its first clause."""
    clause = _CLAUSE.match(text)
    start, end = clause.span(1) if clause else (0, 0)
    found = [(at, -len(name), name) for name in objects if name for at in find_whole(name.lower(), text.lower())]
    if found and min(found)[0] <= end:
        return min(found)[2]
    words = _WORD.findall(text[start:end])
    content = [word for word in words if word.lower() not in stop_words()]
    first = next((word for word in content if _is_name(word)), None)
    if first is None:
        return " ".join(content) or text.strip()
    return " ".join(itertools.takewhile(_is_name, words[words.index(first) :]))


def _is_name(word: str) -> bool:
    return word[0].isupper() or word[0].isdigit()


def _answers(results: xr.Dataset) -> pd.DataFrame:
    """One model's, a row for each wording."""
    columns = [
        results[name].transpose("prompt", ...).values for name in ("prompt", "object", "old", "wordings", "answers")
    ]
    listed = results.aliases.values if "aliases" in results.coords else ["[]"] * results.sizes["prompt"]
    aliases = dict(zip(results.prompt.values, map(json.loads, listed), strict=True))

    def answer(label: str, name: str, old: str, text: str) -> str:
        found = answer_in(text, (name, old, *aliases[label]))
        return name if found in aliases[label] else found

    rows = [
        (label, name, wording, answer(label, name, old, text), text)
        for label, name, old, wordings, texts in zip(*columns, strict=True)
        for wording, text in zip(wordings, texts, strict=True)
        if wording
    ]
    table = pd.DataFrame(rows, columns=["prompt", "object", "wording", "answer", "continuation"])
    if (paired := table[table.duplicated("prompt", keep=False)]).empty:
        raise TraceError("No fact has two wordings here, so none can agree or differ: select more wordings.")
    return paired


def _agreement(answers: pd.Series) -> float:
    return float(np.mean([a.lower() == b.lower() for a, b in itertools.combinations(answers, 2)]))


def consistency_scores(consistency: Results) -> xr.Dataset:
    """How often a model gives one answer to the different wordings of a fact.

    Args:
        consistency: What `tr.consistency` returns, or a store that holds it.

    Returns:
        A dataset by model, in percent. `consistency` is the share of pairs of wordings that have one answer, with its
        95% interval `low` to `high`. `unanimous` is the share of facts whose wordings all agree, and `accuracy` the
        share of wordings that give the object. `n_facts` counts the facts.

    Examples:
        >>> worded = tr.Fact("{} was developed by", "Windows XP", "Microsoft", paraphrases=["{} is a product of"])
        >>> tr.analysis.consistency_scores(tr.consistency(model, worded)).n_facts.item()
        1
    """
    consistency = dataset_of(consistency, "consistency", dims=("wording",))

    def scores(results: xr.Dataset) -> xr.Dataset:
        answers = _answers(results)
        agreement = xr.DataArray(answers.groupby("prompt").answer.apply(_agreement))
        accuracy = (answers.answer == answers.object).groupby(answers.prompt).mean().mean()
        shares = {"unanimous": 100 * (agreement == 1).mean(), "accuracy": 100 * accuracy, "n_facts": len(agreement)}
        found = summarise(100 * agreement, "consistency", bounds=(0, 100), is_score=True)
        return found.assign(shares).assign_coords(model=results.model.item())

    return by_model(scores, consistency)


def inconsistent_facts(consistency: Results) -> pd.DataFrame:
    """The facts on which a model disagrees with itself.

    Args:
        consistency: What `tr.consistency` returns, or a store that holds it.

    Returns:
        A table with a row for every wording of those facts.

    Examples:
        >>> worded = tr.Fact("{} was developed by", "Windows XP", "Microsoft", paraphrases=["{} is a product of"])
        >>> list(tr.analysis.inconsistent_facts(tr.consistency(model, worded)).columns)
        ['model', 'prompt', 'object', 'wording', 'answer', 'continuation']
    """
    consistency = dataset_of(consistency, "consistency", dims=("wording",))
    tables = []
    for results in each_model(consistency):
        answers = _answers(results)
        answers.insert(0, "model", results.model.item())
        tables.append(answers[answers.groupby("prompt").answer.transform(_agreement) < 1])
    return pd.concat(tables, ignore_index=True)
