"""What experiments see of a model, wherever it runs."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from trace_remote.engine.changes import Changes, combine
from trace_remote.engine.layout import UPDATES, Layout, Structure
from trace_remote.engine.patching.branches import Answer, Case, Strategy
from trace_remote.engine.verify import BATCH_DEPENDENT, OUT_OF_MEMORY, examine
from trace_remote.errors import TraceError
from trace_remote.models.structure import read_structure
from trace_remote.models.tokens import Tokens
from trace_remote.term_names import TOKEN_INPUTS, what_is_traced
from trace_remote.witness import Witness

log = logging.getLogger(__name__)

PATHS: tuple[Strategy, ...] = get_args(Strategy)
TRIAL_TEXT = "The old bridge over the river was built in the year"


class Model(ABC):
    """A causal language model that is ready for tracing and editing. Get one from `load`.

    You may rely on the attributes below, and on the properties `name`, `tokenizer`, `layers`, `heads`, `width`,
    `terms` and `edits`. Its other members serve the library itself, and may change.

    Attributes:
        hf: The Hugging Face model. It has no weights if the model runs on NDIF.
        layout: Where the library intervenes, as a dict. "hidden", "attn" and "mlp" list, layer by layer, the paths of
            the block and of the two modules whose outputs it adds to the residual stream. "attn_projection" and
            "mlp_projection" list those of the matrices that can be edited, and "dtype" is the precision.
        path: The way in which patched runs are computed: the fastest of "packed", "packed-dense", "plain" and "full"
            that gave the model's own numbers in a trial. It affects the speed, and the results only by rounding.
        reason: Why `path` is not "packed"; empty if it is.

    Examples:
        >>> model.name, model.layers, model.heads, model.width
        ('distilbert/distilgpt2', 6, 12, 768)
        >>> model.hf.get_submodule(model.layout["mlp_projection"][2])
        Conv1D(nf=768, nx=3072)
        >>> model.tokenizer.tokenize("Windows XP")
        ['Windows', 'ĠXP']
    """

    layout: Layout
    path: Strategy
    reason: str = ""
    facts_at_once: int
    """How many facts to score in one call of `compute`: few enough that little is lost if it is interrupted."""

    def __init__(self, name: str, hf: Any, tokens: Tokens, revision: str) -> None:
        """:meta private:"""
        self.base_name = name
        self.hf = hf
        self.tokens = tokens
        self.revision = revision
        self.memo: dict[Any, Any] = {}
        """For experiments to keep what they derive from the unedited model. It is emptied when that changes."""
        self._edits: dict[str, Changes] = {}
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.layers} layers, {self.layout['dtype']}, {self.path} path>"

    @property
    def root(self) -> Any:
        """The transformers model that paths start from: `hf`, or the one inside PEFT's wrapper.

        :meta private:
        """
        return self.hf

    @property
    def witness(self) -> Witness | None:
        """What the unedited model answers to a fixed text; None where nobody can have changed it.

        :meta private:
        """
        return None

    @property
    def name(self) -> str:
        """The model's label in results, which names any edits in force."""
        return " + ".join([self.base_name, *self._edits])

    @property
    def edits(self) -> list[str]:
        """The labels of the edits in force."""
        return list(self._edits)

    @property
    def changes(self) -> Changes:
        """The sum of the edits in force.

        :meta private:
        """
        return combine(*self._edits.values())

    @property
    def has_gradients(self) -> bool:
        """:meta private:"""
        return True

    @property
    def layers(self) -> int:
        """The number of transformer blocks."""
        return len(self.layout["hidden"])

    @property
    def heads(self) -> int:
        """The number of attention heads in a layer; 0 if some layer mixes tokens without attention."""
        return self.layout["heads"]

    @property
    def terms(self) -> tuple[str, ...]:
        """What its blocks add to the residual stream: as a rule ("attn", "mlp"); none if they can't be told apart."""
        blocks = self.layout["terms"]
        names = dict.fromkeys(name for block in blocks for name in block)
        return tuple(sorted(names, key=lambda name: min(block.index(name) for block in blocks if name in block)))

    @property
    def has_attention_and_mlp(self) -> bool:
        """Whether every block has these two terms, and no other.

        :meta private:
        """
        return all(block == list(UPDATES) for block in self.layout["terms"])

    def layers_with(self, module: str, layers: Sequence[int]) -> Sequence[int]:
        """Those of these layers that have this term. Every layer has "hidden".

        :meta private:
        """
        if module == "hidden" or (module in UPDATES and self.layout["is_standard"]):
            return layers
        return [layer for layer in layers if module in self.layout["terms"][layer]]

    @property
    def width(self) -> int:
        """The size of the residual stream at one token."""
        return self.layout["width"]

    @property
    def tokenizer(self) -> Any:
        """The Hugging Face tokenizer."""
        return self.tokens.tokenizer

    @property
    def splitting(self) -> list[int]:
        """How its tokenizer splits a fixed text. A run must not mix two ways.

        :meta private:
        """
        return self.tokens.splitting

    def projections(self) -> dict[str, Any]:
        """The modules whose matrices can be edited, by their paths.

        :meta private:
        """
        paths = [*self.layout["attn_projection"], *self.layout["mlp_projection"]]
        return {path: self.root.get_submodule(path) for path in paths if path}

    def verify(self, modules: Mapping[str, str], path: str | None) -> None:
        """Find the layout, and the fastest right path or else check the one asked for.

        :meta private:
        """
        if path is not None and path not in PATHS:
            raise TraceError(f"There is no path {path!r}: choose from {', '.join(PATHS)}.")
        self._named, self._paths = dict(modules), [candidate for candidate in PATHS if path in (None, candidate)]
        self._begin()

    def _begin(self) -> None:
        self._examine(self._paths)

    def _structure(self) -> Structure:
        return read_structure(self.root, self._named)

    def _examine(self, strategies: list[Strategy], reason: str = "") -> None:
        ids = (self.tokens.leading + self.tokens.plain(TRIAL_TEXT))[:8]
        verdict = self.call(examine, self._structure(), ids, strategies)
        if isinstance(verdict, str):
            raise TraceError(f"{self.name} can't be traced: {self._explain(verdict)}")
        self.layout, self.path = verdict["layout"], verdict["strategy"]
        said, self.reason = self.reason, reason or verdict["reason"]
        if self.reason not in ("", said):
            log.warning("%s takes the slower %s path, with the same results: %s.", self.name, self.path, self.reason)
            if not self.has_attention_and_mlp:
                log.warning("%s: %s.", self.name, what_is_traced(self.terms))
            if self.layout.get("has_token_inputs"):
                log.warning("%s %s", self.name, TOKEN_INPUTS)

    def _explain(self, problem: str) -> str:
        return f"{problem}. {_remedy(problem, len(self._paths) == 1)}"

    def identity(self) -> dict[str, Any]:
        """What its results depend on, as it is now. They are shared only where this and the `witness` agree.

        :meta private:
        """
        named = ", ".join(f"{role}={path}" for role, path in sorted(self._named.items()))
        text = {"tokenizer": self.tokens.fingerprint, "bos": bool(self.tokens.leading), "modules": named or "found"}
        if chat := self.tokens.chat:
            text["chat"] = chat.opening + "{}" + chat.closing
        if chat or self.tokens.lead_in != "off":
            text["lead_in"] = self.tokens.lead_in
        return self._weights_identity() | text | ({"edits": ", ".join(self._edits)} if self._edits else {})

    def set_edits(self, edits: Mapping[str, Changes]) -> None:
        """Have these changes in force, by their labels, and no others.

        :meta private:
        """
        with self._lock:
            try:
                self._put_in_force(combine(*edits.values()))
            except BaseException:
                self._put_in_force(self.changes)
                raise
            self._edits = dict(edits)

    def add_edit(self, label: str, changes: Changes) -> None:
        """:meta private:"""
        with self._lock:
            self.set_edits(self._edits | {label: changes})

    def remove_edit(self, label: str) -> None:
        """:meta private:"""
        with self._lock:
            self.set_edits({other: changes for other, changes in self._edits.items() if other != label})

    @contextmanager
    def changed(self, changes: Changes | None) -> Iterator[None]:
        """For a while, add these changes to those in force; or with None, take them all off.

        :meta private:
        """
        with self.steady():
            before = self._edits
            if changes == {} or (changes is None and not before):
                yield
                return
            with self._edits_kept():
                try:
                    self._edits = {} if changes is None else before | {f"trial {len(before)}": changes}
                    self._put_in_force(self.changes)
                    yield
                finally:
                    self._edits = before

    @contextmanager
    def _edits_kept(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._put_in_force(self.changes)

    @contextmanager
    def steady(self) -> Iterator[None]:
        """One caller's turn with the model, which is taken as it is at the start and must not change meanwhile.

        :meta private:
        """
        with self._lock:
            yield

    def scratch(self) -> dict[Any, Any]:
        """Where a computation can keep tensors for the next, for as long as the model stays exactly as it is.

        :meta private:
        """
        return {}

    @abstractmethod
    def _put_in_force(self, changes: Changes) -> None: ...

    @abstractmethod
    def _weights_identity(self) -> dict[str, Any]:
        """The backend, the unedited weights, their dtype and their quantisation."""

    @abstractmethod
    def provenance(self) -> dict[str, Any]:
        """How its results are computed, for the record.

        :meta private:
        """

    @abstractmethod
    def call[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        """`function(nnsight_model, *args)`, run where the weights are.

        :meta private:
        """

    @abstractmethod
    def compute[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        """`function(nnsight_model, layout, budget, *args)`, with the edits in force, and again if memory runs out.

        :meta private:
        """

    @abstractmethod
    def answer(
        self, labels: Sequence[str], plan: Callable[[str], Case], journal: Path | None
    ) -> Iterator[dict[str, Answer]]:
        """Answer the case that `plan` makes for each label, a job at a time.

        `journal` is a folder in which to note jobs that outlive this process.

        :meta private:
        """


def _remedy(problem: str, has_one_path: bool) -> str:
    if problem == BATCH_DEPENDENT:
        return "Use a higher precision; for 8 bits, load it by name with quantize='int8'."
    if problem == OUT_OF_MEMORY:
        return "Use quantize='nf4' or device_map='auto' (--quantize nf4, --device-map auto)."
    if "overflows" in problem:
        return "Use float32 or bfloat16."
    if has_one_path:
        return "Leave path unset."
    return (
        "It must be a causal stack of blocks, each of which hands its output to the next. If it is, check the paths "
        "that you give with modules={'blocks': ..., 'attn': ..., 'mlp': ...} (--module blocks=PATH)."
    )
