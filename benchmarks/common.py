"""What the benchmarks share: the baseline from the tests, a clock, a count of arithmetic, and synthetic facts."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.overrides import TorchFunctionMode

import trace_remote as tr

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import edit_oracle  # noqa: F401 (for the benchmarks)
from agreement import traced
from oracle import MODULES, Oracle

QWEN = {"model_type": "qwen2", "vocab_size": 152064, "tie_word_embeddings": False}
SHAPES = {
    "tiny": {"model_type": "qwen2", "vocab_size": 1000, "hidden_size": 64, "intermediate_size": 128}
    | {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2},
    "gpt2-xl": {"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25},
    "qwen2.5-7b": QWEN
    | {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    | {"num_attention_heads": 28, "num_key_value_heads": 4},
    "qwen2.5-14b": QWEN
    | {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 48}
    | {"num_attention_heads": 40, "num_key_value_heads": 8},
}


def seconds(function, *args, **kwargs):
    """How long a call takes, and its result. Every result here is on the CPU, so a GPU has finished too."""
    started = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - started, result


def oracle_fact(hf, tokenizer, fact, noise):
    names = ("transformer.h", "attn") if hf.config.model_type == "gpt2" else ("model.layers", "self_attn")
    return traced(Oracle(hf, *names, "mlp"), tokenizer, fact, noise)


def rome_method(truth, sample):
    """The time for all of a fact's cells, from a seeded sample of them; that sample; and its values."""
    shape = (len(MODULES), len(truth.prompt), truth.layers)
    chosen = np.random.default_rng(0).permutation(np.prod(shape))[:sample]
    cells = np.unravel_index(chosen, shape)
    for _ in range(2):
        truth.p()
    took, values = seconds(lambda: [truth.restored(MODULES[m], p, layer) for m, p, layer in zip(*cells, strict=True)])
    return took * np.prod(shape) / len(chosen), cells, np.array(values)


class ProductCount(TorchFunctionMode):
    """Counts the floating-point operations of linear layers, and on a CPU their time."""

    flops = seconds = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.nn.functional.linear, torch.addmm, torch.ops.mkldnn._linear_pointwise):
            return self.take(func, args[func is torch.addmm], *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def take(self, product, x, *args, **kwargs):
        took, result = seconds(product, *args, **kwargs)
        self.flops += 2 * result.numel() * x.shape[-1]
        self.seconds += took
        return result


def random_model(shape, dtype, device):
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**SHAPES[shape])
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def word_tokenizer():
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(1000)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def word_facts(count, length=10):
    """Facts for `word_tokenizer`. The subject comes first, which leaves the least to skip."""
    facts = []
    for seed in range(count):
        *prompt, answer = (f"w{index}" for index in np.random.default_rng(seed).permutation(1000)[: length + 1])
        facts.append(tr.Fact(" ".join(prompt), " ".join(prompt[: 2 + seed % 3]), answer))
    return facts
