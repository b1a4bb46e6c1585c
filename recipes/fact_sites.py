"""Which heads and neurons hold one fact?    python recipes/fact_sites.py [MODEL] [N]"""

import sys

import trace_remote as tr

model = tr.load(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2")
count = int(sys.argv[2]) if len(sys.argv) > 2 else 20

# One fact, against several other subjects. The intervals are then over those subjects.
pool = tr.read_facts("builtin")
fact = tr.known(model, pool, n=1)[0]
pairs = tr.pairs_from_facts(model, fact, pool=pool, each=count)
print(fact.text, f"({len(pairs)} pairs)")

# Corrupting one site in the clean run asks what the fact needs.
for sites, positions in (("heads", "all"), ("neurons", "subject")):
    found = tr.screen(model, pairs, sites=sites, positions=positions, direction="noise", store="store")
    print(f"\nThe strongest {sites}, measured: shares of the logit difference")
    print(tr.analysis.strongest_sites(found, top=5)[["site", "effect", "low", "high"]].round(3).to_string(index=False))

print("\nReport:", tr.report.write(tr.open_store("store").only(pairs), "store/fact-report"))
