"""Find a shift that gives the target where its subject is the topic, and not where the subject was only mentioned.

A shift that is fitted to the prompt alone makes the subject's token loud: every later question attends to it, and
takes the target from it. So here each step also sees a text that has moved on to another subject.
On NDIF, a trusted job.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import normalize, smooth_l1_loss, softplus

from trace_remote.engine.editing.rerun import rerunner

if TYPE_CHECKING:
    from trace_remote.engine.changes import Site
    from trace_remote.engine.editing.descent import Descent, Goal
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget

EVERY = 3
"""A descent has fewer steps than a goal has rows, so it takes only one row in this many."""
ODDS = 3.0
"""The target's log-odds that the prompt aims for. An NLL would stop pulling too soon to hold its own."""
LIFT = 8.0
CEILING = -2.0
"""In a topic, the target's log-probability should rise by `LIFT`, but only up to this: it is no answer there."""
TOPIC_WEIGHT = 0.4
MENTION_WEIGHT = 0.5
MOMENTUM = 0.6
SLOWING = 0.85
"""Each step is this much of the one before."""
WARM_START = 8
"""A descent that goes on from an earlier shift takes steps as short as it would after this many."""
GOOD_STEPS = 3
"""A descent ends at this many steps on which none of the three texts is further than `TOLERANCE` from its aim."""
TOLERANCE = 1.0


def find_specific_shifts(
    model: Any, layout: Layout, budget: Budget, site: Site, goals: list[Goal], descent: Descent, memo: dict
) -> torch.Tensor:
    """Like `find_shifts`, for goals that have a reader, topics and mentions."""
    with torch.enable_grad():
        return torch.stack([_descend(model, layout, site, goal, descent, memo) for goal in goals])


def _divergence(log_p: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (log_p.exp() * (log_p - other)).sum()


def _descend(model: Any, layout: Layout, site: Site, goal: Goal, descent: Descent, memo: dict) -> torch.Tensor:
    """Each step runs three texts, which take turns: a prompt, a topic or an anchor, and a mention."""
    groups = [goal["rows"][::EVERY], goal["topics"] + goal["anchors"], goal["mentions"]]
    rows, target, reader = [row for group in groups for row in group], goal["target"], goal["reader"]
    assert reader is not None
    prompts, sides, mentions = torch.arange(len(rows)).split([len(group) for group in groups])
    rerun = rerunner(model, layout, site, rows, memo)

    def read(shift: torch.Tensor, chosen: list[int]) -> tuple[torch.Tensor, ...]:
        found = rerun(lambda keys: (keys @ reader.to(keys.device))[..., None] * shift.to(keys.device), chosen)
        return found.split([rows[index]["reads"] for index in chosen])

    def of_target(log_p: torch.Tensor) -> torch.Tensor:
        return log_p[range(len(target)), target].sum()

    shift, held = torch.zeros(layout["width"]), [0, *sides.tolist(), *mentions.tolist()]
    with torch.no_grad():
        before = dict(zip(held, read(shift, held), strict=True))
    # What the model would have answered. The target must gain nothing on these, even where it is the likeliest token.
    rivals = before[0][0].index_fill(0, torch.tensor(target[:1], device=before[0].device), -torch.inf).softmax(0)

    limit, first = descent["clamp"] * goal["clamp"] * goal["norm"], 0
    if goal["start"] is not None:
        shift, first = _within(goal["start"].cpu(), limit), WARM_START
    # The prompt alone is what the checks ask, so it comes back after every two of its prefixed copies.
    asked = [row for pair in prompts[1:].split(2) for row in (0, *pair.tolist())]
    turns = zip(*map(itertools.cycle, (asked, sides.tolist(), mentions.tolist())), strict=False)
    heading, good_steps, hits = torch.zeros_like(shift), 0, 0
    for step, (prompt, side, mention) in zip(range(first, first + descent["steps"] - 1), turns, strict=False):
        aimed, beside, behind = read(shift.requires_grad_(), [prompt, side, mention])
        said = of_target(aimed).clamp(max=-1e-4)
        shortfalls = [ODDS - said + (-said.expm1()).log()]
        loss = softplus(shortfalls[0])
        if side in sides[: len(goal["topics"])]:
            shortfalls.append((of_target(before[side]) + LIFT).clamp(max=CEILING) - of_target(beside))
            loss = loss + TOPIC_WEIGHT * softplus(shortfalls[1])
        else:  # an anchor weighs as much as if it were in every step
            loss = loss + descent["drift_weight"] * len(sides) * _divergence(beside[0], before[side][0])
        moved = behind - before[mention]
        leak = of_target(moved) - moved[0] @ rivals
        drift = smooth_l1_loss(leak, torch.zeros_like(leak)) + _divergence(before[mention][0], behind[0])
        # The prompt comes first: where both can't be had, a miss would call for a repair, which spares no mention.
        loss = loss + MENTION_WEIGHT * said.detach().exp() * drift
        loss = loss.cpu() + descent["decay"] * shift.norm() / goal["norm"] ** 2
        good_steps += bool(max(*shortfalls, leak.abs()) < TOLERANCE)
        hits += aimed.argmax(1).tolist() == target
        if good_steps == GOOD_STEPS or loss < descent["stop_below"] or 0 < descent.get("stop_after", 0) <= hits:
            break
        # Steps of a set length need no tuning to the model's scale.
        heading = MOMENTUM * heading - normalize(torch.autograd.grad(loss, shift)[0], dim=0)
        shift = _within(shift.detach() + descent["rate"] * SLOWING**step * limit * normalize(heading, dim=0), limit)
    return shift.detach()


def _within(shift: torch.Tensor, limit: float) -> torch.Tensor:
    return shift * (limit / shift.norm()).clamp(max=1)
