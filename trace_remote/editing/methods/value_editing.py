"""What ROME and MEMIT share: optimise the value at the last subject token, then solve for a change that gives it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from trace_remote.editing.goals import bare_goal, goal_of, guarded, past_position_zero, with_ending
from trace_remote.editing.methods.method import Method, require_amounts
from trace_remote.editing.texts import prefixes
from trace_remote.engine.changes import Changes, Site, combine
from trace_remote.engine.editing.contrast import find_specific_shifts
from trace_remote.engine.editing.descent import Descent, Goal, find_shifts
from trace_remote.engine.editing.keys import read_site
from trace_remote.ids import content_id
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.context import EditContext
    from trace_remote.editing.journal import Step

FEW_PREFIXES = slice(2, None, 4)
RETRY_STEPS = 4
"""A try at half the strength starts from the stronger try's shift, cut down to size, and so needs few steps."""


@dataclass(frozen=True, kw_only=True)
class ValueEditing(Method):
    """Each request has a goal of its own, so a retry can guard or weaken one request and leave the others be."""

    clamp: float | None = None
    steps: int = 20
    rate: float = 0.5
    stop_below: float = 0.05
    stop_after: int = 0
    kl_weight: float = 0.0625
    decay: float = 0.5

    strength_option = "clamp"
    needs_statistics = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("The number of steps", self.steps, 10**5, least=2)
        require_count("stop_after", self.stop_after, 10**5, least=0)
        require_amounts(self, "rate")
        require_amounts(self, "stop_below", "kl_weight", "decay", or_zero=True)

    def improve(
        self, context: EditContext, requests: Sequence[EditRequest], changes: Changes, missed: list[EditRequest], n: int
    ) -> Changes:
        """Add a change that is aimed at the bare prompts alone. See `Method.improve`."""
        with context.model.changed(changes):
            aims = zip(missed, with_ending(context.model, missed), strict=True)
            goals = [self._with_care(context, request, bare_goal(context.model, aim)) for request, aim in aims]
            return combine(changes, *self._solve(context, goals, n))

    @abstractmethod
    def _solve(self, context: EditContext, goals: list[Goal], repair: int = 0) -> list[Changes]: ...

    def _with_care(self, context: EditContext, request: EditRequest, goal: Goal) -> Goal:
        goal = {**goal, "clamp": self.clamp / 2 ** context.halvings.get(request, 0)}
        return guarded(context.model, request, goal) if self._is_guarded(context, request) else goal

    def _is_guarded(self, context: EditContext, request: EditRequest) -> bool:
        return request in context.guarded

    def _quick_goals(self, context: EditContext, requests: Sequence[EditRequest]) -> list[Goal]:
        model, openings = context.model, prefixes(context.model)[FEW_PREFIXES]
        return [
            self._with_care(context, request, past_position_zero(goal_of(model, request, openings)))
            for request in requests
        ]

    def _shifts(self, context: EditContext, goals: list[Goal], repair: int) -> torch.Tensor:
        """(goal, out): what to add to each goal's value."""
        model = context.model
        descent = Descent(
            steps=self.steps, rate=self.rate, stop_below=self.stop_below, stop_after=self.stop_after,
            drift_weight=self.kl_weight, decay=self.decay, clamp=max(repair, 1),
        )  # fmt: skip

        def name_of(goal: Goal, clamp: float) -> str:
            # The norm stands for the model's state, which differs from one repair to the next.
            return content_id([goal["rows"], goal["target"], clamp, f"{goal['norm']:.5g}", repair])

        names = [name_of(goal, goal["clamp"]) for goal in goals]
        missing = {name: goal for name, goal in zip(names, goals, strict=True) if name not in context.shifts}
        stronger = [context.shifts.get(name_of(goal, 2 * goal["clamp"])) for goal in missing.values()]
        if context.halvings and all(shift is not None for shift in stronger):
            descent["steps"] = min(self.steps, 1 + RETRY_STEPS)
            for goal, shift in zip(missing.values(), stronger, strict=True):
                goal["start"] = shift

        def optimise(chosen: list[str]) -> Step:
            group = [missing[name] for name in chosen]
            find = find_specific_shifts if group[0]["mentions"] else find_shifts
            shifts = model.compute(find, self.site, group, descent, model.scratch())
            return dict(zip(chosen, shifts, strict=True)), None

        # Goals of like length share passes best, and many goals are many calls, so that none outlasts a job's limit.
        order = sorted(missing, key=lambda name: len(missing[name]["rows"][0]["ids"]) - missing[name]["rows"][0]["at"])
        step = max(1, model.facts_at_once // 4)
        for done in range(0, len(order), step):
            chosen = order[done : done + step]
            context.shifts.update(context.journal.step(chosen, partial(optimise, chosen))[0])
            context.progress("repairing" if repair else "optimising", done + len(chosen), len(order))
        return torch.stack([context.shifts[name] for name in names])


def directions(
    context: EditContext, site: Site, goals: list[Goal], keys: torch.Tensor, guard: float = 0
) -> torch.Tensor:
    """C^-1 k for each goal, with the keys of its rivals counted in C."""
    found = context.statistics.solve(site, keys, guard)
    for goal, direction in zip(goals, found, strict=True):
        if goal["rivals"]:
            direction[:] = sparing(context, site, goal["rivals"], direction, guard)
    return found


def sparing(
    context: EditContext, site: Site, texts: list[list[int]], direction: torch.Tensor, guard: float
) -> torch.Tensor:
    """What `direction`, which is C^-1 k, becomes when the keys at these texts' last tokens are counted in C."""
    rivals = context.model.compute(read_site, [[text] for text in texts], site)["key"].double()
    solved = context.statistics.solve(site, rivals, guard)
    overlaps = rivals @ solved.T + torch.eye(len(rivals))
    return direction - torch.linalg.solve(overlaps, rivals @ direction) @ solved
