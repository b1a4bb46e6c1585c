"""A study that is given a precision or a time. The clock is a made-up one, which moves with the work that is done."""

import itertools
import logging
from types import SimpleNamespace

import pytest
import xarray as xr

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.runs.runner import Runner

WORDS = ["red", "old", "far", "big", "new", "wet", "low", "hot", "dry", "shy", "raw", "odd"]
FACTS = [tr.Fact("{} is", f"{first} {second}", "a") for first, second in itertools.product(WORDS, WORDS)]
EXPERIMENTS = [tr.Restoration("subject_last"), tr.Controls()]
SECONDS = {"controls": 1, "restoration": 2, "selection": 0}


def study(model, store, facts=FACTS, **options):
    return tr.study(model, facts, store=store, **{"experiments": EXPERIMENTS, "keep_unknown": True} | options)


@pytest.fixture(scope="module")
def margin_of_30(tiny, tmp_path_factory):
    return tr.analysis.margin_of_error(study(tiny, tmp_path_factory.mktemp("pilot"), n=30, samples=1).results).item()


@pytest.fixture
def clock(monkeypatch):
    """It also lists what is measured."""
    clock, measure = SimpleNamespace(now=0, measured=[]), Runner.measure

    def timed(runner, facts):
        clock.now += SECONDS[runner.experiment.name] * len(facts) * runner.settings.get("samples", 1)
        clock.measured += [runner.experiment.name] * len(facts) * (runner.experiment.name != "selection")
        return measure(runner, facts)

    monkeypatch.setattr(Runner, "measure", timed)
    for module in ("study", "pacing"):
        monkeypatch.setattr(f"trace_remote.api.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_precision_is_reached_with_one_sample_and_no_fact_twice(tiny, margin_of_30, clock, tmp_path):
    done = study(tiny, tmp_path, precision=0.8 * margin_of_30)
    count = len(done.facts)
    assert 30 < count < len(FACTS) and done.facts == FACTS[:count]
    assert tr.analysis.margin_of_error(done.results) <= 0.8 * margin_of_30
    assert sorted(clock.measured) == ["controls"] * count + ["restoration"] * count
    assert set(clock.measured[:30]) == {"controls"}
    expected = tr.run(tiny, tr.Controls(tr.Noise(samples=1)), done.facts).sortby("prompt")
    xr.testing.assert_allclose(done.results["controls"].p_stage.compute(), expected.p_stage, rtol=1e-4, atol=0)
    clock.measured.clear()
    assert (study(tiny, tmp_path, precision=0.8 * margin_of_30).facts, clock.measured) == (done.facts, [])


def test_few_facts_get_more_samples_and_a_warning(tiny, margin_of_30, tmp_path, caplog):
    done = study(tiny, tmp_path, FACTS[:12], precision=margin_of_30 / 100)
    assert (len(done.facts), done.results["controls"].samples) == (12, 4)
    assert "the facts ran out" in caplog.text
    assert len(tr.open_store(tmp_path).runs) == 3  # the pilot left no rival run


def test_a_time_is_kept_and_used_and_the_controls_come_first(tiny, clock, tmp_path):
    done = study(tiny, tmp_path, minutes=1)
    assert 57 <= clock.now <= 60
    assert set(clock.measured[:25]) == {"controls"} and "restoration" in clock.measured
    assert done.results["controls"].sizes["prompt"] == len(done.facts) > done.results["restoration"].sizes["prompt"]
    assert done.results["controls"].samples == 1


def test_time_to_spare_goes_into_samples(tiny, clock, tmp_path, monkeypatch):
    monkeypatch.setitem(SECONDS, "restoration", 0.5)
    done = study(tiny, tmp_path, n=5, minutes=1.5)
    assert 3 <= done.results["restoration"].samples < 10 and done.results["restoration"].sizes["prompt"] == 5
    assert clock.now <= 90


def test_no_time_at_all_still_gives_a_result(tiny, clock, tmp_path):
    assert list(study(tiny, tmp_path, minutes=1e-6).results) == ["selection", "controls"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "bfloat16"}, "number above 0"),
        ({"minutes": 0}, "number above 0"),
        ({"minutes": 1, "shard": tr.Shard(0, 2)}, "Shards"),
        ({"precision": 1, "experiments": [tr.Knockout()]}, "mean effects"),
    ],
)
def test_a_goal_that_makes_no_sense_is_refused(tiny, tmp_path, options, cause):
    with pytest.raises(tr.TraceError, match=cause):
        study(tiny, tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("-n 2", {"window": "fifth", "samples": 10, "shared": False}),
        ("-n 2 --paper", {"window": 10, "samples": 10, "shared": True, "bos": False}),
        ("-n 2 --paper --samples 2", {"window": 10, "samples": 2, "shared": False}),
        ("--precision 50", {"window": "fifth", "samples": 1}),
        ("-n 2 --minutes 60 --samples 3", {"samples": 3}),
    ],
)
@pytest.mark.quick
def test_the_commands_protocols(tiny_folder, tmp_path, monkeypatch, caplog, options, settings):
    monkeypatch.setattr("trace_remote.cli.commands._write_report", lambda *args: None)
    caplog.set_level(logging.INFO)
    common = ["--store", str(tmp_path), "--keep-unknown", "--positions", "subject_last"]
    assert main(["study", str(tiny_folder), *common, *options.split()]) == 0
    (run,) = (run for run in tr.open_store(tmp_path).runs if run.experiment == "restoration")
    assert {name: run.settings[name] for name in settings} == settings
    assert len(run.fact_ids()) == (2 if "-n" in options else 30)
