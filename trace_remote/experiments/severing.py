"""Severing: restore the last subject token's hidden state while one of its modules is kept from responding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.errors import TraceError
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Noise, as_noise
from trace_remote.experiments.experiment import CLEAN, CORRUPTED, Experiment
from trace_remote.store.schema import UPDATES
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Answer, Case
    from trace_remote.engine.patching.branches import WireBranch as Branch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Record


def severed_branch(position: int, restored: int, module: str, spans: Sequence[tuple[int, int]]) -> Branch:
    """Restore one layer's hidden state, with the module pinned in these spans of layers."""
    # Up to the restored layer a pin would only write what is there already.
    pins = [(module, position, max(int(first), restored + 1), int(stop), "corrupted") for first, stop in spans]
    return "corrupted", (("hidden", position, restored, restored + 1, "clean"), *pins)


@dataclass(frozen=True)
class Severing(Experiment):
    name = "severing"
    dims = {"p_unsevered": ("layer",), "p_severed": ("module", "layer"), "p_severed_alone": ("module", "layer")}

    noise: Noise = DEFAULT_NOISE
    layers: Any = field(default=None, kw_only=True)
    """The layer or the layers to pin; None for all."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "noise", as_noise(self.noise))
        if self.layers is not None:
            object.__setattr__(
                self, "layers", tuple(self.layers) if isinstance(self.layers, Iterable) else (self.layers,)
            )
            for layer in self.layers:
                require_count("A layer to sever", layer, 10**4, least=0)

    def settings(self) -> dict[str, Any]:
        return {"layers": "all" if self.layers is None else sorted(set(map(int, self.layers))), **self.noise.settings()}

    def labels(self) -> dict[str, list[str]]:
        return {"module": list(UPDATES)}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        if self.layers is not None and not len(self.layers):
            raise TraceError("There is no layer to sever: name at least one, or leave layers unset for all.")
        for layer in self.layers or ():
            require_count(f"A layer to sever in {model.name}", layer, model.layers - 1, least=0)
        return {"noise_std": self.noise.level(model, weights)}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        position, layers = encoding.subject_last, range(model.layers)
        pinned = [(0, model.layers)] if self.layers is None else [(layer, layer + 1) for layer in self.layers]

        branches = [
            CLEAN,
            CORRUPTED,
            *(severed_branch(position, layer, "hidden", []) for layer in layers),
            *(severed_branch(position, layer, module, pinned) for module in UPDATES for layer in layers),
            *(
                severed_branch(position, layer - 1, module, [(layer, layer + 1)])
                for module in UPDATES
                for layer in layers[1:]
            ),
        ]
        return self.noise.case(fact, encoding, prepared["noise_std"], branches)

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        p = answer["p"].numpy()
        unsevered, severed, alone = np.split(p[2:], [model.layers, (1 + len(UPDATES)) * model.layers])
        return {
            "p_clean": p[0],
            "p_corrupted": p[1],
            "p_unsevered": unsevered,
            "p_severed": severed.reshape(len(UPDATES), -1),
            "p_severed_alone": np.insert(alone.reshape(len(UPDATES), model.layers - 1), 0, np.nan, axis=1),
        }
