"""Decide, block by block, which token states have to be computed at all, and lay them out in short rows.

A patch at token t and layer l changes nothing before t or below l, and branches that have been patched alike so far
(a *lineage*) are in the same state. So each block gets one *slot* for each distinct state that somebody needs, and
the unchanged tokens before them only as context to attend to. No tensor is touched here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

import numpy as np

from trace_remote.engine.patching.branches import (
    READ_BY_LATER_TOKENS,
    SITES,
    base_refs,
    first_slot,
    is_of_kind,
    replacements,
    states_at_birth,
    whole,
)

if TYPE_CHECKING:
    from collections.abc import Iterator

    from trace_remote.engine.patching.branches import Table

CONTEXT = -1


class Step(TypedDict):
    """One block's work. Every array is (row, slot)."""

    state: np.ndarray
    """The slot's input: a ref, or past the refs a slot of the step before."""
    position: np.ndarray
    lineage: np.ndarray
    """CONTEXT for a token of the base run."""
    base: np.ndarray
    start: np.ndarray
    """The slot sees the context before this position."""
    is_key: np.ndarray
    """Whether later tokens attend to it. A state that is computed twice, under different patches, is a key once."""
    hidden: np.ndarray
    attn: np.ndarray
    mlp: np.ndarray
    qkv: np.ndarray
    """The refs or codes that patch these sites, or -1."""
    is_wanted: np.ndarray
    """Whether anything reads its output."""


def schedule(table: Table, layers: int, row_length: int) -> Iterator[tuple[Step | None, np.ndarray]]:
    """For each block its step (None where it needn't run), and where the states that are read lie after it.

    Each is worked out when it is asked for, so that a GPU has the block before to get on with.
    """
    first = int(table["birth"].min())
    unchanged = base_refs(table)
    positions = np.arange(table["length"])
    exists = positions < table["end"][:, None]
    state = states_at_birth(table, first)
    yield from [(None, state[table["is_read"]])] * first
    for layer in range(first, layers):
        codes = replacements(table, layer)
        hidden, qkv = whole(codes[0]), codes[-1]
        # What later tokens see of each token in this layer: its state, and any patch of its keys or values.
        seen = [state]
        differs = state != unchanged
        if table["parts"] and (is_keyed := is_of_kind(table, qkv, READ_BY_LATER_TOKENS)).any():
            seen.append(np.where(is_keyed, qkv, -1))
            differs |= is_keyed
        changed = np.logical_or.accumulate(differs, axis=1) & exists
        wanted = (changed | (codes >= 0).any(axis=0)) & (hidden < 0)
        if layer == layers - 1:
            wanted &= table["is_read"]
        after = np.where(hidden >= 0, hidden, unchanged)
        step = None
        if wanted.any():
            step, slots = _plan_step(table, seen, changed, wanted, codes, row_length)
            after[wanted] = first_slot(table) + slots
        state = after
        yield step, state[table["is_read"]]


def _runs(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct tuples of `keys` in sorted order: each element's number, and each number's first element."""
    stacked = np.array(keys)
    order = np.lexsort(stacked[::-1])
    is_new = np.ones(len(order), dtype=bool)
    is_new[1:] = (stacked[:, order[1:]] != stacked[:, order[:-1]]).any(axis=0)
    numbers = np.empty_like(order)
    numbers[order] = is_new.cumsum() - 1
    return numbers, order[is_new]


def _plan_step(
    table: Table, seen: list[np.ndarray], changed: np.ndarray, wanted: np.ndarray, codes: np.ndarray, row_length: int
) -> tuple[Step, np.ndarray]:
    """A step, and the flat slot in it of each wanted token."""
    length, state = table["length"], seen[0]
    start = np.where(changed.any(axis=1), changed.argmax(axis=1), length)
    lineage, _ = _runs(table["base"], start, *np.hstack(seen).T)

    branch, position = np.nonzero(wanted)
    number, firsts = _runs(lineage[branch], position, *(row for row in codes[:, wanted] if row.max() >= 0))
    branch, position = branch[firsts], position[firsts]
    # A changed token whose output nobody wants must still be there for later tokens to attend to.
    unserved = np.zeros((lineage.max() + 1, length), dtype=bool)
    unserved[lineage[branch], position] = True
    unserved = np.logical_or.accumulate(unserved[:, ::-1], axis=1)[:, ::-1] & ~unserved
    extra_branch, extra_position = np.nonzero(changed & unserved[lineage])
    if len(extra_branch):
        _, firsts = _runs(lineage[extra_branch], extra_position)
        extra_branch, extra_position = extra_branch[firsts], extra_position[firsts]
    is_wanted = np.arange(len(branch) + len(extra_branch)) < len(branch)
    branch, position = np.concatenate([branch, extra_branch]), np.concatenate([position, extra_position])

    token = lineage[branch] * length + position
    order = np.argsort(token, kind="stable")
    branch, position, token, is_wanted = branch[order], position[order], token[order], is_wanted[order]
    is_key = changed[branch, position] & (np.diff(token, prepend=-1) > 0)

    base = table["base"][branch]
    slot, context_slot, context_base, context_position, shape = _lay_out(
        lineage[branch], base, np.minimum(start[branch], position), row_length
    )

    def field(values: np.ndarray, context: np.ndarray | int, padding: int) -> np.ndarray:
        filled = np.full(shape[0] * shape[1], padding, dtype=values.dtype)
        filled[slot] = values
        filled[context_slot] = context
        return filled.reshape(shape)

    patched = {site: field(row, -1, -1) for site, row in zip(SITES, codes[:, branch, position], strict=True)}
    step: Step = {
        "state": field(state[branch, position], context_base + context_position, 2 * table["span"]),
        "position": field(position, context_position, 0),
        "lineage": field(lineage[branch], CONTEXT, CONTEXT),
        "base": field(base, context_base, -1),
        "start": field(start[branch], 0, 0),
        "is_key": field(is_key, True, False),
        "hidden": patched["hidden"],
        "attn": patched["attn"],
        "mlp": patched["mlp"],
        "qkv": patched["qkv"],
        "is_wanted": field(is_wanted, False, False),
    }
    return step, slot[np.argsort(order)][number]


def _lay_out(
    lineage: np.ndarray, base: np.ndarray, context: np.ndarray, row_length: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, tuple[int, int]]:
    """Share sorted tokens among rows of even length, whole lineages together, behind the context that they need.

    Returns each token's flat slot; the context tokens' flat slots, bases and positions; and (rows, slots).
    """
    _, firsts, owner, sizes = np.unique(lineage, return_index=True, return_inverse=True, return_counts=True)
    # Every row repeats the context, so a long one calls for long rows.
    rows = max(1, round(len(lineage) / max(row_length, min(4 * context.max(), 256))))
    middles = (firsts + sizes / 2) * rows / len(lineage)
    row = np.unique(middles.astype(int), return_inverse=True)[1][owner]

    block, block_firsts = _runs(row, base)
    lengths = np.zeros(len(block_firsts), dtype=int)
    np.maximum.at(lengths, block, context)
    context_block = np.repeat(np.arange(len(lengths)), lengths)
    context_position = np.arange(len(context_block)) - (lengths.cumsum() - lengths)[context_block]

    all_rows = np.concatenate([row[block_firsts][context_block], row])
    counts = np.bincount(all_rows)
    order = np.argsort(all_rows, kind="stable")
    width = int(counts.max())
    slots = np.empty_like(order)
    slots[order] = all_rows[order] * width + np.arange(len(order)) - (counts.cumsum() - counts)[all_rows[order]]
    split = len(context_block)
    return slots[split:], slots[:split], base[block_firsts][context_block], context_position, (len(counts), width)
