"""A fact from a prompt alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trace_remote.api.arguments import public
from trace_remote.data.fact import Fact
from trace_remote.engine.text.scoring import score_texts
from trace_remote.errors import TraceError
from trace_remote.experiments import lead_ins
from trace_remote.experiments.answers import replies
from trace_remote.experiments.lead_in_rules import answers_in, lead_in_of
from trace_remote.experiments.measurement import encode

if TYPE_CHECKING:
    from trace_remote.models.model import Model

MOST_TOKENS = 8


@public
def own_answer(model: Model, prompt: str, subject: str) -> Fact:
    """Make a fact whose object is whatever the model says next, so as to trace the model's own answer.

    Args:
        model: A model from `load`.
        prompt: The text before the object. A `{}` in it stands for the subject.
        subject: The subject.

    Returns:
        A `Fact` whose object is the next whole word of greedy decoding. Where the prompt gets a lead-in (see
        `load`), it is the first name or number after one, or else the first word that says something new.

    Examples:
        >>> tr.own_answer(model, "{} is located in the city of", "The Louvre").object
        'Paris'
    """
    probe = Fact(prompt, subject, "x")
    given = model.tokens.encode(probe.prompt, len(probe.prompt), probe.subject_span).prompt
    if model.tokens.takes_lead_in(probe.prompt):
        return _after_lead_in(model, probe, given)
    answer: list[int] = []
    text = ""
    with model.steady():
        for _ in range(min(MOST_TOKENS, model.tokens.limit - len(given))):
            ((_, likeliest),) = model.compute(score_texts, [(given + answer, [0])])
            answer += likeliest
            text = model.tokenizer.decode(answer)
            if text.strip() and "\ufffd" not in text and replies(model, [(given, answer)])[0].is_answer:
                fact = Fact(probe.prompt, subject, text, subject_at=probe.subject_at)
                if encode(model, fact).object == answer:
                    return fact
                break
    raise TraceError(
        f"{model.name} goes on with {text!r}, which is not a next word: name the object to trace (--object), or "
        "end the prompt just before it."
    )


def _after_lead_in(model: Model, probe: Fact, given: list[int]) -> Fact:
    with model.steady():
        said = lead_ins.greedy_texts(model, {probe: (given, lead_ins.MOST_TOKENS + 1)})[probe]
        for fact in answers_in(probe, said):
            encoding = lead_ins.encode_with(model, fact, lead_in_of(fact, said).text)
            if replies(model, [(encoding.prompt, encoding.object)])[0].is_answer:
                return fact
    raise TraceError(
        f"{model.name} goes on with {said!r}, in which no word stands out as the answer: name the object to trace "
        "(--object)."
    )
