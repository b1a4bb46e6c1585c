"""Score continuations of many texts, with no patch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from trace_remote.engine.patching.readout import read_out_in_batches
from trace_remote.engine.portions import portions
from trace_remote.engine.sites import module_at, state_of
from trace_remote.engine.tracing import apply_changes, run_trace, skip_head

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget

Continuation: TypeAlias = tuple[list[int], list[int]]
"""The tokens that are given, and those that are scored after them."""

PASS_COST = 40
"""Fetching the weights for one more pass costs about as much as this many tokens of padding."""
MOST_INDEX_BYTES = 2**26
"""For the lists that say where the texts that run together are read."""


def batches_by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Indices of rows that share a pass of at most that many tokens, with little padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: lengths[index]):
        padding = len(batch) * lengths[index] - sum(lengths[other] for other in batch)
        if batch and ((len(batch) + 1) * lengths[index] > tokens or padding > max(PASS_COST, tokens // 30)):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def padded(rows: Sequence[Sequence[int]]) -> torch.Tensor:
    """(row, position). The padding follows the text, where a causal model can't see it."""
    length = max(len(row) for row in rows)
    return torch.tensor([[*row, *[0] * (length - len(row))] for row in rows], dtype=torch.long)


def score_texts(
    model: Any, layout: Layout, budget: Budget, continuations: list[Continuation]
) -> list[tuple[list[float], list[int]]]:
    """For each scored token of each continuation: its log-probability, and the likeliest token in its place."""
    cut = portions([32 * len(given) + 1000 * len(scored) for given, scored in continuations], MOST_INDEX_BYTES)
    return [answer for portion in cut for answer in _score_together(model, layout, budget, continuations[portion])]


def _score_together(
    model: Any, layout: Layout, budget: Budget, continuations: list[Continuation]
) -> list[tuple[list[float], list[int]]]:
    texts = [(*given, *scored[:-1]) for given, scored in continuations]
    # A text that begins another needs no row of its own, and sorting puts it just before that one.
    rows: list[tuple[int, ...]] = []
    row_of = {}
    for text in sorted(set(texts), reverse=True):
        if not rows or rows[-1][: len(text)] != text:
            rows.append(text)
        row_of[text] = len(rows) - 1
    wanted: list[dict[int, dict[int, None]]] = [{} for _ in rows]
    for text, (given, scored) in zip(texts, continuations, strict=True):
        for position, token in enumerate(scored, len(given) - 1):
            wanted[row_of[text]].setdefault(position, {})[token] = None

    batches = list(batches_by_length([len(row) for row in rows], budget["block"]))
    places = [(row, position) for batch in batches for row in batch for position in wanted[row]]
    targets = padded([list(wanted[row][position]) for row, position in places])
    sizes = [sum(len(wanted[row]) for row in batch) for batch in batches]
    states = (_final_states(model, layout, [(rows[row], wanted[row]) for row in batch]) for batch in batches)
    with torch.no_grad():
        log_p, top = read_out_in_batches(
            model, layout, zip(states, targets.split(sizes), strict=True), 1, budget["head"]
        )
    found = {
        (row, position): (dict(zip(wanted[row][position], values, strict=False)), best)
        for (row, position), values, (best,) in zip(places, log_p.tolist(), top.tolist(), strict=True)
    }
    answers = []
    for text, (given, scored) in zip(texts, continuations, strict=True):
        read = [(*found[row_of[text], position], token) for position, token in enumerate(scored, len(given) - 1)]
        answers.append(([log_p[token] for log_p, _, token in read], [best for _, best, _ in read]))
    return answers


def _final_states(model: Any, layout: Layout, rows: list[tuple[Sequence[int], Iterable[int]]]) -> torch.Tensor:
    """Of rows of tokens, each at its own positions."""
    reads = torch.tensor([(index, position) for index, (_, positions) in enumerate(rows) for position in positions])
    return run_trace(model, layout, _states_at, reads, input_ids=padded([ids for ids, _ in rows]))


def _states_at(model: Any, layout: Layout, reads: torch.Tensor) -> torch.Tensor:
    apply_changes(model, layout)
    states = state_of(module_at(model, layout["hidden"][-1]).output)[reads[:, 0], reads[:, 1]]
    skip_head(model, layout)
    return states
