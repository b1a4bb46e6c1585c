"""From requests to a change that has been checked: propose, check, try again, refuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from trace_remote.editing.checks import MOST_DAMAGE, damage, misses
from trace_remote.engine.changes import Changes, combine

if TYPE_CHECKING:
    from trace_remote.editing.methods import Method
    from trace_remote.facts.request import EditRequest

RETRIES = 2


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


def make(
    method: Method, requests: Sequence[EditRequest], check: bool, progress: Callable[[int], None] = lambda done: None
) -> Outcome:
    """A change to the model as it is now, which is left so."""
    if method.together or len(requests) == 1:
        outcome = _checked(method, requests, check)
        progress(len(requests))
        return outcome
    total, changed_for = Outcome(), set()
    for index, request in enumerate(requests):
        with method.model.changed(total.changes):
            outcome = _checked(method, [request], check)
        total.failed |= outcome.failed
        if outcome.stopped:
            total.failed |= dict.fromkeys(requests[index + 1 :], "the run stopped before it, at the last good edit")
            break
        if outcome.changes:
            total.changes, total.damage = combine(total.changes, outcome.changes), outcome.damage
            changed_for.add(request)
        progress(index + 1)
    total.refused = set(total.failed) - changed_for
    if made := [request for request in requests if request not in total.failed]:
        with method.model.changed(total.changes):
            undone = misses(method.model, made)
        total.failed |= {request: f"a later edit undid it: {reason}" for request, reason in undone.items()}
    return total


def _judge(method: Method, changes: Changes, requests: Sequence[EditRequest]) -> Outcome:
    # Judged on the model itself, so after any rounding of the weights.
    with method.model.changed(changes):
        return Outcome(changes, misses(method.model, requests), damage=damage(method.model))


def _checked(method: Method, requests: Sequence[EditRequest], check: bool) -> Outcome:
    best = _judge(method, method.propose(requests), requests)
    if not check:
        return best
    if best.damage > MOST_DAMAGE:
        method = replace(method, strength=method.strength / 2)
        best = _judge(method, method.propose(requests), requests)
    if best.damage > MOST_DAMAGE:
        reason = f"perplexity on neutral text would be {best.damage:.3g} times the unedited model's"
        return Outcome(failed=dict.fromkeys(requests, reason), refused=set(requests), stopped=True)
    latest = best
    for attempt in range(1, RETRIES + 1):
        if not latest.failed:
            break
        latest = _judge(method, method.improve(latest.changes, requests, list(latest.failed), attempt), requests)
        if latest.damage > MOST_DAMAGE:
            break
        best = min(best, latest, key=lambda outcome: len(outcome.failed))
    return best if len(best.failed) < len(requests) else Outcome(failed=best.failed, refused=set(requests))
