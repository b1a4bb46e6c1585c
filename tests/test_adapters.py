"""PEFT models: each adapter has its own numbers, and is traced, edited and exported."""

import copy

import families
import peft
import pytest
import torch
import transformers
from agreement import NOISE, assert_restoration, own, traced
from test_state import FACT, QUICK, REQUEST, clean_p, live_p

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.editing.texts import model_cache

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(5, 25)[None]


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)


CONFIGS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "head": lambda: lora(target_modules=["down_proj"], modules_to_save=["lm_head"]),
    "ia3": lambda: peft.IA3Config(
        target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
    ),
}


def adapted(hf, config):
    torch.manual_seed(1)
    return peft.get_peft_model(hf, config).eval()


def load(hf):
    return tr.load(hf, tokenizer=families.tokenizer(), name="tiny")


@pytest.fixture(scope="module")
def adapter_folder(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter") / "tuned"
    adapted(transformers.AutoModelForCausalLM.from_pretrained(tiny_folder), lora()).save_pretrained(folder)
    return folder


def test_adapters_are_switched_and_compared_with_their_base_in_one_store(tmp_path):
    base, model = load(families.build("llama")), load(adapted(families.build("llama"), lora()))
    model.hf.add_adapter("second", lora(target_modules=["q_proj"]))
    found, caches = {}, set()

    def note():
        found[model.name] = clean_p(model, tmp_path)
        assert found[model.name] == pytest.approx(live_p(model), rel=1e-3)
        caches.add(model_cache(model))

    note()
    with model.hf.disable_adapter():
        note()
        assert model.identity() == base.identity()
    model.hf.set_adapter("second")
    note()
    assert len(set(found.values())) == len(caches) == 3
    stored = tr.open_store(tmp_path)["restoration"].p_clean.squeeze("prompt").to_series().to_dict()
    assert stored == found and set(found) == {"tiny", "tiny + default", "tiny + second"}
    model.hf.base_model.model.model.layers[1].self_attn.q_proj.set_scale("second", 5)
    note()


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "lora"), *(("llama", kind) for kind in CONFIGS)])
def test_an_adapted_model_is_traced_edited_and_exported(family, kind, tmp_path):
    model = load(adapted(families.build(family), CONFIGS[kind]()))
    merged = copy.deepcopy(model.hf).merge_and_unload()
    assert model.path == "packed"
    truth = traced(families.oracle_of(family, merged), model.tokenizer, FACT)
    assert_restoration(own(tr.restore(model, FACT, window=3, noise=NOISE), FACT), truth, window=3)
    heads = [tr.restore_heads(each, FACT, noise=NOISE).p_head_restored.values for each in (model, load(merged))]
    assert heads[0] == pytest.approx(heads[1], rel=1e-3)

    before = model.hf(IDS).logits
    edit = tr.load_edit(tr.edit(model, REQUEST, **QUICK).save(tmp_path / "edit"))
    exported = transformers.AutoModelForCausalLM.from_pretrained(edit.export(model, tmp_path / "out"))
    assert not list((tmp_path / "out").glob("adapter*"))
    with edit.applied(model):
        torch.testing.assert_close(exported(IDS).logits, model.hf(IDS).logits, rtol=1e-3, atol=1e-3)
        assert clean_p(model) == pytest.approx(live_p(model), rel=1e-3)
    assert not torch.allclose(exported(IDS).logits, before, atol=0.01)
    assert model.hf(IDS).logits.equal(before)
    with model.hf.disable_adapter(), pytest.raises(tr.TraceError, match="another model"):
        edit.apply(model)


def test_an_adapter_that_is_added_after_loading_is_noticed(tmp_path):
    model = load(families.build("llama"))
    plain, edit = clean_p(model, tmp_path), tr.edit(model, REQUEST, **QUICK)
    model.hf.add_adapter(lora(), "late")
    assert clean_p(model, tmp_path) == pytest.approx(live_p(model), rel=1e-3) != plain
    model.hf.disable_adapters()
    assert clean_p(model, tmp_path) == plain
    exported = transformers.AutoModelForCausalLM.from_pretrained(edit.export(model, tmp_path / "out"))
    with edit.applied(model):
        torch.testing.assert_close(exported(IDS).logits, model.hf(IDS).logits, rtol=1e-3, atol=1e-3)


def test_an_adapter_loads_from_its_folder(tiny_folder, adapter_folder):
    expected = live_p(load(adapted(families.build("llama"), lora())))
    for model in (tr.load(adapter_folder), tr.load(tiny_folder, adapter=adapter_folder)):
        assert model.name == str(adapter_folder)
        assert clean_p(model) == pytest.approx(expected, rel=1e-3)
        with model.hf.disable_adapter():
            assert (model.name, model.identity()) == (str(tiny_folder), tr.load(tiny_folder).identity())


def test_the_command_edits_and_exports_an_adapter(adapter_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--layer", "1", "--strength", "2", "--tokens", "100", "--no-check", "--out", "e", "--export", "out"]
    main(["edit", str(adapter_folder), REQUEST.prompt, "--subject", "Peru", "--new", "Rome", *options])
    with tr.load_edit("e").applied(tr.load(adapter_folder)) as model:
        assert clean_p(tr.load("out")) == pytest.approx(live_p(model), rel=1e-3)


def test_an_adapter_with_added_tokens_loads(tiny_folder, tmp_path):
    hf = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    hf.resize_token_embeddings(families.VOCABULARY + 8)
    tuned = adapted(hf, lora())
    tuned.save_pretrained(tmp_path, save_embedding_layers=True)
    assert clean_p(tr.load(tmp_path)) == pytest.approx(live_p(load(tuned)), rel=1e-3)


def test_what_cannot_work_is_refused(adapter_folder, tiny_folder, tmp_path):
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(tr.TraceError, match="adds tokens"):
        load(adapted(families.build("llama"), prefix))
    for layers in (3, 5):
        families.build("llama", num_hidden_layers=layers).save_pretrained(tmp_path / str(layers))
        with pytest.raises(tr.TraceError, match="does not fit"):
            tr.load(tmp_path / str(layers), tokenizer=families.tokenizer(), adapter=adapter_folder)
    with pytest.raises(tr.TraceError, match="is no PEFT adapter"):
        tr.load(tiny_folder, adapter=tiny_folder)
    with pytest.raises(tr.TraceError, match="can't be used on NDIF"):
        tr.load(adapter_folder, remote=True)
