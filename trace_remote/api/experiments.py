"""The three experiments as functions, and `run` for any other.

Each runs whatever facts it is given and returns their dataset. With a `store`, results are saved as they come, and
those already there are not computed again.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import xarray as xr

from trace_remote.api.arguments import public
from trace_remote.data.fact import Fact
from trace_remote.experiments.corruptions import Noise
from trace_remote.experiments.experiment import Experiment, require_experiment
from trace_remote.experiments.knockout import Knockout
from trace_remote.experiments.restoration import Restoration
from trace_remote.experiments.severing import Severing
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import StorePath, distinct, results

if TYPE_CHECKING:
    from trace_remote.models.model import Model


@public
def run(
    model: Model,
    experiment: Experiment,
    facts: Fact | Iterable[Fact],
    *,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Run any experiment, such as one of your own."""
    require_experiment(experiment)
    return results(model, experiment, store, distinct(facts), progress)


@public
def restore(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    positions: str = Restoration.positions,
    window: int | str = Restoration.window,
    noise: Noise = Restoration.noise,
    store: StorePath = None,
    direct: bool = False,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Corrupt each fact's subject, and restore each module at each token and layer.

    Args:
        positions: "all", or "subject_last" for the last subject token alone.
        window: How many layers of attention or MLP are restored together, or "fifth" for that share of them.
        direct: Also measure `p_held`, the clean run with that one state corrupted. It doubles the cost.
    """
    return run(model, Restoration(positions, window, noise, direct=direct), facts, store=store, progress=progress)


@public
def sever(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    noise: Noise = Severing.noise,
    store: StorePath = None,
    layers: int | Iterable[int] | None = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Restore the last subject token's hidden state, with its attention or MLP pinned to the corrupted run.

    Args:
        layers: Pin only this layer, or these. A pin acts only above the restored layer.
    """
    return run(model, Severing(noise, layers=layers), facts, store=store, progress=progress)


@public
def knockout(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    store: StorePath = None,
    span: int = Knockout.span,
    positions: str = Knockout.positions,
    readout: str = Knockout.readout,
    top: int = Knockout.top,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Zero attention's or the MLP's updates from each layer on, and keep the top tokens of the final state.

    Args:
        span: How many layers are zeroed together.
        positions: Where they are zeroed: "subject_last" or "all".
        readout: Whose final state is read: "subject_last" or "last".
        top: How many tokens to keep.
    """
    return run(
        model, Knockout(span=span, positions=positions, readout=readout, top=top), facts, store=store, progress=progress
    )
