"""What the benchmarks share: the baseline from the tests, a clock, a count of arithmetic, and synthetic facts."""

import itertools
import json
import string
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.overrides import TorchFunctionMode

import trace_remote as tr
from trace_remote.data import bundled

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


def text_tokenizer(size):
    """Takes any text, and splits the bundled ones about as a real tokenizer does. Made-up words fill the vocabulary."""
    texts = [fact.text for fact in tr.read_facts("builtin")] + bundled.noise_subjects() + bundled.neutral_text()
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator([*texts, bundled.EDITS.read_text(encoding="utf-8")], trainer)
    described = json.loads(backend.to_str())
    vocabulary = described["model"]["vocab"]
    words = ("Ġq" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    while len(vocabulary) < size:
        vocabulary.setdefault(next(words), len(vocabulary))
    described["model"]["ignore_merges"] = True  # so that each of those is read back as one token
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(described)))


def word_facts(count, length=10):
    """Facts for `word_tokenizer`. The subject comes first, which leaves the least to skip."""
    facts = []
    for seed in range(count):
        *prompt, answer = (f"w{index}" for index in np.random.default_rng(seed).permutation(1000)[: length + 1])
        facts.append(tr.Fact(" ".join(prompt), " ".join(prompt[: 2 + seed % 3]), answer))
    return facts
