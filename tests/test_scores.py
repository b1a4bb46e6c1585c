"""The scores beyond CounterFact's, each against plain passes of the Hugging Face model."""

import copy
from dataclasses import replace

import edit_oracle
import families
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr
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


@pytest.mark.parametrize("family", ["gpt2", "opt", "gemma2", "bloom"])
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
    assert (sum(counts) < 220) == (family in ("gpt2", "opt"))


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
            "NKL": torch.distributions.kl_divergence(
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
    assert scores.NKL[1] > 0.01 and scores.accuracy[1] > 50 and scores.agreement[1] < 100
    assert (scores.NKL[0], scores.NKL_plus[0], scores.agreement[0]) == (0, 0, 100)
