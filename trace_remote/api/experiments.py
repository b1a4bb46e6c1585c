"""The study's three experiments as functions; `patch` for your own patches, and `run` for any experiment."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import xarray as xr

from trace_remote.api.arguments import public
from trace_remote.data.fact import Fact
from trace_remote.data.pair import Pair
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Corruption, Noise, one_corruption
from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.knockout import Knockout
from trace_remote.experiments.measurement import require_experiment
from trace_remote.experiments.pairs.experiment import OnPairs, are_pairs, clean_by_default, reads_top_tokens
from trace_remote.experiments.patching import Patching
from trace_remote.experiments.restoration import Restoration
from trace_remote.experiments.scores import PROBABILITY, Score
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
    """Run any experiment, such as one of your own.

    Args:
        model: A model from `load`.
        experiment: An `Experiment`, with its settings.
        facts: One `Fact` or several, or anything that `read_facts` takes. All are run, known to the model or not.
            With `Pair`s, the second prompt is the corrupted run, and the scores are the four of `patch_pairs`.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with the experiment's variables, by `model` and `prompt`.

    Examples:
        >>> tr.run(model, tr.Lens(top=3), facts).sizes["prompt"]
        6
    """
    require_experiment(experiment)
    if are_pairs(facts):
        pairs = distinct(facts, Pair, "Give facts or pairs, not both.")
        if not reads_top_tokens(experiment):
            return results(model, OnPairs(experiment), store, pairs, progress)
        facts = [pair.fact for pair in pairs.values()]
    return results(model, experiment, store, distinct(facts), progress)


@public
def restore(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    positions: str = Restoration.positions,
    window: int | str = Restoration.window,
    direct: bool = False,
    noise: Noise = DEFAULT_NOISE,
    corruption: Corruption | str | None = None,
    score: Score | str = PROBABILITY,
    direction: str = "denoise",
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Corrupt each fact's subject, then restore one clean activation at a time. This is ROME's causal tracing.

    Args:
        model: A model from `load`.
        facts: One `Fact` or several, or anything that `read_facts` takes. All are run, known to the model or not.
        positions: The tokens to restore: "all", or "subject_last" for the last subject token alone.
        window: How many layers of attention or MLP are restored together, or "fifth" for a fifth of the model's.
        direct: Measure both directions, which doubles the cost.
        noise: The noise on the subject. It is short for `corruption=`.
        corruption: How the subject is corrupted: a `Noise`, a `Swap`, or "swap" for other subjects from `facts`.
        score: What is read from each run: a score such as `LogitDifference(pool)`, or the name "probability",
            "log_probability" or "logit_difference". The last takes its rival objects from `facts`.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `p_clean`, `p_corrupted`, and `p_restored` by `module`, `position` and `layer`. The direction
        "noise" gives `p_held` in the place of `p_restored`. Under another score, the names start with `score_`.

    Examples:
        >>> traced = tr.restore(model, fact, positions="subject_last", window=1)
        >>> bool(traced.p_corrupted < traced.p_clean)
        True
    """
    return run(
        model,
        Restoration(
            positions, window, direct=direct, noise=noise, corruption=corruption, score=score, direction=direction
        ),
        facts,
        store=store,
        progress=progress,
    )


@public
def sever(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    layers: int | Iterable[int] | None = None,
    noise: Noise = DEFAULT_NOISE,
    corruption: Corruption | str | None = None,
    score: Score | str = PROBABILITY,
    direction: str = "denoise",
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Restore the last subject token's hidden state while its attention or its MLP is kept from responding.

    The module is pinned to the value that it has in the corrupted run. The effect that is lost went through it.

    Args:
        model: A model from `load`.
        facts: One `Fact` or several, or anything that `read_facts` takes. All are run, known to the model or not.
        layers: Pin only this layer, or these. A pin acts only above the restored layer.
        noise: The noise on the subject. It is short for `corruption=`.
        corruption: How the subject is corrupted: a `Noise`, a `Swap`, or "swap" for other subjects from `facts`.
        score: What is read from each run: a score such as `LogitDifference(pool)`, or the name "probability",
            "log_probability" or "logit_difference". The last takes its rival objects from `facts`.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `p_clean`, `p_corrupted`, `p_unsevered` by the restored `layer`, and `p_severed` and
        `p_severed_alone` by `module` and `layer`. Under another score, the names start with `score_`.

    Examples:
        >>> tr.sever(model, fact).p_severed.module.values.tolist()
        ['attn', 'mlp']
    """
    return run(
        model,
        Severing(layers=layers, noise=noise, corruption=corruption, score=score, direction=direction),
        facts,
        store=store,
        progress=progress,
    )


@public
def knockout(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    span: int = Knockout.span,
    positions: str = Knockout.positions,
    readout: str = Knockout.readout,
    top: int = Knockout.top,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Zero attention or the MLP in a few layers at a time, and keep the tokens that the subject's state promotes.

    Args:
        model: A model from `load`.
        facts: One `Fact` or several, or anything that `read_facts` takes. All are run, known to the model or not.
        span: How many layers are zeroed together.
        positions: Where they are zeroed: "subject_last" or "all".
        readout: Whose final state is read: "subject_last" or "last".
        top: How many tokens to keep.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `top_tokens` by `module`, the first zeroed `layer` and `rank`; and `top_tokens_clean`.

    Examples:
        >>> tr.knockout(model, fact, top=10).top_tokens.shape
        (1, 1, 2, 6, 10)
    """
    return run(
        model, Knockout(span=span, positions=positions, readout=readout, top=top), facts, store=store, progress=progress
    )


@public
def patch(
    model: Model,
    facts: Fact | Iterable[Fact],
    branches: Mapping[Any, Any],
    *,
    into: str | None = None,
    noise: Noise | None = None,
    corruption: Corruption | str | None = None,
    score: Score | str = PROBABILITY,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Run your own patches, and score each branch.

    Args:
        model: A model from `load`.
        facts: One `Fact` or several, or anything that `read_facts` takes. All are run, known to the model or not.
            With `Pair`s, the second prompt is the corrupted run, and the scores are the four of `patch_pairs`.
        branches: From each branch's label to its `Patch`, its list of them, or a `Branch`.
        into: The run to patch, "clean" or "corrupted", for the branches that don't say. See `Branch` for the default.
        noise: The noise on the subject. It is short for `corruption=`. Without either there is only the clean run.
        corruption: How the subject is corrupted: a `Noise`, a `Swap`, or "swap" for other subjects from `facts`.
        score: What is read from each run: a score such as `LogitDifference(pool)`, or the name "probability",
            "log_probability" or "logit_difference". The last takes its rival objects from `facts`.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `p_clean`, `p_corrupted` if there is a corruption, and `p_patched` by `branch`. The coordinate
        `into` names the run that each branch patched. Under another score, the names start with `score_`.

    Examples:
        >>> patched = tr.patch(model, fact, {"first MLP": tr.Patch("mlp", 0, "subject")}, noise=tr.Noise())
        >>> bool(patched.p_patched > patched.p_corrupted)
        True
    """
    chosen = one_corruption(noise, corruption)
    if chosen is None and are_pairs(facts):
        chosen = DEFAULT_NOISE  # it stands for the second prompt
        if into is None and isinstance(branches, Mapping):
            branches = {label: clean_by_default(branch) for label, branch in branches.items()}
    experiment = Patching(branches, chosen, into, score)
    return experiment.with_runs(run(model, experiment, facts, store=store, progress=progress))
