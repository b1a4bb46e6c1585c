"""A model that NDIF's own code shards over two processes gives the numbers of one."""

import io
import json
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from multiprocessing.connection import Connection

import families
import numpy as np
import pytest
import torch
from ndif_server import control

import trace_remote as tr
from trace_remote.backends.ndif import queue
from trace_remote.backends.ndif.server import Deployment, Server
from trace_remote.experiments.lead_ins import greedy_texts

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")
NOISE = tr.Noise(samples=2)
EXPERIMENTS = [
    lambda model: tr.restore(model, FACT, positions="subject_last", window=2, noise=NOISE),
    lambda model: tr.restore_heads(model, FACT, noise=NOISE),
    lambda model: tr.knockout(model, FACT, top=3),
    lambda model: tr.knockout_edges(model, FACT),
    lambda model: tr.lens(model, FACT),
]


@contextmanager
def two_ranks(key):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/jobs")
        listener.listen()
        listener.settimeout(180)
        command = [control.BIN / "python", control.HERE / "ranks.py", key, folder]
        with (
            subprocess.Popen(command, env=control.environment()),
            Connection(listener.accept()[0].detach()) as connection,
        ):
            try:
                yield connection
            finally:
                connection.send((None, None))


@pytest.mark.long
@pytest.mark.parametrize(("name", "is_trusted"), [("granite", True), ("llama", False)], ids=["trusted", "sandboxed"])
def test_two_ranks_give_the_numbers_of_one(name, is_trusted, tmp_path, monkeypatch):
    if not (control.BIN / "ndif").exists():
        (pytest.fail if os.environ.get("REQUIRE_NDIF") else pytest.skip)("NDIF is not installed: run `make ndif-up`")
    families.build(name, tie_word_embeddings=True).save_pretrained(tmp_path)
    families.tokenizer().save_pretrained(tmp_path)
    described = {"repo_id": str(tmp_path), "revision": None, "task": "text-generation"}
    key = f"nnsight.modeling.transformers.TransformersModel:{json.dumps(described)}"
    monkeypatch.setattr(Server, "deployments", lambda _: [Deployment(key, str(tmp_path), None, True, None, "none", 2)])
    monkeypatch.setattr(Server, "versions", lambda _: "")

    with two_ranks(key) as ranks:

        def run(jobs, payload, content):
            ranks.send((payload, is_trusted))
            reply = ranks.recv()
            assert isinstance(reply, bytes), reply
            saved = torch.load(io.BytesIO(reply), weights_only=True)
            jobs.open.append(queue.Job("", content, 0, "COMPLETED", result=saved["result"]))

        monkeypatch.setattr(queue.Jobs, "send", run)
        here, there = tr.load(tmp_path), tr.load(tmp_path, remote=True)
        assert there.path == "packed", there.reason
        for experiment in EXPERIMENTS if is_trusted else EXPERIMENTS[:1]:
            found, expected = experiment(there), experiment(here)
            for variable in (name for name in expected if expected[name].dtype.kind == "f"):
                np.testing.assert_allclose(found[variable], expected[variable], rtol=2e-3, atol=1e-7, err_msg=variable)
        assert greedy_texts(there, {FACT: ([5, 6, 7], 2)}) == greedy_texts(here, {FACT: ([5, 6, 7], 2)})
        assert NOISE.level(there) == pytest.approx(NOISE.level(here))
