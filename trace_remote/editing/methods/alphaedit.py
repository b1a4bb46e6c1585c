"""AlphaEdit: MEMIT's targets, reached only through directions that the keys of ordinary text hardly use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from trace_remote.editing.journal import Journal, Step
from trace_remote.editing.methods.mass_editing import Inverse, MassEditing
from trace_remote.editing.methods.method import require_amounts
from trace_remote.editing.texts import model_cache
from trace_remote.errors import TraceError

if TYPE_CHECKING:
    from trace_remote.editing.context import EditContext
    from trace_remote.engine.changes import Site


@dataclass(frozen=True, kw_only=True)
class AlphaEdit(MassEditing):
    """AlphaEdit (Fang et al., 2024): MEMIT's layers and targets, with a change that ordinary text hardly notices.

    The change reads only the *null space*: the eigenvectors of the key statistics C with the smallest eigenvalues.

    Args:
        module: Whose output matrices are changed: "mlp" or "attn".
        layer: The last of the layers to edit, from 0. By default a sweep chooses it.
        clamp: The most that the subject's hidden state may move, as a multiple of its norm. This is AlphaEdit's
            `strength`. By default a sweep chooses it.
        steps: The most steps of Adam for a value. As in the authors' code, the last one changes nothing.
        rate: Adam's learning rate.
        stop_below: The loss at which the optimisation of a value stops early.
        stop_after: Also stop at this many steps on which the new object is the top token behind every prefix.
            With 0, only the loss stops the optimisation early.
        kl_weight: The weight in the loss of the KL divergence on "{subject} is a".
        decay: The weight in the loss of the shift's norm, over the square of the norm that `clamp` refers to.
        null_share: The share of a key's dimensions that make up the null space.
        caution: The penalty on the size of the change, in units of the sum of the null space's eigenvalues.
        guard: The weight with which the keys of bundled names and facts count in C. The authors' is 0.
        threshold: In the place of `null_share`, the eigenvalue below which the null space lies. The authors' is 0.02.
        ridge: In the place of `caution`, the penalty as it stands. The authors' is 10.

    Examples:
        >>> requests = tr.read_edits("builtin")[:2]
        >>> method = tr.AlphaEdit(module="attn", layer=1, clamp=0.75, steps=3)
        >>> tr.edit(model, requests, method=method, tokens=4000, batch=1, watch=0, check=False).history[0]["batch"]
        1
    """

    null_share: float = 0.85
    caution: float = 1.0
    guard: float = 1.0
    threshold: float | None = None
    ridge: float | None = None

    strengths = (0.75, 0.5, 1.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_amounts(self, "null_share", "caution")
        require_amounts(self, "guard", or_zero=True)
        require_amounts(self, "threshold", "ridge", or_none=True)
        if self.null_share > 1:
            raise TraceError(f"The null_share is {self.null_share:g}: give a share of at most 1, such as 0.5.")
        for absolute, relative in (("threshold", "null_share"), ("ridge", "caution")):
            if getattr(self, absolute) and getattr(self, relative) != getattr(type(self), relative):
                raise TraceError(f"The {absolute} takes the place of the {relative}: give one of them.")

    def settings(self) -> dict[str, Any]:
        """Give the null space and the penalty even at their defaults. See `Method.settings`."""
        names = ("threshold" if self.threshold else "null_share", "ridge" if self.ridge else "caution", "guard")
        return super().settings() | {name: float(getattr(self, name)) for name in (*names, "stop_after")}

    def _resistance(self, context: EditContext, site: Site, count: int) -> tuple[Inverse, float]:
        values, vectors = _spectrum(context, site, self.sites(context), self.guard)
        size = int((values < self.threshold).sum()) if self.threshold else round(self.null_share * len(values))
        if not size:
            raise TraceError(
                f"The null space of {context.matrix_name(site)} is empty: raise the null_share or the threshold. The "
                f"least eigenvalue there is {float(values[0]):.2g}."
            )
        basis = vectors[:, :size].double()
        # With fewer tokens than dimensions, a whole null space can have eigenvalues of 0.
        unit = max(float(values[:size].sum()), 1e-3 * float(values[:-1].sum()))
        return lambda keys: keys @ basis @ basis.T, self.ridge or self.caution * unit


def _spectrum(context: EditContext, site: Site, sites: list[Site], guard: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The eigenvalues of C, rising, and its eigenvectors in columns. They are cached."""
    statistics = context.statistics

    def decompose() -> Step:
        moment = statistics.moment(site)
        if guard:
            statistics.factual.prepare(sites)
            moment = moment.add(statistics.factual.moment(site), alpha=guard)
        # A few huge keys at position 0 leave float32 no digits for the small eigenvalues.
        values, vectors = torch.linalg.eigh(moment.double())
        return {"values": values.float(), "vectors": vectors.float()}, None

    name = [statistics.name, site, *([statistics.factual.name, float(guard)] if guard else [])]
    found, _ = Journal(model_cache(context.model) / "eigenvectors").step(name, decompose)
    return found["values"], found["vectors"]
