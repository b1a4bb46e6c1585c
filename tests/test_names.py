"""MODEL@REVISION and MODEL+chat, on a Hub cache that is laid out here; and stored runs of one name, side by side."""

import copy
import shutil

import huggingface_hub
import known_answers
import peft
import pytest
import torch
from known_answers import FACTS

import trace_remote as tr
from trace_remote.api import loading
from trace_remote.cli import main
from trace_remote.models.names import read_name
from trace_remote.report.page import Page

COMMITS = {"main": "a" * 40, "step1": "b" * 40, "step2": "c" * 40}
NOISE = tr.Noise(std=2.0, samples=2)
TEMPLATE = "{% for message in messages %}<s> {{ message.content }} {% endfor %}"


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """lab/model recalls by attention at step1, and otherwise by an MLP. lab/tuned has two adapters for it."""
    cache = tmp_path_factory.mktemp("hub")

    def snapshot(repository, revision):
        folder = cache / f"models--lab--{repository}"
        (folder / "refs").mkdir(parents=True, exist_ok=True)
        (folder / "refs" / revision).write_text(COMMITS[revision])
        return folder / "snapshots" / COMMITS[revision]

    for revision, (module, layer) in {"main": ("mlp", 1), "step1": ("attn", 1), "step2": ("mlp", 2)}.items():
        hf, tokenizer = known_answers.build(module, 6, layer)
        tokenizer.chat_template = TEMPLATE
        for part in (hf, tokenizer):
            part.save_pretrained(snapshot("model", revision))
    for seed, revision in enumerate(("main", "step1")):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=1, lora_alpha=0.1, target_modules=["up_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(copy.deepcopy(hf), config)
        tuned.peft_config["default"].base_model_name_or_path = "lab/model"
        tuned.save_pretrained(snapshot("tuned", revision), save_embedding_layers=False)
    return cache


@pytest.fixture(autouse=True)
def hub(hub_cache, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(hub_cache):
    return lambda name: shutil.copytree(hub_cache / "models--lab--model" / "snapshots" / COMMITS["main"], name)


def sever(model, n=5, **options):
    lazy = tr.LazyModel(model, **options)
    return tr.study(lazy, FACTS, n, "store", experiments=[tr.Severing(NOISE)]).results


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("gpt2", ("gpt2", None, False, "gpt2")),
        ("a/b@refs/pr/1", ("a/b", "refs/pr/1", False, "a/b@refs/pr/1")),
        ("a/b+chat", ("a/b", None, True, "a/b+chat")),
        ("a/b@v1.0+chat", ("a/b", "v1.0", True, "a/b@v1.0+chat")),
        ("a/b+chat@v1.0", ("a/b", "v1.0", True, "a/b@v1.0+chat")),
        ("x@1+chat", ("x@1+chat", None, False, "x@1+chat")),
        ("./y@2/+chat", ("./y@2/", None, True, "y@2+chat")),
        ("/no/such@folder", ("/no/such@folder", None, False, "/no/such@folder")),
    ],
)
def test_a_name_is_read_and_a_folder_stays_a_folder(name, read, tmp_path):
    for existing in ("x", "x@1+chat", "y@2"):
        (tmp_path / existing).mkdir()
    named = read_name(name)
    assert (named.source, named.revision, named.chat, named.label) == read


@pytest.mark.parametrize("take", [tr.load, tr.LazyModel])
@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("lab/model@step1", {"revision": "step2"}, "names the revision step1, but --revision"),
        ("lab/model+chat", {"chat": False}, "chat=False"),
        ("lab/model+chat", {"bos": False}, "leave out --no-bos"),
        ("lab/model+caht", {}, r"can't end in '\+caht'"),
        ("lab/model@", {}, "can't end in '@'"),
        ("here@step1", {}, "is a folder, so it has no revision step1"),
        ("here", {"revision": "step1"}, "is a folder, so it has no revision step1"),
    ],
)
def test_a_name_that_cannot_be_meant_is_refused(take, name, options, cause, tmp_path):
    (tmp_path / "here").mkdir()
    with pytest.raises(tr.TraceError, match=cause):
        take(name, **options)


def test_a_name_gives_the_model_that_the_options_give(folder):
    named, old = tr.load("lab/model@step1+chat"), tr.load("lab/model", revision="step1", chat=True)
    assert (named.name, old.name, named.revision) == ("lab/model@step1+chat", "lab/model", COMMITS["step1"])
    assert named.identity() == old.identity() and "chat" in named.identity()
    assert "chat" not in tr.load(folder("ours@1+chat")).identity()
    with pytest.raises(tr.TraceError, match="Can't load lab/model at revision step9"):
        tr.load("lab/model@step9")


def test_adapters_have_revisions_and_chat_forms():
    first, second = tr.load("lab/tuned"), tr.load("lab/tuned@step1+chat")
    both = tr.load("lab/model@step2", adapter="lab/tuned@step1")
    assert [model.name for model in (second, both)] == ["lab/tuned@step1+chat", "lab/model@step2 + lab/tuned@step1"]
    assert first.identity()["adapter"] != second.identity()["adapter"] == both.identity()["adapter"]
    assert [model.revision for model in (second, both)] == [COMMITS["main"], COMMITS["step2"]]
    with second.hf.disable_adapter():
        assert second.name == "lab/model+chat"


def test_ndif_is_asked_for_the_revision(monkeypatch):
    monkeypatch.setattr(tr.Server, "deployments", lambda self: [])
    with pytest.raises(tr.TraceError, match="does not serve lab/model at revision step1:"):
        tr.load("lab/model@step1+chat", remote=True)


def test_check_takes_any_name():
    for name in ("lab/model@step1+chat", "lab/tuned@step1"):
        assert (found := tr.check(name, device_map="cpu")).name == name and found.layers == 6


def test_checkpoints_give_their_known_answers_in_order_and_resume_unloaded(monkeypatch):
    names = ["lab/model@step2", "lab/model@step1"]
    severing = (sever(names[0]) | sever(names[1]))["severing"]
    assert list(severing.model.values) == names
    lost = (severing.p_unsevered.shift(layer=1) - severing.p_severed_alone).isel(layer=slice(1, 3)).mean("prompt")
    assert list(lost.max("layer").idxmax("module").values) == ["mlp", "attn"]
    monkeypatch.setattr(loading, "load", None)
    assert (sever(names[0]) | sever(names[1]))["severing"].equals(severing)


def test_runs_that_were_stored_with_options_keep_their_keys_and_stand_side_by_side():
    forms = {"aaaaaaa": {}, "aaaaaaa+chat": {"chat": True}, "bbbbbbb": {"revision": "step1"}}
    alone = {
        f"lab/model@{form}": tr.sever(tr.load("lab/model", **options), FACTS[:2], noise=NOISE, store="store")
        for form, options in forms.items()
    }
    store = tr.open_store("store")
    assert {run.model for run in store.runs} == {"lab/model"}
    for results in (store["severing"], tr.open_store(store.export("all.nc"))["severing"]):
        assert list(results.model.values) == list(alone)
        for label, single in alone.items():
            assert (results.p_severed.sel(model=label, prompt=single.prompt).values == single.p_severed.values).all()
    assert list(tr.open_store("store", chat="none")["severing"].model.values) == list(alone)[::2]
    tr.sever(tr.load("lab/model", revision="step2", bos=True), FACTS[:2], noise=NOISE, store="store")
    with pytest.raises(tr.TraceError, match="4 severing runs"):  # no label would say that one has a BOS token
        tr.open_store("store")["severing"]


def test_a_chat_form_is_one_model_however_it_was_asked_for():
    tr.sever(tr.load("lab/model"), FACTS[:3], noise=NOISE, store="store")
    tr.sever(tr.load("lab/model", chat=True), FACTS[:2], noise=NOISE, store="store")
    tr.sever(tr.load("lab/model+chat"), FACTS[1:3], noise=NOISE, store="store")
    counts = tr.open_store("store")["severing"].p_clean.count("prompt")
    assert counts.to_series().to_dict() == {"lab/model": 3, "lab/model+chat": 3}


def test_adapters_under_one_name_stand_side_by_side_but_overwritten_weights_do_not(folder):
    models = [tr.load("lab/tuned", revision=revision) for revision in ("main", "step1")]
    for model in models:
        tr.sever(model, FACTS[0], noise=NOISE, store="store")
    labels = {f"lab/tuned + adapter {model.identity()['adapter'][:7]}" for model in models}
    assert set(tr.open_store("store")["severing"].model.values) == labels
    model = tr.load(folder("ours"))
    for _ in range(2):
        tr.sever(model, FACTS[0], noise=NOISE, store="other")
        model.hf.lm_head.weight.data *= 2
    with pytest.raises(tr.TraceError, match="2 severing runs"):
        tr.open_store("other")["severing"]


def test_the_command_compares_forms_on_shared_facts_in_the_order_given(monkeypatch, tmp_path, capsys):
    (tmp_path / "facts.csv").write_text(
        "prompt,subject,object\n" + "".join(f"{fact.prompt},{fact.subject},{fact.object}\n" for fact in FACTS)
    )
    written = []
    monkeypatch.setattr(tr.report, "write", lambda results, *_, **__: written.append(results) or Page("index.html"))
    names = ["lab/tuned", "lab/model+chat"]
    options = ["--facts", "facts.csv", "-n", "2", "--noise", "2", "--samples", "1", "--positions", "subject_last"]
    assert main(["study", *names, *options]) == 0
    restoration = written[0]["restoration"]
    assert list(restoration.model.values) == names and restoration.p_clean.count() == 2 * restoration.prompt.size == 4
    assert main(["study", "lab/model", "lab/model+chat", "--chat", *options]) == 1
    assert "--chat applies to every model" in capsys.readouterr().err
