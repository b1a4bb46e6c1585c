"""The benchmark's model in other precisions and on other paths, and a mixture of experts with random weights."""

from functools import partial

import peft
import torch
import transformers

import trace_remote as tr

EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384, "hidden_size": 768}
EXPERTS |= {"num_hidden_layers": 12, "num_attention_heads": 12, "num_key_value_heads": 4}


def loaded(inputs, **options):
    return tr.load(inputs.name, **{"device_map": "cpu"} | options)


def offloaded(inputs):
    """With every second block on the disk."""
    blocks = inputs.model.layout["hidden"]
    others = {name.rpartition(".")[0] for name, _ in inputs.stock.named_parameters(remove_duplicate=False)}
    places = {name: "cpu" for name in others if not name.startswith(tuple(f"{block}." for block in blocks))}
    return loaded(inputs, device_map=places | dict.fromkeys(blocks, "disk") | dict.fromkeys(blocks[::2], "cpu"))


def adapted(inputs):
    torch.manual_seed(inputs.seed)
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, lora_alpha=1)
    hf = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(inputs.name, dtype="float32"), config)
    return tr.load(hf.eval(), tokenizer=inputs.model.tokenizer)


def experts(inputs):
    torch.manual_seed(inputs.seed)
    config = transformers.Qwen3MoeConfig(vocab_size=inputs.stock.config.vocab_size, **EXPERTS)
    return tr.load(transformers.AutoModelForCausalLM.from_config(config).eval(), tokenizer=inputs.model.tokenizer)


VARIANTS = {
    "float32": loaded,
    **{dtype: partial(loaded, dtype=dtype) for dtype in ("bfloat16", "float16")},
    **{quantize: partial(loaded, quantize=quantize) for quantize in ("int8", "nf4")},
    "the plain path": partial(loaded, path="plain"),
    "half on disk": offloaded,
    "a LoRA adapter": adapted,
    "a mixture of experts": experts,
}
