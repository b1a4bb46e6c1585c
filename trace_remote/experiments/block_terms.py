"""Refuse what a model's blocks have no term for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trace_remote.errors import TraceError
from trace_remote.term_names import what_is_traced

if TYPE_CHECKING:
    from trace_remote.models.model import Model


def require_term(model: Model, module: str, layers: Sequence[int]) -> None:
    """In at least one of these layers."""
    if not model.layers_with(module, layers):
        having = ", ".join(map(str, model.layers_with(module, range(model.layers))))
        remedy = f"choose from its layers {having}" if having else what_is_traced(model.terms)
        raise TraceError(f"{model.name} has no {module} in layer {layers[0]}: {remedy}.")


def require_standard(model: Model, what: str) -> None:
    if not model.layout["is_standard"]:
        raise TraceError(
            f"{what} need blocks that simply add attention and an MLP, unlike those of {model.name}: "
            f"{what_is_traced(model.terms)}."
        )
