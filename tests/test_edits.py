"""Edits on a trained model: their checks, their files, and applying, stacking and exporting them."""

import json
import subprocess
import sys
from pathlib import Path

import families
import pytest
import safetensors.torch
import torch
import transformers

import trace_remote as tr
from trace_remote.backends.local import overlay
from trace_remote.cli import main
from trace_remote.editing import retries

DISTIL = "distilbert/distilgpt2"
LOUVRE = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome", old="Paris")
EXPLORER = tr.EditRequest("{} was developed by", "Internet Explorer", "Apple", old="Microsoft")
SETTINGS = {"layer": 1, "strength": 4, "tokens": 4000}
SAMPLES = Path(__file__).parent / "edits"


@pytest.fixture(scope="module")
def model():
    return tr.load(DISTIL, device_map="cpu")


@pytest.fixture(scope="module")
def louvre(model):
    return tr.edit(model, LOUVRE, **SETTINGS)


def says(hf, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTIL)
    return tokenizer.decode(hf(tokenizer(prompt, return_tensors="pt").input_ids).logits[0, -1].argmax()).strip()


def test_edit_save_load_in_a_new_process_and_export(model, louvre, tmp_path):
    assert says(model.hf, LOUVRE.prompt) != "Rome"
    assert louvre.save(tmp_path / "louvre.safetensors").stat().st_size < 40_000
    command = [sys.executable, "-m", "trace_remote", "edit", DISTIL, "--edit", "louvre.safetensors", "--export", "out"]
    subprocess.run(command, cwd=tmp_path, check=True)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert says(exported, LOUVRE.prompt) == "Rome"
    base = model.hf.state_dict()
    changed = [name for name, weight in exported.state_dict().items() if not weight.equal(base[name])]
    assert changed == ["transformer.h.1.mlp.c_proj.weight"]
    with pytest.raises(tr.TraceError, match="another model"):
        louvre.apply(tr.load(tmp_path / "out"))
    with pytest.raises(tr.TraceError, match="not an empty folder"):
        louvre.export(model, tmp_path / "out")
    with pytest.raises(tr.TraceError, match="is not an edit file"):
        louvre.save(tmp_path / "out" / "model.safetensors")


def test_undo_and_exceptions_leave_the_weights_bit_for_bit(model, louvre, monkeypatch):
    before = {name: weight.clone() for name, weight in model.hf.state_dict().items()}
    with pytest.raises(ZeroDivisionError), louvre.applied(model):
        assert says(model.hf, LOUVRE.prompt) == "Rome"
        with pytest.raises(tr.TraceError, match="already applied"):
            louvre.apply(model)
        raise ZeroDivisionError
    monkeypatch.setattr(retries, "damage", lambda model: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tr.edit(model, EXPLORER, **SETTINGS)
    monkeypatch.setattr(overlay, "product", lambda change: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        louvre.apply(model)
    assert all(weight.equal(before[name]) for name, weight in model.hf.state_dict().items())
    assert model.name == DISTIL
    assert all(weight.requires_grad and weight.grad is None for weight in model.hf.parameters())


def test_edits_stack_and_come_off_in_any_order(model, louvre):
    def answers():
        return says(model.hf, LOUVRE.prompt), says(model.hf, EXPLORER.prompt)

    before = answers()
    louvre.apply(model)
    explorer = tr.edit(model, EXPLORER, **SETTINGS)
    explorer.apply(model)
    assert answers() == ("Rome", "Apple")
    louvre.undo(model)
    assert answers() == (before[0], "Apple")
    explorer.undo(model)
    with (louvre + explorer).applied(model):
        assert answers() == ("Rome", "Apple")
    assert explorer.history[0]["on_top_of"] == [louvre.label]


def test_an_edited_model_is_traced_beside_the_unedited_one(model, louvre, tmp_path):
    options = {"positions": "subject_last", "noise": tr.Noise(samples=2), "store": tmp_path}
    tr.restore(model, LOUVRE, **options)
    with louvre.applied(model):
        tr.restore(model, LOUVRE, **options)
    p = tr.open_store(tmp_path)["restoration"].p_clean.squeeze("prompt")
    assert p.sel(model=DISTIL) < 0.1 < 0.8 < p.sel(model=f"{DISTIL} + {louvre.label}")


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "nf4"}, {"quantize": "int8"}])
def test_lower_precisions_take_an_edit_and_make_one(options, tmp_path):
    families.build("llama", hidden_size=128, intermediate_size=128).save_pretrained(tmp_path)
    exact, rounded = (
        tr.load(tmp_path, tokenizer=families.tokenizer(), device_map="cpu", **given) for given in ({}, options)
    )
    request = tr.EditRequest("The capital of {}", "Peru", "is", old="was")
    nll = tr.evaluate(rounded, request, generate=False).nll_rewrite.sel(target="new").item()
    for maker in (exact, rounded):
        edit = tr.edit(maker, request, layer=3, strength=8, tokens=200, check=False)
        assert all(factor.dtype == torch.float32 for change in edit.changes.values() for factor in change)
        assert tr.evaluate(rounded, request, generate=False, edit=edit).nll_rewrite.sel(target="new")[1] < nll - 1
    if "quantize" in options:
        with pytest.raises(tr.TraceError, match="quantised"):
            edit.export(rounded, tmp_path / "out")
        exact.hf.model.layers[0].mlp.up_proj.weight.data.neg_()
        with pytest.raises(tr.TraceError, match="up_proj"):
            tr.edit(exact, request, layer=3, strength=8, tokens=200, check=False).apply(rounded)


def test_another_base_model_is_refused(tiny, louvre):
    edit = tr.edit(tiny, LOUVRE, layer=1, strength=1, tokens=100, check=False)
    tuned = families.build("llama")
    tuned.model.layers[3].mlp.up_proj.weight.data *= 1.001
    for hf in (families.build("llama", seed=1), tuned, families.build("gpt2")):
        with pytest.raises(tr.TraceError, match=r"was made for tiny, and .* is another model"):
            edit.apply(tr.load(hf, tokenizer=tiny.tokenizer))
    with pytest.raises(tr.TraceError, match="another model"):
        edit + louvre


def test_a_subject_of_one_token_at_position_0(trained):
    gpt2, request = trained(), tr.EditRequest("{} is located in", "France", "Asia")
    text = gpt2.tokenizer("Germany is a country in the middle of the continent.", return_tensors="pt").input_ids
    before = gpt2.hf(text, labels=text).loss
    with tr.edit(gpt2, request, layer=3, strength=4, tokens=4000).applied(gpt2):
        assert says(gpt2.hf, request.prompt) == "Asia"
        assert gpt2.hf(text, labels=text).loss < before + 0.3


def test_an_edit_that_fails_is_refused_with_the_reason(model):
    with pytest.raises(tr.TraceError, match="is refused: the model says"):
        tr.edit(model, LOUVRE, **SETTINGS | {"strength": 1e-3})
    with pytest.raises(tr.TraceError, match="perplexity on neutral text would be"):
        tr.edit(model, LOUVRE, method="ft", layer=0, strength=500)


def test_damage_stops_a_run_at_the_last_good_edit(model, monkeypatch, caplog):
    requests = tr.read_edits("builtin")[:4]

    def damage(model):
        rank = sum(change[0].shape[1] for changes in model._edits.values() for change in changes.values())
        return 1.15**rank

    monkeypatch.setattr(retries, "damage", damage)
    edit = tr.edit(model, requests, **SETTINGS)
    reasons = [request["failed"][:10] for request in edit.requests]
    assert reasons == ["", "perplexity", "the run st", "the run st"]
    assert "3 of 4 requests failed" in caplog.text
    scored = tr.evaluate(model, requests[:2], generate=False, method="rome", batch=2, **SETTINGS)
    assert list(scored.refused.values[1]) == [0, 1]
    assert edit.changes["transformer.h.1.mlp.c_proj"][0].shape[1] == 1


def test_requests_that_conflict_are_named(model):
    other = tr.EditRequest("The Louvre is located in the city of", "The Louvre", "Oslo")
    with pytest.raises(tr.TraceError, match=r"city of Rome' and .*city of Oslo' conflict"):
        tr.edit(model, [LOUVRE, EXPLORER, other], method="memit")
    assert tr.without_conflicts([LOUVRE, EXPLORER, other], skip=True) == [LOUVRE, EXPLORER]


def test_the_command_makes_many_edits_at_once(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("edits.csv").write_text(f"prompt,subject,new\n{LOUVRE.prompt},The Louvre,Rome\n{{}} is by,Xbox 360,Sony\n")
    options = ["--method", "memit", "--layer", "2", "--strength", "1", "--tokens", "4000"]
    assert main(["edit", DISTIL, "--facts", "edits.csv", *options]) == 0
    (path,) = Path().glob("memit-*.safetensors")
    assert "gives it for 2 of 2" in capsys.readouterr().out
    with tr.load_edit(path).applied(model):
        assert (says(model.hf, LOUVRE.prompt), says(model.hf, "Xbox 360 is by")) == ("Rome", "Sony")


def test_bad_files_are_refused(louvre, tmp_path):
    data = louvre.save(tmp_path / "a").read_bytes()
    files = {
        "damaged": data[:-2] + b"zz",
        "whole edit file": data[:-100],
        "format version 7": data.replace(b'"format_version":"1"', b'"format_version":"7"'),
        "not an edit": safetensors.torch.save({"a": torch.ones(1)}),
    }
    for cause, content in files.items():
        (tmp_path / "b").write_bytes(content)
        with pytest.raises(tr.TraceError, match=cause):
            tr.load_edit(tmp_path / "b")


def test_format_1_opens_whole(model):
    """The sample is a ROME edit of distilgpt2. It is never to be written again."""
    edit = tr.load_edit(SAMPLES / "format-1.safetensors")
    expected = json.loads((SAMPLES / "format-1.json").read_text())
    assert {"label": edit.label, "base": edit.base.name, "history": edit.history} == expected
    with edit.applied(model):
        assert says(model.hf, LOUVRE.prompt) == "Rome"
