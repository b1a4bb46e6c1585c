"""What is written over a model's activations, and into which run."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.engine.layout import MODULES, OTHER_TERMS, QKV
from trace_remote.errors import TraceError
from trace_remote.experiments.block_terms import require_term
from trace_remote.experiments.inner_sites import head_width, neuron_count, require_attention, require_qkv
from trace_remote.validation import as_flag, require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.engine.patching.branches import WireBranch, WirePatch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding

RUNS = ("clean", "corrupted")
PLACES = ("subject_last", "subject", "last", "all")
PARTS = ("output", *QKV)
"""Of a head."""
DIRECTIONS = {"denoise": ("clean", "corrupted"), "noise": ("corrupted", "clean")}
"""For each, the run that values come from and the run that they go into."""


def positions_of(choice: str, encoding: Encoding) -> Sequence[int]:
    """The prompt's tokens that one of `PLACES` stands for. "subject" is every mention of it."""
    if choice == "subject":
        return sorted({position for span in encoding.mentions for position in range(*span)})
    return range(len(encoding.prompt)) if choice == "all" else [getattr(encoding, choice)]


def _numbers(name: str, chosen: Any, least: int) -> tuple[int, ...]:
    if type(chosen) is int and chosen >= least:  # a sweep makes thousands of patches
        return (chosen,)
    if type(chosen) is range and chosen and chosen.step == 1 and chosen.start >= least:
        return tuple(chosen)
    listed = list(chosen) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]
    if not listed or not all(isinstance(number, Integral) and int(number) >= least for number in listed):
        raise TraceError(f"The patch's {name} are {chosen!r}: give a whole number from {least} up, or several.")
    return tuple(sorted(set(map(int, listed))))


def _positions(name: str, chosen: Any) -> str | tuple[int, ...]:
    if not isinstance(chosen, str):
        return _numbers(name, chosen, -(2**16))
    require_choice(f"The patch's {name}", chosen, PLACES)
    return chosen


def tokens_at(positions: str | tuple[int, ...], model: Model, encoding: Encoding) -> Sequence[int]:
    if isinstance(positions, str):
        return positions_of(positions, encoding)
    length = len(encoding.prompt)
    if positions[0] < -length or positions[-1] >= length:
        prompt = model.tokens.text(encoding.prompt)
        raise TraceError(f"{prompt!r} has {length} tokens, so not all of {positions}: patch fewer.")
    return sorted({position % length for position in positions})


@dataclass(frozen=True, eq=False)
class Patch:
    """Write a value over one module's output, at some layers and tokens.

    Args:
        module: "hidden" for a block's output, or "attn" or "mlp" for one of the terms that the block adds. Some
            models have other `terms`, which are patched in those of the layers that have them.
        layers: One layer or several.
        positions: "subject_last", "subject", "last" or "all"; or indices of the prompt's tokens, with negative ones
            counted from its end.
        value: "clean" or "corrupted" for the value that the module has in that run, "zero", or a vector as wide as the
            model. For heads, give a vector as wide as a head; for their outputs, also one such row for each head.
            For neurons, give one number, or one for each neuron.
        heads: With "attn": patch only these heads, before attention's output matrix.
        part: With `heads`: patch their "output", "query", "key" or "value". Where several heads share their keys and
            values, a patch of these reaches all those heads.
        neurons: With "mlp": patch only these neurons, which are the inputs of the MLP's output matrix.
        add: Add the vector to what is there, in the place of writing over it.
        attending_to: With "attn" and "zero": only stop `positions` attending to these tokens, which are given like
            `positions`. The other tokens' attention weights grow to fill their place.

    Examples:
        >>> tr.Patch("mlp", range(3, 8), "subject_last", "clean").layers
        (3, 4, 5, 6, 7)
        >>> steering = tr.Patch("hidden", 3, "last", [0.5] * model.width, add=True)
        >>> tr.patch(model, fact, {"steered": steering}).p_patched.shape
        (1, 1, 1)
    """

    module: str
    layers: Any
    positions: Any = "subject_last"
    value: Any = "clean"
    heads: Any = None
    _: KW_ONLY
    attending_to: Any = None
    part: str = "output"
    neurons: Any = None
    add: bool = False

    def __post_init__(self) -> None:
        require_choice("The patch's module", self.module, (*MODULES, *OTHER_TERMS))
        cleaned = {"layers": _numbers("layers", self.layers, 0), "positions": _positions("positions", self.positions)}
        if isinstance(self.value, str):
            require_choice("The patch's value", self.value, (*RUNS, "zero"))
        else:
            vars(self)["value"] = np.array(self.value.tolist() if hasattr(self.value, "tolist") else self.value, "f4")
        if as_flag("add", self.add) and isinstance(self.value, str):
            raise TraceError("Only a vector can be added: give one as the value, such as one from tr.activations.")
        require_choice("The patch's part", self.part, PARTS)
        if self.part != "output" and self.heads is None:
            raise TraceError(f"A {self.part} belongs to a head: say which with heads=.")
        for name, module in (("heads", "attn"), ("neurons", "mlp")):
            if (given := getattr(self, name)) is not None:
                if self.module != module:
                    raise TraceError(f"{name.capitalize()} belong to the module {module!r}.")
                given = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else given
                cleaned[name] = _numbers(name, given, 0)
                self._spread(name, np.atleast_1d(given))
        if self.attending_to is not None:
            if (self.module, self._source, self.heads) != ("attn", "zero", None):
                raise TraceError(
                    "attending_to cuts edges of all heads: give it the module 'attn' and the value 'zero'."
                )
            cleaned["attending_to"] = _positions("attending_to", self.attending_to)
        vars(self).update(cleaned)

    def _spread(self, name: str, members: np.ndarray) -> None:
        """Where each head or neuron has a value of its own, put these at their numbers."""
        if isinstance(self.value, str) or self.value.ndim != 1 + (name == "heads"):
            return
        if len(self.value) != len(set(members)) or len(self.value) != len(members) or self.part != "output":
            each = "" if self.part != "output" else f", or one for each of the {len(members)} distinct {name}"
            one = "one vector" if name == "heads" else "one number"
            raise TraceError(f"A patch's value has the shape {self.value.shape}: give {one}{each}.")
        vars(self)["_by_number"] = np.zeros((members.max() + 1, *self.value.shape[1:]), "f4")
        vars(self)["_by_number"][members] = self.value

    @cached_property
    def _by_number(self) -> np.ndarray:
        return self.value

    @cached_property
    def _source(self) -> str:
        """The value's name, or its checksum."""
        return self.value if isinstance(self.value, str) else hashlib.sha256(self._by_number.tobytes()).hexdigest()

    @cached_property
    def _vector(self) -> list[float]:
        return self._by_number.ravel().tolist()

    @property
    def _site(self) -> str:
        """A branch can patch it only once at each token and layer."""
        return self.module if self.part == "output" else "queries, keys and values"

    def _require_fit(self, model: Model) -> None:
        if self.layers[-1] >= model.layers:
            require_count(f"A layer to patch in {model.name}", self.layers[-1], model.layers - 1, least=0)
        require_term(model, self.module, self.layers)
        if self.heads or self.attending_to:
            require_attention(model, heads=bool(self.heads))
        if self.heads and self.heads[-1] >= model.heads:
            require_count(f"A head to patch in {model.name}", self.heads[-1], model.heads - 1, least=0)
        if self.part != "output":
            require_qkv(model)
        for layer in self.layers if self.neurons else ():
            require_count(f"A neuron to patch in {model.name}", self.neurons[-1], neuron_count(model, layer) - 1, 0)
        if isinstance(self.value, str):
            return
        widths = {head_width(model, layer) for layer in self.layers} if self.heads else {model.width}
        shape = self.value.shape[1:] if self.heads and self.value.ndim == 2 else self.value.shape
        fits = len(shape) < 2 if self.neurons else all(shape == (width,) for width in widths)
        if not (fits and np.isfinite(self.value).all()):
            count = len(self.neurons) if self.neurons else min(widths)
            raise TraceError(f"A patch's value has the shape {self.value.shape}: give {count} finite numbers.")

    def _wire(self, model: Model, encoding: Encoding) -> Iterator[WirePatch]:
        """One for each token and each unbroken span of layers."""
        self._require_fit(model)
        site: Any = ("neurons", self.neurons) if self.neurons else self.module
        if self.heads:
            site = ("heads" if self.part == "output" else self.part, self.heads)
        tokens = tokens_at(self.positions, model, encoding)
        if self.attending_to:
            site = ("edges", tuple(tokens_at(self.attending_to, model, encoding)))
            if set(range(tokens[0] + 1)) <= set(site[1]):
                raise TraceError(f"Token {tokens[0]} would have nothing left to attend to: cut fewer edges.")
        layers = model.layers_with(self.module, self.layers)
        is_unbroken = layers[-1] - layers[0] < len(layers)
        spans = [(layers[0], layers[-1] + 1)] if is_unbroken else [(layer, layer + 1) for layer in layers]
        source = "+" * self.add + self._source
        return ((site, position, first, stop, source) for position in tokens for first, stop in spans)


@dataclass(frozen=True, eq=False)
class Branch:
    """One run of the model, with some patches made together.

    Args:
        patches: One `Patch` or several. With none, the branch is the unpatched run.
        into: The run to patch, "clean" or "corrupted". By default it is the corrupted run, unless there is none or all
            the patches' values are "corrupted".

    Examples:
        >>> branch = tr.Branch(tr.Patch("mlp", 0, "subject", "zero"), into="clean")
        >>> tr.patch(model, fact, {"no first MLP": branch}, corruption=tr.Noise())["into"].item()
        'clean'
    """

    patches: Any = ()
    _: KW_ONLY
    into: str | None = None

    def __post_init__(self) -> None:
        patches = tuple(self.patches) if isinstance(self.patches, Iterable) else (self.patches,)
        if not all(isinstance(patch, Patch) for patch in patches):
            raise TraceError(f"A branch is {self.patches!r:.60}: give a Patch, a list of them, or a Branch.")
        require_choice("into", self.into, (None, *RUNS))
        vars(self)["patches"] = patches

    def _run(self, is_corrupted: bool, called: str = "A branch") -> str:
        """The run that it patches, in an experiment that has a corrupted one or not."""
        sources = {patch._source for patch in self.patches}
        if not is_corrupted and "corrupted" in (self.into, *sources):
            use = "patch" if self.into == "corrupted" else "take a value from"
            raise TraceError(f"There is no corrupted run to {use}: pass noise=Noise(), or another corruption=.")
        run = self.into or ("corrupted" if is_corrupted and sources != {"corrupted"} else "clean")
        if sources == {run}:
            other = "corrupted" if run == "clean" else "clean"
            change = f"write into={other!r}" if is_corrupted else "pass noise=Noise() or set a corruption"
            raise TraceError(
                f"{called} writes the {run} run's own values into it, which changes nothing: {change} to patch the "
                f"{other} run, or give the patch another value, such as 'zero'."
            )
        return run

    def _wire(self, model: Model, encoding: Encoding, is_corrupted: bool) -> WireBranch:
        wired = [(patch._site, wire) for patch in self.patches for wire in patch._wire(model, encoding)]
        if len({patch._site for patch in self.patches}) < len(self.patches):
            taken = set()
            for module, (_, position, first, stop, _) in wired:
                for place in ((module, position, layer) for layer in range(first, stop)):
                    if place in taken:
                        raise TraceError(
                            f"A branch patches {module} twice at token {position} of "
                            f"{model.tokens.text(encoding.prompt)!r}, in layer {place[2]}: keep one patch there, with "
                            "all its heads or neurons."
                        )
                    taken.add(place)
        return self._run(is_corrupted), tuple(wire for _, wire in wired)


def as_branch(given: Any) -> Branch:
    return given if isinstance(given, Branch) else Branch(given)
