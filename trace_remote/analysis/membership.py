"""Which groups each stored fact belongs to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from trace_remote.errors import TraceError

STORED_LABELS = ("relation", "subject", "object", "source")


class StoredFact(NamedTuple):
    """What results keep of a fact."""

    id: str
    prompt: str
    subject: str
    object: str
    relation: str
    source: str


def labeller(by: Any) -> Callable[[StoredFact], list[str]]:
    """From a name, a mapping or a function, as `grouped` takes them."""
    find: Callable[[StoredFact], Any]
    if isinstance(by, str):
        if by not in STORED_LABELS:
            raise TraceError(
                f"Results record only a fact's {', '.join(STORED_LABELS)}. To group by {by!r}, name the file that has "
                f"that column: --facts FILE, or by=tr.read_groups(FILE, {by!r})."
            )
        return lambda fact: _as_labels(getattr(fact, by))
    if isinstance(by, Mapping):
        find = _Lookup(by)
    elif callable(by):
        find = by
    else:
        raise TraceError(f"by is a {type(by).__name__}: give 'relation', or a dict or a function from facts to labels.")
    return lambda fact: _as_labels(find(fact))


def _as_labels(value: Any) -> list[str]:
    if isinstance(value, list | set | frozenset):
        return sorted({label for item in value for label in _as_labels(item)})
    if isinstance(value, tuple):  # one group, by several columns
        return [", ".join(map(str, value))]
    return [] if pd.isna(value) is True or not str(value).strip() else [str(value).strip()]


class _Lookup:
    """A fact's id changes with its relation's name and with the answer that the model gave, so its words count too."""

    def __init__(self, labels: Mapping[Any, Any]) -> None:
        self._by_id: dict[str, Any] = {}
        self._by_words: dict[tuple[str, str, str], list[Any]] = defaultdict(list)
        for fact, label in labels.items():
            if isinstance(fact, str):
                self._by_id[fact] = label
                continue
            if not hasattr(fact, "subject_span"):
                raise TraceError(f"by has the key {fact!r:.60}: give a dict from facts, or their ids, to labels.")
            self._by_id[fact.id] = label
            for answer in (fact.object, *fact.aliases):
                self._by_words[fact.prompt, fact.subject, answer].append(label)

    def __call__(self, fact: StoredFact) -> Any:
        return self._by_id.get(fact.id, self._by_words.get((fact.prompt, fact.subject, fact.object)))
