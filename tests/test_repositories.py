"""Tiny stand-ins for the repositories of the paper's models: their files, formats and settings, on a made-up Hub."""

import ast
import hashlib
import json
import threading
from pathlib import Path

import families
import httpx2
import huggingface_hub
import pytest
import safetensors.torch
import tiers
import tokenizers
import torch

import trace_remote as tr
from trace_remote.models.checkpoint import Checkpoint

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")
LLAMA_3 = {
    "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    | {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
    "max_position_embeddings": 131072,
}
QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 3}
TIED = {"tie_word_embeddings": True}
DISTILLED = {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_bos_token": True, "add_eos_token": False}
LAYOUTS = {  # the family, its settings, the form of its weights, and its tokenizer's settings
    "gpt2": ("gpt2", {}, "unprefixed", {}),
    "gpt-j": ("gptj", {}, "pickled", {"tokenizer_class": "GPT2Tokenizer"}),
    "Llama-3.2-1B": ("llama", LLAMA_3 | TIED, "whole", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "Llama-3.": ("llama", LLAMA_3, "sharded", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "Qwen2.5-0.5B": ("qwen2", QWEN | TIED, "whole", {"tokenizer_class": "Qwen2Tokenizer"}),
    "Qwen2.5": ("qwen2", QWEN, "sharded", {"tokenizer_class": "Qwen2Tokenizer"}),
    "Distill-Qwen": ("qwen2", QWEN, "sharded", DISTILLED),
    "Distill-Llama": ("llama", LLAMA_3, "sharded", DISTILLED),
}


def paper_models():
    return eval(ast.unparse(tiers.definitions(Path(__file__).parents[1] / "recipes" / "paper.py")["MODELS"].value))


def write_repository(name, folder, seed=0):
    family, config, form, settings = next(layout for part, layout in LAYOUTS.items() if part in name)
    hf = families.build(family, seed, **config)
    hf.save_pretrained(folder, max_shard_size="100kB" if form == "sharded" else "1GB")
    if form in ("unprefixed", "pickled"):  # both are old enough to hold attention's masks
        weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        weights |= {f"transformer.h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(4)}
        (folder / "model.safetensors").unlink()
        if form == "pickled":
            torch.save(weights, folder / "pytorch_model.bin")
        else:
            weights = {key.removeprefix("transformer."): weight for key, weight in weights.items()}
            safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    backend = families.tokenizer(bos=family == "llama" or settings is DISTILLED).backend_tokenizer
    backend.save(str(folder / "tokenizer.json"))
    specials = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), "<s>")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | specials))
    return hf


class Hub:
    """Serves the newest of each repository's commits as its main branch."""

    def __init__(self, folder):
        self.folder, self.main, self.requests = folder, {}, []

    def push(self, name, seed=0):
        self.main[name] = hashlib.sha1(f"{name}{seed}".encode()).hexdigest()
        return write_repository(name, self.folder / self.main[name], seed)

    def reply(self, request):
        self.requests.append(str(request.url))
        parts = request.url.path.removeprefix("/api/models").strip("/").split("/", 4)
        name, (route, revision, file) = "/".join(parts[:2]), [*parts[2:], "", "", ""][:3]
        commit = self.main[name] if revision in ("", "main") else revision
        files = {path.name: path.read_bytes() for path in (self.folder / commit).iterdir()}
        if route in ("", "revision"):
            siblings = [{"rfilename": file} for file in files]
            return httpx2.Response(200, json={"id": name, "sha": commit, "siblings": siblings})
        if route == "tree" and not file:
            listed = [{"type": "file", "path": file, "size": len(files[file]), "oid": commit} for file in files]
            return httpx2.Response(200, json=listed)
        if file not in files:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}
        return httpx2.Response(200, headers=headers, content=files[file])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = Hub(tmp_path / "hub")
    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", lambda _, request: fake.reply(request))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    conversions = []
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *args, **_: conversions.append(args))
    yield fake
    for thread in threading.enumerate():
        if "conversion" in thread.name:
            thread.join()
    assert not conversions


def assert_is(model, hf, folder):
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(FACT.text).ids
    encoding = model.tokens.encode(FACT.text, len(FACT.prompt))
    assert encoding.prompt + encoding.object == ids
    torch.testing.assert_close(model.hf(torch.tensor([ids])).logits, hf(torch.tensor([ids])).logits)
    assert (model.path, model.layout["window"]) == ("packed", 0)


def test_every_model_of_the_paper_has_a_layout_here():
    assert sum(any(part in name for part in LAYOUTS) for name in paper_models()) == 17


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_loads_from_main_and_then_offline(hub, layout, monkeypatch):
    name = next(name for name in paper_models() if next(part for part in LAYOUTS if part in name) == layout)
    hf = hub.push(name)
    for is_offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        hub.requests.clear()
        model = tr.load(name, device_map="cpu")
        assert_is(model, hf, hub.folder / hub.main[name])
        assert (model.revision, bool(hub.requests)) == (hub.main[name], not is_offline)


def test_a_copy_of_the_distilled_llama_keeps_its_spaces(tmp_path):
    hf = write_repository("Distill-Llama", tmp_path)
    assert_is(tr.load(tmp_path, device_map="cpu"), hf, tmp_path)


def test_the_recorded_commit_is_the_one_that_was_read_though_main_moves(hub, monkeypatch):
    name, tokenizer = "lab/gpt-j", Checkpoint.tokenizer
    hf, first = hub.push(name), hub.main[name]

    def after_a_push(checkpoint):
        hub.push(name, seed=1)
        huggingface_hub.hf_hub_download(name, "config.json")  # as another process might
        return tokenizer(checkpoint)

    monkeypatch.setattr(Checkpoint, "tokenizer", after_a_push)
    model = tr.load(name, device_map="cpu")
    assert model.revision == first != hub.main[name]
    assert_is(model, hf, hub.folder / first)


def test_offline_a_model_whose_weights_were_never_fetched_is_said_to_be_so(hub, monkeypatch):
    hub.push("lab/gpt-j")
    tr.check("lab/gpt-j", device_map="cpu")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(tr.TraceError, match="offline, download it first"):
        tr.load("lab/gpt-j")
