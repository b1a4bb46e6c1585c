"""Reference paragraphs about subjects, for the objects rate."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import regex
from rank_bm25 import BM25Plus

from trace_remote.errors import TraceError
from trace_remote.facts import bundled
from trace_remote.facts.fact import UNSPACED
from trace_remote.facts.tables import json_lines

MOST_PARAGRAPHS = 100
_TERM = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+", regex.V1)


@dataclass(frozen=True)
class Corpus:
    """A file of paragraphs, read afresh for each search so that its size costs no memory."""

    path: Path

    @property
    def is_builtin(self) -> bool:
        return self.path == bundled.PARAGRAPHS

    @property
    def name(self) -> str:
        return bundled.BUILTIN if self.is_builtin else self.path.name

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Each paragraph's title and text."""
        for place, row in json_lines(self.path):
            if not isinstance(row, dict) or not isinstance(row.get("text"), str):
                raise TraceError(
                    f'{self.path}, {place}, has no text: write each line as {{"title": ..., "text": ...}}.'
                )
            yield str(row.get("title") or ""), row["text"]

    def about(self, subjects: Iterable[str]) -> dict[str, list[str]]:
        """For each subject, the best paragraphs by BM25 among those whose text or title holds it."""
        terms = {subject: _terms(subject) for subject in subjects}
        by_longest_term = defaultdict(list)
        for subject, words in terms.items():
            by_longest_term[max(words, key=len, default="")].append(subject)
        found: dict[str, list[tuple[str, str]]] = {subject: [] for subject in terms}
        for title, text in self:
            # Comparing words ignores how punctuation is spaced.
            words = [*_terms(title), "|", *_terms(text)]
            for term in by_longest_term.keys() & words:
                for subject in by_longest_term[term]:
                    if f" {' '.join(terms[subject])} " in f" {' '.join(words)} ":
                        found[subject].append((title, text))
                        if len(found[subject]) >= 10 * MOST_PARAGRAPHS:
                            found[subject] = _best(subject, found[subject])
        return {subject: [text for _, text in _best(subject, paragraphs)] for subject, paragraphs in found.items()}


def read_corpus(source: str | os.PathLike | Corpus) -> Corpus:
    """A JSON Lines file with a "text" and perhaps a "title" on each line, or "builtin"."""
    if isinstance(source, Corpus):
        return source
    corpus = Corpus(bundled.PARAGRAPHS if source == bundled.BUILTIN else Path(source).expanduser())
    if next(iter(corpus), None) is None:
        raise TraceError(f"{corpus.path} holds no paragraphs: name another corpus.")
    return corpus


def _terms(text: str) -> list[str]:
    return _TERM.findall(unicodedata.normalize("NFC", text))


def _best(subject: str, paragraphs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    if len(paragraphs) <= MOST_PARAGRAPHS:
        return paragraphs
    # BM25+, because every paragraph here holds the query, which makes Okapi's weights negative.
    index = BM25Plus([_terms(f"{title} {text}".casefold()) for title, text in paragraphs])
    order = np.argsort(-index.get_scores(_terms(subject.casefold())), kind="stable")
    return [paragraphs[rank] for rank in order[:MOST_PARAGRAPHS]]
