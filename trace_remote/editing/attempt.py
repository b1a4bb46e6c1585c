"""One try at an edit: a method, on a model, with the care that the earlier tries have shown to be needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from trace_remote.editing.context import EditContext
from trace_remote.editing.methods import Method, Rome
from trace_remote.editing.methods.value_editing import ValueEditing
from trace_remote.engine.matrices import matrix_shape
from trace_remote.errors import TraceError

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.engine.changes import Changes, Site


@dataclass(frozen=True, kw_only=True)
class Attempt(EditContext):
    method: Method
    check: bool
    probe: bool
    strength: float | None = None
    """As the user or the sweep gave it. The method holds it too, perhaps in another unit."""

    @property
    def sites(self) -> list[Site]:
        return self.method.sites(self)

    def settings(self) -> dict[str, Any]:
        """All that its edits depend on, besides the model and the requests."""
        return {
            "method": self.method.name,
            "module": self.method.module,
            "edited_layers": [layer for layer, _ in self.sites],
            **({"strength": self.strength} if self.strength else {}),
            "statistics": self.statistics.name if self.method.needs_statistics else "none",
            "key": "fitted",  # the stored runs of every method have it
            "check": self.check,
            **({"probe": True} if self.probe else {}),
            **self.method.settings(),
        }

    def at(self, strength: float) -> Attempt:
        return replace(self, method=self.method.with_strength(strength), strength=strength)

    def afresh(self) -> Attempt:
        """With nothing remembered from earlier proposals."""
        return replace(self, shifts={})

    def wary(self, requests: Sequence[EditRequest]) -> Attempt:
        """For a first try that will be probed."""
        # A key is mostly its last token's, so unguarded, most of ROME's edits would reach the look-alikes.
        return replace(self, guarded=frozenset(requests)) if isinstance(self.method, Rome) else self

    def gentler(self, spread: Sequence[EditRequest], looping: Sequence[EditRequest]) -> Attempt:
        """For another try, after the new objects of some requests spread and the text of others looped."""
        if not isinstance(self.method, ValueEditing):
            return self.at(self.strength / 2) if self.strength else self
        weaker = {request: self.halvings.get(request, 0) + 1 for request in (*looping, *self.guarded & set(spread))}
        return replace(self, guarded=self.guarded.union(spread), halvings={**self.halvings, **weaker})

    def care(self, request: EditRequest) -> dict[str, Any]:
        """How this request is treated, for the record."""
        strength = self.strength and self.strength / 2 ** self.halvings.get(request, 0)
        is_guarded = isinstance(self.method, ValueEditing) and self.method._is_guarded(self, request)
        return {"strength": strength, "guarded": is_guarded}

    def propose(self, requests: Sequence[EditRequest]) -> Changes:
        return self.plain(self.method.propose(self, requests))

    def plain(self, changes: Any) -> Changes:
        """What a method returned, as float32 tensors on the CPU that fit the model's matrices."""
        shapes = {name: matrix_shape(module) for name, module in self.model.projections().items()}
        if not isinstance(changes, Mapping) or not all(_fits(changes[name], shapes.get(name)) for name in changes):
            rows, columns = shapes[name := self.matrix_name(self.method.site)]
            raise TraceError(
                f"The change from {self.method.name} does not fit the model: return {{{name!r}: (left, right)}}, with "
                f"the shapes ({rows}, rank) and (rank, {columns}), or a tuple of one tensor ({rows}, {columns})."
            )
        return {name: tuple(factor.detach().float().cpu() for factor in change) for name, change in changes.items()}


def _fits(change: Any, shape: tuple[int, int] | None) -> bool:
    if not isinstance(change, tuple | list) or not all(torch.is_tensor(part) and part.ndim == 2 for part in change):
        return False
    is_product = len(change) == 1 or (len(change) == 2 and change[0].shape[1] == change[1].shape[0])
    return is_product and (change[0].shape[0], change[-1].shape[1]) == shape
