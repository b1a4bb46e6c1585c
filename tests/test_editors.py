"""Each editor gives the oracle's change, in every family."""

import math
from dataclasses import replace

import edit_oracle as oracle
import families
import pytest
import torch
from agreement import NOISE, assert_restoration, own, traced

import trace_remote as tr
from trace_remote.backends.local import overlay
from trace_remote.data.bundled import noise_subjects
from trace_remote.editing import contrasts, harm, lookalikes, retries, statistics
from trace_remote.editing.methods import value_editing
from trace_remote.editing.statistics import Statistics
from trace_remote.editing.texts import own_text, prefixes
from trace_remote.engine.changes import product
from trace_remote.engine.editing.greedy import write_greedily
from trace_remote.engine.editing.rerun import rerunner
from trace_remote.engine.text.generation import sample_texts

REQUESTS = [
    tr.EditRequest("The capital of {} is", "Peru", "Rome"),
    tr.EditRequest("{} is located in the country of", "The Eiffel Tower", "South Korea"),
    tr.EditRequest("A city called {}", "Kyoto", "Lima"),
]
TOKENS = 120


def load(name, **config):
    return tr.load(families.build(name, **config), tokenizer=families.tokenizer())


def unchecked(model, requests, method, **options):
    edit = tr.edit(model, requests, method=method, check=False, tokens=TOKENS, **options)
    return {path: product(change) for path, change in edit.changes.items()}


def ridged_moment(model, hf, path, guard=0):
    moment = oracle.moment(hf, hf.get_submodule(path), own_text(model, TOKENS))
    if guard:
        prompts = [f"{name} is" for name in noise_subjects()] + [fact.prompt for fact in tr.read_facts("builtin")]
        moment += guard * oracle.moment(hf, hf.get_submodule(path), model.tokenizer(prompts)["input_ids"])
    diagonal = moment.diagonal()
    return moment + torch.diag(statistics.RIDGE * diagonal[diagonal > 0].median() + 1e-6 * diagonal)


def assert_close(found, expected, tolerance=0.01):
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_gradients_are_the_oracles_on_any_kernels(name, kernels, monkeypatch):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3, 3, 6))
    model, hf = load(name), families.build(name)
    ((path, change),) = unchecked(model, REQUESTS[0], "rome", layer=1, strength=3, key="prompt").items()
    theirs = oracle.Request(model.tokenizer, REQUESTS[0], prefixes(model))
    inverse = ridged_moment(model, hf, path).inverse()
    assert_close(change, oracle.rome(hf, hf.get_submodule(path), theirs, inverse, 3, "prompt"), 0.03)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_family_edits_and_traces_like_the_oracle(name, monkeypatch):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3, 3, 6))
    model, hf = load(name), families.build(name)
    module = "mlp" if model.layout["mlp_projection"][2] else "attn"
    request = REQUESTS[0]
    edit = tr.edit(model, request, layer=2, strength=3, module=module, key="prompt", check=False, tokens=TOKENS)
    ((path, change),) = edit.changes.items()
    assert [factor.shape[axis] for factor, axis in zip(change, (1, 0), strict=True)] == [1, 1]
    theirs = oracle.Request(model.tokenizer, request, prefixes(model))
    inverse = ridged_moment(model, hf, path).inverse()
    assert_close(product(change), oracle.rome(hf, hf.get_submodule(path), theirs, inverse, 3, "prompt"), 0.03)

    # As on NDIF or in a quantised model, the change is made on activations; the oracle has it in its weights.
    oracle.matrix(hf.get_submodule(path)).add_(product(change))
    monkeypatch.setattr(overlay, "is_writable", lambda module: False)
    ids = torch.tensor([theirs.prompts[0]])
    with edit.applied(model):
        torch.testing.assert_close(model.hf(ids).logits, hf(ids).logits, rtol=1e-3, atol=1e-3)
        truth = traced(families.oracle_of(name, hf), model.tokenizer, request)
        found = own(tr.restore(model, request, window=3, noise=NOISE), request)
        cell = (1, len(truth.prompt) - 1, 2)
        assert float(found.p_restored[cell]) == pytest.approx(truth.restored("attn", *cell[1:], window=3), rel=1e-3)
        if name in ("gpt2", "bloom", "opt"):
            assert_restoration(found, truth, window=3)
        samples = [{"start": start, "length": 14, "seed": [0]} for start in (theirs.prompts[0], theirs.essence)]
        texts = model.compute(sample_texts, samples, 1)
        assert model.compute(write_greedily, samples) == texts
        for sample, written in zip(samples, texts, strict=True):
            start = len(sample["start"])
            assert written[start:] == hf(torch.tensor([written])).logits[0, start - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("module", ["mlp", "attn"])
def test_rome_with_the_mean_key(module):
    model, hf = load("gpt2"), families.build("gpt2")
    ((path, found),) = unchecked(model, REQUESTS[1], "rome", layer=1, strength=2, module=module, key="mean").items()
    assert path == f"transformer.h.1.{module}.c_proj"
    theirs = oracle.Request(model.tokenizer, REQUESTS[1], prefixes(model))
    inverse = ridged_moment(model, hf, path).inverse()
    assert_close(found, oracle.rome(hf, hf.get_submodule(path), theirs, inverse, 2, "mean"))


@pytest.mark.parametrize(
    ("name", "request_", "options"),
    [
        ("gpt2", REQUESTS[1], {}),
        ("llama", REQUESTS[0], {}),
        ("llama", REQUESTS[1], {"module": "attn", "steps": 7, "rate": 0.2}),
        ("gpt2", tr.EditRequest("{} is located in", "A", "Rome"), {}),
    ],
    ids=["gpt2", "llama", "options", "position 0"],
)
def test_rome_with_the_fitted_key(name, request_, options, monkeypatch):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3, 3, 6))
    model, hf = load(name), families.build(name)
    ((path, found),) = unchecked(model, request_, tr.Rome(layer=1, clamp=2, key="fitted", **options)).items()
    theirs = oracle.Request(model.tokenizer, request_, prefixes(model))
    assert (theirs.lasts[0] == 0) == (request_.subject == "A")
    descent = {name: value for name, value in options.items() if name != "module"}
    projection, moment = hf.get_submodule(path), ridged_moment(model, hf, path)
    assert_close(found, oracle.fitted_rome(hf, projection, theirs, moment, 2, **descent))
    published = oracle.rome(hf, projection, theirs, moment.inverse(), 2, "mean")
    assert (found - published).norm() > 0.1 * published.norm()


@pytest.mark.parametrize(
    ("name", "request_"), [("gpt2", REQUESTS[1]), ("llama", REQUESTS[0])], ids=["several tokens", "template first"]
)
def test_the_specific_variant_is_the_oracles(name, request_, monkeypatch):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3, 3, 6))
    model, hf = load(name), families.build(name)
    ((path, found),) = unchecked(model, request_, "rome", layer=1, strength=4, steps=8, key="specific").items()
    theirs, opening = oracle.Request(model.tokenizer, request_, prefixes(model)), prefixes(model)[2]

    def texts(through_subject, afters):
        last = len(model.tokenizer(opening + through_subject)["input_ids"]) - 1
        return [(model.tokenizer(opening + through_subject + after)["input_ids"], last) for after in afters]

    before = request_.prompt[: request_.subject_span[0]]
    held = model.tokenizer([before + guard.subject for guard in lookalikes.guards(model, request_)])["input_ids"]
    others = [stranger.prompt for stranger in lookalikes.strangers(model, request_)]
    topics = texts(request_.subject, contrasts.TOPICS)
    mentions = texts(before + request_.subject, map("".join, zip(contrasts.ASIDES, others, strict=False)))
    held, moment = [ids for ids in held if len(ids) > 1], ridged_moment(model, hf, path, guard=1)
    assert_close(
        found, oracle.specific_rome(hf, hf.get_submodule(path), theirs, moment, 4, held, topics, mentions, 8)[0]
    )


@pytest.mark.parametrize("name", families.FAMILIES)
def test_chosen_rows_are_rerun_as_among_all(name):
    model, draws = load(name), torch.Generator().manual_seed(0)
    shapes = [(9, 3, 1), (4, 0, 2), (6, 4, 1), (5, 2, 2)]
    rows = [
        {"ids": torch.randint(3, 50, (size,), generator=draws).tolist(), "opening": 1, "at": at, "reads": reads}
        for size, at, reads in shapes
    ]
    added = torch.randn(model.layout["width"], generator=draws)

    def both(envoy, layout, budget):
        rerun = rerunner(envoy, layout, (1, "mlp" if layout["mlp_projection"][1] else "attn"), rows, {})
        with torch.no_grad():
            return [rerun(lambda keys: keys.mean(2, keepdim=True) * added, chosen) for chosen in (None, [3, 1])]

    whole, part = model.compute(both)
    torch.testing.assert_close(part, whole[[4, 5, 1, 2]], rtol=1e-4, atol=1e-4)


def test_early_stopping_ends_where_the_oracle_does(monkeypatch):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3,))
    model, hf, request = load("llama"), families.build("llama"), tr.EditRequest("A city called {}", "Kyoto", "is")
    method = tr.Rome(layer=1, clamp=50, key="fitted", stop_after=2)
    ((path, early),) = unchecked(model, request, method).items()
    theirs, moment = oracle.Request(model.tokenizer, request, prefixes(model)), ridged_moment(model, hf, path)
    assert_close(early, oracle.fitted_rome(hf, hf.get_submodule(path), theirs, moment, 50, stop_after=2))
    assert early.norm() < 0.9 * unchecked(model, request, replace(method, stop_after=0))[path].norm()


def test_a_probed_rome_holds_look_alikes_still(monkeypatch):
    # A random model passes no check, and only the first try is at issue.
    monkeypatch.setattr(retries, "misses", lambda model, requests: {})
    monkeypatch.setattr(retries, "damage", lambda model: 1.0)
    monkeypatch.setattr(harm.Prober, "harms", lambda *args: {})
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3, 3, 6))
    model, hf, request = load("gpt2", n_inner=256), families.build("gpt2", n_inner=256), REQUESTS[1]
    method = tr.Rome(layer=1, clamp=2, key="fitted")
    ((path, change),) = tr.edit(model, request, method=method, tokens=TOKENS).changes.items()
    names = [guard.subject for guard in lookalikes.guards(model, request)]
    assert "The London Tower" in names
    held, projection = model.tokenizer(names)["input_ids"], hf.get_submodule(path)
    theirs = oracle.Request(model.tokenizer, request, prefixes(model))
    assert_close(product(change), oracle.fitted_rome(hf, projection, theirs, ridged_moment(model, hf, path), 2, held))
    keys = torch.stack([oracle.seen(hf, projection, [ids])[0][0, -1] for ids in held])
    assert (keys @ product(change).T).norm() < 0.1 * (keys @ unchecked(model, request, method)[path].T).norm()


def test_guards_spare_look_alikes_and_take_nothing_from_memits_own_change(monkeypatch):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3,))  # so the prompt's key is the mean key
    model, hf, request = load("gpt2", n_inner=320), families.build("gpt2", n_inner=320), REQUESTS[1]
    first = tr.Editor(tr.Memit(layer=1, clamp=1), tokens=4000).on(model)
    path = first.matrix_name((1, "mlp"))
    free, held = (product(each.propose([request])[path]) for each in (first, first.gentler([request], [])))
    names = [request.subject, *(guard.subject for guard in lookalikes.guards(model, request))]
    seen = [oracle.seen(hf, hf.get_submodule(path), [ids]) for ids in model.tokenizer(names)["input_ids"]]
    own_key, *keys = (each[0][0, -1] for each in seen)
    assert_close(held @ own_key, free @ own_key)
    assert (torch.stack(keys) @ held.T).norm() < 0.2 * (torch.stack(keys) @ free.T).norm()


@pytest.mark.parametrize("key", ["specific", "fitted"])
def test_a_gentler_try_goes_on_from_the_stronger_one(key, monkeypatch):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3, 3, 6))
    model, request = load("llama"), REQUESTS[0]
    first = tr.Editor(tr.Rome(layer=1, clamp=2, key=key), tokens=TOKENS).on(model)
    gentler = first.gentler([], [request])

    def shift(attempt):
        ((found, _),) = attempt.propose([request]).values()
        return found

    strong, anew = shift(first), shift(gentler.afresh())
    few = replace(gentler.afresh(), method=replace(first.method, steps=1 + value_editing.RETRY_STEPS))
    warm, cold = shift(gentler), shift(few)
    assert float(warm.norm()) == pytest.approx(float(strong.norm()) / 2, rel=1e-3)
    assert not warm.equal(anew)
    assert (warm - strong / 2).norm() < (cold - strong / 2).norm()


@pytest.mark.parametrize("guard", [0, 0.5])
def test_memit_in_batches_equals_one_target_at_a_time(guard):
    many = {"guard_from": 2, "guard_full": 4} if guard else {}  # three requests are then half way to many
    model, hf = load("llama", num_hidden_layers=8), families.build("llama", num_hidden_layers=8)
    found = unchecked(model, REQUESTS, tr.Memit(layer=3, clamp=0.75, **many))
    assert list(found) == [f"model.layers.{layer}.mlp.down_proj" for layer in (2, 3)]
    projections = [hf.get_submodule(path) for path in found]
    before = [projection.weight.detach().clone() for projection in projections]
    requests = [oracle.Request(model.tokenizer, request, prefixes(model)[2::4]) for request in REQUESTS]
    moments = [ridged_moment(model, hf, path, guard) for path in found]
    oracle.memit(hf, hf.model.layers[3], projections, requests, moments, 4 * 48, 0.75)
    for change, projection, weight in zip(found.values(), projections, before, strict=True):
        assert_close(change, projection.weight - weight)


@pytest.mark.parametrize(("method", "rate", "bound"), [("ft", 8e-3, math.inf), ("ft-l", 2e-3, 8e-3)])
def test_fine_tuning(method, rate, bound):
    model, hf = load("gpt2"), families.build("gpt2")
    ((path, found),) = unchecked(model, REQUESTS[0], method, layer=1, strength=8).items()
    projection = hf.get_submodule(path)
    before = oracle.matrix(projection).clone()
    oracle.fine_tune(hf, projection, oracle.Request(model.tokenizer, REQUESTS[0], ()), rate, bound)
    assert_close(found, oracle.matrix(projection) - before)
    assert found.abs().max() <= bound * 1.0001


def test_statistics_come_in_one_pass_and_are_cached_by_the_weights(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("\n".join(fact.text for fact in tr.read_facts("builtin")))
    model, sites = load("llama", max_position_embeddings=131072), [(1, "attn"), (1, "mlp"), (3, "mlp")]
    calls, measure = [], statistics.second_moments
    monkeypatch.setattr(statistics, "second_moments", lambda *args: calls.append(args[3]) or measure(*args))

    def moments():
        measured = Statistics(model, tr.read_corpus(tmp_path / "text.txt"), 300)
        measured.prepare(sites)
        return [measured.moment(site) for site in sites]

    first = moments()
    (texts,) = calls
    assert sum(map(len, texts)) == 300
    for (layer, module), moment in zip(sites, first, strict=True):
        projection = model.hf.get_submodule(model.layout[f"{module}_projection"][layer])
        assert_close(moment, oracle.moment(model.hf, projection, texts), 1e-5)
    assert moments()[2].equal(first[2]) and len(calls) == 1
    model.hf.model.layers[0].mlp.down_proj.weight.data *= 2
    assert not moments()[2].equal(first[2])


def test_fewer_tokens_than_the_key_is_wide_give_a_stable_solve():
    model = load("gpt2")
    few, many = (tr.edit(model, REQUESTS[0], layer=1, strength=2, check=False, tokens=n) for n in (10, 2000))
    sizes = [product(*edit.changes.values()).norm() for edit in (few, many)]
    assert sizes[0] < 10 * sizes[1]


def test_the_sweep_runs_once_and_can_be_overruled(caplog, monkeypatch):
    monkeypatch.setattr("trace_remote.editing.tuning.read_edits", lambda name: tr.read_edits(name)[:2])
    caplog.set_level("INFO", "trace_remote")
    first, again = (tr.edit(load("llama", seed=5), REQUESTS[0], check=False).history[0] for _ in range(2))
    assert caplog.text.count("Choosing the layer") == 1
    assert first == again
    assert f"layer {first['edited_layers'][0]}, strength {first['strength']:g}" in caplog.text
    chosen = tr.edit(load("llama", seed=5), REQUESTS[0], layer=3, strength=1.5, check=False).history[0]
    assert (chosen["edited_layers"], chosen["strength"]) == ([3], 1.5)
    assert caplog.text.count("Choosing the layer") == 1


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("mixtral", {}, "mixture of experts: edit module='attn'"),
        ("deepseek_v3", {"layer": 2}, "another layer"),
        ("llama", {"layer": 4}, "from 0 to 3"),
        ("llama", {"method": "mend"}, "has to be trained"),
        ("llama", {"method": "grace"}, "choose from rome, memit, .*ft-l"),
        ("llama", {"strength": 0}, "above 0"),
        ("llama", {"clamp": math.nan}, "The clamp is nan"),
        ("llama", {"steps": 1.5}, "whole number"),
        ("llama", {"step": 30}, "write steps="),
        ("llama", {"method": "ft", "clamp": 3}, "no option 'clamp'"),
        ("llama", {"method": "memit", "key": "mean"}, "Only ROME"),
        ("llama", {"method": tr.Rome}, r"write Rome\(\)"),
        ("llama", {"method": tr.Rome(clamp=3), "strength": 4}, "give one of them"),
    ],
)
def test_impossible_settings_are_refused(name, options, cause):
    with pytest.raises(tr.TraceError, match=cause):
        tr.edit(load(name), REQUESTS[0], **options)
