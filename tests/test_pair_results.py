"""Pairs' results are stored, resumed, averaged and reported as the manual says."""

import shlex

import numpy as np
import pytest
import xarray as xr

import trace_remote as tr
from trace_remote.cli import main

PAIRS = [
    tr.Pair("The X is in", "The Z is in", "is", "of", labels={"name": "X"}),
    tr.Pair("X is in the", "Z is in the", "in", "of", labels={"name": "X"}),
    tr.Pair("In the X, of the", "In the Z, of the", "is", "of", labels={"name": "X"}),
]


@pytest.fixture(scope="module")
def blocks(tiny):
    return {direction: tr.patch_pairs(tiny, PAIRS, direction=direction) for direction in ("denoise", "noise")}


def test_a_run_resumes_and_estimates_are_stored_apart(tiny, blocks, tmp_path, monkeypatch):
    tr.patch_pairs(tiny, PAIRS[1], store=tmp_path)
    counts = []
    resumed = tr.patch_pairs(tiny, PAIRS, store=tmp_path, progress=lambda name, done, total: counts.append(done))
    assert counts[0] == 1
    xr.testing.assert_allclose(resumed, blocks["denoise"], atol=1e-5)
    calls = [(tr.screen, {"top": 2}), (tr.patch_paths, {}), (tr.activations, {"site": "key", "layers": [2]})]
    first = [function(tiny, PAIRS, store=tmp_path, **options) for function, options in calls]
    monkeypatch.setattr(tiny, "_compute", None)
    for expected, (function, options) in zip(first, calls, strict=True):
        xr.testing.assert_equal(function(tiny, PAIRS, store=tmp_path, **options), expected)
    store = tr.open_store(tr.open_store(tmp_path).export(tmp_path / "all.nc"))
    assert "estimated_effect" not in store["pair_chosen_heads"]
    assert not [name for name in store["pair_head_estimates"] if name.startswith("score")]
    assert store.only(PAIRS[:2])["pair_paths"].sizes["prompt"] == 2


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_effects_are_ratios_of_means_by_role(blocks, direction):
    results = blocks[direction].isel(model=0).sel(score="logit_difference")
    effects = tr.analysis.pair_effects(blocks[direction]).isel(model=0)
    assert effects.token.values.tolist() == ["start", "name", "after name", "last"]
    assert effects.effect.sel(module="hidden", token="last", layer=3) == pytest.approx(1, abs=1e-4)
    cells = results.score_patched.sel(module="mlp", layer=1).values
    own = np.array([row[roles == "after name"].mean() for row, roles in zip(cells, results.roles.values, strict=True)])
    change = own - results.score_corrupted if direction == "denoise" else results.score_clean - own
    expected = float(change.mean() / (results.score_clean - results.score_corrupted).mean())
    assert effects.effect.sel(module="mlp", token="after name", layer=1) == pytest.approx(expected, rel=1e-4)
    assert effects.n_pairs.sel(module="mlp", layer=1).values.tolist() == [2, 3, 3, 3]


def test_pairs_that_share_a_clean_prompt_all_count_but_do_not_narrow_the_interval(tiny):
    variants = [tr.Pair(pair.clean, pair.corrupted, "city", foil) for pair in PAIRS for foil in ("of", "is", "in")]
    results = tr.patch_pairs(tiny, variants, positions="last")
    found = tr.analysis.pair_scores(results).isel(model=0).sel(run="clean")
    assert found.n_pairs == 9
    np.testing.assert_allclose(found["mean"], results.score_clean.mean("prompt")[0], rtol=1e-5, atol=1e-6)
    once = tr.analysis.pair_scores(results.isel(prompt=[0, 3, 6])).isel(model=0).sel(run="clean")
    for end in ("low", "high"):  # the answer's log-probability does not depend on the foil
        assert found[end].sel(score="log_probability") == pytest.approx(
            float(once[end].sel(score="log_probability")), rel=1e-3
        )


def test_heads_that_share_a_key_are_ranked_once(tiny):
    both = tr.patch_pairs(tiny, PAIRS[0], sites=["blocks", "heads"], parts="key")
    with pytest.raises(tr.TraceError, match=r"sel\(part=\[...\]\)"):
        tr.analysis.strongest_sites(both.sel(part="key"), sites="heads")
    ranked = tr.analysis.strongest_sites(both, sites="heads", top=100)
    assert sorted(ranked.site) == [f"{layer}.{heads} key" for layer in range(4) for heads in ("0–1", "2–3")]
    assert abs(ranked.effect).is_monotonic_decreasing


def test_the_command_reports_every_run_and_how_to_repeat_it(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text("clean,corrupted,answer,foil\n<b>X is,<b>Z is,city,of\n")
    opening = ["pairs", str(tiny_folder), "--pairs", "pairs.csv"]
    assert main([*opening, "--screen", "--paths-to", "logits"]) == 1
    assert "does not go with" in capsys.readouterr().err
    assert main([*opening, "--paths-to", "2.1", "--part", "value", "--positions", "-2", "last"]) == 0
    assert main([*opening, "--screen", "--top", "2"]) == 0
    page = (tmp_path / "store/pairs-report/index.html").read_text()
    assert "&lt;b&gt;X is" in page
    assert "<b>X" not in page
    assert "not measurements" in page
    assert "one clean prompt" in capsys.readouterr().out
    commands = [part.partition("</pre>")[0] for part in page.split("<pre>")[1:]]
    runs = {run.id for run in tr.open_store("store").runs}
    assert len(commands) == len(runs) == 3
    monkeypatch.setattr("trace_remote.cli.commands._write_report", lambda *args: None)
    for command in commands:
        assert main([*shlex.split(command)[1:], "--store", "again"]) == 0
    assert runs <= {run.id for run in tr.open_store("again").runs}
