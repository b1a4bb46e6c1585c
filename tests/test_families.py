"""Every family gives the oracle's numbers, on the path that suits it, or is refused."""

import families
import pytest
import torch
from agreement import NOISE, assert_knockout, assert_restoration, assert_severing, own, traced
from families import FAMILIES

import trace_remote as tr

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")
LONGER = tr.Fact("{} is located in the country of", "Kyoto", "Japan")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("name", FAMILIES)
def test_family_agrees_with_the_oracle(name):
    hf, tokenizer = families.build(name).to(DEVICE), families.tokenizer()
    truth = traced(families.oracle_of(name, hf), tokenizer, FACT)
    assert len(truth.answer) > 1
    model = tr.load(hf, tokenizer=tokenizer)
    assert model.path == FAMILIES[name].path, model.reason
    facts = [LONGER, FACT]
    assert_restoration(own(tr.restore(model, facts, window=3, noise=NOISE), FACT), truth, window=3)
    assert_severing(own(tr.sever(model, facts, noise=NOISE), FACT), truth)
    assert_knockout(own(tr.knockout(model, facts, span=2, top=10), FACT), truth, model, span=2)


@pytest.mark.parametrize(
    ("name", "attn", "mlp"),
    [
        ("gpt2", "attn.c_proj", "mlp.c_proj"),
        ("llama", "self_attn.o_proj", "mlp.down_proj"),
        ("opt", "self_attn.out_proj", "fc2"),
        ("bloom", "self_attention.dense", "mlp.dense_4h_to_h"),
        ("gemma2", "self_attn.o_proj", "mlp.down_proj"),
        ("mixtral", "self_attn.o_proj", None),
        ("deepseek_v3", "self_attn.o_proj", None),
    ],
)
def test_output_projections_are_found(name, attn, mlp):
    layout = tr.load(families.build(name), tokenizer=families.tokenizer()).layout
    block = f"{FAMILIES[name].blocks}.2."
    assert layout["attn_projection"][2] == block + attn
    assert layout["mlp_projection"][2] == (mlp and block + mlp)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_neo", "bloom", "lfm2"])
def test_rounding_does_not_change_layout_or_path(name, dtype):
    exact = tr.load(families.build(name), tokenizer=families.tokenizer())
    rounded = tr.load(families.build(name).to(DEVICE, dtype), tokenizer=families.tokenizer())
    assert (rounded.path, rounded.layout["attn"], rounded.layout["mlp"]) == (
        exact.path,
        exact.layout["attn"],
        exact.layout["mlp"],
    )


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("bert", {"intermediate_size": 48}, "later tokens"),
        ("rwkv", {"rescale_every": 2}, "not the output of the block before"),
    ],
)
def test_a_model_that_is_no_causal_stack_is_refused(model_type, config, cause):
    with pytest.raises(tr.TraceError, match=cause):
        tr.load(families.random_model(model_type, config), tokenizer=families.tokenizer())


def test_a_model_that_sees_later_tokens_is_refused():
    hf = families.build("gemma3", use_bidirectional_attention=True)
    with pytest.raises(tr.TraceError, match="later tokens"):
        tr.load(hf, tokenizer=families.tokenizer())


@pytest.mark.parametrize("window", [256, 350])
def test_packing_is_never_forced_on_a_model_that_it_would_get_wrong(window):
    with pytest.raises(tr.TraceError, match="Leave path unset"):
        tr.load(families.build("gpt_neo", window_size=window), tokenizer=families.tokenizer(), path="packed")


def test_named_modules_rescue_a_model_that_defeats_discovery():
    hf, tokenizer = families.build("llama"), families.tokenizer()
    hf.model.adapters = torch.nn.ModuleList([torch.nn.Linear(300, 300)])
    with pytest.raises(tr.TraceError, match="--module"):
        tr.load(hf, tokenizer=tokenizer)
    model = tr.load(hf, tokenizer=tokenizer, modules={"blocks": "model.layers", "mlp": "mlp.down_proj"})
    assert model.layout["mlp"][0] == "model.layers.0.mlp.down_proj"
    truth = traced(families.oracle_of("llama", hf), tokenizer, FACT)
    assert_severing(own(tr.sever(model, FACT, noise=NOISE), FACT), truth)


def test_named_modules_are_verified_too():
    with pytest.raises(tr.TraceError, match="can't be traced"):
        tr.load(families.build("gemma2"), tokenizer=families.tokenizer(), modules={"attn": "self_attn", "mlp": "mlp"})
