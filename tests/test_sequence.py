"""Batches in sequence: AlphaEdit and MEMIT with memory against the printed formulas, and the run around them."""

import json
from dataclasses import replace
from pathlib import Path

import edit_oracle as oracle
import families
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_editors import REQUESTS, TOKENS, assert_close, load, ridged_moment, unchecked

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.editing import evaluation, retries, sequence, watching
from trace_remote.editing.goals import read_goals
from trace_remote.editing.methods import mass_editing
from trace_remote.editing.texts import own_text, prefixes
from trace_remote.engine.changes import product

BUILTIN = tr.read_edits("builtin")
QUICK = {"method": "alphaedit", "layer": 1, "strength": 3, "steps": 3, "guard": 0, "tokens": TOKENS, "check": False}


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(evaluation, "TEXT_TOKENS", 20)
    monkeypatch.setattr(watching, "PARAGRAPHS_READ", slice(2))


@pytest.fixture(scope="module")
def deep():
    """MEMIT edits two of its layers."""
    return load("llama", num_hidden_layers=8)


def in_sequence(hf, block, projections, batches, solves, clamp):
    """Changes the weights, as in the code of AlphaEdit's authors. Each of `solves` takes R, K and M."""
    memories = [0] * len(projections)

    def keys_of(batch, projection):
        return torch.stack([request.at_subject(hf, projection)[0].mean(0) for request in batch]).double().T

    def states(batch):
        return torch.stack([request.at_subject(hf, block)[1].mean(0) for request in batch])

    for batch in batches:
        targets = states(batch)
        targets += torch.stack(
            [oracle.shift(hf, block, *aim, clamp, 4) for aim in zip(batch, targets.norm(dim=1), strict=True)]
        )
        for done, projection in enumerate(projections):
            residuals = ((targets - states(batch)) / (len(projections) - done)).double().T
            oracle.matrix(projection).add_(solves[done](residuals, keys_of(batch, projection), memories[done]))
        for index, projection in enumerate(projections):
            memories[index] = memories[index] + keys_of(batch, projection) @ keys_of(batch, projection).T


@pytest.mark.parametrize("name", ["memit", "alphaedit", "published alphaedit"])
def test_each_solve_is_the_printed_formula(deep, name):
    hf = families.build("llama", num_hidden_layers=8)
    paths = [f"model.layers.{layer}.mlp.down_proj" for layer in (2, 3)]
    projections = [hf.get_submodule(path) for path in paths]
    moments = [oracle.moment(hf, projection, own_text(deep, TOKENS)) for projection in projections]
    threshold = float(torch.linalg.eigvalsh(moments[0])[29:31].mean())

    def memit(path):
        weighted = 0.1 * 48 * ridged_moment(deep, hf, path)
        return lambda r, k, m: r @ k.T @ (weighted + m + k @ k.T).inverse()

    def alphaedit(moment):
        vectors, values, _ = torch.linalg.svd(moment)
        is_null = values < threshold if "published" in name else torch.arange(48) >= 12
        ridge = 20 * threshold if "published" in name else 0.5 * values[is_null].sum()
        p = vectors[:, is_null] @ vectors[:, is_null].T
        return lambda r, k, m: torch.linalg.solve(p @ (k @ k.T + m) + ridge * torch.eye(48), p @ k @ r.T).T

    method = {
        "memit": tr.Memit(caution=0.1),
        "alphaedit": tr.AlphaEdit(null_share=0.75, caution=0.5, guard=0),
        "published alphaedit": tr.AlphaEdit(threshold=threshold, ridge=20 * threshold, guard=0),
    }[name]
    method = replace(method, layer=3, clamp=0.75, steps=4)
    # The last request shares its subject with the first, so memory matters.
    requests = [*REQUESTS, tr.EditRequest("The currency of {} is", "Peru", "Lima")]
    found = unchecked(deep, requests, method, batch=2, watch=0)
    solves = [memit(path) for path in paths] if name == "memit" else [alphaedit(moment) for moment in moments]
    before = [projection.weight.detach().clone() for projection in projections]
    theirs = [oracle.Request(deep.tokenizer, request, prefixes(deep)[2::4]) for request in requests]
    in_sequence(hf, hf.model.layers[3], projections, [theirs[:2], theirs[2:]], solves, 0.75)
    for path, projection, weight in zip(paths, projections, before, strict=True):
        assert_close(found[path], projection.weight - weight)


@pytest.mark.parametrize("method", [tr.Memit(caution=0.2), tr.AlphaEdit(guard=0)], ids=["memit", "alphaedit"])
def test_in_one_layer_batches_equal_editing_all_at_once(tiny, method, monkeypatch):
    def towards_fixed_targets(self, context, goals, repair):
        seeds = [torch.Generator().manual_seed(sum(goal["rows"][0]["ids"])) for goal in goals]
        targets = torch.stack([torch.randn(tiny.width, generator=seed) for seed in seeds])
        return targets - read_goals(tiny, goals, self.site)["state"]

    monkeypatch.setattr(mass_editing.MassEditing, "_shifts", towards_fixed_targets)
    method = replace(method, layer=1, clamp=1)
    (at_once,) = unchecked(tiny, BUILTIN[:7], method).values()
    assert_close(*unchecked(tiny, BUILTIN[:7], method, batch=3, watch=0).values(), at_once, 1e-4)
    monkeypatch.setattr(sequence._Run, "remember", lambda *_: None)
    (forgetful,) = unchecked(tiny, BUILTIN[:7], method, batch=3, watch=0).values()
    assert (forgetful - at_once).norm() > 0.05 * at_once.norm()


@settings(max_examples=20)
@given(count=st.integers(0, 12), rank=st.integers(1, 5), seed=st.integers(0, 99))
def test_memory_of_any_size_is_added_to_the_moment(count, rank, seed):
    values = torch.randn(count + 8, 5, dtype=torch.double, generator=torch.Generator().manual_seed(seed))
    keys, basis, earlier = values[:3], torch.linalg.qr(values[3:8]).Q[:, :rank], values[8:]
    found = mass_editing._WithMemory(lambda k: k @ basis @ basis.T, 3.0, earlier).solve((0, "mlp"), keys)
    within = torch.eye(rank) + basis.T @ earlier.T @ earlier @ basis / 3
    torch.testing.assert_close(found, keys @ basis @ within.inverse() @ basis.T)


@pytest.fixture(scope="module")
def whole_run(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "TEXT_TOKENS", 20)
        patch.setattr(watching, "PARAGRAPHS_READ", slice(2))
        return tr.edit(tiny, BUILTIN[:5], batch=2, watch=2, **QUICK)


def test_a_killed_run_goes_on_to_the_same_edit(tiny, whole_run, monkeypatch):
    made, making = [], sequence.making
    monkeypatch.setattr(sequence, "making", lambda *args, **kw: made.append(args[1]) or making(*args, **kw))

    def kill(name, done, total):
        if (name, done) == ("batches", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tr.edit(tiny, BUILTIN[:5], batch=2, watch=2, progress=kill, **QUICK)
    assert tiny.edits == []
    resumed = tr.edit(tiny, BUILTIN[:5], batch=2, watch=2, **QUICK)
    assert made == [BUILTIN[:2], BUILTIN[2:4], BUILTIN[4:5]]
    assert (resumed.label, resumed.history) == (whole_run.label, whole_run.history)


def test_a_file_is_continued_another_day(tiny, whole_run, tmp_path):
    first = tr.load_edit(tr.edit(tiny, BUILTIN[:2], batch=2, watch=2, **QUICK).save(tmp_path / "a.safetensors"))
    with first.applied(tiny):
        both = first + tr.edit(tiny, BUILTIN[2:5], batch=2, **QUICK)
        again = [replace(BUILTIN[0], object="Peru")]
        attempt = tr.Editor("memit", layer=1, strength=1, tokens=TOKENS).on(tiny)
        assert len(sequence.earlier_memory(attempt, again)[1, "mlp"]) == 1  # a prompt is not held to its own past
    assert_close(*(product(*edit.changes.values()) for edit in (both, whole_run)), 1e-3)
    curves = tr.analysis.sequence_scores({"continued": tr.load_edit(both.save(tmp_path / "b")), "whole": whole_run})
    np.testing.assert_allclose(*curves.to_dataarray().transpose("model", ...), rtol=1e-3)
    with pytest.raises(tr.TraceError, match="not made one on top of the other"):
        tr.analysis.sequence_scores(first + whole_run)


def test_the_curves_end_where_an_evaluation_does(tiny, whole_run):
    curves = tr.analysis.sequence_scores(whole_run).isel(model=0)
    assert list(curves.edits) == [0, 2, 4, 5] and list(curves.retention_n) == [0, 2, 2, 2]
    watched = [tr.EditRequest(**fields) for fields in whole_run.history[0]["watched"]]
    scores = tr.analysis.edit_scores(tr.evaluate(tiny, watched, edit=whole_run, plus=False))
    for ours, theirs in {"retention": "ES", "retention_exact": "exact", "NS": "NS", "GE": "GE"}.items():
        assert float(curves[ours][-1]) == pytest.approx(float(scores[theirs][1])), ours
    assert float(curves.NS[0]) == pytest.approx(float(scores.NS[0]))

    def nll():
        lines = watching.PARAGRAPHS.read_text().splitlines()[:2]
        texts = [
            torch.tensor([tiny.tokenizer(json.loads(line)["text"]).input_ids[: tiny.tokens.limit]]) for line in lines
        ]
        return np.mean([tiny.hf(ids, labels=ids).loss.item() for ids in texts])

    with whole_run.applied(tiny):
        edited = nll()
    np.testing.assert_allclose(curves.perplexity[[0, -1]], [1, np.exp(edited - nll())], rtol=1e-4)


def test_a_batch_that_wrecks_the_model_ends_the_run(tiny, monkeypatch):
    damages = iter([1.0, 1.0, 9.0, 9.0])
    monkeypatch.setattr(retries, "damage", lambda model: next(damages))
    monkeypatch.setattr(retries, "misses", lambda model, requests: {})
    monkeypatch.setattr(sequence, "misses", lambda model, requests: {BUILTIN[0]: "the model says 'x'"})
    edit = tr.edit(tiny, BUILTIN[:4], batch=1, watch=0, **QUICK | {"check": True})
    reasons = [request["failed"][:21] for request in edit.requests]
    assert reasons == ["a later batch undid i", "", "perplexity on neutral", "the run stopped befor"]
    assert [change[0].shape[1] for change in edit.changes.values()] == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "The batch"),
        ({"batch": 1, "watch": -1}, "to watch"),
        ({"null_share": 2}, "at most 1"),
        ({"null_share": 0.123, "threshold": 1}, "give one of them"),
        ({"threshold": 1e-30}, "is empty"),
    ],
)
def test_bad_options_are_named(tiny, options, message):
    with pytest.raises(tr.TraceError, match=message):
        tr.edit(tiny, BUILTIN[0], **QUICK | options)


def test_the_command_continues_a_file_and_draws_its_curves(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = f"--method memit --layer 1 --strength 3 --set steps=2 --tokens {TOKENS} --no-check --batch 1 --out e"
    for subject, earlier in (("Peru", []), ("Mali", ["--edit", "e"])):
        request = ["{} is in", "--subject", subject, "--new", "Asia"]
        assert main(["edit", str(tiny_folder), *request, *options.split(), *earlier]) in (0, 1)
    assert "Retention" in capsys.readouterr().out and Path("e-curves.png").read_bytes().startswith(b"\x89PNG")
    assert list(tr.analysis.sequence_scores(tr.load_edit("e")).edits) == [0, 1, 2]
