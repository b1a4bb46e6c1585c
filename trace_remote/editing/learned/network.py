"""What MEND and KnowledgeEditor have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, TypedDict

import torch
from torch import nn

if TYPE_CHECKING:
    from trace_remote.engine.editing.gradients import Factors, Gradient
    from trace_remote.engine.text.scoring import Continuation
    from trace_remote.models.model import Model

FIRST_STEP = 1e-4
"""The size of the step along a standardised gradient, before training."""
STEP_RATE = 30.0
"""The step's logarithm is learnt this many times as fast as the other weights, since it may have far to go."""
LEAST_DEVIATION = 1e-12


class Design(TypedDict):
    """All that it takes to build a network."""

    method: str
    layers: list[int]
    shapes: list[list[int]]
    """(out, in) of each layer's matrix."""
    size: int
    embedding_width: int


class Network(nn.Module, ABC):
    """`network(model, texts, gradients)` gives for each text an update, which has factors for each layer."""

    rate: ClassVar[float]
    """Adam's, by default."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        self.step_exponents = nn.Parameter(torch.zeros(len(design["layers"])))

    @property
    def steps(self) -> torch.Tensor:
        return FIRST_STEP * (STEP_RATE * self.step_exponents).exp()

    @abstractmethod
    def calibrate(self, gradients: list[Gradient]) -> None:
        """Measure the typical size of what it will read."""

    @abstractmethod
    def forward(self, model: Model, texts: list[Continuation], gradients: list[Gradient]) -> list[list[Factors]]: ...


def joined(gradients: list[Gradient], index: int) -> torch.Tensor:
    """(term, out + in): the terms of all the gradients in one layer."""
    return torch.cat([torch.cat(gradient["factors"][index], 1) for gradient in gradients])
