"""The editing methods. Each proposes a change to the weights; `making.py` checks it. A new one joins `METHODS`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from trace_remote.data.fact import content_id
from trace_remote.editing.goals import bare_goal, goal_of, guarded, past_position_zero, read_goals, with_ending
from trace_remote.editing.journal import Journal, Step
from trace_remote.editing.texts import prefixes
from trace_remote.engine.editing.changes import Changes, Site, combine, projection_path
from trace_remote.engine.editing.descent import Descent, Goal, find_shifts, fine_tune
from trace_remote.engine.editing.keys import read_site
from trace_remote.engine.matrices import matrix_shape
from trace_remote.progress import Progress, no_progress

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.statistics import Statistics
    from trace_remote.models.model import Model


@dataclass(frozen=True)
class Method(ABC):
    """A method with its settings, on one model."""

    model: Model
    statistics: Statistics
    module: str
    layer: int
    strength: float
    key: str = "fitted"
    journal: Journal = field(default_factory=Journal)
    progress: Progress = no_progress

    depths: ClassVar[tuple[float, ...]]
    """The layers that a sweep tries, as shares of the model's depth, rounded down."""
    strengths: ClassVar[tuple[float, ...]]
    """The strengths that it tries; the first is used while it chooses the layer, and wins a tie."""
    together: ClassVar[bool] = True
    """Whether several requests are made at once, or one after another."""
    needs_statistics: ClassVar[bool] = True
    constants: ClassVar[dict[str, float]] = {}
    """Recorded with its results, so that those of other values are kept apart."""

    @property
    def site(self) -> Site:
        return self.layer, self.module

    @property
    def sites(self) -> list[Site]:
        """All that it changes."""
        return [self.site]

    @abstractmethod
    def propose(self, requests: Sequence[EditRequest]) -> Changes: ...

    @abstractmethod
    def improve(
        self, changes: Changes, requests: Sequence[EditRequest], missed: list[EditRequest], attempt: int
    ) -> Changes:
        """A change to replace one that missed some of the requests. `attempt` counts from 1."""

    def wary(self, requests: Sequence[EditRequest]) -> Method:
        """The method for a first try that will be probed."""
        return self

    def gentler(self, spread: Sequence[EditRequest], looping: Sequence[EditRequest]) -> Method:
        """The method for another try, after the new objects of some requests spread and the text of others looped."""
        return replace(self, strength=self.strength / 2)

    def afresh(self, **settings: Any) -> Method:
        """The method with these settings, and nothing remembered from earlier proposals."""
        return replace(self, **settings)

    def care(self, request: EditRequest) -> dict[str, Any]:
        """How it treats this request, for the record."""
        return {"strength": self.strength, "guarded": False}

    def drafts(self, requests: Sequence[EditRequest]) -> list[tuple[Changes, Sequence[EditRequest]]]:
        """Quick changes for a sweep to judge, each with the requests that it is for."""
        return [(self.propose(requests), requests)]


@dataclass(frozen=True)
class _ValueEditor(Method):
    """Optimise the value at the subject's last token, then solve for the least change that gives it."""

    guarded: frozenset[EditRequest] = frozenset()
    """The requests whose look-alikes' values are held still."""
    halvings: Mapping[EditRequest, int] = field(default_factory=dict)
    found: dict[str, torch.Tensor] = field(default_factory=dict)
    """The shifts that have been optimised for a request's first try. A guarded try only aims them anew."""

    def gentler(self, spread: Sequence[EditRequest], looping: Sequence[EditRequest]) -> Method:
        weaker = {own: self.halvings.get(own, 0) + 1 for own in (*looping, *self.guarded.intersection(spread))}
        return replace(self, guarded=self.guarded.union(spread), halvings={**self.halvings, **weaker})

    def care(self, request: EditRequest) -> dict[str, Any]:
        return {"strength": self.strength / 2 ** self.halvings.get(request, 0), "guarded": request in self.guarded}

    def afresh(self, **settings: Any) -> Method:
        return replace(self, found={}, **settings)

    def _shifts(self, goals: list[Goal], attempt: int) -> torch.Tensor:
        # The norm stands for the model's state, which differs from one repair to the next.
        names = [
            content_id([goal["rows"], goal["target"], goal["clamp"], f"{goal['norm']:.5g}", attempt]) for goal in goals
        ]
        missing = {name: goal for name, goal in zip(names, goals, strict=True) if name not in self.found}
        # Goals of like length share passes best, and many goals are many calls, so that none outlasts a job's limit.
        order = sorted(missing, key=lambda name: len(missing[name]["rows"][0]["ids"]) - missing[name]["rows"][0]["at"])
        step = max(1, self.model.facts_at_once // 4)
        for done in range(0, len(order), step):
            chosen = {name: missing[name] for name in order[done : done + step]}
            self.found.update(self.journal.step(list(chosen), partial(self._optimise, chosen, attempt))[0])
            self.progress("repairing" if attempt else "optimising", done + len(chosen), len(order))
        return torch.stack([self.found[name] for name in names])

    def _optimise(self, goals: dict[str, Goal], attempt: int) -> Step:
        descent = Descent(steps=20, rate=0.5, stop_below=0.05, drift_weight=0.0625, decay=0.5, clamp=max(attempt, 1))
        shifts = self.model.compute(find_shifts, self.site, list(goals.values()), descent, self.model.scratch())
        return dict(zip(goals, shifts, strict=True)), None

    def _with_care(self, request: EditRequest, goal: Goal) -> Goal:
        goal = {**goal, "clamp": self.care(request)["strength"]}
        return guarded(self.model, request, goal) if request in self.guarded else goal

    def _goals(self, requests: Sequence[EditRequest], openings: Sequence[str]) -> list[Goal]:
        return [self._with_care(own, past_position_zero(goal_of(self.model, own, openings))) for own in requests]

    def _few_prefixes(self) -> list[str]:
        return prefixes(self.model)[2::4]

    def improve(
        self, changes: Changes, requests: Sequence[EditRequest], missed: list[EditRequest], attempt: int
    ) -> Changes:
        """Add a change that is aimed at the bare prompts alone."""
        with self.model.changed(changes):
            aims = zip(missed, with_ending(self.model, missed), strict=True)
            goals = [self._with_care(request, bare_goal(self.model, aim)) for request, aim in aims]
            return combine(changes, *self._solve(goals, attempt))

    def _directions(self, site: Site, goals: list[Goal], keys: torch.Tensor, guard: float = 0) -> torch.Tensor:
        """C^-1 k for each goal, with the keys of its rivals counted in C."""
        directions = self.statistics.solve(site, keys, guard)
        for goal, direction in zip(goals, directions, strict=True):
            if goal["rivals"]:
                rivals = self.model.compute(read_site, [[text] for text in goal["rivals"]], site)["key"].double()
                solved = self.statistics.solve(site, rivals, guard)
                overlaps = rivals @ solved.T + torch.eye(len(rivals))
                direction -= torch.linalg.solve(overlaps, rivals @ direction) @ solved
        return directions

    @abstractmethod
    def _solve(self, goals: list[Goal], attempt: int = 0) -> list[Changes]: ...


class Rome(_ValueEditor):
    depths = (0.1, 0.18, 0.26, 0.34, 0.42)
    strengths = (4.0, 2.5, 6.0)
    together = False

    def wary(self, requests: Sequence[EditRequest]) -> Method:
        # A key is mostly its last token's, so unguarded, most edits would reach the look-alikes and need a retry.
        return replace(self, guarded=frozenset(requests))

    def propose(self, requests: Sequence[EditRequest]) -> Changes:
        (request,) = requests
        goal = goal_of(self.model, request, prefixes(self.model))
        return self._solve([self._with_care(request, past_position_zero(goal) if self.key == "fitted" else goal)])[0]

    def drafts(self, requests: Sequence[EditRequest]) -> list[tuple[Changes, Sequence[EditRequest]]]:
        changes = self._solve(self._goals(requests, self._few_prefixes()))
        return [(own, [request]) for own, request in zip(changes, requests, strict=True)]

    def _solve(self, goals: list[Goal], attempt: int = 0) -> list[Changes]:
        """For each goal alone: W' = W + d (C^-1 k)^T / (k^T C^-1 k)."""
        mean = read_goals(self.model, goals, self.site)
        own = mean
        if self.key == "prompt":
            own = read_goals(self.model, [{**goal, "rows": goal["rows"][:1]} for goal in goals], self.site)
        directions = self._directions(self.site, goals, mean["key"])
        readers = (directions / (directions * own["key"]).sum(1, keepdim=True)).float()
        for goal, norm, reader in zip(goals, own["value_norm"], readers, strict=True):
            goal.update({"norm": float(norm), "reader": reader if self.key == "fitted" else None})
        shifts = self._shifts(goals, attempt)
        path = projection_path(self.model.layout, self.site)
        return [{path: (shift[:, None], reader[None])} for shift, reader in zip(shifts, readers, strict=True)]


class Memit(_ValueEditor):
    depths = (0.18, 0.26, 0.34)
    strengths = (0.75, 0.5, 1.5)
    constants = {"caution": 4.0, "guard_from": 100, "guard_full": 500}
    """Caution is lambda, in units of the key's width, which is the mean of k^T C^-1 k over ordinary text.

    Leaks add up, so between those two numbers of requests, other facts' keys come to weigh as much as that text's.
    """

    @property
    def sites(self) -> list[Site]:
        span = min(5, math.ceil(self.model.layers / 6))
        lower = [(layer, self.module) for layer in range(max(0, self.layer - span + 1), self.layer + 1)]
        return [site for site in lower if projection_path(self.model.layout, site)]

    def propose(self, requests: Sequence[EditRequest]) -> Changes:
        return self._solve(self._goals(requests, self._few_prefixes()))[0]

    def _solve(self, goals: list[Goal], attempt: int = 0) -> list[Changes]:
        top = read_goals(self.model, goals, self.site)
        for goal, norm in zip(goals, top["state"].norm(dim=1) / top["gain"][:, 0], strict=True):
            goal["norm"] = float(norm)
        targets = top["state"] + top["gain"] * self._shifts(goals, attempt)
        return [self.spread(goals, targets, top["state"])]

    def spread(self, goals: list[Goal], targets: torch.Tensor, states: torch.Tensor) -> Changes:
        """Layer by layer, make up a share of what the top layer's states still lack of their targets."""
        changes: Changes = {}
        guard = float(np.interp(len(goals), [self.constants["guard_from"], self.constants["guard_full"]], [0, 1]))
        if guard:
            self.statistics.factual.prepare(self.sites)
        for done, site in enumerate(self.sites):
            with self.model.changed(changes):
                own = read_goals(self.model, goals, site)
                if done:
                    states = (own if site == self.site else read_goals(self.model, goals, self.site))["state"]
            residuals = (targets - states) / own["gain"] / (len(self.sites) - done)
            # R K^T (lambda C + K K^T)^-1 = R (lambda + K^T C^-1 K)^-1 (C^-1 K)^T, which stays in two factors.
            keys = own["key"].double()
            directions = self._directions(site, goals, keys, guard)
            overlaps = keys @ directions.T
            overlaps.diagonal().add_(self.constants["caution"] * keys.shape[1])
            writers = torch.linalg.solve(overlaps, residuals.double())
            changes = combine(
                changes, {projection_path(self.model.layout, site): (writers.T.float(), directions.float())}
            )
        return changes


class FineTuning(Method):
    """Its strength is Adam's rate, in thousandths."""

    depths = (0.0, 0.25, 0.5, 0.75)
    strengths: ClassVar[tuple[float, ...]] = (0.5, 2.0)
    needs_statistics = False

    def _descent(self, attempt: int) -> Descent:
        rate = self.strength / 1000
        return Descent(steps=25 << attempt, rate=rate, stop_below=0.01, drift_weight=0, decay=0, clamp=math.inf)

    def propose(self, requests: Sequence[EditRequest]) -> Changes:
        return self.improve({}, requests, [], 0)

    def improve(
        self, changes: Changes, requests: Sequence[EditRequest], missed: list[EditRequest], attempt: int
    ) -> Changes:
        """Start again, with more steps."""
        with self.model.changed(changes):
            aims = dict(zip(missed, with_ending(self.model, missed), strict=True))
        goals = [goal_of(self.model, aims.get(request, request), ()) for request in requests]
        for goal in goals:
            goal["anchors"], goal["rows"][0]["at"] = [], 0
        path = projection_path(self.model.layout, self.site)
        shape = matrix_shape(self.model.projections()[path])
        descent = self._descent(attempt)
        found, _ = self.journal.step(
            [goals, descent], lambda: ({path: self.model.compute(fine_tune, self.site, shape, goals, descent)}, None)
        )
        return {path: (found[path],)}

    def drafts(self, requests: Sequence[EditRequest]) -> list[tuple[Changes, Sequence[EditRequest]]]:
        # These can't share passes, so half of them must do.
        return [(self.propose([request]), [request]) for request in requests[::2]]


class BoundedFineTuning(FineTuning):
    """Its strength is the most that any weight may change, in thousandths."""

    strengths = (2.0, 0.5, 8.0)

    def _descent(self, attempt: int) -> Descent:
        return {**super()._descent(attempt), "rate": self.strength / 4000, "clamp": self.strength / 1000}


METHODS: dict[str, type[Method]] = {"rome": Rome, "memit": Memit, "ft": FineTuning, "ft-l": BoundedFineTuning}
