"""MEMIT: many requests at once, shared out over a few layers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.editing.methods.mass_editing import Inverse, MassEditing
from trace_remote.editing.methods.method import require_amounts
from trace_remote.engine.matrices import matrix_shape
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.editing.context import EditContext
    from trace_remote.engine.changes import Site


@dataclass(frozen=True, kw_only=True)
class Memit(MassEditing):
    """Mass editing (Meng et al., 2023): all the requests at once, in a sixth of the layers and five at most.

    It has a memory: it spares the keys of earlier batches, and of the requests of any edits that are applied.

    Args:
        module: Whose output matrices are changed: "mlp" or "attn".
        layer: The last of the layers to edit, from 0. By default a sweep chooses it.
        clamp: The most that the subject's hidden state may move, as a multiple of its norm. This is MEMIT's
            `strength`. By default a sweep chooses it.
        steps: The most steps of Adam for a value. As in the authors' code, the last one changes nothing.
        rate: Adam's learning rate.
        stop_below: The loss at which the optimisation of a value stops early.
        stop_after: Also stop at this many steps on which the new object is the top token behind every prefix.
            Gupta et al. (2025) use 4. With 0, only the loss stops the optimisation early.
        kl_weight: The weight in the loss of the KL divergence on "{subject} is a".
        decay: The weight in the loss of the shift's norm, over the square of the norm that `clamp` refers to.
        caution: The paper's lambda, in units of the key's width, which is the mean of k^T C^-1 k over ordinary text.
        guard_from: Leaks add up, so above this many requests, earlier ones included, other facts' keys join C.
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

    def _resistance(self, context: EditContext, site: Site, count: int) -> tuple[Inverse, float]:
        guard = float(np.interp(count, [self.guard_from, self.guard_full], [0, 1]))
        if guard:
            context.statistics.factual.prepare(self.sites(context))
        width = matrix_shape(context.model.projections()[context.matrix_name(site)])[1]
        return partial(context.statistics.solve, site, guard=guard), self.caution * width
