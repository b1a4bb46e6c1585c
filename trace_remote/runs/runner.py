"""Run one experiment over many facts, storing each job's results as it ends."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from trace_remote.data.fact import Fact
from trace_remote.data.pair import Pair
from trace_remote.errors import TraceError
from trace_remote.experiments.lead_ins import adopt, keep_to
from trace_remote.experiments.measurement import Measurement
from trace_remote.progress import Progress
from trace_remote.runs.finder import RunFinder
from trace_remote.store.catalog import Store
from trace_remote.store.files import stored_in
from trace_remote.store.run import Run
from trace_remote.store.schema import Record, assemble, join_facts

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding

type StorePath = str | os.PathLike | None


def distinct(
    facts: Any,
    kind: type = Fact,
    refusal: str = "There are no facts to run: give a Fact or a list of them, as read_facts returns.",
) -> dict[str, Any]:
    """The facts by id, in their order. There must be some, and all of that kind."""
    listed = [facts] if isinstance(facts, Fact | Pair) else list(facts)
    if not listed or not all(isinstance(fact, kind) for fact in listed):
        raise TraceError(refusal)
    return {fact.id: fact for fact in listed}


class Runner:
    """An experiment on a model, as that model is now."""

    def __init__(self, model: Model, experiment: Measurement, store: StorePath) -> None:
        self.model = model
        self.experiment = experiment
        self._example: Encoding | None = None
        finder = RunFinder(experiment.model_label(model), model.identity(), model.splitting, model.witness)
        finder = finder if experiment.takes_lead_in else _without_lead_in(finder)
        self._model_label = finder.name
        self.run = None if store is None else self._find(finder, store)
        self.settings = self.run.settings if self.run else finder.identity | experiment.settings()

    def _find(self, finder: RunFinder, store: str | os.PathLike) -> Run:
        run = finder.find(self.experiment, store, self._reproduces)
        if finder.identity.get("lead_in") == "questions" and not stored_in(run.folder):
            earlier = _without_lead_in(finder).find(self.experiment, store, self._reproduces)
            if finder.stored_ids(earlier) and adopt(earlier):
                return earlier
        return run

    def _reproduces(self, run: Run) -> bool:
        stored = run.dataset()
        return stored is None or self.experiment.reproduces(self.model, stored.isel(model=0))

    @cached_property
    def _prepared(self) -> dict[str, Any]:
        return self.experiment.prepare(self.model, self.settings["weights"])

    def measure(self, facts: dict[str, Fact]) -> Iterator[dict[str, Record]]:
        """The facts' records, a job at a time. Nothing is stored."""
        # All are tokenised first, so that a bad fact stops the run at once and not hours in.
        bare = [self.experiment.encode(self.model, fact) for fact in facts.values()]
        if not bare:
            return
        self._example = bare[0]
        journal = self.run.folder if self.run else None
        for records in self.experiment.records(self.model, facts, self._prepared, journal):
            encodings = self.experiment.encodings(self.model, {fact_id: facts[fact_id] for fact_id in records})
            yield {
                fact_id: self.describe(facts[fact_id], encodings[fact_id]) | record
                for fact_id, record in records.items()
            }

    def describe(self, fact: Fact, encoding: Encoding | None) -> Record:
        """The fact's coordinates; with no tokens if it can't be tokenised."""
        return {
            "text": fact.prompt,
            "subject": fact.subject,
            "object": fact.object,
            "relation": fact.relation,
            "source": fact.source,
            "tokens": np.array(self.model.tokens.texts(encoding.prompt) if encoding else [""], dtype=object),
            "n_tokens": len(encoding.prompt) if encoding else 0,
            "subject_start": encoding.subject_start if encoding else 0,
            "subject_end": encoding.subject_end if encoding else 0,
        }

    def dataset(self, records: dict[str, Record]) -> xr.Dataset:
        metadata = {
            "experiment": self.experiment.name,
            "revision": self.model.revision,
            **self.settings,
            **self._prepared,
            **self.model.provenance(),
            "path": self.model.path,
            "versions": versions(),
        }
        # netCDF has no attribute for a truth value, and would turn a list of one into a number.
        attrs = {
            name: json.dumps(value) if isinstance(value, bool | list) else value for name, value in metadata.items()
        }
        model = {"model": self._model_label, "n_layers": self.model.layers, "metadata": json.dumps(metadata)}
        dims, labels = self.experiment.schema(self.model, self._example)
        return assemble(records, dims, model, attrs, labels)

    def begin(self) -> set[str]:
        """The ids of the facts that are stored."""
        if self.run is None:
            return set()
        done = self.run.begin(self.model.splitting)
        keep_to(self.model, self.run.folder)
        if witness := self.model.witness:
            with suppress(TraceError) if done else nullcontext():  # another user's results can still be read
                witness.sign(self.run.folder)
        return done

    def complete(self, facts: dict[str, Fact], progress: Progress) -> Store:
        """Compute and store the facts that the store lacks."""
        assert self.run is not None
        done = self.begin()
        for records in self._with_progress(facts, done, progress):
            self.run.add(self.dataset(records))
        self.run.compact()
        return Store({self.run: facts.keys()})

    def results(self, facts: dict[str, Fact], progress: Progress) -> xr.Dataset:
        """The facts' results in memory, in their order."""
        if self.run is None:
            dataset = join_facts([self.dataset(records) for records in self._with_progress(facts, set(), progress)])
        else:
            dataset = self.complete(facts, progress)[self.experiment.name].compute()
        return dataset.sel(prompt=list(facts))

    def _with_progress(self, facts: dict[str, Fact], done: set[str], progress: Progress) -> Iterator[dict[str, Record]]:
        pending = {fact_id: fact for fact_id, fact in facts.items() if fact_id not in done}
        count = len(facts) - len(pending)
        progress(self.experiment.name, count, len(facts))
        for records in self.measure(pending):
            yield records
            count += len(records)
            progress(self.experiment.name, count, len(facts))


def _without_lead_in(finder: RunFinder) -> RunFinder:
    return replace(finder, identity={name: value for name, value in finder.identity.items() if name != "lead_in"})


def results(
    model: Model, experiment: Measurement, store: StorePath, facts: dict[str, Fact], progress: Progress
) -> xr.Dataset:
    with model.steady():
        return Runner(model, experiment, store).results(facts, progress)


@cache
def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("trace-remote", "torch", "transformers", "nnsight"))
