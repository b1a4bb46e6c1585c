"""Each fact counts once in an average, and none drops out of it unseen."""

import re
from dataclasses import replace

import families
import numpy as np
import pytest
import xarray as xr

import trace_remote as tr

NOISE = tr.Noise(std=1, samples=1)
EXPERIMENTS = [tr.Restoration("subject_last", 1, NOISE), tr.Severing(NOISE), tr.Knockout(span=1, top=20)]


def under(relation, facts):
    return [replace(fact, relation=relation, source="builtin") for fact in facts]


@pytest.fixture(scope="module")
def renamed(tiny, tiny_facts, tmp_path_factory):
    """Six facts under two names of their relation; and by another model, under the second only."""
    store = tmp_path_factory.mktemp("renamed")
    other = tr.load(families.build("llama", seed=1), tokenizer=tiny.tokenizer, name="other")
    for model, relation in ((tiny, "a"), (tiny, "b"), (other, "b")):
        for experiment in EXPERIMENTS:
            tr.run(model, experiment, under(relation, tiny_facts[:6]), store=store)
    return tr.open_store(store)


def test_a_renamed_relation_counts_once(renamed, tmp_path):
    assert renamed["restoration"].sizes["prompt"] == 12
    assert tr.analysis.aie(renamed).n_facts.max("role").values.tolist() == [6, 6]
    for values in (
        tr.analysis.effects(renamed).total,
        tr.analysis.role_effects(renamed).sel(module="mlp", role="subject_last", layer=0),
        tr.analysis.fact_rates(renamed).objects_rate_clean,
    ):
        assert values.count("prompt").values.tolist() == [6, 6]
    alone = renamed["severing"].sel(model="tiny")
    assert tr.analysis.weakly_corrupted(alone).sizes["prompt"] == 6
    xr.testing.assert_allclose(
        tr.analysis.severed_aie(alone), tr.analysis.severed_aie(alone.isel(prompt=(alone.relation == "a").values))
    )
    effects = tr.analysis.early_effects(renamed)
    assert effects.sizes["prompt"] == 6 and len(set(effects.relation.values)) == 1
    assert (tr.analysis.share_differences(effects).n_facts == 6).all()
    page = tr.report.write(renamed, tmp_path).read_text()
    assert len(re.findall(r"<td>4</td>\s*<td>6</td>", page)) == 2


def test_a_file_chooses_its_own_name_for_the_relation(renamed, tiny_facts):
    assert list(renamed.only(under("b", tiny_facts[:6]))["severing"].relation.values) == ["b"] * 6


def test_two_mentions_of_a_subject_are_two_facts(tiny):
    facts = [tr.Fact(prompt, "Peru", "Lima") for prompt in ("{} is Peru, in", "Peru is {}, in")]
    assert tr.analysis.aie(tr.run(tiny, EXPERIMENTS[0], [*facts, *under("a", facts)])).n_facts.max() == 2


def request(subject, **more):
    return tr.EditRequest("The capital of {} is", subject, "Rome", **more)


WHOLE = {"old": "Lima", "paraphrases": ["{} is ruled from"], "neighbours": ["Cusco looks to"]}


def test_a_request_counts_once_with_the_most_prompts(tiny):
    requests = [request("Peru", old="Lima"), request("Peru", **WHOLE), request("Peru", relation="a", old="Lima")]
    scores = tr.analysis.edit_scores(tr.evaluate(tiny, requests, generate=False))
    assert (scores.n_requests, scores.PS_n) == (1, 1)


@pytest.fixture
def perfect(tiny):
    """Two requests that succeed in everything, and one with no old object, paraphrase or neighbour."""
    found = tr.evaluate(tiny, [request("Peru", **WHOLE), request("Chile", **WHOLE), request("Cuba")], generate=False)
    found.nll_rewrite[0, :2] = found.nll_paraphrase[0, :2] = [0, 50]
    found.nll_neighbour[0, :2] = [50, 0]
    found.exact_rewrite[:] = found.exact_paraphrase[0, :2] = 1
    found.generated[:] = "a b c d e"
    return found


def test_a_request_that_lacks_a_prompt_is_no_miss_and_the_count_says_so(perfect):
    scores = tr.analysis.edit_scores(perfect)
    assert (scores.S, scores.ES_n, scores.exact_n, scores.n_requests, scores.n_overflowed) == (100, 2, 3, 3, 0)
    assert tr.report.edit_score_rows(scores)[1][2].endswith(" of 2")


@pytest.mark.parametrize("beside_unedited", [False, True])
def test_an_overflow_is_a_miss_in_every_score(perfect, beside_unedited):
    edited = perfect.copy(deep=True).assign_coords(model=["edited"])
    edited.nll_rewrite[0, 1] = edited.nll_paraphrase[0, 1] = edited.nll_neighbour[0, 1] = np.nan
    scores = tr.analysis.edit_scores(tr.join_models([perfect, edited]) if beside_unedited else edited).isel(model=-1)
    for name in ("S", "ES", "EM", "PS", "PM", "NS", "NM", "exact_paraphrase"):
        assert (scores[name].item(), scores[f"{name}_n"]) == (pytest.approx(50), 2), name
    assert scores.exact.item() == pytest.approx(200 / 3)
    assert scores.GE.item() == pytest.approx(tr.analysis.edit_scores(perfect).GE.item() * 2 / 3)
    assert (scores.n_overflowed, scores.worst_damage) == (1, np.inf)
    assert tr.report.edit_score_rows(scores)[0][-1] == "Overflowed"


def test_an_overflow_on_a_neighbour_alone_is_a_miss(perfect):
    edited = perfect.copy(deep=True).assign_coords(model=["edited"])
    edited.nll_neighbour[0, 1] = np.nan
    scores = tr.analysis.edit_scores(tr.join_models([perfect, edited]))
    assert (scores.ES.values.tolist(), scores.NS.values.tolist()) == ([100, 100], [100, 50])


def test_an_edge_counts_only_the_facts_that_have_it(tiny):
    edges = tr.knockout_edges(tiny, [tr.Fact("{} is", "Peru", "big"), tr.Fact("The land of {} is", "Peru", "big")])
    assert tr.analysis.edge_effects(edges).n_facts.values.tolist() == [[2, 1, 2]]
