"""Score texts of which many begin alike, as all of a request's neighbours do behind its edited sentence.

A *stem* is a beginning that several rows share. It runs once, and the rest of each row attends to its keys and values.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch

from trace_remote.engine.caches import forked, left_padded, placed
from trace_remote.engine.sites import cache_in
from trace_remote.engine.text.scoring import (
    PASS_COST,
    batches_by_length,
    index_portions,
    padded,
    score_together,
    states_at,
    whole_rows,
)
from trace_remote.engine.tracing import run_trace

if TYPE_CHECKING:
    from collections.abc import Iterator

    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget
    from trace_remote.engine.text.scoring import Continuation, Place, Row, Scored

    Stem = tuple[int, list[int]]
    """Its number of tokens, and the indices of the rows that begin with it."""

SHORTEST_STEM = 4


def score_sharing_stems(
    model: Any, layout: Layout, budget: Budget, continuations: list[Continuation], kept: list[int]
) -> tuple[list[Scored], torch.Tensor]:
    """What `score_texts` gives, and (kept, width): the final states after those continuations' given tokens.

    `kept` are indices, in rising order.
    """
    scores, states = [], []
    for portion in index_portions(continuations):
        own = [index - portion.start for index in kept if portion.start <= index < portion.stop]
        more_scores, more_states = score_together(model, layout, budget, continuations[portion], _stemmed_rows, own)
        scores += more_scores
        states += more_states
    return scores, torch.stack(states) if states else torch.zeros(0, layout["width"])


def _saving(stems: list[Stem]) -> int:
    return sum(length * (len(members) - 1) for length, members in stems)


def _best_stems(rows: list[Row], members: list[int]) -> list[Stem]:
    """Those that save these rows the most tokens, if a row can have only one. Rows are sorted; none begins another."""
    if len(members) < 2:
        return []
    first, last = rows[members[0]][0], rows[members[-1]][0]
    length = next(at for at, token in enumerate(first) if token != last[at])
    branches = itertools.groupby(members, lambda row: rows[row][0][length])
    longer = [stem for _, branch in branches for stem in _best_stems(rows, list(branch))]
    return max(longer, [(length, members)] * (length >= SHORTEST_STEM), key=_saving)


def _stemmed_rows(model: Any, layout: Layout, budget: Budget, rows: list[Row]) -> Iterator[tuple[list[Place], Any]]:
    # The padding around a stem would count towards a sliding window.
    stems = _best_stems(rows, list(range(len(rows)))) if layout["cache"] and not layout["window"] else []
    stems = stems if _saving(stems) > PASS_COST else []
    alone = sorted(set(range(len(rows))).difference(*(members for _, members in stems)))
    for places, states in whole_rows(model, layout, budget, [rows[row] for row in alone]):
        yield [(alone[index], position) for index, position in places], states
    for batch in batches_by_length([length for length, _ in stems], budget["base"] // 2):
        yield from _behind_stems(model, layout, budget, rows, [stems[index] for index in batch])


def _behind_stems(
    model: Any, layout: Layout, budget: Budget, rows: list[Row], stems: list[Stem]
) -> Iterator[tuple[list[Place], Any]]:
    members = [(row, stem, length) for stem, (length, own) in enumerate(stems) for row in own]
    ids, mask = left_padded([rows[own[0]][0][:length] for length, own in stems])
    inside = {(row, at): (stem, at - length) for row, stem, length in members for at in rows[row][1] if at < length}
    reads = torch.tensor(list(inside.values()), dtype=torch.long).view(-1, 2)
    states, cache = run_trace(model, layout, _states_and_cache, reads, **placed(ids, mask))
    if inside:
        yield list(inside), states
    rests = [rows[row][0][length:] for row, _, length in members]
    for batch in batches_by_length([ids.shape[1] + len(rest) for rest in rests], budget["base"]):
        chosen = [members[index] for index in batch]
        order, past = torch.tensor([stem for _, stem, _ in chosen]), forked(cache)
        for each in past.values():
            each.reorder_cache(order)
        behind = {
            (row, at): (index, at - length)
            for index, (row, _, length) in enumerate(chosen)
            for at in rows[row][1]
            if at >= length
        }
        is_text = torch.cat([mask[order], padded([[1] * len(rests[index]) for index in batch])], 1)
        inputs = placed(padded([rests[index] for index in batch]), is_text)
        yield list(behind), run_trace(model, layout, states_at, torch.tensor(list(behind.values())), **inputs, **past)


def _states_and_cache(model: Any, layout: Layout, reads: torch.Tensor) -> tuple[torch.Tensor, Any]:
    states = states_at(model, layout, reads)
    return states, cache_in(model.output)
