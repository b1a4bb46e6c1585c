"""Find the paragraphs that hold a subject, and rank them by BM25."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import regex
from rank_bm25 import BM25Plus

from trace_remote.data.fact import UNSPACED

type Paragraph = tuple[str, str]
"""Its title and its text."""

MOST_PARAGRAPHS = 100
_TERM = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+", regex.V1)
_ASCII_SPACES = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))


def best_paragraphs(paragraphs: Iterable[Paragraph], subjects: Iterable[str]) -> dict[str, list[str]]:
    """In one pass. Only a paragraph whose text or title holds a subject is ever scored for it."""
    found: dict[str, list[Paragraph]] = {subject: [] for subject in subjects}
    by_longest_term = defaultdict(list)
    for subject in found:
        terms = _terms(subject)
        by_longest_term[max(terms, key=len, default="")].append((subject, f" {' '.join(terms)} "))
    longest_terms = set(by_longest_term)
    for title, text in paragraphs:
        # Comparing words ignores how punctuation is spaced.
        words = [*_terms(title), "|", *_terms(text)]
        joined = f" {' '.join(words)} "
        for term in longest_terms.intersection(words):
            for subject, phrase in by_longest_term[term]:
                if phrase in joined:
                    found[subject].append((title, text))
                    if len(found[subject]) >= 5 * MOST_PARAGRAPHS:
                        found[subject] = _best(subject, found[subject])
    return {subject: [text for _, text in _best(subject, holding)] for subject, holding in found.items()}


def _terms(text: str) -> list[str]:
    # The pattern is slow, so it only sees the few words that are not ASCII.
    words = unicodedata.normalize("NFC", text).encode(errors="replace").translate(_ASCII_SPACES).decode().split()
    if text.isascii():
        return words
    return [term for word in words for term in ((word,) if word.isascii() else _TERM.findall(word))]


def _best(subject: str, paragraphs: list[Paragraph]) -> list[Paragraph]:
    if len(paragraphs) <= MOST_PARAGRAPHS:
        return paragraphs
    query = _terms(subject.casefold())
    # Other words count only towards a paragraph's length, so they need no entries of their own.
    documents = [
        [term * (term in query) for term in _terms(f"{title} {text}".casefold())] for title, text in paragraphs
    ]
    # BM25+, because every paragraph here holds the query, which makes Okapi's weights negative.
    order = np.argsort(-BM25Plus(documents).get_scores(query), kind="stable")
    return [paragraphs[rank] for rank in order[:MOST_PARAGRAPHS]]
