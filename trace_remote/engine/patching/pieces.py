"""Run a case that is too large for the budget in pieces, each with some of its branches and noise samples."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trace_remote.engine.patching.base_runs import draw_noise
from trace_remote.engine.patching.branches import simplify
from trace_remote.engine.portions import portions

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.branches import Answer, Case, WireBranch

MOST_TABLE_BYTES = 2**27
"""For the tables and the unaveraged scores of the branches that run together."""


def table_bytes(case: Case, branches: list[WireBranch]) -> list[int]:
    """About what each of these branches takes of that."""
    scores = len(case["reads"]) * case["samples"] * (32 + 20 * case["top_k"])
    return [case["reads"][-1] + scores + 200 * len(patches) for _, patches in branches]


def run_in_pieces(run: Callable[[Case], Answer], case: Case, layout: Layout, tokens: int) -> Answer:
    """`run(case)`, from pieces whose base runs hold at most `tokens`, or else one clean and one corrupted run."""
    layers, most = len(layout["hidden"]), max(tokens // (case["reads"][-1] + 1) - 1, 1)
    if case["samples"] <= most:
        return _run_by_branches(run, case, layers)
    whole: Any = {}
    for share in _shares(case, most, layout["embedding_width"]):
        answer: Any = _run_by_branches(run, share, layers)
        whole.setdefault("top", answer.pop("top"))
        for name, mean in answer.items():
            whole[name] = whole.get(name, 0) + mean.double() * share["samples"] / case["samples"]
    averaged: Any = {name: values if name == "top" else values.float() for name, values in whole.items()}
    return averaged


def concatenate(answers: list[Any]) -> Answer:
    """One answer for all their branches."""
    joined: Any = {name: torch.cat([answer[name] for answer in answers]) for name in answers[0]}
    return joined


def _shares(case: Case, most: int, width: int) -> Iterator[Case]:
    """Cases of at most that many samples, in which each sample keeps its draws, its subject and its rival."""
    corruption = case["corruption"]
    source = np.random.RandomState(corruption["seed"]) if corruption else None
    for samples in np.array_split(np.arange(case["samples"]), -(-case["samples"] // most)):
        share: Case = {**case, "samples": len(samples), "top_k": 0 if samples[0] else case["top_k"]}
        if rivals := case.get("rivals"):
            share["rivals"] = _in_turn(rivals, samples)
        if corruption and source:
            share["corruption"] = {
                **corruption,
                "noise": draw_noise(source, corruption, len(samples), width),
                "subjects": _in_turn(corruption.get("subjects", []), samples),
            }
        yield share


def _in_turn(items: list[Any], samples: np.ndarray) -> list[Any]:
    return [items[sample % len(items)] for sample in samples] if items else []


def _run_by_branches(run: Callable[[Case], Answer], case: Case, layers: int) -> Answer:
    if sum(table_bytes(case, case["branches"])) <= MOST_TABLE_BYTES:
        return run(case)
    # Each piece repeats the base runs, so branches that come to the same are merged first.
    rows: dict[WireBranch, int] = {}
    where = [rows.setdefault(simplify(branch, case, layers), len(rows)) for branch in case["branches"]]
    distinct = list(rows)
    cut = portions(table_bytes(case, distinct), MOST_TABLE_BYTES)
    joined: Any = concatenate([run({**case, "branches": distinct[portion]}) for portion in cut])
    answer: Any = {name: values[where] for name, values in joined.items()}
    return answer
