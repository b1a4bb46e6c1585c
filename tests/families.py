"""Small random models of many families, with weights large enough that a wrong patch shows."""

import functools
from typing import NamedTuple

import torch
import transformers
from oracle import Oracle
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import trace_remote as tr

VOCABULARY = 700
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
HEADS = LLAMA | {"head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GEMMA3 = HEADS | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
POST_NORMS = {"attn": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
GPT = {"blocks": "transformer.h", "attn": "attn"}


class Family(NamedTuple):
    model_type: str
    config: dict
    path: str = "packed"
    blocks: str = "model.layers"
    attn: str = "self_attn"
    mlp: str = "mlp"


FAMILIES = {
    "gpt2": Family("gpt2", {}, **GPT),
    "gpt_bigcode": Family("gpt_bigcode", {}, **GPT),
    "gptj": Family("gptj", {"rotary_dim": 4}, **GPT),
    "gpt_neox": Family("gpt_neox", {"intermediate_size": 48}, blocks="gpt_neox.layers", attn="attention"),
    "gpt_neo": Family("gpt_neo", {"attention_types": [[["global", "local"], 2]], "window_size": 256}, "plain", **GPT),
    "opt": Family("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16}, blocks="model.decoder.layers", mlp="fc2"),
    "bloom": Family("bloom", {}, "plain", "transformer.h", "self_attention.dense", "mlp.dense_4h_to_h"),
    "mpt": Family("mpt", {}, "plain", "transformer.blocks", "attn", "ffn.down_proj"),
    "falcon": Family("falcon", {}, blocks="transformer.h", attn="self_attention"),
    "falcon_alibi": Family(
        "falcon",
        {"alibi": True, "parallel_attn": False, "multi_query": False},
        "plain",
        "transformer.h",
        "self_attention",
    ),
    "llama": Family("llama", LLAMA),
    "llama_dynamic_rope": Family(
        "llama",
        LLAMA
        | {
            "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
            "max_position_embeddings": 32,
        },
    ),
    "mistral": Family("mistral", HEADS | {"sliding_window": 3}),
    "mixtral": Family("mixtral", HEADS | {"num_local_experts": 4}),
    "qwen2": Family("qwen2", LLAMA),
    "qwen3": Family("qwen3", HEADS),
    "qwen3_moe": Family("qwen3_moe", HEADS | EXPERTS | {"num_experts": 4}),
    "phi": Family("phi", {"intermediate_size": 48}),
    "phi3": Family("phi3", LLAMA),
    "gemma2": Family("gemma2", HEADS | {"sliding_window": 4, "final_logit_softcapping": 5.0}, **POST_NORMS),
    "gemma3": Family("gemma3_text", GEMMA3, **POST_NORMS),
    "gemma3_multimodal": Family("gemma3", GEMMA3, blocks="model.language_model.layers", **POST_NORMS),
    "olmo2": Family("olmo2", LLAMA, **POST_NORMS),
    "granite": Family(
        "granite", LLAMA | {"residual_multiplier": 0.3, "logits_scaling": 2.0, "embedding_multiplier": 3.0}
    ),
    "cohere": Family("cohere", LLAMA | {"logit_scale": 0.8}),
    "deepseek_v3": Family(
        "deepseek_v3",
        EXPERTS
        | {"intermediate_size": 48, "num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
        | {"first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 16}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    ),
    "jamba": Family(
        "jamba",
        LLAMA
        | {
            "num_experts": 2,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
        "plain",
        attn="self_attn|mamba",
        mlp="feed_forward",
    ),
    "lfm2": Family("lfm2", LLAMA | {"full_attn_idxs": [1, 3]}, "plain", attn="self_attn|conv", mlp="feed_forward"),
}


@functools.cache
def tokenizer(kind="byte_level", bos=False):
    """A small tokenizer trained on the bundled facts: "byte_level", or "sentencepiece" with byte fallback."""
    specials = ["<s>"]
    if kind == "byte_level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
        alphabet = []
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=specials, initial_alphabet=alphabet)
    backend.train_from_iterator([fact.text for fact in tr.read_facts("builtin")], trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def random_model(model_type, config, seed=0):
    settings = SIZES | config
    if model_type == "gemma3":
        vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2}
        settings = {"text_config": settings, "vision_config": vision | {"image_size": 8, "patch_size": 4}}
        settings["mm_tokens_per_image"] = 4
    if model_type == "gpt_neo":
        settings["num_layers"] = settings.pop("num_hidden_layers")
    torch.manual_seed(seed)
    hf = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for name, parameter in hf.named_parameters():
        if parameter.ndim > 1 and "A_log" not in name:
            parameter.data.normal_(std=0.25)
        else:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    return hf.eval()


def build(name, seed=0, **config):
    family = FAMILIES[name]
    return random_model(family.model_type, family.config | config, seed)


def oracle_of(name, hf):
    family = FAMILIES[name]
    return Oracle(hf, family.blocks, family.attn, family.mlp)
