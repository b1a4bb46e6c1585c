"""How the corrupted run differs from the clean one."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from numbers import Real
from typing import TYPE_CHECKING, Any

from trace_remote.data.bundled import noise_subjects
from trace_remote.errors import TraceError
from trace_remote.experiments.pool import Pool
from trace_remote.ids import content_id
from trace_remote.validation import as_flag, plain_numbers, require_count

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding

SIGMAS = 3
MAX_SAMPLES = 200


@dataclass(frozen=True)
class Noise:
    """Corrupt a prompt by adding Gaussian noise to its subject's embeddings, as ROME does.

    If a lead-in or the other turn of a chat names the subject again, that mention gets the same draws.

    Args:
        std: The noise's standard deviation. The default is three times that of the embeddings of `subjects`.
        samples: How many draws each fact gets. Its scores are averaged over them.
        seed: The seed of the draws.
        shared: Give every fact the same draws, as ROME does. By default each has its own, seeded by its text.
        subjects: The names that set the default `std`. By default they are a bundled list, so that the noise never
            depends on which facts a run holds.

    Examples:
        >>> tr.sever(model, fact, corruption=tr.Noise(samples=2)).attrs["samples"]
        2
    """

    std: float | None = None
    _: KW_ONLY
    samples: int = 10
    seed: int = 1
    shared: bool = False
    subjects: Sequence[str] | None = None

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The number of noise samples", self.samples, MAX_SAMPLES)
        as_flag("shared", self.shared)
        require_count("The seed", self.seed, 2**32 - 1, least=0)
        if self.std is not None and not (isinstance(self.std, Real) and 0 <= float(self.std) < math.inf):
            raise TraceError(f"The noise's std is {self.std}: give a number of 0 or more, or leave it unset.")
        if self.subjects is not None:
            if isinstance(self.subjects, str) or not len(self.subjects):
                raise TraceError("The noise's subjects must be a list of names that is not empty.")
            object.__setattr__(self, "subjects", tuple(self.subjects))

    def level(self, model: Model) -> float:
        """Give the standard deviation that this noise has on a model.

        Args:
            model: A model from `load`.

        Returns:
            `std`, or three times the standard deviation of the subjects' embeddings.

        Examples:
            >>> round(tr.Noise().level(model), 1)
            0.4
        """
        from trace_remote.engine.embedding_std import embedding_spread  # torch, which naming a Noise should not load

        if self.std is not None:
            return float(self.std)
        with model.steady():
            if (key := ("sigma", self._subjects)) not in model.memo:
                ids = [token for subject in self._subjects for token in model.tokens.plain(subject)]
                model.memo[key] = model.call(embedding_spread, model.layout, ids)
            return SIGMAS * model.memo[key]

    @functools.cached_property
    def _subjects(self) -> tuple[str, ...]:
        return tuple(self.subjects or noise_subjects())

    def _settings(self) -> dict[str, Any]:
        level = (
            f"{SIGMAS} sigma of subjects {_digest(self._subjects).hex()[:8]}" if self.std is None else float(self.std)
        )
        return {"noise": level, "samples": self.samples, "seed": self.seed, "shared": self.shared}

    def _prepare(self, model: Model) -> dict[str, Any]:
        return {"noise_std": self.level(model)}

    def _wire(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> dict[str, Any]:
        seed = self.seed if self.shared else [self.seed, *_digest([fact.prompt, fact.subject_span])[:16]]
        return {"samples": self.samples, "corruption": {**_spans(encoding), "std": prepared["noise_std"], "seed": seed}}


@dataclass(frozen=True)
class Swap:
    """Corrupt a prompt by putting another subject of the same relation in it.

    Unlike noise, this gives the model a text such as it was trained on. The other subject must have as many tokens, and
    an object that starts with another token. A fact for which the pool has no such subject gets NaN.
    If a lead-in or the other turn of a chat names the subject again, the other subject stands there too.

    Args:
        pool: The facts to draw subjects from. Facts without a `relation` are matched by their template.
        samples: How many subjects each fact gets. If the pool has fewer, they are used in turn.

    Examples:
        >>> swap = tr.Swap(tr.read_facts("builtin"), samples=2)
        >>> tr.sever(model, facts[:2], corruption=swap).attrs["corruption"]
        'swap'
    """

    pool: Iterable[Fact]
    _: KW_ONLY
    samples: int = 5

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The number of swapped subjects", self.samples, MAX_SAMPLES)
        object.__setattr__(self, "pool", Pool(self.pool))

    def _settings(self) -> dict[str, Any]:
        return {"corruption": "swap", "pool": self.pool.id, "samples": self.samples}  # type: ignore[attr-defined]

    def _prepare(self, model: Model) -> dict[str, Any]:
        return {}

    def _wire(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> dict[str, Any]:
        places = [position for span in encoding.mentions for position in range(*span)]

        def frame(text: Encoding) -> tuple:
            return text.mentions, [token for position, token in enumerate(text.prompt) if position not in places]

        others = self.pool.others(model, fact, encoding)  # type: ignore[attr-defined]
        donors = list(islice((other for other in others if frame(other) == frame(encoding)), self.samples))
        subjects = [[donor.prompt[position] for position in places] for donor in donors]
        return {
            "samples": self.samples,
            "corruption": {**_spans(encoding), "std": 0.0, "seed": 0, "subjects": subjects},
            "rivals": [donor.object[0] for donor in donors],
        }


def _spans(encoding: Encoding) -> dict[str, Any]:
    (start, end), *again = encoding.mentions
    return {"start": start, "end": end} | ({"again": again} if again else {})


Corruption = Noise | Swap  # no `type` statement, which isinstance would refuse
DEFAULT_NOISE = Noise()


def as_corruption(given: Any, pool: Iterable[Fact] | None = None) -> Corruption:
    """A number is the noise's std, as on the command line."""
    if isinstance(given, Corruption):
        return given
    if isinstance(given, Real) and not isinstance(given, bool):
        return Noise(float(given))
    if isinstance(given, str) and (given == "noise" or (given == "swap" and pool is not None)):
        return DEFAULT_NOISE if given == "noise" else Swap(pool or ())
    raise TraceError(
        f"The corruption is {given!r:.60}: give tr.Noise(), with options such as std=0.1, or tr.Swap(facts)."
    )


def one_corruption(noise: Any, corruption: Any) -> Corruption | None:
    """`noise=` is the short way to say that the corruption is noise."""
    if corruption is not None and noise not in (None, DEFAULT_NOISE, corruption):
        raise TraceError("Both noise= and corruption= say how the subject is corrupted: keep one.")
    chosen = noise if corruption is None else corruption
    return None if chosen is None else as_corruption(chosen)


def _digest(content: Any) -> bytes:
    return bytes.fromhex(content_id(content, 64))
