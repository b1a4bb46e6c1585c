"""Time every feature on the CPU: through the API, the command and NDIF, beside a baseline and the floor.

    python benchmarks/run.py                                      # gpt2; about 20 minutes on 2 cores
    python benchmarks/run.py HuggingFaceTB/SmolLM2-135M-Instruct --only restoration --doors api --seed 3
    python benchmarks/run.py --only paths --doors api             # other precisions, offloading, adapters, experts

NDIF is the server of `make ndif-up`. The editing rows read ../shared/data/counterfact.json. The column for
causal-tracer needs `pip install --no-deps causal-tracer==1.1.0`. docs/benchmarks.md explains the columns.
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
import transformers
from common import ProductCount, seconds
from inputs import Inputs
from ndif_server import control
from rows import all_rows

import trace_remote as tr
from trace_remote.backends.local.cpu import products
from trace_remote.backends.local.cpu.allocator import Heap
from trace_remote.backends.local.cpu.widening import widened
from trace_remote.engine.matrix_rate import matrix_rate

DOORS = ("api", "command", "ndif")
COLUMNS = ("Feature", "Input", "API", "Floor", "Products", "Plain", "Same kernels", "causal-tracer", "Command", "NDIF")


@contextmanager
def counted_products():
    """The arithmetic and the time of the linear layers. With BLAS alone, backward passes are not counted."""
    count = ProductCount()
    if not products.faster_products():
        with count:
            yield count
        return

    def counted(multiply):
        return lambda x, *args: count.take(multiply, x, x, *args)

    kernels = {name: counted(getattr(products, name)) for name in ("_onednn_linear", "_blas_linear")}
    with mock.patch.multiple(products, **kernels):
        yield count


def our_kernels(hf):
    """Our matrix kernels for a baseline. A backward pass has the same leave to lay weights out for them."""
    if faster := products.faster_products():
        faster.frozen = {id(weight) for weight in hf.parameters()}
    return faster or nullcontext()


@contextmanager
def ordinary_pages():
    """As in stock PyTorch. Loading a model asks for huge pages for the whole process."""
    disable_huge_pages = partial(ctypes.CDLL(None).prctl, 41) if sys.platform == "linux" else lambda *_: None
    disable_huge_pages(1, 0, 0, 0)
    try:
        yield
    finally:
        disable_huge_pages(0, 0, 0, 0)


def shown(took):
    return f"{took:.2f} s" if took < 1 else f"{took:.1f} s" if took < 100 else f"{took:,.0f} s"


def through_api(row, inputs, rate):
    with counted_products() as count:
        took, result = seconds(row.call, inputs.model)
    cells = {"API": shown(took)}
    if count.flops:
        cells |= {"Floor": shown(count.flops / rate), "Products": f"{count.seconds / took:.0%}"}
    with ordinary_pages():
        others = {"Plain": row.baseline and row.baseline(result), "causal-tracer": row.peer and row.peer()}
    if row.baseline and count.flops:
        hf = row.hf or inputs.stock
        with Heap().retained(), our_kernels(hf), widened(hf):
            others["Same kernels"] = row.baseline(result)
    return cells | {name: f"{shown(other)}, {other / took:.1f}x" for name, other in others.items() if other}


def through_command(row):
    """The whole process, in a new folder."""
    with tempfile.TemporaryDirectory() as folder:
        for arguments in (*row.before, row.command):
            started = time.perf_counter()
            command = [sys.executable, "-m", "trace_remote", *map(str, arguments)]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if "error:" in done.stderr or "Traceback" in done.stderr:
                sys.exit(done.stderr)
        return shown(time.perf_counter() - started)


def remote_model(name):
    os.environ["NDIF_HOST"] = control.HOST
    try:
        return tr.load(name, remote=True)
    except tr.TraceError as error:
        print(f"NDIF is left out: {error}", file=sys.stderr)
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--only", default="", metavar="REGEX", help="of a row's feature and input")
    parser.add_argument("--doors", nargs="+", choices=DOORS, default=DOORS)
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other inputs")
    parser.add_argument("--cells", type=int, default=12, help="how many passes a baseline is timed on")
    parser.add_argument("--layer", type=int, help="the one to edit (default: a quarter of the way up)")
    parser.add_argument("--cache", help="one that has key statistics already (default: an empty one)")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRACE_REMOTE_CACHE"] = args.cache or folder
        inputs = Inputs(args.model, args.seed, args.cells, args.layer, folder)
        remote = remote_model(args.model) if "ndif" in args.doors else None
        with torch.no_grad(), Heap().retained(), our_kernels(inputs.stock):
            rate = max(matrix_rate("cpu", "float32") for _ in range(10))
        print(
            f"{args.model}, {torch.get_num_threads()} threads, {products.matrix_kernels()}: {rate / 1e9:.0f} GFLOP/s\n"
        )
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for feature, size, make in all_rows(inputs):
            if not re.search(args.only, f"{feature} {size}", re.I):
                continue
            row, cells = make(), {"Feature": feature, "Input": size}
            row.warm(inputs.model)
            if row.call and "api" in args.doors:
                cells |= through_api(row, inputs, rate)
            if row.command and "command" in args.doors:
                cells["Command"] = through_command(row)
            if row.remote and remote:
                row.warm(remote)
                cells["NDIF"] = shown(seconds(row.call, remote)[0])
            print(f"| {' | '.join(cells.get(name, '') for name in COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main()
