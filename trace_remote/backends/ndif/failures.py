"""Why an NDIF job failed: whether to send it again, how long to wait first, and what to tell the user in the end."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Iterable
from importlib.metadata import version
from typing import Literal

from trace_remote.backends.ndif.queue import Job
from trace_remote.backends.ndif.server import RETRY_SECONDS, TRY_LATER
from trace_remote.errors import is_out_of_memory

log = logging.getLogger(__name__)

Kind = Literal["passing", "undeployable", "cancelled", "time", "memory", "releases", "other"]

_SIGNS: dict[Kind, tuple[str, ...]] = {
    "passing": (
        "replica was evicted",
        "error submitting request",
        "error starting model",
        "error provisioning model",
        "critical server error",
        "preempted",
        "waiting for the runner socket",
        "before its socket was ready",
        "try again later",
    ),
    "undeployable": ("could not deploy", "hotswap"),
    "cancelled": ("cancelled by operator",),
    "time": ("execution timeout",),
    "releases": ("payload could not be read", "architecture on this server doesn't match"),
}
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(:|$)")
_OF_OTHER_RELEASES = re.compile(r"(Import|ModuleNotFound|Attribute|Type|Name|Key|Unpickling|OutOfOrder)Error")
"""What code raises when it meets a library that it was not written for."""


def cause_of(job: Job) -> str:
    """The server's own sentence, or the exception at the end of what its first line introduces, as in a traceback."""
    lines = job.description.strip().splitlines()
    if job.status == "LOST" or not lines:
        return "the server lost the job" if job.status == "LOST" else "the server gave no reason"
    if not lines[0].endswith(":"):
        return lines[0].partition(" Sorry for the")[0]
    return next((line for line in reversed(lines) if _EXCEPTION.match(line)), lines[-1])


def kind_of(job: Job) -> Kind:
    if job.status == "LOST":
        return "passing"
    cause = cause_of(job).lower()
    for kind, signs in _SIGNS.items():
        if any(sign in cause for sign in signs):
            return kind
    return "memory" if is_out_of_memory(job.description[-2000:]) else "other"


def remedy_for(job: Job, server_versions: str) -> str:
    kind = kind_of(job)
    differ = any(f"{name} {version(name)}" not in server_versions.split(", ") for name in ("nnsight", "transformers"))
    if kind == "other" and differ and _OF_OTHER_RELEASES.search(cause_of(job)):
        kind = "releases"
    return {
        "passing": f"It was tried again for {sum(RETRY_SECONDS) / 60:.0f} minutes. {TRY_LATER}",
        "undeployable": "Choose a model that `trace-remote check --remote` lists as loaded, or run this one locally.",
        "cancelled": "Ask the server's operators why before you run it again.",
        "time": "Use fewer noise samples or shorter prompts.",
        "memory": "Use shorter prompts, or run it locally.",
        "releases": f"Install the releases that the server has: {server_versions}.",
        "other": "Run it locally to see whether the same happens there.",
    }[kind]


class Retries:
    """Growing waits between the tries of jobs that fail through no fault of their own."""

    def __init__(self) -> None:
        self._waits = iter(RETRY_SECONDS)
        self._waited_for: list[Job] = []

    def wait(self, job: Job, others: Iterable[Job] = ()) -> bool:
        """Wait until the job may be sent again; False if it is time to give up.

        The wait also counts for the `others` that are on the server now, since one fault tends to fail them all.
        """
        seconds = 0 if job in self._waited_for else next(self._waits, None)
        if seconds is None:
            return False
        log.info("An NDIF job was lost (%.100s): sending it again in %g s.", cause_of(job), seconds)
        if job not in self._waited_for:
            self._waited_for = list(others)
            time.sleep(seconds)
        return True
