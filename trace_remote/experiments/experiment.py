"""What an experiment is, and what all of them share."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from trace_remote.errors import TraceError

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Answer, Case
    from trace_remote.engine.patching.branches import WireBranch as Branch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Dims, Record

CLEAN: Branch = ("clean", ())
CORRUPTED: Branch = ("corrupted", ())
PLACES = ("subject_last", "subject", "last", "all")


class Measurement(ABC):
    """Anything that gives a record for each fact, and so can be stored and resumed."""

    name: ClassVar[str]
    """Its key in the store."""
    dims: ClassVar[Dims] = {}
    """Of each of its variables that is not a single value, after `model` and `prompt`."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Every choice that its numbers depend on."""

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        """Measure what it needs from the model, whose weights have this identity. The result is recorded."""
        return {}

    def labels(self) -> dict[str, list[str]]:
        """For those of its dimensions that are not numbered."""
        return {}

    def schema(self, model: Model, example: Encoding | None) -> tuple[Dims, dict[str, list[Any]]]:
        """Its variables' dimensions, and the labels of those that have any."""
        return self.dims, self.labels()

    def model_label(self, model: Model) -> str:
        return model.name

    @abstractmethod
    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        """Its variables for these facts, by their ids, a job at a time."""


class Experiment(Measurement):
    """A measurement that is a list of branches for the engine."""

    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        def plan(label: str) -> Case:
            return self.plan(model, facts[label], encode(model, facts[label]), prepared)

        for answers in model.answer(list(facts), plan, journal):
            for label, answer in answers.items():
                if answer["p"].isnan().any():
                    raise TraceError(
                        f"{model.name} overflowed in {model.layout['dtype']} on {facts[label].prompt!r}: use "
                        "bfloat16 or float32, or less noise."
                    )
            yield {label: self.label(model, encode(model, facts[label]), answer) for label, answer in answers.items()}

    @abstractmethod
    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case: ...

    @abstractmethod
    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        """The answer to `plan`'s case, by variable."""


def loaded(model: Any) -> Model:
    """The model, if it is one that `load` gave."""
    if hasattr(type(model), "steady"):
        return model
    if isinstance(model, str | os.PathLike):
        remedy = f"tr.load({os.fspath(model)!r})"
    elif hasattr(model, "state_dict"):
        remedy = "tr.load(model, tokenizer=tokenizer)"
    else:
        remedy = "model.load()" if hasattr(model, "load") else "tr.load(name)"
    raise TraceError(f"The model is a {type(model).__name__}, not a loaded model: pass {remedy} in its place.")


def require_experiment(experiment: Any) -> None:
    if not isinstance(experiment, Measurement):
        name = experiment.__name__ if isinstance(experiment, type) else "tr.Restoration"
        raise TraceError(f"The experiment is {experiment!r:.60}: give one with its settings, such as {name}().")


def encode(model: Model, fact: Fact) -> Encoding:
    return model.tokens.encode(fact.text, len(fact.prompt), fact.subject_span)


def scoring_case(encoding: Encoding, branches: list[Branch]) -> Case:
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


def positions_of(choice: str, encoding: Encoding) -> range:
    """The prompt's tokens that one of `PLACES` stands for."""
    first = {"subject_last": encoding.subject_last, "subject": encoding.subject_start, "last": encoding.last, "all": 0}
    return range(first[choice], encoding.subject_end if choice.startswith("subject") else len(encoding.prompt))


def top_tokens(model: Model, answer: Answer) -> np.ndarray:
    """(branch, rank): the likeliest tokens at the first position read, as text."""
    distinct, where = np.unique(answer["top"][:, 0].numpy(), return_inverse=True)
    return np.array(model.tokens.texts(distinct.tolist()), dtype=object)[where]


def require_attention(model: Model, heads: bool) -> None:
    if not model.layout["heads"] or (heads and not all(model.layout["attn_projection"])):
        raise TraceError(
            f"Some layers of {model.name} have no ordinary attention, so its heads and edges can't be told apart: "
            "restore or knock out whole modules."
        )
