"""What restoration, severing and the restoration of heads share: values go from one run into the other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from trace_remote.experiments.corruptions import DEFAULT_NOISE, one_corruption
from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.patches import DIRECTIONS, Branch, Patch
from trace_remote.experiments.scores import PROBABILITY, as_score
from trace_remote.validation import plain_numbers, require_choice


@dataclass(frozen=True, kw_only=True)
class BetweenRuns(Experiment):
    """A subclass has the field `noise`, too."""

    corruption: Any = None
    score: Any = PROBABILITY
    direction: str = "denoise"

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_choice("The direction", self.direction, list(DIRECTIONS))
        corruption = one_corruption(vars(self)["noise"], self.corruption) or DEFAULT_NOISE
        vars(self).update(corruption=corruption, score=as_score(self.score))

    def _choices(self) -> dict[str, Any]:
        return super()._choices() | ({} if self.direction == "denoise" else {"direction": self.direction})


def carried(direction: str, module: str, layers: Any, positions: Any = "subject_last", heads: Any = None) -> Branch:
    """The branch in which that module takes its value from the other run."""
    source, into = DIRECTIONS[direction]
    return Branch(Patch(module, layers, positions, source, heads), into=into)
