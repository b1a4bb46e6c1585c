"""The store: what is in its files, resuming, and keeping runs apart."""

import copy
import errno
import json
import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import families
import netCDF4
import numpy as np
import pytest
import xarray as xr
from tokenizers import normalizers

import trace_remote as tr
from trace_remote.backends.local import model as local
from trace_remote.experiments import answers
from trace_remote.store import run as run_module

SAMPLES = Path(__file__).parent / "stores"


@pytest.fixture
def computed(monkeypatch):
    """One fact a job; lists the jobs' token ids."""
    jobs, run_job = [], local.run_job

    def noting(model, layout, budget, path, cases):
        jobs.extend(case["ids"] for case in cases)
        return run_job(model, layout, budget, path, cases)

    monkeypatch.setattr(local, "JOB_SECONDS", 0)
    monkeypatch.setattr(local, "run_job", noting)
    return jobs


@pytest.fixture
def tried(monkeypatch):
    """Lists the prompts on which the model was tried, to see whether it knows their facts."""
    prompts, replies = [], answers.replies

    def noting(model, asked, *args):
        prompts.extend(prompt for prompt, _ in asked)
        return replies(model, asked, *args)

    monkeypatch.setattr(answers, "replies", noting)
    return prompts


def assert_same(found, expected):
    xr.testing.assert_allclose(found.sortby("prompt"), expected.sortby("prompt"), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("experiment", "name"), [(tr.restore, "restoration"), (tr.sever, "severing"), (tr.knockout, "knockout")]
)
def test_stored_results_equal_returned_ones(tiny, tiny_facts, tmp_path, computed, experiment, name):
    returned = experiment(tiny, tiny_facts[:4])
    assert list(returned.prompt.values) == [fact.id for fact in tiny_facts[:4]]
    xr.testing.assert_equal(experiment(tiny, tiny_facts[:4], store=tmp_path), returned)
    lazy = tr.open_store(tmp_path)[name]
    assert all(variable.chunks for variable in lazy.data_vars.values() if variable.ndim > 2)
    xr.testing.assert_equal(lazy.compute(), returned.sortby("prompt"))


def test_a_lazy_dataset_outlives_reopening_and_merging(tiny, tiny_facts, tmp_path):
    expected = tr.restore(tiny, tiny_facts[:2], store=tmp_path)
    held = tr.open_store(tmp_path)["restoration"]
    for count in (2, 2, 3, 4):
        tr.restore(tiny, tiny_facts[:count], store=tmp_path)
        assert tr.open_store(tmp_path)["restoration"].p_restored.compute().sizes["prompt"] == count
    assert_same(held.where(held.p_clean > 0, drop=True), expected)


def test_any_text_survives_the_store(tiny, tmp_path):
    fact = tr.Fact("Łódź, 東京 and {}\n", "NA", "😀 x", relation="nan")
    xr.testing.assert_equal(tr.sever(tiny, fact, store=tmp_path), tr.sever(tiny, fact))


def test_buffers_and_named_modules_tell_runs_apart():
    hf, tokenizer = families.build("deepseek_v3"), families.tokenizer()
    model = tr.load(hf, tokenizer=tokenizer)
    before = model.identity()
    assert tr.load(hf, tokenizer=tokenizer, modules={"blocks": "model.layers"}).identity() != before
    hf.model.layers[2].mlp.gate.e_score_correction_bias[0] += 1
    assert model.identity() != before


def test_plain_xarray_reads_the_files(tiny, tiny_facts, tmp_path):
    restored = tr.restore(tiny, tiny_facts[:2], window=10, store=tmp_path).sortby("prompt")
    knocked = tr.knockout(tiny, tiny_facts[:2], store=tmp_path).sortby("prompt")
    (restoration,), (knockout,) = (tmp_path.glob(f"{name}/*/*.nc") for name in ("restoration", "knockout"))
    with xr.open_dataset(restoration) as plain:
        assert plain.p_restored.dims == ("model", "prompt", "module", "position", "layer")
        np.testing.assert_array_equal(plain.p_restored.sel(module="mlp", layer=2), restored.p_restored[:, :, 2, :, 2])
        assert (plain.format_version, plain.attrs["dtype"], plain.backend, plain.window) == (1, "float32", "local", 10)
        assert "nnsight" in plain.versions
    with xr.open_dataset(knockout) as plain:
        np.testing.assert_array_equal(plain.vocabulary[plain.top_tokens], knocked.top_tokens)


def test_an_interrupted_run_goes_on_where_it_stopped(tiny, tiny_facts, tmp_path, computed):
    def interrupt(name, done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tr.restore(tiny, tiny_facts[:5], store=tmp_path, progress=interrupt)
    assert tr.open_store(tmp_path)["restoration"].sizes["prompt"] == 3
    resumed = tr.restore(tiny, tiny_facts[:5], store=tmp_path)
    assert len(computed) == 5
    assert len(list(tmp_path.rglob("*.nc"))) == 1
    assert_same(resumed, tr.restore(tiny, tiny_facts[:5]))


def test_raising_n_computes_only_the_new_facts(tiny, tiny_facts, tmp_path, computed, tried):
    tr.study(tiny, tiny_facts, 3, tmp_path)
    computed.clear()
    tried.clear()
    assert tr.study(tiny, tiny_facts, 2, tmp_path).results["severing"].sizes["prompt"] == 2
    assert (tried, computed) == ([], [])
    tr.study(tiny, tiny_facts[:4], 4, tmp_path)
    assert (len(tried), len(computed)) == (0, 4)  # its verdict came in the first batch; four experiments on it


def test_large_runs_are_merged_into_files_of_bounded_size(tiny, tiny_facts, tmp_path, computed, monkeypatch):
    monkeypatch.setattr(run_module, "FACTS_PER_FILE", 5)
    monkeypatch.setattr(run_module, "MOST_PARTS", 3)
    assert_same(tr.sever(tiny, tiny_facts, store=tmp_path), tr.sever(tiny, tiny_facts))
    assert len(list(tmp_path.rglob("*.nc"))) in (2, 3)


def test_several_models_open_as_one_dataset(tiny, tiny_facts, tmp_path):
    shallow = tr.load(families.build("gpt2", num_hidden_layers=2), tokenizer=families.tokenizer(bos=True), name="b")
    first = tr.restore(tiny, tiny_facts[:3], store=tmp_path)
    tr.restore(shallow, tiny_facts[2:5], store=tmp_path)
    both = tr.open_store(tmp_path)["restoration"]
    assert dict(both.sizes).items() >= {"model": 2, "prompt": 5, "layer": 4}.items()
    assert sorted(both.text.values) == sorted(fact.prompt for fact in tiny_facts[:5])
    own = both.sel(model="tiny", prompt=first.prompt, position=first.position)
    np.testing.assert_array_equal(own.p_restored, first.p_restored[0])
    assert both.p_clean.sel(model="b", prompt=tiny_facts[0].id).isnull()
    assert both.p_restored.sel(model="b", layer=2).isnull().all()
    starts = both.subject_start.sel(prompt=tiny_facts[2].id)
    assert starts.sel(model="b") == starts.sel(model="tiny") + 1
    assert json.loads(both.metadata.sel(model="b").item())["bos"] is True


def test_models_are_padded_in_blocks_as_xarray_would(tiny, tiny_facts, tmp_path, monkeypatch):
    monkeypatch.setattr("trace_remote.store.padding.BLOCK_VALUES", 200)
    shallow = tr.load(families.build("gpt2", num_hidden_layers=2), tokenizer=families.tokenizer(), name="b")
    for name, experiment in (("restoration", tr.restore), ("knockout", partial(tr.knockout, top=10))):
        parts = [experiment(shallow, tiny_facts[:2], store=tmp_path), experiment(tiny, tiny_facts[1:7], store=tmp_path)]
        found = tr.open_store(tmp_path)[name]
        for variable, values in found.data_vars.items():
            fill = "" if values.dtype == object else np.nan
            own = [part[variable].reset_coords(drop=True) for part in parts]
            np.testing.assert_array_equal(values, xr.concat(own, "model", join="outer", fill_value=fill))
    whole = tr.analysis.aie(tr.open_store(tmp_path)["restoration"])
    monkeypatch.setattr("trace_remote.analysis.restoration.VALUES_AT_ONCE", 300)
    monkeypatch.setattr("trace_remote.analysis.restoration.SHORT", 1)
    xr.testing.assert_allclose(tr.analysis.aie(tr.open_store(tmp_path)["restoration"]), whole)


def test_other_settings_never_merge_and_can_be_chosen(tiny, tiny_facts, tmp_path):
    results = {std: tr.sever(tiny, tiny_facts[:2], noise=tr.Noise(std=std), store=tmp_path) for std in (0.5, 1.0)}
    tr.knockout(tiny, tiny_facts[:2], store=tmp_path)
    with pytest.raises(tr.TraceError, match=r"2 severing runs: .*noise=(0.5|1.0).*noise=(0.5|1.0)"):
        tr.open_store(tmp_path)["severing"]
    for std, expected in results.items():
        chosen = tr.open_store(tmp_path, noise=std)
        assert_same(chosen["severing"], expected)
        assert "knockout" in chosen
        assert tr.open_store(tmp_path, run=chosen.runs[-1].id).runs == chosen.runs
    with pytest.raises(tr.TraceError, match=r"choose from 0\.5, 1\.0"):
        tr.open_store(tmp_path, noise=3)


def test_checkpoints_in_folders_of_one_name_share_nothing(tiny_facts, tmp_path, monkeypatch):
    found = []
    for seed in (0, 1):
        families.build("llama", seed).save_pretrained(tmp_path / str(seed) / "model")
        monkeypatch.chdir(tmp_path / str(seed))
        model = tr.load("model", tokenizer=families.tokenizer())
        found.append(tr.sever(model, tiny_facts[0], store=tmp_path / "store"))
    assert found[0].p_clean != found[1].p_clean
    assert found[0].noise_std != found[1].noise_std


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"123456789", lambda data: b""]
)
def test_a_damaged_file_is_named_and_recomputed(tiny, tiny_facts, tmp_path, damage, caplog):
    expected = tr.sever(tiny, tiny_facts[:2], store=tmp_path)
    (path,) = tmp_path.rglob("*.nc")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tr.TraceError, match=path.name):
        tr.open_store(tmp_path)["severing"]
    assert_same(tr.sever(tiny, tiny_facts[:2], store=tmp_path), expected)
    assert path.name in caplog.text


def test_a_newer_format_is_refused_and_left_alone(tiny, tiny_facts, tmp_path):
    tr.sever(tiny, tiny_facts[0], store=tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    (path,) = (tmp_path / "new").rglob("*.nc")
    with netCDF4.Dataset(path, "a") as file:
        file.format_version = 99
    with pytest.raises(tr.TraceError, match="format version 99"):
        tr.sever(tiny, tiny_facts[0], store=tmp_path / "new")
    assert path.exists()


def test_format_1_opens_whole():
    """The sample is distilgpt2 on two bundled facts. It is never to be written again."""
    store = tr.open_store(SAMPLES / "format-1")
    expected = json.loads((SAMPLES / "format-1.json").read_text())
    assert set(store) == set(expected)
    for experiment, variables in expected.items():
        dataset = store[experiment]
        for name, (dims, last) in variables.items():
            assert list(dataset[name].dims) == dims
            assert str(dataset[name].values.ravel()[-1]) == last


def test_known_records_what_it_skipped_and_why(tiny, tiny_facts, tmp_path, caplog):
    wrong = tr.Fact(tiny_facts[0].prompt, tiny_facts[0].subject, "Zzz")
    too_long = tr.Fact("word " * 2000 + "{} is", "Peru", "Lima")
    facts = [wrong, too_long, *tiny_facts[:3], tiny_facts[0]]
    first_token = tiny.tokenizer.decode(tiny.tokens.encode(tiny_facts[0].text, len(wrong.prompt)).object[:1])
    for _ in range(2):
        known = tr.known(tiny, facts, n=2, store=tmp_path)
        assert known == tiny_facts[:2]
        assert list(known.skipped) == [wrong, too_long]
        assert known.skipped[wrong] == f"the model says {first_token!r}"
        assert "shorten it" in known.skipped[too_long]
    assert tr.open_store(tmp_path)["selection"].sizes["prompt"] == 4
    assert len(tr.known(tiny, facts, n=10)) == 3
    assert "knows only 3 of the 5 facts, not the 10" in caplog.text
    with pytest.raises(tr.TraceError, match="knows 0 of the 2 facts"):
        tr.known(tiny, [wrong, too_long])


def test_a_full_disk_loses_only_the_fact_in_hand(tiny, tiny_facts, tmp_path, computed):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(name, done, total):
        if done == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limit[1]))

    try:
        with pytest.raises(tr.TraceError, match="free space"):
            tr.sever(tiny, tiny_facts[:4], store=tmp_path, progress=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert tr.open_store(tmp_path)["severing"].sizes["prompt"] == 2
    resumed = tr.sever(tiny, tiny_facts[:4], store=tmp_path)
    assert len(computed) == 5
    assert_same(resumed, tr.sever(tiny, tiny_facts[:4]))


def test_kills_at_random_moments_while_two_runs_share_a_store(tmp_path):
    script = Path(__file__).parents[1] / "benchmarks" / "kills.py"
    done = subprocess.run([sys.executable, script, "--kills", "6", "--facts", "8"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "equal to an unbroken run" in done.stdout


def test_an_interrupted_choice_of_facts_keeps_what_it_has_seen(tiny, tiny_facts, tmp_path, tried, monkeypatch):
    monkeypatch.setattr(tiny, "facts_at_once", 1)  # four facts are then tried at a time
    choose = partial(tr.known, tiny, tiny_facts, 8, keep_copies=True, store=tmp_path)

    def interrupt(name, done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        choose(progress=interrupt)
    assert len(tried) == 8
    assert choose() == tiny_facts[:8]
    assert len(tried) == 8  # even the verdicts that were in hand are kept


def test_a_tokenizer_that_splits_otherwise_gets_no_stored_results(tiny, tiny_facts, tmp_path):
    tr.sever(tiny, tiny_facts[0], store=tmp_path)
    other = copy.deepcopy(tiny.tokenizer)
    other.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(tr.TraceError, match="splits text differently"):
        tr.sever(tr.load(tiny.hf, tokenizer=other, name="tiny"), tiny_facts[0], store=tmp_path)
    assert tr.sever(tiny, tiny_facts[:2], store=tmp_path).sizes["prompt"] == 2


def test_joined_studies_of_one_model_keep_all_their_facts(tiny, tiny_facts, tmp_path):
    first, second = (
        tr.study(tiny, facts, 2, tmp_path, experiments=[tr.Lens()]).results for facts in (tiny_facts, tiny_facts[2:])
    )
    assert (first | second)["lens"].sizes["prompt"] == 4


def test_a_sound_file_is_not_set_aside_when_the_system_fails(tiny, tiny_facts, tmp_path, monkeypatch):
    def exhausted(*args):
        raise OSError(errno.EMFILE, "Too many open files")

    tr.sever(tiny, tiny_facts[0], store=tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    monkeypatch.setattr(netCDF4, "Dataset", exhausted)
    with pytest.raises(tr.TraceError, match="Too many open files"):
        tr.sever(tiny, tiny_facts[0], store=tmp_path / "new")
    assert not list(tmp_path.rglob("*.damaged"))
