"""Run grids of patches on pairs."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from trace_remote.data.pair import Pair
from trace_remote.errors import TraceError
from trace_remote.experiments.corruptions import DEFAULT_NOISE
from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.grids import Grid, branches_of, grid_schema, split_among, with_unpatched
from trace_remote.experiments.measurement import Measurement, require_numbers
from trace_remote.experiments.pairs.encoding import PairEncoding, encode_pair
from trace_remote.experiments.pairs.scores import SCORES, case_of, scores_of
from trace_remote.experiments.patches import Branch, as_branch
from trace_remote.experiments.patching import Patching
from trace_remote.experiments.scores import TopTokens
from trace_remote.store.files import stored_in

if TYPE_CHECKING:
    from trace_remote.engine.patching.branches import Answer
    from trace_remote.models.model import Model
    from trace_remote.store.schema import Dims, Record


class PairMeasurement(Measurement):
    """Its records also have the corrupted prompt, the foil and the tokens' roles."""

    dims: ClassVar[Dims] = {"corrupted_tokens": ("position",), "roles": ("position",)}

    def encode(self, model: Model, fact: Pair) -> PairEncoding:
        known = model.memo.setdefault(("pairs", model.tokens.fingerprint), {})
        if (label := fact.id) not in known:
            known[label] = encode_pair(model, fact)
        return known[label]

    def encodings(self, model: Model, facts: Mapping[str, Any], folder: Path | None = None) -> dict[str, Any]:
        return {label: self.encode(model, pair) for label, pair in facts.items()}

    def described(self, model: Model, pair: Pair) -> Record:
        encoding = self.encode(model, pair)
        return {
            "corrupted": pair.corrupted,
            "foil": " | ".join(pair.foils),
            "corrupted_tokens": np.array(model.tokens.texts(encoding.corrupted), dtype=object),
            "roles": np.array(encoding.roles, dtype=object),
        }


class PairExperiment(PairMeasurement):
    @abstractmethod
    def grids(self, model: Model, pair: Pair, encoding: PairEncoding) -> dict[str, Grid]:
        """As for an `Experiment`."""

    def shape_of(self, pair: Pair, encoding: PairEncoding) -> Hashable:
        """Pairs of one shape have the same grids, which are then made once."""
        return pair.id

    def route(self, model: Model) -> dict[str, Any]:
        """What it adds to each case."""
        return {}

    def _variables(self, model: Model, pair: Pair) -> dict[str, Grid]:
        return with_unpatched(self.grids(model, pair, self.encode(model, pair)), self.name, "score", True)

    def schema(self, model: Model, example: Any) -> tuple[Dims, dict[str, list[Any]]]:
        return self._schema

    def records(
        self, model: Model, facts: dict[str, Pair], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        encodings, route = self.encodings(model, facts), self.route(model)
        shapes = {label: self.shape_of(pair, encodings[label]) for label, pair in facts.items()}
        examples = {shape: facts[label] for label, shape in shapes.items()}

        @functools.lru_cache(64)
        def planned(shape: Hashable) -> tuple[dict[str, Grid], dict[str, Any]]:
            variables = self._variables(model, examples[shape])
            return variables, branches_of(variables, model, self.encode(model, examples[shape]), True)

        (dims, labels), *others = (grid_schema(planned(shape)[0], SCORES) for shape in examples)
        if any(other != (dims, labels) for other in others):
            raise TraceError(
                f"The grids of {self.name} have other dimensions or labels for some pairs: make them alike."
            )
        self._schema = {**self.dims, **dims}, labels
        rows = {f"{label}:{row}": (label, row) for label in facts for row in range(len(encodings[label].continuations))}

        def plan(name: str) -> Any:
            label, row = rows[name]
            return case_of(encodings[label], row) | planned(shapes[label])[1] | route

        waiting: dict[str, dict[int, Answer]] = {}
        for answers in model.answer(list(rows), plan, journal):
            for name, answer in answers.items():
                label, row = rows[name]
                require_numbers(model, answer["candidates"], facts[label].clean)
                waiting.setdefault(label, {})[row] = answer
            records = {}
            for label in [label for label, own in waiting.items() if len(own) == len(encodings[label].continuations)]:
                scores = scores_of(encodings[label], [answer for _, answer in sorted(waiting.pop(label).items())])
                by_variable = split_among(planned(shapes[label])[0], scores.T)
                records[label] = {name: np.moveaxis(values, -1, 0) for name, values in by_variable.items()}
                records[label] |= self.described(model, facts[label])
            if records:
                yield records


class OnPairs(PairExperiment):
    """An experiment that was written for facts. The tokens that differ stand for the subject."""

    def __init__(self, experiment: Any) -> None:
        if not isinstance(experiment, Experiment) or experiment._speaks_wire:
            raise TraceError(f"The experiment {experiment.name} can't run on pairs: give it facts.")
        if isinstance(experiment.score, TopTokens):
            raise TraceError("Pairs have four scores, and no top tokens: give facts, such as each pair's .fact.")
        if experiment.corruption is not None and experiment.corruption is not DEFAULT_NOISE:
            raise TraceError("A pair's second prompt is its corruption: leave out noise= and corruption=.")
        self._experiment = experiment
        vars(self)["name"] = f"pair_{experiment.name}"

    def settings(self) -> dict[str, Any]:
        unused = {*DEFAULT_NOISE._settings(), "score", "rivals"}
        return {name: value for name, value in self._experiment.settings().items() if name not in unused}

    def grids(self, model: Model, pair: Pair, encoding: PairEncoding) -> dict[str, Grid]:
        grids = self._experiment.grids(model, encoding)
        if self._experiment.corruption or not isinstance(grids, dict):
            return grids
        return {name: _aimed(grid) if isinstance(grid, Grid) else grid for name, grid in grids.items()}

    def records(
        self, model: Model, facts: dict[str, Pair], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        if isinstance(self._experiment, Patching) and not (journal and stored_in(journal)):
            self._experiment.require_effect(model, self.encodings(model, facts))
        return super().records(model, facts, prepared, journal)


def clean_by_default(given: Any) -> Branch:
    """A knockout or a steering vector acts on the clean prompt, as it does on a fact that has no corruption."""
    branch = as_branch(given)
    needs_other_run = any(patch._source == "clean" for patch in branch.patches)
    return branch if branch.into or needs_other_run else replace(branch, into="clean")


def _aimed(grid: Grid) -> Grid:
    def make(**point: Any) -> Branch | None:
        return None if (cell := grid._make(**point)) is None else clean_by_default(cell)

    return Grid(make, **grid._dimensions)


def are_pairs(given: Any) -> bool:
    return any(isinstance(item, Pair) for item in given)


def reads_top_tokens(experiment: Any) -> bool:
    """Such an experiment needs no second prompt and no foil."""
    return isinstance(getattr(experiment, "score", None), TopTokens) and not experiment.corruption
