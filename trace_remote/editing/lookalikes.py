"""A request's template with other subjects, whose answers an edit should leave alone.

The probes, which judge an edit, share no name with the guards, which a retry holds still. The names are model-written.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trace_remote.data.bundled import noise_subjects
from trace_remote.data.fact import Fact, find_whole
from trace_remote.errors import TraceError

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest

LOOK_ALIKE, OTHER, NEIGHBOUR = "look-alike", "other subject", "neighbour"
_ARTICLES = ("the", "a", "an")


@dataclass(frozen=True)
class _Names:
    openings: list[str]
    """Each stands in the place of all but the subject's last word."""
    subjects: list[str]
    """A subject that has look-alikes gets the first half of these, and any other all."""


_PROBES = _Names(
    ["Anna", "Robert", "Tokyo", "North", "Royal"],
    ["Germany", "Toronto", "Albert Einstein", "The Kremlin", "Google", "Egypt", "Mozart", "Lake Titicaca"],
)
_GUARDS = _Names(
    [
        "John",
        "Mary",
        "David",
        "Maria",
        "Paul",
        "Sarah",
        "Jean",
        "Carlos",
        "Ahmed",
        "Peter",
        "Louise",
        "Henry",
        "London",
        "Berlin",
        "Chicago",
        "Sydney",
        "Canada",
        "India",
        "South",
        "East",
        "West",
        "Central",
        "New",
        "Old",
        "Grand",
        "Little",
        "National",
        "Blue",
        "Star",
        "Sony",
        "Ford",
        "Alpha",
    ],
    [name for name in noise_subjects()[::20] if name not in _PROBES.subjects],
)


def _look_alikes(subject: str, openings: list[str]) -> list[str]:
    """None for a name of one word: whatever ended in that word would name the subject itself."""
    words = subject.split()
    article = words[:1] if words[0].lower() in _ARTICLES else []
    *before, last = words[len(article) :] or words
    if not before:
        return []
    link = before[-1:] if len(before) > 1 and before[-1].islower() else []  # as in "Bank of Spain"
    return [" ".join([*article, opening, *link, last]) for opening in openings if opening not in words]


def _filled(request: EditRequest, names: _Names, edited: Collection[str]) -> dict[Fact, str]:
    start, end = request.subject_span
    kinds = dict.fromkeys(_look_alikes(request.subject, names.openings), LOOK_ALIKE)
    others = names.subjects[: len(names.subjects) // 2 if kinds else None]
    facts = {}
    for subject, kind in (kinds | dict.fromkeys(others, OTHER)).items():
        if subject not in edited and not find_whole(request.subject, subject):
            prompt = request.prompt[:start] + subject + request.prompt[end:]
            with suppress(TraceError):  # too long
                facts[Fact(prompt, subject, request.object, subject_at=start)] = kind
    return facts


def probes(request: EditRequest, edited: Collection[str]) -> dict[str, str]:
    """Prompts, each with its kind. `edited` are the subjects whose answers are meant to change."""
    return {fact.prompt: kind for fact, kind in _filled(request, _PROBES, edited).items()}


def guards(request: EditRequest) -> list[Fact]:
    return list(_filled(request, _GUARDS, {request.subject}))
