"""MEMIT: many requests at once, shared out over a few layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trace_remote.editing.goals import read_goals
from trace_remote.editing.methods.method import require_amounts
from trace_remote.editing.methods.value_editing import ValueEditing, directions
from trace_remote.engine.changes import Changes, Site, combine
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.context import EditContext
    from trace_remote.engine.editing.descent import Goal

MOST_STRETCH = 10.0
"""A key that its guards all but span is not edited at any price."""


@dataclass(frozen=True, kw_only=True)
class Memit(ValueEditing):
    """Mass editing (Meng et al., 2023): all the requests at once, in a sixth of the layers and five at most.

    Args:
        module: Whose output matrices are changed: "mlp" or "attn".
        layer: The last of the layers to edit, from 0. By default a sweep chooses it.
        clamp: The most that the subject's hidden state may move, as a multiple of its norm. This is MEMIT's
            `strength`. By default a sweep chooses it.
        steps: The most steps of Adam for a value. As in the authors' code, the last one changes nothing.
        rate: Adam's learning rate.
        stop_below: The loss at which the optimisation of a value stops early.
        kl_weight: The weight in the loss of the KL divergence on "{subject} is a".
        decay: The weight in the loss of the shift's norm, over the square of the norm that `clamp` refers to.
        caution: The paper's lambda, in units of the key's width, which is the mean of k^T C^-1 k over ordinary text.
        guard_from: Leaks add up, so above this many requests the keys of other facts are added to C.
        guard_full: The number of requests at which those keys weigh as much in C as ordinary text does.

    Examples:
        >>> requests = tr.read_edits("builtin")[:2]
        >>> edit = tr.edit(model, requests, method=tr.Memit(layer=1, clamp=1.5), tokens=4000, check=False)
        >>> len(edit.requests), edit.history[0]["edited_layers"]
        (2, [1])
    """

    caution: float = 4.0
    guard_from: int = 100
    guard_full: int = 500

    depths = (0.18, 0.26, 0.34)
    strengths = (0.75, 0.5, 1.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_amounts(self, "caution")
        require_count("guard_from", self.guard_from, 10**9, least=0)
        require_count("guard_full", self.guard_full, 10**10, least=self.guard_from + 1)

    def settings(self) -> dict[str, Any]:
        """Give `caution` and the guard's range even at their defaults. See `Method.settings`."""
        guard = {"guard_from": self.guard_from, "guard_full": self.guard_full}
        return super().settings() | {"caution": float(self.caution), **guard}

    def sites(self, context: EditContext) -> list[Site]:
        """List the layers that end at `layer`. See `Method.sites`."""
        span, last = min(5, math.ceil(context.model.layers / 6)), self.site[0]
        lower = [(layer, self.module) for layer in range(max(0, last - span + 1), last + 1)]
        return [site for site in lower if context.matrix_name(site)]

    def propose(self, context: EditContext, requests: Sequence[EditRequest]) -> Changes:
        """Edit in all the requests. See `Method.propose`."""
        return self._solve(context, self._quick_goals(context, requests))[0]

    def _solve(self, context: EditContext, goals: list[Goal], repair: int = 0) -> list[Changes]:
        model, sites = context.model, self.sites(context)
        top = read_goals(model, goals, self.site)
        for goal, norm in zip(goals, top["state"].norm(dim=1) / top["gain"][:, 0], strict=True):
            goal["norm"] = float(norm)
        targets = top["state"] + top["gain"] * self._shifts(context, goals, repair)
        guard = float(np.interp(len(goals), [self.guard_from, self.guard_full], [0, 1]))
        if guard:
            context.statistics.factual.prepare(sites)
        changes: Changes = {}
        # Each layer makes up a share of what the top layer's states still lack of their targets.
        for done, site in enumerate(sites):
            with model.changed(changes):
                here = read_goals(model, goals, site)
                if done:
                    top = here if site == self.site else read_goals(model, goals, self.site)
            residuals = (targets - top["state"]) / here["gain"] / (len(sites) - done)
            # R K^T (lambda C + K K^T)^-1 = R (lambda + K^T C^-1 K)^-1 (C^-1 K)^T, which stays in two factors.
            keys = here["key"].double()
            solved = directions(context, site, goals, keys, guard)
            if context.guarded:
                # Guards shorten a direction, and lambda would then swallow most of the subject's own change.
                whole = (keys * context.statistics.solve(site, keys, guard)).sum(1)
                solved *= (whole / (keys * solved).sum(1)).clamp(max=MOST_STRETCH)[:, None]
            overlaps = keys @ solved.T
            overlaps.diagonal().add_(self.caution * keys.shape[1])
            writers = torch.linalg.solve(overlaps, residuals.double())
            changes = combine(changes, {context.matrix_name(site): (writers.T.float(), solved.float())})
        return [changes]
