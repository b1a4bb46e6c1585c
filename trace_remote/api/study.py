"""The study: choose a model's facts, and take them through several experiments, alone or as one shard of many."""

from __future__ import annotations

import functools
import logging
import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trace_remote.api.arguments import public
from trace_remote.api.known import KnownFacts, announce, choose, stored_choice
from trace_remote.api.lazy import LazyModel, in_memory, remembered
from trace_remote.api.pacing import USUAL_FACTS, Goal, Pacer, with_samples
from trace_remote.data.fact import Fact
from trace_remote.errors import TraceError
from trace_remote.experiments.controls import Controls
from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.knockout import Knockout
from trace_remote.experiments.measurement import require_experiment
from trace_remote.experiments.restoration import Restoration
from trace_remote.experiments.severing import Severing
from trace_remote.process import launch_variable
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import Runner
from trace_remote.store.catalog import Store
from trace_remote.store.run import Run
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)

STANDARD = (Controls(), Restoration(), Severing(), Knockout())


@dataclass(frozen=True)
class Shard:
    """One process's share of a study: every `count`-th fact, starting with fact number `index`.

    Attributes:
        index: Which share this is, counting from 0.
        count: How many shares there are.

    Examples:
        >>> done = tr.study(model, facts, n=2, experiments=[tr.Lens()], shard=tr.Shard(0, 2))
        >>> done.finished
        False
    """

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        require_count("The number of shards", self.count, 10**6)
        require_count("The shard's index", self.index, self.count - 1, least=0)

    @classmethod
    def parse(cls, text: str | None) -> Shard:
        """Read a shard from text, or from the environment.

        Args:
            text: "I/N" for share I of N, where I may count from 0 or from 1. With None, the variables RANK and
                WORLD_SIZE are read, which torchrun and accelerate set, or else those that Slurm's srun sets.

        Returns:
            The shard. With no text and no such variable, that is the whole study.

        Examples:
            >>> tr.Shard.parse("1/4")
            Shard(index=1, count=4)
        """
        text = text or f"{launch_variable('RANK') or 0}/{launch_variable('WORLD_SIZE') or 1}"
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
        if not match or not 0 <= int(match[1]) <= int(match[2]) or not int(match[2]):
            raise TraceError(f"The shard is {text!r}: write I/N, with I from 0 to N-1 (or from 1 to N).")
        return cls(int(match[1]) % int(match[2]), int(match[2]))


@dataclass(frozen=True)
class Study:
    """What `study` gives.

    Attributes:
        facts: The facts that the model knows, of all shards.
        results: These facts' results, read lazily. Join the results of several studies with `|`.
        finished: False while other shards still have facts to do.

    Examples:
        >>> done = tr.study(model, facts, n=1, experiments=[tr.Lens()])
        >>> len(done.facts), list(done.results), done.finished
        (1, ['selection', 'lens'], True)
    """

    facts: KnownFacts
    results: Store
    finished: bool


@public
def study(
    model: Model | LazyModel,
    facts: Iterable[Fact],
    n: int | Literal["auto"] | None = "auto",
    store: str | os.PathLike = "store",
    *,
    experiments: Sequence[Experiment] = STANDARD,
    precision: float | None = None,
    minutes: float | None = None,
    samples: int | None = None,
    shard: Shard | None = None,
    keep_copies: bool = False,
    keep_unknown: bool = False,
    progress: Progress = no_progress,
) -> Study:
    """Choose the first `n` facts that the model knows, and run several experiments on them.

    Results are stored as they come, so the same call resumes a study that was interrupted.

    Args:
        model: A model from `load`; or a `LazyModel` or a name, which is loaded only if the store lacks something.
        facts: The facts to choose from, or anything that `read_facts` reads.
        n: How many facts to study, or None for all that the model knows. "auto" is 100, or as many as `precision`
            or `minutes` take. Beside those two, a number is the most that may be taken.
        store: The folder for the results.
        experiments: What to run. The default is the controls, restoration, severing and knockout. Of these, a model
            with other `terms` than attention and an MLP gets only restoration.
        precision: Take facts until the 95% intervals of the mean effects reach at most this many points to either
            side, as `analysis.margin_of_error` measures them.
        minutes: Take facts for this long, loading included. The controls come first, since the verdict rests on them.
        samples: The number of noise samples, for the experiments that have the default of 10. With `precision` or
            `minutes`, the study chooses it: 1, unless that would use up the facts.
        shard: Do only this share of the facts. `Shard.parse(None)` is this process's under torchrun or srun.
        keep_copies: Also take facts whose object stands in the prompt, where the model can copy it.
        keep_unknown: Take every fact, known to the model or not.
        progress: True for progress bars, or a function of the step's name, the number done and the total.

    Returns:
        The chosen facts and their results.

    Examples:
        >>> done = tr.study(model, facts, n=2, experiments=[tr.Severing(noise=tr.Noise(samples=2))])
        >>> done.results["severing"].sizes["prompt"]
        2
    """
    started, goal = time.monotonic(), Goal(precision, minutes)
    experiments = tuple(experiments) if isinstance(experiments, Iterable) else (experiments,)
    for experiment in experiments:
        require_experiment(experiment)
    experiments = experiments if samples is None else with_samples(experiments, samples)
    shard, facts = Shard.parse(shard) if isinstance(shard, str) else shard or Shard(), list(facts)
    most = (None if goal else USUAL_FACTS) if n == "auto" else n

    if goal:
        goal.require_fit(experiments, shard.count)
        require_count("n", most := len(facts) if most is None else most, 10**9)
        with in_memory(model) as loaded:
            experiments = _suited(experiments, loaded)

            @functools.cache
            def first(count: int) -> KnownFacts:
                chosen = choose(loaded, facts, count, store, keep_copies, keep_unknown=keep_unknown)
                if not chosen:
                    announce(loaded.name, chosen, facts, count, progress)
                return chosen

            taken, results = Pacer(loaded, store, first, goal, started).run(experiments, samples, most, progress)
            announce(loaded.name, taken, facts, None, progress)
        return Study(taken, taken.stored | results, True)

    finder = remembered(model)
    if finder and (chosen := stored_choice(finder, facts, most, store, keep_copies, keep_unknown)) is not None:
        runs, share = [finder.find(experiment, store) for experiment in experiments], _share(chosen, shard)
        if all(share.keys() <= finder.stored_ids(run) for run in runs):
            announce(finder.name, chosen, facts, most, progress)
            for run in runs:
                run.compact()
                progress(run.experiment, len(share), len(share))
            return _outcome(chosen, runs, shard)

    with in_memory(model) as loaded:
        chosen = choose(loaded, facts, most, store, keep_copies, progress, keep_unknown)
        announce(loaded.name, chosen, facts, most, progress)
        runners = (Runner(loaded, experiment, store) for experiment in _suited(experiments, loaded))
        runs = [run for runner in runners for run in runner.complete(_share(chosen, shard), progress).runs]
    return _outcome(chosen, runs, shard)


def _suited(experiments: Sequence[Experiment], model: Model) -> Sequence[Experiment]:
    """Those that the model's blocks allow. If that is none, they all stay, and the first says why it can't run."""
    unsuited = [each for each in experiments if getattr(each, "_sets_attention_against_mlp", False)]
    if model.has_attention_and_mlp or len(unsuited) in (0, len(experiments)):
        return experiments
    names = ", ".join(each.name for each in unsuited)
    log.warning("The study of %s leaves out what sets attention against the MLP: %s.", model.name, names)
    return [each for each in experiments if each not in unsuited]


def _share(chosen: KnownFacts, shard: Shard) -> dict[str, Fact]:
    return {fact.id: fact for fact in chosen[shard.index :: shard.count]}


def _outcome(chosen: KnownFacts, runs: list[Run], shard: Shard) -> Study:
    ids = {fact.id for fact in chosen}
    finished = shard.count == 1 or all(ids <= run.fact_ids() for run in runs)
    return Study(chosen, chosen.stored | Store(dict.fromkeys(runs, ids)), finished)
