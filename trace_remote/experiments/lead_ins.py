"""Find the lead-ins of many facts at once, and keep to them.

The fact stays as it is, so that models can be compared fact by fact: a lead-in is a part of how one model encodes it.
Rounding can tip greedy decoding in another batch or on another machine, so a run notes the lead-ins that it has used.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trace_remote.errors import TraceError
from trace_remote.experiments.lead_in_rules import LeadIn, is_settled, lead_in_of
from trace_remote.experiments.mentions import mentions
from trace_remote.ids import content_id
from trace_remote.models.turns import has_message, is_question
from trace_remote.writing import replacing

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.text.generation import Sample
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.run import Run

MOST_TOKENS = 24
"""In a lead-in. That is room for a reply which first repeats the question."""
FIRST_LOOK = 8
"""Most statements are settled within this many tokens."""
_NOTES = "lead-ins-*.json"


def encode_with(model: Model, fact: Fact, lead_in: str = "") -> Encoding:
    text = fact.prompt + lead_in + fact.object if lead_in else fact.text
    others = [span for span in mentions(fact, lead_in) if span != fact.subject_span]
    return model.tokens.encode(text, len(fact.prompt), fact.subject_span, lead_in=lead_in, others=others)


def lead_ins(model: Model, facts: Mapping[str, Fact], folder: Path | None = None) -> dict[str, LeadIn]:
    """Of those facts that the model's `lead_in` applies to, by their labels. `folder` is that of their run."""
    keys = {label: key_of(fact) for label, fact in facts.items() if model.tokens.takes_lead_in(fact.prompt)}
    if not keys:
        return {}
    with model.steady():
        noted, memo = keep_to(model, folder), remembered_by(model)
        new = list({key: facts[label] for label, key in keys.items() if key not in memo}.values())
        for start in range(0, len(new), step := 4 * model.facts_at_once):
            memo |= _search(model, new[start : start + step])
        if folder and (unnoted := {key: memo[key] for key in keys.values() if key not in noted}):
            _note(folder, unnoted)
        return {label: memo[key] for label, key in keys.items()}


def encode_with_lead_ins(model: Model, facts: Mapping[str, Fact], folder: Path | None = None) -> dict[str, Encoding]:
    found = {label: lead_in.text for label, lead_in in lead_ins(model, facts, folder).items()}
    return {label: encode_with(model, fact, found.get(label, "")) for label, fact in facts.items()}


def key_of(fact: Fact) -> str:
    return content_id([fact.prompt, fact.subject, fact.object])


def adopt(run: Run) -> bool:
    """Take over a chat's run from before lead-ins, if it holds only statements, which are still given as they were."""
    if any(run.folder.glob(_NOTES)):
        return True
    if (stored := run.dataset()) is None or any(map(has_message, stored.text.values)):
        return False
    with suppress(TraceError):  # another user's results can still be read
        _note(run.folder, {})
    return True


def keep_to(model: Model, folder: Path | None) -> dict[str, LeadIn]:
    """Have the model use the lead-ins that the run in this folder has used."""
    if noted := notes_in(folder) if folder else {}:
        remembered_by(model).update(noted)
    return noted


def notes_in(folder: Path) -> dict[str, LeadIn]:
    noted: dict[str, LeadIn] = {}
    for path in sorted(folder.glob(_NOTES)):
        with suppress(OSError, ValueError, TypeError, AttributeError):  # they are then found again
            noted |= {key: LeadIn(*map(str, fields)) for key, fields in json.loads(path.read_bytes()).items()}
    return noted


def _note(folder: Path, found: dict[str, LeadIn]) -> None:
    # A file of its own each time, as several processes may add to a run.
    with replacing(folder / _NOTES.replace("*", content_id(found))) as scratch:
        scratch.write_text(json.dumps(found))


def remembered_by(model: Model) -> dict[str, LeadIn]:
    return model.memo.setdefault(("lead-ins", content_id(model.identity())), {})


def _search(model: Model, facts: list[Fact]) -> dict[str, LeadIn]:
    bare = {fact: encode_with(model, fact) for fact in facts}
    # A reply is seldom settled early, and its template is dear to read twice.
    statements = {fact: (bare[fact].prompt, FIRST_LOOK) for fact in facts if not is_question(fact.prompt)}
    said = {fact: text for fact, text in greedy_texts(model, statements).items() if is_settled(fact, text)}
    said |= greedy_texts(
        model, {fact: (own.prompt, MOST_TOKENS + len(own.object)) for fact, own in bare.items() if fact not in said}
    )
    return {key_of(fact): _usable(model, fact, lead_in_of(fact, text)) for fact, text in said.items()}


def greedy_texts(model: Model, asked: Mapping[Fact, tuple[list[int], int]]) -> dict[Fact, str]:
    """What the model says after each fact's tokens: that many more, unless it ends its turn or runs out of room."""
    from trace_remote.engine.text.generation import sample_texts  # torch, which a finished study does without

    wanted = {fact: (tuple(ids), min(len(ids) + more, model.tokens.limit)) for fact, (ids, more) in asked.items()}
    distinct = list(dict.fromkeys(wanted.values()))
    samples: list[Sample] = [{"start": list(ids), "length": length, "seed": [0]} for ids, length in distinct]
    written = dict(zip(distinct, model.compute(sample_texts, samples, 1) if samples else [], strict=True))
    return {fact: model.tokens.until_special(written[own][len(own[0]) :]) for fact, own in wanted.items()}


def _usable(model: Model, fact: Fact, found: LeadIn) -> LeadIn:
    try:
        encode_with(model, fact, found.text)
    except TraceError:
        return LeadIn(said=found.text + fact.object, problem="the tokenizer can't keep its parts apart")
    return found
