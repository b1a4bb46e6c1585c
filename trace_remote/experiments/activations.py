"""The values of one site, for each token of some prompts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_remote.data.fact import Fact, listed
from trace_remote.engine.layout import MODULES, OTHER_TERMS, QKV
from trace_remote.errors import TraceError
from trace_remote.experiments.block_terms import require_term
from trace_remote.experiments.inner_sites import head_width, neuron_count, require_qkv
from trace_remote.experiments.measurement import Measurement
from trace_remote.validation import require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Dims, Record

SITES = (*MODULES, *OTHER_TERMS, "heads", *QKV, "neurons")
JOB_BYTES = 2**26


@dataclass(frozen=True)
class Prompt:
    """A text with no answer, and with the coordinates that results give a fact."""

    prompt: str
    id: str
    source: str = ""
    subject = object = relation = ""


class Activations(Measurement):
    name = "activations"
    takes_lead_in = True

    def __init__(self, model: Model, site: str, layers: Any, run: str) -> None:
        require_choice("The site", site, SITES)
        term, everywhere = site if site in (*MODULES, *OTHER_TERMS) else "hidden", range(model.layers)
        chosen = (model.layers_with(term, everywhere) or everywhere) if layers is None else listed(layers) or [layers]
        for layer in chosen:
            require_count(f"A layer of {model.name}", layer, model.layers - 1, least=0)
            require_term(model, term, [layer])
        self.site, self.layers, self.run = site, sorted(set(map(int, chosen))), run
        self._is_by_head = site in ("heads", *QKV)

    def settings(self) -> dict[str, Any]:
        return {"site": self.site, "layers": self.layers, "run": self.run}

    def schema(self, model: Model, example: Encoding | None) -> tuple[Dims, dict[str, list[Any]]]:
        last = ("head", "feature") if self._is_by_head else ("neuron",) if self.site == "neurons" else ("feature",)
        return {"activation": ("layer", "position", *last)}, {"layer": self.layers}

    def encode(self, model: Model, fact: Any) -> Encoding:
        return (
            super().encode(model, fact)
            if isinstance(fact, Fact)
            else model.tokens.encode(fact.prompt, len(fact.prompt))
        )

    def encodings(self, model: Model, facts: Mapping[str, Any], folder: Path | None = None) -> dict[str, Encoding]:
        led = super().encodings(model, {label: own for label, own in facts.items() if isinstance(own, Fact)}, folder)
        return {label: led.get(label) or self.encode(model, own) for label, own in facts.items()}

    def _width(self, model: Model) -> int:
        if self.site in QKV:
            require_qkv(model)
        if self._is_by_head:
            widths = {model.heads * head_width(model, layer) for layer in self.layers}
        else:
            widths = {neuron_count(model, layer) if self.site == "neurons" else model.width for layer in self.layers}
        if len(widths) > 1:
            raise TraceError(f"The site {self.site!r} differs in size between these layers: read one layer at a time.")
        return widths.pop()

    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        from trace_remote.engine.activations import read_activations

        texts = {label: encoding.prompt for label, encoding in self.encodings(model, facts, journal).items()}
        largest = 4 * self._width(model) * len(self.layers) * max(map(len, texts.values()))
        for labels in batched(texts, max(1, JOB_BYTES // largest), strict=False):
            found = model.compute(read_activations, [texts[label] for label in labels], self.site, self.layers)
            shaped = (values.unflatten(2, (model.heads, -1)) if self._is_by_head else values for values in found)
            yield {label: {"activation": values.numpy()} for label, values in zip(labels, shaped, strict=True)}
