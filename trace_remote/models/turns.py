"""Which part of a prompt is the user's message in a chat, and which opens the reply."""

from __future__ import annotations

from typing import TypeAlias

import regex

Span: TypeAlias = tuple[int, int]
"""A start, and an end that is excluded."""

_USER = regex.compile(r"(?<!\S)User:\s*")
_ASSISTANT = regex.compile(r"(?<!\s)\s+Assistant:\s*")
_ABBREVIATION = r"\b(?:\p{L}|St|Mt|Ft|Dr|Mrs?|Ms|Prof|Gen|No|vs|ca|approx)"
_ENDS_SENTENCE = regex.compile(rf"(?:[?？؟!！。]|(?<!{_ABBREVIATION}|\.)\.)\s*\Z")


def both_turns(prompt: str) -> tuple[Span, Span, Span] | None:
    """Of "User: MESSAGE Assistant: REPLY": whatever stands before it, the message, and the opening of the reply."""
    users, assistants = list(_USER.finditer(prompt)), list(_ASSISTANT.finditer(prompt))
    if len(users) != 1 or len(assistants) != 1 or assistants[0].start() < users[0].end():
        return None
    return (0, users[0].start()), (users[0].end(), assistants[0].start()), (assistants[0].end(), len(prompt))


def is_question(prompt: str) -> bool:
    """Whether it is a message and no more, which the model answers in its own words."""
    if turns := both_turns(prompt):
        return turns[2][0] == len(prompt)
    return bool(_ENDS_SENTENCE.search(prompt))


def has_message(prompt: str) -> bool:
    return is_question(prompt) or both_turns(prompt) is not None
