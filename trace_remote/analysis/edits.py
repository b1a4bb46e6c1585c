"""CounterFact's scores, from the dataset of an evaluation."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis.intervals import by_model, interval, require, resampled_means
from trace_remote.facts.corpus import read_corpus

IDF_PARAGRAPHS = 20_000
SCORES = ("S", "ES", "EM", "PS", "PM", "NS", "NM", "GE", "RS", "exact", "exact_paraphrase")


def edit_scores(evaluation: xr.Dataset, corpus: Any = None) -> xr.Dataset:
    """S, ES, EM, PS, PM, NS, NM, GE and RS, times 100, each with a 95% interval such as `ES_low` to `ES_high`.

    `exact` and `exact_paraphrase` are the shares of prompts on which greedy decoding gives the new object. A request
    whose edit was refused is a miss in those and in ES and PS. GE needs generated text, and RS also a `corpus` with
    paragraphs about the new objects. `n_requests`, `n_refused` and `worst_damage` come with them.
    """
    require(evaluation, "nll_rewrite", "evaluation", "target")
    references = None if corpus is None else _References(corpus, set(evaluation.object.values.ravel()))

    def scores(own: xr.Dataset) -> xr.Dataset:
        own = own.drop_vars(["metadata", "n_layers"]).compute()
        values = request_scores(own, references)
        means, resampled = values.mean("prompt"), values.map(resampled_means)
        for averages in (means, resampled):
            with np.errstate(divide="ignore"):
                averages["S"] = 3 / (1 / averages.ES + 1 / averages.PS + 1 / averages.NS)
        found = {}
        for name in SCORES:
            found[name] = means[name]
            bounds = interval(resampled[name])
            found |= {f"{name}_{end}": bound.where(own.sizes["prompt"] > 1) for end, bound in bounds.items()}
        counts = {"n_requests": own.sizes["prompt"], "n_refused": own.refused.sum(), "worst_damage": own.damage.max()}
        return xr.Dataset(found | counts)

    return by_model(scores, evaluation)


def request_scores(own: xr.Dataset, references: _References | None = None) -> xr.Dataset:
    """One model's scores for each request."""
    made = own.refused == 0
    scores = {}
    for letter, prompts, sign in (("E", "rewrite", 1), ("P", "paraphrase", 1), ("N", "neighbour", -1)):
        new, old = (own[f"nll_{prompts}"].sel(target=target, drop=True).astype(float) for target in ("new", "old"))
        wins = (sign * (old - new) > 0) & (made | (sign < 0))
        within = [dim for dim in new.dims if dim != "prompt"]
        scores[f"{letter}S"] = wins.where(old.notnull()).mean(within)
        scores[f"{letter}M"] = (sign * (np.exp(-new) - np.exp(-old))).mean(within)
    scores["exact"] = own.exact_rewrite * made
    scores["exact_paraphrase"] = own.exact_paraphrase.mean("paraphrase") * made
    texts = [[text for text in row if text] for row in own.generated.transpose("prompt", ...).values]
    fluency = [np.mean([_fluency(text) for text in row]) if row else np.nan for row in texts]
    likeness = [
        references.likeness(name, row) if references and row else np.nan
        for name, row in zip(own.object.values, texts, strict=True)
    ]
    scores |= {
        name: made.copy(data=np.array(values, dtype=float)) for name, values in (("GE", fluency), ("RS", likeness))
    }
    return 100 * xr.Dataset(scores).astype(float)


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
