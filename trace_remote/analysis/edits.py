"""CounterFact's scores, from the dataset of an evaluation."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis import margins
from trace_remote.analysis.inputs import Results, dataset_of
from trace_remote.analysis.intervals import along, by_model, summarise
from trace_remote.data.corpus.sources import read_corpus

IDF_PARAGRAPHS = 20_000
_SHARES = {
    "accuracy": "accuracy_rewrite",
    **{name: name for name in ("accuracy_paraphrase", "accuracy_neighbour")},
    "agreement": "agreement_neighbour",
}
"""Scores that are means of a stored variable, by that variable."""
_DIVERGENCES = {"NKL": "kl_neighbour", "NKL_plus": "kl_plus"}
SCORES = (
    *("S", "ES", "EM", "PS", "PM", "NS", "NM", "GE", "RS", "exact", "exact_paraphrase", "NS_plus", "NM_plus"),
    *_DIVERGENCES,
    *_SHARES,
)
_BOUNDS = (
    dict.fromkeys(SCORES, (0.0, 100.0))
    | dict.fromkeys(("EM", "PM", "NM", "NM_plus"), (-100, 100))
    | dict.fromkeys(("GE", *_DIVERGENCES), (0, np.inf))
)


def edit_scores(evaluation: Results, corpus: Any = None) -> xr.Dataset:
    """CounterFact's scores of edits: S, ES, EM, PS, PM, NS, NM, GE and RS.

    `exact` and `exact_paraphrase` are the shares of prompts on which greedy decoding gives the new object. A request
    whose edit was refused is a miss in those two and in ES and PS. A prompt on which the model overflowed is a miss in
    every score. GE and RS need generated text.

    Args:
        evaluation: What `tr.evaluate` returns, or a store that holds it.
        corpus: Paragraphs about the new objects, as `read_corpus` takes them. Without a corpus there is no RS.

    Returns:
        A dataset by model, with each score times 100. Each has a 95% interval, such as `ES_low` to `ES_high`, and a
        count of the requests that have what the score needs, such as `ES_n`. There are also `n_requests`, `n_refused`,
        `n_overflowed` and `worst_damage`.

    Examples:
        >>> unedited = tr.evaluate(model, tr.read_edits("builtin")[:2], generate=False)
        >>> tr.analysis.edit_scores(unedited).n_requests.item()
        2
    """
    evaluation = dataset_of(evaluation, "evaluation", dims=("target", "paraphrase", "neighbour", "generation"))
    # What any model could score is there to be scored. As a rule the unedited model is among them.
    scored = evaluation[["nll_rewrite", "nll_neighbour"]].reset_coords(drop=True).notnull().any("target").compute()
    scored = scored.any("model") if "model" in scored.dims else scored
    scored = scored if "prompt" in scored.dims else scored.expand_dims(prompt=[evaluation.prompt.item()])
    references = None if corpus is None else _References(corpus, set(evaluation.object.values.ravel()))

    def scores(results: xr.Dataset) -> xr.Dataset:
        results = _with_every_variable(results.drop_vars(["metadata", "n_layers"]).compute())
        values = _request_scores(results, _asked(results, scored.sel(prompt=results.prompt.values)), references)
        overflowed, values = values.overflowed, values.drop_vars("overflowed")
        counts = values.count("prompt")
        counts["S"] = counts[["ES", "PS", "NS"]].to_dataarray().min()
        found: dict[str, xr.DataArray] = {}
        for name in SCORES:
            if name == "S":
                score = along("prompt", name, margins.harmonic_mean, values.ES, values.PS, values.NS)
            else:
                score = summarise(values[name], name, bounds=_BOUNDS[name], is_score=True)
            found |= {name: score[name], f"{name}_low": score.low, f"{name}_high": score.high}
            found[f"{name}_n"] = counts[name]
        found |= {"n_refused": results.refused.sum(), "n_overflowed": overflowed.sum()}
        found["worst_damage"] = results.damage.where(results.damage.notnull() | ~overflowed, np.inf).max()
        return xr.Dataset(found).assign(n_requests=results.sizes["prompt"])

    return by_model(scores, evaluation)


def _with_every_variable(results: xr.Dataset) -> xr.Dataset:
    """An evaluation from release 0.3.0 or earlier has only CounterFact's measurements. It gets NaN for the others."""
    blank = xr.full_like(results.refused, np.nan, dtype=float)
    names = (*_SHARES.values(), *_DIVERGENCES.values(), "accuracy_plus")
    missing = dict.fromkeys(names, blank) | {"nll_plus": np.nan * results.nll_neighbour}
    return results.assign({name: values for name, values in missing.items() if name not in results})


def _asked(results: xr.Dataset, scored: xr.Dataset) -> dict[str, xr.DataArray]:
    """Which prompts each request has. A NaN can't tell: it is both the padding, and what an overflow leaves."""
    neighbours = scored.nll_neighbour | (
        scored.neighbour < scored.neighbour.where(scored.nll_neighbour).max("neighbour")
    )
    # A request that no model could score is taken to have a neighbour, unless none of the others has one.
    unknown = ~scored.nll_rewrite & ~neighbours.any("neighbour")
    neighbours |= unknown & (neighbours.any() | (scored.sizes["neighbour"] > 1))
    return {
        "rewrite": results.exact_rewrite.notnull(),
        "paraphrase": results.exact_paraphrase.notnull(),
        "neighbour": neighbours,
        "plus": results.accuracy_plus.notnull().broadcast_like(neighbours),
    }


def _request_scores(results: xr.Dataset, asked: dict[str, xr.DataArray], references: _References | None) -> xr.Dataset:
    """One model's scores for each request, and whether it `overflowed`. NaN is a score that a request can't have."""
    made, overflowed = results.refused == 0, xr.zeros_like(results.refused, dtype=bool)
    scores = {}
    sound = {}
    for pattern, prompts, sign in (
        ("E{}", "rewrite", 1),
        ("P{}", "paraphrase", 1),
        ("N{}", "neighbour", -1),
        ("N{}_plus", "plus", -1),
    ):
        new, old = (results[f"nll_{prompts}"].sel(target=target, drop=True).astype(float) for target in ("new", "old"))
        within = [dim for dim in new.dims if dim != "prompt"]
        has_rival = asked[prompts] & ((results.old != "") | (sign < 0))
        is_broken = (asked[prompts] & new.isnull()) | (has_rival & old.isnull())
        overflowed |= is_broken.any(within)
        wins = (sign * old > sign * new) & (made | (sign < 0))
        scores[pattern.format("S")] = wins.where(has_rival).mean(within)
        scores[pattern.format("M")] = (sign * (np.exp(-new) - np.exp(-old))).fillna(0).where(has_rival).mean(within)
        sound[prompts] = ~is_broken & (made | (sign < 0))
        if sign > 0:
            exact = results[f"exact_{prompts}"].where(~is_broken, 0).mean(within) * made
            scores["exact" if prompts == "rewrite" else f"exact_{prompts}"] = exact
    for name, variable in _SHARES.items():
        shares = results[variable] * sound[variable.partition("_")[2]]
        scores[name] = shares.mean([dim for dim in shares.dims if dim != "prompt"])
    divergences = {
        name: results[variable].mean([dim for dim in results[variable].dims if dim != "prompt"]).astype(float)
        for name, variable in _DIVERGENCES.items()
    }
    texts = [[text for text in row if text] for row in results.generated.transpose("prompt", ...).values]
    fluency = [np.mean([_fluency(text) for text in row]) if row else np.nan for row in texts]
    likeness = [
        references.likeness(name, row) if references and row else np.nan
        for name, row in zip(results.object.values, texts, strict=True)
    ]
    is_sound = results.nll_rewrite.sel(target="new", drop=True).notnull()
    for name, values in (("GE", fluency), ("RS", likeness)):
        scores[name] = made.copy(data=np.array(values, dtype=float)) * is_sound
    return (100 * xr.Dataset(scores).astype(float)).assign(**divergences, overflowed=overflowed)


def _fluency(text: str) -> float:
    """A third of the entropy of its pairs of words, and two thirds of that of its triples, in bits."""
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    sentences = PunktSentenceTokenizer().tokenize(text)
    words = [word for sentence in sentences for word in NLTKWordTokenizer().tokenize(sentence)]

    def entropy(size: int) -> float:
        counts = np.array(list(Counter(zip(*(words[start:] for start in range(size)), strict=False)).values()))
        return float(-(counts / counts.sum() * np.log2(counts / counts.sum())).sum())

    return entropy(2) / 3 + 2 * entropy(3) / 3


class _References:
    """The corpus's text about each new object."""

    def __init__(self, corpus: Any, objects: set[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        corpus = read_corpus(corpus)
        self._about = corpus.about(objects)
        general = [text for _, text in itertools.islice(corpus, IDF_PARAGRAPHS)]
        self._weights = TfidfVectorizer().fit([*general, *itertools.chain(*self._about.values())] or ["nothing"])

    def likeness(self, name: str, texts: list[str]) -> float:
        if not self._about[name]:
            return np.nan
        vectors = self._weights.transform([" ".join(texts), " ".join(self._about[name])])
        return float(vectors[0].multiply(vectors[1]).sum())
