"""The user's own patches, as branches like any experiment's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import (
    CLEAN,
    CORRUPTED,
    PLACES,
    Experiment,
    positions_of,
    require_attention,
    scoring_case,
)
from trace_remote.experiments.noise import Noise
from trace_remote.facts.fact import content_id
from trace_remote.settings import require_choice, require_count
from trace_remote.store.schema import MODULES

if TYPE_CHECKING:
    from trace_remote.engine import branches as engine
    from trace_remote.engine.model import Model
    from trace_remote.facts.fact import Fact
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Record


def _numbers(name: str, chosen: Any, least: int) -> tuple[int, ...]:
    listed = list(chosen) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]
    if not listed or not all(isinstance(number, Integral) and int(number) >= least for number in listed):
        raise TraceError(f"The patch's {name} are {chosen!r}: give a whole number from {least} up, or several.")
    return tuple(sorted(set(map(int, listed))))


@dataclass(frozen=True, eq=False)
class Patch:
    """Write a value over one module's output, at some layers and tokens.

    >>> Patch("mlp", range(3, 8), "subject_last", "clean").layers
    (3, 4, 5, 6, 7)
    """

    module: str
    """"hidden", "attn" or "mlp"."""
    layers: Any
    """One or several."""
    positions: Any = "subject_last"
    """"subject_last", "subject", "last" or "all"; or indices of the prompt's tokens, negative ones from its end."""
    value: Any = "clean"
    """"clean" or "corrupted" for that run's own value, "zero", or a vector as wide as the model."""
    heads: Any = None
    """With "attn": only these heads, before the output matrix. Their value can't be a vector."""

    def __post_init__(self) -> None:
        require_choice("The patch's module", self.module, MODULES)
        cleaned: dict[str, Any] = {"layers": _numbers("layers", self.layers, 0)}
        if isinstance(self.positions, str):
            require_choice("The patch's positions", self.positions, PLACES)
        else:
            cleaned["positions"] = _numbers("positions", self.positions, -(2**16))
        if isinstance(self.value, str):
            require_choice("The patch's value", self.value, ("clean", "corrupted", "zero"))
        else:
            cleaned["value"] = np.array(
                self.value.tolist() if hasattr(self.value, "tolist") else self.value, np.float32
            )
        if self.heads is not None:
            if self.module != "attn" or not isinstance(self.value, str):
                raise TraceError(
                    "Heads belong to the module 'attn', and take the values 'clean', 'corrupted' or 'zero'."
                )
            cleaned["heads"] = _numbers("heads", self.heads, 0)
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

    @property
    def source(self) -> str:
        """The value's name, or its checksum."""
        return self.value if isinstance(self.value, str) else hashlib.sha256(self.value.tobytes()).hexdigest()

    def tokens(self, fact: Fact, encoding: Encoding) -> Sequence[int]:
        if isinstance(self.positions, str):
            return positions_of(self.positions, encoding)
        length = len(encoding.prompt)
        if not all(-length <= position < length for position in self.positions):
            raise TraceError(f"{fact.prompt!r} has {length} tokens, so not all of {self.positions}: patch fewer.")
        return sorted({position % length for position in self.positions})


class Patching(Experiment):
    name = "patching"
    dims = {"p_patched": ("branch",)}

    def __init__(self, branches: Mapping[Any, Patch | Iterable[Patch]], noise: Noise | None = None) -> None:
        listed = branches.items() if isinstance(branches, Mapping) else ()
        self.branches = {str(label): list(own) if isinstance(own, Iterable) else [own] for label, own in listed}
        self.noise = noise
        if not self.branches or not all(isinstance(patch, Patch) for patch in self._patches()):
            raise TraceError("Give the branches as a dict from each one's label to a Patch or a list of them.")
        if len(self.branches) < len(branches):
            raise TraceError("Two branches have labels that read the same: rename one.")
        if noise is None and any(patch.source == "corrupted" for patch in self._patches()):
            raise TraceError("There is no corrupted run to take a value from: pass noise=Noise().")
        self._vectors = {patch.source: patch.value for patch in self._patches() if not isinstance(patch.value, str)}

    def _patches(self) -> Iterator[Patch]:
        return (patch for patches in self.branches.values() for patch in patches)

    def settings(self) -> dict[str, Any]:
        described = [
            [label, [[own.module, own.layers, own.positions, own.source, own.heads] for own in patches]]
            for label, patches in self.branches.items()
        ]
        return {"patches": content_id(described), **(self.noise.settings() if self.noise else {"noise": "none"})}

    def labels(self) -> dict[str, list[str]]:
        return {"branch": list(self.branches)}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        for patch in self._patches():
            require_count(f"A layer to patch in {model.name}", patch.layers[-1], model.layers - 1, least=0)
            if patch.heads:
                require_attention(model, heads=True)
                require_count(f"A head to patch in {model.name}", patch.heads[-1], model.layout["heads"] - 1, least=0)
        for vector in self._vectors.values():
            if vector.shape != (model.layout["width"],) or not np.isfinite(vector).all():
                raise TraceError(
                    f"A patch's value has the shape {vector.shape}: give {model.layout['width']} finite numbers."
                )
        return {"noise_std": self.noise.level(model, weights)} if self.noise else {}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> engine.Case:
        base = CORRUPTED if self.noise else CLEAN
        own = [(base[0], self._plan_branch(label, fact, encoding)) for label in self.branches]
        branches = [CLEAN, base, *own]
        case = (
            self.noise.case(fact, encoding, prepared["noise_std"], branches)
            if self.noise
            else scoring_case(encoding, branches)
        )
        return {**case, "vectors": {source: vector.tolist() for source, vector in self._vectors.items()}}

    def _plan_branch(self, label: str, fact: Fact, encoding: Encoding) -> tuple[engine.Patch, ...]:
        planned: dict[tuple[str, int, int], engine.Patch] = {}
        for patch in self.branches[label]:
            site = ("heads", patch.heads) if patch.heads else patch.module
            for position in patch.tokens(fact, encoding):
                for layer in patch.layers:
                    if (patch.module, position, layer) in planned:
                        raise TraceError(
                            f"The branch {label!r} patches {patch.module} twice at token {position} of "
                            f"{fact.prompt!r}, in layer {layer}: keep one patch there, with all its heads."
                        )
                    planned[patch.module, position, layer] = (site, position, layer, layer + 1, patch.source)
        return tuple(planned.values())

    def label(self, model: Model, encoding: Encoding, answer: engine.Answer) -> Record:
        p = answer["p"].numpy()
        return {"p_clean": p[0], **({"p_corrupted": p[1]} if self.noise else {}), "p_patched": p[2:]}
