"""Patching between two prompts gives the numbers of plain hooks, for every site on every family that has it."""

import functools
import json

import families
import numpy as np
import pytest
import torch
from families import FAMILIES
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from pair_oracle import QKV, PairOracle

import trace_remote as tr

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAIR = tr.Pair("The capital of X is", "The capital of Z is", ["Lima", "a"], "Oslo")
SHORT = tr.Pair("Q is in the", "K is in the", "city", "of", labels={"verb": "is"})


def ids_of(text):
    return families.tokenizer()(text)["input_ids"]


class Truth:
    """One pair on one model."""

    def __init__(self, oracle, pair, direction="denoise"):
        self.oracle, self.clean, corrupted = oracle, ids_of(pair.clean), ids_of(pair.corrupted)
        self.source, self.base = (self.clean, corrupted) if direction == "denoise" else (corrupted, self.clean)
        self.texts = [[ids_of(f" {text}") for text in texts] for texts in (pair.answers, pair.foils)]
        self.everywhere = range(len(self.clean))

    def scores(self, edits_for):
        return self.oracle.scores(self.clean, self.base, *self.texts, edits_for)

    def patched(self, place, tokens=None):
        edits = self.oracle.copying(self.source, [place], tokens or self.everywhere)
        return self.scores(lambda after: edits)

    def path(self, sender, receivers=(), part=None):
        return self.scores(self.oracle.along_path(self.base, self.source, sender, receivers, part))


def assert_scores(found, expected):
    np.testing.assert_allclose(found.values.ravel(), expected, atol=2e-4, rtol=1e-4)


@functools.lru_cache(4)
def loaded(name, path=None):
    hf = families.build(name).to(DEVICE)
    return tr.load(hf, tokenizer=families.tokenizer(), path=path), PairOracle(name, hf)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_site_agrees_with_the_oracle(name):
    model, oracle = loaded(name)
    truth, last = Truth(oracle, PAIR), len(ids_of(PAIR.clean)) - 1
    assert sorted(map(len, truth.texts[0] + truth.texts[1]))[::2] == [1, pytest.approx(4, abs=2)]

    def run(function, **options):
        return function(model, [SHORT, PAIR], **options).sel(prompt=PAIR.id)

    blocks = run(tr.patch_pairs, positions=[-2, -1])
    assert_scores(blocks.score_corrupted, truth.scores(lambda after: ()))
    for module, position, layer in (("hidden", last - 1, 1), ("attn", last, 2), ("mlp", last - 1, 0)):
        cell = blocks.score_patched.sel(module=module, position=position, layer=layer)
        assert_scores(cell, truth.patched((module, layer, None), [position]))

    if oracle.inside["neurons"]:
        neurons = run(tr.patch_pairs, sites="neurons", neurons=[(1, 7), (3, 20)]).score_neuron_patched
        assert_scores(neurons.sel(neuron="1.7"), truth.patched(("neurons", 1, 7)))
    else:
        with pytest.raises(tr.TraceError, match="no single set of neurons"):
            run(tr.patch_pairs, sites="neurons", neurons=[(1, 7), (2, 7)])

    if not oracle.inside["qkv"]:
        with pytest.raises(tr.TraceError, match="can't be told apart"):
            run(tr.patch_pairs, sites="heads", parts="key")
    if oracle.inside["heads"]:
        parts = ["output", *QKV] if oracle.inside["qkv"] else ["output"]
        heads = run(tr.patch_pairs, sites="heads", parts=parts, heads=[(1, 2), (3, 1)]).score_head_patched
        for part, (layer, head) in ((part, head) for part in parts for head in [(1, 2), (3, 1)]):
            place = ("heads" if part == "output" else part, layer, head)
            assert_scores(heads.sel(part=part, layer=layer, head=head), truth.patched(place))
    if oracle.inside["qkv"]:
        part, receivers = QKV[len(name) % 3], [(2, 0), (3, 3)]
        paths = run(tr.patch_paths, to=receivers, part=part, direction="denoise").score_path_patched
        assert_scores(paths.sel(layer=0, head=1), truth.path((0, 1), receivers, part))


@pytest.mark.parametrize("path", ["packed", "packed-dense", "plain", "full"])
def test_paths_agree_with_the_oracle_on_every_strategy(path):
    model, oracle = loaded("llama", path)
    truth = Truth(oracle, PAIR, "noise")
    direct = tr.patch_paths(model, [PAIR, SHORT]).score_path_patched.isel(prompt=0)
    for layer in (0, 3):
        assert_scores(direct.sel(layer=layer, head=2), truth.path((layer, 2)))
    for part, receivers in zip(QKV, ([(1, 0), (2, 1), (2, 3)], [(3, 1), (1, 2)], [(2, 0)]), strict=True):
        found = tr.patch_paths(model, [PAIR, SHORT], to=receivers, part=part).score_path_patched.isel(prompt=0)
        last = max(receivers)[0]
        for layer in {0, last - 1}:
            assert_scores(found.sel(layer=layer, head=3), truth.path((layer, 3), receivers, part))
        assert found.isel(layer=slice(last, None)).isnull().all()


def test_the_laws_of_pairs(tiny):
    found = tr.patch_pairs(tiny, SHORT, sites=["blocks", "heads"], parts=["key", "value"]).isel(model=0, prompt=0)
    hidden = found.score_patched.sel(module="hidden")
    np.testing.assert_allclose(hidden.isel(position=-1, layer=-1), found.score_clean, atol=1e-5)
    np.testing.assert_allclose(hidden.isel(position=0, layer=-1), found.score_corrupted, atol=1e-5)
    assert found.score_clean.sel(score="kl_divergence") < 1e-5 < found.score_corrupted.sel(score="kl_divergence")
    # Heads 0 and 1 share their keys and values, and so do 2 and 3.
    np.testing.assert_array_equal(found.score_head_patched[..., ::2], found.score_head_patched[..., 1::2])
    assert found.attrs["heads_per_key"] == 2
    swapped = tr.Pair(SHORT.corrupted, SHORT.clean, SHORT.foil, SHORT.answer)
    mirrored = tr.patch_pairs(tiny, swapped, direction="noise").score_patched.sel(score="logit_difference")
    np.testing.assert_allclose(-mirrored[0, 0], found.score_patched.sel(score="logit_difference"), atol=1e-5)


def test_large_logits_do_not_round_effects_away_in_bfloat16():
    def effects(dtype):
        hf = families.build("phi")
        hf.model.final_layernorm.bias.data[0], hf.lm_head.weight.data[:, 0] = 4, 32  # every logit is near 128
        model = tr.load(hf.to(torch.bfloat16).to(dtype), tokenizer=families.tokenizer())
        found = tr.patch_pairs(
            model, tr.Pair("The X is in", "The Z is in", "of", "in"), sites="heads", direction="noise"
        )
        return (found.score_head_patched - found.score_clean).sel(score="logit_difference").values

    exact = effects(torch.float32)
    assert abs(effects(torch.bfloat16) - exact).mean() < 0.1 < abs(exact).max()


def test_an_answer_that_begins_with_another_is_not_counted_twice(tiny):
    alone, both = (tr.Pair(SHORT.clean, SHORT.corrupted, answer, "of") for answer in ("city", ["city is", "city"]))
    found = tr.patch_pairs(tiny, [alone, both], positions="last").score_clean
    np.testing.assert_allclose(found[0, 0], found[0, 1])


SITES = ["hidden", "attn", "mlp", "heads", "neurons", *QKV]
PATCHES = st.tuples(
    st.sampled_from(SITES),
    st.integers(0, 3),
    st.integers(0, 3),
    st.sets(st.integers(0, 4), min_size=1),
    st.sampled_from(["clean", "corrupted", "zero", "vector", "add"]),
)


class Given(tr.Experiment):
    """Unlike `tr.patch`, it takes patches that can do nothing."""

    name = "given"

    def __init__(self, branches):
        self.branches = branches

    def grids(self, model, encoding):
        return {"patched": tr.Grid(lambda branch: self.branches[branch], branch=self.branches)}

    def settings(self):
        return {}


def slot(patch):
    return {"heads": "attn", "neurons": "mlp", **dict.fromkeys(QKV, "qkv")}.get(patch[0], patch[0]), patch[1]


@settings(max_examples=15, phases=[Phase.generate])
@given(
    st.lists(st.lists(PATCHES, min_size=1, max_size=4, unique_by=slot), min_size=1, max_size=4),
    st.sampled_from(["packed", "plain"]),
)
def test_random_branches_agree_with_the_oracle(branches, path):
    model, oracle = loaded("llama", path)
    pair = tr.Pair("The X is in", "The Z is in", "city", "of")
    truth, random = Truth(oracle, pair), np.random.default_rng(0)
    given_branches, expected = {}, []
    for label, branch in enumerate(branches):
        patches, edits = [], []
        assume(any(patch[4] != "corrupted" for patch in branch))
        for site, layer, index, tokens, value in branch:
            tokens, place = sorted({token % len(truth.clean) for token in tokens}), (site, layer, index)
            vector = random.normal(size=1 if site == "neurons" else 32 if site in SITES[:3] else 8).astype("f4")
            where = {"neurons": index} if site == "neurons" else {} if site in SITES[:3] else {"heads": index}
            where |= {"part": site} if site in QKV else {}
            module = "mlp" if site == "neurons" else "attn" if "heads" in where else site
            is_vector = value in ("vector", "add")
            patches.append(tr.Patch(module, layer, tokens, vector if is_vector else value, add=value == "add", **where))

            def write(x, tokens=tokens, vector=vector * is_vector, keeps=value == "add"):
                x[tokens] = x[tokens] * keeps + torch.from_numpy(vector).to(x)

            is_run = value in ("clean", "corrupted")
            edits += oracle.copying(ids_of(getattr(pair, value)), [place], tokens) if is_run else [(place, write)]
        given_branches[label] = tr.Branch(patches, into="corrupted")
        expected.append(truth.scores(lambda after, edits=edits: edits))
    found = tr.run(model, Given(given_branches), [pair, PAIR]).score_patched.isel(model=0, prompt=0)
    np.testing.assert_allclose(found.transpose("branch", "score"), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama", "opt"])
def test_activations_are_the_models_own(name):
    model, oracle = loaded(name)
    ids = ids_of(PAIR.corrupted)
    for site in SITES:
        found = tr.activations(model, [SHORT, PAIR], site, layers=[3, 1], run="corrupted").isel(model=0)
        assert found.layer.values.tolist() == [1, 3]
        assert found.sel(prompt=SHORT.id).isel(position=-1).isnull().all()
        own = found.sel(prompt=PAIR.id, layer=3).isel(head=3, neuron=slice(3, 4), missing_dims="ignore")
        np.testing.assert_allclose(own, oracle.read(ids, [(site, 3, 3)])[site, 3, 3].cpu(), atol=1e-5)


def test_vectors_from_activations_do_what_the_run_does(tiny):
    heads = tr.activations(tiny, SHORT, "heads").isel(model=0, prompt=0, layer=1, position=-1)
    neurons = tr.activations(tiny, SHORT, "neurons").isel(model=0, prompt=0, layer=2, position=-1)

    def patches(of_heads, of_neurons):
        return [tr.Patch("attn", 1, -1, of_heads, heads=[3, 0]), tr.Patch("mlp", 2, -1, of_neurons, neurons=[9, 4])]

    branches = {"given": patches(heads.sel(head=[3, 0]), neurons.sel(neuron=[9, 4])), "run": patches("clean", "clean")}
    found = tr.patch(tiny, SHORT, branches, into="corrupted").isel(model=0, prompt=0, score=0)
    assert found.score_patched[0] == pytest.approx(float(found.score_patched[1]), abs=1e-5)
    assert abs(found.score_patched[0] - found.score_corrupted) > 1e-3


def test_the_lens_reads_any_position(tiny):
    fact, hf = tr.Fact("The capital of {} is", "Peru", "Lima"), tiny.hf
    states = torch.from_numpy(tr.activations(tiny, fact).values[0, 0])
    expected = np.vectorize(families.tokenizer().decode)(hf.lm_head(hf.model.norm(states)).argmax(2))
    np.testing.assert_array_equal(tr.lens(tiny, fact, top=1, position="all").lens_tokens[0, 0, ..., 0], expected)
    np.testing.assert_array_equal(tr.lens(tiny, fact, top=1, position=-2).lens_tokens[0, 0, :, 0], expected[:, -2])


@pytest.mark.parametrize(("name", "sites"), [("llama", "heads"), ("bloom", "heads"), ("mistral", "neurons")])
def test_an_estimate_is_the_slope_of_the_exact_effect(name, sites):
    model, oracle = loaded(name)
    truth, place = Truth(oracle, PAIR, "noise"), (sites, 1, 2)
    found = tr.screen(model, [PAIR, SHORT], sites=sites, points=0, top=3, direction="noise").isel(model=0)
    change = oracle.read(truth.source, [place])[place] - oracle.read(truth.base, [place])[place]

    def moved(share):
        return truth.scores(lambda after: [(place, lambda x: x[: len(change)].add_(share * change))])[0]

    assert found.estimated_effect[0, 1, 2] == pytest.approx((moved(-0.02) - moved(0.02)) / 0.04, rel=0.02, abs=2e-4)
    alone = tr.screen(model, PAIR, sites=sites, points=0, top=1, direction="noise").estimated_effect[0, 0]
    np.testing.assert_allclose(alone, found.estimated_effect[0], atol=1e-5)
    strongest = np.unravel_index(np.argsort(-abs(found.estimated_effect.mean("prompt").values), None)[:3], alone.shape)
    if sites == "heads":
        assert found.score_head_patched[0, 0, 0].values[strongest].size == found.score_head_patched[0, 0].count() == 3
        assert not np.isnan(found.score_head_patched[0, 0, 0].values[strongest]).any()
    else:
        assert set(found.neuron.values) == {f"{layer}.{index}" for layer, index in zip(*strongest, strict=True)}


def test_several_points_average_the_slopes_between_the_two_prompts():
    model, oracle = loaded("llama")
    truth, hf, places = Truth(oracle, SHORT), oracle.hf, [("heads", 2, 1)]
    change = oracle.read(truth.source, places)[places[0]] - oracle.read(truth.base, places)[places[0]]
    ends = [hf.get_input_embeddings().weight[ids].detach() for ids in (truth.base, truth.source)]

    def slope(share):
        with hf.get_input_embeddings().register_forward_hook(lambda *_: ends[0].lerp(ends[1], share)[None]):
            edits = ([(places[0], lambda x, step=step: x.add_(step * change))] for step in (0.02, -0.02))
            above, below = (truth.scores(lambda after, own=own: own)[0] for own in edits)
        return (above - below) / 0.04

    found = tr.screen(model, SHORT, points=[0, 0.3, 1], top=1).estimated_effect[0, 0, 2, 1]
    assert found == pytest.approx(np.mean([slope(point) for point in (0, 0.3, 1)]), rel=0.02)


@pytest.mark.parametrize("index", [0, 1])
def test_transformer_lens_numbers(trained, shared, index):
    expected = json.loads((shared / "reference" / "pairs.json").read_text())[index]
    pair = tr.Pair(*(expected[name] for name in ("clean", "corrupted", "answer", "foil")))

    def run(**options):
        return tr.patch_pairs(trained(), pair, **options).isel(model=0, prompt=0).sel(score="logit_difference")

    def agrees(found, wanted):
        np.testing.assert_allclose(found, wanted, atol=1e-3)

    found = run(sites=["blocks", "heads"], parts=["output", *QKV])
    agrees([found.score_clean, found.score_corrupted], [expected["score_clean"], expected["score_corrupted"]])
    agrees(found.score_patched.sel(module="hidden").T[:-1], expected["denoise"]["block_input"][1:])
    for module in ("attn", "mlp"):
        agrees(found.score_patched.sel(module=module).T, expected["denoise"][module])
    for part, wanted in expected["denoise_heads"].items():
        agrees(found.score_head_patched.sel(part=part), wanted)
    agrees(run(sites="heads", direction="noise").score_head_patched[0], expected["noise_heads"]["output"])
