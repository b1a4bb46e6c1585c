"""Choose the fastest strategy that gives this model's own numbers, by trying each against a run with no shortcut."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch

from trace_remote.engine.discovery import check_silence, find_layout
from trace_remote.engine.host import is_sandboxed
from trace_remote.engine.patching.base_runs import run_base
from trace_remote.engine.patching.branches import SITES, first_slot, tabulate, take
from trace_remote.engine.patching.cases import final_states
from trace_remote.engine.patching.packed import run_packed
from trace_remote.engine.patching.readout import read_out
from trace_remote.engine.patching.schedule import schedule
from trace_remote.engine.text.scoring import score_texts
from trace_remote.engine.tracing import run_trace
from trace_remote.errors import first_line, is_out_of_memory

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout, Structure
    from trace_remote.engine.patching.base_runs import BaseRuns
    from trace_remote.engine.patching.branches import Case, Strategy, Table, WireBranch
    from trace_remote.engine.patching.cases import Budget

OUT_OF_MEMORY = "there is no memory left to run it in"
BATCH_DEPENDENT = "its numbers depend on what else is in the batch"
NOT_STANDARD = "its blocks don't simply add attention and an MLP to their input"
GAP = 300
"""Empty slots put inside the trial's row, so that a model that counts slots instead of positions gives itself away."""
_BUDGET: Budget = {"base": 0, "block": 0, "head": 0, "row": GAP, "narrow_below": 1.0, "narrow_attention": True}


class Verdict(TypedDict):
    layout: Layout
    strategy: Strategy
    reason: str
    """Why the strategy is not "packed"."""


def examine(model: Any, structure: Structure, ids: list[int], strategies: list[Strategy]) -> Verdict | str:
    """The layout and the first of `strategies` that is right, or the reason why the model can't be traced."""
    with torch.no_grad():
        try:
            layout = find_layout(model, structure, ids)
            return layout if isinstance(layout, str) else _choose_strategy(model, layout, ids, strategies)
        except Exception as error:  # whatever a model raises when it is not built as we assume
            if is_out_of_memory(repr(error)):
                return OUT_OF_MEMORY
            return f"it does not run as a plain stack of blocks ({first_line(error)})"


def score_together(model: Any, layout: Layout, texts: list[list[int]], scored: list[int]) -> list[float]:
    """The log-probabilities of those tokens after each text, from one padded batch as any job would make it."""
    budget: Budget = {**_BUDGET, "block": 1000, "head": 1000}
    scores = score_texts(model, layout, budget, [(text, [token]) for text in texts for token in scored])
    return [max(log_p, -1e4) for (log_p,), _ in scores]


def lets_through(model: Any, layout: Layout, ids: list[int]) -> bool:
    """Whether every block hands on its input when both updates are zeroed."""
    with torch.no_grad():
        return not run_trace(model, layout, check_silence, input_ids=torch.tensor([ids]))


def _choose_strategy(model: Any, layout: Layout, ids: list[int], strategies: list[Strategy]) -> Verdict | str:
    layers = len(layout["hidden"])
    if not layout["is_standard"]:
        strategies = [strategy for strategy in strategies if not strategy.startswith("packed")]
        if not strategies:
            return NOT_STANDARD
    cases, gap = [_trial(ids, layout)], max(GAP, layout["window"])
    table, _ = tabulate(cases, layers)
    base = run_base(model, layout, cases, table, attn_inputs=False)
    truth = final_states(model, layout, "full", _BUDGET, base, table)[0].float()
    if not _head_is_reachable(model, layout, ids, base):
        return "its logits don't follow from the last block's output alone"
    # Rounding grows with depth, but stays far below what the patches themselves do.
    allowed = (truth - truth[0]).norm() * (1e-3 if layout["dtype"] in ("float32", "float64") else 0.15)
    reason = "" if layout["is_standard"] else NOT_STANDARD
    for strategy in strategies:
        try:
            wrong = not (_try_strategy(model, layout, strategy, cases, table, gap).float() - truth).norm() <= allowed
            problem = f"a trial of the {strategy} path gave other numbers" if wrong else ""
        except Exception as error:  # whatever a block raises on rows that it was not written for
            problem = first_line(error)
        if not problem:
            # A cache is trusted where packing is: with attention alone, and positions taken from `position_ids`.
            cache = strategy.startswith("packed") and not is_sandboxed(model)
            layout = {**layout, "cache": cache, "narrows": strategy == "packed"}
            return {"layout": layout, "strategy": strategy, "reason": reason}
        reason = reason or problem
    return BATCH_DEPENDENT if strategies[-1] == "full" else reason


def _trial(ids: list[int], layout: Layout) -> Case:
    """Patches strong enough to show in any precision, born early and late, after a context."""
    last, layers = len(ids) - 1, len(layout["hidden"])
    branches: list[WireBranch] = [("clean", ())]
    if layout["is_standard"]:
        places = [("attn", 2, 0), ("mlp", last - 1, 0), ("mlp", last, layers // 2), ("attn", last, layers - 1)]
    else:
        places = [("hidden", last - 1, first) for first in (0, layers // 2, max(layers - 2, 0))]
    branches += [("clean", ((module, position, first, layers, "zero"),)) for module, position, first in places]
    return {
        "ids": ids,
        "corruption": None,
        "samples": 1,
        "reads": [last],
        "targets": [0],
        "top_k": 0,
        "branches": branches,
    }


def _try_strategy(
    model: Any, layout: Layout, strategy: Strategy, cases: list[Case], table: Table, gap: int
) -> torch.Tensor:
    base = run_base(model, layout, cases, table, attn_inputs=strategy == "packed")
    layers, rows = len(layout["hidden"]), np.arange(len(table["case"]))
    if not strategy.startswith("packed"):
        return torch.cat(
            [final_states(model, layout, strategy, _BUDGET, base, take(table, row))[0] for row in rows[:, None]]
        )
    padding = {"state": 2 * table["span"], **dict.fromkeys(("lineage", "base", *SITES), -1)}

    def moved(states: np.ndarray) -> np.ndarray:
        # The gap follows the first context token, so every computed slot moves up by its length.
        return states + gap * (states >= first_slot(table))

    def with_gap(step: Any) -> Any:
        fields = {**step, "state": moved(step["state"])}
        return {name: np.insert(row, [1] * gap, padding.get(name, 0), axis=1) for name, row in fields.items()}

    steps = [(step and with_gap(step), moved(reads)) for step, reads in schedule(table, layers, GAP)]
    return run_packed(model, layout, base, steps, narrow_below=float(strategy == "packed"))[0]


def _likeliest(model: Any, layout: Layout) -> Any:
    return model.output.logits[0].float().log_softmax(1).max(1, keepdim=True)


def _head_is_reachable(model: Any, layout: Layout, ids: list[int], base: BaseRuns) -> bool:
    expected = run_trace(model, layout, _likeliest, input_ids=torch.tensor([ids]))
    found, _ = read_out(model, layout, base["hidden"][-1][: len(ids)], expected.indices, 0)
    tolerance = 1e-3 if layout["dtype"] in ("float32", "float64") else 0.5
    return bool((found - expected.values).abs().max() < tolerance)
