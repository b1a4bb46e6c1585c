"""The user's choices for an edit. What they leave open, a sweep decides."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trace_remote.data.corpus.sources import read_corpus
from trace_remote.editing.attempt import Attempt
from trace_remote.editing.learned.trained import method_named
from trace_remote.editing.methods import METHODS, Method
from trace_remote.editing.methods.method import require_amounts
from trace_remote.editing.statistics import MOST_TOKENS, Statistics
from trace_remote.editing.tuning import tuned
from trace_remote.errors import TraceError
from trace_remote.experiments.block_terms import require_standard
from trace_remote.progress import Progress, no_progress
from trace_remote.validation import plain_numbers, require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model


@dataclass(frozen=True)
class Editor:
    """A method together with its key statistics and its checks: all that `edit` and `evaluate` take as options.

    Args:
        method: "rome", "memit", "alphaedit", "ft" or "ft-l"; a `Method` with its options, such as `Rome(steps=30)`;
            or a trained editor, or its file.
        module: Whose output matrix is changed: "mlp" or "attn". By default the method's, which is "mlp".
        layer: The layer to edit; for MEMIT, the last of its layers. By default the method's, or the sweep's choice.
        strength: How far the edit may move the model. For ROME and MEMIT it is the `clamp`, for FT the `rate` in
            thousandths, and for FT+L the `bound` in thousandths. By default the method's, or the sweep's choice.
        corpus: Text for the key statistics, as `read_corpus` takes it. By default, text that the model writes.
        tokens: How many tokens of that text to use. By default, eight for each dimension of a key.
        key: ROME's variant: "fitted" (the default), "specific", or one of the published two, "mean" and "prompt".
        check: With False the first try is kept, whatever it does, as in the published methods.
        probe: Whether the checks also look for spread to other subjects, and for text that loops. By default `edit`
            does, and `evaluate`, which is there to measure such leaks, does not.

    Examples:
        >>> tr.Editor("rome", layer=1, strength=4, check=False).label
        'rome layer=1 strength=4 check=False'
        >>> tr.Editor(tr.Rome(layer=1, clamp=4, steps=30)).label
        'rome layer=1 strength=4 steps=30'
    """

    method: str | Method = "rome"
    _: KW_ONLY
    module: str | None = None
    layer: int | None = None
    strength: float | None = None
    corpus: Any = None
    tokens: int | None = None
    key: str | None = None
    check: bool = True
    probe: bool | None = None

    def __post_init__(self) -> None:
        plain_numbers(self)
        object.__setattr__(self, "method", method_named(self.method))
        if isinstance(self.method, type):
            raise TraceError(f"The method is a class: write {self.method.__name__}(), with any options inside.")
        if not isinstance(self.method, Method):
            require_choice("The method", self.method, list(METHODS))
        require_amounts(self, "strength", or_none=True)
        self._method.settings()  # refuses bad options now, before any work
        if self.probe and not self.check:
            raise TraceError("The probes are a part of the checks: leave out probe, or check=False.")
        require_choice("check", self.check, (True, False))
        require_choice("probe", self.probe, (True, False, None))
        if self.tokens is not None:
            require_count("The number of tokens", self.tokens, MOST_TOKENS)
        if self.corpus is not None:
            object.__setattr__(self, "corpus", read_corpus(self.corpus))

    @property
    def _given(self) -> Method:
        return self.method if isinstance(self.method, Method) else METHODS[self.method]()

    @cached_property
    def _method(self) -> Method:
        """With the module, layer, key and strength that were given beside it."""
        method = self._given
        if self.key not in (None, "fitted") and "key" not in vars(method):
            raise TraceError("Only ROME has a choice of key: leave it out.")
        beside = {name: getattr(self, name) for name in ("module", "layer", "key") if name in vars(method)}
        method = replace(method, **{name: value for name, value in beside.items() if value is not None})
        if self.strength is None:
            return method
        if (option := method.strength_option) and getattr(method, option) != getattr(type(method), option, None):
            raise TraceError(f"The strength of {method.name} is its {option}, which is set already: give one of them.")
        return method.with_strength(self.strength)

    @property
    def _strength(self) -> float | None:
        return self.strength or self._method.get_strength()

    @property
    def option_names(self) -> list[str]:
        """The options that `with_options` takes: the editor's, and then its method's."""
        return list(dict.fromkeys(field.name for field in (*fields(self), *fields(self._method))))

    def with_options(self, options: Mapping[str, Any]) -> Editor:
        """Set options of the editor or of its method, by their names.

        Args:
            options: Values by name. `option_names` lists the names.

        Returns:
            A copy of the editor.

        Examples:
            >>> tr.Editor("ft").with_options({"layer": 2, "steps": 50}).label
            'ft layer=2 steps=50'
        """
        for name in options:
            require_choice(f"An option of {self._method.name}", name, self.option_names)
        ours = {name: value for name, value in options.items() if name in vars(self)}
        if theirs := {name: value for name, value in options.items() if name not in ours}:
            ours["method"] = replace(self._given, **theirs)
        return replace(self, **ours)

    @property
    def label(self) -> str:
        """The method's name, and whatever was chosen that is not the default. It labels an evaluation's results."""
        method = self._method
        chosen = {"module": method.module, "layer": method.layer, "strength": self._strength}
        chosen |= {"corpus": getattr(self.corpus, "name", None), "tokens": self.tokens, "key": vars(method).get("key")}
        chosen |= {"check": self.check, "probe": self.probe}
        chosen |= {name: value for name, value in vars(method).items() if name != method.strength_option}
        defaults = {field.name: field.default for field in fields(method)} | {"strength": None, "check": True}
        named = [f"{name}={value}" for name, value in chosen.items() if value != defaults.get(name)]
        return " ".join([method.name, *named])

    def on(self, model: Model, progress: Progress = no_progress) -> Attempt:
        """Get ready to edit a model: run the sweep and collect the key statistics, unless they are cached.

        Args:
            model: The model.
            progress: Called with the name of a step, how many of its items are done, and how many there are.

        Returns:
            An `EditContext` that also has the `method`, with its layer chosen, and the `strength`.

        Examples:
            >>> tr.Editor("ft", layer=3, strength=2).on(model).method.rate
            0.002
        """
        _require_editable(model)
        method, statistics = self._method, Statistics(model, self.corpus, self.tokens, progress)
        strengths = method.strengths if self._strength is None else (float(self._strength),)
        if method.strength_option and not strengths:
            raise TraceError(f"{method.name} has no strengths for a sweep to try: give its {method.strength_option}.")
        first = Attempt(model=model, statistics=statistics, method=method, check=self.check, probe=bool(self.probe))
        first = first.at(strengths[0]) if strengths else first
        attempts = [
            replace(first, method=replace(first.method, layer=layer)) for layer in _layers_to_try(model, method)
        ]
        chosen = tuned(attempts, strengths, progress)
        if method.needs_statistics:
            statistics.prepare(chosen.sites)
        return chosen


def _require_editable(model: Model) -> None:
    require_standard(model, "Edits")
    if not model.has_gradients:
        raise TraceError(
            "This NDIF server runs jobs in a sandbox, which has no gradients: compute the edit locally or on a "
            "trusted server. An edit file can be applied here."
        )
    if "edited_weights" in model.identity():
        raise TraceError(
            f"A matrix of {model.name} was written to while an edit of it was applied, so no edit made now would "
            "fit a model that can be had again: undo that edit first."
        )
    if any(getattr(getattr(each, "quant_state", None), "packing_format_for_cpu", 0) for each in model.hf.parameters()):
        raise TraceError(
            f"bitsandbytes has repacked the 4-bit weights of {model.name} for a product that has no gradient: load "
            "it by name, with quantize='nf4'."
        )


def _layers_to_try(model: Model, method: Method) -> list[int]:
    module, given = method.module, method.layer
    layers = [layer for layer, name in enumerate(model.layout[f"{module}_projection"]) if name]  # type: ignore[literal-required]
    if given is not None:
        require_count(f"The layer to edit in {model.name}", given, model.layers - 1, least=0)
    elif not method.depths:
        raise TraceError(f"{method.name} has no depths for a sweep to try: give its layer.")
    if not layers or given not in (None, *layers):
        other = "attn" if module == "mlp" else "mlp"
        raise TraceError(
            f"The {module} of {model.name}{'' if not layers else f' in layer {given}'} has no single "
            f"output matrix, as in a mixture of experts: edit {'another layer or ' * bool(layers)}module={other!r}."
        )
    wanted = [int(depth * model.layers) for depth in method.depths] if given is None else [given]
    return sorted({min(layers, key=lambda editable: abs(editable - layer)) for layer in wanted})
