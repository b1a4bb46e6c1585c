"""From final states to probabilities, through the model's own final norm, head and any capping of its logits."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch

from trace_remote.engine.sites import claim, module_at
from trace_remote.engine.tracing import run_trace, skip_blocks

if TYPE_CHECKING:
    from collections.abc import Iterable

    from trace_remote.engine.layout import Layout


def read_out_in_batches(
    model: Any,
    layout: Layout,
    pieces: Iterable[tuple[torch.Tensor, torch.Tensor]],
    top_k: int,
    most: int,
    references: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`read_out` of all the pieces of states and targets, on the CPU. They wait until they fill half of a batch."""
    waiting: list[tuple[torch.Tensor, torch.Tensor]] = []
    scores = []
    for piece in itertools.chain(pieces, [None]):
        waiting += [piece] if piece else []
        count = sum(len(states) for states, _ in waiting)
        if count and (count >= most // 2 or piece is None):
            states, targets = (torch.cat(column).chunk(-(-count // most)) for column in zip(*waiting, strict=True))
            scores += [
                read_out(model, layout, *batch, top_k, references) for batch in zip(states, targets, strict=True)
            ]
            waiting = []
    log_p, top = (torch.cat(column).cpu() for column in zip(*scores, strict=True))
    return log_p, top


def read_out(
    model: Any,
    layout: Layout,
    states: torch.Tensor,
    targets: torch.Tensor,
    top_k: int,
    references: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For states (token, width): the float32 log-probabilities of targets (token, target), and the top tokens.

    With `references`, which are states too, a token's last target is the index of one. In the place of its
    log-probability comes KL(reference, token).
    """
    own_reference = None
    if references is not None:
        used, own_reference = targets[:, -1].unique(return_inverse=True)
        # The last row is for `_keep_differences`.
        states, targets = torch.cat([states, references[used.to(references.device)], states[:1]]), targets[:, :-1]
    dummy = torch.zeros(len(states), 1, dtype=torch.long)
    return run_trace(model, layout, _score, states, targets, top_k, own_reference, input_ids=dummy)


def _score(
    model: Any, layout: Layout, states: torch.Tensor, targets: torch.Tensor, top_k: int, reference: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    layers = len(layout["hidden"])
    skip_blocks(model, layout, range(layers - 1), states[:1, None])
    skip_blocks(model, layout, range(layers - 1, layers), states[:, None])
    if reference is not None and layout["dtype"] in ("bfloat16", "float16"):
        _keep_differences(module_at(model, layout["head"]), reference)
    logits = claim(model.output.logits)[:, 0]
    model.output = None
    logits, references = logits[: len(targets)], logits[len(targets) : -1]
    targets = targets.to(logits.device, non_blocking=logits.is_cuda)
    top = logits.topk(min(top_k, logits.shape[1])).indices if top_k else targets.new_zeros(len(targets), 0)
    logits = logits.float()
    logits -= logits.amax(1, keepdim=True)
    chosen = logits.gather(1, targets)
    if reference is not None:
        # The divergence is the log of the sum below, less this.
        chosen = torch.cat([chosen, _expected_logit(logits, references, reference.to(logits.device))], dim=1)
    log_p = chosen - logits.exp_().sum(1, keepdim=True).log()
    if reference is not None:
        log_p[:, -1] = (-log_p[:, -1]).clamp(min=0)
    return log_p, top


def _keep_differences(head: Any, reference: torch.Tensor) -> None:
    """Inside a trace: have the head multiply each token's difference from its reference, and add these in float32.

    A logit of 100 moves in steps of 0.5 in bfloat16, which is more than most patches do. No weight is read.
    """
    count, states = len(reference), head.input.clone()
    rows = count + reference.to(states.device)
    states[:count] -= states[rows]
    states[-1] = 0  # which gives the bias
    head.input = states
    logits = claim(head.output).float()
    logits[:count] += (logits[count:] - logits[-1])[reference.to(logits.device)]
    head.output = logits


def _expected_logit(logits: torch.Tensor, references: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """(token, 1): each token's mean logit under its reference's distribution, plus that distribution's entropy."""
    log_p = references.float().log_softmax(1)
    p = log_p.exp()
    return (logits @ p.T - (p * log_p).sum(1)).gather(1, reference[:, None])
