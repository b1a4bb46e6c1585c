"""Which module fills the subject's state with its attributes?    python recipes/knockout.py [MODEL] [N]"""

import sys

import trace_remote as tr

model = tr.load(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2")
facts = tr.known(model, tr.read_facts("builtin"), n=int(sys.argv[2]) if len(sys.argv) > 2 else 10)
knockout = tr.knockout(model, facts, store="store")

rates = tr.analysis.objects_rate(knockout, corpus="builtin")
print(rates.to_dataframe()[["objects_rate", "exact_rate", "objects_rate_clean"]].round(1))
tr.report.objects_rate_curves(rates).savefig("store/knockout.png")
