"""What the checks of the default edit refuse and cost, on CounterFact's records from `--first` on.

python benchmarks/checks.py [MODEL] [-n 100] [--first 0] [--layer L --strength S]

Each record is edited in once. The edit's bare time is that of its first try, less the guarding of look-alikes, which is
what `check=False` would compute. All the rest is charged to the checks: probes, guards, repairs and retries.
Every line gives the totals so far. The scores are of the edits that pass, on the neighbours that were no probes.
"""

import argparse
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

import trace_remote as tr
from trace_remote.editing import attempt, harm, retries
from trace_remote.editing.methods import value_editing

COUNTERFACT = Path(__file__).parents[2] / "shared" / "data" / "counterfact.json"
PARTS = {
    "whole": [(tr, "edit")],
    "checked": [(retries, "_harmless"), (harm.Prober, "__init__")],
    "tries": [(attempt.Attempt, "propose")],
    "guards": [(value_editing, "guarded"), (value_editing, "sparing")],
}


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def timed_edit(model, request, options):
    """The edit or its refusal; the number of tries; and its bare time and that of its checks, by both clocks."""
    spent = {part: [] for part in PARTS}

    def timed(part, function):
        def call(*args, **kwargs):
            started, is_first_try = clocks(), not spent["tries"]
            try:
                return function(*args, **kwargs)
            finally:
                if part != "guards" or is_first_try:
                    spent[part].append(clocks() - started)

        return call

    with ExitStack() as stack:
        for part, places in PARTS.items():
            for owner, name in places:
                stack.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        try:
            edit = tr.edit(model, request, **options)
        except tr.RefusedEditError as refusal:
            edit = refusal
    checks = sum(spent["checked"]) - spent["tries"][0] + sum(spent["guards"])
    return edit, len(spent["tries"]), np.array([spent["whole"][0] - checks, checks])


def main(model, requests, options):
    tr.edit(model, requests[0], check=False, **options)  # fills the cache, and lays out the weights for gradients
    counts, times, scores = Counter(), np.zeros((2, 2)), []
    for done, request in enumerate(requests, 1):
        edit, tries, took = timed_edit(model, request, options)
        times += took
        if isinstance(edit, tr.RefusedEditError):
            counts["refused"] += 1
            print(edit)
        else:
            counts.update(retried=int(tries > 1), repaired=int(edit.requests[0]["repairs"] > 0))
            unseen = replace(request, neighbours=request.neighbours[harm.MOST_NEIGHBOURS :])
            results = tr.evaluate(model, unseen, generate=False, edit=edit)
            scores.append(tr.analysis.edit_scores(results)[["ES", "PS", "NS"]].to_dataarray().values)
        (wall, cpu), (wall_share, cpu_share) = times.sum(0) / done, times[1] / times[0]
        means = zip(("ES", "PS", "NS"), np.nanmean(scores, 0) if scores else (), strict=False)
        print(
            f"{done} records: {counts['refused']} refused, {counts['retried']} passed on a retry, "
            f"{counts['repaired']} repaired. An edit takes {wall:.1f} s ({cpu:.1f} s of CPU); the checks add "
            f"{wall_share:.1%} ({cpu_share:.1%} of CPU; {took[1, 1] / took[0, 1]:.0%} to this one).",
            ", ".join(f"{name} {before:.1f} to {after:.1f}" for name, (before, after) in means),
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2-medium")
    parser.add_argument("-n", type=int, default=100)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--layer", type=int, help="with --strength, this skips the sweep")
    parser.add_argument("--strength", type=float)
    args = parser.parse_args()
    chosen = tr.read_edits(COUNTERFACT)[args.first :][: args.n]
    main(tr.load(args.model), chosen, {"layer": args.layer, "strength": args.strength})
