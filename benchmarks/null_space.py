"""How AlphaEdit's options were chosen: on gpt2 and the last records of CounterFact, with statistics from Wikipedia.

python benchmarks/null_space.py keys [-n 300]      how much of a shift reaches a paraphrase, and how much a neighbour
python benchmarks/null_space.py scores [-n 60]     ES, PS and NS of several solves, which share their optimised values

Both edit all the requests at once, which in one layer equals a run of batches. Neither checks or repairs an edit.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import trace_remote as tr
from trace_remote.editing.goals import read_goals
from trace_remote.editing.scoring import score_requests
from trace_remote.engine.editing.keys import read_site

DATA = Path(__file__).parents[2] / "shared" / "data"
SHARED = {"layer": 2, "clamp": 0.75, "steps": 10}
MEMIT = tr.Memit(guard_from=0, guard_full=1, **SHARED)


def keys(context, requests):
    model, site = context.model, MEMIT.site

    def read(texts):
        return model.compute(read_site, [[ids] for ids in texts], site)["key"].double()

    own = read_goals(model, MEMIT._quick_goals(context, requests), site)["key"].double()
    reworded = read(model.tokens.plain("".join(one.paraphrases[0].rpartition(one.subject)[:2])) for one in requests)
    neighbours = [model.tokens.plain(prompt) for request in requests for prompt, _ in request.neighbours[:2]]
    others = read(ids[:end] for ids in neighbours for end in range(2, len(ids) + 1))
    shares = (0.3, 0.5, 0.7, 0.85, 0.95)
    for method in [MEMIT, *(tr.AlphaEdit(null_share=share, **SHARED) for share in shares)]:
        inverse, weight = method._resistance(context, site, len(requests))
        readers = torch.linalg.solve(own @ inverse(own).T + weight * torch.eye(len(own)), inverse(own))
        reach, leak = (reworded * readers).sum(1).mean(), (others @ readers.T).square().sum(1).mean().sqrt()
        print(f"{tr.Editor(method).label}: reach {reach:.2f}, leak {leak:.3f}, ratio {leak / reach:.2f}", flush=True)


def scores(context, requests):
    model = context.model
    asked = [replace(one, paraphrases=one.paraphrases[:1], neighbours=one.neighbours[:3]) for one in requests]
    for method in [None, *(tr.AlphaEdit(caution=caution, **SHARED) for caution in (3, 1, 0.3)), MEMIT]:
        with model.changed(method.propose(context, requests) if method else {}):
            records = score_requests(model, asked)
        es, ps, ns = (
            100 * np.mean([sign * np.diff(record[f"nll_{prompts}"]) > 0 for record in records])
            for prompts, sign in (("rewrite", 1), ("paraphrase", 1), ("neighbour", -1))
        )
        exact = 100 * np.mean([record["exact_rewrite"] for record in records])
        label = f"{method.name} caution={method.caution}" if method else "unedited"
        print(f"{label}: ES {es:.1f}, PS {ps:.1f}, NS {ns:.1f}, exact {exact:.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["keys", "scores"])
    parser.add_argument("-n", type=int)
    args = parser.parse_args()
    part, count = {"keys": (keys, 300), "scores": (scores, 60)}[args.part]
    editor = tr.Editor(MEMIT, corpus=DATA / "wikipedia_general.jsonl")
    chosen = tr.without_conflicts(tr.read_edits(DATA / "counterfact.json")[-(args.n or count) :], skip=True)
    part(editor.on(tr.load("openai-community/gpt2")), chosen)
