"""Give a part of a block that treats each token alone only the tokens that need it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trace_remote.engine.patching.base_runs import to_device
from trace_remote.engine.sites import claim, first_argument, module_at, tensor_of, with_first_argument, with_tensor
from trace_remote.engine.tracing import apply_change

if TYPE_CHECKING:
    from collections.abc import Callable

    from trace_remote.engine.changes import Site
    from trace_remote.engine.layout import Layout


def select(states: torch.Tensor, tokens: np.ndarray) -> torch.Tensor:
    """`states[:, tokens]`, as one copy of whole rows, which is several times faster."""
    samples, count, width = states.shape
    rows = (np.arange(samples)[:, None] * count + tokens).ravel()
    return states.reshape(-1, width).index_select(0, to_device(rows, states)).view(samples, -1, width)


def run_narrowly(
    model: Any,
    layout: Layout,
    paths: tuple[str, str],
    needed: np.ndarray,
    site: Site | None = None,
    known: tuple[np.ndarray, torch.Tensor] | None = None,
    inside: Callable[[np.ndarray], None] | None = None,
) -> None:
    """Inside a trace: from the first module's input to the second's output, run only each sample's `needed` tokens.

    `site` is an editable matrix on the way. `known` has tokens and their outputs (sample, token, width). The rest get
    any token's output, so nothing may read them. `inside` is given the tokens that run, before the site is reached.
    """
    entry, end = (module_at(model, path) for path in paths)
    inputs = entry.inputs
    wide = first_argument(inputs)
    tokens = np.flatnonzero(needed) if needed.any() else np.array([0])
    narrow = select(wide.reshape(-1, needed.size, wide.shape[-1]), tokens)
    entry.inputs = with_first_argument(inputs, narrow if wide.ndim == 3 else narrow.flatten(0, 1))
    if inside:
        inside(tokens)
    if site:
        apply_change(model, layout, site)
    output = end.output
    found = tensor_of(output)
    found = found if found.requires_grad else claim(found)
    widened = select(found.reshape(*narrow.shape[:2], -1), (needed.cumsum() - 1).clip(min=0))
    if known and len(known[0]):
        widened[:, to_device(known[0], widened)] = known[1].to(widened)
    end.output = with_tensor(output, widened.view(*wide.shape[:-1], -1))
