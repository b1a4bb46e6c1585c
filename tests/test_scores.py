"""The scores beyond CounterFact's, each against plain passes of the Hugging Face model."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import edit_oracle
import families
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.analysis.edited_text import is_same_answer
from trace_remote.editing import evaluation
from trace_remote.editing.free_answers import answer_end, free_answers
from trace_remote.engine.text import scoring, stems

REQUESTS = tr.read_edits("builtin")
EDITOR = {"method": "ft", "layer": 1, "strength": 20, "check": False}


@torch.no_grad()
def plainly(hf, tokenizer, prompt, answer):
    """The log-probabilities (token, vocabulary) in the places of the answer's tokens, and those tokens."""
    start, ids = len(tokenizer(prompt).input_ids), tokenizer(f"{prompt} {answer}").input_ids
    return hf(torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(1), ids[start:]


def with_weights_changed(model, edit):
    hf = copy.deepcopy(model.hf)
    for name, factors in edit.changes.items():
        edit_oracle.matrix(hf.get_submodule(name)).add_(factors[0] if len(factors) == 1 else factors[0] @ factors[1])
    return hf


def assert_scored_plainly(model, texts, **budget):
    kept = list(range(0, len(texts), 2))
    found, states = model.call(stems.score_sharing_stems, model.layout, model.budget() | budget, texts, kept)
    for index, ((start, scored), (log_p, top)) in enumerate(zip(texts, found, strict=True)):
        block = model.hf.get_submodule(model.layout["hidden"][-1])
        expected = model.hf(torch.tensor([start + scored])).logits[0, len(start) - 1 : -1].log_softmax(1).detach()
        np.testing.assert_allclose(log_p, expected[range(len(scored)), scored], atol=1e-4)
        assert top == expected.argmax(1).tolist()
        if index in kept:
            np.testing.assert_allclose(
                states[index // 2], edit_oracle.seen(model.hf, block, [start])[1][0, -1], atol=1e-4
            )


tokens = st.lists(st.integers(1, 2), min_size=1, max_size=7)


@settings(max_examples=15)
@given(texts=st.lists(st.tuples(tokens, tokens), min_size=4, max_size=12), size=st.integers(2, 60))
def test_shared_beginnings_change_no_score(tiny, texts, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stems, "PASS_COST", 0)
        patch.setattr(stems, "SHORTEST_STEM", 1)
        assert_scored_plainly(tiny, texts, base=size, block=size, head=size)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_shared_beginning_runs_once_where_the_model_allows(family, monkeypatch):
    model, counts = tr.load(families.build(family), tokenizer=families.tokenizer()), []
    texts = [([*range(5, length), last], [7, 8]) for length in (15, 25) for last in range(30, 36)]
    texts += [([9, *start], scored) for start, scored in texts[:6]] + [([5, 6], [7, 9])]
    trace = stems.run_trace
    for module in (stems, scoring):
        monkeypatch.setattr(
            module, "run_trace", lambda *a, **k: counts.append(k["input_ids"].numel()) or trace(*a, **k)
        )
    assert_scored_plainly(model, texts)
    assert (sum(counts) < 220) == (family == "gpt2")  # the other has a short sliding window


def test_counterfact_plus_and_the_shares_of_tokens_follow_their_definitions(tiny):
    requests = [
        replace(request, neighbours=request.neighbours[:count])
        for request, count in zip(REQUESTS, (3, 1), strict=False)
    ]
    edit = tr.edit(tiny, requests, **EDITOR)
    scores = tr.analysis.edit_scores(tr.evaluate(tiny, requests, generate=False, edit=edit))
    edited = with_weights_changed(tiny, edit)

    def expected(request, prompt, answer):
        before, own = plainly(tiny.hf, tiny.tokenizer, prompt, answer)
        after, _ = plainly(edited, tiny.tokenizer, prompt, answer)
        rival, new = plainly(edited, tiny.tokenizer, prompt, request.object)
        lead = after[range(len(own)), own].mean().exp() - rival[range(len(new)), new].mean().exp()
        return {
            "NS": 100 * (lead > 0),
            "NM": 100 * lead,
            "NKL": 100
            * torch.distributions.kl_divergence(
                *(torch.distributions.Categorical(logits=log_p[0]) for log_p in (before, after))
            ),
            "accuracy": 100 * np.mean(after.argmax(1).numpy() == own),
            "agreement": 100 * (after.argmax(1) == before.argmax(1)).float().mean(),
        }

    def plus(request):
        return [(f"{request.prompt} {request.object}. {prompt}", answer) for prompt, answer in request.neighbours]

    for asked, names in (
        (plus, {"NS": "NS_plus", "NM": "NM_plus", "NKL": "NKL_plus"}),
        (lambda r: r.neighbours, {"NKL": "NKL", "accuracy": "accuracy_neighbour", "agreement": "agreement"}),
        (lambda r: [(r.prompt, r.object)], {"accuracy": "accuracy"}),
        (lambda r: [(prompt, r.object) for prompt in r.paraphrases], {"accuracy": "accuracy_paraphrase"}),
    ):
        found = [[expected(request, *pair) for pair in asked(request)] for request in requests]
        for theirs, ours in names.items():
            mean = np.mean([np.mean([float(each[theirs]) for each in own]) for own in found])
            assert float(scores[ours][1]) == pytest.approx(mean, rel=1e-3, abs=1e-5), ours
            assert scores[f"{ours}_low"][1] <= scores[ours][1] <= scores[f"{ours}_high"][1]
    assert scores.NKL[1] > 1 and scores.accuracy[1] > 50 and scores.agreement[1] < 100
    assert (scores.NKL[0], scores.NKL_plus[0], scores.agreement[0]) == (0, 0, 100)


@pytest.mark.parametrize(
    ("text", "answer", "is_right"),
    [
        (" the Netherlands. It", "Netherlands", True),
        (" ROME!\nAnd", "Rome", True),
        (" St. Louis. It", "St. Louis", True),
        (" Apple Inc. makes", "Apple Inc.", True),
        (" 3.14. It", "3.14", True),
        (" 3.14. It", "3", False),
        (" 3.14. It", "314", False),
        (" Rome, in Italy.", "Rome", False),
        ("\nRome.", "Rome", False),
        (" C#.", "C", False),
        (" an.", "A", False),
    ],
)
def test_a_free_answer_must_equal_the_object(text, answer, is_right):
    assert is_same_answer(text[: answer_end(text, answer)], answer) == is_right


def test_free_answers_are_greedy_and_are_scored(tiny, monkeypatch):
    prompts = [request.prompt for request in REQUESTS[:3]]
    for prompt, said in zip(prompts, free_answers(tiny, [(prompt, "x") for prompt in prompts]), strict=True):
        ids = tiny.tokenizer(prompt, return_tensors="pt").input_ids
        written = tiny.hf.generate(ids, max_new_tokens=50, do_sample=False)[0, ids.shape[1] :]
        assert said == tiny.tokenizer.decode(written, skip_special_tokens=True).split("\n")[0].split(".")[0].strip()
    monkeypatch.setattr(evaluation, "TEXT_TOKENS", 1)
    answers = [f"The {REQUESTS[0].object}!", "", REQUESTS[0].object, "", "", ""]
    monkeypatch.setattr(evaluation, "free_answers", lambda model, asked: answers)
    scores = tr.analysis.edit_scores(tr.evaluate(tiny, REQUESTS[:2], plus=False))
    assert (scores.free.item(), scores.free_paraphrase.item(), scores.NS_plus_n.item()) == (50, 25, 0)


def test_the_data_sets_own_layouts_are_read(shared):
    (first, *_) = knowedit = tr.read_edits(shared / "data" / "formats" / "knowedit_counterfact.json")
    assert [question[1:] for question in first.portability] == [
        ("Besançon", "reasoning"),
        ("Franche-Comté", "subject_aliasing"),
    ]
    assert sum(bool(request.portability) for request in knowedit) > 30
    colosseum, xbox, sega = tr.read_edits(shared / "cases" / "files" / "rewrite_list.json")
    assert colosseum.multi_hop == tr.MultiHop("In which country does the Colosseum stand?", "Norway")
    assert xbox.multi_hop == sega.multi_hop == tr.MultiHop("Where is the seller of the Xbox based?", "Lima", 2)
    as_in_rome = tr.zsre_as_in_rome(tr.read_edits(shared / "data" / "formats" / "mend_zsre.json"))[0]
    assert as_in_rome.text.endswith("UniFirst? uniform") and as_in_rome.neighbours[0][0].endswith("lebowski?")


def test_portability_in_any_layout_or_a_note(caplog):
    edit = {"prompt": "{} is in", "subject": "Oslo", "new": "Peru"}
    for layout, kind in (
        ([{"prompt": "Its capital is", "ground_truth": [["Lima", "LIM"]]}, {"prompt": "Or", "ground_truth": []}], ""),
        ({"One hop": {"prompt": ["Its capital is"], "ground_truth": ["Lima"]}}, "one_hop"),
        ({"Recalled Relation": "a", "New Question": "Its capital is", "New Answer": "Lima"}, "one_hop"),
    ):
        assert tr.read_edits([edit | {"portability": layout}])[0].portability == (("Its capital is", "Lima", kind),)
    assert not caplog.messages
    assert tr.read_edits([edit | {"portability": "Its capital is"}]) == tr.read_edits([edit])
    assert caplog.messages[0].endswith("are not scored: portability.")


def test_consequences_are_scored_by_kind_and_by_whole_case(tiny, tiny_facts, tmp_path, monkeypatch, caplog):
    known = tiny_facts[0]
    passing = tr.MultiHop(["Who is", known.prompt], ["Peru", known.object], 2)
    cases = [passing, tr.MultiHop(known.prompt, "Peru"), passing, tr.MultiHop("Who is", "Mali", 2)]
    asked = [[(known.prompt, known.object, "easy"), ("Who is", "Peru", "hard")], [(known.prompt, known.object, "easy")]]
    requests = [
        tr.EditRequest(request.prompt, request.subject, request.object, multi_hop=case, portability=questions)
        for request, case, questions in zip(REQUESTS, cases, [*asked, [], []], strict=False)
    ]
    made, making = [], evaluation.making
    monkeypatch.setattr(evaluation, "making", lambda *args: made.append(args[1]) or making(*args))
    tr.evaluate(tiny, requests, generate=False, store=tmp_path, **EDITOR | {"strength": 1e-6, "steps": 1})
    assert made[:2] == [[requests[0], requests[2]], [requests[1]]] and "1 multi-hop cases lack" in caplog.text
    scores = tr.analysis.edit_scores(tr.open_store(tmp_path))
    assert list(scores.multi_hop) == [50, 50] and list(scores.multi_hop_n) == [2, 2]
    assert list(scores.portability) == [75, 75] and list(scores.portability_n) == [2, 2]
    assert (scores.portability_on_easy[0], scores.portability_on_hard[0]) == (100, 0)
    header, row, _ = tr.report.edit_score_rows(scores)
    assert row[header.index("Portability, easy")].startswith("100.0 [")


def test_an_earlier_releases_evaluation_is_scored_beside_a_new_one(tiny, tmp_path):
    store = shutil.copytree(Path(__file__).parent / "stores" / "format-1-edits", tmp_path / "store")
    alone = tr.analysis.edit_scores(tr.open_store(store))
    assert list(alone.ES_n) == [2, 2] and alone[["NS_plus", "NKL", "free"]].to_dataarray().isnull().all()
    tr.evaluate(tiny, REQUESTS[:2], generate=False, store=store)
    joined = tr.analysis.edit_scores(tr.open_store(store))
    assert joined.sel(model=alone.model).equals(alone) and joined.NS_plus_n.sel(model="tiny") == 2
