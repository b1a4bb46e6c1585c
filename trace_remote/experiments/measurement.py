"""What the runner can store and resume: anything that gives a record for each fact."""

from __future__ import annotations

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from trace_remote.data.fact import Fact
from trace_remote.data.request import EditRequest
from trace_remote.errors import TraceError
from trace_remote.experiments.lead_ins import encode_with, encode_with_lead_ins

if TYPE_CHECKING:
    import xarray as xr

    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Dims, Record

log = logging.getLogger(__name__)

RECHECKED = 8


class Measurement(ABC):
    """Anything that gives a record for each fact, and so can be stored and resumed."""

    name: ClassVar[str]
    """Its key in the store."""
    dims: ClassVar[Dims] = {}
    """Of each of its variables that is not a single value, after `model` and `prompt`."""
    takes_lead_in: ClassVar[bool] = False
    """Whether it gives facts their lead-ins, where the model is loaded to.

    :meta private:
    """

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Every choice that its numbers depend on."""

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        """Measure what it needs from the model, whose weights have this identity. The result is recorded."""
        return {}

    def labels(self) -> dict[str, list[str]]:
        """For those of its dimensions that are not numbered."""
        return {}

    def encode(self, model: Model, fact: Any) -> Encoding:
        """The fact's tokens with no lead-in, which takes no run of the model.

        :meta private:
        """
        return encode_with(model, fact)

    def encodings(self, model: Model, facts: Mapping[str, Fact], folder: Path | None = None) -> dict[str, Encoding]:
        """The facts' tokens as it measures them. `folder` is that of its run.

        :meta private:
        """
        if not self.takes_lead_in:
            return {label: encode(model, fact) for label, fact in facts.items()}
        return encode_with_lead_ins(model, facts, folder)

    def schema(self, model: Model, example: Encoding | None) -> tuple[Dims, dict[str, list[Any]]]:
        """Its variables' dimensions, and the labels of those that have any."""
        return self.dims, self.labels()

    def reproduces(self, model: Model, stored: xr.Dataset) -> bool:
        """Whether the model still gives a few stored facts their clean probability, if that was measured."""
        from trace_remote.experiments.answers import log_probabilities, replies  # torch, which a finished study lacks

        if "p_clean" not in stored:
            return True
        stored = stored.isel(prompt=(stored.p_clean > 0).values).isel(prompt=slice(RECHECKED))
        found = log_probabilities(model, list(zip(stored.text.values, stored.object.values, strict=True)))
        led = {}
        for index, (prompt, subject, answer) in enumerate(
            zip(stored.text.values, stored.subject.values, stored.object.values, strict=True)
        ):
            if self.takes_lead_in and model.tokens.takes_lead_in(prompt):
                with suppress(TraceError):
                    encode_with(model, fact := Fact(prompt, subject, answer, subject_at=prompt.find(subject)))
                    led[str(index)] = fact
        asked = [(own.prompt, own.object) for own in self.encodings(model, led).values()]
        found[list(map(int, led))] = [sum(reply.log_p) for reply in replies(model, asked, [False] * len(asked))]
        return is_unmoved(model, found, np.log(stored.p_clean.values))

    def model_label(self, model: Model) -> str:
        return model.name

    @abstractmethod
    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        """Its variables for these facts, by their ids, a job at a time."""


def require_numbers(model: Model, values: Any, prompt: str, remedy: str = "") -> None:
    if values.isnan().any():
        raise TraceError(
            f"{model.name} overflowed in {model.layout['dtype']} on {prompt!r}: use bfloat16 or float32{remedy}."
        )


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
    """The fact as it is written, with no lead-in."""
    if (
        isinstance(fact, EditRequest)
        and model.tokens.takes_lead_in(fact.prompt)
        and "told of lead-in" not in model.memo
    ):
        model.memo["told of lead-in"] = True
        log.warning(
            "Edits and their scores use no lead-in: the object has to follow %r at once. If it should not, write the "
            "words before it into the prompt; in a chat, as 'User: MESSAGE Assistant: OPENING'.",
            fact.prompt[:80],
        )
    return encode_with(model, fact)
