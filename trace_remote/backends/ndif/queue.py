"""Jobs on an NDIF server: noted on disk before any waiting, collected when done, and noticed when lost."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trace_remote.backends.ndif.server import Deployment, Server
from trace_remote.errors import TraceError, UnreachableError

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 120
"""How long the server may be out of reach."""
STALL_SECONDS = 20
"""After this long with nothing running, a tiny job is sent to see whether the queue still holds ours."""
LONGEST_RUN_SECONDS = 3600
"""Assumed of a server that states no limit."""
_WAITING = ("RECEIVED", "QUEUED", "DISPATCHED")


@dataclass(eq=False)
class Job:
    id: str
    content: Any
    """What the sender needs in order to use its result, or to send it again. It must survive JSON."""
    sent: float
    status: str = "RECEIVED"
    """The server's, or "LOST"."""
    description: str = ""
    result: Any = field(default=None, repr=False)
    running_since: float | None = None


class Jobs:
    def __init__(
        self, server: Server, deployment: Deployment, journal: Path | None, empty_job: Callable[[], bytes]
    ) -> None:
        self.server = server
        self.model_key = deployment.key
        self.longest_run = (deployment.time_limit or LONGEST_RUN_SECONDS) + OUTAGE_SECONDS
        """A job that still runs after this long has died."""
        self.journal = journal
        self.empty_job = empty_job
        self.open: list[Job] = []
        self._probe: Job | None = None
        self.patience = 60 * _minutes("TRACE_REMOTE_WAIT_MINUTES", 120)

    def noted(self) -> list[Job]:
        """The jobs that an earlier run sent to this server and never collected, oldest first."""
        jobs = []
        for path in self.journal.glob("*.job") if self.journal else ():
            with suppress(ValueError, OSError):  # half a note only means that its job is sent again
                note = json.loads(path.read_text())
                if note["host"] == self.server.host:
                    jobs.append(Job(note["id"], note["content"], note["sent"]))
        return sorted(jobs, key=lambda job: job.sent)

    def send(self, payload: bytes, content: Any) -> None:
        job = Job(self._patiently(self.server.submit, self.model_key, payload), content, time.time())
        if self.journal:
            note = {"host": self.server.host, "id": job.id, "content": content, "sent": job.sent}
            self._note(job).write_text(json.dumps(note))
        self.open.append(job)

    def forget(self, job: Job) -> None:
        if self.journal:
            with suppress(PermissionError):  # on Windows, while another shard reads it
                self._note(job).unlink(missing_ok=True)

    def _note(self, job: Job) -> Path:
        assert self.journal is not None
        return self.journal / f"{job.id.encode().hex()[:64]}.job"  # the id is the server's text, so it is no file name

    def wait(self) -> Job:
        """The next job to end: "COMPLETED" with its result, "ERROR" with its description, or "LOST"."""
        started = changed = time.monotonic()
        shown = ""
        while True:
            # The probe is asked first, so that if it has got through, the others' states are no older than its.
            overtaken_before = self._probe.sent if self._probe and self._refresh(self._probe) not in _WAITING else 0
            before = [job.status for job in self.open]
            for job in self.open:
                self._refresh(job)
                is_dead = job.status == "RUNNING" and time.time() - (job.running_since or 0) > self.longest_run
                if is_dead or (job.status in _WAITING and job.sent < overtaken_before):
                    job.status = "LOST"
            if overtaken_before:
                self._probe = None
            for job in self.open:
                if job.status in ("COMPLETED", "ERROR", "LOST"):
                    self.open.remove(job)
                    return job

            now = time.monotonic()
            if before != [job.status for job in self.open]:
                changed = now
            if all(job.status in _WAITING for job in self.open) and now - changed > STALL_SECONDS:
                self._send_probe()
            first = self.open[0]
            state = f"{first.status.lower()}. {first.description}".strip()
            if now - changed > 3 and state != shown and not any(job.status == "RUNNING" for job in self.open):
                log.info("NDIF: %d job(s) waiting; the first is %s", len(self.open), state)
                shown = state
            if now - started > self.patience:
                raise TraceError(
                    f"No NDIF job has ended in {self.patience / 60:g} minutes (the first is {first.status.lower()}): "
                    "run the same command later to collect them, or raise TRACE_REMOTE_WAIT_MINUTES."
                )
            time.sleep(min(5, 0.1 + (now - started) / 50))

    def _send_probe(self) -> None:
        """A restarted server forgets its queue, and a late "queued" can overwrite a job's true status."""
        # A probe can be lost too, but a long queue must not fill up with them.
        if self._probe is None or time.time() - self._probe.sent > 30 * STALL_SECONDS:
            self._probe = Job(self._patiently(self.server.submit, self.model_key, self.empty_job()), None, time.time())

    def _refresh(self, job: Job) -> str:
        if job.status not in ("COMPLETED", "ERROR", "LOST"):
            job.status, job.description, link = self._patiently(self.server.state, job.id)
            if job.status != "RUNNING":
                job.running_since = None
            elif job.running_since is None:
                job.running_since = time.time()
            if job.status == "COMPLETED" and job is not self._probe:
                saved = self._patiently(self.server.result, link)
                job.status, job.result = ("LOST", None) if saved is None else (job.status, saved["result"])
        return job.status

    def _patiently(self, request: Callable[..., Any], *args: Any) -> Any:
        started = None
        while True:
            try:
                return request(*args)
            except UnreachableError:
                if started is None:
                    log.info("NDIF is out of reach: trying again for %d s.", OUTAGE_SECONDS)
                    started, self._probe = time.monotonic(), None
                elif time.monotonic() - started > OUTAGE_SECONDS:
                    raise
                time.sleep(1)


def _minutes(variable: str, default: float) -> float:
    try:
        return float(os.environ.get(variable, default))
    except ValueError:
        raise TraceError(f"{variable} is {os.environ[variable]!r}: set it to a number of minutes.") from None
