"""Time patching between pairs beside TransformerLens, in one run, in float32 on the CPU; and test the screen.

    pip install --no-deps --target DIR transformer-lens einops jaxtyping fancy-einsum wadler-lindig typeguard \\
        beartype better-abc transformers-stream-generator
    PYTHONPATH=DIR python benchmarks/pairs.py                  # about 12 minutes on 2 cores
    python benchmarks/pairs.py --only screen memory            # these need no TransformerLens

docs/benchmarks.md explains the rows.
"""

import argparse
import itertools
import os
import random
import resource
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import seconds
from run import ordinary_pages, our_kernels, shown

import trace_remote as tr
from trace_remote.backends.local.cpu.allocator import Heap
from trace_remote.backends.local.cpu.products import matrix_kernels

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from circuit import NAMES, indirect_object_pair

GPT2, LLAMA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
KNOWN_1000 = Path(__file__).parents[2] / "shared" / "data" / "known_1000.json"
TENTH = "When {0} and {1} went to the market, {2} handed a basket to"
FIRST = "{2} went to the market with {0} and {1} and handed a basket to"
HOOKS = {"hidden": "resid_post", "attn": "attn_out", "mlp": "mlp_out"}
HOOKS |= {"output": "z", "query": "q", "key": "k", "value": "v"}
MOVERS = [(9, 6), (9, 9), (10, 0)]


def name_pairs(model, template, count, seed):
    """Of 14 tokens. The two prompts differ in the name {2}."""
    names = [name for name in NAMES if len(model.tokens.plain(name)) == len(model.tokens.plain(f" {name}")) == 1]
    drawn = random.Random(seed).sample(list(itertools.permutations(names, 2)), count)
    pairs = [tr.Pair(template.format(a, b, a), template.format(a, b, b), b, a) for a, b in drawn]
    assert {len(model.tokens.plain(pair.clean)) for pair in pairs} == {14}
    return pairs


class Lens:
    """TransformerLens, with all the pairs in one batch. Each cell takes it the same passes, so a sample is timed."""

    def __init__(self, name, model, pairs):
        self.bridge = bridge(name)
        self.clean, self.corrupted = (
            torch.tensor([model.tokens.plain(getattr(pair, run)) for pair in pairs]) for run in ("clean", "corrupted")
        )
        self.scored = torch.tensor([model.tokens.plain(f" {pair.answer} {pair.foil}") for pair in pairs])
        wanted = tuple(f"hook_{name}" for name in HOOKS.values())
        self.caches = [
            self.bridge.run_with_cache(ids, names_filter=lambda name: name.endswith(wanted))[1]
            for ids in (self.clean, self.corrupted)
        ]

    def metric(self, logits):
        return -logits[:, -1].gather(1, self.scored).diff().mean()

    def site(self, name, layer, index):
        from transformer_lens import patching

        is_head = name not in ("hidden", "attn", "mlp")
        setter = patching.layer_head_vector_patch_setter if is_head else patching.layer_pos_patch_setter
        if name in ("key", "value"):
            index //= self.bridge.cfg.n_heads // (self.bridge.cfg.n_key_value_heads or self.bridge.cfg.n_heads)
        cell = pd.DataFrame([(layer, index)], columns=["layer", "head" if is_head else "pos"])
        arguments = self.bridge, self.corrupted, self.caches[0], self.metric, setter, HOOKS[name]
        return float(patching.generic_activation_patch(*arguments, index_df=cell))

    def path(self, receivers, layer, head):
        """Wang et al.'s passes, with its hooks. It has no function of its own for paths that lead through MLPs."""
        noted = {}

        def freeze(z, hook, own):
            z[:] = self.caches[0]["z", own]
            if own == layer:
                z[:, :, head] = self.caches[1]["z", own][:, :, head]

        def receive(q, hook, own, index):
            q[:, :, index] = noted.setdefault((own, index), q[:, :, index].clone())

        frozen = [(f"blocks.{own}.attn.hook_z", partial(freeze, own=own)) for own in range(self.bridge.cfg.n_layers)]
        queries = [(f"blocks.{own}.attn.hook_q", partial(receive, own=own, index=index)) for own, index in receivers]
        logits = self.bridge.run_with_hooks(self.clean, fwd_hooks=frozen + queries)
        return float(self.metric(self.bridge.run_with_hooks(self.clean, fwd_hooks=queries) if receivers else logits))


@cache
def bridge(name):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32).eval()


@cache
def loaded(name):
    model = tr.load(name)
    tr.patch_pairs(model, name_pairs(model, TENTH, 1, 0), sites="heads", parts="query", heads=["0.0"])
    return model


def side_by_side(name, template, count, call, args):
    """Our seconds; and those of TransformerLens, as it is and with our kernels."""
    model = loaded(name)
    pairs = name_pairs(model, template, count, args.seed)
    took, results = seconds(call, model, pairs)
    variable = next(name for name in results if name.endswith("_patched"))
    found = results[variable].sel(score="logit_difference").isel(model=0).mean("prompt", skipna=False)
    cells = found.transpose(..., "layer", "position" if "position" in found.dims else "head").to_series().dropna()
    passes = len(cells)
    if "part" in found.dims:  # it patches a shared key or value once
        shared = cells.index.get_level_values("part").isin(["key", "value"]).sum()
        passes -= shared - shared // results.attrs["heads_per_key"]
    sample = cells.sample(min(len(cells), max(2, args.cells * 8 // count)), random_state=args.seed)
    with torch.no_grad():
        lens = Lens(name, model, pairs)
        measure = partial(lens.path, call.keywords.get("to", ())) if "path" in variable else lens.site

        def theirs():
            measure(*sample.index[0])
            spent, values = seconds(lambda: [measure(*cell) for cell in sample.index])
            np.testing.assert_allclose(values, sample.values, atol=1e-3)
            return spent * passes / len(sample)

        with ordinary_pages():
            plain = theirs()
        with Heap().retained(), our_kernels(lens.bridge):
            return took, plain, theirs()


def speed(args):
    blocks, heads = partial(tr.patch_pairs), partial(tr.patch_pairs, sites="heads")
    inputs = partial(tr.patch_pairs, sites="heads", parts=["query", "key", "value"])
    rows = [
        ("Blocks", GPT2, TENTH, 8, blocks),
        ("Heads", GPT2, TENTH, 8, heads),
        ("Queries, keys and values", GPT2, TENTH, 8, inputs),
        ("Paths to the logits", GPT2, TENTH, 8, partial(tr.patch_paths)),
        ("Paths to three heads' queries", GPT2, TENTH, 8, partial(tr.patch_paths, to=MOVERS, part="query")),
    ]
    for other in ((GPT2, FIRST, 8), (GPT2, TENTH, 100), (LLAMA, TENTH, 8)):
        rows += [("Blocks", *other, blocks), ("Heads", *other, heads)]
    print(f"{torch.get_num_threads()} threads, {matrix_kernels()}")
    print("| Sites | Model | Pairs | Differ at | Ours | TransformerLens | Same kernels |")
    for label, name, template, count, call in rows[args.first : args.stop]:
        took, *others = side_by_side(name, template, count, call, args)
        ratios = " | ".join(f"{shown(other)}, {other / took:.1f}x" for other in others)
        place = "tenth" if template is TENTH else "first"
        print(f"| {label} | {name} | {count} | {place} | {shown(took)} | {ratios} |", flush=True)


def screen(args):
    model = loaded(GPT2)
    tasks = {
        "The giver's name is swapped": name_pairs(model, TENTH, 8, args.seed),
        "Three other names": [indirect_object_pair(1000 + 16 * args.seed + number) for number in range(8)],
    }
    if KNOWN_1000.exists():
        pool = tr.read_facts(KNOWN_1000)
        tasks["Facts with swapped subjects"] = tr.pairs_from_facts(model, tr.known(model, pool, n=20), pool=pool)[:12]
    tr.screen(model, tasks["Three other names"][0], top=1)
    print("| Task | Direction | Of the 10 strongest | Missed | Sweep | Screen | Share |")
    for (task, pairs), direction in itertools.product(tasks.items(), ("denoise", "noise")):
        sweep, exact = seconds(tr.patch_pairs, model, pairs, sites="heads", direction=direction)
        took, found = seconds(tr.screen, model, pairs, direction=direction)
        best = tr.analysis.strongest_sites(exact).site
        missed = best[~best.isin(tr.analysis.strongest_sites(found, top=100).site)].tolist()
        cells = task, direction, 10 - len(missed), ", ".join(missed), shown(sweep), shown(took), f"{took / sweep:.2f}"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def memory(args):
    """The whole command, with its libraries and its report."""
    model = loaded(GPT2)
    weights = sum(parameter.nbytes for parameter in model.hf.parameters())
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            [pair.clean, pair.corrupted, pair.answer, pair.foil] for pair in name_pairs(model, TENTH, 24, args.seed)
        ]
        pd.DataFrame(rows, columns=["clean", "corrupted", "answer", "foil"]).to_csv(Path(folder, "pairs.csv"))
        command = [
            sys.executable,
            "-m",
            "trace_remote",
            "pairs",
            GPT2,
            "--pairs",
            "pairs.csv",
            "--sites",
            "blocks",
            "heads",
        ]
        took, _ = seconds(subprocess.run, command, cwd=folder, check=True, capture_output=True)
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"24 pairs by command: {shown(took)}; a peak of {peak / 1e9:.2f} GB, {weights / 1e9:.2f} of it weights")


def main():
    parts = {"memory": memory, "speed": speed, "screen": screen}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seed", type=int, default=1, help="another seed gives other names")
    parser.add_argument("--cells", type=int, default=10, help="how many cells of 8 pairs TransformerLens is timed on")
    parser.add_argument("--first", type=int, default=0, help="the first row of the speed table to run")
    parser.add_argument("--stop", type=int, help="the first row not to run")
    args = parser.parse_args()
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TQDM_DISABLE": "1"}
    # Memory comes first, since a child's peak starts at its parent's size.
    for name in filter(args.only.__contains__, parts):
        parts[name](args)


if __name__ == "__main__":
    main()
