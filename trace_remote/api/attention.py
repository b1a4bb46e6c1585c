"""Looking closer, as functions: heads, edges, the subject's top tokens, and the user's own patches.

They take facts and a `store` as those of `api.py` do.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import xarray as xr

from trace_remote.api.arguments import public
from trace_remote.api.experiments import run
from trace_remote.data.fact import Fact
from trace_remote.experiments.corruptions import Noise
from trace_remote.experiments.edges import EdgeKnockout
from trace_remote.experiments.heads import HeadKnockout, HeadRestoration
from trace_remote.experiments.lens import Lens
from trace_remote.experiments.patching import Patch, Patching
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import StorePath

if TYPE_CHECKING:
    from trace_remote.models.model import Model


@public
def restore_heads(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    positions: str = HeadRestoration.positions,
    window: int = HeadRestoration.window,
    noise: Noise = HeadRestoration.noise,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Corrupt each fact's subject, and restore each attention head of each layer.

    Args:
        positions: Where: "subject_last", "subject", "last" or "all". Several tokens are restored together.
        window: In how many layers the head of that number is restored together.
    """
    return run(
        model, HeadRestoration(positions=positions, window=window, noise=noise), facts, store=store, progress=progress
    )


@public
def knockout_heads(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    positions: str = HeadKnockout.positions,
    window: int = HeadKnockout.window,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Zero each attention head of each layer on the clean prompt. The arguments are those of `restore_heads`."""
    return run(model, HeadKnockout(positions=positions, window=window), facts, store=store, progress=progress)


@public
def knockout_edges(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    window: int = EdgeKnockout.window,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Stop the last token attending to the subject, the other tokens or itself, in a window around each layer."""
    return run(model, EdgeKnockout(window=window), facts, store=store, progress=progress)


@public
def lens(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    top: int = Lens.top,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """The `top` tokens of the last subject token's state after each layer."""
    return run(model, Lens(top=top), facts, store=store, progress=progress)


@public
def patch(
    model: Model,
    facts: Fact | Iterable[Fact],
    branches: Mapping[Any, Patch | Iterable[Patch]],
    *,
    noise: Noise | None = None,
    into: str | None = None,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """p(object) under your own patches, as `p_patched` by `branch`.

    Args:
        branches: From each one's label to the patches that it makes together.
        noise: How the subject is corrupted. Without it there is only the clean run.
        into: The run to patch, "clean" or "corrupted". By default, with noise, a branch whose values are all
            "corrupted" goes into the clean run, and any other into the corrupted one.
    """
    experiment = Patching(branches, noise, into)
    return experiment.with_runs(run(model, experiment, facts, store=store, progress=progress))
