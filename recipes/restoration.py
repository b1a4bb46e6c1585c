"""Where does restoring one state bring the fact back?    python recipes/restoration.py [MODEL] [N]"""

import sys

import trace_remote as tr

model = tr.load(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2")
facts = tr.known(model, tr.read_facts("builtin"), n=int(sys.argv[2]) if len(sys.argv) > 2 else 10)
restoration = tr.restore(model, facts, store="store")

aie = tr.analysis.aie(restoration).sel(model=model.name)
print(aie.aie.sel(role="subject_last").to_pandas().round(3))
print(tr.analysis.gini(aie).to_dataframe()[["gini", "peak_layer"]].round(2))
tr.report.restoration_maps(aie).savefig("store/restoration.png")
