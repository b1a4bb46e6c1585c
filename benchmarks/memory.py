"""Peak resident memory on the CPU, beside the size of the weights.

python benchmarks/memory.py study openai-community/gpt2 -n 4 16    # the whole command, report included
python benchmarks/memory.py long openai-community/gpt2             # the first three minutes of a trace of 150 tokens
python benchmarks/memory.py limits distilbert/distilgpt2           # the first 90 s of 1,000 tokens with 200 samples
python benchmarks/memory.py shape qwen2.5-7b                       # one fact in bfloat16; 16 GB of memory and disk
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers
from common import SHAPES
from safetensors.torch import save_file

import trace_remote as tr

AT_THE_LIMITS = """
import sys, trace_remote as tr
model, fact = tr.load(sys.argv[1], device_map="cpu"), tr.Fact(sys.argv[2], "Rome", "Italy")
tr.restore(model, fact, positions="subject_last", noise=tr.Noise(samples=200))
"""


def peak(*arguments, **options):
    """`peak_of_python` for one `trace-remote` command."""
    return peak_of_python("-m", "trace_remote", *arguments, "--device-map", "cpu", **options)


def peak_of_python(*arguments, stop_after=threading.TIMEOUT_MAX):
    """The peak bytes and the seconds of one process, in a store of its own."""
    with tempfile.TemporaryDirectory() as store:
        started = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=store, stdout=subprocess.DEVNULL)
        timer = threading.Timer(stop_after, process.kill)
        timer.daemon = True
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
    if status and time.perf_counter() - started < stop_after:
        sys.exit("The command failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), time.perf_counter() - started


def show(what, weights, measured):
    most, took = measured
    print(
        f"{what}: weights {weights / 1e9:.2f} GB, peak {most / 1e9:.2f} GB, {took:.0f} s",
        flush=True,
    )


def long_prompt(model, tokens):
    """A prompt of about that many tokens that starts with its subject."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    text = " ".join(text for _, text in tr.read_corpus("builtin"))[: 10 * tokens]
    ids = tokenizer(f" {text}", add_special_tokens=False, truncation=True, max_length=tokens - 1)["input_ids"]
    return "{}" + tokenizer.decode(ids)


def write_checkpoint(shape, folder):
    """Random weights on disk, never all in memory. Returns their size."""
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    period = (0.02 * torch.randn(10_000_019)).bfloat16()
    names = {}
    for index, (name, parameter) in enumerate(skeleton.named_parameters()):
        values = period.roll(7919 * index).repeat(1 + parameter.numel() // len(period))[: parameter.numel()]
        names[name] = f"model-{index}.safetensors"
        save_file({name: values.view(parameter.shape) + ("norm" in name)}, f"{folder}/{names[name]}")
    with Path(folder, "model.safetensors.index.json").open("w") as file:
        json.dump({"metadata": {}, "weight_map": names}, file)
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    return 2 * skeleton.num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["study", "long", "limits", "shape"])
    parser.add_argument("model")
    parser.add_argument("-n", type=int, nargs="+", default=[4, 16])
    args = parser.parse_args()
    if args.mode == "study":
        weights = tr.check(args.model, device_map="cpu").weight_bytes
        for count in args.n:
            show(f"{args.model}, {count} facts", weights, peak("study", args.model, "-n", count))
        return
    if args.mode == "long":
        prompt = long_prompt(args.model, 150)
        measured = peak("trace", args.model, prompt, "--subject", "Rome", "--object", "Italy", stop_after=180)
        show(f"{args.model}, 150 tokens", tr.check(args.model, device_map="cpu").weight_bytes, measured)
        return
    if args.mode == "limits":
        measured = peak_of_python("-c", AT_THE_LIMITS, args.model, long_prompt(args.model, 1000), stop_after=90)
        show(f"{args.model}, 1,000 tokens, 200 samples", tr.check(args.model, device_map="cpu").weight_bytes, measured)
        return
    with tempfile.TemporaryDirectory() as folder:
        weights = write_checkpoint(args.model, folder)
        measured = peak("trace", folder, "Rome is in", "--subject", "Rome", "--object", "Italy", "--dtype", "bfloat16")
        show(f"{args.model} in bfloat16, one fact", weights, measured)


if __name__ == "__main__":
    main()
