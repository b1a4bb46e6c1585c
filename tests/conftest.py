import functools
from pathlib import Path

import families
import pytest
import tiers
import torch
from hypothesis import HealthCheck, settings

import trace_remote as tr
from trace_remote.backends.local.cpu.products import ONEDNN_ROWS

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the markers
def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.Function) and not item.get_closest_marker("quick"):
            test = item.cls.__name__ if item.cls else item.originalname
            if tiers.is_slow(item.path, {test, *item.fixturenames}):
                item.add_marker("slow")
            if tiers.LONG.search(item.name):
                item.add_marker("long")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the public data in ../shared is absent")
    return SHARED


@pytest.fixture(params=ONEDNN_ROWS)
def kernels(request, monkeypatch):
    """Each choice of kernels, whichever this processor favours."""
    if ONEDNN_ROWS[request.param] and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setenv("TRACE_REMOTE_KERNELS", request.param)
    monkeypatch.setitem(ONEDNN_ROWS, "mixed", 12)  # so that a tiny model has products on both sides


@pytest.fixture(scope="session")
def trained():
    """Loads a trained model by name, keeping the last two."""
    return functools.lru_cache(2)(lambda name="openai-community/gpt2": tr.load(name, device_map="cpu"))


@pytest.fixture(scope="session")
def tiny():
    return tr.load(families.build("llama"), tokenizer=families.tokenizer(), name="tiny")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint") / "model"
    families.build("llama").save_pretrained(folder)
    families.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_facts(tiny):
    """Facts that the random model knows, because their objects are its own answers."""
    facts = []
    for fact in tr.read_facts("builtin")[:60]:
        try:
            facts.append(tr.own_answer(tiny, fact.prompt, fact.subject))
        except tr.TraceError:
            continue
    assert len(facts) >= 12
    return facts[:12]
