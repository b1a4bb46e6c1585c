"""Judge the text that an edited model writes."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import numpy as np
import regex

from trace_remote.data.corpus.sources import read_corpus

IDF_PARAGRAPHS = 20_000
_ARTICLES = ("a", "an", "the")


def is_same_answer(said: Any, answer: str) -> bool:
    """Whether the two are equal, apart from case, punctuation and articles."""
    return isinstance(said, str) and _bare(said) == _bare(answer)


def _bare(text: str) -> list[str]:
    # The marks within a number and the sign in "C#" are a part of the answer.
    words = regex.sub(r"(?!(?<=\d)[.:/]\d|#)\p{P}", "", text.casefold()).split()
    return [word for word in words if word not in _ARTICLES] or words or [text.strip()]


def fluency(text: str) -> float:
    """A third of the entropy of its pairs of words, and two thirds of that of its triples, in bits."""
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    sentences = PunktSentenceTokenizer().tokenize(text)
    words = [word for sentence in sentences for word in NLTKWordTokenizer().tokenize(sentence)]

    def entropy(size: int) -> float:
        counts = np.array(list(Counter(zip(*(words[start:] for start in range(size)), strict=False)).values()))
        return float(-(counts / counts.sum() * np.log2(counts / counts.sum())).sum())

    return entropy(2) / 3 + 2 * entropy(3) / 3


class References:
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
