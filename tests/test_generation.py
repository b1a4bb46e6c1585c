"""`generate` and `ask`, against transformers' own decoding."""

import copy

import families
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ndif_server import control

import trace_remote as tr
from trace_remote.cli import main

PROMPTS = ["The capital of Peru is", "Rome", "Windows XP was developed by the people of", "Où?"]
REQUEST = tr.EditRequest("The capital of {} is", "Peru", "Rome")
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content }}<s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def greedy(hf, tokenizer, text, tokens):
    ids = tokenizer(text, return_tensors="pt").input_ids
    written = hf.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True).replace("\0", "␀")


@pytest.fixture(scope="module")
def edit(tiny):
    return tr.edit(tiny, REQUEST, method="ft", layer=2, strength=50, check=False)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "bloom"])
def test_greedy_text_is_that_of_transformers(family):
    hf, tokenizer = families.build(family), families.tokenizer(bos=family == "mistral")
    expected = [greedy(hf, tokenizer, prompt, 6) for prompt in PROMPTS]
    assert tr.generate(tr.load(hf, tokenizer=tokenizer, name=family), PROMPTS, tokens=6) == expected


def test_a_chat_model_gets_its_template_and_ends_its_turn():
    hf, tokenizer = families.build("llama"), copy.deepcopy(families.tokenizer())
    tokenizer.chat_template = TEMPLATE
    chat = "user:\nWhere is Lima?<s>assistant:\n"
    ids = tokenizer(chat, return_tensors="pt").input_ids
    fourth = hf.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)[0, -1].item()
    hf.lm_head.weight.data[[0, fourth]] = hf.lm_head.weight.data[[fourth, 0]]  # its fourth token now ends the turn
    model = tr.load(hf, tokenizer=tokenizer, name="chat", chat=True)
    assert tr.generate(model, "Where is Lima?", tokens=9) == [greedy(hf, tokenizer, chat, 3)] != [""]


@settings(max_examples=4)
@given(order=st.permutations(PROMPTS), seed=st.integers(0, 2**32 - 1))
def test_a_sample_depends_on_its_prompt_and_seed_alone(tiny, order, seed):
    *_, first, second = tr.generate(tiny, [*order, order[-1]], tokens=5, top_k=50, seed=seed)
    assert tr.generate(tiny, order[-1], tokens=5, top_k=50, seed=seed) == [first] != [second]


def test_an_edit_is_in_force_for_the_call_alone(tiny, edit):
    before = tr.generate(tiny, REQUEST, tokens=4)
    assert tr.generate(tiny, REQUEST, tokens=4, edit=edit)[0].startswith(" Rome")
    assert tr.generate(tiny, REQUEST.prompt, tokens=4) == before
    assert "Rome" not in before[0]


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        (["a", " "], {}, "give some text"),
        (3, {}, "give some text"),
        ("a\udcff", {}, "UTF-8"),
        ("a", {"tokens": 0}, "number of tokens"),
        ("a", {"tokens": 10**5}, "ask for at most"),
        ("a", {"top_k": 0.5}, "top_k"),
        ("a", {"seed": -1}, "seed"),
    ],
)
def test_bad_input_is_named(tiny, prompts, options, words):
    with pytest.raises(tr.TraceError, match=words):
        tr.generate(tiny, prompts, **options)


def test_the_command_sets_before_beside_after_and_prints_text_as_text(tiny_folder, edit, tmp_path, capsys):
    file, unruly = edit.save(tmp_path / "edit.safetensors"), "[bold]a\x1b[2J\nb"
    assert main(["ask", str(tiny_folder), REQUEST.prompt, unruly, "--tokens", "4", "--edit", str(file)]) == 0
    printed = capsys.readouterr().out
    header, edited, other = ([cell.strip() for cell in line.split("│")[1:-1]] for line in printed.split("\n")[1:6:2])
    assert header == ["prompt", "before", "after"]
    assert ["Rome" in cell for cell in edited] == [False, False, True]
    assert other[0] == r"[bold]a\x1b[2J\nb"
    assert "\x1b" not in printed


@pytest.mark.parametrize("sandboxed", [False, True], ids=["trusted", "sandboxed"])
def test_ndif_writes_the_same_text(sandboxed, trained, monkeypatch):
    if not control.is_up():
        pytest.skip("no NDIF server: start one with `make ndif-up`")
    monkeypatch.setenv("NDIF_HOST", control.HOST)
    monkeypatch.setenv("TRACE_REMOTE_SANDBOX", str(int(sandboxed)))
    here, there = trained(), tr.load("openai-community/gpt2", remote=True)
    change = tr.edit(here, REQUEST, method=tr.FineTuning(layer=10, rate=5e-3, steps=2), check=False)
    assert tr.generate(there, PROMPTS[:2], tokens=2, edit=change) == tr.generate(
        here, PROMPTS[:2], tokens=2, edit=change
    )
