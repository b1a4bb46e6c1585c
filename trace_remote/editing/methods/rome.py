"""ROME: a change of rank one to one matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trace_remote.editing.contrasts import with_contrasts
from trace_remote.editing.goals import goal_of, past_position_zero, read_goals
from trace_remote.editing.methods.value_editing import ValueEditing, directions
from trace_remote.editing.texts import prefixes
from trace_remote.validation import require_choice

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.context import EditContext
    from trace_remote.engine.changes import Changes
    from trace_remote.engine.editing.descent import Goal

PUBLISHED = ("mean", "prompt")
KEYS = ("specific", "fitted", *PUBLISHED)
HEADROOM = 1.5
"""A shift that must also spare the mentions needs this much more room than one that is only fitted."""
FACTUAL_WEIGHT = 1.0
"""Of the keys of bundled names and facts in C, beside those of ordinary text."""


@dataclass(frozen=True, kw_only=True)
class Rome(ValueEditing):
    """Rank-one model editing (Meng et al., 2022). Several requests are made one after another.

    Args:
        module: Whose output matrix is changed: "mlp" or "attn".
        layer: The layer to edit, from 0. By default a sweep chooses it.
        clamp: The most that the subject's value may move, as a multiple of its norm. This is ROME's `strength`.
            By default a sweep chooses it.
        steps: The most steps of the descent for a value. As in the authors' code, the last one changes nothing.
        rate: Adam's learning rate. With key="specific", the first step's length as a share of the most allowed.
        stop_below: The loss at which the optimisation of a value stops early.
        stop_after: Also stop at this many steps on which the new object is the top token behind every prefix.
            Gupta et al. (2025) use 4. With 0, only the loss stops the optimisation early.
        kl_weight: The weight in the loss of the KL divergence on "{subject} is a".
        decay: The weight in the loss of the shift's norm, over the square of the norm that `clamp` refers to.
        key: The variant. "prompt" is the authors' code and "mean" is their paper: report those as ROME. "fitted" uses
            the paper's formula, but optimises the value under the very change that the edit will make. "specific",
            an experiment, also tries to hold still the answers about other subjects after a mention of this one.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
        >>> edit = tr.edit(model, request, method=tr.Rome(layer=1, clamp=4), tokens=4000)
        >>> list(edit.changes)
        ['transformer.h.1.mlp.c_proj']
    """

    key: str = "fitted"

    depths = (0.1, 0.18, 0.26, 0.34, 0.42)
    together = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("The key", self.key, KEYS)

    @property
    def strengths(self) -> tuple[float, ...]:  # type: ignore[override]
        """See `Method`."""
        return tuple(strength * (HEADROOM if self.key == "specific" else 1) for strength in (4.0, 2.5, 6.0))

    def propose(self, context: EditContext, requests: Sequence[EditRequest]) -> Changes:
        """Edit in one request. See `Method.propose`."""
        (request,), model = requests, context.model
        goal = goal_of(model, request, prefixes(model))
        goal = goal if self.key in PUBLISHED else past_position_zero(goal)
        if self.key == "specific":
            goal = with_contrasts(model, request, goal, prefixes(model))
        return self._solve(context, [self._with_care(context, request, goal)])[0]

    def drafts(
        self, context: EditContext, requests: Sequence[EditRequest]
    ) -> list[tuple[Changes, Sequence[EditRequest]]]:
        """Optimise all the requests in shared passes, with few prefixes and no contrasts. See `Method.drafts`."""
        if self.key == "specific" and self.clamp:
            return replace(self, key="fitted", clamp=self.clamp / HEADROOM).drafts(context, requests)
        changes = self._solve(context, self._quick_goals(context, requests))
        return [(change, [request]) for change, request in zip(changes, requests, strict=True)]

    def _is_guarded(self, context: EditContext, request: EditRequest) -> bool:
        return self.key == "specific" or super()._is_guarded(context, request)

    def _solve(self, context: EditContext, goals: list[Goal], repair: int = 0) -> list[Changes]:
        """For each goal alone: W' = W + d (C^-1 k)^T / (k^T C^-1 k)."""
        divisor = mean = read_goals(context.model, goals, self.site)
        if self.key == "prompt":
            divisor = read_goals(context.model, [{**goal, "rows": goal["rows"][:1]} for goal in goals], self.site)
        solved = directions(context, self.site, goals, mean["key"], FACTUAL_WEIGHT * (self.key == "specific"))
        readers = (solved / (solved * divisor["key"]).sum(1, keepdim=True)).float()
        for goal, norm, reader in zip(goals, divisor["value_norm"], readers, strict=True):
            goal.update({"norm": float(norm), "reader": None if self.key in PUBLISHED else reader})
        shifts, matrix = self._shifts(context, goals, repair), context.matrix_name(self.site)
        return [{matrix: (shift[:, None], reader[None])} for shift, reader in zip(shifts, readers, strict=True)]
