"""A model that runs in this process."""

from __future__ import annotations

import gc
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nnsight
import psutil
import torch

from trace_remote.engine.allocator import Heap
from trace_remote.engine.batching import batches, work
from trace_remote.engine.branches import Answer, Case
from trace_remote.engine.budget import CPU_WORKING_BYTES, fit_budget, is_out_of_memory
from trace_remote.engine.changes import Changes
from trace_remote.engine.job import Budget, run_job
from trace_remote.engine.kernels import Kernels
from trace_remote.engine.model import Model, Result
from trace_remote.engine.overlay import Overlay
from trace_remote.engine.products import matrix_kernels
from trace_remote.errors import TraceError
from trace_remote.models.identity import fingerprint
from trace_remote.models.loading import quantization_of
from trace_remote.models.tokens import Tokens

log = logging.getLogger(__name__)

JOB_SECONDS = 4.0
"""Long enough to fill a GPU; short enough for a lively progress bar and a cheap interruption."""
SMALLEST_PASS = 4


class _Envoy(nnsight.NNsight):
    @property
    def device(self) -> torch.device | None:
        """Where nnsight puts the inputs. Offloaded weights have no device, and accelerate moves their inputs itself."""
        device = super().device
        return None if device.type == "meta" else device


class LocalModel(Model):
    def __init__(self, name: str, hf: Any, tokens: Tokens, revision: str) -> None:
        super().__init__(name, hf, tokens, revision)
        # Not TransformersModel: its pipeline would move the caller's model and change their tokenizer's padding.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*has a submodule named")  # `module_at` sees to those
            self._envoy = _Envoy(hf)
        self._kernels: tuple[tuple, Kernels] | None = None
        self._halvings = 0
        self._overlay = Overlay(hf)
        self._checksums: list[str] | None = None
        """While the weights are steady: their checksum, once it has been taken."""
        self.facts_at_once = 512 if self._gpus() else 32

    def _weights_identity(self) -> dict[str, Any]:
        return {
            "backend": "local",
            "weights": self._checksum(),
            "dtype": str(self.hf.dtype).removeprefix("torch."),
            "quantize": quantization_of(self.hf),
        }

    def provenance(self) -> dict[str, Any]:
        devices = sorted({str(parameter.device) for parameter in self.hf.parameters()})
        return {"devices": ", ".join(devices).replace("meta", "offloaded")}

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        with self._evaluating(), self._overlay.tracing():
            return function(self._envoy, *args)

    def compute(self, function: Callable[..., Result], *args: Any) -> Result:
        heap = Heap()
        with self.steady(), heap.retained():
            return self._compute(self._current_kernels(), heap, function, *args)

    def answer(
        self, labels: Sequence[str], plan: Callable[[str], Case], journal: Path | None
    ) -> Iterator[dict[str, Answer]]:
        kernels = self._current_kernels()
        flops = 5e13 if self._gpus() else 1e11
        rate = flops / (24 * self.layout["width"] ** 2)

        def most_work() -> float:
            return rate * JOB_SECONDS

        heap = Heap()
        with heap.retained():
            for job in batches(labels, plan, self.layers, most_work, most_cases=128):
                started = time.perf_counter()
                answers = self._compute(kernels, heap, run_job, self.path, list(job.values()))
                rate = sum(work(case, self.layers) for case in job.values()) / (time.perf_counter() - started)
                yield dict(zip(job, answers, strict=True))

    def _compute(self, kernels: Kernels, heap: Heap, function: Callable[..., Result], *args: Any) -> Result:
        layout = self.layout | {"changes": self._overlay.unmerged}
        while True:
            budget = self.budget()
            try:
                with kernels.applied(), self.hf.register_forward_pre_hook(heap.tidy):
                    return self.call(function, layout, budget, *args)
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

    def budget(self) -> Budget:
        """Pass sizes for the memory that is free now."""
        offloaded = any(parameter.is_meta for parameter in self.hf.parameters())
        if gpus := self._gpus():
            free = min(_free_gpu_bytes(gpu) for gpu in gpus)
        else:
            free = min(CPU_WORKING_BYTES, psutil.virtual_memory().available // 2)
        return fit_budget(self.layout, free, offloaded or bool(gpus), self._halvings)

    @contextmanager
    def steady(self) -> Iterator[None]:
        before = self._checksums
        self._checksums = [] if before is None else before
        try:
            yield
        finally:
            self._checksums = before

    def scratch(self) -> dict[Any, Any]:
        if self.edits:
            return {}
        state = (self._checksum(), [parameter.device for parameter in self.hf.parameters()])
        if self.memo.get("scratch", (None,))[0] != state:
            self.memo["scratch"] = (state, {})
        return self.memo["scratch"][1]

    def _checksum(self) -> str:
        known = [] if self._checksums is None else self._checksums
        if not known:
            with self._overlay.lifted():
                known.append(fingerprint(self.hf))
        return known[0]

    def _put_in_force(self, changes: Changes) -> None:
        self._overlay.set(changes)

    def _gpus(self) -> set[torch.device]:
        return {parameter.device for parameter in self.hf.parameters() if parameter.is_cuda}

    def _current_kernels(self) -> Kernels:
        """Kernels hold copies of weights, so they are made again when the weights have changed."""
        weights = () if self._gpus() else (self._checksum(), matrix_kernels())
        with self._overlay.lifted(), self._overlay.tracing(), self._evaluating():
            key = (weights, [(id(parameter), parameter.device, parameter.dtype) for parameter in self.hf.parameters()])
            if self._kernels is None or self._kernels[0] != key:
                self._kernels = None
                self._kernels = (key, Kernels(self.hf, {*self.layout["attn"], *self.layout["mlp"]}))
        return self._kernels[1]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """No dropout, whatever mode the caller keeps the model in."""
        training = [module for module in self.hf.modules() if module.training]
        for module in training:
            module.training = False
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="bitsandbytes")  # older releases announce every cast
                yield
        finally:
            for module in training:
                module.training = True


def _free_gpu_bytes(gpu: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(gpu)
    allowed = min(free + torch.cuda.memory_reserved(gpu), total * torch.cuda.get_per_process_memory_fraction(gpu))
    return allowed - torch.cuda.memory_allocated(gpu)
