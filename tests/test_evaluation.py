"""Scoring edits, and consistency across paraphrases."""

import json
import math
from dataclasses import replace
from pathlib import Path

import families
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.analysis.consistency import answer_in
from trace_remote.cli import main
from trace_remote.editing import evaluation
from trace_remote.engine.text.generation import sample_texts
from trace_remote.engine.text.scoring import score_texts

REQUESTS = tr.read_edits("builtin")
EDITOR = {"layer": 1, "strength": 4, "tokens": 200, "check": False}


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(evaluation, "TEXT_TOKENS", 30)


def test_scores_equal_the_authors(shared, trained):
    reference = json.loads((shared / "reference" / "counterfact_nll.json").read_text())
    records = {record["case_id"]: record for record in json.loads((shared / "data" / "counterfact.json").read_bytes())}
    requests = tr.read_edits([records[record["case_id"]] for record in reference["records"]])
    found = tr.evaluate(trained(reference["model"]), requests, generate=False).isel(model=0)
    for index, expected in enumerate(reference["records"]):
        for ours, theirs in (("rewrite", "rewrite"), ("paraphrase", "paraphrase"), ("neighbour", "neighborhood")):
            np.testing.assert_allclose(found[f"nll_{ours}"][index].values.reshape(-1, 2), expected[theirs], atol=1e-3)


tokens = st.lists(st.integers(0, 3), min_size=1, max_size=6)


@settings(max_examples=25)
@given(texts=st.lists(st.tuples(tokens, tokens), min_size=1, max_size=8), size=st.integers(1, 40))
def test_any_texts_in_passes_of_any_size(tiny, texts, size):
    budget = tiny.budget() | {"block": size, "head": size}
    for (start, scored), (log_p, top) in zip(texts, tiny.call(score_texts, tiny.layout, budget, texts), strict=True):
        expected = tiny.hf(torch.tensor([start + scored])).logits[0, len(start) - 1 : -1].log_softmax(1).detach()
        np.testing.assert_allclose(log_p, expected[range(len(scored)), scored], atol=1e-4)
        assert top == expected.argmax(1).tolist()


def test_samples_follow_the_top_five_and_not_their_batch(tiny):
    samples = [{"start": [5, 6], "length": 3, "seed": [seed]} for seed in range(600)]
    drawn = [ids[2] for ids in tiny.compute(sample_texts, samples, 5)]
    logits, top = tiny.hf(torch.tensor([[5, 6]])).logits[0, -1].detach().topk(5)
    np.testing.assert_allclose([drawn.count(token) / 600 for token in top.tolist()], logits.softmax(0), atol=0.06)
    alone, together = (tr.evaluate(tiny, requests).generated[0, -1] for requests in (REQUESTS[2:3], REQUESTS[:3]))
    assert list(alone.values) == list(together.values)
    assert alone.values[0].startswith(REQUESTS[2].generation_prompts[0])


def test_preference_and_exact_match_are_apart(trained):
    request = tr.EditRequest("The Prime Minister spoke in {},", "Auckland", "New York", old="Peru")
    found = tr.evaluate(trained(), request, generate=False)
    scores = tr.analysis.edit_scores(found)
    assert (scores.ES.item(), scores.exact.item(), found.greedy.item()) == (100, 0, "New Zealand")
    assert scores.PS.isnull().all() and scores.GE.isnull().all()


def test_scores_follow_their_definitions(tiny, tmp_path):
    requests = [replace(REQUESTS[0], neighbours=REQUESTS[0].neighbours[:2]), REQUESTS[1]]
    found = tr.evaluate(tiny, requests)
    win, loss = [0, math.log(2)], [math.log(4), 0]
    found.nll_rewrite[0] = [win, win]
    found.nll_paraphrase[0] = [[win, loss], [win, win]]
    found.nll_neighbour[0, 0, :2], found.nll_neighbour[0, 1] = [win, loss], [loss] * 5
    found.generated[0] = [["a b a b a.", ""], ["Apple pie", "Apple pie"]]
    (tmp_path / "c.txt").write_text("Apple pie\nOther words\n")
    scores = tr.analysis.edit_scores(found, tmp_path / "c.txt").isel(model=0)
    bigrams, trigrams = -0.8 * math.log2(0.4) - 0.2 * math.log2(0.2), 1.5
    expected = {"ES": 100, "EM": 50, "PS": 75, "PM": 18.75, "NS": 75, "NM": 43.75, "S": 900 / 11, "RS": 100}
    for name, value in (expected | {"GE": 50 * (bigrams + 2 * trigrams) / 3}).items():
        assert float(scores[name]) == pytest.approx(value, rel=1e-5), name
    assert 0 < scores.NS_low < 50 and 95 < scores.NS_high <= 100 and scores.S_low < scores.S < scores.S_high
    assert (scores.ES_low, scores.ES_high) == (pytest.approx(100 * 0.025**0.5), 100)  # two wins of two
    found.refused[0, 1] = 1
    scores = tr.analysis.edit_scores(found).isel(model=0)
    assert (scores.ES, scores.PS, scores.NS, scores.n_refused) == (50, 25, 75, 1)


def test_a_method_is_scored_in_turn_and_resumes(tiny, tmp_path, monkeypatch):
    made, making = [], evaluation.making
    monkeypatch.setattr(evaluation, "making", lambda *args: made.append(args[1]) or making(*args))

    def interrupt(name, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tr.evaluate(tiny, REQUESTS[:3], generate=False, store=tmp_path, method="rome", progress=interrupt, **EDITOR)
    found = tr.evaluate(tiny, REQUESTS[:3], generate=False, store=tmp_path, method="rome", **EDITOR)
    assert made == [[request] for request in REQUESTS[:3]]
    assert list(found.model.values) == ["tiny", "tiny + rome layer=1 strength=4 tokens=200 check=False"]
    alone = tr.evaluate(tiny, REQUESTS[2], generate=False, edit=tr.edit(tiny, REQUESTS[2], **EDITOR))
    np.testing.assert_allclose(found.nll_paraphrase[:, 2], alone.nll_paraphrase[:, 0], atol=1e-4)
    stored = tr.open_store(tmp_path)["evaluation"].sel(prompt=found.prompt, model=found.model)
    xr.testing.assert_equal(stored.compute(), found)


def test_results_of_one_label_join_by_facts_or_are_refused(tiny):
    parts = [tr.evaluate(tiny, request, generate=False) for request in REQUESTS[:3]]
    assert tr.analysis.edit_scores(tr.join_models([*parts, parts[0]])).n_requests.item() == 3
    other = tr.load(families.build("llama", seed=1), tokenizer=tiny.tokenizer, name="tiny")
    with pytest.raises(tr.TraceError, match="name= of its own"):
        tr.join_models([parts[0], tr.evaluate(other, REQUESTS[0], generate=False)])


def test_batches_of_other_requests_never_merge(tiny, tmp_path):
    for count in (2, 3):
        tr.evaluate(
            tiny, REQUESTS[:count], generate=False, store=tmp_path, method="memit", batch=2 + count % 2, **EDITOR
        )
    tr.evaluate(tiny, REQUESTS[1:3], generate=False, store=tmp_path, method="memit", batch=2, **EDITOR)
    assert tr.open_store(tmp_path)["evaluation"].sizes["model"] == 4


def test_the_command_shows_methods_side_by_side(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("e.csv").write_text("prompt,subject,new,old\n<b>{} is in,Peru,Asia,America\n{} is by,Xbox,Sony,Microsoft\n")
    options = ["--layer", "1", "--strength", "0.001", "--tokens", "100", "--method", "rome", "ft"]
    assert main(["evaluate", str(tiny_folder), "--facts", "e.csv", *options]) == 0
    (refused,) = (line.split() for line in capsys.readouterr().out.splitlines() if "Refused" in line)
    assert refused == ["Refused", "0", "2", "2"]
    assert main(["consistency", str(tiny_folder), "-n", "2"]) == 0
    assert "Pairs that agree" in capsys.readouterr().out
    assert main(["evaluate", str(tiny_folder), "--facts", "e.csv", "--corpus", "wikipedia", "--out", "plain"]) == 0
    assert "no RS" in capsys.readouterr().err
    tr.knockout(tr.load(tiny_folder), tr.read_facts("e.csv"), store="store", top=5)
    assert main(["report", "--facts", "e.csv"]) == main(["report"]) == 0
    for folder in ("evaluation-report", "report"):
        page = Path("store", folder, "index.html").read_text()
        assert "&lt;b&gt;Peru" in page and "<b>Peru" not in page
        assert "the model says" in page


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (" the heart of paris, where", "Paris"),
        (" the city of Rome, in", "Rome"),
        (" St. Petersburg in 1.5 days", "St. Petersburg"),
        (" the late 1960s and", "1960s"),
        (" Berlin, not Paris", "Berlin"),
        (" New Zealand and", "New Zealand"),
        (" St. Louis. It", "St. Louis"),
        ("\n\nthe violin. Paris", "violin"),
        (" Parisian streets", "Parisian"),
    ],
)
def test_the_answer_in_a_continuation(text, answer):
    assert answer_in(text, ("Paris", "St. Louis")) == answer


def test_the_first_stored_evaluation_opens_whole():
    """The sample is distilgpt2 on two bundled requests. It is never to be written again."""
    samples = Path(__file__).parent / "stores"
    expected = json.loads((samples / "format-1-edits.json").read_text())
    for name in ("format-1-edits", "format-1-edits.nc"):
        store = tr.open_store(samples / name)
        found = {
            experiment: {
                name: [list(array.dims), str(array.values.ravel()[-1])] for name, array in store[experiment].items()
            }
            for experiment in store
        }
        assert found == expected


def test_consistency_lists_the_facts_with_several_answers(trained):
    facts = [
        tr.Fact("{} was developed by", "Windows XP", "Microsoft", paraphrases=["{} is a product of"]),
        tr.Fact("{} is located in the country of", "Kyoto", "Japan"),
        tr.Fact("One, two, {}, three, four,", "Kyoto", "Japan"),
        tr.Fact("{} is in", "Peru", "America"),
    ]
    found = tr.consistency(trained(), facts)
    ids = trained().tokenizer(facts[0].prompt, return_tensors="pt").input_ids
    greedy = trained().hf.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert found.answers.values[0, 0, 0] == trained().tokenizer.decode(greedy)
    scores = tr.analysis.consistency_scores(found)
    assert (scores.consistency.item(), scores.accuracy.item(), scores.n_facts.item()) == (50, 75, 2)
    assert list(tr.analysis.inconsistent_facts(found).wording) == [facts[1].prompt, facts[2].prompt]
    with pytest.raises(tr.TraceError, match="has a paraphrase"):
        tr.consistency(trained(), facts[3])
