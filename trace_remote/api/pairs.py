"""Patching between two prompts: site by site, along paths, and after a screen by gradients."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from trace_remote.analysis.inputs import settings_of
from trace_remote.api.arguments import public
from trace_remote.data.fact import Fact, listed
from trace_remote.data.pair import Pair
from trace_remote.errors import TraceError
from trace_remote.experiments.lead_ins import encode_with_lead_ins
from trace_remote.experiments.pairs.estimates import Estimates
from trace_remote.experiments.pairs.from_facts import pairs_of
from trace_remote.experiments.pairs.sweeps import MOST_UNITS, Blocks, Heads, Neurons, Paths
from trace_remote.experiments.pool import Pool
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import StorePath, distinct, results
from trace_remote.validation import require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)

NAMED_PAIRS = 20


@public
def patch_pairs(
    model: Model,
    pairs: Pair | Iterable[Pair],
    *,
    sites: str | Iterable[str] = "blocks",
    direction: str = "denoise",
    parts: str | Iterable[str] | None = None,
    heads: Any = None,
    neurons: Any = None,
    positions: Any = "all",
    skip_bad: bool = False,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Copy one activation at a time from one prompt of each pair into the run of the other, and score the answer.

    Args:
        model: A model from `load`.
        pairs: One `Pair` or several, or anything that `read_pairs` takes.
        sites: "blocks", "heads" or "neurons", or several of these.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.
        parts: Which of each head's "output", "query", "key" and "value" to patch. The default is the output. Heads that
            share their keys and values are patched together there, so each of them gets the same number.
        heads: Patch only these heads, each given as (layer, head) or as text such as "9.6".
        neurons: The neurons to patch, given in the same way. `screen` finds those that matter.
        positions: The tokens to patch: "all", "changed", "last", a label or an index, or a list of these. Blocks are
            patched at one of them at a time, and heads and neurons at all of them together.
        skip_bad: Name a pair that does not suit the model's tokenizer in a warning, and go on without it.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `score_clean` and `score_corrupted`, and for each kind of site one more variable: `score_patched`
        by `module`, `position` and `layer`; `score_head_patched` by `part`, `layer` and `head`; `score_neuron_patched`
        by `neuron`. Along `score`, each has "logit_difference", "probability", "log_probability" and "kl_divergence".

    Examples:
        >>> pair = tr.Pair("The capital of France is", "The capital of Italy is", "Paris", "Rome")
        >>> tr.patch_pairs(model, pair).score_patched.sel(score="logit_difference").dims
        ('model', 'prompt', 'module', 'position', 'layer')
    """
    chosen = list(dict.fromkeys(listed(sites)))
    for site in chosen or [sites]:
        require_choice("sites", site, ("blocks", "heads", "neurons"))
    for name, value, site in (("parts", parts, "heads"), ("heads", heads, "heads"), ("neurons", neurons, "neurons")):
        if value is not None and site not in chosen:
            raise TraceError(f"{name} are given, but the sites are {' and '.join(chosen)}: add {site!r} to the sites.")
    if "neurons" in chosen and neurons is None:
        raise TraceError("There are too many neurons to patch all: name some, or find those that matter with a screen.")
    common = {"direction": direction, "positions": positions}
    makers = {
        "blocks": lambda: Blocks(**common),
        "heads": lambda: Heads(parts="output" if parts is None else parts, heads=heads, **common),
        "neurons": lambda: Neurons(neurons=neurons, **common),
    }
    sweeps = [makers[site]() for site in chosen]
    with model.steady():
        usable = _usable(model, pairs, sweeps[0], skip_bad)
        return _merged([results(model, sweep, store, usable, progress) for sweep in sweeps])


@public
def patch_paths(
    model: Model,
    pairs: Pair | Iterable[Pair],
    *,
    to: Any = "logits",
    part: str | None = None,
    direction: str = "noise",
    positions: Any = "all",
    skip_bad: bool = False,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Patch each head's output along one path only: to the logits, or to some heads' queries, keys or values.

    This is the path patching of Wang et al. 2022. The path may lead through MLPs, but through no other head.

    Args:
        model: A model from `load`.
        pairs: One `Pair` or several, or anything that `read_pairs` takes.
        to: "logits", or the receiving heads, each given as (layer, head) or as text such as "9.6".
        part: What the receiving heads get the change in: "query", "key" or "value".
        direction: "noise" sends corrupted values along the path in the clean run, and "denoise" the reverse.
        positions: The tokens at which the sender is patched: "all", "changed", "last", a label or an index, or a list.
        skip_bad: Name a pair that does not suit the model's tokenizer in a warning, and go on without it.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with `score_clean`, `score_corrupted`, and `score_path_patched` by the sender's `layer` and `head`,
        each with the four scores of `patch_pairs`. It is NaN for senders that come before none of the receivers.

    Examples:
        >>> pair = tr.Pair("The capital of France is", "The capital of Italy is", "Paris", "Rome")
        >>> tr.patch_paths(model, pair, to=["4.3"], part="value").score_path_patched.shape
        (1, 1, 4, 6, 12)
    """
    paths = Paths(to=to, part=part or Paths.part, direction=direction, positions=positions)
    if bool(paths.receivers) != (part is not None):
        raise TraceError("A path to heads needs their part, 'query', 'key' or 'value'; a path to the logits has none.")
    with model.steady():
        return results(model, paths, store, _usable(model, pairs, paths, skip_bad), progress)


@public
def screen(
    model: Model,
    pairs: Pair | Iterable[Pair],
    *,
    sites: str = "heads",
    top: int = 15,
    points: float | Iterable[float] = 0.3,
    direction: str = "denoise",
    positions: Any = "all",
    skip_bad: bool = False,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.Dataset:
    """Estimate every head's or neuron's effect from gradients, and then measure the strongest ones exactly.

    The estimates only choose what is measured: they can be far off, and can miss a site. On NDIF this needs a server
    that trusts your jobs.

    Args:
        model: A model from `load`.
        pairs: One `Pair` or several, or anything that `read_pairs` takes.
        sites: "heads", for their outputs, or "neurons".
        top: How many of them to measure: those whose mean estimate is furthest from zero.
        points: Where the gradient is taken, as a share of the way from the patched prompt's embeddings to the other's.
            0 is plain attribution patching. Several points are averaged, and each costs a forward and a backward pass.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.
        positions: The tokens to patch together: "all", "changed", "last", a label or an index, or a list of these.
        skip_bad: Name a pair that does not suit the model's tokenizer in a warning, and go on without it.
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        What `patch_pairs` gives for the chosen heads or neurons, and `estimated_effect` for all of them, by `layer` and
        `head` or `neuron_index`. That is the estimated rise of the logit difference, or under "noise" its fall. A store
        keeps the estimates as an experiment of their own.

    Examples:
        >>> pair = tr.Pair("The capital of France is", "The capital of Italy is", "Paris", "Rome")
        >>> found = tr.screen(model, pair, sites="neurons", top=3)
        >>> found.estimated_effect.shape, found.sizes["neuron"]
        ((1, 1, 6, 3072), 3)
    """
    require_count("top", top, MOST_UNITS)
    common = {"direction": direction, "positions": positions}
    estimating = Estimates(sites=sites, points=points, **common)
    with model.steady():
        usable = _usable(model, pairs, estimating, skip_bad)
        estimates = results(model, estimating, store, usable, progress)
        sizes = abs(estimates.estimated_effect.values[0].mean(0))
        order = np.argsort(-sizes, axis=None, kind="stable")[: min(top, np.count_nonzero(sizes > 0))]
        if not len(order):
            raise TraceError(f"No {sites} at these positions can change the answer: choose later positions.")
        best = np.transpose(np.unravel_index(order, sizes.shape))
        check = Heads(heads=best, **common) if sites == "heads" else Neurons(neurons=best, **common)
        return _merged([results(model, check, store, usable, progress), estimates])


@public
def pairs_from_facts(
    model: Model, facts: Fact | Iterable[Fact], *, pool: Iterable[Fact] | None = None, each: int = 1
) -> list[Pair]:
    """Turn facts into pairs, by swapping each subject for another of the same relation.

    The other subject has as many tokens and another object, which becomes the foil. The last subject token gets the
    label "subject". A fact for which there is no such subject is left out, with a warning.

    Args:
        model: A model from `load`.
        facts: One `Fact` or several, or anything that `read_facts` takes. `known` picks those that the model knows.
        pool: The facts to draw other subjects from. The default is `facts`.
        each: The most pairs to make of one fact, each with another subject.

    Returns:
        The pairs, in the order of the facts.

    Examples:
        >>> pairs = tr.pairs_from_facts(model, facts[:1], pool=tr.read_facts("builtin"), each=3)
        >>> len(pairs), len({pair.clean for pair in pairs})
        (3, 1)
    """
    require_count("each", each, 200)
    by_id = distinct(facts)
    others = Pool(by_id.values() if pool is None else pool)
    with model.steady():
        encodings = encode_with_lead_ins(model, by_id)
        made = [list(islice(pairs_of(model, fact, encodings[label], others), each)) for label, fact in by_id.items()]
    lacking = "no other subject of the same relation with as many tokens and another object"
    if not any(made):
        raise TraceError(f"These facts have {lacking}: give more facts, or a larger pool.")
    if not all(made):
        log.warning("%d of %d facts make no pair, for they have %s.", made.count([]), len(made), lacking)
    return [pair for own in made for pair in own]


def _usable(model: Model, pairs: Any, measurement: Any, skip_bad: bool) -> dict[str, Any]:
    """The pairs by id. All are tokenised first, so that every bad one is found before any work."""
    refusal = "There are no pairs to run: give a Pair or a list of them. tr.pairs_from_facts makes pairs of facts."
    usable, problems, late = {}, [], []
    for label, pair in distinct(pairs, Pair, refusal).items():
        try:
            encoding = measurement.encode(model, pair)
            encoding.positions(measurement.positions, pair)
            usable[label] = pair
            late += [pair.clean] * encoding.chooses_later
        except TraceError as error:
            problems.append(str(error))
    count = f"{len(problems)} of the {len(problems) + len(usable)} pairs"
    if problems and not (skip_bad and usable):
        going_on = f" {count} can't be run. To go on without them, use --skip-bad (skip_bad=True)."
        raise TraceError(problems[0] + going_on * bool(usable))
    for problem in problems[:NAMED_PAIRS]:
        log.warning("Skipped: %s", problem)
    if problems:
        log.warning("Skipped %s.", count)
    if late:
        log.warning(
            "In %d of the pairs, such as %r, the answer and the foil begin with the same token. The model chooses "
            "after that token, where no patch reaches: move it into the prompts.",
            len(late),
            late[0][:200],
        )
    return usable


def _merged(datasets: list[xr.Dataset]) -> xr.Dataset:
    if len(datasets) == 1:
        return datasets[0]
    merged = xr.merge(datasets, compat="override", join="exact", combine_attrs="drop_conflicts")
    settings = {name: value for dataset in reversed(datasets) for name, value in settings_of(dataset).items()}
    return merged.assign_coords(metadata=("model", np.array([json.dumps(settings)], dtype=object)))
