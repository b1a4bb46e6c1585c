"""What an editing method has to work with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from trace_remote.editing.goals import goal_of, read_goals
from trace_remote.editing.journal import Journal
from trace_remote.engine.changes import Site, projection_path
from trace_remote.progress import Progress, no_progress

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.statistics import Statistics
    from trace_remote.models.model import Model


@dataclass(frozen=True, kw_only=True)
class EditContext:
    """The model that a `Method` edits, and ways to read that model. A method is handed one; you never make one.

    A site is a pair such as `(3, "mlp")`: a layer, and the module there whose output matrix is meant.

    Attributes:
        model: The model, with any earlier edits in force.
        statistics: `statistics.solve(site, keys)` gives C^-1 k for each row k of `keys`, in float64.
        journal: Keeps the finished steps of a long edit, so that the edit resumes.
        progress: Call it with the name of a step, how many of its items are done, and how many there are.
        guarded: For ROME and MEMIT, the requests whose look-alikes must be held still.
        halvings: For ROME and MEMIT, how often each request's strength has been halved.
        shifts: For ROME and MEMIT, the values that earlier tries have optimised. A guarded try only aims them anew.

    Examples:
        >>> context = tr.Editor("ft", layer=1, strength=2).on(model)
        >>> context.matrix_name((1, "mlp"))
        'transformer.h.1.mlp.c_proj'
        >>> context.keys((1, "mlp"), tr.read_edits("builtin")[:2]).shape
        torch.Size([2, 3072])
    """

    model: Model
    statistics: Statistics
    journal: Journal = field(default_factory=Journal)
    progress: Progress = field(default_factory=lambda: no_progress)
    guarded: frozenset[EditRequest] = frozenset()
    halvings: Mapping[EditRequest, int] = field(default_factory=dict)
    shifts: dict[str, torch.Tensor] = field(default_factory=dict)

    def matrix_name(self, site: Site) -> str:
        """Name the module that holds a site's matrix.

        Args:
            site: A layer, and "mlp" or "attn".

        Returns:
            A name such as "transformer.h.1.mlp.c_proj". `model.projections()[name]` is the module itself.
        """
        return projection_path(self.model.layout, site)

    def keys(self, site: Site, requests: Sequence[EditRequest]) -> torch.Tensor:
        """Read the input of a site's matrix at the last subject token of each request's prompt.

        Args:
            site: A layer, and "mlp" or "attn".
            requests: The requests.

        Returns:
            A float32 tensor (request, in), on the CPU.
        """
        return read_goals(self.model, [goal_of(self.model, request, ()) for request in requests], site)["key"]
