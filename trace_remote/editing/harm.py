"""What an edit does besides its job: give its new object to other subjects, or make the model's text loop."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import regex

from trace_remote.data.fact import find_whole
from trace_remote.editing.lookalikes import NEIGHBOUR, probes
from trace_remote.engine.editing.greedy import write_greedily
from trace_remote.errors import TraceError
from trace_remote.experiments.answers import Reply, continuation, replies

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.engine.changes import Changes
    from trace_remote.engine.text.generation import Sample
    from trace_remote.engine.text.scoring import Continuation
    from trace_remote.models.model import Model

STRAYS = 1
MOST_NEIGHBOURS = 3
LEAST_RISE = 0.7
"""In nats, so about twofold. A smaller rise that tips a near tie is no spread."""
GLANCE_TOKENS = 4
MENTIONS = 4
"""So many mentions of the new object in a row of short phrases are a loop."""
_STUTTER = regex.compile(rf"(\W+\p{{L}}.{{0,30}}?)\1{{{MENTIONS - 1}}}", regex.S)


@dataclass(frozen=True)
class Harm:
    probes: list[dict[str, Any]]
    """Each one's `prompt` and `kind`, the model's answer `before` and `after`, and whether the new object `spread`."""
    loop: str
    """The text that loops, if any does."""

    @property
    def has_spread(self) -> bool:
        return sum(probe["spread"] for probe in self.probes) > STRAYS

    @property
    def reason(self) -> str:
        """Why the edit is not safe; empty if it is."""
        if self.has_spread:
            moved = [probe["prompt"] for probe in self.probes if probe["spread"]]
            return (
                f"the new object would spread to {len(moved)} of {len(self.probes)} other subjects, as after "
                f"{moved[0]!r} and {moved[-1]!r}"
            )
        return f"the model's text would loop, as in {self.loop!r}" if self.loop else ""


class Prober:
    """For changes to the model as it is now."""

    def __init__(self, model: Model, requests: Sequence[EditRequest], edited: Sequence[EditRequest], neighbours: bool):
        """`edited` are all the requests of the run. An evaluation must not use the `neighbours` that it scores."""
        self._model = model
        subjects = {request.subject for request in edited}
        self._asked: dict[tuple[EditRequest, str, str], Continuation] = {}
        for request in requests:
            kinds = probes(model, request, subjects)
            for prompt, answer in request.neighbours[: MOST_NEIGHBOURS * neighbours]:
                is_edited = any(
                    find_whole(other, prompt) for other in subjects if other != request.subject and other in prompt
                )
                if answer != request.object and not is_edited:
                    kinds[prompt] = NEIGHBOUR
            for prompt, kind in kinds.items():
                with suppress(TraceError):  # too long, or not to be tokenised
                    self._asked[request, prompt, kind] = continuation(model, prompt, request.object)
        self._before: dict[tuple[EditRequest, str, str], Reply] = {}

    def harms(self, changes: Changes, requests: Sequence[EditRequest]) -> dict[EditRequest, Harm]:
        model, wanted = self._model, set(requests)
        keys = [key for key in self._asked if key[0] in wanted]
        self._before |= self._replies([key for key in keys if key not in self._before])
        with model.changed(changes):
            after = self._replies(keys)
        shown: dict[EditRequest, list[dict[str, Any]]] = {request: [] for request in requests}
        for key, now in after.items():
            (request, prompt, kind), then = key, self._before[key]
            spread = now.has_tokens and not then.has_tokens and sum(now.log_p) - sum(then.log_p) > LEAST_RISE
            answers = {"before": then.text.strip(), "after": now.text.strip(), "spread": spread}
            shown[request].append({"prompt": prompt, "kind": kind, **answers})
        unspread = [request for request in requests if not Harm(shown[request], "").has_spread]
        with model.changed(changes):
            looping = _loops(model, [(request, start) for request in unspread for start in _starts(model, request)])
        # Greedy text can loop without any edit.
        excused = _loops(model, list(looping))
        loops = {request: text for (request, start), text in looping.items() if (request, start) not in excused}
        return {request: Harm(shown[request], loops.get(request, "")) for request in requests}

    def _replies(self, keys: list[tuple[EditRequest, str, str]]) -> dict[tuple[EditRequest, str, str], Reply]:
        found = replies(self._model, [self._asked[key] for key in keys], [False] * len(keys))
        return dict(zip(keys, found, strict=True))


_Start = tuple["EditRequest", tuple[int, ...]]


def _starts(model: Model, request: EditRequest) -> list[tuple[int, ...]]:
    given, answer = continuation(model, request.prompt, request.object)
    about = f"{request.subject} is"
    return [(*given, *answer), tuple(model.tokens.encode(about, len(about)).prompt)]


def _loops(model: Model, starts: list[_Start]) -> dict[_Start, str]:
    """Those that go on in a loop, with their text. A glance rules out most, at a fraction of the cost."""

    texts = {start: list(start[1]) for start in starts}

    def write_on(chosen: list[_Start], phrases: int) -> dict[_Start, str]:
        """All that has then been added to each."""
        samples: list[Sample] = []
        for request, ids in chosen:
            more = phrases * max(GLANCE_TOKENS, len(model.tokens.plain(f" {request.object}")) + 2)
            length = min(len(ids) + more, model.tokens.limit)
            samples.append({"start": texts[request, ids], "length": length, "seed": [0]})
        texts.update(zip(chosen, model.compute(write_greedily, samples) if samples else [], strict=True))
        return {start: model.tokens.continuation(list(start[1]), texts[start]) for start in chosen}

    def repeats(request: EditRequest, text: str) -> bool:
        words = regex.findall(r"\p{L}+", text)
        return request.object in text or len(set(words)) < len(words)

    suspects = [start for start, added in write_on(starts, 1).items() if repeats(start[0], added)]
    return {
        start: model.tokens.text(texts[start])[-160:]
        for start, added in write_on(suspects, MENTIONS - 1).items()
        if _STUTTER.search(added) or len(find_whole(start[0].object, added)) >= MENTIONS - 1
    }
