"""The tests that need a GPU; then speed and memory on it, with random weights in the shapes of real models.

python benchmarks/gpu.py                  # under 10 minutes; 40 GB of the GPU's memory, and 30 GB of disk
python benchmarks/gpu.py --shapes tiny    # tries the script itself, on a CPU too
"""

import argparse
import gc
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import (
    SHAPES,
    ProductCount,
    edit_oracle,
    oracle_fact,
    random_model,
    rome_method,
    seconds,
    text_tokenizer,
    word_facts,
    word_tokenizer,
)

import trace_remote as tr
from trace_remote.backends.budget import server_gpu_bytes
from trace_remote.editing.texts import prefixes
from trace_remote.engine.changes import product
from trace_remote.engine.matrix_rate import matrix_rate
from trace_remote.runs.runner import versions

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NOISE = tr.Noise(std=0.06, shared=True)
FACTS = {"tiny": 4, "gpt2-xl": 20, "qwen2.5-7b": 100, "qwen2.5-14b": 4}
EDITED, QUANTISED = ("tiny", "qwen2.5-7b"), ("tiny", "qwen2.5-14b")
CARD_BYTES = 24e9
CONTEXT_BYTES = 1e9
"""What CUDA itself takes, and PyTorch does not count."""


def run_tests():
    """Whether they pass. The family tests take minutes on a small CPU, where they belong to `make test` anyway."""
    files = ["tests/test_devices.py", *["tests/test_families.py"] * (DEVICE == "cuda")]
    workers = min(12, os.cpu_count()) if DEVICE == "cuda" else 0
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", f"-n{workers}", *files]
    return not subprocess.call(command, cwd=Path(__file__).parents[1], env=os.environ | {"OMP_NUM_THREADS": "1"})


def release():
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak():
    if DEVICE == "cpu":
        return "not measured"
    return f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB used, {torch.cuda.max_memory_reserved() / 1e9:.1f} held"


@contextmanager
def small_card(size=CARD_BYTES - CONTEXT_BYTES):
    """With no more memory than that; by default, than a 24 GB card has."""
    release()
    if DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1, size / torch.cuda.mem_get_info()[1]))
    yield
    if DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)


def restore(model, facts):
    """With the ROME authors' window, which the baseline has."""
    return tr.restore(model, facts, window=10, noise=NOISE)


def against_oracle(model, cells):
    """The baseline's seconds for one fact, and how far our log-probabilities are from its."""
    fact = word_facts(1)[0]
    took, where, expected = rome_method(oracle_fact(model.hf, model.tokenizer, fact, NOISE), cells)
    found = restore(model, fact).p_restored.values[0, 0][where]
    error, spread = abs(np.log(found / expected)).max(), np.ptp(np.log(expected))
    print(f"  {model.layout['dtype']}, {model.path}: log p within {error:.1e} of the oracle; cells span {spread:.2f}")
    return took


def measure_restoration(model, count, cells):
    baseline, facts = against_oracle(model, cells), word_facts(count)
    took, _ = seconds(restore, model, facts)
    print(f"  restoration of {count} facts: {took:.1f} s, {took / count:.2f} s a fact; peak {peak()}")
    print(f"  ROME's method: {baseline:.1f} s a fact, from {cells} cells, which is {baseline * count / took:.0f}x ours")
    return took / count


def measure_tracing(hf, count, cells, rate):
    model = tr.load(hf, tokenizer=word_tokenizer())
    each = measure_restoration(model, count, cells)
    with ProductCount() as products:
        restore(model, word_facts(3))
    achieved = products.flops / 3 / each
    print(f"  matrix products: {achieved / 1e12:.0f} TFLOP/s, {achieved / rate:.0%} of the measured rate")
    facts = word_facts(min(count, 20))
    severing, knockout = seconds(tr.sever, model, facts, noise=NOISE)[0], seconds(tr.knockout, model, facts)[0]
    print(f"  a fact's severing: {severing / len(facts):.3f} s; its knockout: {knockout / len(facts):.3f} s")


def measure_pairs(hf):
    """On 8 pairs of 14 tokens that differ at the tenth."""
    model = tr.load(hf, tokenizer=word_tokenizer())
    texts = [fact.prompt.split() for fact in word_facts(8, 14)]
    pairs = [tr.Pair(" ".join(text), " ".join([*text[:9], "w1", *text[10:]]), "w2", "w3") for text in texts]
    sweeps = {
        "blocks": partial(tr.patch_pairs, sites="blocks"),
        "heads": partial(tr.patch_pairs, sites="heads"),
        "paths to the logits": tr.patch_paths,
        "the screen of heads": tr.screen,
    }
    print("  8 pairs:", "; ".join(f"{name} {seconds(sweep, model, pairs)[0]:.1f} s" for name, sweep in sweeps.items()))


def checked_edit(model, requests, **options):
    """How it ended. Random weights may well fail the checks, after all the tries that those allow."""
    with suppress(tr.RefusedEditError):
        tr.edit(model, requests, **options)
        return "kept"
    return "refused"


def measure_editing(hf):
    model, requests = tr.load(hf, tokenizer=text_tokenizer(hf.config.vocab_size)), tr.read_edits("builtin")
    for method, first in (("rome", requests[:1]), ("memit", requests[:10])):
        with small_card():
            took, verdict = seconds(checked_edit, model, first, method=method)
            print(f"  default {method} in 24 GB, statistics and sweep included: {took:.0f} s, {verdict}; peak {peak()}")

    # The layer is fixed, since an edit's time depends on it and a sweep of random weights could choose any.
    method = tr.Rome(layer=int(tr.Rome.depths[1] * model.layers), clamp=4, key="prompt")
    context = tr.Editor(method).on(model)
    projection = model.projections()[context.matrix_name(method.site)]
    identity = torch.eye(projection.in_features)
    inverse = torch.cat([context.statistics.solve(method.site, rows).float() for rows in identity.split(2048)])
    inverse = inverse.to(DEVICE)

    def authors(request):
        theirs = edit_oracle.Request(model.tokenizer, request, prefixes(model))
        return edit_oracle.rome(hf, projection, theirs, inverse, method.clamp, "prompt").cpu()

    default = {"layer": method.layer, "strength": tr.Rome().strengths[0]}
    timed = {
        "ROME's method": authors,
        "ours, as published": lambda request: tr.edit(model, request, method=method, check=False),
        "ours, the fitted key": lambda request: tr.edit(model, request, method=method, key="fitted", check=False),
        "ours, the default with its checks": lambda request: checked_edit(model, request, **default),
    }
    results = {}
    for name, edit in timed.items():
        times, results[name] = zip(*(seconds(edit, request) for request in requests[:3]), strict=True)
        print(f"  an edit of layer {method.layer}, {name}: {statistics.median(times):.2f} s")
    pairs = zip(results["ROME's method"], results["ours, as published"], strict=True)
    cosines = [torch.cosine_similarity(a.flatten(), product(*b.changes.values()).flatten(), 0) for a, b in pairs]
    print(f"  cosine of our changes with theirs: {min(cosines):.3f} at least")
    print(f"  the checked edits were {', '.join(results['ours, the default with its checks'])}")


def measure_allowance(hf):
    """An edit in the memory that NDIF allows. More tokens or more layers to sweep would take longer, and no more."""
    model, weights = tr.load(hf, tokenizer=text_tokenizer(hf.config.vocab_size)), hf.get_memory_footprint()
    options = {"method": "rome", "layer": model.layers // 4, "tokens": 4000}
    with small_card(allowed := weights + server_gpu_bytes(weights)):
        took, verdict = seconds(checked_edit, model, tr.read_edits("builtin")[:1], **options)
        print(f"  rome in NDIF's {allowed / 1e9:.1f} GB: {took:.0f} s, {verdict}; peak {peak()}")


def measure_4bit(shape, count, cells):
    with tempfile.TemporaryDirectory() as folder:
        random_model(shape, torch.bfloat16, DEVICE).save_pretrained(folder, max_shard_size="4GB")
        with small_card():
            print("  nf4 in 24 GB, whose peak includes loading:")
            model = tr.load(folder, tokenizer=word_tokenizer(), quantize="nf4", dtype="bfloat16")
            measure_restoration(model, count, cells)


def measure(shape, count, cells, rate):
    if shape != "qwen2.5-14b":
        against_oracle(tr.load(random_model(shape, torch.float32, DEVICE), tokenizer=word_tokenizer()), cells)
    release()
    hf = random_model(shape, torch.bfloat16, DEVICE)
    measure_tracing(hf, count, cells, rate)
    measure_pairs(hf)
    if shape in EDITED:
        with tempfile.TemporaryDirectory() as os.environ["TRACE_REMOTE_CACHE"]:
            measure_editing(hf)
            measure_allowance(hf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[1:])
    parser.add_argument("--facts", type=int, help="instead of each shape's own number")
    parser.add_argument("--cells", type=int, default=60, help="how many cells the baseline is timed on")
    parser.add_argument("--no-tests", action="store_true", help="take only the timings")
    args, started = parser.parse_args(), time.perf_counter()
    sys.stdout.reconfigure(line_buffering=True)
    passed = args.no_tests or run_tests()
    rate = matrix_rate(DEVICE, "bfloat16")
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}: {rate / 1e12:.0f} TFLOP/s in bfloat16")
    print(f"Python {platform.python_version()}, {versions()}")
    for shape in args.shapes:
        print(f"{shape}, from second {time.perf_counter() - started:.0f}")
        measure(shape, args.facts or FACTS[shape], args.cells, rate)
        release()
        if shape in QUANTISED:
            measure_4bit(shape, args.facts or FACTS[shape], args.cells // 3)
        release()
    print(f"{time.perf_counter() - started:.0f} s in all")
    sys.exit(0 if passed else "Some tests failed: see the top.")


if __name__ == "__main__":
    main()
