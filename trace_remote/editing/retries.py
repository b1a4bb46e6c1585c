"""From requests to a change that has been checked: propose, check, try again more gently, refuse."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from trace_remote.editing.checks import MOST_DAMAGE, damage, misses
from trace_remote.editing.files import changes_in, named_factors
from trace_remote.editing.harm import Prober
from trace_remote.editing.journal import Journal, Step, journal
from trace_remote.editing.texts import model_cache
from trace_remote.engine.changes import Changes, combine
from trace_remote.progress import Progress, no_progress

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.attempt import Attempt
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)

REPAIRS = 2
GENTLER_TRIES = 2
STEP = "editing"


@dataclass
class Outcome:
    changes: Changes = field(default_factory=dict)
    failed: dict[EditRequest, str] = field(default_factory=dict)
    """The requests that the changed model does not fulfil, each with the reason."""
    refused: set[EditRequest] = field(default_factory=set)
    """Those of them for which nothing was changed."""
    damage: float = 1.0
    """Perplexity with the change, over that of the unedited model."""
    stopped: bool = False
    """Whether it was given up because of damage."""
    notes: dict[EditRequest, dict[str, Any]] = field(default_factory=dict)
    """For each request, its last try: the `strength`, whether it was `guarded`, its `repairs` and its `probes`."""


@contextmanager
def making(attempt: Attempt, requests: Sequence[EditRequest], scored: bool, progress: Progress) -> Iterator[Outcome]:
    """A change to the model as it is now, which is left so. If it will be `scored`, no neighbour is looked at.

    Its finished steps are kept until the caller is done with it.
    """
    model = attempt.model
    work = [attempt.settings(), scored, model.edits, [request.id for request in requests]]

    def checked(attempt: Attempt, group: Sequence[EditRequest]) -> Outcome:
        attempt = attempt.afresh()
        if not attempt.check:
            return _judge(attempt, attempt.propose(group), group)
        if not attempt.probe:
            return _effective(attempt, group)[1]
        return _harmless(attempt.wary(group), group, Prober(model, group, requests, not scored))

    with journal(model_cache(model), work) if len(requests) > 1 else nullcontext(Journal()) as steps:
        if attempt.method.together or len(requests) == 1:
            progress(STEP, 0, len(requests))
            outcome = checked(
                replace(attempt, journal=steps, progress=progress if requests[1:] else no_progress), requests
            )
        else:
            outcome = _one_by_one(model, steps, requests, partial(checked, attempt), progress)
        progress(STEP, len(requests), len(requests))
        yield outcome


def _one_by_one(
    model: Model, steps: Journal, requests: Sequence[EditRequest], checked: Callable[..., Outcome], progress: Progress
) -> Outcome:
    total, changed_for = Outcome(), set()

    def step(request: EditRequest) -> Step:
        with model.changed(total.changes):
            made = checked([request])
        return named_factors(made.changes), [made.failed.get(request), made.damage, made.stopped, made.notes[request]]

    pending = (index for index, request in enumerate(requests) if not steps.read(request.id))
    resumed = next(pending, len(requests))
    if resumed:
        log.info("Going on from request %d of %d.", resumed + 1, len(requests))
    for index, request in enumerate(requests):
        if index >= resumed:
            progress(STEP, index, len(requests))
        factors, (reason, harm, stopped, total.notes[request]) = steps.step(request.id, partial(step, request))
        total.failed |= {request: reason} if reason else {}
        if stopped:
            total.failed |= dict.fromkeys(requests[index + 1 :], "the run stopped before it, at the last good edit")
            break
        if factors:
            total.changes, total.damage = combine(total.changes, changes_in(factors)), harm
            changed_for.add(request)
    total.refused = set(total.failed) - changed_for
    if made := [request for request in requests if request not in total.failed]:
        with model.changed(total.changes):
            undone = misses(model, made)
        total.failed |= {request: f"a later edit undid it: {reason}" for request, reason in undone.items()}
    return total


def _judge(attempt: Attempt, changes: Changes, requests: Sequence[EditRequest]) -> Outcome:
    # Judged on the model itself, so after any rounding of the weights.
    with attempt.model.changed(changes):
        outcome = Outcome(changes, misses(attempt.model, requests), damage=damage(attempt.model))
    outcome.notes = {request: {**attempt.care(request), "repairs": 0, "probes": []} for request in requests}
    return outcome


def _harmless(attempt: Attempt, requests: Sequence[EditRequest], prober: Prober) -> Outcome:
    """Requests that still do harm after the gentler tries are left out, and the others are made without them."""
    reasons: dict[EditRequest, list[str]] = {request: [] for request in requests}
    notes: dict[EditRequest, dict[str, Any]] = {}
    left, outcome, tries = list(requests), Outcome(), GENTLER_TRIES if attempt.strength else 0
    while left:
        attempt, outcome = _effective(attempt, left)
        harms = prober.harms(outcome.changes, left) if outcome.changes else {}
        for request, note in outcome.notes.items():
            # A try that changed nothing keeps the probes of the one before.
            shown = harms[request].probes if harms else notes.get(request, note)["probes"]
            notes[request] = note | {"probes": shown}
        harmful = {request: harm for request, harm in harms.items() if harm.reason}
        if not harmful:
            break
        for request, harm in harmful.items():
            reasons[request].append(harm.reason)
        left, outcome = [request for request in left if len(reasons[request]) <= tries], Outcome()
        if again := [request for request in left if request in harmful]:
            spread = [request for request in again if harmful[request].has_spread]
            attempt = attempt.gentler(spread, [request for request in again if request not in spread])
        if len(requests) > 1:
            log.info("%d requests would spread or loop: trying again more gently, or without them.", len(harmful))
    dropped = {request: reasons[request][-1] for request in requests if request not in left}
    missed = {
        request: f"{reasons[request][-1]}; and made more gently, {reason}" if reasons[request] else reason
        for request, reason in outcome.failed.items()
    }
    return replace(outcome, failed=dropped | missed, refused=outcome.refused.union(dropped), notes=notes)


def _effective(attempt: Attempt, requests: Sequence[EditRequest]) -> tuple[Attempt, Outcome]:
    """A change that gives the new objects and spares ordinary text, and the attempt that made it."""
    best = _judge(attempt, attempt.propose(requests), requests)
    if best.damage > MOST_DAMAGE and attempt.strength:
        attempt = attempt.at(attempt.strength / 2)
        best = _judge(attempt, attempt.propose(requests), requests)
    if best.damage > MOST_DAMAGE:
        reason = f"perplexity on neutral text would be {best.damage:.3g} times the unedited model's"
        return attempt, Outcome({}, dict.fromkeys(requests, reason), set(requests), stopped=True, notes=best.notes)
    latest = best
    for repair in range(1, REPAIRS + 1):
        missed, before = list(latest.failed), latest.notes
        if not (missed and (repaired := attempt.method.improve(attempt, requests, latest.changes, missed, repair))):
            break
        latest = _judge(attempt, attempt.plain(repaired), requests)
        for request, note in latest.notes.items():
            note["repairs"] = before[request]["repairs"] + (request in missed)
        if latest.damage > MOST_DAMAGE:
            break
        best = min(best, latest, key=lambda outcome: len(outcome.failed))
    if len(best.failed) == len(requests):
        return attempt, Outcome(failed=best.failed, refused=set(requests), notes=best.notes)
    return attempt, best
