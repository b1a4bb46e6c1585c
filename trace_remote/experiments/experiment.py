"""An experiment is three choices: a corruption, grids of patches, and a score."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.errors import TraceError
from trace_remote.experiments.corruptions import Corruption, as_corruption
from trace_remote.experiments.grids import Grid, branches_of, grid_schema, split_among, with_unpatched
from trace_remote.experiments.measurement import Measurement, require_numbers
from trace_remote.experiments.scores import PROBABILITY, LogitDifference, Score, TopTokens, as_score
from trace_remote.ids import content_id
from trace_remote.store.files import stored_in
from trace_remote.term_names import what_is_traced

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Answer, Case, WireBranch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Dims, Record

log = logging.getLogger(__name__)

CLEAN: WireBranch = ("clean", ())
_NOTHING_TO_COMPARE = (
    "no other subject to swap in, or no rival object. A swap needs another fact of the same relation (or template) "
    "whose subject has as many tokens, and a rival needs one with another object"
)


class Experiment(Measurement):
    """The base of every experiment. For one of your own, give it a `name` and a method `grids`.

    `run` and `study` then run, store, resume and export it, locally or on NDIF. Beside each grid, the results hold the
    score of the unpatched runs, such as `p_clean` and `p_corrupted`.

    Attributes:
        name: Its key in a store.
        corruption: A `Noise` or a `Swap`. By default there is only the clean run.
        score: What is read from each run; by default `Probability()`. A list of scores adds the dimension `score`.

    Examples:
        >>> class Skipping(tr.Experiment):
        ...     name = "skipping"
        ...
        ...     def grids(self, model, encoding):
        ...         def skip(layer):
        ...             return [tr.Patch(module, layer, "last", "zero") for module in ("attn", "mlp")]
        ...
        ...         return {"skipped": tr.Grid(skip, layer=range(model.layers))}
        >>> tr.run(model, Skipping(), fact).p_skipped.dims
        ('model', 'prompt', 'layer')
    """

    corruption: Any = None
    score: Any = PROBABILITY
    takes_lead_in = True
    _may_lack_rivals = False
    _sets_attention_against_mlp = False

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        """Say which branches to run on one fact.

        Args:
            model: The model, with its `layers`, `heads` and `width`.
            encoding: The fact's tokens, and where its subject stands among them.

        Returns:
            A `Grid` for each variable, by its name without the score's prefix: "skipped" becomes `p_skipped`.

        Examples:
            >>> encoding = tr.Encoding(prompt=[1, 2, 3], object=[4], subject_start=0, subject_end=2)
            >>> tr.Restoration().grids(model, encoding)
            {'restored': <Grid of module: 3, position: 3, layer: 6>}
        """
        return {}

    def settings(self) -> dict[str, Any]:
        """Name every choice that the numbers depend on. Other settings make another run in a store.

        Returns:
            By default: the corruption's and the score's settings, the experiment's own plain attributes, and a
            checksum of the code of `grids` and of the values that it reads.

        Examples:
            >>> tr.Lens(top=5).settings()
            {'top': 5}
        """
        from trace_remote.models.foreign import values_read  # torch, which the built-in experiments do without

        plain = {name: value for name, value in vars(self).items() if isinstance(value, bool | int | float | str)}
        code = {name: getattr(self, name) for name in ("grids", "plan", "label")}
        return plain | self._choices() | {"code": content_id(sorted(values_read(code).items()))}

    @property
    def _corruption(self) -> Corruption | None:
        return None if self.corruption is None else as_corruption(self.corruption)

    @property
    def _scores(self) -> list[Score]:
        scores = list(map(as_score, self.score if self._has_score_dimension else [self.score]))
        if not scores or (self._has_score_dimension and any(isinstance(score, TopTokens) for score in scores)):
            raise TraceError("A list of scores must hold some, and only numbers: run TopTokens by itself.")
        return scores

    @property
    def _has_score_dimension(self) -> bool:
        return isinstance(self.score, list | tuple)

    def _choices(self) -> dict[str, Any]:
        """The settings of its corruption and its scores."""
        settings = self._corruption._settings() if self._corruption else {}
        for score in self._scores:
            settings |= score._settings()
        return settings | ({"score": [score.name for score in self._scores]} if self._has_score_dimension else {})

    def _variables(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        """All its grids, by the names that they have in the results."""
        prefix = "score" if self._has_score_dimension else self._scores[0]._prefix
        return with_unpatched(self.grids(model, encoding), type(self).__name__, prefix, bool(self.corruption))

    @property
    def _speaks_wire(self) -> bool:
        """Whether it gives the engine's cases itself, in `plan` and `label`."""
        return type(self).label is not Experiment.label

    def schema(self, model: Model, example: Encoding | None) -> tuple[Dims, dict[str, list[Any]]]:
        if self._speaks_wire or example is None:
            return super().schema(model, example)
        scores = [score.name for score in self._scores] if self._has_score_dimension else []
        return grid_schema(self._variables(model, example), scores, self._scores[0]._dims)

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        return self._corruption._prepare(model) if self._corruption and not self._speaks_wire else {}

    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        if self._sets_attention_against_mlp and not model.has_attention_and_mlp:
            raise TraceError(
                f"The experiment {self.name!r} needs blocks that add attention and an MLP alone, unlike those of "
                f"{model.name}: {what_is_traced(model.terms)}. Use restore, or patches of your own."
            )
        encodings = self.encodings(model, facts, journal)
        if not self._speaks_wire:
            # A run that resumes is given only its remaining facts, which can't speak for those that are stored.
            self._require_sense(model, facts, encodings, prepared, is_whole=not (journal and stored_in(journal)))

        def plan(label: str) -> Case:
            return self.plan(model, facts[label], encodings[label], prepared)

        for answers in model.answer(list(facts), plan, journal):
            for label, answer in answers.items():
                require_numbers(model, answer["p"], facts[label].prompt, ", or less noise")
            yield {label: self.label(model, encodings[label], answer) for label, answer in answers.items()}

    def _require_sense(
        self, model: Model, facts: dict[str, Any], encodings: dict[str, Encoding], prepared: Any, is_whole: bool
    ) -> None:
        """Refuse, before any work, what would be mislabelled or all NaN."""
        first, *others = (self.schema(model, encoding) for encoding in encodings.values())
        if any(other != first for other in others):
            raise TraceError(
                f"The grids of {self.name} have other dimensions or labels for some facts: make them the same for all, "
                "and give None for a cell that a fact lacks."
            )
        if self._may_lack_rivals:
            return
        lacking = sum(self._lacks(self._case(model, facts[label], encodings[label], prepared)) for label in facts)
        if lacking == len(facts) and is_whole:
            raise TraceError(f"These facts have {_NOTHING_TO_COMPARE}: give a larger pool, as in tr.Swap(all_facts).")
        if lacking:
            log.warning("%d of %d facts will be NaN, for they have %s.", lacking, len(facts), _NOTHING_TO_COMPARE)

    def _case(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Any:
        """Its case, with the clean run as the only branch."""
        case: Any = scoring_case(encoding, [CLEAN])
        case |= self._corruption._wire(model, fact, encoding, prepared) if self._corruption else {}
        for score in self._scores:
            case |= score._wire(model, fact, encoding, case)
        return case

    def _lacks(self, case: Any) -> bool:
        """Whether the fact has no subject to swap in, or no rival for its only score."""
        needs_rivals = all(isinstance(score, LogitDifference) for score in self._scores)
        return (case["corruption"] or {}).get("subjects") == [] or (needs_rivals and not case["rivals"])

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        """The grids as the engine takes them: plain data, which can travel to NDIF.

        :meta private:
        """
        case = self._case(model, fact, encoding, prepared)
        if self._lacks(case):
            return case
        return case | branches_of(self._variables(model, encoding), model, encoding, bool(self.corruption))

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        """The answer to `plan`'s case, by variable.

        :meta private:
        """
        variables = self._variables(model, encoding)
        by_score = [split_among(variables, score._values(model, answer)) for score in self._scores]
        if not self._has_score_dimension:
            return by_score[0]
        return {name: np.stack([values[name] for values in by_score]) for name in variables}


def scoring_case(encoding: Encoding, branches: list[WireBranch]) -> Case:
    """A case that scores the whole object, teacher-forced, on the clean prompt."""
    ids = encoding.prompt + encoding.object[:-1]
    return {
        "ids": ids,
        "corruption": None,
        "samples": 1,
        "reads": list(range(encoding.last, len(ids))),
        "targets": encoding.object,
        "top_k": 0,
        "branches": branches,
    }
