"""What MEMIT and AlphaEdit share: many requests at once, shared out over a few layers, sparing the earlier edits."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from trace_remote.editing.goals import read_goals
from trace_remote.editing.methods.value_editing import ValueEditing, directions
from trace_remote.engine.changes import Changes, Site, combine

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.context import EditContext
    from trace_remote.engine.editing.descent import Goal
    from trace_remote.models.model import Model

type Memory = dict[Site, torch.Tensor]
"""The keys (request, in) of the requests that were edited in earlier."""
type Inverse = Callable[[torch.Tensor], torch.Tensor]
"""From keys (key, in) to their products with a symmetric matrix, such as C^-1, in float64."""

MOST_STRETCH = 10.0
"""A key that its guards all but span is not edited at any price."""
_MEMORIES: WeakKeyDictionary[Model, Memory] = WeakKeyDictionary()


@contextmanager
def remembering(model: Model, memory: Memory) -> Iterator[None]:
    """For a while, have edits of this model spare these keys."""
    with model.steady():
        before, _MEMORIES[model] = _MEMORIES.get(model, {}), memory
        try:
            yield
        finally:
            _MEMORIES[model] = before


@dataclass(frozen=True, kw_only=True)
class MassEditing(ValueEditing):
    """The change to each matrix is R K^T (lambda A + M + K K^T)^-1. A method chooses A and lambda.

    K has the requests' keys, R the wanted changes of output, and M is the sum of k k^T over the earlier keys.
    """

    depths = (0.18, 0.26, 0.34)

    @abstractmethod
    def _resistance(self, context: EditContext, site: Site, count: int) -> tuple[Inverse, float]:
        """The product with A^-1, and lambda, for a model that will hold `count` edits."""

    def sites(self, context: EditContext) -> list[Site]:
        """List the layers that end at `layer`. See `Method.sites`."""
        span, last = min(5, math.ceil(context.model.layers / 6)), self.site[0]
        lower = [(layer, self.module) for layer in range(max(0, last - span + 1), last + 1)]
        return [site for site in lower if context.matrix_name(site)]

    def propose(self, context: EditContext, requests: Sequence[EditRequest]) -> Changes:
        """Edit in all the requests. See `Method.propose`."""
        return self._solve(context, self._quick_goals(context, requests))[0]

    def memory_of(self, context: EditContext, requests: Sequence[EditRequest]) -> Memory:
        """Read the keys of requests that the model holds, for later edits to spare.

        :meta private:
        """
        goals = self._quick_goals(context, requests)
        return {site: read_goals(context.model, goals, site)["key"] for site in self.sites(context)}

    def _solve(self, context: EditContext, goals: list[Goal], repair: int = 0) -> list[Changes]:
        model, sites = context.model, self.sites(context)
        top = read_goals(model, goals, self.site)
        for goal, norm in zip(goals, top["state"].norm(dim=1) / top["gain"][:, 0], strict=True):
            goal["norm"] = float(norm)
        targets = top["state"] + top["gain"] * self._shifts(context, goals, repair)
        changes: Changes = {}
        # Each layer makes up a share of what the top layer's states still lack of their targets.
        for done, site in enumerate(sites):
            with model.changed(changes):
                here = read_goals(model, goals, site)
                if done:
                    top = here if site == self.site else read_goals(model, goals, self.site)
            residuals = (targets - top["state"]) / here["gain"] / (len(sites) - done)
            change = self._change(context, site, goals, here["key"].double(), residuals.double())
            changes = combine(changes, {context.matrix_name(site): change})
        return [changes]

    def _change(
        self, context: EditContext, site: Site, goals: list[Goal], keys: torch.Tensor, residuals: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # With B = A + M / lambda, it is R (lambda + K^T B^-1 K)^-1 (B^-1 K)^T, which stays in two factors.
        earlier = _MEMORIES.get(context.model, {}).get(site, keys[:0])
        inverse, weight = self._resistance(context, site, len(earlier) + len(goals))
        statistics: Any = _WithMemory(inverse, weight, earlier.double())
        solved = directions(replace(context, statistics=statistics), site, goals, keys)
        if context.guarded:
            # Guards shorten a direction, and lambda would then swallow most of the subject's own change.
            whole = (keys * statistics.solve(site, keys)).sum(1)
            solved *= (whole / (keys * solved).sum(1)).clamp(max=MOST_STRETCH)[:, None]
        overlaps = keys @ solved.T
        overlaps.diagonal().add_(weight)
        return torch.linalg.solve(overlaps, residuals).T.float(), solved.float()


class _WithMemory:
    """Stands in for one site's `Statistics`, with A + M / lambda in the place of C, by Woodbury's identity."""

    def __init__(self, inverse: Inverse, weight: float, earlier: torch.Tensor) -> None:
        if len(earlier) > earlier.shape[1]:
            earlier = torch.linalg.qr(earlier, mode="r").R  # fewer rows, with the same M
        solved = inverse(earlier)
        overlaps = earlier @ solved.T
        overlaps.diagonal().add_(weight)
        self._inverse, self._earlier, self._corrections = inverse, earlier, torch.linalg.solve(overlaps, solved)

    def solve(self, site: Site, keys: torch.Tensor, guard: float = 0) -> torch.Tensor:
        solved = self._inverse(keys)
        return solved - solved @ self._earlier.T @ self._corrections
