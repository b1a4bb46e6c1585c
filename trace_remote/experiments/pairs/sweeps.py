"""Patch one site after another between a pair's prompts: blocks, heads, neurons, and paths from heads."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from trace_remote.data.fact import listed
from trace_remote.engine.layout import QKV
from trace_remote.errors import TraceError
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.inner_sites import require_attention, sharing_heads
from trace_remote.experiments.pairs.experiment import PairExperiment
from trace_remote.experiments.patches import DIRECTIONS, PARTS, Branch, Patch
from trace_remote.validation import require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.data.pair import Pair
    from trace_remote.experiments.pairs.encoding import PairEncoding
    from trace_remote.models.model import Model

type Unit = tuple[int, int]
"""A layer, and a head or a neuron in it."""

MOST_UNITS = 20_000


def units(kind: str, given: Any) -> tuple[Unit, ...]:
    """In order, from pairs of numbers or from names such as "9.6"."""
    items = listed(given.tolist() if hasattr(given, "tolist") else given)
    items = [items] if isinstance(given, tuple) and all(isinstance(item, Integral) for item in items) else items
    found = set()
    for item in items or [given]:
        numbers = re.fullmatch(r"(\d+)\.(\d+)", item.strip()) if isinstance(item, str) else None
        unit = list(map(int, numbers.groups())) if numbers else listed(item)
        if len(unit) != 2 or not all(isinstance(number, Integral) and int(number) >= 0 for number in unit):
            raise TraceError(
                f"One of the {kind}s is {item!r:.60}: give each as (layer, {kind}), or as text such as '9.6'."
            )
        found.add((int(unit[0]), int(unit[1])))
    require_count(f"The number of {kind}s", len(found), MOST_UNITS)
    return tuple(sorted(found))


def names_of(chosen: Iterable[Unit]) -> list[str]:
    return [f"{layer}.{index}" for layer, index in chosen]


def places_of(positions: Any) -> tuple[str | int, ...]:
    places = listed(positions)
    if not places or not all(isinstance(place, str | Integral) and not isinstance(place, bool) for place in places):
        raise TraceError(f"positions is {positions!r:.60}: give 'all', 'changed', 'last', labels or tokens' indices.")
    return tuple(sorted({place if isinstance(place, str) else int(place) for place in places}, key=str))


def _require_heads(model: Model, heads: Iterable[Unit]) -> None:
    require_attention(model, heads=True)
    for layer, head in heads:
        if layer >= model.layers or head >= model.heads:
            raise TraceError(
                f"{model.name} has no head {layer}.{head}: it has {model.layers} layers of {model.heads} heads, "
                "counted from 0."
            )


@dataclass(kw_only=True)
class Sweep(PairExperiment):
    direction: str = "denoise"
    positions: Any = "all"

    def __post_init__(self) -> None:
        require_choice("The direction", self.direction, list(DIRECTIONS))
        self.positions = places_of(self.positions)

    def settings(self) -> dict[str, Any]:
        return {"direction": self.direction, "tokens": list(self.positions)}

    def shape_of(self, pair: Pair, encoding: PairEncoding) -> Hashable:
        return len(encoding.prompt), *self._tokens(pair, encoding)

    def _tokens(self, pair: Pair, encoding: PairEncoding) -> list[int]:
        return encoding.positions(self.positions, pair)

    def _branch(self, module: str, layer: int, tokens: Any, **part: Any) -> Branch:
        source, into = DIRECTIONS[self.direction]
        return Branch(Patch(module, layer, tokens, source, **part), into=into)


@dataclass(kw_only=True)
class Blocks(Sweep):
    name = "pair_blocks"

    def grids(self, model: Model, pair: Pair, encoding: PairEncoding) -> dict[str, Grid]:
        tokens = set(self._tokens(pair, encoding))

        def branch(module: str, position: int, layer: int) -> Branch | None:
            is_site = position in tokens and model.layers_with(module, [layer])
            return self._branch(module, layer, position) if is_site else None

        modules, positions = ("hidden", *model.terms), range(len(encoding.prompt))
        return {"patched": Grid(branch, module=modules, position=positions, layer=range(model.layers))}


@dataclass(kw_only=True)
class Heads(Sweep):
    name = "pair_heads"

    parts: Any = "output"
    heads: Any = None
    """Only these. The others are NaN."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in listed(self.parts) or [self.parts]:
            require_choice("A part of a head", part, PARTS)
        self.parts = [part for part in PARTS if part in listed(self.parts)]
        if self.heads is not None:
            self.heads, vars(self)["name"] = units("head", self.heads), "pair_chosen_heads"

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"parts": self.parts} | ({"heads": names_of(self.heads)} if self.heads else {})

    def grids(self, model: Model, pair: Pair, encoding: PairEncoding) -> dict[str, Grid]:
        _require_heads(model, self.heads or ())
        tokens, layers = self._tokens(pair, encoding), range(model.layers)
        sharing = {(part, layer): sharing_heads(model, layer, part) for part in self.parts for layer in layers}

        def branch(part: str, layer: int, head: int) -> Branch | None:
            if self.heads and (layer, head) not in self.heads:
                return None
            return self._branch("attn", layer, tokens, heads=sharing[part, layer][head], part=part)

        return {"head_patched": Grid(branch, part=self.parts, layer=layers, head=range(model.heads))}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        shared = [len(sharing_heads(model, 0, part)[0]) for part in self.parts if part in QKV]
        return {"heads_per_key": max(shared, default=1)}


@dataclass(kw_only=True)
class Neurons(Sweep):
    name = "pair_neurons"

    neurons: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self.neurons = units("neuron", self.neurons)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"neurons": names_of(self.neurons)}

    def grids(self, model: Model, pair: Pair, encoding: PairEncoding) -> dict[str, Grid]:
        tokens, by_name = self._tokens(pair, encoding), dict(zip(names_of(self.neurons), self.neurons, strict=True))

        def branch(neuron: str) -> Branch:
            return self._branch("mlp", by_name[neuron][0], tokens, neurons=by_name[neuron][1])

        return {"neuron_patched": Grid(branch, neuron=by_name)}


@dataclass(kw_only=True)
class Paths(Sweep):
    name = "pair_paths"

    to: Any = "logits"
    part: str = "query"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("The receivers' part", self.part, QKV)
        self.receivers = () if isinstance(self.to, str) and self.to == "logits" else units("head", self.to)

    def settings(self) -> dict[str, Any]:
        end = {"to": names_of(self.receivers), "part": self.part} if self.receivers else {"to": "logits"}
        return super().settings() | end

    def route(self, model: Model) -> dict[str, Any]:
        _require_heads(model, self.receivers)
        by_layer: dict[int, set[int]] = {}
        for layer, head in self.receivers:
            by_layer.setdefault(layer, set()).update(sharing_heads(model, layer, self.part)[head])
        if by_layer and max(by_layer) == 0:
            raise TraceError("No head comes before those of layer 0, so no path leads to them: choose later ones.")
        receivers = [(layer, tuple(sorted(heads))) for layer, heads in by_layer.items()]
        return {"route": {"part": self.part, "receivers": receivers}}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        return {"heads_per_key": len(sharing_heads(model, 0, self.part)[0])} if self.receivers else {}

    def _tokens(self, pair: Pair, encoding: PairEncoding) -> list[int]:
        tokens = super()._tokens(pair, encoding)
        if self.receivers:
            return tokens
        if encoding.chooses_later:
            raise TraceError(
                f"The answer and the foil of {pair.clean!r:.200} begin with the same token, so no direct path can tell "
                "them apart: move what they share into the prompts."
            )
        if encoding.last not in tokens:
            raise TraceError("Only the last token has a direct path to the logits: leave out positions.")
        return [encoding.last]

    def grids(self, model: Model, pair: Pair, encoding: PairEncoding) -> dict[str, Grid]:
        tokens, end = self._tokens(pair, encoding), max(self.receivers)[0] if self.receivers else model.layers

        def branch(layer: int, head: int) -> Branch | None:
            return self._branch("attn", layer, tokens, heads=head) if layer < end else None

        return {"path_patched": Grid(branch, layer=range(model.layers), head=range(model.heads))}
