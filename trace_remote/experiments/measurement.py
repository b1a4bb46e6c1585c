"""What the runner can store and resume: anything that gives a record for each fact."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from trace_remote.errors import TraceError

if TYPE_CHECKING:
    import xarray as xr

    from trace_remote.data.fact import Fact
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Dims, Record

RECHECKED = 8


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

    def reproduces(self, model: Model, stored: xr.Dataset) -> bool:
        """Whether the model still gives a few stored facts their clean probability, if that was measured."""
        from trace_remote.experiments.answers import log_probabilities  # torch, which a finished study does without

        if "p_clean" not in stored:
            return True
        stored = stored.isel(prompt=(stored.p_clean > 0).values).isel(prompt=slice(RECHECKED))
        found = log_probabilities(model, list(zip(stored.text.values, stored.object.values, strict=True)))
        return is_unmoved(model, found, np.log(stored.p_clean.values))

    def model_label(self, model: Model) -> str:
        return model.name

    @abstractmethod
    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        """Its variables for these facts, by their ids, a job at a time."""


def is_unmoved(model: Model, log_p: Any, stored: np.ndarray) -> bool:
    """Whether these log-probabilities differ from stored ones by no more than rounding."""
    return not np.nanmean([0, *abs(log_p - stored)]) > 5 * getattr(model.witness, "rounding", 0)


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
