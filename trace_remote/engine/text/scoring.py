"""Score continuations of many texts, with no patch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from trace_remote.engine.patching.readout import read_out_in_batches
from trace_remote.engine.portions import portions
from trace_remote.engine.sites import module_at, state_of
from trace_remote.engine.tracing import apply_changes, run_trace, skip_head

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence

    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget

Continuation: TypeAlias = tuple[list[int], list[int]]
"""The tokens that are given, and those that are scored after them."""
Scored: TypeAlias = tuple[list[float], list[int]]
"""For each scored token: its log-probability, and the likeliest token in its place."""
Row: TypeAlias = tuple[tuple[int, ...], list[int]]
"""Tokens, and the positions at which they are read."""
Place: TypeAlias = tuple[int, int]
"""A row's index and a position."""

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


def score_texts(model: Any, layout: Layout, budget: Budget, continuations: list[Continuation]) -> list[Scored]:
    """For each scored token of each continuation: its log-probability, and the likeliest token in its place."""
    return [
        scored
        for portion in index_portions(continuations)
        for scored in score_together(model, layout, budget, continuations[portion], whole_rows)[0]
    ]


def index_portions(continuations: list[Continuation]) -> Iterable[slice]:
    return portions([32 * len(given) + 1000 * len(scored) for given, scored in continuations], MOST_INDEX_BYTES)


def score_together(
    model: Any,
    layout: Layout,
    budget: Budget,
    continuations: list[Continuation],
    read: Callable[[Any, Layout, Budget, list[Row]], Iterator[tuple[list[Place], torch.Tensor]]],
    kept: Sequence[int] = (),
) -> tuple[list[Scored], list[torch.Tensor]]:
    """The scores, and the final state after the given tokens of each continuation whose index is `kept`."""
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
    width = max(len(tokens) for row in wanted for tokens in row.values())
    starts = [(row_of[texts[index]], len(continuations[index][0]) - 1) for index in kept]
    states: dict[Place, Any] = dict.fromkeys(starts)
    places: list[Place] = []

    def pieces() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for here, values in read(model, layout, budget, list(zip(rows, map(list, wanted), strict=True))):
            places.extend(here)
            states.update({place: values[at].float().cpu().clone() for at, place in enumerate(here) if place in states})
            yield values, torch.tensor([[*wanted[row][position], *[0] * width][:width] for row, position in here])

    with torch.no_grad():
        log_p, top = read_out_in_batches(model, layout, pieces(), 1, budget["head"])
    found = {
        (row, position): (dict(zip(wanted[row][position], values, strict=False)), best)
        for (row, position), values, (best,) in zip(places, log_p.tolist(), top.tolist(), strict=True)
    }
    answers = []
    for text, (given, scored) in zip(texts, continuations, strict=True):
        own = [(*found[row_of[text], position], token) for position, token in enumerate(scored, len(given) - 1)]
        answers.append(([log_p[token] for log_p, _, token in own], [best for _, best, _ in own]))
    return answers, [states[place] for place in starts]


def whole_rows(model: Any, layout: Layout, budget: Budget, rows: list[Row]) -> Iterator[tuple[list[Place], Any]]:
    """The places that are read and their final states, a pass at a time."""
    for batch in batches_by_length([len(ids) for ids, _ in rows], budget["block"]):
        reads = [(index, position) for index, row in enumerate(batch) for position in rows[row][1]]
        ids = padded([rows[row][0] for row in batch])
        states = run_trace(model, layout, states_at, torch.tensor(reads), input_ids=ids)
        yield [(batch[index], position) for index, position in reads], states


def states_at(model: Any, layout: Layout, reads: torch.Tensor) -> torch.Tensor:
    apply_changes(model, layout)
    states = state_of(module_at(model, layout["hidden"][-1]).output)[reads[:, 0], reads[:, 1]]
    skip_head(model, layout)
    return states
