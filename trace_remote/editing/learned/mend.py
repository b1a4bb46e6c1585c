"""MEND (Mitchell et al. 2022): a network that reshapes the gradient's two factors, token by token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trace_remote.editing.learned.network import LEAST_DEVIATION, Design, Network, joined

if TYPE_CHECKING:
    from trace_remote.engine.editing.gradients import Factors, Gradient
    from trace_remote.engine.text.scoring import Continuation
    from trace_remote.models.model import Model


class _Block(nn.Module):
    """It starts as the identity. Only the scale and the offset differ between the matrices that share it."""

    def __init__(self, width: int, rank: int, matrices: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, width))
        self.up = nn.Parameter(torch.zeros(width, rank))
        self.bias = nn.Parameter(torch.zeros(width))
        self.scale = nn.Parameter(torch.ones(matrices, width))
        self.offset = nn.Parameter(torch.zeros(matrices, width))

    def forward(self, terms: torch.Tensor, matrix: int) -> torch.Tensor:
        # The division lets one learning rate suit all the weights, and any width.
        low = nn.functional.linear(terms, self.down) / terms.shape[1] ** 0.5
        change = self.scale[matrix] * nn.functional.linear(low, self.up, self.bias) + self.offset[matrix]
        return terms + change * (change >= 0)  # ReLU would pass no gradient at 0, where training starts


class _Transform(nn.Module):
    """For the matrices of one shape."""

    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, width: int, rank: int, matrices: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.blocks = nn.ModuleList(_Block(width, min(rank, width // 2), matrices) for _ in range(2))

    def forward(self, terms: torch.Tensor, matrix: int) -> torch.Tensor:
        terms = (terms - self.mean) / self.deviation
        for block in self.blocks:
            terms = block(terms, matrix)
        return terms


class MendNetwork(Network):
    rate = 6e-3

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        shapes = [tuple(shape) for shape in design["shapes"]]
        self._groups = {shape: [at for at, own in enumerate(shapes) if own == shape] for shape in shapes}
        self.transforms: Any = nn.ModuleList(
            _Transform(sum(shape), design["size"], len(group)) for shape, group in self._groups.items()
        )

    def calibrate(self, gradients: list[Gradient]) -> None:
        for transform, group in zip(self.transforms, self._groups.values(), strict=True):
            terms = torch.cat([joined(gradients, index) for index in group])
            transform.mean = terms.mean(0)
            # A neuron that was all but silent here would be blown up when it fires.
            parts = terms.std(0, correction=0).split(self.design["shapes"][group[0]])
            transform.deviation = torch.cat([part.clamp(min=part.mean() / 10) for part in parts]) + LEAST_DEVIATION

    def forward(self, model: Model, texts: list[Continuation], gradients: list[Gradient]) -> list[list[Factors]]:
        by_layer = {}
        for transform, (shape, group) in zip(self.transforms, self._groups.items(), strict=True):
            for matrix, index in enumerate(group):
                values, keys = transform(joined(gradients, index), matrix).split(shape, 1)
                counts = [len(gradient["factors"][index][0]) for gradient in gradients]
                by_layer[index] = zip((-self.steps[index] * values).split(counts), keys.split(counts), strict=True)
        return [list(update) for update in zip(*(by_layer[index] for index in sorted(by_layer)), strict=True)]
