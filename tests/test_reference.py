"""Trained models against the numbers of the ROME authors' code, the papers, and the laws of the methods."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from agreement import own, traced
from oracle import Oracle

import trace_remote as tr

REFERENCE = Path(__file__).parent / "reference"
ROME = tr.Fact("The capital of Roman Republic is", "Roman Republic", "Rome")
SIGMAS = {
    "openai-community/gpt2": 0.13445,
    "openai-community/gpt2-medium": 0.10859,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.11666,
}


def assert_reference(model, reference):
    fact = tr.Fact(reference["prompt"], reference["subject"], reference["object"])
    noise = tr.Noise(std=reference["noise_std"], samples=reference["samples"], seed=reference["seed"], shared=True)
    positions = "all" if len(reference["positions"]) > 1 else "subject_last"
    restored = own(tr.restore(model, fact, positions=positions, window=reference["window"], noise=noise), fact)
    severed = own(tr.sever(model, fact, noise=noise), fact)
    assert list(restored.tokens.values) == reference["tokens"]
    assert [restored.subject_start, restored.subject_end] == reference["subject_span"]
    pairs = [(result[name], reference[name]) for result in (restored, severed) for name in ("p_clean", "p_corrupted")]
    for module, values in reference["p_restored"].items():
        pairs.append((restored.p_restored.sel(module=module, position=reference["positions"]), values))
    pairs += [(severed.p_severed.sel(module=module), values) for module, values in reference["p_severed"].items()]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)


MODELS = [pytest.param(name, marks=[pytest.mark.quick] * (name == "openai-community/gpt2")) for name in SIGMAS]


@pytest.fixture(scope="module", params=MODELS)
def model(request, trained):
    """As a fixture, it has pytest run one model's tests together, so that each model is loaded once."""
    return trained(request.param)


def test_traces_equal_the_rome_authors_to_2e_5(model):
    assert model.path == "packed"
    references = [
        each for each in json.loads((REFERENCE / "rome_traces.json").read_text()) if each["model"] == model.name
    ]
    assert len(references) == 2
    for reference in references:
        assert_reference(model, reference)


def test_sigma_of_the_bundled_names_is_near_that_of_known_1000(model):
    assert tr.Noise().level(model) / 3 == pytest.approx(SIGMAS[model.name], rel=0.03)


def test_sigma_of_known_1000_equals_the_rome_authors(shared, model):
    subjects = [row["subject"] for row in json.loads((shared / "data/known_1000.json").read_text())]
    assert tr.Noise(subjects=subjects).level(model) / 3 == pytest.approx(SIGMAS[model.name], abs=2e-5)


def test_noise_that_barely_bites_is_kept_and_flagged(trained):
    model = trained("HuggingFaceTB/SmolLM2-135M-Instruct")
    weak = tr.Fact("Muawiyah I is affiliated with the religion of", "Muawiyah I", "Islam")
    results = tr.restore(model, [weak, ROME], positions="subject_last", window=1, noise=tr.Noise(samples=4))
    assert tr.analysis.weakly_corrupted(results).values.tolist() == [[True, False]]
    assert tr.analysis.aie(results).n_facts.sel(role="subject_last") == 2


def test_an_object_of_two_tokens_gets_their_joint_probability(trained):
    model = trained()
    fact = tr.Fact("Seoul is the capital of", "Seoul", "South Korea")
    noise = tr.Noise(std=0.4, samples=2, shared=True)
    truth = traced(Oracle(model.hf, "transformer.h", "attn", "mlp"), model.tokenizer, fact, noise)
    assert len(truth.answer) == 2
    result = own(tr.restore(model, fact, window=10, noise=noise), fact)
    assert result.p_clean == pytest.approx(truth.p()[0], abs=2e-5)
    for cell in (("hidden", 1, 3), ("mlp", 1, 0), ("attn", 5, 11), ("hidden", 5, 11)):
        assert result.p_restored.loc[cell] == pytest.approx(truth.restored(*cell), abs=2e-5)


def test_gpt2_knows_at_least_100_bundled_facts_by_greedy_decoding(trained):
    model, facts = trained(), tr.read_facts("builtin")
    known = tr.known(model, facts, n=None)
    assert len(known) >= 100
    assert len(known) + len(known.skipped) == len(facts)
    assert len({fact.relation for fact in known}) == 12
    for fact in facts[:24]:
        prompt, whole = (model.tokenizer(text, return_tensors="pt") for text in (fact.prompt, fact.text))
        generated = model.hf.generate(**prompt, max_length=whole.input_ids.shape[1], do_sample=False, pad_token_id=0)
        assert generated.equal(whole.input_ids) == (fact in known)


def test_word_similarities_match_the_paper():
    with (REFERENCE / "similarity.csv").open() as file:
        rows = list(csv.DictReader(file))
    found = [tr.analysis.similarity(row["a"], row["b"]) for row in rows]
    np.testing.assert_allclose(found, [float(row["similarity"]) for row in rows], rtol=0, atol=0.01)
