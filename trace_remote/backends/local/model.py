"""A model that runs in this process."""

from __future__ import annotations

import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from trace_remote.backends.budget import CPU_WORKING_BYTES, fit_budget, free_gpu_bytes
from trace_remote.backends.jobs import batches, work
from trace_remote.backends.local.attachment import Attachment
from trace_remote.backends.local.cpu.allocator import Heap
from trace_remote.backends.local.cpu.products import matrix_kernels
from trace_remote.backends.local.kernels import Kernels
from trace_remote.backends.local.overlay import Overlay
from trace_remote.backends.local.turns import LOCK, turn
from trace_remote.engine.changes import Changes
from trace_remote.engine.patching.branches import Answer, Case
from trace_remote.engine.patching.cases import Budget, run_job
from trace_remote.engine.verify import lets_through, score_together
from trace_remote.errors import TraceError, first_line, is_out_of_memory
from trace_remote.models import adapters
from trace_remote.models.foreign import suspended
from trace_remote.models.model import Model
from trace_remote.models.state import Observer, State, evaluating
from trace_remote.models.tokens import Tokens
from trace_remote.witness import Witness

log = logging.getLogger(__name__)

JOB_SECONDS = 4.0
"""Long enough to fill a GPU; short enough for a lively progress bar and a cheap interruption."""
LONGEST_JOB = 4
"""Jobs grow to this many times that, since a short one's base runs and readout are too small to be fast."""
SMALLEST_PASS = 4


class LocalModel(Model):
    def __init__(
        self, name: str, hf: Any, tokens: Tokens, revision: str, names: dict[tuple[str, ...], str] | None = None
    ) -> None:
        """`names` are its labels under certain adapters, by what PEFT calls those."""
        super().__init__(name, hf, tokens, revision)
        self._lock = LOCK
        self._names = names or {}
        self._observer = Observer(hf, tokens)
        self._state: State | None = None
        """That for which the layout and the path were last verified."""
        self._is_steady = False
        self._overwritten = ""
        self._kernels: tuple[str, Kernels] | None = None
        self._halvings = 0
        self._overlay = Overlay(self.root)
        self.facts_at_once = 512 if self._gpus() else 32

    @property
    def root(self) -> Any:
        return adapters.unwrapped(self.hf)

    @property
    def name(self) -> str:
        """Its label in results, which names any adapters and edits in force."""
        active = adapters.active_names(self.root)
        return " + ".join([self._names.get(active) or " + ".join([self.base_name, *active]), *self._edits])

    @property
    def state(self) -> State:
        with self.steady():
            assert self._state is not None
            return self._state

    @property
    def witness(self) -> Witness:
        return self.state.witness

    def _weights_identity(self) -> dict[str, Any]:
        with self.steady():
            overwritten = {"edited_weights": self._overwritten} if self._overwritten and self._edits else {}
            return {"backend": "local", **self.state.settings, **overwritten}

    def provenance(self) -> dict[str, Any]:
        devices = sorted({str(parameter.device) for parameter in self.hf.parameters()})
        return {"devices": ", ".join(devices).replace("meta", "offloaded")}

    @contextmanager
    def steady(self) -> Iterator[None]:
        with turn():
            if self._is_steady:
                yield
                return
            self._is_steady = True
            try:
                self._catch_up()
                yield
            finally:
                self._is_steady = False

    def _begin(self) -> None:
        with self.steady():
            pass

    def _catch_up(self) -> None:
        """Verify the model again if it is not as it last was."""
        self._overwritten = self._overlay.overwritten()
        with self._overlay.lifted():
            with evaluating(self.hf):
                state = self._observer.state()
            if self._state is None or not state.is_like(self._state):
                self._state = self._kernels = None
                self.memo.clear()
                self._attachment = Attachment(self.root, around_hooks=bool(state.foreign))
                if state.foreign:
                    self._examine_altered(state)
                else:
                    self._examine(self._paths)
            self._state = state

    def _examine_altered(self, state: State) -> None:
        """A user's code may depend on a token or its position, so it gets whole texts, and no shortcut is tried."""
        with suspended(self.root):
            self._examine(["full"], f"it has a {state.foreign[0]}")
        ids = state.text
        texts = [ids, ids[1:-1], ids[2:-1]]
        with self._explained(state):
            with evaluating(self.hf):
                alone = torch.cat([self._observer.log_p(text)[-1] for text in texts]).tolist()
            together = self.call(score_together, self.layout, texts, self._observer.ids)
            self.layout["lets_through"] = self.call(lets_through, self.layout, ids)
        if not Witness(alone, state.witness.rounding).agrees_with(together):
            raise TraceError(
                f"With its {state.foreign[0]}, {self.name} gives a text other numbers in a padded batch than alone, "
                "as when a hook changes only the first row or the last position: make it treat every row alike and "
                "count positions from the start, or remove it."
            )

    @contextmanager
    def _explained(self, state: State) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever a user's code raises, or nnsight when that code skips a module
            if "Inference tensors" in str(error):
                raise TraceError(
                    f"{self.name} was made under torch.inference_mode(), so it has no gradients: load it outside that."
                ) from error
            if not state.foreign or isinstance(error, TraceError) or is_out_of_memory(repr(error)):
                raise
            raise TraceError(
                f"{self.name} can't be traced with its {state.foreign[0]} ({first_line(error)}): remove that."
            ) from error

    def call[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        with self.steady(), torch.no_grad():
            return self._call(Kernels(self._attachment), function, *args)

    def _call[Result](self, kernels: Kernels, function: Callable[..., Result], *args: Any) -> Result:
        with evaluating(self.hf), self._overlay.tracing(), kernels.applied():
            return function(self._attachment.envoy, *args)

    def compute[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        heap = Heap()
        with self.steady(), heap.retained():
            return self._compute(heap, function, *args)

    def answer(
        self, labels: Sequence[str], plan: Callable[[str], Case], journal: Path | None
    ) -> Iterator[dict[str, Answer]]:
        flops = 5e13 if self._gpus() else 1e11
        rate, length = flops / (24 * self.layout["width"] ** 2), 1

        def most_work() -> float:
            return rate * JOB_SECONDS * length

        heap = Heap()
        for job in batches(labels, plan, self.layers, most_work, most_cases=128):
            with self.steady(), heap.retained():
                self._current_kernels()  # not to be timed
                started = time.perf_counter()
                answers = self._compute(heap, run_job, self.path, list(job.values()))
            rate = sum(work(case, self.layers) for case in job.values()) / (time.perf_counter() - started)
            length = min(2 * length, LONGEST_JOB)
            yield dict(zip(job, answers, strict=True))

    def _compute[Result](self, heap: Heap, function: Callable[..., Result], *args: Any) -> Result:
        self._require_unchanged()
        layout, kernels = self.layout | {"changes": self._overlay.unmerged}, self._current_kernels()
        while True:
            budget = self.budget()
            try:
                with self._explained(self.state), self.root.register_forward_pre_hook(heap.tidy):
                    result = self._call(kernels, function, layout, budget, *args)
                self._require_unchanged()
                return result
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(repr(error)):
                    raise
                if budget["block"] < SMALLEST_PASS:
                    self._halvings = 0
                    raise TraceError(
                        f"{self.name} ran out of memory on the smallest pass: use fewer noise samples, shorter "
                        "prompts, quantize='nf4' or device_map='auto'."
                    ) from error
            # Only out here has the traceback let go of the failed pass's tensors.
            log.info("Out of memory: trying again with smaller passes.")
            self._halvings += 1
            gc.collect()
            torch.cuda.empty_cache()

    def _require_unchanged(self) -> None:
        with self._overlay.lifted():
            if self._observer.outline() != self.state.outline:
                raise TraceError(
                    f"{self.name} was changed in the middle of a call, which would mix two models' numbers: change "
                    "its weights, hooks and adapters only between calls."
                )

    def budget(self) -> Budget:
        """Pass sizes for the memory that is free now."""
        if gpus := self._gpus():
            return fit_budget(self.layout, min(free_gpu_bytes(gpu) for gpu in gpus), True, self._halvings)
        offloaded = any(parameter.is_meta for parameter in self.hf.parameters())
        free = min(CPU_WORKING_BYTES, psutil.virtual_memory().available // 2)
        budget = fit_budget(self.layout, free, offloaded, self._halvings)
        del budget["moment_bytes"]  # they all end up in this same memory, so more passes would save none
        return budget

    def scratch(self) -> dict[Any, Any]:
        return {} if self.edits else self.memo.setdefault("scratch", {})

    def _put_in_force(self, changes: Changes) -> None:
        self._overlay.set(changes)

    def _edits_kept(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._overlay.kept()

    def _gpus(self) -> set[torch.device]:
        return {parameter.device for parameter in self.hf.parameters() if parameter.is_cuda}

    def _current_kernels(self) -> Kernels:
        choice = "" if self._gpus() else matrix_kernels()
        if self._kernels is None or self._kernels[0] != choice:
            self._kernels = None  # they hold copies of weights
            self._kernels = (choice, Kernels(self._attachment) if self.state.foreign else self._faster_kernels())
        return self._kernels[1]

    def _faster_kernels(self) -> Kernels:
        """They are chosen by the modules' class names, so they are kept only if the model's answer stays."""
        kernels = Kernels(self._attachment)
        with self._overlay.lifted(), evaluating(self.hf):
            kernels.speed_up(self.root, {*self.layout["attn"], *self.layout["mlp"]})
            with kernels.applied():
                log_p = self._observer.log_p(self._observer.ids).flatten().tolist()
        return kernels if self.witness.agrees_with(log_p) else Kernels(self._attachment)
