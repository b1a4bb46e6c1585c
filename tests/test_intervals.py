"""Intervals: their coverage by simulation, and their agreement with textbook intervals where there are any."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import trace_remote as tr
from trace_remote.analysis import margins
from trace_remote.analysis.intervals import summarise, summarise_ratio, summarise_ratio_difference

TOO_RARE = {"Effect: in 1 fact of 4": 20, "Effect: in 1 fact of 10": 50, "Effect: in 1 fact of 50": None}
"""A sample must hold the effect to tell of it. These populations need so many facts, or more than 100."""


def facts(values, start=0):
    return xr.DataArray(np.asarray(values, dtype=float), {"prompt": start + np.arange(len(values))})


def test_intervals_cover_nine_times_in_ten_from_ten_facts():
    cases = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "coverage.py"))["made_up"]()
    for name, case in cases.items():
        for count in filter(None, [TOO_RARE[name]] if name in TOO_RARE else [10, 40]):
            covered, widths = case.trials(count, 400)
            assert covered >= 0.9, (name, count)
            assert (widths > 0).all(), (name, count)


@pytest.mark.parametrize(("shape", "most"), [(1000, 1.03), (0.5, 1.15)])
def test_a_hundred_facts_give_little_more_than_students_width(shape, most):
    values = np.random.default_rng(0).gamma(shape, size=(500, 100))
    found = margins.mean(values)
    widths = (found.high - found.low) / (2 * stats.t.ppf(0.975, 99) * stats.sem(values, axis=1))
    assert 1 <= np.median(widths) < most


@pytest.mark.parametrize(("wins", "count"), [(0, 10), (3, 10), (10, 10), (99, 100), (100, 100)])
def test_wins_and_losses_get_the_exact_binomial_interval(wins, count):
    found = summarise(facts(100 * (np.arange(count) < wins)), "ES", bounds=(0, 100), is_score=True, level=0.9)
    exact = stats.binomtest(wins, count).proportion_ci(0.9)
    np.testing.assert_allclose([found.low, found.high], 100 * np.array(exact), atol=1e-9)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from([0, 0.001, 30, 100]), min_size=2, max_size=12), st.booleans())
def test_an_interval_has_width_keeps_its_bounds_and_ignores_order_and_gaps(values, is_score):
    found = summarise(facts(values), "mean", bounds=(0, 100), is_score=is_score)
    assert 0 <= found.low <= found["mean"] <= found.high <= 100 and found.low < found.high
    other = summarise(facts([np.nan, *values[::-1]]), "mean", bounds=(0, 100), is_score=is_score)
    xr.testing.assert_allclose(other, found)


def test_what_is_always_0_has_the_width_of_rounding_and_one_fact_has_no_interval():
    found = summarise(facts([0] * 10), "aie")
    assert -1e-6 < found.low < 0 < found.high < 1e-6
    one = facts([1, np.nan])
    for found in (
        summarise(one, "x"),
        summarise_ratio(one, one, "x"),
        summarise(one, "x", bounds=(0, 1), is_score=True),
    ):
        assert found.x == 1 and found.low.isnull() and found.high.isnull()


def test_a_ratio_over_a_constant_is_a_mean_and_one_over_noise_is_open():
    random = np.random.default_rng(0)
    top = random.normal(size=200)
    found = summarise_ratio(facts([*top, 1000]), facts([*[-2] * 200, np.nan]), "x")
    xr.testing.assert_allclose(found, summarise(facts(top / -2), "x"), atol=1e-3)
    for bottom in (random.normal(size=200), np.zeros(200)):
        found = summarise_ratio(facts(top), facts(bottom), "x")
        assert (found.low, found.high) == (-np.inf, np.inf)


@pytest.mark.parametrize("shared", [0, 250, 500])
def test_a_difference_is_as_wide_as_its_shared_facts_leave_it(shared):
    random, start = np.random.default_rng(0), 500 - shared
    common = random.normal(size=1000)
    first, second = (facts(common[at : at + 500] + random.normal(0, 0.3, 500), at) for at in (0, start))
    found = summarise_ratio_difference((first, 1 + 0 * first), (second, 1 + 0 * second), "x")
    assert (found.n_first, found.n_second, found.n_shared) == (500, 500, shared)
    assert float(found.x) == pytest.approx(float(first.mean() - second.mean()))
    error = np.sqrt(2 * (500 * 1.09 - shared)) / 500
    assert float(found.high - found.low) == pytest.approx(2 * 1.96 * error, rel=0.1)


def effects(attn, mlp, start=0, model="m"):
    both = xr.concat([facts(attn, start), facts(mlp, start)], "module").assign_coords(module=["attn", "mlp"])
    return both.expand_dims(model=[model], experiment=["restoration"])


def test_a_share_that_is_held_at_0_has_width():
    noise = np.random.default_rng(0).normal(0, 0.2, (2, 30))
    found = tr.analysis.recall_shares(effects(noise[0] - 2, noise[1] + 1)).squeeze()
    assert found.attn_share == pytest.approx(0, abs=1e-9) and found.low == 0 and 1 < found.high < 20
    found = tr.analysis.recall_shares(effects(noise[0] - 2, noise[1] - 1)).squeeze()
    assert found.attn_share.isnull() and (found.low, found.high, found.finding) == (0, 100, "unclear")


@pytest.mark.parametrize(
    ("count", "shared", "paired"), [(50, 0, False), (50, 19, False), (50, 20, True), (10, 4, False), (10, 5, True)]
)
def test_models_are_paired_if_they_share_enough_facts(count, shared, paired):
    little, much = np.random.default_rng(0).normal([[1], [3]], 0.2, (2, count))
    both = xr.concat([effects(little, much), effects(much, little, count - shared, "n")], "model", join="outer")
    found = tr.analysis.share_differences(both).squeeze()
    assert (found.paired, found.n_facts, found.finding) == (paired, shared if paired else count, "less")
    assert float(found.difference) == pytest.approx(-50, abs=5)
