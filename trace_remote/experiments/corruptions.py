"""How the subject is corrupted."""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from trace_remote.data.bundled import noise_subjects
from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import scoring_case
from trace_remote.validation import plain_numbers, require_count

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Case
    from trace_remote.engine.patching.branches import WireBranch as Branch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding

SIGMAS = 3
MAX_SAMPLES = 200


@dataclass(frozen=True)
class Noise:
    """Gaussian noise on the subject's embeddings."""

    std: float | None = None
    """The default is three times the spread of the embeddings of `subjects`."""
    _: KW_ONLY
    samples: int = 10
    seed: int = 1
    shared: bool = False
    """Give every fact the same draws, as ROME does. By default each has its own, seeded by its text."""
    subjects: Sequence[str] | None = None
    """The default is a bundled, frozen list, so that the noise never depends on which facts a run holds."""

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The number of noise samples", self.samples, MAX_SAMPLES)
        require_count("The seed", self.seed, 2**32 - 1, least=0)
        if self.std is not None and not (isinstance(self.std, Real) and 0 <= float(self.std) < math.inf):
            raise TraceError(f"The noise's std is {self.std}: give a number of 0 or more, or leave it unset.")
        if self.subjects is not None:
            if isinstance(self.subjects, str) or not len(self.subjects):
                raise TraceError("The noise's subjects must be a list of names that is not empty.")
            object.__setattr__(self, "subjects", tuple(self.subjects))

    @functools.cached_property
    def _subjects(self) -> tuple[str, ...]:
        return tuple(self.subjects or noise_subjects())

    def settings(self) -> dict[str, Any]:
        level = (
            f"{SIGMAS} sigma of subjects {_digest(self._subjects).hex()[:8]}" if self.std is None else float(self.std)
        )
        return {"noise": level, "samples": self.samples, "seed": self.seed, "shared": self.shared}

    def level(self, model: Model, weights: str) -> float:
        """The std in force for this model."""
        from trace_remote.engine.embedding_std import embedding_spread  # torch, which naming a Noise should not load

        if self.std is not None:
            return float(self.std)
        key = ("sigma", weights, self._subjects)
        if key not in model.memo:
            ids = [token for subject in self._subjects for token in model.tokens.plain(subject)]
            model.memo[key] = model.call(embedding_spread, model.layout, ids)
        return SIGMAS * model.memo[key]

    def case(self, fact: Fact, encoding: Encoding, std: float, branches: list[Branch]) -> Case:
        """A case that scores the object, with this noise in its corrupted runs."""
        own = _digest([fact.prompt, fact.subject_span])
        return {
            **scoring_case(encoding, branches),
            "samples": self.samples,
            "corruption": {
                "start": encoding.subject_start,
                "end": encoding.subject_end,
                "std": std,
                "seed": self.seed if self.shared else [self.seed, *own[:16]],
            },
        }


DEFAULT_NOISE = Noise()


def as_noise(noise: Any) -> Noise:
    """A number is the noise's std, as on the command line."""
    if isinstance(noise, Real) and not isinstance(noise, bool):
        return Noise(float(noise))
    if not isinstance(noise, Noise):
        raise TraceError(f"The noise is {noise!r:.60}: give tr.Noise(), with options such as std=0.1 or samples=5.")
    return noise


def _digest(content: Any) -> bytes:
    return hashlib.sha256(json.dumps(content).encode()).digest()
