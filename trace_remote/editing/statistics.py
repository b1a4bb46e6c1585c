"""C, the second moment of a matrix's keys in ordinary text: it tells which directions an edit must leave alone."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from safetensors import SafetensorError

from trace_remote.backends.budget import free_gpu_bytes
from trace_remote.data.bundled import BUILTIN, noise_subjects
from trace_remote.data.readers.reading import read_facts
from trace_remote.editing.texts import model_cache, own_text
from trace_remote.engine.changes import Site, projection_path
from trace_remote.engine.editing.keys import second_moments
from trace_remote.engine.matrices import matrix_shape
from trace_remote.engine.portions import portions
from trace_remote.errors import TraceError
from trace_remote.ids import content_id
from trace_remote.progress import Progress, no_progress
from trace_remote.writing import replacing

if TYPE_CHECKING:
    from trace_remote.data.corpus.sources import Corpus
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)

TOKENS_PER_DIMENSION = 8
MOST_TOKENS = 20_000_000
PARAGRAPH_TOKENS = 128
MOST_HELD_BYTES = 2**32
"""Of moments that have yet to be saved. A sweep of a 7B model needs several times as much, in jobs of this size."""
RIDGE = 0.05
"""Added to C's diagonal, as a share of its median. A few huge keys at position 0 would mislead the mean."""


class Statistics:
    """Of the unedited model, from a corpus or else from its own text."""

    def __init__(
        self, model: Model, corpus: Corpus | None = None, tokens: int | None = None, progress: Progress = no_progress
    ) -> None:
        self._model = model
        self._progress = progress
        self._corpus = corpus
        self._tokens = tokens or TOKENS_PER_DIMENSION * max(
            matrix_shape(module)[1] for module in model.projections().values()
        )

    @cached_property
    def name(self) -> str:
        """Tells these statistics from others of the same model."""
        if self._corpus is None:
            return f"own-{self._tokens}"
        return f"corpus-{hashlib.sha256(repr(self._texts).encode()).hexdigest()[:12]}"

    @cached_property
    def _texts(self) -> list[list[int]]:
        if self._corpus is None:
            return own_text(self._model, self._tokens, self._progress)
        tokens, texts, room = self._model.tokens, [], self._tokens
        for _, paragraph in self._corpus:
            if ids := tokens.plain(paragraph[: 20 * PARAGRAPH_TOKENS]):
                texts.append((tokens.leading + ids)[: min(PARAGRAPH_TOKENS, tokens.limit, room)])
                room -= len(texts[-1])
            if not room:
                return texts
        if not texts:
            raise TraceError(f"{self._corpus.name} holds no text: name another corpus.")
        log.warning("%s has only %d of the %d tokens wanted.", self._corpus.name, self._tokens - room, self._tokens)
        return texts

    @cached_property
    def factual(self) -> Statistics:
        return _FactualPrompts(self._model)

    def _file(self, site: Site) -> Path:
        return model_cache(self._model) / f"keys-{self.name}-{site[1]}-{site[0]}.safetensors"

    def prepare(self, sites: Iterable[Site]) -> None:
        """Measure those that the cache lacks, as many in one pass as memory allows."""
        if missing := sorted({site for site in sites if not self._file(site).exists()}):
            log.info("Collecting key statistics from %s tokens; they are cached.", f"{self._tokens:,}")
            sizes = [4 * matrix_shape(self._matrix(site))[1] ** 2 for site in missing]
            for portion in portions(sizes, MOST_HELD_BYTES):
                self._measure(missing[portion])

    def _matrix(self, site: Site) -> torch.nn.Module:
        return self._model.projections()[projection_path(self._model.layout, site)]

    def _measure(self, sites: list[Site]) -> None:
        with self._model.changed(None):
            moments = self._model.compute(second_moments, self._texts, sites)
        for site, moment in zip(sites, moments, strict=True):
            if not moment.diagonal().isfinite().all():  # no other entry is larger
                raise TraceError(f"{self._model.name} overflowed in its keys: use bfloat16 or float32.")
            with replacing(self._file(site)) as scratch:
                scratch.write_bytes(safetensors.torch.save({"moment": moment}))

    def moment(self, site: Site) -> torch.Tensor:
        """(in, in)"""
        try:
            return safetensors.torch.load_file(self._file(site))["moment"]
        except OSError, SafetensorError:
            self._file(site).unlink(missing_ok=True)
        self.prepare([site])
        return safetensors.torch.load_file(self._file(site))["moment"]

    def solve(self, site: Site, keys: torch.Tensor, guard: float = 0) -> torch.Tensor:
        """C^-1 k for keys (key, in), in float64. `guard` times the moment of factual prompts is counted in C."""
        memo, which = self._model.memo, (self._file(site), guard)
        # Only the last factor is kept: for a large model, each takes gigabytes.
        if memo.get("factor", (None,))[0] != which:
            memo.pop("factor", None)
            memo["factor"] = (which, self._factor(site, guard))
        factor = memo["factor"][1]
        half = torch.linalg.solve_triangular(factor, keys.to(factor).T, upper=False)
        return torch.linalg.solve_triangular(factor.T, half, upper=True).T.to(keys.device)

    def _factor(self, site: Site, guard: float) -> torch.Tensor:
        matrix, moment = projection_path(self._model.layout, site), self.moment(site)
        device = _solving_device(self._matrix(site), 2 * moment.nbytes)
        moment = moment.to(device).double()
        if guard:
            moment.add_(self.factual.moment(site).to(device), alpha=guard)
        diagonal = moment.diagonal()
        diagonal += RIDGE * diagonal[diagonal > 0].median() + 1e-6 * diagonal
        # In the order of LAPACK, which is the transpose's, it is factorised in place.
        factor, failed = moment.T, moment.new_zeros((), dtype=torch.int32)
        torch.linalg.cholesky_ex(factor, out=(factor, failed))
        if failed:
            raise TraceError(f"The keys of {matrix} are too alike to solve for: collect statistics from more tokens.")
        return factor


def _solving_device(matrix: torch.nn.Module, factor_bytes: int) -> torch.device:
    """The matrix's GPU, if a factor there leaves the edit's passes at least as much room again; else the CPU."""
    device = next(matrix.parameters()).device
    return device if device.type == "cuda" and free_gpu_bytes(device) > 2 * factor_bytes else torch.device("cpu")


class _FactualPrompts(Statistics):
    """Of the bundled names and prompts. Ordinary text has few such keys, and they are where edits leak to."""

    def __init__(self, model: Model) -> None:
        tokens = model.tokens
        prompts = [*(f"{name} is" for name in noise_subjects()), *(fact.prompt for fact in read_facts(BUILTIN))]
        self._texts = [(tokens.leading + tokens.plain(prompt))[: tokens.limit] for prompt in prompts]
        self.name = f"facts-{content_id(prompts)}"
        super().__init__(model, tokens=sum(map(len, self._texts)))
