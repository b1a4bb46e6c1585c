"""The user's own branches, as an experiment."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from trace_remote.engine.patching.branches import WirePatch
from trace_remote.errors import TraceError
from trace_remote.experiments.causality import why_idle
from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.patches import (
    Branch,
    Patch,
    as_branch,
)
from trace_remote.experiments.scores import PROBABILITY, TopTokens
from trace_remote.ids import content_id

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


class Patching(Experiment):
    name = "patching"

    def __init__(
        self, branches: Mapping[Any, Any], corruption: Any = None, into: str | None = None, score: Any = PROBABILITY
    ) -> None:
        if not isinstance(branches, Mapping) or not branches:
            raise TraceError("Give the branches as a dict from each one's label to a Patch or a list of them.")
        self.corruption, self.score = corruption, score
        self.branches = {
            str(label): self._aimed(str(label), as_branch(given), into) for label, given in branches.items()
        }
        if len(self.branches) < len(branches):
            raise TraceError("Two branches have labels that read the same: rename one.")

    def _aimed(self, label: str, branch: Branch, into: str | None) -> Branch:
        """The branch, with the run that it patches settled."""
        aimed = replace(branch, into=branch.into or into)
        return replace(branch, into=aimed._run(bool(self.corruption), f"The branch {label!r}"))

    def settings(self) -> dict[str, Any]:
        def described(patch: Patch) -> list[Any]:
            edges = [patch.attending_to] if patch.attending_to else []
            inner = (
                [patch.part, patch.neurons, patch.add] if patch.part != "output" or patch.neurons or patch.add else []
            )
            return [patch.module, patch.layers, patch.positions, patch._source, patch.heads, *edges, *inner]

        patches = [[label, list(map(described, branch.patches))] for label, branch in self.branches.items()]
        settings = {"patches": content_id(patches), **({} if self.corruption else {"noise": "none"}), **self._choices()}
        runs = [branch.into for branch in self.branches.values()]
        # A run that has a corruption and no `into` patches the corrupted run throughout.
        if self.corruption and "clean" in runs:
            settings["into"] = runs if "corrupted" in runs else "clean"
        return settings

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        return {"patched": Grid(lambda branch: self.branches[branch], branch=self.branches)}

    def with_runs(self, results: xr.Dataset) -> xr.Dataset:
        """Its results, with the coordinate `into`: the run that each branch patched."""
        runs = [self.branches[label].into for label in results.branch.values]
        return results.assign_coords(into=("branch", np.array(runs, dtype=object)))

    def _require_sense(
        self, model: Model, facts: dict[str, Any], encodings: dict[str, Encoding], prepared: Any, is_whole: bool
    ) -> None:
        super()._require_sense(model, facts, encodings, prepared, is_whole)
        if is_whole:
            self.require_effect(model, encodings)

    def require_effect(self, model: Model, encodings: dict[str, Encoding]) -> None:
        """Refuse patches that can change nothing for any of these facts, unless they are part of a sweep."""
        alike: dict[tuple[Any, str, str], dict[str, list[Patch]]] = {}
        for label, branch in self.branches.items():
            for patch in branch.patches:
                kind = (branch.into, patch._site, patch.value if isinstance(patch.value, str) else "vector")
                alike.setdefault(kind, {}).setdefault(label, []).append(patch)
        for by_branch in alike.values():
            places = {frozenset((patch.layers, patch.positions) for patch in patches) for patches in by_branch.values()}
            if len(places) > 1:
                continue  # a sweep: its branches put the same kind of value at other layers or positions
            reasons = (self._why_idle(model, text, *pair) for pair in by_branch.items() for text in encodings.values())
            if (reason := next(reasons)) and all(reasons):
                label, patches = next(iter(by_branch.items()))
                raise TraceError(f"The branch {label!r} patches {patches[0].module} to no effect: {reason}.")

    def _why_idle(self, model: Model, encoding: Encoding, label: str, patches: list[Patch]) -> str:
        def by_layer(wires: Iterable[WirePatch]) -> tuple[WirePatch, ...]:
            return tuple(
                (site, at, layer, layer + 1, value) for site, at, *span, value in wires for layer in range(*span)
            )

        run, whole = self.branches[label]._wire(model, encoding, bool(self.corruption))
        tested = by_layer(wire for patch in patches for wire in patch._wire(model, encoding))
        score = self._scores[0]
        read = score._reads(model, encoding)[0] if isinstance(score, TopTokens) else encoding.last
        return why_idle(tested, (run, by_layer(whole)), min(encoding.mentions)[0], read, model.layers)
