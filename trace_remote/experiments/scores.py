"""What is read from each run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from trace_remote.errors import TraceError
from trace_remote.experiments.patches import tokens_at
from trace_remote.experiments.pool import Pool
from trace_remote.validation import plain_numbers, require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


class Score:
    name: ClassVar[str]
    _field: ClassVar[str]
    """Of the engine's answer."""
    _prefix: ClassVar[str] = "score"
    """Of the variables that hold it."""

    @property
    def _dims(self) -> tuple[str, ...]:
        """Of each branch's value."""
        return ()

    def _settings(self) -> dict[str, Any]:
        return {"score": self.name}

    def _wire(self, model: Model, fact: Fact, encoding: Encoding, case: Any) -> dict[str, Any]:
        """What it adds to the case."""
        return {}

    def _values(self, model: Model, answer: Any) -> np.ndarray:
        """(branch, ...)"""
        return answer[self._field].numpy()


@dataclass(frozen=True)
class Probability(Score):
    """Read p(object): the joint probability of the object's tokens. Its variables are named `p_...`.

    Examples:
        >>> "p_severed" in tr.sever(model, fact, score=tr.Probability())
        True
    """

    name, _field, _prefix = "probability", "p", "p"

    def _settings(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class LogProbability(Score):
    """Read log p(object), in nats, averaged over the samples. Its variables are named `score_...`.

    It shows effects that leave the probability small, such as a rise from 0.0001 to 0.01.

    Examples:
        >>> bool(tr.sever(model, fact, score=tr.LogProbability()).score_clean < 0)
        True
    """

    name, _field = "log_probability", "log_p"

    def _wire(self, model: Model, fact: Fact, encoding: Encoding, case: Any) -> dict[str, Any]:
        return {"rivals": case.get("rivals", [])}


@dataclass(frozen=True)
class LogitDifference(Score):
    """Read the logit of the object's first token, less that of a rival object. Its variables are named `score_...`.

    Under a `Swap` the rival is the swapped subject's own object. Otherwise it is another object of the fact's relation,
    a different one in each sample. A fact that has no rival gets NaN.

    Args:
        pool: The facts to draw rival objects from. Facts without a `relation` are matched by their template.

    Examples:
        >>> score = tr.LogitDifference(tr.read_facts("builtin"))
        >>> bool((tr.sever(model, facts[:2], score=score).score_clean > 0).all())
        True
    """

    pool: Iterable[Fact]
    name, _field = "logit_difference", "margin"

    def __post_init__(self) -> None:
        object.__setattr__(self, "pool", Pool(self.pool))

    def _settings(self) -> dict[str, Any]:
        return {"score": self.name, "rivals": self.pool.id}  # type: ignore[attr-defined]

    def _wire(self, model: Model, fact: Fact, encoding: Encoding, case: Any) -> dict[str, Any]:
        others = islice(self.pool.others(model, fact, encoding), case["samples"])  # type: ignore[attr-defined]
        return {"rivals": case.get("rivals") or [other.object[0] for other in others]}


@dataclass(frozen=True)
class TopTokens(Score):
    """Read the likeliest tokens at one position, as text, along `rank`. Its variables are named `top_tokens_...`.

    With a corruption, they are those of the first sample.

    Args:
        top: How many tokens to keep.
        position: Whose final state is read: "last", "subject_last" or a token's index. "all" reads every token, along
            the dimension `position`.

    Examples:
        >>> zeroed = {"first MLP": tr.Patch("mlp", 0, "subject", "zero")}
        >>> tr.patch(model, fact, zeroed, score=tr.TopTokens(3)).top_tokens_patched.shape
        (1, 1, 1, 3)
    """

    top: int = 20
    _: KW_ONLY
    position: str | int = "last"
    name, _field, _prefix = "top_tokens", "top", "top_tokens"

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The number of top tokens", self.top, 5000)
        if type(self.position) is not int:
            require_choice("The position to read", self.position, ("subject_last", "last", "all"))

    @property
    def _dims(self) -> tuple[str, ...]:
        return ("position", "rank") if self.position == "all" else ("rank",)

    def _reads(self, model: Model, encoding: Encoding) -> list[int]:
        return list(tokens_at(self.position if isinstance(self.position, str) else (self.position,), model, encoding))

    def _settings(self) -> dict[str, Any]:
        return {"score": self.name, "top": self.top, "readout": self.position}

    def _wire(self, model: Model, fact: Fact, encoding: Encoding, case: Any) -> dict[str, Any]:
        reads = self._reads(model, encoding)
        return {"reads": reads, "targets": [0] * len(reads), "top_k": self.top}

    def _values(self, model: Model, answer: Any) -> np.ndarray:
        distinct, where = np.unique(
            answer["top"].numpy()[:, slice(None) if self.position == "all" else 0], return_inverse=True
        )
        return np.array(model.tokens.texts(distinct.tolist()), dtype=object)[where]


PROBABILITY = Probability()


def as_score(given: Any, pool: Iterable[Fact] | None = None) -> Score:
    if isinstance(given, Score):
        return given
    if isinstance(given, str) and given == LogitDifference.name and pool is not None:
        return LogitDifference(pool)
    for score in (PROBABILITY, LogProbability()):
        if isinstance(given, str) and given == score.name:
            return score
    raise TraceError(
        f"The score is {given!r:.60}: give tr.Probability(), tr.LogProbability(), tr.LogitDifference(facts) or "
        "tr.TopTokens()."
    )
