"""Batches in sequence: each is edited into the model that the batches before it have left."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from trace_remote.data.request import EditRequest
from trace_remote.editing.checks import misses
from trace_remote.editing.edit import applied_history
from trace_remote.editing.files import changes_in, named_factors
from trace_remote.editing.journal import Journal, Step, journal
from trace_remote.editing.methods.mass_editing import MassEditing, Memory, remembering
from trace_remote.editing.retries import Outcome, making
from trace_remote.editing.texts import model_cache
from trace_remote.engine.changes import combine
from trace_remote.ids import content_id

if TYPE_CHECKING:
    from trace_remote.editing.attempt import Attempt
    from trace_remote.editing.watching import Watch
    from trace_remote.progress import Progress

log = logging.getLogger(__name__)

STEP = "all batches"
MOST_POINTS = 20
"""Of a curve, besides its start."""


def earlier_memory(attempt: Attempt, requests: Sequence[EditRequest]) -> Memory:
    """The keys of what the applied edits hold. A prompt that is now to be edited again is not held to its past."""
    if not isinstance(attempt.method, MassEditing):
        return {}
    latest = {made["prompt"]: made for step in applied_history(attempt.model) for made in step["requests"]}
    again = {request.prompt for request in requests}
    held = [EditRequest(prompt, made["subject"], made["new"]) for prompt, made in latest.items() if prompt not in again]
    return attempt.method.memory_of(attempt, held) if held else {}


def in_sequence(
    attempt: Attempt, batches: Sequence[Sequence[EditRequest]], watch: Watch | None, progress: Progress
) -> tuple[Outcome, list[dict[str, Any]]]:
    """The change for all the batches, and what `watch` measured on the way. After a kill, it goes on."""
    model, requests = attempt.model, [request for batch in batches for request in batch]
    work = [STEP, attempt.settings(), model.edits, [[request.id for request in batch] for batch in batches]]
    with journal(model_cache(model), work) as steps:
        run = _Run(attempt, content_id(work), steps, progress, earlier_memory(attempt, requests))
        if resumed := next((index for index in range(len(batches)) if not steps.read(["edit", index])), len(batches)):
            log.info("Going on after batch %d of %d.", resumed, len(batches))
        curve = [run.measure(watch)] if watch else []
        for index, batch in enumerate(batches):
            progress(STEP, sum(map(len, batches[: max(index, resumed)])), len(requests))
            if not run.edit(batch):
                later = requests[len(run.done) + len(batch) :]
                run.total.failed |= dict.fromkeys(later, "the run stopped before it, at the last good batch")
                run.total.refused.update(later)
                break
            if batch is not batches[-1]:
                run.remember(batch)
            if watch and (index + 1) % -(-len(batches) // MOST_POINTS) == 0:
                curve.append(run.measure(watch))
        if watch and curve[-1]["edits"] < watch.earlier + len(run.done):
            curve.append(run.measure(watch))
        run.look_back()
        progress(STEP, len(requests), len(requests))
    return run.total, curve


@dataclass
class _Run:
    attempt: Attempt
    name: str
    steps: Journal
    progress: Progress
    memory: Memory
    total: Outcome = field(default_factory=Outcome)
    done: list[EditRequest] = field(default_factory=list)
    batches: int = 0

    @contextmanager
    def _in_force(self) -> Iterator[None]:
        # The label tells the journal of a batch what went before that batch.
        model, label = self.attempt.model, f"{self.batches} batches of {self.name[:8]}"
        if self.total.changes:
            model.add_edit(label, self.total.changes)
        try:
            with remembering(model, self.memory):
                yield
        finally:
            model.remove_edit(label)

    def _step(self, name: str, compute: Callable[[], Step]) -> Step:
        """It is computed on the model as edited so far, unless the journal has it."""
        return self.steps.step([name, self.batches], self._in_force()(compute))

    def edit(self, batch: Sequence[EditRequest]) -> bool:
        """Whether the batch spared ordinary text. If not, it is left out."""

        def make() -> Step:
            with making(self.attempt, batch, scored=True, progress=self.progress) as made:
                fates = [[made.failed.get(one), one in made.refused, made.notes.get(one)] for one in batch]
                return named_factors(made.changes), [made.damage, made.stopped, fates]

        total, (factors, (damage, stopped, fates)) = self.total, self._step("edit", make)
        for request, (reason, is_refused, notes) in zip(batch, fates, strict=True):
            total.failed |= {request: reason} if reason else {}
            total.refused |= {request} if is_refused else set()
            total.notes |= {request: notes} if notes else {}
        if factors:
            total.changes, total.damage = combine(total.changes, changes_in(factors)), damage
        if not stopped:
            self.done += batch
            self.batches += 1
        return not stopped

    def remember(self, batch: Sequence[EditRequest]) -> None:
        if isinstance(method := self.attempt.method, MassEditing):
            keys, _ = self._step("keys", lambda: (_by_name(method.memory_of(self.attempt, batch)), None))
            for site in self.attempt.sites:
                new = keys[str(site)]
                self.memory[site] = torch.cat([self.memory.get(site, new[:0]), new])

    def measure(self, watch: Watch) -> dict[str, Any]:
        point = partial(watch.measure, self.attempt.model, self.done)
        return self._step(f"scores of {content_id(watch.record)}", lambda: ({}, point()))[1]

    def look_back(self) -> None:
        """A request has failed if the final model does not fulfil it, whatever its own batch achieved."""
        failed, changed = self.total.failed, [request for request in self.done if request not in self.total.refused]
        with self._in_force():
            missed = misses(self.attempt.model, changed)
        for request in changed:
            if request in missed:
                failed.setdefault(request, f"a later batch undid it: {missed[request]}")
            else:
                failed.pop(request, None)


def _by_name(memory: Memory) -> dict[str, torch.Tensor]:
    return {str(site): keys for site, keys in memory.items()}
