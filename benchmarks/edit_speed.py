"""One ROME edit in float32 on the CPU, against the authors' method on the same prompts, layer and statistics.

    python benchmarks/edit_speed.py counterfact.json    # about 10 minutes on 2 cores with --cold, else 5

Ours is `tr.edit` whole, its checks included. Theirs is the tests' oracle, whose inverse of C is not timed.
"""

import argparse
import os
import tempfile
from contextlib import nullcontext

import torch
import transformers
from common import edit_oracle, seconds
from torch.overrides import TorchFunctionMode

import trace_remote as tr
from trace_remote.editing.texts import prefixes
from trace_remote.engine.allocator import Heap
from trace_remote.engine.changes import product
from trace_remote.engine.kernels import OneDnnProducts, matrix_kernels


def our_products(hf) -> TorchFunctionMode:
    """oneDNN forwards and backwards, with the same leave to lay weights out for it."""
    products = OneDnnProducts()
    products.frozen = {id(weight) for weight in hf.parameters()}
    return products if matrix_kernels() == "onednn" else nullcontext()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests")
    parser.add_argument("--model", default="openai-community/gpt2-medium")
    parser.add_argument("--records", type=int, nargs="+", default=[300, 301, 302])
    parser.add_argument("--layer", type=int, help="default: the sweep's")
    parser.add_argument("--cold", action="store_true", help="start with an empty cache, to time the first edit")
    args = parser.parse_args()
    cache = tempfile.TemporaryDirectory()
    if args.cold:
        os.environ["TRACE_REMOTE_CACHE"] = cache.name
    requests = tr.read_edits(args.requests)
    loading, model = seconds(tr.load, args.model, device_map="cpu")
    editor = tr.Editor(layer=args.layer, strength=None if args.layer is None else 3)
    first, edit = seconds(tr.edit, model, requests[0], editor)
    method, (path,) = editor.on(model), edit.changes
    print(f"First edit, loading included: {loading + first:.0f} s. Layer {method.layer}, strength {method.strength}.\n")

    stock = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    width = edit.changes[path][1].shape[1]
    inverse, level_products = method.statistics.solve(method.site, torch.eye(width)).float(), our_products(stock)
    print("| Request | Ours | Authors' | Ratio | Authors', same kernels | Ratio | Difference |\n" + "|---" * 7 + "|")
    for request in (requests[index] for index in args.records):
        ours, _ = seconds(tr.edit, model, request, editor)
        theirs = edit_oracle.Request(model.tokenizer, request, prefixes(model))
        arguments = (stock, stock.get_submodule(path), theirs, inverse, method.strength, "prompt")
        authors, expected = seconds(edit_oracle.rome, *arguments)
        with Heap().retained(), level_products:
            level, _ = seconds(edit_oracle.rome, *arguments)
        found = product(
            tr.edit(
                model, request, editor, key="prompt", check=False, layer=method.layer, strength=method.strength
            ).changes[path]
        )
        others = " | ".join(f"{other:.0f} s | {other / ours:.1f}x" for other in (authors, level))
        print(
            f"| {request.text} | {ours:.1f} s | {others} | {(found - expected).norm() / expected.norm():.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
