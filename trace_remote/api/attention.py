"""Looking closer, as functions: single heads, edges of attention, and the subject's top tokens."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import xarray as xr

from trace_remote.api.arguments import public
from trace_remote.api.experiments import run
from trace_remote.data.fact import Fact
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Corruption, Noise
from trace_remote.experiments.edges import EdgeKnockout
from trace_remote.experiments.heads import HeadKnockout, HeadRestoration
from trace_remote.experiments.lens import Lens
from trace_remote.experiments.scores import PROBABILITY, Score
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
    noise: Noise = DEFAULT_NOISE,
    corruption: Corruption | str | None = None,
    score: Score | str = PROBABILITY,
    direction: str = "denoise",
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Corrupt each fact's subject, then restore one attention head at a time.

    Args:
        model: A model from `load`.
        facts: One `Fact` or several, or anything that `read_facts` takes. All are run, known to the model or not.
        positions: Where a head is restored: "subject_last", "subject", "last" or "all". Tokens go together.
        window: In how many layers the head of that number is restored together.
        noise: The noise on the subject. It is short for `corruption=`.
        corruption: How the subject is corrupted: a `Noise`, a `Swap`, or "swap" for other subjects from `facts`.
        score: What is read from each run: a score such as `LogitDifference(pool)`, or the name "probability",
            "log_probability" or "logit_difference". The last takes its rival objects from `facts`.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `p_clean`, `p_corrupted`, and `p_head_restored` by `layer` and `head`. The direction "noise"
        gives `p_head_held` in its place. Under another score, the names start with `score_`.

    Examples:
        >>> tr.restore_heads(model, fact, positions="last").p_head_restored.shape
        (1, 1, 6, 12)
    """
    return run(
        model,
        HeadRestoration(
            positions=positions, window=window, noise=noise, corruption=corruption, score=score, direction=direction
        ),
        facts,
        store=store,
        progress=progress,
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
    """Zero one attention head at a time, on the clean prompt.

    Args:
        model: A model from `load`.
        facts: One `Fact` or several, or anything that `read_facts` takes. All are run, known to the model or not.
        positions: Where a head is zeroed: "subject_last", "subject", "last" or "all". Tokens are zeroed together.
        window: In how many layers the head of that number is zeroed together.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `p_clean`, and `p_head_zeroed` by `layer` and `head`.

    Examples:
        >>> tr.knockout_heads(model, fact).p_head_zeroed.shape
        (1, 1, 6, 12)
    """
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
    """Stop the last token attending to the subject, to the other tokens or to itself, in a few layers at a time.

    Args:
        model: A model from `load`.
        facts: One `Fact` or several, or anything that `read_facts` takes. All are run, known to the model or not.
        window: In how many layers an edge is cut together.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `p_clean`, and `p_edge_cut` by `edge` and the `layer` in the middle of the window.

    Examples:
        >>> cut = tr.knockout_edges(model, fact)
        >>> bool((cut.p_edge_cut.sel(edge="subject") < cut.p_clean).all())
        True
    """
    return run(model, EdgeKnockout(window=window), facts, store=store, progress=progress)


@public
def lens(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    top: int = Lens.top,
    position: str | int = Lens.position,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Read a token's state after each layer through the model's final norm and head: the logit lens.

    Args:
        model: A model from `load`.
        facts: One `Fact` or several, or anything that `read_facts` takes. All are run, known to the model or not.
        top: How many tokens to keep.
        position: Whose state is read: "subject_last", "last", a token's index, or "all".
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `subject_tokens` by `layer` and `rank`. For any other position than the last subject token, the
        variable is `lens_tokens` and the experiment "position_lens". "all" adds the dimension `position`.

    Examples:
        >>> tr.lens(model, fact, top=3).subject_tokens.shape
        (1, 1, 6, 3)
        >>> tr.lens(model, fact, position="all").lens_tokens.dims
        ('model', 'prompt', 'layer', 'position', 'rank')
    """
    return run(model, Lens(top=top, position=position), facts, store=store, progress=progress)
