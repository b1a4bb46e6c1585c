"""The study: choose a model's facts, and take them through several experiments, alone or as one shard of many."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trace_remote.api.arguments import public
from trace_remote.api.known import KnownFacts, known
from trace_remote.api.lazy import LazyModel, with_model
from trace_remote.data.fact import Fact
from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import Experiment, require_experiment
from trace_remote.experiments.knockout import Knockout
from trace_remote.experiments.restoration import Restoration
from trace_remote.experiments.severing import Severing
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import Runner, distinct
from trace_remote.store.catalog import Store
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model

PAPER = (Restoration(), Severing(), Knockout())


@dataclass(frozen=True)
class Shard:
    """One process's share of the facts: every `count`-th, from `index` on."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        require_count("The number of shards", self.count, 10**6)
        require_count("The shard's index", self.index, self.count - 1, least=0)

    @classmethod
    def parse(cls, text: str | None) -> Shard:
        """From "I/N", where I may count from 0 or from 1; or else from what torchrun and accelerate set."""
        text = text or f"{os.environ.get('RANK', 0)}/{os.environ.get('WORLD_SIZE', 1)}"
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
        if not match or not 0 <= int(match[1]) <= int(match[2]) or not int(match[2]):
            raise TraceError(f"The shard is {text!r}: write I/N, with I from 0 to N-1 (or from 1 to N).")
        return cls(int(match[1]) % int(match[2]), int(match[2]))


@dataclass(frozen=True)
class Study:
    facts: KnownFacts
    results: Store
    """These facts' results, read lazily. Join several studies' with `|`."""
    finished: bool
    """False while other shards still have facts to do."""


@public
def study(
    model: Model | LazyModel,
    facts: Iterable[Fact],
    n: int | None = 100,
    store: str | os.PathLike = "store",
    *,
    experiments: Sequence[Experiment] = PAPER,
    shard: Shard | None = None,
    keep_copies: bool = False,
    progress: Progress = no_progress,
) -> Study:
    """Run the paper's three experiments, or others, on the first `n` facts that the model knows.

    Args:
        shard: Do only this share of the facts. `Shard.parse(None)` is the share that torchrun gives this process.
        keep_copies: As in `known`.
    """
    experiments = tuple(experiments) if isinstance(experiments, Iterable) else (experiments,)
    for experiment in experiments:
        require_experiment(experiment)
    own, candidates = Shard.parse(shard) if isinstance(shard, str) else shard or Shard(), list(facts)

    def run_all(model: Model) -> Study:
        with model.steady():
            chosen = known(model, candidates, n, keep_copies=keep_copies, store=store, progress=progress)
            everything = distinct(chosen)
            share = dict(list(everything.items())[own.index :: own.count])
            runners = (Runner(model, experiment, store) for experiment in experiments)
            runs = [run for runner in runners for run in runner.complete(share, progress).runs]
        finished = own.count == 1 or all(everything.keys() <= run.fact_ids() for run in runs)
        return Study(chosen, chosen.stored | Store(dict.fromkeys(runs, everything.keys())), finished)

    return with_model(model, run_all)
