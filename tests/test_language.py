"""Corruptions, patches and scores combine freely, and give what plain hooks give."""

from dataclasses import dataclass

import families
import numpy as np
import pytest
import torch
from agreement import NOISE, close, own, traced
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.cli import main

ANSWERS = {"Zq": "Lima", "Xq": "the", "Xqzzq": "the"}
POOL = [tr.Fact("The capital of {} is", subject, answer, "capital") for subject, answer in ANSWERS.items()]
FACT, DONOR, LONELY = POOL
SCORES = {"probability": "p", "log_probability": "score", "logit_difference": "score"}


class Truth:
    """Two runs of FACT by plain hooks, with states carried from one into the other."""

    def __init__(self, model, corruption):
        self.oracle = families.oracle_of("llama", model.hf)
        self.fact, self.donor = (traced(self.oracle, model.tokenizer, fact) for fact in (FACT, DONOR))
        self.is_swap, self.at = corruption == "swap", self.fact.span[1] - 1

    def logits(self, run, edits=()):
        fact = self.fact
        if run == "corrupted" and not self.is_swap:
            rows = [(module, layer, lambda states, edit=edit: edit(states[1:])) for module, layer, edit in edits]
            return self.oracle.logits(fact.prompt + fact.answer[:-1], fact.span, fact.noise, rows)[1:]
        prompt = self.donor.prompt if run == "corrupted" else fact.prompt
        samples = 1 if self.is_swap else NOISE.samples
        zeros = None if self.is_swap else 0 * fact.noise
        rows = [(module, layer, lambda states, edit=edit: edit(states[-samples:])) for module, layer, edit in edits]
        return self.oracle.logits(prompt + fact.answer[:-1], fact.span, zeros, rows)[-samples:]

    def carrying(self, source, module, layer):
        kept = []
        self.logits(source, [(module, layer, lambda states: kept.append(states[:, self.at].clone()))])
        return module, layer, lambda states: states[:, self.at].copy_(kept[0])

    def score(self, name, run, edits=()):
        logits, answer = self.logits(run, edits)[:, len(self.fact.prompt) - 1 :], self.fact.answer
        log_p = logits.log_softmax(-1)[:, range(len(answer)), answer].sum(1)
        margin = logits[:, 0, answer[0]] - logits[:, 0, self.donor.answer[0]]
        return float({"probability": log_p.exp(), "log_probability": log_p, "logit_difference": margin}[name].mean())


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("corruption", [NOISE, "swap"], ids=["noise", "swap"])
def test_every_combination_agrees_with_plain_hooks(tiny, corruption, score, direction):
    truth, prefix = Truth(tiny, corruption), SCORES[score]
    source, into = ("clean", "corrupted") if direction == "denoise" else ("corrupted", "clean")
    choices = {"corruption": corruption, "score": score, "direction": direction}

    restored = own(tr.restore(tiny, POOL[:2], window=1, **choices), FACT)
    cells = restored[f"{prefix}_{'restored' if direction == 'denoise' else 'held'}"].sel(position=truth.at)
    for run in ("clean", "corrupted"):
        close(restored[f"{prefix}_{run}"], truth.score(score, run))
    for module in ("hidden", "attn", "mlp"):
        close(cells.sel(module=module, layer=1), truth.score(score, into, [truth.carrying(source, module, 1)]))

    edits = [truth.carrying(source, "hidden", 0), *(truth.carrying(into, "mlp", layer) for layer in (1, 2, 3))]
    severed = own(tr.sever(tiny, POOL[:2], **choices), FACT)[f"{prefix}_severed"]
    close(severed.sel(module="mlp", layer=0), truth.score(score, into, edits))

    heads = own(tr.restore_heads(tiny, POOL[:2], **choices), FACT)
    branches = {
        "one": tr.Branch(tr.Patch("attn", 1, value=source, heads=2), into=into),
        "all": tr.Branch(tr.Patch("attn", 1, value=source, heads=range(4)), into=into),
    }
    patched = own(tr.patch(tiny, POOL[:2], branches, corruption=corruption, score=score), FACT)[f"{prefix}_patched"]
    close(patched.sel(branch="all"), truth.score(score, into, [truth.carrying(source, "attn", 1)]))
    by_head = heads[f"{prefix}_head_{'restored' if direction == 'denoise' else 'held'}"]
    close(by_head.sel(layer=1).sel({"head": 2}), patched.sel(branch="one"))


def test_a_fact_with_nothing_to_swap_in_is_nan_and_said_so(tiny, caplog):
    results = tr.sever(tiny, POOL, corruption="swap")
    assert np.isnan(own(results, LONELY).p_severed).all() and np.isfinite(own(results, FACT).p_severed).all()
    assert "1 of 3 facts will be NaN" in caplog.text
    for choice in ({"corruption": "swap"}, {"score": "logit_difference"}):
        with pytest.raises(tr.TraceError, match="give a larger pool"):
            tr.sever(tiny, FACT, **choice)


def test_each_choice_makes_a_run_of_its_own(tiny, tmp_path):
    choices = [{}, {"corruption": "noise", "score": "probability"}, {"corruption": "swap"}, {"direction": "noise"}]
    choices += [{"score": "log_probability"}, {"score": "logit_difference"}, {"score": tr.LogitDifference(POOL)}]
    for choice in choices:
        tr.sever(tiny, POOL[:2], store=tmp_path, **choice)
    assert len(tr.open_store(tmp_path).runs) == len(choices) - 1
    assert "score_severed" in tr.open_store(tmp_path, score="log_probability")["severing"]
    assert (
        "p_severed" in tr.open_store(tmp_path, score="probability", corruption="noise", direction="denoise")["severing"]
    )
    assert len(tr.open_store(tmp_path, corruption="swap").runs) == 1


@dataclass
class Ablation(tr.Experiment):
    name = "ablation"
    score = [tr.Probability(), tr.LogProbability()]

    first: int = 1

    def grids(self, model, encoding):
        def zeroed(module, layer, position):
            return tr.Patch(module, layer, position, "zero") if position >= encoding.subject_start else None

        layers = range(self.first, model.layers)
        return {"zeroed": tr.Grid(zeroed, module=["mlp", "hidden"], layer=layers, position=range(len(encoding.prompt)))}


def test_an_own_experiment_is_labelled_by_its_grids(tiny, tmp_path):
    truth = Truth(tiny, "swap")
    for _ in range(2):
        result = own(tr.run(tiny, Ablation(), POOL, store=tmp_path), FACT)
    assert result.score_zeroed.dims == ("score", "module", "layer", "position")
    assert (list(result.module.values), list(result.layer.values)) == (["mlp", "hidden"], [1, 2, 3])
    edit = ("mlp", 2, lambda states: states[:, truth.at].copy_(torch.zeros(32)))
    cell = result.score_zeroed.sel(module="mlp", layer=2)
    close(cell.sel(position=truth.at), [truth.score(name, "clean", [edit]) for name in result.score.values])
    assert np.isnan(cell.sel(position=0)).all()
    tr.run(tiny, Ablation(first=2), FACT, store=tmp_path)
    assert len(tr.open_store(tmp_path).runs) == 2


def experiment(make, **attributes):
    return type("Own", (tr.Experiment,), {"name": "own", "grids": lambda self, model, text: make(text), **attributes})()


def test_changed_code_or_a_changed_constant_never_gets_the_old_numbers(tiny, tmp_path):
    def zeroing(patch):
        return experiment(lambda text: {"zeroed": tr.Grid(lambda: patch)})

    experiments = [zeroing(tr.Patch("mlp", layer, value="zero")) for layer in (0, 1, 0)]
    experiments.append(experiment(lambda text: {"zeroed": tr.Grid(lambda: tr.Patch("attn", 0, value="zero"))}))
    for each in experiments:
        assert tr.run(tiny, each, FACT, store=tmp_path).p_zeroed.item() == tr.run(tiny, each, FACT).p_zeroed.item()
    assert len(tr.open_store(tmp_path).runs) == 3


ZERO = tr.Patch("mlp", 0, value="zero")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda text: {"a": ZERO}, "must give a dict from each variable's name to its Grid"),
        (lambda text: {"clean": tr.Grid(lambda: ZERO)}, "that of an unpatched run"),
        (lambda text: {"a": tr.Grid(lambda: tr.Patch("mlp", 0))}, "changes nothing"),
        (lambda text: {"a": tr.Grid(lambda: ("mlp", 0))}, "give a Patch"),
        (lambda text: {"a": tr.Grid(lambda layer: ZERO, layer=3)}, "a list for each"),
        (lambda text: {"a": tr.Grid(lambda: tr.Patch("mlp", 9, value="zero"))}, "from 0 to 3"),
        (lambda text: {"a": tr.Grid(lambda position: ZERO, position=[text.last])}, "must be range"),
        (lambda text: {"a": tr.Grid(lambda at: ZERO, at=[text.last])}, "other dimensions or labels for some facts"),
        (lambda text: {name: tr.Grid(lambda x: ZERO, x=[name]) for name in "ab"}, "other values of 'x'"),
        (lambda text: {"a": tr.Grid(lambda: tr.Patch("attn", 0, -1, "zero", attending_to="all"))}, "nothing left"),
    ],
)
def test_an_own_experiment_that_would_mislead_is_refused(tiny, make, cause):
    with pytest.raises(tr.TraceError, match=cause):
        tr.run(tiny, experiment(make), POOL)


@settings(max_examples=15)
@given(st.sets(st.integers(0, 3), min_size=1), st.sampled_from(["attn", "mlp"]), st.sampled_from(["subject", "last"]))
def test_a_patch_of_several_layers_is_its_layers_patched_together(tiny, layers, module, positions):
    branches = {
        "whole": tr.Patch(module, layers, positions, "zero"),
        "apart": [tr.Patch(module, layer, positions, "zero") for layer in layers],
        "elsewhere": tr.Patch(module, 0, "all", "zero"),
    }
    whole, apart, _ = tr.patch(tiny, FACT, branches).p_patched.values.ravel()
    close(whole, apart)


@pytest.mark.parametrize("command", ["restore", "sever", "heads"])
def test_the_commands_take_the_three_choices(command, tiny_facts, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = tiny_facts[0]
    template = first.prompt.replace(first.subject, "{}")
    facts = [first, *(tr.Fact(template, "Z" + "q" * length, "the") for length in range(12))]
    rows = "".join(f'"{fact.prompt}","{fact.subject}","{fact.object}"\n' for fact in facts)
    (tmp_path / "facts.csv").write_text("prompt,subject,object\n" + rows)
    options = ["--corruption", "swap", "--score", "logit_difference", "--direction", "noise", "--samples", "2"]
    assert main([command, str(tiny_folder), "--facts", "facts.csv", "-n", "1", *options]) == 0
    (run,) = (run for run in tr.open_store("store").runs if "direction" in run.settings)
    assert run.settings.items() >= {"corruption": "swap", "score": "logit_difference", "samples": 2}.items()
    assert np.isfinite(run.dataset().score_corrupted).all()
