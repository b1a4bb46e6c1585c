"""A request as the engine's descent wants it: the prompt in several contexts, and a text that must not drift."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from trace_remote.data.bundled import noise_subjects
from trace_remote.editing.lookalikes import guards
from trace_remote.engine.editing.keys import Reading, read_site
from trace_remote.errors import TraceError
from trace_remote.experiments.answers import continuation, replies
from trace_remote.experiments.measurement import encode

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.engine.changes import Site
    from trace_remote.engine.editing.descent import Goal
    from trace_remote.engine.editing.rerun import ShiftedText
    from trace_remote.models.model import Model
    from trace_remote.models.turns import Span


def shifted_text(model: Model, prefix: str, prompt: str, subject: Span, target: list[int]) -> ShiftedText:
    """The prompt behind a prefix, shifted from the last token of its `subject` on, and read for the target's tokens."""
    tokens, (start, end) = model.tokens, subject
    encoded = tokens.encode(prefix + prompt, len(prefix + prompt), (len(prefix) + start, len(prefix) + end))
    opening = len(tokens.leading) + len(tokens.plain(prefix.rstrip()))
    return {"ids": encoded.prompt + target[:-1], "opening": opening, "at": encoded.subject_last, "reads": len(target)}


def goal_of(model: Model, request: EditRequest, prefixes: Sequence[str]) -> Goal:
    """Its first row is the bare prompt; each row is shifted from the last subject token on."""
    bare = encode(model, request)
    room = model.tokens.limit - len(bare.prompt) - len(bare.object) - 2
    rows = [
        shifted_text(model, prefix, request.prompt, request.subject_span, bare.object)
        for prefix in ("", *prefixes)
        if not prefix or len(model.tokens.plain(prefix)) < room
    ]
    essence = f"{request.subject} is a"
    anchor = model.tokens.encode(essence, len(essence), (0, len(request.subject)))
    anchors: list[ShiftedText] = [
        {"ids": anchor.prompt, "opening": rows[0]["opening"], "at": anchor.subject_last, "reads": 1}
    ]
    return {
        "rows": rows,
        "target": bare.object,
        "anchors": anchors,
        "topics": [],
        "mentions": [],
        "rivals": [],
        "norm": 1.0,
        "clamp": 1.0,
        "reader": None,
        "start": None,
    }


def with_ending(model: Model, requests: Sequence[EditRequest]) -> list[EditRequest]:
    """The requests, with a full stop after each object that the model says and then goes on from, as "1" in "11"."""
    found = replies(model, [continuation(model, request.prompt, request.object) for request in requests])
    return [
        replace(request, object=f"{request.object}.") if reply.has_tokens else request
        for request, reply in zip(requests, found, strict=True)
    ]


def past_position_zero(goal: Goal) -> Goal:
    """The goal without the row, if any, whose subject is the text's only token so far.

    Position 0 has nearly the same huge key in every text: an edit there is an edit of everything.
    """
    return {**goal, "rows": [row for row in goal["rows"] if row["at"]] or goal["rows"]}


def guarded(model: Model, request: EditRequest, goal: Goal) -> Goal:
    """The goal, with look-alikes and other subjects in the same template among its rivals."""
    # Where the goal shifts the token after a subject of one token, they are held at that token too.
    beyond = goal["rows"][0]["at"] == 1 and encode(model, request).subject_last == 0
    rivals = []
    for guard in guards(model, request):
        with suppress(TraceError):  # too long, or not to be tokenised
            encoded = encode(model, guard)
            rivals += [encoded.prompt[: encoded.subject_end + more] for more in range(1 + beyond)]
    return {**goal, "rivals": goal["rivals"] + [ids for ids in rivals if len(ids) > 1]}


def bare_goal(model: Model, request: EditRequest) -> Goal:
    """The prompt alone, shifted at the last subject token or, if that is at position 0, at the next one."""
    goal = goal_of(model, request, ())
    (row,) = goal["rows"]
    if row["at"] == 0 and len(row["ids"]) > row["reads"]:
        row["at"] = 1
        # That token's key is much the same after any other name.
        names = {model.tokens.plain(name)[0] for name in noise_subjects()} - {row["ids"][0]}
        goal["rivals"] = [[name, row["ids"][1]] for name in sorted(names)]
    return goal


def read_goals(model: Model, goals: Sequence[Goal], site: Site) -> Reading:
    """For each goal, the mean reading over its rows, each at its first shifted token."""
    groups = [[row["ids"][: row["at"] + 1] for row in goal["rows"]] for goal in goals]
    return model.compute(read_site, groups, site)
