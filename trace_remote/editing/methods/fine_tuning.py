"""FT: gradient descent on one whole matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from trace_remote.editing.goals import goal_of, with_ending
from trace_remote.editing.methods.method import Method, require_amounts
from trace_remote.engine.editing.descent import Descent, fine_tune
from trace_remote.engine.matrices import matrix_shape
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.context import EditContext
    from trace_remote.engine.changes import Changes


@dataclass(frozen=True, kw_only=True)
class FineTuning(Method):
    """Fine-tuning of one matrix by Adam, on the requests' bare prompts. Its name is "ft".

    Args:
        module: Whose output matrix is changed: "mlp" or "attn".
        layer: The layer to edit, from 0. By default a sweep chooses it.
        rate: Adam's learning rate. By default a sweep chooses it. FT's `strength` is this rate in thousandths, so
            `strength=0.5` is `rate=5e-4`.
        steps: The most steps of Adam. Each repair starts again with twice as many.
        stop_below: The loss below which every request must be for the descent to stop early.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
        >>> edit = tr.edit(model, request, method=tr.FineTuning(layer=3, rate=5e-4, steps=5), check=False)
        >>> edit.history[0]["strength"], edit.history[0]["steps"]
        (0.5, 5)
    """

    rate: float | None = None
    steps: int = 25
    stop_below: float = 0.01

    name = "ft"
    strength_option = "rate"
    depths = (0.0, 0.25, 0.5, 0.75)
    strengths: ClassVar[tuple[float, ...]] = (0.5, 2.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("The number of steps", self.steps, 10**5)
        require_amounts(self, "rate", or_none=True)
        require_amounts(self, "stop_below", or_zero=True)

    def get_strength(self) -> float | None:
        """Give the strength, in thousandths. See `Method.get_strength`."""
        value = super().get_strength()
        return None if value is None else float(f"{1000 * value:.15g}")  # 0.7, and not 0.6999999999999998

    def with_strength(self, strength: float) -> Method:
        """Set the strength, in thousandths. See `Method.with_strength`."""
        return super().with_strength(strength / 1000)

    def propose(self, context: EditContext, requests: Sequence[EditRequest]) -> Changes:
        """Train on all the requests. See `Method.propose`."""
        return self.improve(context, requests, {}, [], 0)

    def improve(
        self, context: EditContext, requests: Sequence[EditRequest], changes: Changes, missed: list[EditRequest], n: int
    ) -> Changes:
        """Start again, with more steps. See `Method.improve`."""
        model, matrix = context.model, context.matrix_name(self.site)
        with model.changed(changes):
            aims = dict(zip(missed, with_ending(model, missed), strict=True))
        goals = [goal_of(model, aims.get(request, request), ()) for request in requests]
        for goal in goals:
            goal["anchors"], goal["rows"][0]["at"] = [], 0
        shape, (rate, bound) = matrix_shape(model.projections()[matrix]), self._rate_and_bound()
        descent = Descent(
            steps=self.steps << n, rate=rate, stop_below=self.stop_below, drift_weight=0, decay=0, clamp=bound
        )
        found, _ = context.journal.step(
            [goals, descent], lambda: ({matrix: model.compute(fine_tune, self.site, shape, goals, descent)}, None)
        )
        return {matrix: (found[matrix],)}

    def drafts(
        self, context: EditContext, requests: Sequence[EditRequest]
    ) -> list[tuple[Changes, Sequence[EditRequest]]]:
        """Train on every other request, each alone, since they can't share passes. See `Method.drafts`."""
        return [(self.propose(context, [request]), [request]) for request in requests[::2]]

    def _rate_and_bound(self) -> tuple[float, float]:
        assert self.rate is not None
        return self.rate, math.inf
