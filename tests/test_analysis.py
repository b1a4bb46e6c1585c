"""Analysis on datasets whose answers can be worked out by hand."""

import json
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.store.schema import assemble, join_models

DIMS = {
    "p_restored": ("module", "position", "layer"),
    "p_unsevered": ("layer",),
    **dict.fromkeys(("p_severed", "p_severed_alone"), ("module", "layer")),
    "top_tokens": ("module", "layer", "rank"),
    "top_tokens_clean": ("rank",),
}


def dataset(records, model="m", layers=2):
    """Each record is a fact's (n_tokens, subject_start, subject_end) and its variables."""
    rows = {}
    for index, ((length, start, end), variables) in enumerate(records):
        labels = dict.fromkeys(("text", "subject", "object", "relation", "source"), f"fact {index}")
        tokens = {"tokens": np.array(["t"] * length, dtype=object), "n_tokens": length}
        rows[f"{index:04}"] = labels | tokens | {"subject_start": start, "subject_end": end} | variables
    return assemble(
        rows,
        DIMS,
        {"model": model, "n_layers": layers, "metadata": "{}"},
        {},
        {"module": ["hidden", "attn", "mlp"] if "p_restored" in variables else ["attn", "mlp"]},
    )


def restored(shape, by_position, by_layer=(1, 1)):
    effect = np.multiply.outer(np.ones(3), np.outer(by_position, by_layer))
    return shape, {"p_clean": 0.9, "p_corrupted": 0.1, "p_restored": 0.1 + effect}


def test_aie_averages_within_a_fact_and_then_over_facts():
    results = dataset([restored((9, 1, 5), [0, 1, 2, 4, 5, 6, 7, 9, 10]), restored((2, 0, 1), [20, 30])])
    found = tr.analysis.aie(results).sel(model="m", module="mlp", layer=1)
    np.testing.assert_allclose(found.aie, [0, (1 + 20) / 2, 3, (5 + 20) / 2, (6 + 30) / 2, 8, (10 + 30) / 2], atol=1e-9)
    assert tr.analysis.aie(results.isel(model=0, prompt=1)).aie.sel(module="mlp", layer=1, role="last") == 30
    assert found.n_facts.values.tolist() == [1, 2, 1, 2, 2, 1, 2]


def test_a_prompt_that_ends_with_its_subject_has_no_subsequent_token():
    found = tr.analysis.aie(dataset([restored((2, 1, 2), [0, 3])])).aie.sel(model="m", module="mlp", layer=0)
    np.testing.assert_allclose(found, [0, 3, np.nan, 3, np.nan, np.nan, 3], atol=1e-9)


def test_a_run_of_the_last_subject_token_fills_no_other_role():
    found = tr.analysis.aie(dataset([restored((2, 0, 1), [3, np.nan])])).aie.sel(model="m", module="mlp", layer=0)
    assert found.dropna("role").role.values.tolist() == ["subject_last"]


def test_the_interval_is_that_of_a_mean_and_ignores_order():
    values = np.random.default_rng(0).normal(size=400)
    results = dataset([restored((1, 0, 1), [value]) for value in values])
    found = tr.analysis.aie(results)
    cell = found.sel(model="m", module="mlp", layer=0, role="last")
    assert cell.low < values.mean() < cell.high
    assert float(cell.high - cell.low) == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    xr.testing.assert_allclose(tr.analysis.aie(results.isel(prompt=slice(None, None, -1))), found)


def test_models_of_different_depth_and_facts_are_analysed_apart():
    shallow = dataset([restored((2, 0, 1), [1, 2])], "shallow")
    deep = dataset([restored((3, 0, 2), [5, 6, 7], [1, 3, 1])] * 2, "deep", 3)
    together = join_models([shallow, deep])
    found = tr.analysis.aie(together).aie.sel(module="mlp", role="subject_last")
    np.testing.assert_allclose(found, [[1, 1, np.nan], [6, 18, 6]])
    np.testing.assert_allclose(
        tr.analysis.aie(together.sel(model="deep", module="mlp")).aie.sel(role="last"), [7, 21, 7]
    )
    assert tr.analysis.gini(together).peak_layer.sel(module="mlp").values.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("profile", "minmax", "positive", "peak"),
    [
        ([1, 1, 1, 1.01], 0.75, 0.00187, 3),
        ([2, 2, 2], 0, 0, 1),
        ([0, 0, 0], 0, 0, 1),
        ([-1, 0, 3, np.nan], 8 / 15, 2 / 3, 2),
        ([0, 5, 5, 5, 0], 0.4, 0.4, 2),
    ],
)
def test_gini(profile, minmax, positive, peak):
    found = tr.analysis.gini(xr.DataArray(profile, dims="layer"))
    np.testing.assert_allclose(found.gini.sel(scaling=["minmax", "positive"]), [minmax, positive], atol=1e-5)
    assert found.peak_layer == peak


@given(st.lists(st.integers(0, 100), min_size=2, max_size=30).filter(any))
def test_gini_is_twice_the_area_above_the_lorenz_curve(profile):
    shares = np.concatenate([[0], np.cumsum(sorted(profile)) / sum(profile)])
    found = tr.analysis.gini(xr.DataArray(profile, dims="layer")).gini.sel(scaling="positive")
    assert float(found) == pytest.approx(1 - 2 * np.trapezoid(shares, dx=1 / len(profile)), abs=1e-9)


def test_drop_rate_is_read_at_each_modules_peak():
    shape, variables = restored((1, 0, 1), [1], [0, 0, 0])
    variables["p_restored"][1, 0, 2] = variables["p_restored"][2, 0, 0] = 0.5
    severing = {
        "p_clean": 0.9,
        "p_corrupted": 0.1,
        "p_unsevered": np.array([0.5, 0.3, 0.9]),
        "p_severed": np.array([[0, 0, 0.7], [0.2, 0, 0]]),
        "p_severed_alone": np.array([[np.nan, 0, 0.35], [np.nan, 0, 0]]),
    }
    found = tr.analysis.drop_rate(dataset([(shape, variables)] * 2), dataset([(shape, severing)] * 2)).sel(model="m")
    assert found.peak_layer.values.tolist() == [2, 0]
    np.testing.assert_allclose(found.drop_rate, [[25, -25], [75, np.nan]])
    np.testing.assert_allclose(found.low, found.drop_rate, rtol=1e-6)


def test_a_partial_severing_has_no_drop_rate_for_all_layers(tiny, tiny_facts):
    restoration = tr.restore(tiny, tiny_facts[:2], positions="subject_last")
    found = tr.analysis.drop_rate(restoration, tr.sever(tiny, tiny_facts[:2], layers=np.arange(2)))
    assert found.drop_rate.sel(severed="all_layers").isnull().all()
    with pytest.raises(tr.TraceError, match="every layer"):
        tr.analysis.gini(restoration.sel(layer=1))


@pytest.fixture
def knockout(tmp_path):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text(json.dumps({"title": "Ann", "text": "She didn't buy the bicycle in Москва, but ཀཁག and cinema."}))
    blocked = [" the", "ab", " 1984", " bike", " noodles", " Bicycle", " москва", "ᚠᚢᚦ"]
    top = {
        "top_tokens": np.tile(np.array(blocked, dtype=object), (2, 2, 1)),
        "top_tokens_clean": np.array([" cinema", " movie"] + [","] * 6, dtype=object),
    }
    return dataset([((1, 0, 1), top | {"subject": subject}) for subject in ("Ann", "Ann", "Bob")]), corpus


def test_objects_rate(knockout):
    # Of five words, "bike" is like a candidate (0.92) and two are candidates. Runes are no more like Tibetan for
    # both being unknown to the encoder.
    found = tr.analysis.objects_rate(*knockout).sel(model="m")
    np.testing.assert_allclose(found.objects_rate, 60)
    np.testing.assert_allclose(found.exact_rate, 40)
    assert (found.objects_rate_clean, found.n_subjects, found.n_missing) == (50, 1, 1)
    assert tr.analysis.objects_rate(*knockout, threshold=0.65).objects_rate_clean == 100  # movie and cinema: 0.68
    np.testing.assert_allclose(tr.analysis.objects_rate(*knockout, k=2).objects_rate, 50)
    np.testing.assert_allclose(tr.analysis.objects_rate(knockout[0].isel(prompt=0), knockout[1]).objects_rate, 60)


def test_a_subject_without_paragraphs_is_missing_and_not_zero(knockout):
    results, corpus = knockout
    found = tr.analysis.objects_rate(results.isel(prompt=[2]), corpus)
    assert found.objects_rate.isnull().all()
    assert found.n_missing == 1
    with pytest.raises(tr.TraceError, match="--corpus"):
        tr.analysis.objects_rate(results)


def test_a_state_that_promotes_no_word_counts_as_zero(knockout):
    results, corpus = knockout
    results.top_tokens[0, 0, 0, 0] = ","
    found = tr.analysis.objects_rate(results, corpus).sel(model="m", module="attn")
    np.testing.assert_allclose(found.objects_rate, [30, 60])
    with pytest.raises(tr.TraceError, match="pass the knockout"):
        tr.analysis.objects_rate(tr.analysis.fact_rates(results, corpus), k=2)


def test_reading_and_analysing_a_store_loads_no_torch(tiny, tiny_facts, tmp_path):
    tr.restore(tiny, tiny_facts[:2], store=tmp_path)
    results = f"tr.open_store({str(tmp_path)!r})['restoration']"
    script = f"import sys, trace_remote as tr; tr.analysis.gini({results}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "xarray" in modules
    assert not {"torch", "nnsight"} & set(modules)
