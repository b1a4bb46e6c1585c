"""Which of a block's modules give the terms that it adds to its input, by least squares on a real forward pass."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from trace_remote.engine.layout import Kind

Calls: TypeAlias = dict[str, tuple[Any, Any]]
"""Input and output of each module of a block that ran once, in the order of their calls; "" is the block."""

MOST_TERMS = 3
LOOSEST_FIT = 0.05


def fit_sum(
    previous: torch.Tensor, hidden: torch.Tensor, terms: Sequence[torch.Tensor], may_rescale: bool = False
) -> tuple[float, float]:
    """How far hidden is from previous plus the best positive multiples of the terms, relative to each token's size;
    and the last multiple. With `may_rescale`, previous has a positive factor too."""
    before, after, *added = [x.reshape(-1, hidden.shape[-1]).cpu().double() for x in (previous, hidden, *terms)]
    size = before.norm(dim=1, keepdim=True) + after.norm(dim=1, keepdim=True)
    columns = torch.stack([(term / size).flatten() for term in [before] * may_rescale + added], dim=1)
    wanted = ((after if may_rescale else after - before) / size).flatten()
    factors = torch.linalg.pinv(columns.T @ columns) @ (columns.T @ wanted)
    if not factors.min() > 1e-3:
        return float("inf"), 1.0
    return float((columns @ factors - wanted).view_as(before).norm(dim=1).max()), round(float(factors[-1]), 2)


def is_inside(name: str, parent: str) -> bool:
    return name == parent or name.startswith(parent + ".")


def is_state(value: Any, calls: Calls) -> bool:
    hidden = calls[""][1]
    return torch.is_tensor(value) and value.numel() == hidden.numel() and value.shape[-1] == hidden.shape[-1]


def candidates_in(calls: Calls, named: Collection[str | None] = ()) -> list[str]:
    """Of the modules that pass one value along (a projection, its dropout, their parent), the named or outermost."""
    order = [name for name in calls if name]
    candidates = [name for name in order if name in named and is_state(calls[name][1], calls)]
    for name in sorted(order, key=lambda name: name.count(".")):
        output = calls[name][1]
        if is_state(output, calls) and not any(output.flatten().equal(calls[seen][1].flatten()) for seen in candidates):
            candidates.append(name)
    return candidates


def find_terms(calls: Calls, kind: Kind) -> dict[str, str] | None:
    """Each term's module by the term's name, in the order of their calls; None if the terms can't be told apart."""
    if "" not in calls or not is_state(calls[""][0], calls):
        return None
    candidates = candidates_in(calls)
    errors = {
        chosen: fit_sum(*calls[""], [calls[name][1] for name in chosen], may_rescale=True)[0]
        for count in range(1, MOST_TERMS + 1)
        for chosen in itertools.combinations(candidates, count)
        if not any(is_inside(inner, outer) for outer, inner in itertools.combinations(chosen, 2))
    }
    best = min(errors.values(), default=float("inf"))
    if not best <= LOOSEST_FIT:
        return None
    # One more term always fits the rounding a little better.
    fewest = next(chosen for chosen, error in errors.items() if error <= 2 * best + 1e-6)
    modules = [name for name in calls if name in fewest]
    names = [_name_of(module, calls, kind) for module in modules]
    return dict(zip(names, modules, strict=True)) if all(names) and len(set(names)) == len(names) else None


def _name_of(module: str, calls: Calls, kind: Kind) -> str:
    """That of the block's child which holds the module; or, for a norm, of the child whose output it normalises."""
    order = list(calls)
    latest_first = [module, *reversed(order[: order.index(module)])]
    child = next((top for name in latest_first if (top := name.partition(".")[0]) in kind["weighted"]), "")
    return kind["term_names"].get(child, "")
