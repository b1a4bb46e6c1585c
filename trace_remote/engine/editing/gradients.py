"""The gradients that a trained editor reads, and those by which it is trained. On NDIF, a trusted job.

No matrix is ever formed. A gradient, and an editor's update, is a sum of outer products, and is kept as their factors.
So each row of a batch can have an update of its own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

import torch
from torch.nn.utils.rnn import pad_sequence

from trace_remote.engine.changes import projection_path
from trace_remote.engine.sites import module_at
from trace_remote.engine.text.scoring import batches_by_length, padded
from trace_remote.engine.tracing import apply_change, apply_changes, run_trace, skip_blocks, skip_head

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget
    from trace_remote.engine.text.scoring import Continuation

Factors: TypeAlias = tuple[torch.Tensor, torch.Tensor]
"""Values (term, out) and keys (term, in). They stand for the matrix values.T @ keys."""

MEMO_BYTES = 2**28
"""For the lower blocks' outputs, which are the same each time that a text comes round."""


class Gradient(TypedDict):
    """Of the mean NLL of a continuation."""

    factors: list[Factors]
    """For each layer's MLP output matrix, with a term for each token that has a gradient there."""
    likeliest: list[int]
    """The model's own choice in the place of each scored token."""


class Trial(TypedDict):
    """A text to run under one of several updates."""

    update: int
    text: Continuation
    is_kept: bool
    """Whether its loss is KL(unedited || edited) in the places of its scored tokens, and not their NLL."""
    weight: float


class Trials(TypedDict):
    losses: list[float]
    """For each trial, the mean over its scored tokens."""
    are_right: list[bool]
    """Whether all its scored tokens are the likeliest."""
    gradients: list[torch.Tensor]
    """Of the weighted sum of the losses, for each tensor of the updates in turn. Empty unless asked for."""


def read_gradients(
    model: Any, layout: Layout, budget: Budget, layers: list[int], texts: list[Continuation], memo: dict
) -> list[Gradient]:
    """`memo` keeps the lower blocks' outputs for the next call, and must be emptied when the model changes."""
    found: dict[int, Gradient] = {}
    for batch in _batches(budget, texts):
        with torch.enable_grad():
            read = _gradients(model, layout, layers, [texts[index] for index in batch], memo)
        found.update(zip(batch, read, strict=True))
    return [found[index] for index in range(len(texts))]


def _gradients(model: Any, layout: Layout, layers: list[int], texts: list[Continuation], memo: dict) -> list[Gradient]:
    keys, probes = [], []

    def probe(index: int, inputs: torch.Tensor) -> torch.Tensor:
        keys.append(inputs.detach().cpu())
        probes.append(inputs.new_zeros(*inputs.shape[:2], layout["width"]).requires_grad_())
        return probes[-1]

    log_p = _run(model, layout, layers, texts, probe, memo)
    loss = torch.stack([_nll(own, scored) for own, (_, scored) in zip(log_p, texts, strict=True)]).sum()
    values = [gradient.cpu() for gradient in torch.autograd.grad(loss, probes)]
    found: list[Gradient] = []
    for row, own in enumerate(log_p):
        pairs = [(value[row], key[row]) for value, key in zip(values, keys, strict=True)]
        used = [value.any(1) & key.any(1) for value, key in pairs]
        factors = [(value[tokens], key[tokens]) for (value, key), tokens in zip(pairs, used, strict=True)]
        found.append({"factors": factors, "likeliest": own.argmax(1).tolist()})
    return found


def try_updates(
    model: Any,
    layout: Layout,
    budget: Budget,
    layers: list[int],
    updates: list[list[Factors]],
    trials: list[Trial],
    with_gradients: bool,
    memo: dict,
) -> Trials:
    """Each update has factors for each layer. See `read_gradients` for the `memo`."""
    leaves = [[[part.detach().requires_grad_() for part in factors] for factors in update] for update in updates]
    flat = [part for update in leaves for factors in update for part in factors]
    gradients = [torch.zeros_like(part) for part in flat] if with_gradients else []
    losses, are_right = [0.0] * len(trials), [False] * len(trials)
    for batch in _batches(budget, [trial["text"] for trial in trials]):
        own = [trials[index] for index in batch]
        with torch.set_grad_enabled(with_gradients):
            found, right = _losses(model, layout, layers, leaves, own, memo)
            total = (found * torch.tensor([trial["weight"] for trial in own])).sum()
        if with_gradients:
            for gradient, more in zip(gradients, torch.autograd.grad(total, flat, materialize_grads=True), strict=True):
                gradient += more
        for index, loss, is_right in zip(batch, found.tolist(), right, strict=True):
            losses[index], are_right[index] = loss, is_right
    return {"losses": losses, "are_right": are_right, "gradients": gradients}


def _losses(
    model: Any, layout: Layout, layers: list[int], updates: list[Any], trials: list[Trial], memo: dict
) -> tuple[torch.Tensor, list[bool]]:
    def shift(index: int, inputs: torch.Tensor) -> torch.Tensor:
        values, keys = (
            pad_sequence([updates[trial["update"]][index][part] for trial in trials], batch_first=True).to(
                inputs.device
            )
            for part in (0, 1)
        )
        return inputs @ keys.mT @ values

    kept = [trial["text"] for trial in trials if trial["is_kept"]]
    with torch.no_grad():
        unedited = iter(_run(model, layout, layers, kept, None, memo) if kept else ())
    losses, are_right = [], []
    edited = _run(model, layout, layers, [trial["text"] for trial in trials], shift, memo)
    for trial, log_p in zip(trials, edited, strict=True):
        if trial["is_kept"]:
            before = next(unedited)
            losses.append((before.exp() * (before - log_p)).sum(1).mean())
        else:
            losses.append(_nll(log_p, trial["text"][1]))
        are_right.append(log_p.argmax(1).tolist() == trial["text"][1])
    return torch.stack(losses).cpu(), are_right


def _nll(log_p: torch.Tensor, scored: list[int]) -> torch.Tensor:
    return -log_p.gather(1, torch.tensor(scored, device=log_p.device)[:, None]).mean()


def _batches(budget: Budget, texts: list[Continuation]) -> Iterator[list[int]]:
    # The backward pass needs some three times what a base run keeps of a token.
    return batches_by_length([len(given) + len(scored) - 1 for given, scored in texts], budget["base"] // 3)


def _run(
    model: Any,
    layout: Layout,
    layers: list[int],
    texts: list[Continuation],
    shift: Callable[[int, torch.Tensor], torch.Tensor] | None,
    memo: dict,
) -> tuple[torch.Tensor, ...]:
    """Each text's log-probabilities (scored, vocabulary).

    `shift` takes a layer's place in `layers` and its MLP's keys (row, token, in), and gives what the values gain.
    """
    rows = [(*given, *scored[:-1]) for given, scored in texts]
    ids, below = padded(rows), _below(model, layout, layers[0], rows, memo)
    reads = [
        row * ids.shape[1] + len(given) - 1 + place
        for row, (given, scored) in enumerate(texts)
        for place in range(len(scored))
    ]

    def upper_blocks(model: Any, layout: Layout) -> torch.Tensor:
        skip_blocks(model, layout, range(layers[0]), below)
        first = (layers[0], "")
        for index, layer in enumerate(layers if shift else []):
            apply_changes(model, layout, first, (layer, "mlp"))
            projection = module_at(model, projection_path(layout, (layer, "mlp")))
            added = shift(index, projection.input.reshape(*ids.shape, -1).float())  # type: ignore[misc]
            apply_change(model, layout, (layer, "mlp"))
            values = projection.output
            projection.output = (values + added.to(values.device).view_as(values)).to(values.dtype)
            first = (layer + 1, "")
        apply_changes(model, layout, first)
        head = module_at(model, layout["head"])
        head.input = head.input.flatten(0, 1)[reads][None]
        return model.output.logits[0].float().log_softmax(1)

    return run_trace(model, layout, upper_blocks, input_ids=ids).split([len(scored) for _, scored in texts])


def _below(model: Any, layout: Layout, layer: int, rows: list[tuple[int, ...]], memo: dict) -> torch.Tensor:
    """The input (row, token, width) of that layer's block."""
    if new := [row for row in dict.fromkeys(rows) if row not in memo]:
        with torch.no_grad():
            states = run_trace(model, layout, _block_input, layer, input_ids=padded(new))
        memo.update({row: own[: len(row)].cpu().clone() for row, own in zip(new, states, strict=True)})
    below = pad_sequence([memo[row] for row in rows], batch_first=True).to(model.device)
    if len(memo) * below[0].nbytes > MEMO_BYTES:
        memo.clear()
    return below


def _block_input(model: Any, layout: Layout, layer: int) -> torch.Tensor:
    apply_changes(model, layout, stop=(layer, ""))
    hidden = module_at(model, layout["hidden"][layer]).input.clone()
    skip_blocks(model, layout, range(layer, len(layout["hidden"])), hidden)
    skip_head(model, layout)
    return hidden


def embed(model: Any, layout: Layout, budget: Budget, rows: list[list[int]]) -> list[torch.Tensor]:
    """Each row's token embeddings (token, width)."""
    with torch.no_grad():
        embeddings = run_trace(
            model, layout, _embeddings, input_ids=torch.tensor([[token] for row in rows for token in row])
        )
    return list(embeddings[:, 0].float().cpu().split([len(row) for row in rows]))


def _embeddings(model: Any, layout: Layout) -> torch.Tensor:
    embeddings = module_at(model, layout["embedding"]).output.clone()
    hidden = embeddings.new_zeros(*embeddings.shape[:2], layout["width"])
    skip_blocks(model, layout, range(len(layout["hidden"])), hidden)
    skip_head(model, layout)
    return embeddings
