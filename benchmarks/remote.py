"""A study in NDIF's sandbox, against the same study run locally and against one nnsight trace for each cell.

make ndif-up
python benchmarks/remote.py    # about 15 minutes
"""

import argparse
import os
import tempfile
import time

import nnsight
import numpy as np
import torch
from common import oracle_fact, seconds
from ndif_server import control

import trace_remote as tr

NAME = control.MODELS[0]


def one_trace_per_cell(model, ids, span, noise, answer, cells):
    """The usual way with nnsight, in one session. It travels to the server by value."""
    blocks = list(model.transformer.h)
    sites = {"hidden": blocks, "attn": [block.attn for block in blocks], "mlp": [block.mlp for block in blocks]}
    found = []
    for module, position, layers in cells:
        with model.trace(input_ids=torch.tensor([ids] * (1 + len(noise))), use_cache=False, logits_to_keep=1):
            model.transformer.wte.output[1:, span[0] : span[1]] += noise
            for layer in layers:
                output = sites[module][layer].output
                states = output[0] if isinstance(output, tuple) else output
                states[1:, position] = states[0, position]
            p = nnsight.save(model.lm_head.output[1:, -1].softmax(-1)[:, answer].mean())
        found.append(float(p))
    return found


def usual_way(remote, local, facts, sample):
    """Seconds for all these facts' restoration cells, from a sample of each fact's. One job's overhead is left out."""
    rng, total = np.random.default_rng(0), 0.0
    truths = [oracle_fact(local.hf, local.tokenizer, fact, tr.Noise(std=0.4)) for fact in facts]
    jobs = []
    for truth in truths:
        every = [
            (module, position, list(truth.window(module, layer, max(1, round(truth.layers / 5)))))
            for module in ("hidden", "attn", "mlp")
            for position in range(len(truth.prompt))
            for layer in range(truth.layers)
        ]
        cells = [every[index] for index in rng.permutation(len(every))[:sample]]
        jobs.append((len(every), (truth.prompt, truth.span, truth.noise.float(), truth.answer[0], cells)))
    for (count, _), took in zip(jobs, remote.call(timed_on_server, [arguments for _, arguments in jobs]), strict=True):
        total += took * count / sample
    return total


def timed_on_server(model, jobs):
    one_trace_per_cell(model, *jobs[0])
    times = []
    for arguments in jobs:
        started = time.perf_counter()
        one_trace_per_cell(model, *arguments)
        times.append(time.perf_counter() - started)
    return times


def study(count, **options):
    """The model, the study, the whole time with loading, and the time of restoration."""
    with tempfile.TemporaryDirectory() as store:
        marks = []

        def mark(name, done, total):
            if name == "restoration":
                marks.append(time.perf_counter())

        def run():
            model = tr.load(NAME, **options)
            return model, tr.study(model, tr.read_facts("builtin"), count, store, progress=mark)

        took, (model, done) = seconds(run)
        return model, done.facts, done.results["restoration"].p_restored.values, took, marks[-1] - marks[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=20)
    parser.add_argument("--threads", type=int, default=1, help="as many as the server has")
    parser.add_argument("--cells", type=int, default=3, help="how many of each fact's cells the usual way is timed on")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    os.environ.update(NDIF_HOST=control.HOST, TRACE_REMOTE_SANDBOX="1", TRACE_REMOTE_KERNELS="stock")

    remote, facts, found, remote_time, restoration = study(args.n, remote=True)
    server = remote.server
    print(
        f"sandboxed: {remote_time:.0f} s, {server.jobs_sent} jobs, {server.bytes_received / 1e6:.2f} MB of results",
        flush=True,
    )
    local, _, expected, local_time, _ = study(args.n, device_map="cpu")
    print(f"local: {local_time:.0f} s; the sandbox takes {remote_time / local_time:.2f}x as long")
    print(f"largest difference: {np.nanmax(abs(found - expected)):.0e}", flush=True)
    usual = usual_way(remote, local, facts, args.cells)
    print(
        f"restoration: {restoration:.0f} s; one trace for each cell: {usual:.0f} s, {usual / restoration:.1f}x as long"
    )


if __name__ == "__main__":
    main()
