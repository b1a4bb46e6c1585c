"""A full three-module trace in float32 on the CPU, against the ROME authors' method and causal-tracer.

    pip install --no-deps causal-tracer==1.1.0
    python benchmarks/speed.py    # about 10 minutes on 2 cores

Ours is timed whole. The others are timed on a sample of their cells, each of which costs them the same.
"""

import argparse
import os
from contextlib import nullcontext

import numpy as np
import torch
import transformers
from causal_tracer import CausalTracer
from common import oracle_fact, rome_method, seconds

import trace_remote as tr
from trace_remote.engine.allocator import Heap
from trace_remote.engine.kernels import OneDnnProducts, matrix_kernels

# Of 6, 10 and 20 GPT-2 tokens. The subject comes first, which leaves the least to skip.
FACTS = [
    tr.Fact("{} is the capital of", "Madrid", "Spain"),
    tr.Fact("{} is located in the city of", "The Space Needle", "Seattle"),
    tr.Fact("{}, who wrote many novels in the nineteenth century, was born and raised in", "Leo Tolstoy", "Russia"),
]
NOISE = tr.Noise(std=0.4, shared=True)


def causal_tracer(hf, tokenizer, fact, tokens, layers):
    """From two layers' cells of each module, each with the extra cell of its corrupted run."""
    tokenizer.pad_token = tokenizer.eos_token
    tracer = CausalTracer(hf, tokenizer, noise=NOISE.std, device=torch.device("cpu"))
    options = {"start_layer": layers // 2, "end_layer": layers // 2 + 2, "samples": NOISE.samples}
    kinds = {"hidden": 1, "attention": 10, "mlp": 10}
    took = sum(
        seconds(tracer.calculate_hidden_flow, fact.prompt, fact.subject, kind, window=window, **options)[0]
        for kind, window in kinds.items()
    )
    return took * (tokens * layers + 1) / (2 * tokens + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2", "openai-community/gpt2-medium"])
    parser.add_argument("--cells", type=int, default=16, help="how many cells ROME's method is timed on")
    parser.add_argument("--kernels", choices=["onednn", "blas"], help="ours, instead of the measured choice")
    args = parser.parse_args()
    os.environ["TRACE_REMOTE_KERNELS"] = args.kernels or matrix_kernels()
    print(f"{torch.get_num_threads()} threads; our matrix kernels: {matrix_kernels()}\n")
    print("| Model | Tokens | Ours | ROME | Ratio | causal-tracer | Ratio | ROME, same kernels | Ratio | Error |")
    print("|---" * 10 + "|")
    for name in args.models:
        model = tr.load(name, device_map="cpu")
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tr.restore(model, FACTS[0], "subject_last", noise=NOISE)  # every side is timed warm
        for fact in FACTS:
            truth = oracle_fact(stock, model.tokenizer, fact, NOISE)
            ours, result = seconds(tr.restore, model, fact, noise=NOISE)
            rome, cells, expected = rome_method(truth, args.cells)
            peer = causal_tracer(
                stock, transformers.AutoTokenizer.from_pretrained(name), fact, len(truth.prompt), truth.layers
            )
            with Heap().retained(), OneDnnProducts() if matrix_kernels() == "onednn" else nullcontext():
                level, _, _ = rome_method(truth, args.cells)
            error = np.abs(result.p_restored.values[0, 0][cells] - expected).max()
            others = " | ".join(f"{other:.0f} s | {other / ours:.1f}x" for other in (rome, peer, level))
            print(
                f"| {name.split('/')[-1]} | {len(truth.prompt)} | {ours:.1f} s | {others} | {error:.0e} |", flush=True
            )


if __name__ == "__main__":
    main()
