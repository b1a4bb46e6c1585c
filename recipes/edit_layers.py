"""Does editing work best where tracing peaks?    python recipes/edit_layers.py [MODEL] [N] [REQUESTS]"""

import sys

import xarray as xr
from matplotlib.figure import Figure

import trace_remote as tr

defaults = ["openai-community/gpt2", "8", "builtin"]
name, count, source = sys.argv[1:] + defaults[len(sys.argv) - 1 :]
model, requests = tr.load(name), tr.read_edits(source)[: int(count)]
true_facts = [tr.Fact(each.prompt, each.subject, each.old, subject_at=each.subject_at) for each in requests]
restoration = tr.restore(model, true_facts, positions="subject_last", window=max(1, model.layers // 5))
aie = 100 * tr.analysis.aie(restoration).aie.sel(role="subject_last").squeeze("model")

layers = xr.DataArray(range(0, model.layers - 1, max(1, model.layers // 6)), dims="layer")
figure = Figure(figsize=(8, 5), layout="constrained")
quality, trace = figure.subplots(2, sharex=True)
for module, colour in (("mlp", "#0072b2"), ("attn", "#d55e00")):
    methods = [tr.Rome(module=module, layer=layer, clamp=4) for layer in layers.values]
    results = [
        tr.evaluate(model, requests, generate=False, store="store", method=rome, check=False) for rome in methods
    ]
    scores = xr.concat([tr.analysis.edit_scores(result).isel(model=-1, drop=True) for result in results], layers)
    table = scores[["S", "ES", "PS", "NS"]].assign(AIE=aie.sel(module=module, drop=True)).reset_coords(drop=True)
    print(module, table.to_pandas().round(1), sep="\n")
    quality.plot(layers, scores.S, "o-", color=colour, label=module)
    quality.fill_between(layers, scores.S_low, scores.S_high, color=colour, alpha=0.15, linewidth=0)
    trace.plot(aie.layer, aie.sel(module=module), color=colour)
quality.set(ylabel="S of a ROME edit there", title=f"{model.name}, {len(requests)} requests")
quality.legend(frameon=False)
trace.set(xlabel="Layer", ylabel="AIE at the last subject token")
figure.savefig("store/edit-layers.png")
