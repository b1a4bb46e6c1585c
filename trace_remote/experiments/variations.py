"""The last-subject-token study again, under other reasonable choices, to see whether its conclusions survive them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.data.fact import SLOT, Fact, content_id, join
from trace_remote.errors import TraceError
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Noise, as_noise
from trace_remote.experiments.experiment import CLEAN, CORRUPTED, Experiment, scoring_case
from trace_remote.experiments.severing import severed_branch
from trace_remote.models.tokens import Encoding
from trace_remote.store.schema import UPDATES
from trace_remote.windows import FIFTH, early_layers, window_at

if TYPE_CHECKING:
    from trace_remote.engine.patching.branches import Answer, Case
    from trace_remote.engine.patching.branches import WireBranch as Branch
    from trace_remote.models.model import Model
    from trace_remote.store.schema import Record

SCORES = {"p": "probability", "log_p": "log_probability", "margin": "logit_difference"}
SWAPS = 5
MOST_TRIED = 300


def _template(fact: Fact) -> tuple[str, str]:
    return fact.prompt[: fact.subject_span[0]], fact.prompt[fact.subject_span[1] :]


class NoiseVariation(Experiment):
    """Gaussian noise, with windows of 1 and 10 too. Like the others it takes three scores, in the early layers."""

    name = "variation_noise"
    dims = {
        "score_clean": ("score",),
        "score_corrupted": ("score",),
        "score_restored": ("score", "restored_window", "module", "layer"),
        "score_below_restored": ("score", "layer"),
        "score_severed_alone": ("score", "module", "layer"),
    }
    windows: tuple[int | str, ...] = (FIFTH, 1, 10)

    def __init__(self, pool: Iterable[Fact], noise: Noise = DEFAULT_NOISE) -> None:
        self.noise = as_noise(noise)
        self._pool = dict(sorted({fact.id: fact for fact in pool}.items()))
        self._by_relation: dict[str, list[Fact]] = {}
        for fact in self._pool.values():
            self._by_relation.setdefault(fact.relation or SLOT.join(_template(fact)), []).append(fact)

    def settings(self) -> dict[str, Any]:
        return {"pool": content_id(list(self._pool)), **self.noise.settings()}

    def labels(self) -> dict[str, list[str]]:
        return {
            "score": list(SCORES.values()),
            "restored_window": list(map(str, self.windows)),
            "module": list(UPDATES),
        }

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        return {"noise_std": self.noise.level(model, weights)}

    def _others(self, model: Model, fact: Fact, encoding: Encoding) -> Iterable[tuple[Encoding, int]]:
        """In a seeded order, the prompt with other subjects of its relation, each with its object's first token."""
        before, after = _template(fact)
        related = self._by_relation.get(fact.relation or SLOT.join((before, after)), [])
        for index in np.random.default_rng(int(fact.id, 16)).permutation(len(related))[:MOST_TRIED]:
            other = related[index]
            prompt, span = before + other.subject + after, (len(before), len(before) + len(other.subject))
            try:
                swapped = model.tokens.encode(join(prompt, other.object), len(prompt), span)
            except TraceError:
                continue
            if other.subject != fact.subject and swapped.object[0] != encoding.object[0]:
                yield swapped, swapped.object[0]

    def _branches(self, model: Model, encoding: Encoding) -> list[Branch]:
        at, early = encoding.subject_last, range(early_layers(model.layers))
        restored: list[Branch] = [
            ("corrupted", ((module, at, *window_at(layer, window, model.layers), "clean"),))
            for window in self.windows
            for module in UPDATES
            for layer in early
        ]
        # Each layer is severed alone, with the state below it restored. The first has none.
        unsevered = [severed_branch(at, layer - 1, "hidden", []) for layer in early[1:]]
        severed = [
            severed_branch(at, layer - 1, module, [(layer, layer + 1)]) for module in UPDATES for layer in early[1:]
        ]
        return [CLEAN, CORRUPTED, *restored, *unsevered, *severed]

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        rivals = [rival for _, rival in islice(self._others(model, fact, encoding), self.noise.samples)]
        case = self.noise.case(fact, encoding, prepared["noise_std"], self._branches(model, encoding))
        return {**case, "rivals": rivals}

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        early, count = early_layers(model.layers), len(self._branches(model, encoding))
        scores = np.array([answer[name].numpy() for name in SCORES])  # type: ignore[literal-required]
        if scores.shape[1] < count:  # it could not be corrupted
            scores = np.full((len(SCORES), count), np.nan, dtype=scores.dtype)
        restored, severing = np.split(scores[:, 2:], [len(self.windows) * len(UPDATES) * early], axis=1)
        severing = np.insert(severing.reshape(len(SCORES), 1 + len(UPDATES), early - 1), 0, np.nan, axis=2)
        return {
            "score_clean": scores[:, 0],
            "score_corrupted": scores[:, 1],
            "score_restored": restored.reshape(len(SCORES), len(self.windows), len(UPDATES), early),
            "score_below_restored": severing[:, 0],
            "score_severed_alone": severing[:, 1:],
        }


class SwapVariation(NoiseVariation):
    """The subject is swapped for others of the same relation and token length, in the place of noise."""

    name = "variation_swap"
    windows = (FIFTH,)

    def settings(self) -> dict[str, Any]:
        return {"pool": super().settings()["pool"], "swaps": SWAPS}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        return {}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        start, end = encoding.subject_start, encoding.subject_end

        def frame(own: Encoding) -> tuple:
            return own.prompt[: own.subject_start], own.prompt[own.subject_end :], own.subject_end

        fitting = (pair for pair in self._others(model, fact, encoding) if frame(pair[0]) == frame(encoding))
        donors = list(islice(fitting, SWAPS))
        subjects = [swapped.prompt[start:end] for swapped, _ in donors]
        return {
            **scoring_case(encoding, self._branches(model, encoding) if donors else [CLEAN]),
            "samples": SWAPS,
            "corruption": {"start": start, "end": end, "std": 0.0, "seed": 0, "subjects": subjects},
            "rivals": [rival for _, rival in donors],
        }


class BosVariation(NoiseVariation):
    """With a beginning-of-sequence token if the model has none by default, and without if it has."""

    name = "variation_bos"
    windows = (FIFTH,)

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        leading, bos = model.tokens.leading, model.tokenizer.bos_token_id
        if (
            model.tokens.chat
            or (not leading and bos is None)
            or len(encoding.prompt + encoding.object) >= model.tokens.limit
        ):
            return {**super().plan(model, fact, encoding, prepared), "branches": [CLEAN]}
        prompt = encoding.prompt[len(leading) :] if leading else [bos, *encoding.prompt]
        shift = len(prompt) - len(encoding.prompt)
        moved = Encoding(prompt, encoding.object, encoding.subject_start + shift, encoding.subject_end + shift)
        return super().plan(model, fact, moved, prepared)


def variations(pool: Iterable[Fact], noise: Noise = DEFAULT_NOISE) -> list[Experiment]:
    """The experiments that `analysis.robustness` needs. Other subjects and rival objects are drawn from `pool`."""
    listed = list(pool)
    return [kind(listed, noise) for kind in (NoiseVariation, SwapVariation, BosVariation)]
