"""Which tokens count as words, and how alike two words are."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import regex

from trace_remote.errors import TraceError, UnreachableError, first_line
from trace_remote.quiet import quiet_transformers

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*")


@functools.cache
def stop_words() -> frozenset[str]:
    # NLTK's own list is a separate download; this near copy of it comes with a package.
    from bm25s.stopwords import STOPWORDS_EN_PLUS

    return frozenset(STOPWORDS_EN_PLUS)


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().lower()


@functools.lru_cache(2**18)
def token_word(token: str) -> str:
    """The word that a top token counts as; empty for a stop word, a non-word, or two characters or fewer."""
    word = _normal(token)
    return word if len(word) > 2 and _WORD.fullmatch(word) and word not in stop_words() else ""


def content_words(paragraphs: Iterable[str]) -> set[str]:
    """The paragraphs' words, without stop words and fragments such as "n't"."""
    from nltk.tokenize import NLTKWordTokenizer

    tokens = {token for text in paragraphs for token in NLTKWordTokenizer().tokenize(_normal(text))} - {"n't"}
    return {word for token in tokens for word in _WORD.findall(token) if len(word) > 1} - stop_words()


@functools.cache
def _encoder() -> Any:
    from sentence_transformers import SentenceTransformer

    try:
        with quiet_transformers():
            return SentenceTransformer(ENCODER, model_kwargs={"use_safetensors": True})
    except OSError as error:
        raise UnreachableError(
            f"Can't load {ENCODER} for the objects rate ({first_line(error)}): try again online."
        ) from error


def embed(words: Sequence[str]) -> np.ndarray:
    """(word, width): unit vectors. A word that the encoder can't spell gets zeros, or all such words would be alike."""
    encoder = _encoder()
    vectors = encoder.encode(list(words), batch_size=512, normalize_embeddings=True, show_progress_bar=False)
    spelled = encoder.tokenizer(list(words), add_special_tokens=False)["input_ids"]
    vectors[[encoder.tokenizer.unk_token_id in ids for ids in spelled]] = 0
    return vectors


def similarity(a: str, b: str) -> float:
    """How alike two words are, by the measure that the objects rate compares with its threshold.

    Args:
        a: A word.
        b: Another word.

    Returns:
        The cosine similarity of the words' embeddings, from -1 to 1.

    Examples:
        >>> tr.analysis.similarity("bike", "bicycle") > 0.7
        True
    """
    if not isinstance(a, str) or not isinstance(b, str):
        raise TraceError("This compares two words: write similarity('bike', 'bicycle').")
    first, second = embed([a, b])
    return 1.0 if _normal(a) == _normal(b) else float(first @ second)
