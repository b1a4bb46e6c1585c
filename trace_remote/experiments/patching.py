"""The user's own patches, as branches like any experiment's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.data.fact import content_id
from trace_remote.errors import TraceError
from trace_remote.experiments.causality import why_idle
from trace_remote.experiments.corruptions import Noise
from trace_remote.experiments.experiment import (
    CLEAN,
    CORRUPTED,
    PLACES,
    Experiment,
    encode,
    positions_of,
    require_attention,
    scoring_case,
)
from trace_remote.store.schema import MODULES
from trace_remote.validation import require_choice, require_count

if TYPE_CHECKING:
    from pathlib import Path

    import xarray as xr

    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching import branches as engine
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Record

RUNS = ("clean", "corrupted")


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
            require_choice("The patch's value", self.value, (*RUNS, "zero"))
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


def _planned(patch: Patch, fact: Fact, encoding: Encoding) -> Iterator[engine.Patch]:
    """The engine's patches for it: one for each token and layer."""
    site = ("heads", patch.heads) if patch.heads else patch.module
    source = patch.source
    return ((site, at, layer, layer + 1, source) for at in patch.tokens(fact, encoding) for layer in patch.layers)


class Patching(Experiment):
    name = "patching"
    dims = {"p_patched": ("branch",)}

    def __init__(
        self, branches: Mapping[Any, Patch | Iterable[Patch]], noise: Noise | None = None, into: str | None = None
    ) -> None:
        listed = branches.items() if isinstance(branches, Mapping) else ()
        self.branches = {str(label): list(own) if isinstance(own, Iterable) else [own] for label, own in listed}
        self.noise = noise
        if not self.branches or not all(isinstance(patch, Patch) for patch in self._patches()):
            raise TraceError("Give the branches as a dict from each one's label to a Patch or a list of them.")
        if len(self.branches) < len(branches):
            raise TraceError("Two branches have labels that read the same: rename one.")
        if into is not None:
            require_choice("into", into, RUNS)
        if noise is None and any(patch.source == "corrupted" for patch in self._patches()):
            raise TraceError("There is no corrupted run to take a value from: pass noise=Noise().")
        if noise is None and into == "corrupted":
            raise TraceError("There is no corrupted run to patch: pass noise=Noise().")
        self.into = {label: self._run_for(label, into) for label in self.branches}
        """The run that each branch patches."""
        self._vectors = {patch.source: patch.value for patch in self._patches() if not isinstance(patch.value, str)}
        self._plain_vectors = {source: vector.tolist() for source, vector in self._vectors.items()}

    def _patches(self) -> Iterator[Patch]:
        return (patch for patches in self.branches.values() for patch in patches)

    def _run_for(self, label: str, into: str | None) -> str:
        sources = {patch.source for patch in self.branches[label]}
        run = into or ("corrupted" if self.noise and sources != {"corrupted"} else "clean")
        if sources == {run}:
            other = "corrupted" if run == "clean" else "clean"
            change = f"write into={other!r}" if self.noise else "pass noise=Noise()"
            raise TraceError(
                f"The branch {label!r} writes the {run} run's own values into it, which changes nothing: {change} to "
                f"patch the {other} run, or give the patch another value, such as 'zero'."
            )
        return run

    def settings(self) -> dict[str, Any]:
        described = [
            [label, [[own.module, own.layers, own.positions, own.source, own.heads] for own in patches]]
            for label, patches in self.branches.items()
        ]
        settings = {"patches": content_id(described), **(self.noise.settings() if self.noise else {"noise": "none"})}
        runs = list(self.into.values())
        # Stored runs that have noise and no `into` patched the corrupted run throughout.
        if self.noise and "clean" in runs:
            settings["into"] = runs if "corrupted" in runs else "clean"
        return settings

    def with_runs(self, results: xr.Dataset) -> xr.Dataset:
        """Its results, with the coordinate `into`: the run that each branch patched."""
        runs = [self.into[label] for label in results.branch.values]
        return results.assign_coords(into=("branch", np.array(runs, dtype=object)))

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

    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        # A run that resumes is given only its remaining facts, which can't speak for those that are stored.
        if not (journal and any(journal.glob("*.nc"))):
            self._require_effect(model, list(facts.values()))
        return super().records(model, facts, prepared, journal)

    def _require_effect(self, model: Model, facts: list[Fact]) -> None:
        """Refuse patches that can change nothing for any of these facts, unless they are part of a sweep."""
        alike: dict[tuple[str, str, str], dict[str, list[Patch]]] = {}
        for label, patches in self.branches.items():
            for patch in patches:
                kind = (self.into[label], patch.module, patch.value if isinstance(patch.value, str) else "vector")
                alike.setdefault(kind, {}).setdefault(label, []).append(patch)
        for by_branch in alike.values():
            places = {frozenset((own.layers, own.positions) for own in patches) for patches in by_branch.values()}
            if len(places) > 1:
                continue  # a sweep: its branches put the same kind of value at other layers or positions
            reasons = (self._why_idle(model, fact, *own) for own in by_branch.items() for fact in facts)
            if (reason := next(reasons)) and all(reasons):
                label, patches = next(iter(by_branch.items()))
                raise TraceError(f"The branch {label!r} patches {patches[0].module} to no effect: {reason}.")

    def _why_idle(self, model: Model, fact: Fact, label: str, patches: list[Patch]) -> str:
        encoding = encode(model, fact)
        branch = self._plan_branch(label, fact, encoding)
        tested = [own for patch in patches for own in _planned(patch, fact, encoding)]
        return why_idle(tested, (self.into[label], branch), encoding.subject_start, encoding.last, model.layers)

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> engine.Case:
        own = [(run, self._plan_branch(label, fact, encoding)) for label, run in self.into.items()]
        branches = [CLEAN, CORRUPTED if self.noise else CLEAN, *own]
        case = (
            self.noise.case(fact, encoding, prepared["noise_std"], branches)
            if self.noise
            else scoring_case(encoding, branches)
        )
        return {**case, "vectors": self._plain_vectors}

    def _plan_branch(self, label: str, fact: Fact, encoding: Encoding) -> tuple[engine.Patch, ...]:
        planned: dict[tuple[str, int, int], engine.Patch] = {}
        for patch in self.branches[label]:
            for own in _planned(patch, fact, encoding):
                _, position, layer, _, _ = own
                if (patch.module, position, layer) in planned:
                    raise TraceError(
                        f"The branch {label!r} patches {patch.module} twice at token {position} of "
                        f"{fact.prompt!r}, in layer {layer}: keep one patch there, with all its heads."
                    )
                planned[patch.module, position, layer] = own
        return tuple(planned.values())

    def label(self, model: Model, encoding: Encoding, answer: engine.Answer) -> Record:
        p = answer["p"].numpy()
        return {"p_clean": p[0], **({"p_corrupted": p[1]} if self.noise else {}), "p_patched": p[2:]}
