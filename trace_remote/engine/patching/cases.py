"""Run cases from start to end: base runs, branches in passes of bounded size, readout."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np
import torch

from trace_remote.engine.patching.base_runs import look_up, run_base
from trace_remote.engine.patching.branches import SITE_OF_PART, states_at_birth, tabulate, take
from trace_remote.engine.patching.packed import run_packed
from trace_remote.engine.patching.passes import passes
from trace_remote.engine.patching.pieces import MOST_TABLE_BYTES, run_in_pieces, table_bytes
from trace_remote.engine.patching.plain import run_plain
from trace_remote.engine.patching.readout import read_out_in_batches
from trace_remote.engine.patching.routes import along
from trace_remote.engine.patching.schedule import schedule

if TYPE_CHECKING:
    from collections.abc import Iterator

    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.base_runs import BaseRuns
    from trace_remote.engine.patching.branches import Answer, Case, Strategy, Table


class Budget(TypedDict):
    """How much to take on at once, in tokens."""

    base: int
    """In the recorded base runs."""
    block: int
    """In one call of a block."""
    head: int
    """In one call of the output head."""
    row: int
    """In one packed row, context aside."""
    narrow_below: float
    """See `run_packed`."""
    narrow_attention: bool
    """Whether attention's products are narrowed too, for which base runs keep up to three more states a layer."""
    moment_bytes: NotRequired[int]
    """For the second moments that are summed at once, with their keys. Without it there is no limit."""


def run_job(model: Any, layout: Layout, budget: Budget, strategy: Strategy, cases: list[Case]) -> list[Answer]:
    """Answer cases that have the same number of samples and the same `top_k`."""
    answers: dict[int, Answer] = {}
    has_patches = any(patches for case in cases for _, patches in case["branches"])
    budget = {**budget, "narrow_attention": budget["narrow_attention"] and strategy == "packed" and has_patches}

    def run_alone(case: Case) -> Answer:
        return _run_group(model, layout, strategy, budget, [case])[0]

    with torch.no_grad():
        for group in _groups(cases, budget["base"] // (1 + (budget["narrow_attention"] or _has_wide_parts(cases[0])))):
            if len(group) == 1:
                found = [run_in_pieces(run_alone, cases[group[0]], layout, budget["base"])]
            else:
                found = _run_group(model, layout, strategy, budget, [cases[index] for index in group])
            answers.update(zip(group, found, strict=True))
    return [answers[index] for index in range(len(cases))]


def _has_wide_parts(case: Case) -> bool:
    """Whether its base runs keep neurons, or queries, keys and values, which take several states a layer."""
    return any(SITE_OF_PART.get(patches[0][0][0]) in ("mlp", "qkv") for _, patches in case["branches"] if patches)


def _groups(cases: list[Case], tokens: int) -> Iterator[list[int]]:
    """Cases of like length whose base runs and tables fit in the budget together. A larger case is alone."""
    group: list[int] = []
    runs = 1 + cases[0]["samples"] if any(case["corruption"] for case in cases) else cases[0]["samples"]
    held = 0
    for index in sorted(range(len(cases)), key=lambda index: cases[index]["reads"][-1]):
        case = cases[index]
        size = sum(table_bytes(case, case["branches"]))
        if group and ((len(group) + 1) * runs * (case["reads"][-1] + 1) > tokens or held + size > MOST_TABLE_BYTES):
            yield group
            group, held = [], 0
        group.append(index)
        held += size
    yield group


def final_states(
    model: Any, layout: Layout, strategy: Strategy, budget: Budget, base: BaseRuns, table: Table
) -> torch.Tensor:
    """(sample, read, width): the last block's output at every position that the table's branches read."""
    layers = len(layout["hidden"])
    if strategy != "full" and table["birth"].min() == layers:
        return look_up(base, base["hidden"][-1], states_at_birth(table, layers)[table["is_read"]])
    if strategy in ("plain", "full"):
        return run_plain(model, layout, base, table, skip=strategy == "plain")
    steps = schedule(table, layers, budget["row"])
    return run_packed(model, layout, base, steps, budget["narrow_below"] if strategy == "packed" else 0)


def _run_group(model: Any, layout: Layout, strategy: Strategy, budget: Budget, cases: list[Case]) -> list[Answer]:
    layers, samples, top_k = len(layout["hidden"]), cases[0]["samples"], cases[0]["top_k"]
    table, where = tabulate(cases, layers)
    fits = (1 + samples) * table["span"] <= budget["base"]  # one sample of a long text may exceed any budget
    base = run_base(model, layout, cases, table, budget["narrow_attention"] and fits)
    cut = passes(table, layers, strategy, budget["block"] // samples, budget["row"])
    order = np.concatenate(cut)
    width = max([2, *(len(tokens) for case in cases for tokens in case.get("candidates", ()))])
    scored = [_scored_tokens(case, index, width) for index, case in enumerate(cases)]

    def run_pass(base: BaseRuns, table: Table) -> torch.Tensor:
        return final_states(model, layout, strategy, budget, base, table)

    def pieces() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for rows in cut:
            own, route = take(table, rows), cases[0].get("route")
            states = along(route, run_pass, base, own, layers) if route else run_pass(base, own)
            targets = torch.cat([scored[index] for index in own["case"]])
            yield states.transpose(0, 1).flatten(0, 1).to(base["hidden"][-1].device), targets

    clean = None
    if "candidates" in cases[0]:
        clean = base["hidden"][-1][[index * table["length"] + case["reads"][0] for index, case in enumerate(cases)]]
    log_p, top = read_out_in_batches(model, layout, pieces(), top_k, budget["head"], clean)
    log_p, top = log_p.view(-1, samples, log_p.shape[1]), top[::samples]

    reads = table["is_read"].sum(1)[order]
    first_read = np.empty_like(order)
    first_read[order] = reads.cumsum() - reads
    answers: list[Answer] = []
    for case, branches in zip(cases, where, strict=True):
        read = torch.from_numpy(first_read[branches][:, None] + np.arange(len(case["reads"])))
        wanted, rivals = log_p[read][..., :2].unbind(3)
        answers.append({"p": wanted.sum(1).exp().mean(1), "top": top[read].int()})
        if "rivals" in case:
            answers[-1]["log_p"] = wanted.sum(1).mean(1)
            answers[-1]["margin"] = (wanted - rivals)[:, 0].mean(1) * (1 if case["rivals"] else torch.nan)
        if "candidates" in case:
            answers[-1]["candidates"] = log_p[read, 0, : max(map(len, case["candidates"]))]
            answers[-1]["divergence"] = log_p[read[:, 0], 0, -1]
    return answers


def _scored_tokens(case: Case, index: int, width: int) -> torch.Tensor:
    """(read * sample, token): the target and the rival; or `width` candidates, and then the case's index."""
    if "candidates" in case:
        rows = torch.tensor([[*np.resize(tokens, width).tolist(), index] for tokens in case["candidates"]])
        return rows.repeat_interleave(case["samples"], dim=0)
    rivals = np.resize(case.get("rivals") or [0], case["samples"])
    return torch.cartesian_prod(torch.tensor(case["targets"]), torch.from_numpy(rivals).long())
