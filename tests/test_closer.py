"""Heads, edges, the subject's top tokens and users' own patches, against plain hooks."""

import families
import numpy as np
import pytest
import torch
import xarray as xr
from agreement import NOISE, close, own, traced

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.models.model import PATHS

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")
FIRST = tr.Fact("{} is located in", "Kyoto", "Japan")
HYBRIDS = ("jamba", "lfm2")


def with_heads(truth, projections, heads, position, source, count=4):
    """p(object) by row, with these heads written over in the inputs of these output matrices."""

    def write(_, inputs):
        by_head = inputs[0].clone().view(1 + len(truth.noise), -1, count, inputs[0].shape[-1] // count)
        by_head[:, position, heads] = by_head[:1, position, heads] * (source == "clean")
        return by_head.view_as(inputs[0])

    hooks = [projection.register_forward_pre_hook(write) for projection in projections]
    try:
        return truth.p()
    finally:
        for hook in hooks:
            hook.remove()


def with_edges_cut(truth, layers, keys, monkeypatch):
    """The clean p(object), with those weights of eager attention set to zero and the rest scaled up."""
    softmax, length, calls = torch.nn.functional.softmax, len(truth.prompt + truth.answer) - 1, []

    def cutting(scores, *args, **kwargs):
        if scores.shape[-2:] == (length, length):
            if len(calls) in layers:
                scores = scores.clone()
                scores[..., len(truth.prompt) - 1, keys] = -torch.inf
            calls.append(True)
        return softmax(scores, *args, **kwargs)

    with monkeypatch.context() as patched:
        patched.setattr(torch.nn.functional, "softmax", cutting)
        p = truth.p()[0]
    assert len(calls) == truth.layers
    return p


def assert_heads_and_edges(name, path, monkeypatch):
    model = tr.load(families.build(name), tokenizer=families.tokenizer(), path=path)
    # Gemma 2's eager attention caps its scores, and its default one does not.
    eager = {"attn_logit_softcapping": None} if name == "gemma2" else {}
    hf = families.build(name, attn_implementation="eager", **eager)
    if name == "gemma3_multimodal":
        hf.set_attn_implementation("eager")
    ids = torch.arange(9)[None]
    if name == "falcon_alibi" and not torch.allclose(hf(ids).logits, model.hf(ids).logits, atol=1e-3):
        pytest.skip("this transformers adds ALiBi twice in Falcon's eager attention, which the oracle needs")
    truth = traced(families.oracle_of(name, hf), model.tokenizer, FACT)
    start, end = truth.span
    restored = own(tr.restore_heads(model, [FIRST, FACT], noise=NOISE), FACT)
    zeroed = own(tr.knockout_heads(model, [FIRST, FACT], positions="last"), FACT)
    for layer, head in ((0, 3), (1, 0), (2, 1), (3, 2)):
        projections = [hf.get_submodule(model.layout["attn_projection"][layer])]
        close(
            restored.p_head_restored[layer, head], with_heads(truth, projections, [head], end - 1, "clean")[1:].mean()
        )
        last = len(truth.prompt) - 1
        close(zeroed.p_head_zeroed[layer, head], with_heads(truth, projections, [head], last, "zero")[0])
    assert np.log(restored.p_head_restored).std() > 0.005

    cut = own(tr.knockout_edges(model, [FIRST, FACT], window=3), FACT).p_edge_cut
    keys = {"subject": [*range(start, end)], "others": [*range(start), *range(end, last)], "itself": [last]}
    for edge, layer in (("subject", 0), ("subject", 2), ("others", 1), ("itself", 3)):
        close(
            cut.sel(edge=edge, layer=layer), with_edges_cut(truth, range(layer - 1, layer + 2), keys[edge], monkeypatch)
        )


@pytest.mark.parametrize("name", [name for name in families.FAMILIES if name not in HYBRIDS])
def test_heads_and_edges_in_every_family(name, monkeypatch):
    assert_heads_and_edges(name, None, monkeypatch)


@pytest.mark.parametrize("path", PATHS[1:])
def test_heads_and_edges_on_every_path(path, monkeypatch):
    assert_heads_and_edges("llama", path, monkeypatch)


@pytest.mark.parametrize("name", HYBRIDS)
def test_layers_without_attention_are_refused(name):
    model = tr.load(families.build(name), tokenizer=families.tokenizer())
    for experiment in (tr.restore_heads, tr.knockout_edges):
        with pytest.raises(tr.TraceError, match="no ordinary attention"):
            experiment(model, FACT)


def test_an_edge_that_a_prompt_lacks_is_missing(tiny):
    cut = tr.knockout_edges(tiny, tr.Fact("{}", "Peru", "is")).p_edge_cut[0, 0]
    assert list(cut.notnull().all("layer").values) == [False, False, True]


def test_the_lens_reads_each_layer_through_the_head(tiny):
    found = own(tr.lens(tiny, FACT, top=3), FACT)
    ids = torch.tensor([tiny.tokenizer(FACT.prompt).input_ids])
    for layer, block in enumerate(tiny.hf.model.layers):
        states = []
        with block.register_forward_hook(lambda _, inputs, output, states=states: states.append(output)):
            tiny.hf(ids)
        logits = tiny.hf.lm_head(tiny.hf.model.norm(states[0][0, int(found.subject_end) - 1]))
        assert list(found.subject_tokens.values[layer]) == tiny.tokens.texts(logits.topk(3).indices.tolist())


@pytest.mark.parametrize("path", PATHS)
def test_own_patches(path, tmp_path):
    hf = families.build("llama")
    model = tr.load(hf, tokenizer=families.tokenizer(), path=path)
    truth = traced(families.oracle_of("llama", hf), model.tokenizer, FACT)
    first, second = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    branches = {
        "mine": [tr.Patch("hidden", 1, 0, first), tr.Patch("mlp", [1, 3], [-1, -2], second.numpy())],
        "window": tr.Patch("mlp", range(3)),
        "all heads": tr.Patch("attn", [0, 1], heads=range(4)),
        "attention": tr.Patch("attn", [0, 1]),
        7: tr.Patch("attn", 2, "last", "zero", heads=[0, 2]),
        "top": tr.Patch("hidden", 3, "all", first),
    }
    found = tr.patch(model, [FIRST, FACT], branches, noise=NOISE, store=tmp_path)
    assert list(found.branch.values) == list(map(str, branches))
    p, last = own(found, FACT).p_patched, len(truth.prompt) - 1
    edits = [("hidden", 1, lambda states: states[:, 0].copy_(first))]
    edits += [("mlp", layer, lambda states: states[:, last - 1 : last + 1].copy_(second)) for layer in (1, 3)]
    close(p.sel(branch="mine"), truth.p(edits)[1:].mean())
    close(p.sel(branch="top"), truth.p([("hidden", 3, lambda states: states[:, : last + 1].copy_(first))])[1:].mean())
    close(p.sel(branch="window"), truth.restored("mlp", truth.span[1] - 1, 1, window=3))
    close(p.sel(branch="all heads"), p.sel(branch="attention"))
    zeroed = with_heads(truth, [hf.model.layers[2].self_attn.o_proj], [0, 2], last, "zero")
    close(p.sel(branch="7"), zeroed[1:].mean())
    clean = tr.patch(model, FACT, {"mine": branches["mine"], 7: branches[7]}, store=tmp_path)
    close(clean.p_patched[0, 0], [truth.p(edits)[0], zeroed[0]])
    assert len(tr.open_store(tmp_path).runs) == 2


@pytest.mark.parametrize(
    ("patches", "cause"),
    [
        (lambda: tr.Patch("mlp", 4, value="zero"), "from 0 to 3"),
        (lambda: tr.Patch("mlp", -1), "from 0 up"),
        (lambda: tr.Patch("mlp", 1, 50, "zero"), "tokens"),
        (lambda: tr.Patch("mlp", 1, value=[1.0]), "32 finite numbers"),
        (lambda: tr.Patch("mlp", 1, value="corrupted"), "pass noise"),
        (lambda: tr.Patch("mlp", 1, heads=0), "Heads belong"),
        (lambda: tr.Patch("attn", 1, value="zero", heads=4), "from 0 to 3"),
        (lambda: [tr.Patch("attn", 1, heads=0), tr.Patch("attn", 1, "subject", "zero", heads=1)], "twice"),
    ],
)
def test_impossible_patches_are_refused(tiny, patches, cause):
    with pytest.raises(tr.TraceError, match=cause):
        tr.patch(tiny, FACT, {"a": patches()})


def test_effects_follow_their_definitions(tiny):
    restored, zeroed = tr.restore_heads(tiny, [FACT, FIRST], noise=NOISE), tr.knockout_heads(tiny, [FACT, FIRST])
    edges = tr.knockout_edges(tiny, [FACT, FIRST])
    for found, expected in (
        (tr.analysis.head_effects(restored).effect, restored.p_head_restored - restored.p_corrupted),
        (tr.analysis.head_effects(zeroed).effect, -(zeroed.p_head_zeroed - zeroed.p_clean)),
        (tr.analysis.edge_effects(edges).change, 100 * (edges.p_edge_cut - edges.p_clean) / edges.p_clean),
    ):
        np.testing.assert_allclose(found, expected.mean("prompt"), rtol=1e-3, atol=1e-5 * abs(expected).max().item())


def test_the_commands_store_and_report_models_of_other_shapes(tiny_folder, tiny_facts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{fact.prompt}\t{fact.subject}\t{fact.object}" for fact in tiny_facts[:2]]
    (tmp_path / "f.tsv").write_text("\n".join(["prompt\tsubject\tobject", *rows]))
    other = families.build("gpt2", num_hidden_layers=2, num_attention_heads=2)
    other = tr.load(other, tokenizer=families.tokenizer(), name="other")
    for command in ("heads", "edges", "lens"):
        assert main([command, str(tiny_folder), "--facts", "f.tsv", "-n", "2"]) == 0
        assert (tmp_path / "store" / f"{command}-report" / "index.html").exists()
    for experiment in (tr.knockout_heads, tr.knockout_edges, tr.lens):
        returned = experiment(other, FACT, store="store")
    xr.testing.assert_equal(returned, tr.lens(other, FACT))
    assert main(["report"]) == main(["export", "all.csv"]) == 0
    page = (tmp_path / "store" / "report" / "index.html").read_text()
    assert page.count("data:image/png") == 5
    assert "other: layer" in page
