"""The study of Choe et al. 2025 on its 17 models, or on those whose names hold one of the given words.

python recipes/paper.py --facts known_1000.json --corpus wikipedia.jsonl
python recipes/paper.py gpt2-medium Qwen2.5-0.5B --remote
"""

import argparse
import gc
import sys

import trace_remote as tr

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


def study(name):
    # The paper traced without a beginning-of-sequence token.
    model = tr.load(name, bos=False, remote=args.remote, quantize=args.quantize, device_map=args.device_map)
    return tr.study(
        model,
        facts,
        args.n,
        args.store,
        shard=tr.Shard.parse(None),
        progress=lambda *state: print("  {} {}/{}".format(*state)),
    )


results, failed = tr.Store({}), []
for name in names:
    print(name)
    try:
        results |= study(name).results
    except Exception as error:  # one model must not cost the night
        print(f"  skipped: {error}")
        failed.append(name)
    gc.collect()  # frees the model

if results:
    aie = tr.analysis.aie(results["restoration"])
    comparison = tr.analysis.drop_rate(aie, results["severing"]).sel(severed="all_layers")
    comparison["gini"] = tr.analysis.gini(aie).gini.sel(scaling="minmax", module=comparison.module)
    print(comparison.to_dataframe()[["gini", "peak_layer", "drop_rate", "low", "high"]].round(2).to_string())
    print("Report:", tr.report.write(results, f"{args.store}/report", corpus=corpus))
if failed:
    sys.exit(f"{len(failed)} of {len(names)} models failed: {', '.join(failed)}")
