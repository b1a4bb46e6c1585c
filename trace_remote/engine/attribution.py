"""Estimate what patching each head or neuron would do, from gradients. On NDIF, a trusted job.

The estimate is (source activation - base activation) times the gradient of the logit difference. The gradient is
taken at some points on the line from the base prompt's embeddings (0) to the source's (1), and averaged.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import torch

from trace_remote.engine.activations import read_site
from trace_remote.engine.caches import cache_of_run, forked
from trace_remote.engine.sites import module_at
from trace_remote.engine.text.scoring import batches_by_length, padded
from trace_remote.engine.tracing import run_trace, skip_head

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget


class Contrast(TypedDict):
    """One pair."""

    base: list[int]
    source: list[int]
    """The prompts of the run that is patched, and of the run that values come from."""
    positions: list[int]
    """The tokens that are patched."""
    continuations: list[list[int]]
    """What follows the prompt in each of the pair's rows."""
    answers: list[tuple[int, list[int]]]
    foils: list[tuple[int, list[int]]]
    """Each with the row that continues as it does."""


def estimate_effects(
    model: Any, layout: Layout, budget: Budget, contrasts: list[Contrast], site: str, points: list[float]
) -> list[torch.Tensor]:
    """For each pair, (layer, head or neuron): the estimated change of the logit difference."""
    sizes = [len(own["continuations"]) * (len(own["base"]) + len(own["continuations"][0])) for own in contrasts]
    found: dict[int, torch.Tensor] = {}
    # The backward pass needs some three times what a base run keeps of a token.
    for batch in batches_by_length(sizes, budget["base"] // 3):
        with torch.no_grad():
            effects = _estimate(model, layout, [contrasts[index] for index in batch], site, points)
        found.update(zip(batch, effects, strict=True))
    return [found[index] for index in range(len(contrasts))]


def _estimate(
    model: Any, layout: Layout, contrasts: list[Contrast], site: str, points: list[float]
) -> list[torch.Tensor]:
    rows = [(own, after) for own in contrasts for after in own["continuations"]]
    base, source = (padded([own[run] + after for own, after in rows]) for run in ("base", "source"))
    # Tokens before the first difference are the same in every pass, so they run once.
    cut = int((base != source).any(0).int().argmax()) if layout["cache"] else 0
    past = run_trace(model, layout, cache_of_run, input_ids=base[:, :cut], use_cache=True) if cut else {}
    is_patched = torch.zeros(base.shape)
    for row, (own, _) in enumerate(rows):
        is_patched[row, own["positions"]] = 1

    def run(ids: torch.Tensor, *arguments: Any) -> Any:
        inputs = {"input_ids": ids[:, cut:], "use_cache": bool(cut), **(forked(past) if past else {})}
        for name in past:
            inputs[name].reorder_cache(torch.arange(len(ids)) % len(rows))
        return run_trace(model, layout, _run, site, *arguments, **inputs)

    reads = [
        (row, len(own["base"]) - 1 - cut + at) for row, (own, after) in enumerate(rows) for at in range(len(after) + 1)
    ]
    embeddings, both, _ = run(torch.cat([base, source]), None, [])
    changes = [there.float() - here.float() for here, there in (values.chunk(2) for values in both)]
    gradients: list[Any] = [0] * len(changes)
    for point in points:
        with torch.enable_grad():
            _, values, log_p = run(base, embeddings[: len(rows)].lerp(embeddings[len(rows) :], point), reads)
            slopes = torch.autograd.grad(_logit_differences(contrasts, log_p), values)
        gradients = [total + slope.float() / len(points) for total, slope in zip(gradients, slopes, strict=True)]
    by_layer = []
    for change, gradient in zip(changes, gradients, strict=True):
        effect = (change * gradient).view(len(rows), -1, change.shape[-1])
        effect = (effect * is_patched[:, cut:, None].to(effect.device)).sum(1).cpu()
        by_layer.append(effect.view(len(rows), layout["heads"], -1).sum(2) if site == "heads" else effect)
    by_row = torch.nn.utils.rnn.pad_sequence([effect.T for effect in by_layer], padding_value=torch.nan).permute(
        2, 1, 0
    )
    return [own.sum(0) for own in by_row.split([len(own["continuations"]) for own in contrasts])]


def _run(
    model: Any, layout: Layout, site: str, between: torch.Tensor | None, reads: list[tuple[int, int]]
) -> tuple[torch.Tensor, list[torch.Tensor], torch.Tensor | None]:
    """The tokens' own embeddings; and with `between` in their place, the site and the reads' log-probabilities."""
    embedding = module_at(model, layout["embedding"])
    start = embedding.output.detach().clone()
    if between is not None:
        embedding.output = between.requires_grad_().clone()  # some models scale it in place
    values = read_site(model, layout, site, range(len(layout["hidden"])))
    if not reads:
        skip_head(model, layout)
        return start, values, None
    head = module_at(model, layout["head"])
    head.input = head.input[tuple(torch.tensor(reads).T)][None]
    return start, values, model.output.logits[0].float().log_softmax(1)


def _logit_differences(contrasts: list[Contrast], log_p: torch.Tensor) -> torch.Tensor:
    """Their sum over the pairs, from the log-probabilities (read, vocabulary) of all rows."""
    by_row = iter(log_p.split([len(after) + 1 for own in contrasts for after in own["continuations"]]))
    total = log_p.new_zeros(())
    for own in contrasts:
        rows = [next(by_row) for _ in own["continuations"]]
        for sign, texts in ((1, own["answers"]), (-1, own["foils"])):
            each = torch.stack([rows[row][range(len(ids)), ids].sum() for row, ids in texts])
            total = total + sign * each.logsumexp(0)
    return total
