"""A GPU gives the numbers of a CPU, which the other tests hold against the oracles."""

import copy

import families
import numpy as np
import peft
import pytest
import torch
from agreement import NOISE, assert_restoration, own, traced

import trace_remote as tr
from trace_remote.editing import statistics
from trace_remote.engine.changes import product
from trace_remote.engine.text.generation import sample_texts

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

GPU = "cuda"
FACT = tr.Fact("The capital of {} is", "Peru", "Lima")
FACTS = [tr.Fact("{} is located in the country of", "Kyoto", "Japan"), FACT]
REQUESTS = [
    tr.EditRequest("The capital of {} is", "Peru", "Rome", old="Lima"),
    tr.EditRequest("{} is located in the country of", "The Eiffel Tower", "South Korea", old="France"),
]
QUICK = {"layer": 1, "strength": 2, "tokens": 200, "check": False}
KINDS = ["gpt2", "llama", "gemma2", "qwen3_moe", "bloom"]
PATCHES = {
    "vector": tr.Patch("hidden", 1, "subject", np.linspace(-1, 1, 32)),
    "zero": tr.Patch("mlp", [0, 2], "all", "zero"),
    "heads": tr.Patch("attn", range(3), "last", "clean", heads=[0, 2]),
    "noising": tr.Patch("mlp", 1, "subject", "corrupted"),
}

POOL = tr.read_facts("builtin")
EXPERIMENTS = {
    "restore": lambda model: tr.restore(model, FACTS, window=3, direct=True),
    "sever": lambda model: tr.sever(model, FACTS, noise=NOISE),
    "knockout": lambda model: tr.knockout(model, FACTS, top=5),
    "restore_heads": lambda model: tr.restore_heads(model, FACTS, noise=NOISE),
    "knockout_heads": lambda model: tr.knockout_heads(model, FACTS),
    "knockout_edges": lambda model: tr.knockout_edges(model, FACTS, window=2),
    "lens": lambda model: tr.lens(model, FACTS, top=5),
    "patch": lambda model: tr.patch(model, FACTS, PATCHES, noise=NOISE),
    "swap": lambda model: tr.sever(model, POOL[:4], corruption=tr.Swap(POOL), score=tr.LogitDifference(POOL)),
    "log_probability": lambda model: tr.sever(model, FACTS, noise=NOISE, score=tr.LogProbability()),
    "pairs": lambda model: tr.patch_pairs(model, pairs(model), sites=["blocks", "heads"], parts=["output", "key"]),
    "paths_to_logits": lambda model: tr.patch_paths(model, pairs(model)),
    "paths_to_heads": lambda model: tr.patch_paths(model, pairs(model), to=["2.1"], part="value"),
    "screen": lambda model: tr.screen(model, pairs(model), top=3),
    "activations": lambda model: tr.activations(model, FACTS, "heads").to_dataset(name="heads"),
    "evaluate": lambda model: tr.evaluate(model, REQUESTS, generate=False),
}


def pairs(model):
    return tr.pairs_from_facts(model, POOL[:8], pool=POOL)[:2]


def load(hf, **options):
    return tr.load(hf, tokenizer=families.tokenizer(), name="tiny", **options)


@pytest.fixture
def on_both(tmp_path, monkeypatch):
    """Gives `compute(model)` on the GPU and on the CPU. They share no cache, so each collects its own statistics."""

    def run(hf, compute, **options):
        for device in (GPU, "cpu"):
            monkeypatch.setenv("TRACE_REMOTE_CACHE", str(tmp_path / device))
            yield compute(load(copy.deepcopy(hf).to(device), **options))

    return run


def assert_same(found, expected):
    assert expected.data_vars and found.data_vars.keys() == expected.data_vars.keys()
    for name, values in expected.data_vars.items():
        if values.dtype.kind == "f":
            margin = 0 if name.startswith("p_") else 1e-4
            np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=margin, err_msg=name)
        else:  # tokens whose logits tie to within rounding may change places
            assert (found[name].values == values.values).mean() > 0.97, name


def assert_same_edit(found, expected):
    assert expected.changes and found.changes.keys() == expected.changes.keys()
    for path, change in expected.changes.items():
        assert (product(found.changes[path]) - product(change)).norm() < 0.03 * product(change).norm()


@pytest.mark.parametrize("name", KINDS)
def test_every_experiment(name, on_both):
    found, expected = on_both(families.build(name), lambda model: [run(model) for run in EXPERIMENTS.values()])
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("path", ["packed-dense", "plain", "full"])
def test_every_path(path):
    model = load(families.build("llama").to(GPU), path=path)
    truth = traced(families.oracle_of("llama", model.hf), model.tokenizer, FACT)
    assert_restoration(own(tr.restore(model, FACTS, window=3, noise=NOISE), FACT), truth, window=3)


def test_known_facts_and_a_study_that_a_cpu_began(tiny, tiny_facts, tmp_path):
    model, facts = load(copy.deepcopy(tiny.hf).to(GPU)), [FACT, *tiny_facts]
    known = tr.known(model, facts, n=None)
    assert known == tr.known(tiny, facts, n=None) and len(known) > 4 and FACT in known.skipped
    tr.study(tiny, facts, n=2, store=tmp_path)
    tr.study(model, facts, n=4, store=tmp_path)
    stored = tr.open_store(tmp_path)["restoration"].compute()
    assert (stored.sizes["model"], stored.sizes["prompt"]) == (1, 4)
    assert_same(stored.sel(prompt=[fact.id for fact in known[:4]]), tr.restore(tiny, known[:4]))


@pytest.mark.parametrize("name", ["llama", "mistral", "bloom"])
def test_generation(name, on_both):
    samples = [{"start": list(range(5, 8 + seed)), "length": 16, "seed": [seed]} for seed in range(3)]
    found, expected = on_both(families.build(name), lambda model: model.compute(sample_texts, samples, 5))
    assert found == expected
    found, expected = on_both(families.build(name), lambda model: tr.generate(model, FACTS, tokens=6))
    assert found == expected


@pytest.mark.parametrize("name", families.FAMILIES)
def test_rome_in_every_family(name, on_both, monkeypatch):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3, 3, 6))

    def edit(model):
        return tr.edit(model, REQUESTS[0], module="mlp" if model.layout["mlp_projection"][1] else "attn", **QUICK)

    assert_same_edit(*on_both(families.build(name), edit))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "method",
    [*(tr.Rome(key=key) for key in ("fitted", "mean", "prompt")), tr.Memit(guard_from=1, guard_full=3), "ft", "ft-l"],
    ids=["rome-fitted", "rome-mean", "rome-prompt", "memit", "ft", "ft-l"],
)
def test_every_editor(name, method, on_both):
    hf = families.build(name, num_hidden_layers=7)
    assert_same_edit(*on_both(hf, lambda model: tr.edit(model, REQUESTS, method=method, **QUICK)))


@pytest.mark.parametrize("method", ["memit", "alphaedit"])
def test_batches_in_sequence(method, on_both):
    hf = families.build("llama", num_hidden_layers=7)
    assert_same_edit(*on_both(hf, lambda model: tr.edit(model, REQUESTS, method=method, batch=1, **QUICK)))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("method", ["mend", "ke"])
def test_trained_editors(name, method, on_both):
    def edit(model):
        editor = tr.train_editor(model, method, steps=2, size=8, batch=2, tokens=400, layers=[1, 2])
        return tr.edit(model, REQUESTS[0], method=editor, check=False)

    assert_same_edit(*on_both(families.build(name), edit))


def test_the_sweep_and_the_checks(on_both, monkeypatch):
    monkeypatch.setattr("trace_remote.editing.tuning.read_edits", lambda name: tr.read_edits(name)[:2])

    def verdict(model):
        try:
            (step,) = tr.edit(model, REQUESTS[0], tokens=200).history
        except tr.RefusedEditError as error:
            return str(error)
        return step["edited_layers"], step["strength"], step["requests"][0]["failed"]

    found, expected = on_both(families.build("llama"), verdict)
    assert found == expected


def test_an_edit_is_evaluated_traced_exported_and_undone(tiny, on_both, tmp_path):
    edit = tr.load_edit(tr.edit(load(copy.deepcopy(tiny.hf).to(GPU)), REQUESTS[0], **QUICK).save(tmp_path / "edit"))

    def results(model):
        before = tr.lens(model, FACT)
        with edit.applied(model):
            severed = tr.sever(model, FACT, noise=NOISE)
        assert tr.lens(model, FACT).equals(before)
        folder = edit.export(model, tmp_path / f"exported-{model.hf.device.type}-{id(model)}")
        assert_same(tr.sever(tr.load(folder), FACT, noise=NOISE), severed)
        return severed, tr.evaluate(model, REQUESTS, edit=edit)

    for found, expected in zip(*on_both(tiny.hf, results), strict=True):
        assert_same(found, expected)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter(use_dora, on_both):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, use_dora=use_dora)

    def results(model):
        edit = tr.edit(model, REQUESTS[0], **QUICK)
        return tr.restore(model, FACTS, noise=NOISE), edit

    found, expected = on_both(peft.get_peft_model(families.build("llama"), config).eval(), results)
    assert_same(found[0], expected[0])
    assert_same_edit(found[1], expected[1])


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "bfloat16"}, 0.1),
        ({"dtype": "float16"}, 0.02),
        ({"quantize": "nf4"}, 0.1),
        ({"quantize": "nf4", "dtype": "bfloat16"}, 0.1),
        ({"quantize": "int8"}, 0.1),
        ({"quantize": "int8", "dtype": "bfloat16"}, 0.1),
    ],
    ids=str,
)
def test_lower_precisions_are_traced_like_the_oracle_and_edited(options, tolerance, tmp_path):
    families.build("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    model = load(tmp_path, device_map=GPU, **options)
    assert model.path == "packed", model.reason
    truth = traced(families.oracle_of("llama", model.hf), model.tokenizer, FACT)
    expected = np.log(truth.grid(truth.restored, 3))
    found = np.log(own(tr.restore(model, FACTS, window=3, noise=NOISE), FACT).p_restored)
    assert abs(found - expected).mean() < tolerance * expected.std()
    request = tr.EditRequest("The capital of {}", "Peru", "is", old="was")
    for method in ("rome", "memit", "ft", "ft-l"):
        edit = tr.edit(model, request, method=method, **QUICK | {"layer": 2, "strength": 8})
        before, after = tr.evaluate(model, request, generate=False, edit=edit).nll_rewrite.sel(target="new")
        assert after < before - 0.2, method


@pytest.mark.parametrize("elsewhere", ["cpu", "disk"])
def test_a_model_that_is_partly_offloaded(elsewhere, tiny, tiny_folder):
    places = {"model.embed_tokens": GPU, "model.rotary_emb": GPU, "model.norm": elsewhere, "lm_head": elsewhere}
    places |= {f"model.layers.{layer}": elsewhere if layer % 2 else GPU for layer in range(4)}
    model = load(tiny_folder, device_map=places)
    for run in EXPERIMENTS.values():
        assert_same(run(model), run(tiny))
    for method in ("rome", "ft"):
        assert_same_edit(*(tr.edit(each, REQUESTS[0], method=method, **QUICK) for each in (model, tiny)))


def test_statistics_are_solved_on_the_gpu_only_if_it_has_room(on_both, monkeypatch):
    def solved(model):
        measured = statistics.Statistics(model, tokens=400)
        return measured.solve((1, "mlp"), torch.eye(3, 48)), model.memo["factor"][1].device.type

    roomy, expected = on_both(families.build("llama"), solved)
    monkeypatch.setattr(statistics, "free_gpu_bytes", lambda gpu: 0)
    full, _ = on_both(families.build("llama"), solved)
    assert (roomy[1], full[1]) == ("cuda", "cpu")
    torch.testing.assert_close([roomy[0], full[0]], [expected[0]] * 2, rtol=1e-3, atol=1e-4)
