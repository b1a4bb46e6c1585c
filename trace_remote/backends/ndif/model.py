"""A model that runs on NDIF. The engine's functions travel with each job; only its answers come back."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import nnsight
import torch
from nnsight.schema.request import RequestModel
from nnsight.tracing.backend import Backend

from trace_remote.backends.budget import CPU_WORKING_BYTES, fit_budget, server_gpu_bytes
from trace_remote.backends.jobs import batches
from trace_remote.backends.ndif.failures import Retries, cause_of, kind_of, remedy_for
from trace_remote.backends.ndif.queue import Job, Jobs
from trace_remote.backends.ndif.server import SPLIT_BY_LAYER, Deployment, Server
from trace_remote.engine.changes import Changes
from trace_remote.engine.host import nothing, with_host, without_autocast
from trace_remote.engine.layout import Structure
from trace_remote.engine.patching.branches import Answer, Case
from trace_remote.engine.patching.cases import Budget, run_job
from trace_remote.engine.patching.pieces import concatenate
from trace_remote.engine.verify import BATCH_DEPENDENT, OUT_OF_MEMORY
from trace_remote.errors import TraceError
from trace_remote.models.checkpoint import Checkpoint
from trace_remote.models.model import Model
from trace_remote.models.tokens import Tokens

log = logging.getLogger(__name__)

JOB_SECONDS = 300.0
IN_FLIGHT = 3
MOST_CASES = 2000
MOST_HALVINGS = 12

Piece = tuple[str, int, int]
"""A case's label, and a range of its branches: all of them, unless one fact alone is too much for a job."""


class _Payload(Backend):
    """Turns a session into bytes instead of running it."""

    def __call__(self, tracer: Any) -> None:
        self.bytes = RequestModel.serialize(tracer, True)


class RemoteModel(Model):
    facts_at_once = 128

    def __init__(
        self, name: str, checkpoint: Checkpoint, tokens: Tokens, server: Server, deployment: Deployment
    ) -> None:
        with checkpoint.explained():
            self._envoy = nnsight.TransformersModel(
                checkpoint.name,
                task="text-generation",
                tokenizer=checkpoint.tokenizer(),
                revision=checkpoint.revision,
                trust_remote_code=checkpoint.trust_remote_code,
            )
        super().__init__(name, self._envoy._module, tokens, checkpoint.commit)
        nnsight.register("trace_remote")
        self.server = server
        self._deployment = deployment
        self._versions = server.versions()
        self._host: dict[str, Any] = {}
        self._job_seconds = min(JOB_SECONDS, (deployment.time_limit or float("inf")) / 2)
        self._halvings = 0
        self._changes: Changes = {}

    @property
    def has_gradients(self) -> bool:
        return not self._host["sandboxed"]

    def _structure(self) -> Structure:
        structure = super()._structure()
        # A model that the server has yet to load may be given any number of GPUs.
        if (self._deployment.gpus or 1) > 1 or not self._deployment.is_loaded:
            plan = (self.hf.tp_plan or {}).items()
            structure["may_be_sharded"] = True
            structure["split_by_column"] = [path.rpartition("*")[2] for path, style in plan if "colwise" in style]
        return structure

    def _explain(self, problem: str) -> str:
        if self._host["sandboxed"] and "same device" in problem:  # it was not running when its status was read
            return SPLIT_BY_LAYER
        if problem in (BATCH_DEPENDENT, OUT_OF_MEMORY) or "overflows" in problem:
            return f"{problem}. The server chooses its precision and memory: ask the operators, or run it locally."
        return super()._explain(problem)

    def _put_in_force(self, changes: Changes) -> None:
        # Weights written on a server would reach other people's jobs, so each job carries the changes.
        self._changes = changes

    def _weights_identity(self) -> dict[str, Any]:
        return {
            "backend": "ndif",
            "weights": f"commit {self.revision}",
            "dtype": self.layout["dtype"],
            "quantize": self._deployment.quantize,
        }

    def provenance(self) -> dict[str, Any]:
        return {
            "server_versions": self._versions,
            "devices": self._host["device"],
            "sandboxed": self._host["sandboxed"],
        }

    def call[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        if not self._host:
            # Asked along with the first call, since each job may wait in a queue.
            block = self._structure()["blocks"][0]
            self._host, result = self._call(lambda: self._payload(with_host, block, function, *args))
            return result
        return self._call(lambda: self._payload(function, *args))

    def compute[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        return self._call(lambda: self._payload(function, *self._setting(), *args), has_budget=True)

    def _call(self, payload: Callable[[], bytes], has_budget: bool = False) -> Any:
        jobs, retries = self._jobs(None), Retries()
        while True:
            jobs.send(payload(), None)
            job = jobs.wait()
            if job.status == "COMPLETED":
                return job.result[0]
            if kind_of(job) == "memory" and has_budget:
                self._halve_budget(job)
            elif kind_of(job) != "passing" or not retries.wait(job):
                raise self._failure(job)

    def answer(
        self, labels: Sequence[str], plan: Callable[[str], Case], journal: Path | None
    ) -> Iterator[dict[str, Answer]]:
        jobs, wanted = self._jobs(journal), set(labels)
        jobs.open = [job for job in jobs.noted() if any(label in wanted for label, _, _ in job.content)]
        if jobs.open:
            log.info("Collecting %d job(s) sent earlier.", len(jobs.open))
        sent_earlier = list(jobs.open)
        taken = [piece for job in jobs.open for piece in job.content if piece[0] in wanted]
        again = deque([gap] for gap in _gaps(taken, plan))
        untouched = wanted - {label for label, _, _ in taken}
        fresh = batches(
            (label for label in labels if label in untouched), plan, self.layers, self._most_work, MOST_CASES
        )

        parts: dict[str, dict[tuple[int, int], Answer]] = {}
        collected: list[Job] = []
        retries = Retries()
        while True:
            while len(jobs.open) < IN_FLIGHT and (pieces := again.popleft() if again else _whole(next(fresh, {}))):
                jobs.send(self._job_payload(pieces, plan), pieces)
            if not jobs.open:
                return
            job = jobs.wait()
            pieces = [(label, first, stop) for label, first, stop in job.content if label in wanted]
            if job.status != "COMPLETED":
                jobs.forget(job)
                if job in sent_earlier and kind_of(job) not in ("time", "memory"):
                    log.info("An earlier NDIF job was lost: sending it again.")  # what failed it may be long gone
                    again.extend([pieces] if pieces else [])
                elif pieces and kind_of(job) == "passing":
                    if not retries.wait(job, jobs.open):
                        raise self._failure(job)
                    again.append(pieces)
                elif pieces:
                    again.extendleft(self._smaller(job, pieces))
                continue
            retries = Retries()
            collected.append(job)
            for (label, first, stop), answer in zip(job.content, job.result[0], strict=True):
                parts.setdefault(label, {})[first, stop] = answer
            joined = {label: _join(parts[label], len(plan(label)["branches"])) for label, _, _ in pieces}
            if done := {label: answer for label, answer in joined.items() if answer is not None}:
                yield done
            wanted -= done.keys()
            parts = {label: answers for label, answers in parts.items() if label in wanted}
            # Only now has the caller had the chance to store them.
            for job in [job for job in collected if not any(label in wanted for label, _, _ in job.content)]:
                jobs.forget(job)
                collected.remove(job)

    def _smaller(self, job: Job, pieces: list[Piece]) -> list[list[Piece]]:
        """What to send in place of a job that ran out of time or memory."""
        (label, first, stop), kind = pieces[0], kind_of(job)
        is_one_branch = len(pieces) == 1 and stop - first == 1
        if kind == "memory":
            self._halve_budget(job)
        elif kind == "time" and not is_one_branch:
            self._job_seconds *= 0.7
        else:
            raise self._failure(job)
        if is_one_branch:
            return [pieces]  # with the smaller budget it takes fewer samples at a time
        log.info("An NDIF job ran out of %s: sending it again in halves.", kind)
        if len(pieces) > 1:
            return [pieces[len(pieces) // 2 :], pieces[: len(pieces) // 2]]
        return [[(label, (first + stop) // 2, stop)], [(label, first, (first + stop) // 2)]]

    def _halve_budget(self, job: Job) -> None:
        if self._halvings >= MOST_HALVINGS:
            self._halvings = 0
            raise self._failure(job)
        self._halvings += 1

    def _most_work(self) -> float:
        block = sum(parameter.numel() for parameter in self.hf.get_submodule(self.layout["hidden"][-1]).parameters())
        # A sandbox copies every activation that it touches, which on a GPU costs more than computing it.
        seconds_per_token = 2 * block / self._host["rate"] + self._host["sandboxed"] * self.layout["width"] * 2e-8
        return self._job_seconds / seconds_per_token

    def _job_payload(self, pieces: list[Piece], plan: Callable[[str], Case]) -> bytes:
        cases = []
        for label, first, stop in pieces:
            case = plan(label)
            cases.append({**case, "branches": case["branches"][first:stop]})
        return self._payload(run_job, *self._setting(), self.path, cases)

    def _setting(self) -> tuple[Any, Budget]:
        on_gpu = self._host["device"] != "cpu"
        weight_bytes = self.hf.num_parameters() * getattr(torch, self.layout["dtype"]).itemsize
        free = server_gpu_bytes(weight_bytes) if on_gpu else CPU_WORKING_BYTES
        budget = fit_budget(self.layout, free, on_gpu, self._halvings, self._host["sandboxed"])
        return self.layout | {"changes": self._changes}, budget

    def _payload(self, function: Callable[..., Any], *args: Any) -> bytes:
        model, payload = self._envoy, _Payload()
        with model.session(backend=payload):
            result = nnsight.save([without_autocast(model, function, *args)])  # noqa: F841 (it comes back so named)
        return payload.bytes

    def _jobs(self, journal: Path | None) -> Jobs:
        return Jobs(self.server, self._deployment, journal, lambda: self._payload(nothing))

    def _failure(self, job: Job) -> TraceError:
        cause = cause_of(job)[:300].rstrip(".")
        return TraceError(f"NDIF could not run {self.name} ({cause}). {remedy_for(job, self._versions)}")


def _whole(cases: dict[str, Case]) -> list[Piece]:
    return [(label, 0, len(case["branches"])) for label, case in cases.items()]


def _gaps(taken: list[Piece], plan: Callable[[str], Case]) -> Iterator[Piece]:
    """The rest of the cases of which only some pieces have been sent."""
    reached: dict[str, int] = {}
    for label, first, stop in sorted(taken):
        if first > reached.get(label, 0):
            yield label, reached.get(label, 0), first
        reached[label] = max(stop, reached.get(label, 0))
    for label, stop in reached.items():
        if stop < (count := len(plan(label)["branches"])):
            yield label, stop, count


def _join(parts: dict[tuple[int, int], Any], count: int) -> Answer | None:
    """A case's answer, once its pieces cover all its branches."""
    pieces = []
    reached = 0
    for (first, stop), answer in sorted(parts.items(), key=lambda item: item[0]):
        if first <= reached < stop:
            pieces.append({name: values[reached - first :] for name, values in answer.items()})
            reached = stop
    return concatenate(pieces) if reached >= count else None
