"""NDIF's errors, in the words of `ndif` 0.1.2, from a fake server that runs its jobs in this process."""

import io
import time
from compression import zstd
from importlib.metadata import version
from types import SimpleNamespace

import httpx
import pytest
import torch
import xarray as xr

import trace_remote as tr
from trace_remote.backends.ndif import failures, server
from trace_remote.backends.ndif import model as remote
from trace_remote.engine import host, verify
from trace_remote.engine.host import nothing
from trace_remote.engine.text.scoring import score_texts

LATER = " Please try again later. Sorry for the inconvenience."
PASSING = [
    "Replica was evicted while processing your request. Sorry for the inconvenience. Please try again later.",
    "Error submitting request to model deployment." + LATER,
    "Error starting model." + LATER,
    "Error provisioning model." + LATER,
    "Critical server error occurred." + LATER,
    "Your job was cancelled or preempted by the server.",
]
RECONNECTING = "Service temporarily unavailable: compute backend is reconnecting. Please try again in a few minutes."
TRACEBACK = 'Traceback (most recent call last):\n  File "job.py", line 1, in run_job\n'
FACTS = tr.read_facts("builtin")[:4]
NOISE = tr.Noise(std=0.7, samples=2)


class FakeNdif:
    def __init__(self, name, model):
        self.name, self.model = name, model
        self.errors, self.refusals = [], []
        """For the next jobs, and for the next requests. A job whose error is None runs."""
        self.calls, self.jobs, self.waits = [], [], []
        self.deployment = {"repo_id": name, "deployment_level": "HOT", "application_state": "RUNNING", "gpus": 1}
        self.identity = {"email": None, "tags": []}
        self.packages = {package: version(package) for package in ("nnsight", "transformers")}

    def payload(self, function, *args):
        self.calls.append((function, args))
        return b""

    def reply(self, request):
        route, _, number = request.url.path[1:].partition("/")
        if self.refusals:
            return httpx.Response(503, json={"detail": self.refusals.pop(0)})
        if route == "result":
            (function, args), _ = self.jobs[int(number)]
            saved = io.BytesIO()
            torch.save({"result": [self.model.call(function, *args)]}, saved)
            return httpx.Response(200, content=zstd.compress(saved.getvalue()))
        return httpx.Response(200, json=self._content(route, number))

    def _content(self, route, number):
        if route == "status":
            return {"deployments": {"one": self.deployment}}
        if route == "whoami":
            return self.identity
        if route == "env":
            return {"python_version": "3.12.1", "packages": self.packages}
        if route == "request":
            self.jobs.append((self.calls[-1], self.errors.pop(0) if self.errors else None))
            return {"id": str(len(self.jobs) - 1)}
        if error := self.jobs[int(number)][1]:
            return {"status": "ERROR", "description": error}
        return {"status": "COMPLETED", "data": f"http://127.0.0.1:9/result/{number}"}


@pytest.fixture
def ndif(tiny, tiny_folder, monkeypatch):
    fake = FakeNdif(str(tiny_folder), tiny)
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda _, request: fake.reply(request))
    monkeypatch.setattr(remote.RemoteModel, "_payload", fake.payload)
    monkeypatch.setattr(remote.nnsight, "register", lambda package: None)
    monkeypatch.setattr(remote, "JOB_SECONDS", 1e-12)  # a job for each fact
    for module in (failures, server):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=fake.waits.append, time=time.time))
    return fake


@pytest.fixture
def model(ndif):
    loaded = tr.load(ndif.name, remote=True)
    ndif.jobs.clear()
    return loaded


ROUTES = {
    "load": lambda model: tr.load(model.name, remote=True),
    "call": lambda model: model.call(nothing),
    "compute": lambda model: model.compute(score_texts, [([1, 2], [3])]),
    "answer": lambda model: tr.sever(model, FACTS[0], noise=NOISE),
}


@pytest.mark.parametrize("route", ROUTES)
def test_passing_errors_are_retried_with_growing_waits(ndif, model, route):
    ndif.errors = list(PASSING)
    ROUTES[route](model)
    assert len(ndif.jobs) == len(PASSING) + 1
    assert ndif.waits == [2, 4, 8, 16, 30, 60]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("error", PASSING[:3])
def test_the_last_message_gives_the_cause_and_says_to_wait(ndif, model, route, error):
    ndif.errors = [error] * 100
    with pytest.raises(tr.TraceError, match=f"{error[:20]}.*5 minutes.*again later") as raised:
        ROUTES[route](model)
    assert sum(ndif.waits) == 300
    assert not any(advice in str(raised.value) for advice in ("Install", "Choose a model", "\n"))


def test_jobs_that_fail_together_share_their_waits(ndif, model, tiny):
    ndif.errors = [PASSING[2]] * 8 * remote.IN_FLIGHT
    found, expected = (tr.sever(own, FACTS, noise=NOISE).p_severed for own in (model, tiny))
    xr.testing.assert_allclose(found.variable, expected.variable, rtol=1e-3, atol=0)
    assert ndif.waits == list(server.RETRY_SECONDS[:8])


def test_a_success_renews_the_patience(ndif, model, monkeypatch):
    monkeypatch.setattr(remote, "IN_FLIGHT", 1)
    ndif.errors = [*PASSING, None] * len(FACTS)
    assert tr.sever(model, FACTS, noise=NOISE).p_clean.notnull().all()


def test_a_server_that_is_reconnecting_is_waited_for(ndif):
    ndif.refusals = [RECONNECTING] * 3
    model = tr.load(ndif.name, remote=True)
    assert ndif.waits == [2, 4, 8]
    ndif.refusals = [RECONNECTING] * 100
    with pytest.raises(tr.TraceError, match=r"reconnecting.*again later"):
        model.call(nothing)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("Could not deploy this model. CANT_ACCOMMODATE: placed 0 of 1 new replicas", "CANT_ACC.*Choose a model"),
        ("Request cancelled by operator.", "cancelled by operator.*operators"),
        (TRACEBACK + "RuntimeError: CUDA error: an assert\nCompile with TORCH_USE_CUDA_DSA", "an assert.*locally"),
        (TRACEBACK + "TypeError: no deployment", "TypeError.*locally"),
        (
            "The model architecture on this server doesn't match the one your code was traced against: it has no "
            "module at 'h'.\n\nThis usually means the package versions differ between your machine and the server",
            "no module at 'h'.*Install",
        ),
    ],
)
def test_lasting_errors_are_not_retried(ndif, model, route, error, message):
    ndif.errors = [error] * 100
    with pytest.raises(tr.TraceError, match=message):
        ROUTES[route](model)
    assert (len(ndif.jobs), ndif.waits) == (1, [])


def test_other_releases_are_advised_where_they_differ_and_could_be_the_cause(ndif):
    ndif.packages["nnsight"] = "0.7.1"
    for error, advice in (("AttributeError: no skip", "Install.*nnsight 0.7.1"), ("RuntimeError: NCCL", "locally")):
        ndif.errors = [TRACEBACK + error]
        with pytest.raises(tr.TraceError, match=advice):
            tr.load(ndif.name, remote=True)


def test_a_job_that_runs_out_of_memory_is_retried_only_with_a_smaller_budget(ndif, model):
    error = TRACEBACK + "torch.OutOfMemoryError: CUDA out of memory"
    ndif.errors = [error]
    ROUTES["compute"](model)
    first, second = (args[1]["block"] for (_, args), _ in ndif.jobs)
    assert second == first // 2
    for route, errors in (("call", [error]), ("compute", [error] * 100), ("answer", [error] * 100)):
        ndif.errors = errors
        with pytest.raises(tr.TraceError, match=r"out of memory.*shorter prompts"):
            ROUTES[route](model)
    assert not ndif.waits


@pytest.mark.parametrize(
    ("actor", "gpus", "tags", "works"),
    [
        ("sandbox.model.SandboxModelActor", 4, [], False),
        ("sandbox.model.SandboxModelActor", 4, ["trusted"], True),
        ("sandbox.model.SandboxModelActor", 1, [], True),
        ("tp.model.SandboxedTPModelActor", 4, [], True),
        ("deployments.modeling.base.ModelActor", 4, [], True),
    ],
)
def test_a_deployment_that_cannot_work_is_named_before_any_job(ndif, actor, gpus, tags, works):
    ndif.deployment |= {"actor_class": f"ndif.services.ray.{actor}", "gpus": gpus}
    ndif.identity = {"email": "someone@example.org", "tags": tags}
    if works:
        assert tr.load(ndif.name, remote=True).path == "packed"
    else:
        with pytest.raises(tr.TraceError, match=r"layers over several GPUs.*tensor-parallel"):
            tr.load(ndif.name, remote=True)
        assert not ndif.jobs


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("Expected all tensors to be on the same device, but found at least two devices", "layers over several GPUs"),
        ("CUDA out of memory", "no memory left.*ask the operators"),
    ],
)
def test_a_model_that_is_deployed_on_demand_fails_with_its_true_cause(ndif, monkeypatch, error, cause):
    def fail(*args):
        raise RuntimeError(error)

    ndif.deployment = {"repo_id": ndif.name, "deployment_level": "COLD"}
    monkeypatch.setattr(host, "is_sandboxed", lambda model: True)
    monkeypatch.setattr(verify, "find_layout", fail)
    with pytest.raises(tr.TraceError, match=cause):
        tr.load(ndif.name, remote=True)
