"""Selection: does the model recall the object? If not, why not, and what would help."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.data.fact import Fact, find_whole
from trace_remote.errors import TraceError
from trace_remote.experiments.lead_in_rules import ABSENT
from trace_remote.experiments.lead_ins import lead_ins
from trace_remote.experiments.measurement import Measurement
from trace_remote.models.turns import is_question

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.store.schema import Record

RULE = "recalled, to the word's end"
COPIED = "the object stands in the prompt, so it can be copied and need not be recalled"
SAYS = "the model says "
RUNS_ON = ", which goes on past the object"
WITHOUT = ", without the object"
NO_LEAD_IN = ", which is no lead-in: "
_TRY_LEAD_IN = "allow a lead-in with --lead-in (tr.load(..., lead_in=True))"
_LEAD_IN = re.compile(r"\W*(?:the|an?|in|of|to|by|that|called|known|located|also|one|not|his|her|its|their)?\W*", re.I)


@dataclass(frozen=True)
class Selection(Measurement):
    name = "selection"
    takes_lead_in = True

    keep_copies: bool = False

    def settings(self) -> dict[str, Any]:
        return {"rule": RULE, **({"keep_copies": True} if self.keep_copies else {})}

    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        from trace_remote.experiments.answers import replies  # torch, which a finished study does without

        labels, step = list(facts), 4 * model.facts_at_once
        for own in (labels[start : start + step] for start in range(0, len(labels), step)):
            group = {label: facts[label] for label in own}
            asked = [(each.prompt, each.object) for each in self.encodings(model, group, journal).values()]
            found, records = lead_ins(model, group), {}
            for label, reply in zip(own, replies(model, asked), strict=True):
                if np.isnan(reply.log_p).any():
                    raise TraceError(f"{model.name} overflowed on {facts[label].prompt!r}: use bfloat16 or float32.")
                reason = "" if reply.is_answer else f"{SAYS}{reply.text!r}{RUNS_ON * reply.has_tokens}"
                if (lead_in := found.get(label)) and not reply.has_tokens:
                    said = lead_in.said or lead_in.text.rstrip(" ") + reply.text
                    why = WITHOUT if lead_in.problem in ("", ABSENT) else NO_LEAD_IN + lead_in.problem
                    reason = f"{SAYS}{said!r}{why}"
                if not self.keep_copies and _stands_in_prompt(facts[label]):
                    reason = COPIED
                records[label] = {"p_clean": np.float32(np.exp(sum(reply.log_p))), "skipped": reason}
            yield records


def was_measured(reason: str) -> bool:
    """Whether a fact that is passed over for this reason could be tokenised, and so can be traced."""
    return reason == COPIED or reason.startswith(SAYS)


def _stands_in_prompt(fact: Fact) -> bool:
    if len(fact.object) <= 2:  # the symbol "In" and the note "A" are not the words that open a sentence
        return any(at > 0 for at in find_whole(fact.object, fact.prompt)) or fact.object in fact.subject.split()
    return bool(find_whole(fact.object.casefold(), fact.prompt.casefold()))


def _cause(fact: Fact, reason: str) -> tuple[str, str]:
    """The kind of reason that this is, and its remedy."""
    if reason == COPIED:
        return "the object stands in the prompt", "reword the prompt, or allow it with keep_copies=True (--keep-copies)"
    if not was_measured(reason):
        return "the fact can't be tokenised", "mend or drop such facts"
    if reason.endswith(RUNS_ON):
        return "the model says a longer word or number", "check the object, or list that word as another answer"
    if NO_LEAD_IN in reason:
        return "the model comes to the object too late", (
            "end the prompt just before the object; in a chat, write 'User: MESSAGE Assistant: OPENING'"
        )
    if not reason.endswith(WITHOUT):
        said = reason.removeprefix(SAYS).replace("\\n", "")
        if is_question(fact.prompt):
            return "the prompt is a question, and the reply does not open with the object", (
                f"{_TRY_LEAD_IN}, or reword it as a sentence that the object completes"
            )
        if _LEAD_IN.fullmatch(said) or (said.islower() and not fact.object.islower()):
            return "the model first says a word such as 'the'", (
                f"{_TRY_LEAD_IN}, or end the prompt just before the object, as in 'The capital of {{}} is the city of'"
            )
    return "the model gives another answer", "try easier facts or a larger model"


def commonest_reasons(skipped: Mapping[Fact, str], most: int = 3) -> str:
    """Sentences on why most of these facts were passed over, each with an example and a remedy."""
    causes = {fact: _cause(fact, reason) for fact, reason in skipped.items()}
    sentences = []
    for (cause, remedy), count in Counter(causes.values()).most_common(most):
        fact = next(fact for fact, own in causes.items() if own[0] == cause)
        example = repr(fact.text[:80]) if skipped[fact] == COPIED else f"for {fact.prompt[:80]!r}, {skipped[fact]}"
        sentences.append(f"In {count:,}, {cause} ({example}): {remedy}.")
    return " ".join(sentences)
