"""NDIF's HTTP interface: each failure becomes one line with its remedy, and the key goes nowhere but to the server."""

from __future__ import annotations

import io
import json
import logging
import os
import sys
import time
from compression import zstd
from dataclasses import dataclass
from importlib.metadata import version
from pickle import UnpicklingError
from typing import Any

import httpx
import torch
from nnsight import CONFIG

from trace_remote.errors import TraceError, UnreachableError, first_line
from trace_remote.models.names import read_name

log = logging.getLogger(__name__)

TIMEOUT = httpx.Timeout(10, read=120)
RETRY_SECONDS: tuple[float, ...] = (2, 4, 8, 16, 30, 60, 60, 60, 60)
"""The waits between tries, after an error that passes by itself."""
TRY_LATER = "The trouble is on the server: run the same command again later."
SPLIT_BY_LAYER = (
    "the server spreads its layers over several GPUs, and the sandbox in which your jobs run puts every tensor on the "
    "first. Ask the operators for a tensor-parallel deployment or a trusted key, or choose a model on one GPU."
)


@dataclass(frozen=True)
class Deployment:
    key: str
    name: str
    revision: str | None
    is_loaded: bool
    """Otherwise the server has it on disk, and loads it on demand for keys that may ask."""
    time_limit: float | None
    quantize: str
    gpus: int | None = None
    """Unknown until it runs."""
    actor: str = ""
    """The class that serves it, which decides how it is spread and whether it has a sandbox."""


class Server:
    """An NDIF server, which runs large models for you. Use it to see what is served; `load(remote=True)` makes its own.

    The address is read from `NDIF_HOST` and the key from `NDIF_API_KEY`, or else both from nnsight's configuration.
    Nothing is sent until you call a method. Those other than `deployments` and `versions` serve the library itself.

    Attributes:
        host: The server's address.
        jobs_sent: How many jobs have been sent through this object.
        bytes_received: The size of the results that have come back.

    Examples:
        >>> tr.Server().jobs_sent
        0
    """

    def __init__(self) -> None:
        self.host = (os.environ.get("NDIF_HOST") or CONFIG.API.HOST).rstrip("/")
        self._key = (os.environ.get("NDIF_API_KEY") or CONFIG.API.APIKEY or "").strip()
        if not self.host.startswith(("http://", "https://")):
            raise TraceError(f"NDIF_HOST is {self.host!r}: start it with https:// or http://.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise TraceError("NDIF_API_KEY holds characters that no key has: copy it again from login.ndif.us.")
        self._client = httpx.Client(timeout=TIMEOUT)
        self.jobs_sent = 0
        self.bytes_received = 0

    def deployments(self) -> list[Deployment]:
        """Ask which language models the server can run.

        Returns:
            The models, loaded ones first. Each has a `name`, a `revision`, `is_loaded`, and a job's `time_limit` in
            seconds.

        Examples:
            >>> [served.name for served in tr.Server().deployments()]  # doctest: +SKIP
        """
        found = []
        for entry in self._json("GET", "/status").get("deployments", {}).values():
            # A model that has never been loaded has no key yet.
            described = {"repo_id": entry.get("repo_id"), "revision": None, "task": "text-generation"}
            key = entry.get("model_key") or f"nnsight.modeling.transformers.TransformersModel:{json.dumps(described)}"
            if described["repo_id"] and entry.get("task") in (None, "text-generation"):
                loaded = entry.get("deployment_level") in ("HOT", "WARM")
                limit = entry.get("execution_timeout_seconds")
                dtype = str(entry.get("dtype") or "float")
                quantize = "none" if "float" in dtype else dtype
                name, revision, actor = described["repo_id"], entry.get("revision"), entry.get("actor_class") or ""
                found.append(Deployment(key, name, revision, loaded, limit, quantize, entry.get("gpus"), actor))
        return sorted(found, key=lambda deployment: not deployment.is_loaded)

    def deployment(self, name: str, revision: str | None = None) -> Deployment:
        """:meta private:"""
        named, deployments = read_name(name, revision=revision), self.deployments()
        name, revision = named.source, named.revision
        for deployment in deployments:
            if deployment.name.lower() == name.lower() and (deployment.revision or "main") == (revision or "main"):
                is_split_by_layer = (deployment.gpus or 1) > 1 and deployment.actor.endswith(".SandboxModelActor")
                if is_split_by_layer and not self._trusts_us():
                    raise TraceError(f"{deployment.name} can't be traced on NDIF at {self.host}: {SPLIT_BY_LAYER}")
                return deployment
        served = ", ".join(sorted({deployment.name for deployment in deployments if deployment.is_loaded})) or "none"
        wanted = f"{name} at revision {revision}" if revision else name
        raise TraceError(f"NDIF at {self.host} does not serve {wanted}: run it locally, or choose from {served}.")

    def _trusts_us(self) -> bool:
        identity = self._json("GET", "/whoami", missing={})
        return "trusted" in identity["tags"] if identity.get("email") else not _asks_for_sandbox()

    def versions(self) -> str:
        """Ask which releases the server runs.

        Returns:
            One line with the versions of Python, torch, transformers and nnsight.

        Examples:
            >>> tr.Server().versions()  # doctest: +SKIP
        """
        environment = self._json("GET", "/env")
        found = {"python": environment.get("python_version", "?").split()[0], **environment.get("packages", {})}
        return ", ".join(f"{name} {found.get(name, '?')}" for name in ("python", "torch", "transformers", "nnsight"))

    def submit(self, model_key: str, payload: bytes) -> str:
        """Queue a job, and return its id.

        :meta private:
        """
        request: dict[str, Any] = {"model_key": model_key, "compress": True}
        if _asks_for_sandbox():
            request["trusted"] = False
        reply = self._json("POST", "/request", data={"data": json.dumps(request)}, files={"blob": ("job", payload)})
        self.jobs_sent += 1
        return reply["id"]

    def state(self, job: str) -> tuple[str, str, Any]:
        """A job's status, its description, and the link to its result. An unknown job can't be told from a new one.

        :meta private:
        """
        reply = self._json("GET", f"/response/{job}", missing={"status": "RECEIVED"})
        return reply["status"], self._without_key(reply.get("description", "")), reply.get("data")

    def result(self, link: str) -> dict[str, Any] | None:
        """What a job saved; None if the link has expired, or gives anything but tensors and plain data.

        :meta private:
        """
        reply = self._send("GET", link, follow_redirects=True)
        if reply.is_error:
            return None
        self.bytes_received += len(reply.content)
        try:
            content = zstd.decompress(reply.content)
            # nnsight's own client would unpickle whatever a server sends.
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except zstd.ZstdError, UnpicklingError, RuntimeError:
            return None

    def _send(self, method: str, url: str, **options: Any) -> httpx.Response:
        try:
            reply = self._when_ready(method, url, **options)
            problem = f"HTTP {reply.status_code}" if reply.is_server_error or reply.status_code == 429 else ""
        except httpx.TransportError as error:
            problem = self._without_key(first_line(error))
        if problem:
            raise UnreachableError(
                f"NDIF at {self.host} is down or out of reach ({problem}): check NDIF_HOST and your connection, then "
                "run the same command again."
            )
        return reply

    def _when_ready(self, method: str, url: str, **options: Any) -> httpx.Response:
        """The first reply in which the server does not ask to be tried again."""
        waits = iter(RETRY_SECONDS)
        while (reply := self._client.request(method, url, **options)).is_server_error and "try again" in reply.text:
            detail = self._detail(reply)
            if (seconds := next(waits, None)) is None:
                raise TraceError(f"NDIF at {self.host} is not ready ({detail:.200}). {TRY_LATER}")
            log.info("NDIF is not ready (%.200s): trying again in %g s.", detail, seconds)
            time.sleep(seconds)
        return reply

    def _detail(self, reply: httpx.Response) -> str:
        """The reason that a refusal gives."""
        try:
            return self._without_key(str(reply.json().get("detail")))
        except ValueError, AttributeError:
            return f"HTTP {reply.status_code}"

    def _json(self, method: str, path: str, missing: dict | None = None, **options: Any) -> Any:
        headers = {
            "nnsight-version": version("nnsight"),
            "python-version": sys.version,
            "ndif-timestamp": str(time.time()),
        }
        reply = self._send(
            method, self.host + path, headers=headers | ({"ndif-api-key": self._key} if self._key else {}), **options
        )
        if reply.status_code == 404 and missing is not None:
            return missing
        try:
            content = reply.json()
        except ValueError:
            content = None
        if not isinstance(content, dict) or reply.status_code == 404:
            raise TraceError(f"{self.host} does not answer as NDIF does (HTTP {reply.status_code}): check NDIF_HOST.")
        if reply.is_success:
            return content
        detail = self._detail(reply)
        if reply.status_code in (401, 403) or "API key" in detail:
            problem = "did not accept the key in NDIF_API_KEY" if self._key else "needs a key"
            raise TraceError(f"NDIF at {self.host} {problem}: get one from login.ndif.us and set NDIF_API_KEY to it.")
        if "version" in detail:
            raise TraceError(f"NDIF at {self.host} refuses this installation's versions: {detail}")
        raise TraceError(f"NDIF at {self.host} refused the request ({detail:.200}): try `trace-remote check --remote`.")

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _asks_for_sandbox() -> bool:
    return os.environ.get("TRACE_REMOTE_SANDBOX") == "1"
