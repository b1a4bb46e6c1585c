"""Loading: precisions, offloading and quantisation for real, and refusals."""

import copy
import os
import re
import shutil

import families
import httpx
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from agreement import NOISE, assert_restoration, own, traced
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

import trace_remote as tr

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")


def test_disk_offload_gives_the_same_numbers_and_the_same_run(tiny_folder):
    whole = tr.load(tiny_folder, device_map="cpu")
    places = {"model.embed_tokens": "disk", "model.rotary_emb": "cpu", "model.norm": "cpu", "lm_head": "disk"}
    places |= {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(4)}
    truth = traced(families.oracle_of("llama", whole.hf), whole.tokenizer, FACT)
    for options in ({"device_map": places}, {"device_map": "auto", "max_memory": {"cpu": 150_000}}):
        offloaded = tr.load(tiny_folder, **options)
        assert offloaded.hf.model.layers[3].mlp.up_proj.weight.is_meta
        assert (offloaded.path, offloaded.identity()) == ("packed", whole.identity())
        assert_restoration(own(tr.restore(offloaded, FACT, window=3, noise=NOISE), FACT), truth, window=3)
        assert tr.Noise().level(offloaded) == pytest.approx(tr.Noise().level(whole))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "bfloat16"}, 0.1),
        ({"dtype": "float16"}, 0.02),
        ({"quantize": "nf4"}, 0.1),
        ({"quantize": "int8"}, 0.2),
    ],
    ids=str,
)
def test_lower_precisions_agree_with_the_oracle_at_that_precision(tmp_path, options, tolerance):
    families.build("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    model = tr.load(tmp_path, tokenizer=families.tokenizer(), **options)
    assert model.path == "packed"
    result = own(tr.restore(model, FACT, window=3, noise=NOISE), FACT)
    assert result.attrs.items() >= options.items()
    assert result.p_restored.dtype == np.float32
    truth = traced(families.oracle_of("llama", model.hf), model.tokenizer, FACT)
    expected = np.log(truth.grid(truth.restored, 3))
    assert abs(np.log(result.p_restored) - expected).mean() < tolerance * expected.std()


def test_a_checkpoint_saved_in_half_precision_runs_in_float32_on_a_cpu(tiny, tmp_path):
    copy.deepcopy(tiny.hf).bfloat16().save_pretrained(tmp_path)
    assert tr.load(tmp_path, tokenizer=tiny.tokenizer, device_map="cpu").layout["dtype"] == "float32"


def refusal(*args, **options):
    with pytest.raises(tr.TraceError) as error:
        tr.load(*args, **options)
    assert "\n" not in str(error.value)
    return str(error.value)


def test_an_encoder_is_refused(tmp_path):
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "bert")
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    for name in ("bert", "t5"):
        assert "not a causal language model" in refusal(tmp_path / name)


@pytest.mark.parametrize(
    ("error", "remedy"), [(GatedRepoError, "hf auth login"), (RepositoryNotFoundError, "spelling")]
)
def test_the_hubs_refusals_are_explained(monkeypatch, error, remedy):
    def refuse(*args, **kwargs):
        raise error("no", response=httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1")))

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    assert remedy in refusal("someone/model")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_code_and_remote_code_are_not_run(tiny, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    assert "neither model.safetensors nor pytorch_model.bin" in refusal(folder)
    weights = folder / "pytorch_model.bin"
    torch.save(tiny.hf.state_dict() | {"extra": MakesAFolder(tmp_path / "made")}, weights)
    assert "could run code" in refusal(folder)
    assert not (tmp_path / "made").exists()
    for size in (5000, 0):
        weights.write_bytes(weights.read_bytes()[:size])
        assert re.search("damaged|a whole checkpoint", refusal(folder))
    (folder / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (folder / "own.py").write_text("raise SystemExit")
    assert "--trust-remote-code" in refusal(folder)


def test_damaged_weights_and_absent_devices_are_refused(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    assert "no device 'cuda:99'" in refusal(folder, device_map="cuda:99")
    assert "can't be traced" in refusal(folder, modules={"head": "model.norm"})
    (folder / "model.safetensors").write_bytes((tiny_folder / "model.safetensors").read_bytes()[:5000])
    assert "damaged" in refusal(folder)


def test_apples_gpu_is_refused_and_never_chosen(tiny_folder, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for device_map in ("mps", torch.device("mps"), {"": "mps:0"}):
        assert "--device-map cpu" in refusal(tiny_folder, device_map=device_map)
    model = tr.load(tiny_folder, device_map="auto")
    assert model.provenance()["devices"] == "cpu"

    class OnMps(torch.nn.Parameter):
        device = torch.device("mps")

    model.hf.model.norm.weight = OnMps(model.hf.model.norm.weight.data)
    assert "MPS" in refusal(model.hf, tokenizer=model.tokenizer)
    with pytest.raises(tr.TraceError, match="MPS"):
        tr.lens(model, FACT)


def test_a_tokenizer_that_loses_text_is_refused(tiny, tmp_path):
    tiny.tokenizer.save_pretrained(tmp_path)
    # As transformers 5.17 reads a copy of DeepSeek-R1-Distill-Llama-8B: by the class that its config names.
    spaceless = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    assert "loses text" in refusal(tiny.hf, tokenizer=spaceless)

    latin = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    latin.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("Ł", "")
    with pytest.raises(tr.TraceError, match="drops the 'Ł'"):
        tr.lens(tr.load(tiny.hf, tokenizer=latin), tr.Fact("{} is in", "Łódź", "Poland"))


def test_missing_weights_are_not_left_random(tiny, tmp_path):
    tiny.hf.model.save_pretrained(tmp_path)
    assert "lm_head.weight" in refusal(tmp_path, tokenizer=tiny.tokenizer)


def test_options_that_cannot_apply_are_refused(tiny, tiny_folder):
    assert "needs its tokenizer" in refusal(tiny.hf)
    assert "leave out dtype" in refusal(tiny.hf, tokenizer=tiny.tokenizer, dtype="bfloat16")
    assert "leave out quantize" in refusal(tiny_folder, remote=True, quantize="nf4")
    assert "choose from" in refusal(tiny_folder, dtype="int4")


@pytest.mark.parametrize("name", ["gpt2", "bloom", "mixtral", "deepseek_v3", "gemma3_multimodal", "jamba", "gpt_neo"])
def test_check_needs_no_weights(name, tmp_path):
    hf = families.build(name)
    hf.config.save_pretrained(tmp_path)
    families.tokenizer().save_pretrained(tmp_path)
    found = tr.check(str(tmp_path), device_map="cpu")
    assert (found.path, found.layers, found.parameters) == (families.FAMILIES[name].path, 4, hf.num_parameters())
    assert found.weight_bytes == 4 * hf.num_parameters()
    assert found.modules["mlp"] == f"{families.FAMILIES[name].blocks}.*.{families.FAMILIES[name].mlp}"
