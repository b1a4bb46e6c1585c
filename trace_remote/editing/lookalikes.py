"""A request's template with other subjects, whose answers an edit should leave alone.

A look-alike is the subject with one word replaced, mostly by a word that the model embeds near it or expects there:
"Harvard University" gives "Stanford University", and "Windows 7" gives "Windows Vista". The probes, which judge an
edit, share no name with the guards, which an edit can hold still. The fixed names here are model-written.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from trace_remote.data.bundled import noise_subjects
from trace_remote.data.fact import Fact, find_whole
from trace_remote.engine.editing.nearest import nearest_tokens
from trace_remote.engine.patching.cases import run_job
from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import CLEAN, scoring_case
from trace_remote.models.tokens import Encoding

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.models.model import Model

LOOK_ALIKE, OTHER, NEIGHBOUR = "look-alike", "other subject", "neighbour"
PROBES = 9
SIBLINGS = 18
PROBED_RANKS = (3, 6, 9)
"""The nearest words are what an edit reaches first, so those are guarded, and the probes lie among them."""
_ARTICLES = ("the", "a", "an")
_PROBED_OPENINGS = ("Anna", "Tokyo")
_GUARDED_OPENINGS = ("John", "Mary", "David", "Paul", "London", "Berlin", "North", "South", "New", "Royal")
_PROBED_SUBJECTS = ("Germany", "The Kremlin", "Toronto", "Albert Einstein", "Google")
_STRANGERS = ("Almeria", "Peter Lund", "Novatek")
STRANGER_RANKS = (2, 5, 8)


def _siblings(model: Model, words: list[str]) -> list[list[str]]:
    """For each word, others of its kind, the nearest first."""
    if (key := ("siblings", *words)) not in model.memo:
        tokens, vocabulary = model.tokens, min(len(model.tokenizer), model.layout["vocabulary"])
        # Some tokenizers give a number's leading space a token of its own.
        spelt = [tokens.plain(f" {word}") for word in words]
        firsts = [next((token for token in ids if tokens.texts([token])[0].strip()), ids[0]) for ids in spelt]
        found = model.call(nearest_tokens, model.layout, firsts, vocabulary, 12 * SIBLINGS)
        model.memo[key] = [
            list(dict.fromkeys(token.strip() for token in tokens.texts(ids) if _is_sibling(token, word)))[:SIBLINGS]
            for word, ids in zip(words, found, strict=True)
        ]
    return model.memo[key]


def _is_sibling(token: str, word: str) -> bool:
    """A whole word that begins like `word`, with a capital or a digit, and is no form of it."""
    other = token.strip()
    is_code = other.isdigit() or (len(word) < 5 and word.isupper())
    is_word = other.isalnum() and (token != other or other.isdigit()) and (len(other) > 1 or is_code)
    is_alike = (other[:1].isupper(), other[:1].isdigit()) == (word[0].isupper(), word[0].isdigit())
    shorter, longer = sorted((other.casefold(), word.casefold()), key=len)
    return is_word and is_alike and shorter != longer and not (len(shorter) > 3 and longer.startswith(shorter))


def _endings(model: Model, opening: str, last: str) -> list[str]:
    """The last words of names that the model expects after their opening, as "Vista" after "Windows"."""
    if (key := ("endings", opening, last)) not in model.memo:
        ids = (model.tokens.leading + model.tokens.plain(f"about {opening}"))[: model.tokens.limit]
        case = scoring_case(Encoding(ids, [0], 0, 1), [CLEAN]) | {"top_k": 10 * SIBLINGS}
        (answer,) = model.compute(run_job, model.path, [case])
        words = (token.strip() for token in model.tokens.texts(answer["top"][0, 0].tolist()) if token[:1] == " ")
        model.memo[key] = [
            word for word in words if word.isalnum() and not word.islower() and not last.startswith(word)
        ]
    return model.memo[key]


def _split_at_article(words: list[str]) -> tuple[list[str], list[str]]:
    cut = int(len(words) > 1 and words[0].lower() in _ARTICLES)
    return words[:cut], words[cut:]


def _look_alikes(model: Model, subject: str, probed: bool) -> list[str]:
    """Those that are probed, or else those that are guarded."""

    def chosen(words: list[str], ranks: tuple[int, ...] = PROBED_RANKS) -> list[str]:
        return [word for rank, word in enumerate(words) if (rank in ranks) == probed]

    words = subject.split()
    article, (*before, last) = _split_at_article(words)
    if not before:
        return [" ".join([*article, word]) for word in chosen(_siblings(model, [last])[0])]
    link = before[-1:] if len(before) > 1 and before[-1].islower() else []  # as in "Bank of Spain"
    like_first, like_last = _siblings(model, [before[0], last])
    near = [word for word in chosen(like_first) if word not in (*_PROBED_OPENINGS, *_GUARDED_OPENINGS)]
    openings = [word for word in (*(_PROBED_OPENINGS if probed else _GUARDED_OPENINGS), *near) if word not in words]
    expected = _endings(model, " ".join(words[:-1]), last)
    endings = [word for ranked in (like_last, expected) for word in chosen(ranked[: SIBLINGS // 2], PROBED_RANKS[:1])]
    return [
        *(" ".join([*article, word, *link, last]) for word in openings),
        *(" ".join([*words[:-1], word]) for word in endings),
    ]


def _filled(request: EditRequest, kinds: dict[str, str], left_out: Collection[str]) -> dict[Fact, str]:
    start, end = request.subject_span
    facts = {}
    for subject, kind in kinds.items():
        if subject not in left_out and not find_whole(request.subject, subject):
            prompt = request.prompt[:start] + subject + request.prompt[end:]
            with suppress(TraceError):  # too long
                facts[Fact(prompt, subject, request.object, subject_at=start)] = kind
    return facts


def _probed_subjects(model: Model, request: EditRequest) -> dict[str, str]:
    kinds = dict.fromkeys(_look_alikes(model, request.subject, probed=True), LOOK_ALIKE)
    return kinds | dict.fromkeys(_PROBED_SUBJECTS[: max(2, PROBES - len(kinds))], OTHER)


def probes(model: Model, request: EditRequest, edited: Collection[str]) -> dict[str, str]:
    """Prompts, each with its kind. `edited` are the subjects whose answers are meant to change."""
    return {fact.prompt: kind for fact, kind in _filled(request, _probed_subjects(model, request), edited).items()}


def guards(model: Model, request: EditRequest) -> list[Fact]:
    subjects = [*_look_alikes(model, request.subject, probed=False), *noise_subjects()[::40]]
    return list(_filled(request, dict.fromkeys(subjects, OTHER), _probed_subjects(model, request)))


def strangers(model: Model, request: EditRequest) -> list[Fact]:
    """Subjects that share no word with the request's: by turns, one of its kind and one with a fixed name."""
    article, words = _split_at_article(request.subject.split())
    kin = [" ".join([*article, *each]) for each in zip(*_siblings(model, words[:1] + words[1:][-1:]), strict=False)]
    by_turns = [
        name for rank, fixed in zip(STRANGER_RANKS, _STRANGERS, strict=True) for name in (*kin[rank:][:1], fixed)
    ]
    return list(_filled(request, dict.fromkeys(by_turns, OTHER), _probed_subjects(model, request)))
