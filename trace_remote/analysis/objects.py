"""The objects rate: how many of the tokens that a subject's state promotes are words from text about that subject."""

from __future__ import annotations

import os
from collections.abc import Iterator
from numbers import Integral, Real

import numpy as np
import pandas as pd
import xarray as xr

from trace_remote.analysis.coverage import by_model_with_coverage
from trace_remote.analysis.inputs import Results, dataset_of, holds
from trace_remote.analysis.intervals import by_model, summarise
from trace_remote.analysis.words import ENCODER, content_words, embed, token_word
from trace_remote.cache import cache_folder, cached_json
from trace_remote.data.corpus.sources import Corpus, default_corpus, read_corpus
from trace_remote.errors import TraceError
from trace_remote.ids import content_id

FACTS_AT_ONCE = 100
K = 50
THRESHOLD = 0.7


class NoCorpusError(TraceError):
    pass


def objects_rate(
    knockout: Results, corpus: str | os.PathLike | Corpus | None = None, k: int = K, threshold: float = THRESHOLD
) -> xr.Dataset:
    """The percentage of the top words, under knockout, that are like words from text about the subject.

    The mean is over subjects. A subject that the corpus does not mention is missing, and is left out.

    Args:
        knockout: What `tr.knockout` returns, a store that holds it, or `fact_rates` of it.
        corpus: Paragraphs about the subjects, as `read_corpus` takes them. The bundled facts have a corpus of their
            own. For "known_1000" and "counterfact", read by name, the default is Wikipedia.
        k: How many of the top words count.
        threshold: The cosine similarity with some word about the subject at which a top word counts as a match.

    Returns:
        A dataset with `objects_rate`, its 95% interval `low` to `high`, and `exact_rate`, which counts only identical
        words, by model, module and first blocked layer. `objects_rate_clean` and `exact_rate_clean` are the rates with
        nothing blocked. `n_subjects` and `n_missing` count the subjects, and `n_facts` the facts that were rated. A
        cell blocks a `window` of layers, from the coordinate `first_layer` to `last_layer`.

    Examples:
        >>> tr.analysis.objects_rate(store).n_missing.item()
        0
    """
    by_fact = fact_rates(knockout, corpus, k, threshold)

    def average(results: xr.Dataset) -> xr.Dataset:
        subjects = np.unique(results.subject.values)
        member = xr.DataArray(results.subject.values == subjects[:, None], {"subject": subjects}, ("subject", "prompt"))
        results = results.drop_vars(["metadata", "subject"])
        by_subject = results.map(
            lambda rate: rate.fillna(0).dot(1.0 * member) / (1.0 * rate.notnull()).dot(1.0 * member)
        )
        covered = by_subject.exact_rate_clean.count()
        counts = {"n_subjects": covered, "n_missing": by_subject.sizes["subject"] - covered}
        counts["n_facts"] = results.exact_rate_clean.count()
        averages = summarise(by_subject.objects_rate, "objects_rate", "subject", bounds=(0, 100), is_score=True)
        return averages.assign(by_subject.drop_vars("objects_rate").mean("subject")).assign(counts)

    return by_model_with_coverage(average, by_fact, "span").assign_attrs(by_fact.attrs)


def fact_rates(
    knockout: Results, corpus: str | os.PathLike | Corpus | None = None, k: int = K, threshold: float = THRESHOLD
) -> xr.Dataset:
    """The rates of `objects_rate` for each fact, before they are averaged.

    Args:
        knockout: What `tr.knockout` returns, or a store that holds it.
        corpus: Paragraphs about the subjects, as for `objects_rate`.
        k: How many of the top words count.
        threshold: The cosine similarity with some word about the subject at which a top word counts as a match.

    Returns:
        A dataset with `objects_rate` and `exact_rate` by model, fact, module and layer, and both rates with nothing
        blocked as `..._clean`. `objects_rate` and `early_effects` take it in the place of the knockout.

    Examples:
        >>> tr.analysis.fact_rates(store).objects_rate_clean.shape
        (1, 6)
    """
    if isinstance(knockout, xr.Dataset) and holds(knockout, "objects_rate", "n_tokens"):
        other_choice = k not in (K, knockout.attrs.get("k")) or threshold not in (
            THRESHOLD,
            knockout.attrs.get("threshold"),
        )
        if other_choice or (corpus is not None and read_corpus(corpus).name != knockout.attrs.get("corpus")):
            raise TraceError("These rates have their corpus, k and threshold already: pass the knockout for others.")
        return knockout
    knockout = dataset_of(knockout, "knockout", dims=("rank",))
    if not isinstance(k, Integral) or not isinstance(threshold, Real) or k < 1 or not 0 < threshold <= 1:
        raise TraceError(f"k is {k} and the threshold {threshold}: give k of 1 or more, and a threshold in (0, 1].")
    corpus = default_corpus(knockout.source.values.ravel()) if corpus is None else read_corpus(corpus)
    if corpus is None:
        raise NoCorpusError("These facts have no corpus: name a file of paragraphs or 'wikipedia' with --corpus.")
    paragraphs = corpus.about(set(knockout.subject.values.ravel()))
    matcher = _Matcher({subject: content_words(texts) for subject, texts in paragraphs.items()}, k, threshold)

    def rates(results: xr.Dataset) -> xr.Dataset:
        results = results.drop_vars(["metadata", "tokens", "position"], errors="ignore")
        results = (
            results.isel(layer=results.layer.values < int(results.n_layers)) if "layer" in results.dims else results
        )
        return xr.concat([matcher.rates(facts) for facts in _blocks(results)], "prompt")

    found = by_model(
        lambda results: rates(results).reset_coords(drop=True).assign_coords(model=results.model.item()), knockout
    )
    labels = knockout.drop_dims(["rank", "position", "layer", "module"], errors="ignore").coords
    if "prompt" not in knockout.dims:
        found = found.squeeze("prompt")
    rated = found.reindex_like(knockout).assign_coords(labels)
    if "prompt" in knockout.dims:  # without the copies of a fact, which were not rated
        rated = rated.isel(prompt=rated.indexes["prompt"].isin(found.prompt.values))
    return rated.assign_attrs(corpus=corpus.name, k=k, threshold=threshold)


def _blocks(results: xr.Dataset) -> Iterator[xr.Dataset]:
    for start in range(0, results.sizes["prompt"], FACTS_AT_ONCE):
        yield results.isel(prompt=slice(start, start + FACTS_AT_ONCE)).compute()


class _Matcher:
    def __init__(self, candidates: dict[str, set[str]], k: int, threshold: float) -> None:
        self.candidates = candidates
        self.k = k
        self.threshold = threshold
        self.vectors: dict[str, np.ndarray] = {}

    def rates(self, facts: xr.Dataset) -> xr.Dataset:
        """Each fact's rates, blocked and clean."""
        blocked, clean = (facts[name].transpose("prompt", ..., "rank") for name in ("top_tokens", "top_tokens_clean"))
        shape = (facts.sizes["prompt"], -1, facts.sizes["rank"])
        tokens = np.concatenate([clean.values.reshape(shape), blocked.values.reshape(shape)], axis=1)
        codes, words = pd.factorize(self._top_words(tokens.reshape(-1, tokens.shape[-1])).ravel())
        codes = codes.reshape(*tokens.shape[:2], -1)
        theirs = [sorted(self.candidates[subject]) for subject in facts.subject.values]
        # Cached, since loading the encoder takes most of the time of a report that is written again.
        question = content_id([ENCODER, self.threshold, words.tolist(), codes.tolist(), theirs])
        file = cache_folder("objects-rates", f"{question}.json")
        rates = np.array(cached_json(file, lambda: self._rates(words, codes, theirs).tolist(), optional=True))
        # A state that promotes no word at all promotes none about its subject: that is a rate of 0, not a gap.
        is_rated = np.array(list(map(bool, theirs)))[:, None] & (tokens != "").any(-1)
        rates = np.where(is_rated, np.nan_to_num(rates), np.nan)

        blocked, clean = blocked.isel(rank=0, drop=True), clean.isel(rank=0, drop=True)
        variables = {}
        for name, values in zip(("objects_rate", "exact_rate"), rates, strict=True):
            variables[name] = blocked.copy(data=values[:, 1:].reshape(blocked.shape))
            variables[f"{name}_clean"] = clean.copy(data=values[:, 0])
        return xr.Dataset(variables)

    def _rates(self, words: np.ndarray, codes: np.ndarray, theirs: list[list[str]]) -> np.ndarray:
        """(2, fact, row): the objects rate and the exact rate, of top words given as `codes` (fact, row, k)."""
        kept = (words != "")[codes]
        covered = [index for index, candidates in enumerate(theirs) if candidates]
        self._learn(set(words[np.unique(codes[covered][kept[covered]])]).union(*theirs))
        rates = np.full((2, *codes.shape[:2]), np.nan)
        for index in covered:
            used = np.unique(codes[index][kept[index]])
            matches = np.zeros((2, len(words)), dtype=bool)
            matches[:, used] = self._matches(words[used], set(theirs[index]))
            counts = kept[index].sum(-1)
            rates[:, index] = 100 * (matches[:, codes[index]] & kept[index]).sum(-1) / np.where(counts, counts, np.nan)
        return rates

    def _top_words(self, tokens: np.ndarray) -> np.ndarray:
        """(row, k): each row's first words, then empty text. Few rows need their later ranks, so it goes in steps."""
        found = np.full((len(tokens), min(self.k, tokens.shape[1])), "", dtype=object)
        counts = np.zeros(len(tokens), dtype=int)
        for start in range(0, tokens.shape[1], self.k):
            if len(rows := np.flatnonzero(counts < self.k)):
                codes, distinct = pd.factorize(tokens[rows, start : start + self.k].ravel())
                codes, words = codes.reshape(len(rows), -1), np.array(list(map(token_word, distinct)), dtype=object)
                is_word = (words != "")[codes]
                places = counts[rows, None] + is_word.cumsum(1) - 1
                kept = is_word & (places < self.k)
                found[rows[kept.nonzero()[0]], places[kept]] = words[codes[kept]]
                counts[rows] += is_word.sum(1)
        return found

    def _learn(self, words: set[str]) -> None:
        if new := sorted(words - self.vectors.keys()):
            self.vectors.update(zip(new, embed(new), strict=True))

    def _matches(self, words: np.ndarray, candidates: set[str]) -> np.ndarray:
        """(2, word): whether each word is like a candidate, and whether it is one."""
        exact = np.array([word in candidates for word in words], dtype=bool)
        theirs = np.array([self.vectors[word] for word in candidates])
        ours = np.array([self.vectors[word] for word in words]).reshape(len(words), theirs.shape[1])
        return np.array([exact | ((ours @ theirs.T).max(1) >= self.threshold), exact])
