"""A fact from a prompt alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import CLEAN, encode, scoring_case
from trace_remote.facts.fact import Fact

if TYPE_CHECKING:
    from trace_remote.engine.branches import Case
    from trace_remote.engine.model import Model


def own_answer(model: Model, prompt: str, subject: str) -> Fact:
    """The fact whose object is the model's own next token, or as many as it takes to have some text."""
    probe = Fact(prompt, subject, "?")
    encoding = model.tokens.encode(probe.prompt, len(probe.prompt), probe.subject_span)
    answer: list[int] = []

    def plan(_: str) -> Case:
        ids = encoding.prompt + answer
        return {**scoring_case(encoding, [CLEAN]), "ids": ids, "reads": [len(ids) - 1], "targets": [0], "top_k": 1}

    for _ in range(4):
        (found,) = model.answer([""], plan, None)
        answer.append(int(found[""]["top"]))
        text = model.tokenizer.decode(answer)
        if text.strip() and "\ufffd" not in text:
            fact = Fact(probe.prompt, subject, text, subject_at=probe.subject_at)
            if encode(model, fact).object == answer:
                return fact
            break
    raise TraceError(
        f"{model.name} goes on with {text!r}, which is not a next word: name the object to trace (--object), or "
        "end the prompt just before it."
    )
