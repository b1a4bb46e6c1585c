"""Which editing method is best here?    python recipes/editors.py [MODEL] [N] [REQUESTS]"""

import sys

import trace_remote as tr

defaults = ["openai-community/gpt2", "16", "builtin"]
name, count, source = sys.argv[1:] + defaults[len(sys.argv) - 1 :]
model, requests = tr.load(name), tr.read_edits(source)[: int(count)]
results = tr.join_models(
    [
        tr.evaluate(model, requests, generate=False, store="store", method=method)
        for method in ("rome", "memit", "ft", "ft-l")
    ]
)

scores = tr.analysis.edit_scores(results)
print(scores[["S", "S_low", "S_high", "ES", "PS", "NS", "exact", "n_refused"]].to_dataframe().round(1).to_string())
tr.report.edit_score_bars(scores).savefig("store/editors.png")
