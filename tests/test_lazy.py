"""A model is loaded when the store lacks something, and whenever it may have changed."""

import os
import shutil
import subprocess
import sys

import families
import pytest

import trace_remote as tr
from trace_remote.api import loading


@pytest.fixture
def loaded(monkeypatch):
    names, load = [], loading.load
    monkeypatch.setattr(loading, "load", lambda model, **options: names.append(model) or load(model, **options))
    return names


@pytest.fixture
def study(tiny_folder, tiny_facts, tmp_path, loaded):
    """Gives whether a study of a copy of the tiny model loaded it."""
    shutil.copytree(tiny_folder, tmp_path / "model")

    def run(n=2, experiment=None, **options):
        loaded.clear()
        model = tr.LazyModel(tmp_path / "model", **options)
        experiments = iter([experiment or tr.Severing()])
        done = tr.study(model, iter(tiny_facts), n, tmp_path / "store", experiments=experiments)
        assert done.facts == tiny_facts[:n]
        assert done.results["severing"].sizes["prompt"] == n
        return bool(loaded)

    return run


def test_it_is_loaded_for_new_facts_settings_and_options_alone(study):
    assert [study(), study(), study(1)] == [True, False, False]
    assert [study(3), study(3)] == [True, False]
    assert [study(experiment=tr.Severing(layers=(1,))) for _ in range(2)] == [True, False]
    assert [study(name="other") for _ in range(2)] == [True, False]
    assert [study(trust_remote_code=True) for _ in range(2)] == [True, True]


def test_other_weights_of_the_same_size_and_date_are_noticed(study, tmp_path):
    study()
    weights = tmp_path / "model" / "model.safetensors"
    before = weights.stat()
    hf = families.build("llama")
    hf.lm_head.weight.data *= 2  # which leaves its answers as they are
    hf.save_pretrained(tmp_path / "other")
    weights.write_bytes((tmp_path / "other" / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.stat().st_size == before.st_size
    assert study()
    assert len(list((tmp_path / "store" / "severing").iterdir())) == 2


def test_a_damaged_store_is_mended(study, tmp_path):
    study()
    next((tmp_path / "store" / "severing").rglob("*.nc")).write_bytes(b"")
    assert study()


def test_results_with_no_witness_are_checked_on_the_model(study, tmp_path):
    study()
    next((tmp_path / "store" / "severing").rglob("witness.json")).unlink()
    assert [study(), study()] == [True, False]
    assert len(list((tmp_path / "store" / "severing").iterdir())) == 1


def test_a_finished_study_imports_no_torch(study, tiny_facts, tmp_path):
    study()
    facts = [(fact.prompt, fact.subject, fact.object) for fact in tiny_facts]
    script = (
        f"import sys, trace_remote as tr; model = tr.LazyModel({str(tmp_path / 'model')!r});"
        f"tr.study(model, [tr.Fact(*fact) for fact in {facts!r}], 2, experiments=[tr.Severing()]);"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_it_needs_no_cache(study, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRACE_REMOTE_CACHE", str(tmp_path / "file"))
    assert [study(), study()] == [True, True]


def test_shared_facts_are_found_again_without_the_models(tiny_folder, tiny_facts, tmp_path, loaded):
    models = [tr.LazyModel(tiny_folder, name=name) for name in "ab"]
    for _ in range(2):
        assert tr.known_to_all(models, tiny_facts, 3, store=tmp_path) == tiny_facts[:3]
    assert len(loaded) == 2
