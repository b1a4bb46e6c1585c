"""Test the five claims of Choe et al. 2025 on its 17 models, or on those whose names hold one of the given words.

python recipes/paper.py --facts known_1000 --corpus wikipedia.jsonl
python recipes/paper.py Qwen2.5 --facts known_1000 --positions subject_last --remote
"""

import argparse
import gc
import sys

import pandas as pd

import trace_remote as tr
from trace_remote.analysis.brackets import with_interval
from trace_remote.analysis.intervals import summarise

MODELS = [
    *(f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")),
    "EleutherAI/gpt-j-6b",
    *(f"meta-llama/Llama-{size}" for size in ("3.2-1B", "3.2-3B", "3.1-8B")),
    *(f"Qwen/Qwen2.5-{size}B" for size in ("0.5", "1.5", "3", "7", "14")),
    *(f"deepseek-ai/DeepSeek-R1-Distill-{size}" for size in ("Qwen-1.5B", "Qwen-7B", "Qwen-14B", "Llama-8B")),
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("models", nargs="*", help="parts of the paper's models' names, or other models in full")
parser.add_argument("--facts", default="builtin")
parser.add_argument("--corpus")
parser.add_argument("-n", type=int, default=100)
parser.add_argument("--samples", type=int, default=10, help="with fewer than the paper's 10, each fact has its own")
parser.add_argument("--positions", choices=["all", "subject_last"], default="all")
parser.add_argument("--store", default="store")
parser.add_argument("--remote", action="store_true")
parser.add_argument("--quantize", choices=["nf4", "int8"])
parser.add_argument("--device-map")
args = parser.parse_args()


def matching(word):
    """A whole name stands for itself alone, so that gpt2 is not also gpt2-xl."""
    whole = [model for model in MODELS if word in (model, model.split("/")[1])]
    return whole or [model for model in MODELS if word in model] or [word]


names = list(dict.fromkeys(name for word in args.models for name in matching(word))) or MODELS
facts, corpus = tr.read_facts(args.facts), args.corpus and tr.read_corpus(args.corpus)
noise = tr.Noise(samples=args.samples, shared=args.samples >= 10)
experiments = [tr.Controls(noise), tr.Restoration(args.positions, 10, noise), tr.Severing(noise), tr.Knockout()]


def study(name):
    # The paper traced without a beginning-of-sequence token.
    model = tr.LazyModel(name, bos=False, remote=args.remote, quantize=args.quantize, device_map=args.device_map)
    return tr.study(
        model, facts, args.n, args.store, experiments=experiments, shard=tr.Shard.parse(None), progress=True
    )


def shown(cell, name, scale=100):
    return with_interval(*(scale * cell[column] for column in (name, "low", "high")))


def claims(results):
    """One model's numbers for each claim: first under the paper's protocol, then under our controls."""
    aie = tr.analysis.aie(results["restoration"]).isel(model=0)
    controls = tr.analysis.control_effects(results).isel(model=0)
    layers = int(controls.n_layers)
    rows = {"Facts": int(controls.n_facts), "Total effect": f"{100 * float(controls.total):.1f}"}
    for claim, module in ((1, "mlp"), (2, "attn")):
        early = aie.sel(module=module, role="subject_last", layer=slice(layers // 2 - 1))
        peak = early.isel(layer=int(early.aie.argmax("layer")))
        window = tr.layers_around(int(peak.layer), 10, layers)
        rows[f"{claim} {module}, best early window"] = f"{shown(peak, 'aie')} in {window[0]} to {window[-1]}"
        for stage, pinned in (("first", "nothing"), ("first", "other"), ("first", "rest"), ("later", "other")):
            cell = controls.sel(restored=module, stage=stage, pinned=pinned)
            rows[f"{claim} {module}, {stage}, {pinned} pinned"] = shown(cell, "effect")

    singles = controls.single.sel(pinned="nothing", drop=True)
    ginis = {
        "the paper's": tr.analysis.gini(aie).sel(scaling="minmax"),
        "single layers": tr.analysis.gini(singles).sel(scaling="positive"),
        "single layers from 1": tr.analysis.gini(singles.sel(layer=slice(1, None))).sel(scaling="positive"),
    }
    for name, gini in ginis.items():
        rows[f"3 gini of mlp, attn: {name}"] = ", ".join(
            f"{g:.2f}" for g in gini.gini.sel(module=["mlp", "attn"]).values
        )

    drops = tr.analysis.drop_rate(results).isel(model=0)
    for severed in ("all_layers", "peak_layer"):
        for module in ("mlp", "attn"):
            cell = drops.sel(module=module, severed=severed)
            rows[f"4 drop_rate, {module}, {severed}"] = f"{shown(cell, 'drop_rate', 1)} at {float(cell.peak_layer):.0f}"

    if "knockout" in results:
        rates = results["knockout"].isel(model=0)
        rates = rates[["objects_rate", "objects_rate_clean"]].compute().groupby("subject").mean()
        rows["5 objects rate"] = (
            f"{float(rates.objects_rate_clean.mean()):.1f} of {int(rates.objects_rate_clean.count())}"
        )
        falls = summarise(rates.objects_rate_clean - rates.objects_rate, "fall", "subject")
        for module in ("mlp", "attn"):
            for first in (0, 1):
                rows[f"5 its fall, {module} {first} to {first + 4}"] = shown(
                    falls.sel(module=module, layer=first), "fall", 1
                )
    return rows


def with_rates(results):
    """With the knockout's objects rates in its place, or without it if the facts have no corpus."""
    found = {name: dataset for name, dataset in results.items() if name != "knockout"}
    try:
        return found | {"knockout": tr.analysis.fact_rates(results["knockout"], corpus)}
    except tr.TraceError as error:
        print(f"  claim 5 is left out: {error}")
        return found


results, table, failed = tr.Store({}), {}, []
for name in names:
    print(name)
    try:
        done = study(name)
        results |= done.results
        table[name.split("/")[-1]] = claims(with_rates(done.results))
    except Exception as error:  # one model must not cost the night
        print(f"  skipped: {error}")
        failed.append(name)
    gc.collect()  # frees the model

if results:
    print(pd.DataFrame(table).to_string())
    page = tr.report.write(results, f"{args.store}/report", corpus=corpus)
    print(*page.sentences, f"Report: {page}", sep="\n")
if failed:
    sys.exit(f"{len(failed)} of {len(names)} models failed: {', '.join(failed)}")
