"""The user's choices for an edit. What they leave open, a sweep decides."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from trace_remote.data.corpus.sources import read_corpus
from trace_remote.editing.methods import METHODS, Method
from trace_remote.editing.statistics import MOST_TOKENS, Statistics
from trace_remote.editing.tuning import tuned
from trace_remote.errors import TraceError
from trace_remote.progress import Progress, no_progress
from trace_remote.store.schema import UPDATES
from trace_remote.validation import plain_numbers, require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model


@dataclass(frozen=True)
class Editor:
    method: str = "rome"
    """"rome", "memit", "ft" or "ft-l"."""
    _: KW_ONLY
    module: str = "mlp"
    """Whose output matrix is changed: "mlp" or "attn"."""
    layer: int | None = None
    """For MEMIT, the last of its layers."""
    strength: float | None = None
    """ROME and MEMIT: the clamp. FT: the rate, in thousandths. FT+L: the bound on each weight, in thousandths."""
    corpus: Any = None
    """Text for the key statistics. The default is text that the model writes."""
    tokens: int | None = None
    """How much of it. The default is eight tokens for each dimension of a key."""
    key: str = "fitted"
    """ROME's variant: "fitted", or one of the published two, "mean" and "prompt"."""
    check: bool = True
    """With False the first try is kept, whatever it does, as in the published methods."""
    probe: bool | None = None
    """Whether the checks also look for spread to other subjects, and for loops. By default `edit` does, and
    `evaluate`, which is there to measure such leaks, does not."""

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_choice("The method", self.method, list(METHODS))
        require_choice("The module", self.module, UPDATES)
        require_choice("The key", self.key, ("fitted", "mean", "prompt"))
        if self.key != "fitted" and self.method != "rome":
            raise TraceError("Only ROME has a choice of key: leave it out.")
        if self.probe and not self.check:
            raise TraceError("The probes are a part of the checks: leave out probe, or check=False.")
        if self.layer is not None:
            require_count("The layer to edit", self.layer, 10**4, least=0)
        require_choice("check", self.check, (True, False))
        require_choice("probe", self.probe, (True, False, None))
        if self.strength is not None and not (isinstance(self.strength, Real) and 0 < float(self.strength) < math.inf):
            raise TraceError(f"The strength is {self.strength}: give a number above 0, or leave it unset.")
        if self.tokens is not None:
            require_count("The number of tokens", self.tokens, MOST_TOKENS)
        if self.corpus is not None:
            object.__setattr__(self, "corpus", read_corpus(self.corpus))

    @property
    def label(self) -> str:
        """The method, and whatever was chosen that is not the default."""
        chosen = {name: value for name, value in vars(self).items() if value != getattr(Editor, name)}
        chosen.pop("method", None)
        return " ".join([self.method, *(f"{name}={getattr(value, 'name', value)}" for name, value in chosen.items())])

    def on(self, model: Model, progress: Progress = no_progress) -> Method:
        """The method, with every setting decided and its statistics at hand."""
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
        if any(
            getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", 0)
            for weight in model.hf.parameters()
        ):
            raise TraceError(
                f"bitsandbytes has repacked the 4-bit weights of {model.name} for a product that has no gradient: load "
                "it by name, with quantize='nf4'."
            )
        layers = [layer for layer, path in enumerate(model.layout[f"{self.module}_projection"]) if path]  # type: ignore[literal-required]
        if self.layer is not None:
            require_count(f"The layer to edit in {model.name}", self.layer, model.layers - 1, least=0)
        if not layers or self.layer not in (None, *layers):
            other = "attn" if self.module == "mlp" else "mlp"
            raise TraceError(
                f"The {self.module} of {model.name}{'' if not layers else f' in layer {self.layer}'} has no single "
                f"output matrix, as in a mixture of experts: edit {'another layer or ' * bool(layers)}module={other!r}."
            )
        kind = METHODS[self.method]
        if self.layer is None:
            wanted = [int(depth * model.layers) for depth in kind.depths]
            layers = sorted({min(layers, key=lambda own: abs(own - layer)) for layer in wanted})
        statistics = Statistics(model, self.corpus, self.tokens, progress)
        strengths = kind.strengths if self.strength is None else (float(self.strength),)
        candidates = [
            kind(model, statistics, self.module, layer, strengths[0], self.key)
            for layer in (layers if self.layer is None else [self.layer])
        ]
        method = tuned(candidates, strengths, progress)
        if method.needs_statistics:
            statistics.prepare(method.sites)
        return method

    def settings(self, method: Method) -> dict[str, Any]:
        """All that its edits depend on, besides the model and the requests."""
        return {
            "method": self.method,
            "module": self.module,
            "edited_layers": [layer for layer, _ in method.sites],
            "strength": method.strength,
            "statistics": method.statistics.name if method.needs_statistics else "none",
            "key": self.key,
            "check": self.check,
            **({"probe": True} if self.probe else {}),
            **method.constants,
        }
