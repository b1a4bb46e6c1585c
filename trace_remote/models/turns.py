"""Which part of a prompt is the user's message in a chat, and which opens the reply."""

from __future__ import annotations

import regex

type Span = tuple[int, int]
"""A start, and an end that is excluded."""

_USER = regex.compile(r"(?<!\S)User:\s*")
_ASSISTANT = regex.compile(r"(?<!\s)\s+Assistant:\s*")
_ABBREVIATION = r"\b(?:\p{L}|St|Mt|Ft|Dr|Mrs?|Ms|Prof|Gen|No|vs|ca|approx)"
_ENDS_SENTENCE = regex.compile(rf"(?:[?？؟!！。]|(?<!{_ABBREVIATION}|\.)\.)\s*\Z")


def both_turns(prompt: str) -> tuple[Span, Span, Span] | None:
    """Of "User: MESSAGE Assistant: REPLY": whatever stands before it, the message, and the opening of the reply."""
    if (prompt.count("User:"), prompt.count("Assistant:")) != (1, 1):
        return None
    user, assistant = _USER.search(prompt), _ASSISTANT.search(prompt)
    if not user or not assistant or assistant.start() < user.end():
        return None
    return (0, user.start()), (user.end(), assistant.start()), (assistant.end(), len(prompt))


def is_question(prompt: str) -> bool:
    """Whether it is a message and no more, which the model answers in its own words."""
    if turns := both_turns(prompt):
        return turns[2][0] == len(prompt)
    return bool(_ENDS_SENTENCE.search(prompt))


def has_message(prompt: str) -> bool:
    return is_question(prompt) or both_turns(prompt) is not None
