"""Patching between two prompts in plain PyTorch hooks: whole forward passes, and every module and column named."""

from contextlib import ExitStack

import numpy as np
import torch
from families import FAMILIES, oracle_of

QKV = ("query", "key", "value")
SEPARATE = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
LLAMA = {"qkv": SEPARATE, "heads": "self_attn.o_proj", "neurons": "mlp.down_proj"}
GPT2 = {"qkv": "attn.c_attn", "heads": "attn.c_proj", "neurons": "mlp.c_proj"}
BLOOM = {"qkv": "self_attention.query_key_value", "heads": "self_attention.dense", "neurons": "mlp.dense_4h_to_h"}
INSIDE = {
    "gpt2": GPT2,
    "gpt_bigcode": GPT2,
    "gptj": {"qkv": [f"attn.{x}_proj" for x in "qkv"], "heads": "attn.out_proj", "neurons": "mlp.fc_out"},
    "gpt_neox": BLOOM | {"qkv": "attention.query_key_value", "heads": "attention.dense", "interleaved": True},
    "gpt_neo": GPT2 | {"qkv": [f"attn.attention.{x}_proj" for x in "qkv"], "heads": "attn.attention.out_proj"},
    "opt": LLAMA | {"heads": "self_attn.out_proj", "neurons": "fc2"},
    "bloom": BLOOM | {"interleaved": True},
    "mpt": {"qkv": "attn.Wqkv", "heads": "attn.out_proj", "neurons": "ffn.down_proj"},
    "falcon": BLOOM,
    "falcon_alibi": BLOOM | {"interleaved": True},
    "mixtral": LLAMA | {"neurons": None},
    "qwen3_moe": LLAMA | {"neurons": None},
    "phi": LLAMA | {"heads": "self_attn.dense", "neurons": "mlp.fc2"},
    "phi3": LLAMA | {"qkv": "self_attn.qkv_proj"},
    "olmo2": LLAMA | {"qkv": ["self_attn.q_norm", "self_attn.k_norm", "self_attn.v_proj"]},
    "deepseek_v3": LLAMA | {"qkv": None, "neurons": None},
    "jamba": {"qkv": None, "heads": None, "neurons": None},
    "lfm2": {"qkv": None, "heads": None, "neurons": "feed_forward.w2"},
}
"""The families that differ from Llama. None is for a site that a family lacks in some layer."""


class PairOracle:
    """A *place* is (site, layer, head or neuron). An *edit* is a place, and a function of its (token, width) view."""

    def __init__(self, name, hf):
        self.hf, self.inside, self.outputs = hf, INSIDE.get(name, LLAMA), oracle_of(name, hf).sites
        self.blocks = hf.get_submodule(FAMILIES[name].blocks)
        self.layers, self.heads = len(self.blocks), hf.config.get_text_config().num_attention_heads

    def _hook(self, place, change):
        site, layer, index = place
        if site in self.outputs:

            def on_output(module, inputs, output):
                tensor = output[0] if isinstance(output, tuple) else output
                change(tensor.view(-1, tensor.shape[-1]))

            return self.outputs[site][layer].register_forward_hook(on_output)
        if site in ("heads", "neurons"):

            def on_input(module, inputs):
                joined = inputs[0].clone(memory_format=torch.contiguous_format)
                count = self.heads if site == "heads" else joined.shape[-1]
                change(joined.view(-1, count, joined.shape[-1] // count)[:, index])
                return (joined,)

            return self.blocks[layer].get_submodule(self.inside[site]).register_forward_pre_hook(on_input)
        names, kind = self.inside["qkv"], QKV.index(site)
        weight = self.blocks[layer].get_submodule(self.inside["heads"]).weight
        width = weight.shape[1] // self.heads

        def on_projection(module, inputs, output):
            stretches = output.view(-1, output.shape[-1] // width, width)
            if self.inside.get("interleaved"):
                stretches = stretches[:, kind::3]
            elif isinstance(names, str):
                shared = (stretches.shape[1] - self.heads) // 2
                stretches = stretches.split([self.heads, shared, shared], dim=1)[kind]
            change(stretches[:, index * stretches.shape[1] // self.heads])

        module = self.blocks[layer].get_submodule(names if isinstance(names, str) else names[kind])
        return module.register_forward_hook(on_projection)

    @torch.no_grad()
    def log_p(self, ids, edits=()):
        with ExitStack() as stack:
            for place, change in edits:
                stack.enter_context(self._hook(place, change))
            logits = self.hf(input_ids=torch.tensor([ids], device=self.hf.device), use_cache=False).logits
        return logits[0].double().log_softmax(1).cpu()

    def read(self, ids, places, edits=()):
        seen = {}
        self.log_p(ids, [*edits, *((place, lambda x, p=place: seen.update({p: x.clone()})) for place in places)])
        return seen

    def copying(self, ids, places, tokens, edits=()):
        """Edits that write the values which these places have for `ids`."""
        tokens = list(tokens)

        def write(value):
            def change(x):
                x[tokens] = value[tokens]

            return change

        return [(place, write(value)) for place, value in self.read(ids, places, edits).items()]

    def scores(self, clean, ids, answers, foils, edits_for=lambda after: ()):
        """Logit difference, probability, its logarithm and KL divergence. Edits may depend on the continuation."""

        def total(texts):
            each = []
            for text in texts:
                log_p = self.log_p(ids + text[:-1], edits_for(text[:-1]))[len(ids) - 1 :]
                each.append(log_p[range(len(text)), text].sum())
            return float(torch.stack(each).logsumexp(0))

        right, wrong = total(answers), total(foils)
        reference, found = self.log_p(clean)[-1], self.log_p(ids, edits_for([]))[-1]
        return np.array([right - wrong, np.exp(right), right, float((reference.exp() * (reference - found)).sum())])

    def along_path(self, base, source, sender, receivers, part):
        """For `scores`: the edits that send the head's output from `source` to these heads only, or to the logits."""

        def edits_for(after):
            others = [("heads", *head) for head in np.ndindex(self.layers, self.heads)]
            frozen = self.copying(base + after, others, range(len(base + after)))
            edits = frozen + self.copying(source, [("heads", *sender)], range(len(base)))
            if not receivers:
                return edits
            return self.copying(base + after, [(part, *head) for head in receivers], range(len(base + after)), edits)

        return edits_for
