"""A result belongs to the model as it is at that moment, and the model and the process are left as they were found."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import families
import numpy as np
import pytest
import torch
from agreement import NOISE, assert_restoration, own, traced
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.editing.texts import model_cache
from trace_remote.witness import Witness

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")
REQUEST = tr.EditRequest("The capital of {} is", "Peru", "Rome")
QUICK = {"layer": 1, "strength": 2, "tokens": 100, "check": False}
VECTOR = torch.linspace(-1, 1, 32)


def load(name="gpt2", **config):
    return tr.load(families.build(name, **config), tokenizer=families.tokenizer(), name="tiny")


def live_p(model, fact=FACT):
    """By the model's own forward pass."""
    ids = model.tokenizer(fact.text, return_tensors="pt").input_ids
    start = len(model.tokenizer(fact.prompt).input_ids)
    with torch.no_grad():
        log_p = model.hf(ids).logits[0, start - 1 : -1].log_softmax(1)
    return float(log_p.gather(1, ids[0, start:, None]).sum().exp())


def clean_p(model, store=None):
    return tr.restore(model, FACT, positions="subject_last", noise=NOISE, store=store).p_clean.item()


def runs_in(store):
    return len(tr.open_store(store).runs)


def hook(path, function, pre=False):
    def alter(hf):
        module = hf.get_submodule(path)
        if pre:
            return module.register_forward_pre_hook(lambda _, args: (function(args[0]), *args[1:])).remove
        return module.register_forward_hook(lambda _, args, output: function(output)).remove

    return alter


def attribute(path, name, make):
    def alter(hf):
        module = hf.get_submodule(path)
        before = getattr(module, name)
        setattr(module, name, make(before))
        return lambda: setattr(module, name, before)

    return alter


def global_hook(hf):
    target = hf.transformer.h[1].mlp
    register = torch.nn.modules.module.register_module_forward_hook
    return register(lambda module, args, output: output * 3 if module is target else None).remove


def patched_class(hf):
    kind = type(hf.transformer.h[0].mlp.act)
    before, kind.forward = kind.forward, lambda self, x: x.tanh()
    return lambda: setattr(kind, "forward", before)


def patched_function(hf):
    before = torch.nn.functional.layer_norm
    torch.nn.functional.layer_norm = lambda *args, **options: 1.2 * before(*args, **options)
    return lambda: setattr(torch.nn.functional, "layer_norm", before)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


ALTERATIONS = {
    "before a fused activation": hook("transformer.h.2.mlp.c_fc", lambda output: output / 2),
    "zeroed MLP": hook("transformer.h.2.mlp", lambda output: output * 0),
    "steering": hook("transformer.h.1", lambda output: output + VECTOR),
    "steering of the last block": hook("transformer.h.3", lambda output: output + VECTOR),
    "steering at one position": hook(
        "transformer.h.1", lambda x: x + VECTOR * (torch.arange(x.shape[1]) == 2)[:, None]
    ),
    "pre-hook": hook("transformer.h.1.attn.c_proj", lambda x: x * (torch.arange(32) > 7), pre=True),
    "logits": hook("lm_head", lambda output: output / 2),
    "global hook": global_hook,
    "forward": attribute("transformer.h.1.mlp", "forward", lambda before: lambda x: -before(x)),
    "stock module": attribute("transformer.h.1.mlp", "act", lambda _: torch.nn.ReLU()),
    "own module": attribute("transformer.h.1.mlp", "act", lambda _: Doubled()),
    "attribute": attribute("transformer.h.1.ln_2", "eps", lambda _: 1.0),
    "class": patched_class,
    "function": patched_function,
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_each_state_gets_its_own_numbers_run_and_cache(name, tmp_path):
    model = load()
    plain, cache = clean_p(model, tmp_path), model_cache(model)
    undo = ALTERATIONS[name](model.hf)
    try:
        assert live_p(model) != pytest.approx(plain, rel=0.01)
        for _ in range(2):
            assert clean_p(model, tmp_path) == pytest.approx(live_p(model), rel=1e-3)
        assert model_cache(model) != cache
        truth = traced(families.oracle_of("gpt2", model.hf), model.tokenizer, FACT)
        assert_restoration(own(tr.restore(model, FACT, window=3, noise=NOISE), FACT), truth, window=3)
    finally:
        undo()
    assert (clean_p(model, tmp_path), model.path, model_cache(model), runs_in(tmp_path)) == (plain, "packed", cache, 2)


def test_fused_kernels_never_hide_a_hook(kernels):
    model = load()
    clean_p(model)
    ALTERATIONS["before a fused activation"](model.hf)
    assert clean_p(model) == pytest.approx(live_p(model), rel=1e-3)


@pytest.mark.parametrize("name", ["attribute", "stock module", "zeroed MLP"])
def test_a_model_altered_before_loading_shares_no_run_with_the_plain_one(name, tmp_path):
    hf = families.build("gpt2")
    ALTERATIONS[name](hf)
    models = [tr.load(hf, tokenizer=families.tokenizer(), name="tiny"), load()]
    for model in models * 2:
        assert clean_p(model, tmp_path) == pytest.approx(live_p(model), rel=1e-3)
    assert runs_in(tmp_path) == 2


def test_a_hook_is_known_by_the_values_that_it_reads_even_if_the_trial_text_never_sets_it_off(tmp_path):
    model, choice, seen = load(), {"factor": 2.0}, []
    token = model.tokenizer(FACT.prompt).input_ids[-1]
    assert token not in model.tokens.witness_text

    def scale(module, args, output):
        seen.append(len(output))
        return output * torch.where(args[0] == token, choice["factor"], 1.0)[..., None]

    model.hf.transformer.wte.register_forward_hook(scale)
    for choice["factor"] in (2.0, -3.0, 2.0):
        assert clean_p(model, tmp_path) == pytest.approx(live_p(model), rel=1e-3)
    assert runs_in(tmp_path) == 2


class Settings:
    factor = 1.0


@dataclass(slots=True)
class Slotted:
    factor: float


def holders():
    """Ways to hold a hook's setting: each gives a function to set it, and one to read it from the hooked module."""
    table, slotted, module, config = (
        {(0, "a"): 1.0, (1, "a"): 0.0},
        Slotted(1.0),
        torch.nn.Module(),
        ModuleType("config"),
    )
    yield partial(setattr, Settings, "factor"), lambda _: Settings.factor
    yield partial(setattr, slotted, "factor"), lambda _: slotted.factor
    yield partial(table.__setitem__, (0, "a")), lambda _: table[0, "a"]
    yield partial(setattr, module, "_factor"), lambda _: module._factor
    yield partial(setattr, config, "factor"), lambda _: config.factor


@pytest.mark.parametrize(("write", "read"), list(holders()), ids=["class", "slots", "tuple keys", "private", "module"])
def test_a_hooks_setting_is_found_wherever_it_is_kept(write, read):
    model, states = load(), []
    model.hf.transformer.h[1].register_forward_hook(lambda module, args, output: output + 0 * read(module))
    for factor in (1.0, 8.0, 1.0):
        write(factor)
        states.append(model.identity()["state"])
    assert states[0] == states[2] != states[1]


def test_small_changes_are_seen_in_half_precision(tmp_path, monkeypatch):
    model = tr.load(families.build("llama").bfloat16(), tokenizer=families.tokenizer())
    clean_p(model, tmp_path)
    attend = torch.nn.functional.scaled_dot_product_attention
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *a, **k: attend(0.95 * q, *a, **k))
        assert clean_p(model, tmp_path) == clean_p(model)
    model.hf.model.rotary_emb.inv_freq[-1] *= 1.01
    assert "inv_freq" in model.identity()["state"]
    assert runs_in(tmp_path) == 2


def test_an_edit_follows_a_cast_and_a_freeze():
    model = load()
    with tr.edit(model, REQUEST, **QUICK).applied(model):
        model.hf.bfloat16().requires_grad_(False)
        assert "edited_weights" not in model.identity()
    assert {(weight.dtype, weight.requires_grad) for weight in model.hf.parameters()} == {(torch.bfloat16, False)}


def _late_in_first_row(output):
    output[0, 14:] += VECTOR
    return output


def _first_row(output):
    output[0] += VECTOR
    return output


def _last_position(output):
    output[:, -1] += VECTOR
    return output


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (_first_row, "padded batch"),
        (_late_in_first_row, "padded batch"),
        (_last_position, "padded batch"),
        (lambda output: output + torch.randn_like(output), "differently each time"),
        (lambda output: output[:, 500], "Check its hook on transformer.h.1"),
    ],
)
def test_a_hook_that_cannot_be_traced_is_refused(function, cause):
    model = load()
    undo = hook("transformer.h.1", function)(model.hf)
    with pytest.raises(tr.TraceError, match=cause):
        clean_p(model)
    undo()
    assert clean_p(model) == pytest.approx(live_p(model), rel=1e-3)


def test_the_lens_refuses_steering_and_export_refuses_hooks(tmp_path):
    model = load()
    ALTERATIONS["steering"](model.hf)
    with pytest.raises(tr.TraceError, match="residual stream"):
        tr.lens(model, FACT)
    with pytest.raises(tr.TraceError, match=r"would lose .*hook on transformer.h.1"):
        tr.edit(model, REQUEST, **QUICK).export(model, tmp_path / "out")


def test_export_notices_what_no_list_of_causes_has(tmp_path):
    hf = families.build("gpt2")
    ALTERATIONS["stock module"](hf)
    model = tr.load(hf, tokenizer=families.tokenizer())
    with pytest.raises(tr.TraceError, match="would answer differently"):
        tr.edit(model, REQUEST, **QUICK).export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_change_in_the_middle_of_a_call_is_refused(tmp_path):
    model = load()
    with pytest.raises(tr.TraceError, match="in the middle of a call"):
        tr.sever(model, FACT, store=tmp_path, progress=lambda *_: ALTERATIONS["steering"](model.hf))
    assert not list(tmp_path.rglob("*.nc"))


def test_the_callers_precision_settings_are_set_aside_and_kept():
    model = load()
    plain = clean_p(model)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            assert clean_p(model) == plain
            assert torch.is_autocast_enabled("cpu")
        assert (torch.get_default_dtype(), torch.backends.mkldnn.matmul.fp32_precision) == (torch.bfloat16, "bf16")
    finally:
        torch.set_default_dtype(torch.float32)
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_each_implementation_of_attention_has_its_run(tmp_path):
    model = load("llama")
    for implementation in ("sdpa", "eager", "sdpa"):
        model.hf.set_attn_implementation(implementation)
        assert clean_p(model, tmp_path) == pytest.approx(live_p(model), rel=1e-3)
    assert sorted(run.settings.get("attention", "") for run in tr.open_store(tmp_path).runs) == ["", "eager"]


def test_an_edit_is_never_counted_twice():
    model = load()
    first, second = (tr.edit(model, REQUEST, **QUICK | {"layer": layer}) for layer in (1, 2))
    with sum([first, second]).applied(model), pytest.raises(tr.TraceError, match="count twice"):
        first.apply(model)
    with pytest.raises(tr.TraceError, match="count twice"):
        first + second + first


def test_an_evaluation_without_a_witness_is_checked_too(tmp_path):
    model = load()

    def score(store):
        return tr.evaluate(model, REQUEST, generate=False, store=store).nll_rewrite.sel(target="new").item()

    undo = patched_function(model.hf)
    try:
        altered = score(tmp_path)
    finally:
        undo()
    next(tmp_path.rglob("witness.json")).unlink()
    assert score(tmp_path) == score(None) != altered


def test_an_edited_matrix_that_is_written_to_has_its_own_run(tmp_path):
    model = load()
    plain, edit = clean_p(model, tmp_path), tr.edit(model, REQUEST, **QUICK)
    with edit.applied(model):
        edited = clean_p(model, tmp_path)
        model.hf.transformer.h[1].mlp.c_proj.weight.data *= 0.1
        written = live_p(model)
        assert clean_p(model, tmp_path) == pytest.approx(written, rel=1e-3) != edited
        with pytest.raises(tr.TraceError, match="was written to"):
            tr.edit(model, REQUEST, **QUICK)
        assert live_p(model) == written
    assert (clean_p(model, tmp_path), runs_in(tmp_path)) == (plain, 3)


def test_a_run_without_a_witness_resumes_only_for_the_model_that_made_it(tmp_path):
    model = load()
    plain = clean_p(model, tmp_path)
    for alter in (patched_function, lambda hf: lambda: None):
        for witness in tmp_path.rglob("witness.json"):
            witness.unlink()
        undo = alter(model.hf)
        try:
            assert clean_p(model, tmp_path) == pytest.approx(live_p(model), rel=1e-3)
        finally:
            undo()
    assert (clean_p(model, tmp_path), runs_in(tmp_path)) == (plain, 2)


def test_witness_format_1_is_read(trained):
    """The sample is distilgpt2's. It is never to be written again."""
    sample = Path(__file__).parent / "stores" / "witness-format-1"
    assert json.loads((sample / "witness.json").read_text())["format_version"] == 1

    def variant(witness):
        return witness.variant(lambda variant: sample / "free" if variant else sample)

    assert variant(trained("distilbert/distilgpt2").witness) == {}
    assert variant(load().witness) == {"variant": 2}


@settings(max_examples=20)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=8))
def test_models_keep_their_folders_in_any_order(tmp_path_factory, order):
    root, folders = tmp_path_factory.mktemp("folders"), {}
    for visit, model in enumerate(order):
        witness = Witness.of([model + 1e-5 * visit] * 4, "float32")
        folder = root / str(witness.variant(lambda variant: root / str(variant.get("variant"))).get("variant"))
        witness.sign(folder)
        assert folders.setdefault(model, folder) == folder
    assert len(set(folders.values())) == len(folders)


def attributes(hf):
    return [
        {name: dict(value) if isinstance(value, dict) else value for name, value in vars(module).items()}
        for module in hf.modules()
    ]


def test_calls_from_several_threads_take_turns_and_leave_the_model_as_it_was(kernels):
    hf = families.build("gpt2")
    before = attributes(hf)
    model = tr.load(hf, tokenizer=families.tokenizer())
    expected, p = tr.restore(model, FACT, noise=NOISE).p_restored, live_p(model)
    done = threading.Event()

    def bystander():
        seen = {live_p(model)}
        while not done.wait(0.01):
            seen.add(live_p(model))
        return list(seen)

    with ThreadPoolExecutor(4) as pool:
        watching = pool.submit(bystander)
        try:
            results = list(pool.map(lambda _: tr.restore(model, FACT, noise=NOISE).p_restored, range(4)))
        finally:
            done.set()
        np.testing.assert_allclose(watching.result(), p, rtol=1e-4)
    for result in results:
        np.testing.assert_allclose(result, expected, rtol=1e-4)
    assert attributes(hf) == before


def test_an_interrupt_inside_a_job_leaves_the_model_as_it_was(monkeypatch):
    model = load()
    model.hf.train()
    before = attributes(model.hf)

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("trace_remote.engine.patching.packed._run_mlp", interrupt)
    with pytest.raises(KeyboardInterrupt):
        clean_p(model)
    assert attributes(model.hf) == before


SCRIPT = """
import os, random, sys
random.seed(1)
draws, environment = random.getstate(), dict(os.environ)
import trace_remote as tr
assert dict(os.environ) == environment
tr.load
import numpy, torch
seeds, environment = (torch.get_rng_state(), numpy.random.get_state()[1]), dict(os.environ)
model = tr.load(sys.argv[1])
facts = tr.read_facts(sys.argv[2])
done = tr.study(model, facts, 4, sys.argv[3], experiments=[tr.Lens()])
assert done.results["lens"].sizes["prompt"] == 4
tr.check(sys.argv[1])
assert random.getstate() == draws
assert torch.get_rng_state().equal(seeds[0]) and (numpy.random.get_state()[1] == seeds[1]).all()
assert not {name for name in os.environ.keys() - environment.keys() if "CACHE_CAP" in name or "THP" in name}
"""


def test_a_training_job_keeps_its_draws_and_gets_all_the_facts(tiny_folder, tiny_facts, tmp_path):
    rows = [{"prompt": fact.prompt, "subject": fact.subject, "object": fact.object} for fact in tiny_facts]
    (tmp_path / "facts.json").write_text(json.dumps(rows))
    command = [sys.executable, "-c", SCRIPT, tiny_folder, tmp_path / "facts.json", tmp_path / "store"]
    subprocess.run(command, env=os.environ | {"RANK": "0", "WORLD_SIZE": "4"}, check=True)


def test_one_switch_leaves_the_allocator_and_the_caches_alone(monkeypatch):
    monkeypatch.setenv("TRACE_REMOTE_TUNE_PROCESS", "0")
    monkeypatch.setattr("trace_remote.backends.local.cpu.allocator.ctypes", None)
    model, before, during = load(), set(os.environ), set()
    tr.sever(model, FACT, noise=NOISE, progress=lambda *_: during.update(os.environ))
    assert during == before


def test_no_kernel_is_fetched_from_the_hub_unasked(tiny_folder, tmp_path, monkeypatch):
    import kernels
    from transformers.integrations import hub_kernels

    asked = []

    def fetch(name, **options):
        asked.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setattr(kernels, "get_kernel", fetch)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)
    build = type(families.build("llama")).post_init

    def greedy(self):  # as bitsandbytes does when it is imported, and some models when they are built
        for get in (kernels.get_kernel, hub_kernels.get_kernel):
            with pytest.raises(FileNotFoundError):
                get("kernels-community/some-kernel", version=1)
        build(self)

    monkeypatch.setattr("transformers.LlamaForCausalLM.post_init", greedy)
    tr.load(tiny_folder)
    assert not asked
    tr.load(tiny_folder, trust_remote_code=True)
    assert len(asked) == 2


def test_four_bit_weights_are_edited_where_bitsandbytes_would_repack_them(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    families.build("llama", hidden_size=128, intermediate_size=128).save_pretrained(tmp_path)
    model = tr.load(tmp_path, tokenizer=families.tokenizer(), device_map="cpu", quantize="nf4")
    edit = tr.edit(model, REQUEST, **QUICK | {"strength": 8})
    before, after = tr.evaluate(model, REQUEST, generate=False, edit=edit).nll_rewrite.sel(target="new")
    assert after < before - 0.5
