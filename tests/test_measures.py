"""Other scores, swapped subjects and the noising direction get the right numbers, counts, units and titles."""

import json
import re

import numpy as np
import pytest
from matplotlib.text import Text

import trace_remote as tr
from trace_remote.cli import views

POOL = [
    tr.Fact("The capital of {} is", subject, answer, "capital")
    for subject, answer in {"Zq": "Lima", "Xq": "the", "Xz": "Lima", "Xqzzq": "the"}.items()
]
"""The last subject is longer than the others, so none can be swapped in for it."""
CHOICES = {"corruption": tr.Swap(POOL, samples=2), "score": tr.LogitDifference(POOL), "direction": "noise"}
NOISE = tr.Noise(std=1, samples=1)


@pytest.fixture(scope="module")
def store(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    tr.restore(tiny, POOL, window=1, store=folder, **CHOICES)
    for experiment in (tr.sever, tr.restore_heads):
        experiment(tiny, POOL, store=folder, **CHOICES)
    return tr.open_store(folder)


def words(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text)).replace("\n", " ")


def test_a_noising_effect_is_clean_less_patched_over_the_facts_that_have_one(store):
    restoration, severing, heads = (store[name] for name in ("restoration", "severing", "head_restoration"))
    held = restoration.score_held.isel(position=restoration.subject_end.astype(int).compute() - 1)
    aie = tr.analysis.aie(store).sel(role="subject_last")
    found = tr.analysis.severed_aie(store), tr.analysis.head_effects(store)
    np.testing.assert_allclose(aie.aie, (restoration.score_clean - held).mean("prompt"), atol=1e-6)
    np.testing.assert_allclose(
        found[0].aie.sel(severed=["attn", "mlp"]),
        (severing.score_clean - severing.score_severed).mean("prompt"),
        atol=1e-6,
    )
    np.testing.assert_allclose(found[1].effect, (heads.score_clean - heads.score_head_held).mean("prompt"), atol=1e-6)
    assert [summary.n_facts.item() for summary in (aie, *found)] == [3, 3, 3]
    assert (tr.analysis.recall_shares(store).n_facts == 3).all()
    lost = severing.score_severed_alone - severing.score_unsevered.shift(layer=1)
    early = tr.analysis.early_effects(store).sel(experiment="severing", prompt=severing.prompt.values)
    np.testing.assert_allclose(early, lost.sel(layer=1), atol=1e-6)


def test_the_drop_rate_of_noising_is_a_share_of_the_fall(store):
    severing = store["severing"].copy(deep=True).compute()
    severing.score_unsevered[:] = (severing.score_clean - 4).expand_dims("layer", -1)
    severing.score_severed[:] = (severing.score_clean - 1).expand_dims(["module", "layer"], [2, 3])
    rates = tr.analysis.drop_rate(store["restoration"], severing)
    np.testing.assert_allclose(rates.drop_rate.sel(severed="all_layers"), 75, atol=1e-3)


@pytest.mark.parametrize("name", ["restoration_maps", "restoration_grid", "severing_bars", "severing_grid", "head_map"])
def test_a_figure_names_its_measure(store, name):
    shown = words(getattr(tr.report, name)(store))
    assert "Fall in logit difference (nats)" in shown and "subjects swapped" in shown
    assert not re.search(r"points|[Rr]estor|p\(object\)", shown)


@pytest.mark.parametrize("name", ["gini_bars", "drop_rate_table", "share_intervals", "total_effects"])
def test_a_figure_without_units_names_its_measure_too(store, name):
    assert "logit difference" in words(getattr(tr.report, name)(store))


def test_nats_are_not_multiplied_by_a_hundred(store):
    aie = tr.analysis.aie(store)
    drawn = tr.report.restoration_maps(aie).axes[0].images[0].get_array()
    np.testing.assert_allclose(drawn.max(), aie.aie.sel(module="hidden").max())


def test_the_page_and_the_terminal_name_the_measure(store, tmp_path, capsys):
    page = tr.report.write(store, tmp_path)
    text = page.read_text()
    assert "The restoration measures logit difference, corrupting states, under a swapped subject." in page.sentences
    assert "lowers the score,\nlogit difference, in nats" in text and "percentage points" not in text
    assert "or of a rival object: 3" in text and re.search(r"<td>4</td>\s*<td>3</td>", text)
    traces = json.loads(re.search(r'id="traces">(.*?)</script>', text)[1], parse_constant=pytest.fail)
    assert (traces["unit"], traces["sign"], len(traces["models"][0]["facts"])) == ("nats", -1, 3)
    views.show_trace(store["restoration"].sel(prompt=[POOL[0].id]))
    assert "fall in logit difference (nats)" in capsys.readouterr().out


def test_weak_corruption_is_told_only_by_probabilities(tiny, store):
    with pytest.raises(tr.TraceError, match="logit difference does not tell"):
        tr.analysis.weakly_corrupted(store)
    results = tr.sever(tiny, POOL[:2], noise=NOISE, score="log_probability")
    results["score_corrupted"] = results.score_clean + np.log([0.8, 0.7])
    assert tr.analysis.weakly_corrupted(results).values.tolist() == [[True, False]]


def test_a_model_with_no_measured_fact_is_left_out_aloud(tiny, store, tmp_path):
    nothing = store.only(POOL[3:])
    assert tr.analysis.aie(nothing).n_facts.max() == 0
    assert tr.analysis.drop_rate(nothing).drop_rate.isnull().all()
    for draw in (tr.report.restoration_maps, tr.report.head_map, tr.report.fact_maps):
        with pytest.raises(tr.TraceError, match=r"no fact here|no other subject"):
            draw(nothing)
    assert "The severing of tiny is left out" in tr.report.write(nothing, tmp_path).read_text()


@pytest.mark.parametrize("choice", CHOICES)
def test_results_that_were_measured_differently_are_never_mixed(tiny, choice):
    plain = tr.restore(tiny, POOL[:2], positions="subject_last", window=1)
    other = tr.restore(tiny, POOL[:2], positions="subject_last", window=1, **{choice: CHOICES[choice]})
    both = tr.join_models([plain, other.assign_coords(model=["other"])])
    for analyse in (tr.analysis.aie, tr.analysis.effects, tr.analysis.early_effects, tr.report.total_effects):
        with pytest.raises(tr.TraceError, match=f"differ in their {choice}"):
            analyse(both)
    np.testing.assert_allclose(tr.analysis.aie(both.sel(model=["other"])).aie, tr.analysis.aie(other).aie)
    severing = tr.sever(tiny, POOL[:2], noise=NOISE)
    with pytest.raises(tr.TraceError, match="same score, corruption and direction"):
        tr.analysis.drop_rate(other, severing)
    assert "measured in different ways" in " ".join(tr.analysis.verdicts({"restoration": other, "severing": severing}))
