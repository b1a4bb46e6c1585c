"""Which module does the subject's state need?    python recipes/severing.py [MODEL] [N]"""

import sys

import trace_remote as tr

model = tr.load(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2")
facts = tr.known(model, tr.read_facts("builtin"), n=int(sys.argv[2]) if len(sys.argv) > 2 else 10)
severing = tr.sever(model, facts, store="store")
restoration = tr.restore(model, facts, positions="subject_last")  # for each module's peak layer

print(tr.analysis.drop_rate(restoration, severing).to_dataframe()[["drop_rate", "low", "high", "peak_layer"]].round(1))
tr.report.severing_bars(tr.analysis.severed_aie(severing)).savefig("store/severing.png")
