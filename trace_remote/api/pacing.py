"""Take a study to a precision, or as far as its time allows.

Facts differ far more than one fact's noise samples do, so one sample each of many facts is the quickest way to a narrow
interval. The study stops on an interval's width or on the clock, never on what it has found.
"""

from __future__ import annotations

import copy
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from trace_remote.analysis.precision import SUMMARIES, margin_of_error
from trace_remote.backends.jobs import work
from trace_remote.errors import TraceError
from trace_remote.experiments.corruptions import Noise
from trace_remote.runs.runner import Runner, StorePath
from trace_remote.store.catalog import Store

if TYPE_CHECKING:
    from trace_remote.api.known import KnownFacts
    from trace_remote.models.model import Model
    from trace_remote.progress import Progress
    from trace_remote.store.schema import Record

log = logging.getLogger(__name__)

FEWEST_FACTS = 30
"""An interval of fewer may be narrow only because it has not yet met a fact with a large effect."""
USUAL_FACTS = 100
MOST_SAMPLES_FOR_PRECISION = 4
"""These remove three quarters of the variance that the noise adds."""
TIMED_FACTS = 2


@dataclass(frozen=True)
class Goal:
    precision: float | None
    minutes: float | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf
            ):
                raise TraceError(f"{name} is {value!r:.60}: give a number above 0, as in {name}=2.")

    def __bool__(self) -> bool:
        return self.precision is not None or self.minutes is not None

    def require_fit(self, experiments: Sequence[Any], shards: int) -> None:
        if shards > 1:
            raise TraceError("Shards would each stop at another fact: give n (-n), and no precision or minutes.")
        if self.precision and not any(experiment.name in SUMMARIES for experiment in experiments):
            raise TraceError("A precision is that of mean effects: add tr.Controls, tr.Restoration or tr.Severing.")


def _has_noise(experiment: Any) -> bool:
    return isinstance(getattr(experiment, "corruption", None), Noise)


def _has_usual_noise(experiment: Any) -> bool:
    """Shared noise is left alone: with few samples, no interval would cover the luck of the draw."""
    return (
        _has_noise(experiment) and experiment.corruption.samples == Noise.samples and not experiment.corruption.shared
    )


def with_samples(experiments: Sequence[Any], samples: int) -> list[Any]:
    """With that many noise samples in the place of the default number."""
    changed = [copy.copy(experiment) for experiment in experiments]
    for experiment in filter(_has_usual_noise, changed):
        vars(experiment)["corruption"] = replace(experiment.corruption, samples=samples)
    return changed


class Pacer:
    """One model's study under a goal. `choose` gives the first so many facts that it knows, or all that there are."""

    def __init__(
        self, model: Model, store: StorePath, choose: Callable[[int], KnownFacts], goal: Goal, started: float
    ) -> None:
        self._model, self._store, self._choose, self._precision = model, store, choose, goal.precision
        self._deadline = started + 60 * (goal.minutes or math.inf)
        self._seconds: dict[Runner, float] = {}
        """What one fact takes."""

    def run(
        self, experiments: Sequence[Any], samples: int | None, most: int, progress: Progress
    ) -> tuple[KnownFacts, Store]:
        """At most that many facts. The verdict's experiment goes first, and has up to half of the time to itself."""
        experiments = sorted(experiments, key=lambda each: (each.name != "controls", each.name not in SUMMARIES))
        if any(map(_has_usual_noise, experiments)):
            experiments = with_samples(experiments, samples or self._samples(experiments, most))
        runners, count = [Runner(self._model, experiment, self._store) for experiment in experiments], 0
        if len(runners) > 1:
            halfway = (time.monotonic() + self._deadline) / 2
            count = self._reach(runners[:1], 0, most if self._precision else min(most, USUAL_FACTS), halfway, progress)
        chosen = self._choose(max(count, self._reach(runners, count, most, self._deadline, progress)))
        done = {runner.run: runner.begin() & {fact.id for fact in chosen} for runner in runners if runner.run}
        for run, ids in done.items():
            progress(run.experiment, len(ids), len(ids))
        results = Store({run: ids for run, ids in done.items() if ids})
        if (fewest := min(map(len, done.values()))) < len(chosen):
            log.info("The time allowed some experiments only %d of the facts. Run it again to go on.", fewest)
        self._tell(results, len(chosen), runners[0].settings.get("samples"), most)
        return chosen, results

    def _tell(self, results: Store, count: int, samples: int | None, most: int) -> None:
        name = self._model.name
        margin = margin_of_error(results).item() if results.keys() & SUMMARIES.keys() else math.nan
        told = f"{count} facts" + (f" with {samples} noise sample{'s' * (samples > 1)} each" if samples else "")
        log.info("%s: %s%s.", name, told, f"; the widest interval is ±{margin:.2g}" * math.isfinite(margin))
        if self._precision and not margin <= self._precision:
            is_exhausted = count == most or len(self._choose(count + 1)) == count
            remedy = (
                "the facts ran out: give more of them" if is_exhausted else "the time ran out: run it again to go on"
            )
            log.warning("%s did not reach the precision of ±%g, for %s.", name, self._precision, remedy)

    def _samples(self, experiments: Sequence[Any], most: int) -> int:
        """One, unless the goal takes more facts than there are: then that much work, spread over those."""
        noisy = next(filter(_has_usual_noise, experiments))

        def runner(samples: int) -> Runner:
            return Runner(self._model, with_samples([noisy], samples)[0], self._store)

        for samples in range(1, Noise.samples):  # a study that has begun goes on as it began
            if (run := runner(samples).run) and run.fact_ids():
                return samples

        pilot, samples = runner(1), Noise.samples
        records: dict[str, Record] = {}
        if math.isfinite(self._deadline):
            records, affordable = self._time(pilot, with_samples(experiments, 1), most)
            samples = min(samples, max(1, affordable // len(self._choose(min(most, max(1, affordable))))))
        if self._precision and samples > 1:
            facts = self._choose(min(most, FEWEST_FACTS))
            for found in pilot.measure({fact.id: fact for fact in facts if fact.id not in records}):
                records |= found
            margin = margin_of_error(pilot.dataset(records)).item() if noisy.name in SUMMARIES else math.nan
            needed = self._needed(len(facts), margin)
            samples = min(samples, MOST_SAMPLES_FOR_PRECISION, math.ceil(needed / len(self._choose(min(most, needed)))))
        if samples == 1 and pilot.run:
            pilot.begin()
            pilot.run.add(pilot.dataset(records))
        return samples

    def _time(self, pilot: Runner, experiments: Sequence[Any], most: int) -> tuple[dict[str, Record], int]:
        """The pilot's first records, and how many facts all the experiments can surely do in the time left."""
        facts = {fact.id: fact for fact in self._choose(min(most, TIMED_FACTS))}
        started = time.monotonic()
        records = {fact_id: record for found in pilot.measure(facts) for fact_id, record in found.items()}
        took = time.monotonic() - started

        def work_of(experiment: Any) -> int:
            prepared = experiment.prepare(self._model, pilot.settings["weights"])
            encodings = experiment.encodings(self._model, facts)
            cases = (experiment.plan(self._model, facts[label], encodings[label], prepared) for label in facts)
            return sum(work(case, self._model.layers) for case in cases)

        seconds = took / len(facts) * sum(map(work_of, filter(_has_noise, experiments))) / work_of(pilot.experiment)
        return records, int((self._deadline - time.monotonic()) / seconds / 2)  # the estimate is rough

    def _needed(self, count: int, margin: float) -> int:
        """The facts that the precision takes, if this many give that margin."""
        assert self._precision
        return max(count, math.ceil(min(count * (margin / self._precision) ** 2, 10**9))) if margin > 0 else count

    def _reach(self, runners: list[Runner], least: int, most: int, deadline: float, progress: Progress) -> int:
        """Add facts until the goal is met, or they or the time run out. Gives how many all these runners have."""
        target = min(most, max(least, FEWEST_FACTS)) if self._precision else most
        while True:
            count = self._advance(runners, target, deadline, progress)
            if count < target or count == most or not self._precision:
                return count
            ids = [fact.id for fact in self._choose(count)]
            margin = margin_of_error(Store({runner.run: ids for runner in runners if runner.run})).item()
            if not margin > self._precision:
                return count
            # The estimate is rough, and a step too far can't be taken back.
            step = min(count, math.ceil(0.7 * (self._needed(count, margin) - count)))
            target = min(most, count + max(step, count // 25))

    def _advance(self, runners: list[Runner], target: int, deadline: float, progress: Progress) -> int:
        """Take the first `target` facts through the runners, in steps that fit the time left."""
        count = 0
        while count < target:
            ahead = self._choose(min(target, 4 * count + 8) if math.isfinite(deadline) else target)
            stored = {runner: runner.begin() for runner in runners}
            if (stop := self._fitting(ahead, stored, deadline)) <= count:
                break
            count, facts = stop, {fact.id: fact for fact in ahead[:stop]}
            for runner in runners:
                if lacking := len(facts.keys() - stored[runner]):
                    started = time.monotonic()
                    # There may be more to come, so no bar is finished yet.
                    runner.complete(facts, lambda name, done, total: progress(name, done, total + 1))
                    self._seconds[runner] = (time.monotonic() - started) / lacking
        return count

    def _fitting(self, facts: KnownFacts, stored: dict[Runner, set[str]], deadline: float) -> int:
        """How many of the facts to have after the next step, which takes at most half of the time left, or one fact."""
        left = deadline - time.monotonic()
        lacking = [[runner for runner, ids in stored.items() if fact.id not in ids] for fact in facts]
        done = next((index for index, runners in enumerate(lacking) if runners), len(facts))
        if math.isinf(left) or done == len(facts):
            return len(facts)
        if not self._seconds.keys() >= set(lacking[done]):  # one fact tells the pace
            is_first = not done and len(lacking[0]) == len(stored)  # a study measures something, however short its time
            return done + (left > 0 or is_first)
        ends = list(itertools.accumulate(sum(self._seconds.get(runner, left) for runner in own) for own in lacking))
        return max(sum(end <= left / 2 for end in ends), done + (ends[done] <= left))
