"""The model that an edit was made for, described so that it is known again in another precision or on NDIF."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from trace_remote.engine.editing.sketch import ROUGH, first_difference, sketch
from trace_remote.models.adapters import in_force_only, is_adapters, plain_name

if TYPE_CHECKING:
    from trace_remote.models.model import Model

HALF_PRECISION = 2**-7


@dataclass(frozen=True)
class Origin:
    name: str
    revision: str
    dtype: str
    sketch: dict[str, torch.Tensor] = field(repr=False, compare=False)

    @classmethod
    def of(cls, model: Model) -> Origin:
        with model.changed(None):
            # Only a sandbox lacks gradients. It can't read weights either, which is not worth a job to find out.
            values = in_force_only(model.root, model.call(sketch)) if model.has_gradients else {}
        return cls(model.base_name, model.revision, model.layout["dtype"], values)

    def difference(self, other: Origin) -> str:
        """Why the two are not the same model; empty if they are."""
        if not other.sketch:
            return "" if self.revision and self.revision == other.revision else "its commit on the Hub is another"
        ours, theirs = ({plain_name(name): values for name, values in one.sketch.items()} for one in (self, other))
        if not ours.keys() & theirs.keys():
            return "its weights have other names"
        if odd := sorted(name for name in ours.keys() ^ theirs.keys() if is_adapters(name)):
            return f"only one of them has an adapter in force with {odd[0]}"
        is_rough = any(name.endswith(ROUGH) for name in (*self.sketch, *other.sketch))
        if is_rough and self.revision and other.revision not in ("", self.revision):
            return "its commit on the Hub is another"  # quantising can hide a light fine-tuning
        name = first_difference(ours, theirs, 1e-6 if self.dtype == other.dtype else HALF_PRECISION)
        return f"its weights differ, as in {name}" if name else ""
