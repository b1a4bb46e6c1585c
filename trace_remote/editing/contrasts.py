"""The texts that teach an edit where it belongs: those about its subject, and those that have moved on to another.

All the wording here is model-written. No text holds the new object, and none comes from a request's own tests.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from trace_remote.editing.goals import shifted_text
from trace_remote.editing.lookalikes import strangers
from trace_remote.engine.editing.contrast import EVERY
from trace_remote.errors import TraceError

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.engine.editing.descent import Goal
    from trace_remote.engine.editing.rerun import ShiftedText
    from trace_remote.models.model import Model

TOPICS = (" is known for", ", of", " has to do with", " (")
"""What follows the subject in a topic. They name no relation, so they suit any request."""
ASIDES = (" came up. ", " aside, ", " was next. ", ", too. ", " is famous. ", " again. ")
"""What stands in a mention between the subject and the prompt about a stranger."""


def with_contrasts(model: Model, request: EditRequest, goal: Goal, prefixes: Sequence[str]) -> Goal:
    """The goal with topics and mentions, each behind one of the prefixes. Those that are too long are left out."""
    start, end = request.subject_span

    def rows(before: str, afters: Iterable[str]) -> list[ShiftedText]:
        found = []
        for prefix, after in zip(itertools.cycle(prefixes[EVERY - 1 :: EVERY] or prefixes), afters):
            with suppress(TraceError):  # too long, or not to be tokenised
                span = (len(before), len(before) + end - start)
                row = shifted_text(model, prefix, before + request.prompt[start:end] + after, span, goal["target"])
                found += [row] * (len(row["ids"]) <= model.tokens.limit)
        return found

    others = [stranger.prompt for stranger in strangers(model, request)]
    mentions = [aside + other for aside, other in zip(ASIDES, others, strict=False)]
    return {**goal, "topics": rows("", TOPICS), "mentions": rows(request.prompt[:start], mentions)}
