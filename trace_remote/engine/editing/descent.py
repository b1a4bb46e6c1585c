"""Find by gradient descent what a site must give for the model to say a target. On NDIF, a trusted job."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import torch

from trace_remote.engine.editing.rerun import rerunner
from trace_remote.engine.text.scoring import batches_by_length

if TYPE_CHECKING:
    from trace_remote.engine.changes import Site
    from trace_remote.engine.editing.rerun import ShiftedText
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget


class Goal(TypedDict):
    """One request."""

    rows: list[ShiftedText]
    """Texts after which the model should say `target`."""
    target: list[int]
    anchors: list[ShiftedText]
    """Texts whose next token should stay as it is."""
    topics: list[ShiftedText]
    """Texts about the subject, after which the target should become likelier. `find_shifts` ignores them."""
    mentions: list[ShiftedText]
    """Texts that go on from the subject to another, whose answer should stay as it is. `find_shifts` ignores them."""
    rivals: list[list[int]]
    """Texts at whose last token the site's value must not change at all."""
    norm: float
    """The size against which its shift is measured."""
    clamp: float
    """The most that it may be shifted, over that size. It multiplies the descent's own."""
    reader: torch.Tensor | None
    """(in,): each token is shifted by its key's product with this. Without it, a row's first token is, in full."""
    start: torch.Tensor | None
    """(out,): a shift to go on from, in the place of zeros."""


class Descent(TypedDict):
    steps: int
    rate: float
    stop_below: float
    stop_after: NotRequired[int]
    """A goal stops at this many steps on which its target is the top token in every row. 0 is never."""
    drift_weight: float
    decay: float
    clamp: float


def _target_loss(log_p: torch.Tensor, goal: Goal) -> torch.Tensor:
    """The mean NLL of the target's tokens, from the log-probabilities that the goal's rows give."""
    targets = torch.tensor(goal["target"] * len(goal["rows"]), device=log_p.device)
    return -log_p.gather(1, targets[:, None]).mean()


def _is_said(log_p: torch.Tensor, goal: Goal) -> bool:
    return log_p.argmax(1).tolist() == goal["target"] * len(goal["rows"])


def _length(goal: Goal, layout: Layout) -> int:
    return max(len(row["ids"]) - row["at"] * layout["cache"] for row in goal["rows"] + goal["anchors"])


def find_shifts(
    model: Any, layout: Layout, budget: Budget, site: Site, goals: list[Goal], descent: Descent, memo: dict
) -> torch.Tensor:
    """(goal, out): what to add to the site's value. Goals share passes, and each gets what it would get alone.

    See `rerunner` for the `memo`.
    """
    shifts = torch.zeros(len(goals), layout["width"])
    rows = max(len(goal["rows"]) + len(goal["anchors"]) for goal in goals)
    # The backward pass needs some three times what a base run keeps of a token.
    tokens = min(budget["base"] // 3, 4 * budget["head"])
    for batch in batches_by_length([rows * _length(goal, layout) for goal in goals], tokens):
        with torch.enable_grad():
            shifts[batch] = _descend(model, layout, site, [goals[index] for index in batch], descent, memo)
    return shifts


def _descend(model: Any, layout: Layout, site: Site, goals: list[Goal], descent: Descent, memo: dict) -> torch.Tensor:
    groups = [rows for goal in goals for rows in (goal["rows"], goal["anchors"])]
    owner = torch.tensor([index // 2 for index, rows in enumerate(groups) for _ in rows])
    rerun = rerunner(model, layout, site, [row for rows in groups for row in rows], memo)
    norms = torch.tensor([goal["norm"] for goal in goals])
    limits = descent["clamp"] * norms * torch.tensor([goal["clamp"] for goal in goals])
    readers = [goal["reader"] for goal in goals if goal["reader"] is not None]
    shifts = torch.zeros(len(goals), layout["width"], requires_grad=True)

    def shift(keys: torch.Tensor) -> torch.Tensor:
        if readers:
            shares = keys @ torch.stack(readers)[owner, :, None].to(keys.device)
        else:
            shares = torch.eye(keys.shape[1], 1, device=keys.device)
        return shares * shifts[owner, None].to(keys.device)

    optimiser = torch.optim.Adam([shifts], lr=descent["rate"])
    is_done = torch.zeros(len(goals), dtype=torch.bool)
    hits = torch.zeros(len(goals), dtype=torch.long)
    original: list[torch.Tensor] = []

    def read() -> tuple[torch.Tensor, ...]:
        return rerun(shift).split([sum(row["reads"] for row in rows) for rows in groups])

    def clamp() -> None:
        shifts.data *= (limits / shifts.data.norm(dim=1)).clamp(max=1)[:, None]

    if starts := {index: goal["start"] for index, goal in enumerate(goals) if goal["start"] is not None}:
        with torch.no_grad():
            original = list(read()[1::2])
            shifts[list(starts)] = torch.stack(list(starts.values())).cpu()
        clamp()
    # The authors' last step only reports the loss.
    for _ in range(descent["steps"] - 1):
        log_p = read()
        original = original or [anchored.detach() for anchored in log_p[1::2]]
        losses = torch.stack(
            [
                _target_loss(aimed, goal) + descent["drift_weight"] * (anchored.exp() * (anchored - before)).sum()
                for goal, aimed, anchored, before in zip(goals, log_p[::2], log_p[1::2], original, strict=True)
            ]
        )
        losses = losses.cpu() + descent["decay"] * shifts.norm(dim=1) / norms**2
        is_done |= losses < descent["stop_below"]
        if stop_after := descent.get("stop_after"):
            hits += torch.tensor([_is_said(aimed, goal) for aimed, goal in zip(log_p[::2], goals, strict=True)])
            is_done |= hits >= stop_after
        if is_done.all():
            break
        (shifts.grad,) = torch.autograd.grad(losses.sum(), shifts)
        previous = shifts.detach().clone()
        optimiser.step()
        clamp()
        shifts.data[is_done] = previous[is_done]
    return shifts.detach()


def fine_tune(
    model: Any, layout: Layout, budget: Budget, site: Site, shape: tuple[int, int], goals: list[Goal], descent: Descent
) -> torch.Tensor:
    """A change of that shape, (out, in), to the site's whole matrix. No entry of it is larger than the clamp."""
    lengths = [_length(goal, layout) for goal in goals]
    batches = [[goals[index] for index in batch] for batch in batches_by_length(lengths, budget["base"] // 3)]
    reruns = [rerunner(model, layout, site, [row for goal in batch for row in goal["rows"]], {}) for batch in batches]
    change = torch.zeros(shape, device=model.device, requires_grad=True)
    optimiser = torch.optim.Adam([change], lr=descent["rate"], fused=True)

    def shift(keys: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(keys.to(change.device), change)

    with torch.enable_grad():
        for _ in range(descent["steps"]):
            is_done = True
            for batch, rerun in zip(batches, reruns, strict=True):
                log_p = rerun(shift).split([len(goal["target"]) * len(goal["rows"]) for goal in batch])
                losses = torch.stack([_target_loss(aimed, goal) for aimed, goal in zip(log_p, batch, strict=True)])
                if losses.max() >= descent["stop_below"]:
                    is_done = False
                    change.grad = torch.autograd.grad(losses.mean(), change)[0].contiguous()
                    optimiser.step()
                    change.data.clamp_(-descent["clamp"], descent["clamp"])
            if is_done:
                break
    return change.detach().cpu()
