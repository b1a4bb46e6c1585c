"""Against a real NDIF server: `make ndif-up` starts one, and without it these are skipped."""

import json
import logging
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nnsight
import numpy as np
import pytest
import xarray as xr
from ndif_server import control

import trace_remote as tr
from trace_remote.backends.ndif import model as remote
from trace_remote.backends.ndif import queue as jobs
from trace_remote.cli import main

GPT2 = "openai-community/gpt2"
FACTS = [
    tr.Fact("The capital of {} is", "Roman Republic", "Rome"),
    tr.Fact("{} is the capital of", "Seoul", "South Korea"),
]
NOISE = tr.Noise(samples=2)
KEY = "not-a-real-key-1234"


@pytest.fixture(autouse=True)
def server(monkeypatch):
    if not control.is_up():
        if os.environ.get("REQUIRE_NDIF"):
            pytest.fail("the NDIF server is not up")
        pytest.skip("no NDIF server: start one with `make ndif-up`")
    monkeypatch.setenv("NDIF_HOST", control.HOST)


@pytest.fixture
def new_jobs(monkeypatch, caplog):
    """Counts the jobs sent, less those sent again: now and then the server's status writes race, and it loses one."""
    caplog.set_level(logging.INFO, "trace_remote")
    send, sent = jobs.Jobs.send, []
    monkeypatch.setattr(jobs.Jobs, "send", lambda *args: sent.append(send(*args)))
    return lambda: len(sent) - caplog.text.count("was lost")


def assert_same(found, expected):
    assert set(found.data_vars) == set(expected.data_vars)
    for name in expected.data_vars:
        ours, theirs = (dataset[name].sortby("prompt").values for dataset in (found, expected))
        if name.startswith("top_tokens"):
            # Tokens whose logits differ by a rounding error can change places.
            assert (ours == theirs).mean() > 0.99
            np.testing.assert_array_equal(ours[..., 0], theirs[..., 0])
        else:
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)


@pytest.mark.parametrize("sandboxed", [False, True], ids=["trusted", "sandboxed"])
@pytest.mark.parametrize("name", control.MODELS)
def test_remote_equals_local(name, sandboxed, trained, monkeypatch, new_jobs):
    monkeypatch.setenv("TRACE_REMOTE_SANDBOX", str(int(sandboxed)))
    here, there = trained(name), tr.load(name, remote=True)
    assert all(parameter.is_meta for parameter in there.hf.parameters())
    assert (there.path, there.layout) == ("packed", here.layout | {"cache": not sandboxed})
    assert tr.known(there, tr.read_facts("builtin")[:20], n=5) == tr.known(here, tr.read_facts("builtin")[:20], n=5)
    positions, facts = ("all", FACTS) if name == GPT2 and not sandboxed else ("subject_last", FACTS[1:])
    for experiment in (
        lambda model: tr.restore(model, facts, positions=positions, noise=NOISE),
        lambda model: tr.sever(model, facts, noise=NOISE),
        lambda model: tr.knockout(model, FACTS, top=50),
    ):
        found = experiment(there)
        assert_same(found, experiment(here))
        assert (found.backend, found.attrs["dtype"], found.sandboxed) == ("ndif", "float32", json.dumps(sandboxed))
        assert "nnsight 0.8.0" in found.server_versions
    assert new_jobs() == 6  # layout, known facts, sigma, and one for each experiment


def test_the_built_wheel_runs_a_study_with_no_weights(tmp_path, trained):
    root = Path(__file__).parents[1]
    source = tmp_path / "source"
    source.mkdir()
    subprocess.run(["cp", "-r", "trace_remote", "pyproject.toml", "README.md", source], cwd=root, check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", source], check=True
    )
    script = (
        "import sys, trace_remote.cli as cli; assert 'site' in cli.__file__;"
        f"sys.exit(cli.main(['sever', '{GPT2}', '--remote', '-n', '2', '--samples', '2']))"
    )
    variables = {"PYTHONPATH": str(tmp_path / "site"), "HF_HOME": str(tmp_path / "hf"), "TRACE_REMOTE_SANDBOX": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | variables | {"NDIF_API_KEY": KEY},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert not list((tmp_path / "hf").rglob("*.safetensors"))
    written = [path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file()]
    assert all(KEY.encode() not in content for content in (done.stdout, done.stderr, *written))
    expected = tr.sever(
        trained(), tr.known(trained(), tr.read_facts("builtin"), n=2), noise=NOISE, store=tmp_path / "store"
    )
    assert_same(tr.open_store(tmp_path / "store", backend="ndif")["severing"], expected)


@pytest.fixture
def small_jobs(monkeypatch):
    monkeypatch.setattr(remote, "JOB_SECONDS", 1e-6)
    return tr.load(GPT2, remote=True), tr.read_facts("builtin")[:6]


def noted_facts(store):
    return {piece[0] for path in store.rglob("*.job") for piece in json.loads(path.read_text())["content"]}


def test_a_killed_client_collects_its_jobs(small_jobs, trained, tmp_path, new_jobs):
    model, facts = small_jobs
    noise = tr.Noise(std=0.4, samples=4)
    script = (
        "import trace_remote as tr, trace_remote.backends.ndif.model as remote; remote.JOB_SECONDS = 1e-6;"
        f"model = tr.load('{GPT2}', remote=True);"
        f"tr.sever(model, tr.read_facts('builtin')[:6], noise=tr.Noise(0.4, samples=4), store={str(tmp_path)!r})"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as client:
        control.wait_for(
            lambda: any(tmp_path.rglob("part-*.nc")) and len(list(tmp_path.rglob("*.job"))) > 1, "The client"
        )
        client.kill()
    stored = set(tr.open_store(tmp_path)["severing"].prompt.values)
    noted = noted_facts(tmp_path)
    assert noted - stored
    before = new_jobs()
    assert_same(tr.sever(model, facts, noise=noise, store=tmp_path), tr.sever(trained(), facts, noise=noise))
    assert new_jobs() - before == 6 - len(stored | noted)
    # The kill can fall between storing a job's facts and forgetting the job.
    assert noted_facts(tmp_path) <= stored


def test_restarting_the_api_loses_nothing(small_jobs, trained, tmp_path, monkeypatch, caplog):
    model, facts = small_jobs
    monkeypatch.setattr(jobs, "STALL_SECONDS", 3)
    caplog.set_level(logging.INFO, "trace_remote")
    wait, restarts = jobs.Jobs.wait, []

    def restart_with_jobs_queued(self):
        if len(self.open) == 3 and not restarts:
            control.wait_for(lambda: self.server.state(self.open[-1].id)[0] == "QUEUED", "The queue")
            restarts.append(subprocess.Popen([sys.executable, control.__file__, "restart-api"]))
        return wait(self)

    monkeypatch.setattr(jobs.Jobs, "wait", restart_with_jobs_queued)
    noise = tr.Noise(samples=5)
    found = tr.sever(model, facts, noise=noise, store=tmp_path)
    assert restarts[0].wait() == 0
    assert "out of reach" in caplog.text
    assert "was lost" in caplog.text
    assert_same(found, tr.sever(trained(), facts, noise=noise))


def too_big_above(branches, message):
    """A job that fails on the server as an oversized one would. It travels by value."""
    run_job = remote.run_job

    def limited(model, layout, budget, path, cases):
        if sum(len(case["branches"]) for case in cases) > branches:
            raise RuntimeError(message)
        return run_job(model, layout, budget, path, cases)

    return limited


@pytest.mark.parametrize("message", ["CUDA out of memory", "Your job exceeded the execution timeout of 600s."])
def test_an_oversized_job_is_split_even_within_a_fact(trained, monkeypatch, caplog, message):
    caplog.set_level(logging.INFO, "trace_remote")
    model = tr.load(GPT2, remote=True)
    nnsight.register(__name__)
    monkeypatch.setattr(remote, "run_job", too_big_above(35, message))
    assert_same(tr.sever(model, FACTS, noise=NOISE), tr.sever(trained(), FACTS, noise=NOISE))
    assert caplog.text.count("in halves") == 3  # the job of both facts, then that of each


def test_waiting_is_bounded_and_the_jobs_are_kept(small_jobs, tmp_path, monkeypatch, new_jobs):
    model, facts = small_jobs
    monkeypatch.setenv("TRACE_REMOTE_WAIT_MINUTES", "0")
    with pytest.raises(tr.TraceError, match="run the same command later"):
        tr.sever(model, facts[:2], noise=tr.Noise(std=0.4), store=tmp_path)
    monkeypatch.delenv("TRACE_REMOTE_WAIT_MINUTES")
    before = new_jobs()
    assert tr.sever(model, facts[:2], noise=tr.Noise(std=0.4), store=tmp_path).p_clean.notnull().all()
    assert new_jobs() == before


def test_check_shows_what_is_served(capsys):
    assert main(["check", "--remote"]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("is reachable", *control.MODELS))


def one_line(capsys, *args):
    assert main(["sever", *args, "--remote"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert KEY not in line
    return line


def test_a_model_that_is_not_served(capsys):
    assert f"choose from {', '.join(sorted(control.MODELS))}" in one_line(capsys, "someone/unserved")


@contextmanager
def stricter_api(monkeypatch, **variables):
    """A second instance of NDIF's API, on the same queue."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["uvicorn", "--host", "127.0.0.1", "--port", str(port), "ndif.services.api.app:app"]
    control.start("strict", *command, NNSIGHT_CONFIG=str(control.HERE / "api.yaml"), **variables)
    try:
        monkeypatch.setenv("NDIF_HOST", f"http://127.0.0.1:{port}")
        control.wait_for(lambda: control.answers(f"http://127.0.0.1:{port}/ping"), "The second API")
        yield
    finally:
        control.stop("strict")


def test_no_key_and_a_wrong_key(monkeypatch, capsys):
    # Both are refused before the database of keys is asked. The server repeats a malformed key in its answer.
    with stricter_api(monkeypatch, NDIF_POSTGRES_URL="postgresql://127.0.0.1:9/keys"):
        assert "needs a key" in one_line(capsys, GPT2)
        monkeypatch.setenv("NDIF_API_KEY", KEY)
        assert "did not accept the key" in one_line(capsys, GPT2)


def test_a_version_mismatch(monkeypatch, capsys):
    with stricter_api(monkeypatch, NDIF_MIN_NNSIGHT_VERSION="99"):
        assert "--upgrade nnsight" in one_line(capsys, GPT2)


def test_edits_are_made_on_a_trusted_server_and_applied_in_a_sandbox(trained, tmp_path, monkeypatch, new_jobs):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3, 3, 6))
    monkeypatch.setattr("trace_remote.editing.evaluation.TEXT_TOKENS", 14)
    monkeypatch.setenv("TRACE_REMOTE_CACHE", str(tmp_path))
    request, settings = tr.read_edits("builtin")[0], {"layer": 4, "strength": 4, "tokens": 400}
    here, trusted = trained(), tr.load(GPT2, remote=True)
    edit, made_there = (tr.edit(model, request, **settings) for model in (here, trusted))
    for ours, theirs in zip(*edit.changes.values(), *made_there.changes.values(), strict=True):
        assert (ours - theirs).norm() < 0.02 * ours.norm()
    assert tr.evaluate(here, request, generate=False, edit=made_there).greedy.values[1, 0] == request.object
    assert tr.edit(trusted, request, method="ft", layer=9, strength=2, probe=False).failed == []  # it would spread

    monkeypatch.setenv("TRACE_REMOTE_SANDBOX", "1")
    sandboxed = tr.load(GPT2, remote=True)
    sent = new_jobs()
    with pytest.raises(tr.TraceError, match="sandbox, which has no gradients"):
        tr.edit(sandboxed, request)
    with pytest.raises(tr.TraceError, match="another model"):
        tr.load_edit(Path(__file__).parent / "edits" / "format-1.safetensors").apply(sandboxed)
    assert new_jobs() == sent
    # The unedited scores come last, and show that nothing was left on the server.
    found, expected = (tr.evaluate(model, request, edit=edit) for model in (sandboxed, here))
    xr.testing.assert_allclose(found.drop_vars("metadata"), expected.drop_vars("metadata"), atol=1e-3)
    with edit.applied(sandboxed), edit.applied(here):
        assert_same(*(tr.sever(model, request, noise=tr.Noise(std=0.4, samples=2)) for model in (sandboxed, here)))


def test_a_fact_runs_in_pieces_in_a_sandbox(trained, monkeypatch):
    monkeypatch.setenv("TRACE_REMOTE_SANDBOX", "1")
    long, noise = tr.Fact("The" + " very" * 70 + " old city of {} is in", "Rome", "Italy"), tr.Noise(std=0.4, samples=3)
    branches = {layer: tr.Patch("mlp", layer) for layer in (1, 9)}
    models = tr.load(GPT2, remote=True), trained()
    models[0]._halvings = 3  # room for one sample at a time
    assert_same(*(tr.patch(model, long, branches, noise=noise) for model in models))


def test_heads_edges_patches_and_swaps_in_a_sandbox(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACE_REMOTE_SANDBOX", "1")
    noise, pool = tr.Noise(std=0.4, samples=1), tr.read_facts("builtin")
    branches = {"heads": tr.Patch("attn", [3, 9], "last", heads=[1, 4]), "own": tr.Patch("mlp", 2, value=[0.1] * 768)}
    models = tr.load(GPT2, remote=True), trained()
    assert_same(*(tr.patch(model, FACTS[0], branches, noise=noise) for model in models))
    experiments = [tr.EdgeKnockout(), tr.variations(pool)[1]]
    there, here = (tr.study(model, pool[:8], n=1, store=tmp_path, experiments=experiments).results for model in models)
    assert_same(there["edge_knockout"], here["edge_knockout"])
    assert here["variation_swap"].score_restored.notnull().all()
    np.testing.assert_allclose(there["variation_swap"].score_restored, here["variation_swap"].score_restored, atol=1e-3)
    swap, score = tr.Swap(pool, samples=2), tr.LogitDifference(pool)
    there, here = (tr.patch(model, pool[:2], branches, corruption=swap, score=score) for model in models)
    assert here.score_patched.notnull().all()
    np.testing.assert_allclose(there.score_patched, here.score_patched, atol=1e-3)


def test_lead_ins_and_a_second_mention():
    facts = [tr.Fact("User: Where is {}? Assistant: {} is in", "Rome", "Italy"), tr.Fact("{} is in", "Texas", "United")]
    models = tr.load(GPT2, remote=True, lead_in=True), tr.load(GPT2, device_map="cpu", lead_in=True)
    there, here = (tr.patch(model, facts, {"first": tr.Patch("mlp", 0)}, noise=NOISE) for model in models)
    assert_same(there, here)
    assert there.tokens.values.tolist() == here.tokens.values.tolist()
