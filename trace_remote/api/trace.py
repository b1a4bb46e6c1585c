"""Causal tracing of one fact, as a picture."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import xarray as xr
from matplotlib.figure import Figure

from trace_remote.api.arguments import public
from trace_remote.api.experiments import restore
from trace_remote.api.own_answer import own_answer
from trace_remote.data.fact import Fact
from trace_remote.errors import CallError
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Corruption, Noise
from trace_remote.experiments.restoration import Restoration
from trace_remote.experiments.scores import PROBABILITY, Score
from trace_remote.progress import Progress, no_progress
from trace_remote.report.canvas import Ax, lent_axes
from trace_remote.report.figures import fact_maps
from trace_remote.runs.runner import StorePath

if TYPE_CHECKING:
    from trace_remote.models.model import Model


@dataclass(frozen=True, eq=False)
class Trace:
    """One fact's heat maps and the numbers behind them. A notebook shows the heat maps.

    Attributes:
        fact: The fact that was traced. If no object was given, its object is the model's own answer.
        dataset: What `restore` returns for the fact.
        figure: The matplotlib figure.

    Examples:
        >>> traced = tr.trace(model, fact, noise=tr.Noise(samples=1))
        >>> traced.figure.savefig("trace.pdf")
    """

    fact: Fact
    dataset: xr.Dataset = field(repr=False)
    figure: Figure = field(repr=False)

    def _repr_png_(self) -> bytes | None:
        """None for a figure of the caller's, which pyplot shows."""
        return getattr(self.figure, "_repr_png_", lambda: None)()


@public
def trace(
    model: Model,
    prompt: str | Fact,
    subject: str | None = None,
    *,
    object: str | None = None,
    positions: str = Restoration.positions,
    window: int | str = Restoration.window,
    direct: bool = False,
    noise: Noise = DEFAULT_NOISE,
    corruption: Corruption | None = None,
    score: Score | str = PROBABILITY,
    direction: str = "denoise",
    store: StorePath = None,
    progress: Progress = no_progress,
    ax: Ax = None,
) -> Trace:
    """Trace one fact, and draw its heat maps of tokens by layers: of the hidden state, of attention and of the MLP.

    Args:
        model: A model from `load`.
        prompt: The words before the object, or a whole `Fact`.
        subject: The words of the prompt to corrupt. Leave it out with a `Fact`.
        object: The answer to trace. By default it is the `Fact`'s object, or else the model's `own_answer`.
        positions: The tokens to restore: "all", or "subject_last" for the last subject token alone.
        window: How many layers of attention or MLP are restored together, or "fifth" for a fifth of the model's.
        direct: Also measure `p_held`, for the dataset. It doubles the cost.
        noise: The noise on the subject. It is short for `corruption=`.
        corruption: How the subject is corrupted: a `Noise`, or a `Swap` with a pool of other facts.
        score: What is read from each run: "probability", "log_probability", or a `LogitDifference` with its pool.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.
        store: A folder in which to save the results. Results that are there already are not computed again.
        progress: True for a progress bar, which a notebook shows by default; or a function of (name, done, total).
        ax: Axes to draw on, one for the hidden state and one for each term, in the place of a new figure.

    Returns:
        A `Trace`, which a notebook shows as the heat maps. It holds the `fact`, the `dataset` and the `figure`.

    Examples:
        >>> traced = tr.trace(model, "Kyoto is located in the country of", "Kyoto", noise=tr.Noise(samples=1))
        >>> traced.fact.object, traced.dataset.sizes["layer"]
        ('Japan', 6)
    """
    if ax is not None:
        lent_axes(ax, 1 + len(model.terms))  # before the work
    if isinstance(prompt, Fact) and subject is None:
        fact = prompt if object is None else replace(prompt, object=object, aliases=())
    elif isinstance(prompt, str) and subject is not None:
        fact = own_answer(model, prompt, subject) if object is None else Fact(prompt, subject, object)
    else:
        raise CallError(
            "trace takes a prompt and its subject, or one Fact alone: write tr.trace(model, PROMPT, SUBJECT)."
        )
    choices: dict[str, Any] = {"noise": noise, "corruption": corruption, "score": score, "direction": direction}
    dataset = restore(
        model, fact, positions=positions, window=window, direct=direct, store=store, progress=progress, **choices
    )
    return Trace(fact, dataset, fact_maps(dataset, ax=ax))
