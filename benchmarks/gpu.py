"""Parity, speed and memory on a GPU, with random weights in the shapes of real models.

python benchmarks/gpu.py                  # about 5 minutes, and 30 GB of disk
python benchmarks/gpu.py --shapes tiny    # tries the script itself, on a CPU too
"""

import argparse
import gc
import tempfile

import numpy as np
import torch
from common import SHAPES, ProductCount, oracle_fact, random_model, rome_method, seconds, word_facts, word_tokenizer

import trace_remote as tr
from trace_remote.engine.matrix_rate import matrix_rate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NOISE = tr.Noise(std=0.06, shared=True)
FACTS = {"tiny": 4, "gpt2-xl": 20, "qwen2.5-7b": 100, "qwen2.5-14b": 10}
CARD_BYTES = 24e9


def release():
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak():
    return f"{torch.cuda.max_memory_reserved() / 1e9:.1f} GB" if DEVICE == "cuda" else "not measured"


def against_oracle(model, cells):
    """The baseline's seconds for one fact, and how far our log-probabilities are from its."""
    fact = word_facts(1)[0]
    took, where, expected = rome_method(oracle_fact(model.hf, model.tokenizer, fact, NOISE), cells)
    found = tr.restore(model, fact, window=10, noise=NOISE).p_restored.values[0, 0][where]
    error, spread = abs(np.log(found / expected)).max(), np.ptp(np.log(expected))
    print(f"  {model.layout['dtype']}, {model.path}: log p within {error:.1e} of the oracle; cells span {spread:.2f}")
    return took


def measure(shape, count, cells, rate):
    hf = random_model(shape, torch.bfloat16, DEVICE)
    model = tr.load(hf, tokenizer=word_tokenizer())
    baseline = against_oracle(model, cells)
    facts = word_facts(count)
    alone, _ = seconds(tr.restore, model, facts[-1], window=10, noise=NOISE)
    took, _ = seconds(tr.restore, model, facts, window=10, noise=NOISE)
    with ProductCount() as products:
        tr.restore(model, facts[:3], window=10, noise=NOISE)
    achieved = products.flops / len(facts[:3]) * count / took
    print(f"  restoration of {count} facts: {took:.1f} s, {took / count:.2f} s a fact ({alone:.2f} s for one alone)")
    print(
        f"  ROME's method: {baseline:.1f} s a fact, from {cells} cells; we are {baseline * count / took:.1f}x as fast"
    )
    print(
        f"  matrix products: {achieved / 1e12:.0f} TFLOP/s, {achieved / rate:.0%} of the measured rate; peak {peak()}"
    )
    severing, knockout = (
        seconds(tr.sever, model, facts[:20], noise=NOISE)[0],
        seconds(tr.knockout, model, facts[:20])[0],
    )
    print(f"  a fact's severing: {severing / len(facts[:20]):.3f} s; its knockout: {knockout / len(facts[:20]):.3f} s")
    return hf


def measure_4bit(folder, cells):
    """Loading and running, with no more memory than a 24 GB card has."""
    if DEVICE == "cuda":
        # The CUDA context takes about 1 GB that PyTorch does not count.
        torch.cuda.set_per_process_memory_fraction(min(1, (CARD_BYTES - 1e9) / torch.cuda.mem_get_info()[1]))
    model = tr.load(folder, tokenizer=word_tokenizer(), quantize="nf4", dtype="bfloat16")
    against_oracle(model, cells)
    took, _ = seconds(tr.restore, model, word_facts(4), window=10, noise=NOISE)
    print(f"  nf4: {took / 4:.2f} s a fact; peak {peak()}, loading included")
    if DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[1:])
    parser.add_argument("--facts", type=int, help="instead of each shape's own number")
    parser.add_argument("--cells", type=int, default=90, help="how many cells the baseline is timed on")
    args = parser.parse_args()
    rate = matrix_rate(DEVICE, "bfloat16")
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}: {rate / 1e12:.0f} TFLOP/s in bfloat16")
    for shape in args.shapes:
        print(shape, flush=True)
        if shape != "qwen2.5-14b":
            against_oracle(tr.load(random_model(shape, torch.float32, DEVICE), tokenizer=word_tokenizer()), args.cells)
        release()
        hf = measure(shape, args.facts or FACTS[shape], args.cells, rate)
        with tempfile.TemporaryDirectory() as folder:
            if quantised := shape in ("tiny", "qwen2.5-14b"):
                hf.save_pretrained(folder, max_shard_size="4GB")
            del hf
            release()
            if quantised:
                measure_4bit(folder, args.cells // 3)
        release()


if __name__ == "__main__":
    main()
