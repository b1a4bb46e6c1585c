"""Blocks that add one term or three, or whose terms can't be told apart, against the oracle."""

import functools
import re

import families
import numpy as np
import pytest
import torch
from agreement import NOISE, close, own, traced
from oracle import Oracle

import trace_remote as tr
from trace_remote.cli import views

FACT = tr.Fact("{} is in", "Peru", "Lima")
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
GRANITE = families.LLAMA | {"num_local_experts": 4, "shared_intermediate_size": 24, "residual_multiplier": 0.3}
GRANITE_TERMS = {"attn": "self_attn", "experts": "block_sparse_moe", "shared_mlp": "shared_mlp"}
GEMMA = families.GEMMA3 | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": families.VOCABULARY}
GEMMA |= {"num_kv_shared_layers": 2}
MODELS = {  # the config, the blocks, the path, and each term's module
    "mamba": ({"state_size": 4}, "backbone.layers", "plain", {"mamba": "mixer"}),
    "nemotron_h": (
        families.HEADS
        | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"], "chunk_size": 8}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 4, "n_groups": 1},
        "model.layers",
        "plain",
        {"mamba": "mixer:Mamba", "mlp": "mixer:MLP", "attn": "mixer:Attention"},
    ),
    "falcon_h1": (
        families.HEADS | MAMBA | {"mamba_d_ssm": 64, "ssm_out_multiplier": 0.4, "attention_out_multiplier": 0.6},
        "model.layers",
        "plain",
        {"mamba": "mamba", "attn": "self_attn", "mlp": "feed_forward"},
    ),
    "granitemoeshared": (GRANITE, "model.layers", "plain", GRANITE_TERMS),
    "granitemoehybrid": (
        GRANITE | MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
        "model.layers",
        "plain",
        {"mamba": "mamba"} | GRANITE_TERMS,
    ),
    "gemma4_text": (
        GEMMA | {"global_head_dim": 8},
        "model.layers",
        "full",
        families.POST_NORMS | {"per_layer_input": "post_per_layer_input_norm"},
    ),
    "gemma3n_text": (GEMMA | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4}, "model.layers", "full", {}),
    "opt": (
        {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
        "model.decoder.layers",
        "plain",
        {},
    ),
}


def build(name, **config):
    hf = families.random_model(name, MODELS[name][0] | config)
    for path, buffer in hf.named_buffers():
        if path.endswith("layer_scalar"):  # Gemma 4 multiplies a block's whole output by it
            buffer.fill_(0.8)
    return hf


@functools.cache
def loaded(name):
    return tr.load(build(name), tokenizer=families.tokenizer(), name=name)


def truth_of(name):
    _, blocks, _, terms = MODELS[name]
    return traced(Oracle(loaded(name).hf, blocks, **terms), families.tokenizer(), FACT)


@pytest.mark.parametrize("name", MODELS)
def test_each_term_is_restored_as_the_oracle_does(name):
    model, truth, (_, _, path, terms) = loaded(name), truth_of(name), MODELS[name]
    assert (model.terms, model.path) == (tuple(terms), path), model.reason
    result = own(tr.restore(model, FACT, window=2, noise=NOISE), FACT)
    assert list(result.module.values) == ["hidden", *terms]
    close([result.p_clean, result.p_corrupted], [truth.p()[0], truth.p()[1:].mean()])

    def restored(module, position, layer):
        layers = [at for at in truth.window(module, layer, 2) if truth.oracle.sites[module][at] is not None]
        return truth.p(truth._restoring(module, position, layers))[1:].mean() if layers else np.nan

    positions = [truth.span[1] - 1, len(truth.prompt) - 1]
    for module in result.module.values:
        expected = np.array([[restored(module, position, layer) for layer in range(4)] for position in positions])
        assert np.nanmax(abs(np.log(expected / float(result.p_corrupted)))) > 0.01, f"{module} is too weak to test"
        close(result.p_restored.sel(module=module, position=positions), expected)


@pytest.mark.parametrize(("name", "module"), [("nemotron_h", "mamba"), ("gemma3n_text", "hidden")])
def test_activations_and_added_vectors(name, module, tmp_path):
    model, truth, seen = loaded(name), truth_of(name), []
    vector = torch.linspace(-3, 3, model.width)

    def add(states):
        seen.append(states[0].flatten(1)[: len(truth.prompt)].clone())
        states[:, 1] += vector.view_as(states[0, 1])

    expected = truth.p([(module, 0, add)])[0]
    close(tr.patch(model, FACT, {"added": tr.Patch(module, 0, 1, vector, add=True)}).p_patched.item(), expected)
    read = tr.activations(model, FACT, site=module).sel(layer=0).squeeze()
    np.testing.assert_allclose(read, seen[0], rtol=1e-4, atol=1e-4)
    selection = tr.known(model, FACT, keep_unknown=True, store=tmp_path).stored["selection"]
    close(selection.p_clean.values, truth.p()[0])


@pytest.mark.parametrize("name", ["mamba", "nemotron_h"])
def test_the_lens_reads_each_layers_state(name):
    model, truth = loaded(name), truth_of(name)
    found = own(tr.lens(model, FACT, top=1), FACT).subject_tokens.values.ravel()
    for layer, token in enumerate(found):
        seen = []
        edits = [("hidden", layer, lambda states, seen=seen: seen.append(states.clone()))]
        edits += [("hidden", 3, lambda states, seen=seen: states.copy_(seen[0]))]
        logits = truth.oracle.logits(truth.prompt, edits=edits)[0, truth.span[1] - 1]
        assert [token] == model.tokens.texts([int(logits.argmax())])


def test_pairs_are_patched_by_term():
    pair = tr.Pair(clean="It is in", corrupted="It is of", answer="Lima", foil="Rome")
    results = tr.patch_pairs(loaded("nemotron_h"), [pair])
    assert "Mamba" in [axes.get_title() for axes in tr.report.pair_maps(results).axes]
    scores = results.score_patched.sel(score="probability").squeeze()
    has_term = scores.notnull().any("position")
    assert has_term.sel(module=["mamba", "mlp", "attn"]).values.tolist() == [[1, 0, 0, 0], [0, 1, 0, 1], [0, 0, 1, 0]]


@pytest.mark.parametrize("name", ["mamba", "falcon_h1", "granitemoeshared", "gemma4_text"])
def test_rounding_does_not_change_the_terms(name):
    assert tr.load(build(name).bfloat16(), tokenizer=families.tokenizer()).terms == tuple(MODELS[name][3])


@pytest.mark.parametrize("name", ["nemotron_h", "gemma4_text", "gemma3n_text"])
def test_check_finds_the_terms(name, tmp_path):
    loaded(name).hf.config.save_pretrained(tmp_path)
    families.tokenizer().save_pretrained(tmp_path)
    found = tr.check(str(tmp_path), device_map="cpu")
    assert list(found.modules) == ["embedding", "hidden", *MODELS[name][3], "head"]


@pytest.mark.parametrize(
    ("name", "call", "cause"),
    [
        ("falcon_h1", lambda model: tr.sever(model, FACT), "traced as mamba, attn, mlp"),
        ("falcon_h1", lambda model: tr.run(model, tr.Controls(), FACT), "attention and an MLP alone"),
        ("mamba", lambda model: tr.knockout(model, FACT), "traced as mamba"),
        ("granitemoeshared", lambda model: tr.restore_heads(model, FACT), "Heads and edges need"),
        ("granitemoeshared", lambda model: tr.knockout_edges(model, FACT), "Heads and edges need"),
        ("falcon_h1", lambda model: tr.edit(model, tr.EditRequest("{} is in", "Peru", "Asia")), "Edits need"),
        ("gemma4_text", lambda model: tr.lens(model, FACT), "do more than add"),
        ("opt", lambda model: tr.patch(model, FACT, {"a": tr.Patch("mlp", 1, value="zero")}), "only hidden states"),
        ("nemotron_h", lambda model: tr.patch(model, FACT, {"a": tr.Patch("mlp", 0, value="zero")}), "layers 1, 3"),
        ("mamba", lambda model: tr.load(model.hf, tokenizer=model.tokenizer, path="packed"), "Leave path unset"),
    ],
)
def test_what_needs_attention_and_an_mlp_is_refused(name, call, cause):
    with pytest.raises(tr.TraceError, match=cause):
        call(loaded(name))


def test_a_study_gives_no_verdict_on_such_models_and_keeps_that_of_others(tiny, tmp_path, caplog):
    options = {"store": tmp_path, "samples": 1, "keep_unknown": True}
    usual = tr.study(tiny, [FACT], 1, experiments=[tr.Controls(), tr.Restoration()], **options).results
    for name in ("falcon_h1", "gemma3n_text"):
        assert list(tr.study(loaded(name), [FACT], 1, **options).results) == ["selection", "restoration"]
    assert "leaves out what sets attention against the MLP: controls, severing, knockout" in caplog.text
    store = tr.open_store(tmp_path)
    *about_tiny, falcon, gemma = sentences = sorted(tr.analysis.verdicts(store), key=lambda said: "no verdict" in said)
    assert about_tiny == tr.analysis.verdicts(usual)
    assert falcon.startswith("falcon_h1 has no verdict") and "mamba, attn, mlp" in falcon
    assert "only hidden states" in gemma and "swapped subject" in gemma
    assert list(tr.analysis.early_effects(store).model.values) == ["tiny"]
    with pytest.raises(tr.TraceError, match="no verdict"):
        tr.analysis.early_effects(store["restoration"].sel(model="falcon_h1", module=["attn", "mlp"]))
    for name, titles in {"tiny": "Hidden state,Attention,MLP", "falcon_h1": "Hidden state,Mamba,Attention,MLP"}.items():
        figure = tr.report.fact_maps(store["restoration"].sel(model=name))
        assert [axes.get_title() for axes in figure.axes if axes.get_title()] == titles.split(",")
    page = tr.report.write(store, tmp_path / "report")
    assert sorted(page.sentences) == sorted(sentences)
    assert (tmp_path / "report" / "restoration-falcon_h1.png").exists()
    assert "No option says" not in page.read_text()


def test_the_terminal_shows_each_term(capsys):
    views.show_trace(tr.restore(loaded("nemotron_h"), FACT, window=1, noise=NOISE))
    assert re.findall(r"(\w+): strongest [+-]\d", capsys.readouterr().out) == ["hidden", "mamba", "mlp", "attn"]
