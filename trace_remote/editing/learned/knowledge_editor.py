"""KnowledgeEditor (De Cao et al. 2021): a network that reads the request, and scales and shifts the gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_sequence

from trace_remote.editing.learned.network import LEAST_DEVIATION, Design, Network, joined
from trace_remote.engine.editing.gradients import embed

if TYPE_CHECKING:
    from trace_remote.engine.editing.gradients import Factors, Gradient
    from trace_remote.engine.text.scoring import Continuation
    from trace_remote.models.model import Model


class KnowledgeNetwork(Network):
    rate = 1e-3
    typical: torch.Tensor
    """For each layer, the root mean square of the gradient's values times that of its keys."""

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        size = design["size"]
        self.register_buffer("typical", torch.ones(len(design["layers"])))
        self.reader = nn.LSTM(design["embedding_width"], size, bidirectional=True)
        self.summary = nn.Linear(2 * size, size)
        self.heads = nn.ModuleList(
            nn.Sequential(
                weight_norm(nn.Linear(size, size)), nn.Tanh(), weight_norm(nn.Linear(size, 2 * sum(shape) + 1))
            )
            for shape in design["shapes"]
        )

    def calibrate(self, gradients: list[Gradient]) -> None:
        for index, shape in enumerate(self.design["shapes"]):
            values, keys = joined(gradients, index).square().split(shape, 1)
            self.typical[index] = (values.mean() * keys.mean()).sqrt() + LEAST_DEVIATION

    def forward(self, model: Model, texts: list[Continuation], gradients: list[Gradient]) -> list[list[Factors]]:
        summaries = self._read(model, texts, gradients)
        updates: list[list[Factors]] = [[] for _ in texts]
        for index, (head, (outputs, inputs)) in enumerate(zip(self.heads, self.design["shapes"], strict=True)):
            alpha, gamma, beta, zeta, gate = head(summaries).split([outputs, outputs, inputs, inputs, 1], 1)
            # The softmax divides by the number of inputs, which the head would take very long to make up for.
            alpha = gate.sigmoid() * alpha * inputs * self.steps[index] / self.typical[index]
            gamma, beta, zeta = gate.sigmoid() * gamma, beta.softmax(1), zeta.softmax(1)
            for row, gradient in enumerate(gradients):
                # Scaling a matrix's rows and columns is scaling its two factors.
                values, keys = gradient["factors"][index]
                updates[row].append(
                    (torch.cat([alpha[row] * values, gamma[row, None]]), torch.cat([beta[row] * keys, zeta[row, None]]))
                )
        return updates

    def _read(self, model: Model, texts: list[Continuation], gradients: list[Gradient]) -> torch.Tensor:
        """(text, size), from "the model's answer >> the new object || the prompt"."""
        arrow, bars = model.tokens.plain(" >>"), model.tokens.plain(" ||")
        rows = [
            [*gradient["likeliest"], *arrow, *target, *bars, *prompt]
            for (prompt, target), gradient in zip(texts, gradients, strict=True)
        ]
        embeddings = [nn.functional.layer_norm(own, own.shape[1:]) for own in model.compute(embed, rows)]
        _, (ends, _) = self.reader(pack_sequence(embeddings, enforce_sorted=False))
        return self.summary(torch.cat(list(ends), 1)).tanh()
