"""What an edit's checks refuse and cost, on CounterFact's records from `--first` on.

python benchmarks/checks.py [MODEL] [-n 100]    refusals, and the scores of the edits that pass
python benchmarks/checks.py --time -n 10        each edit's time with the checks and without them
"""

import argparse
from dataclasses import replace
from pathlib import Path

import xarray as xr
from common import seconds

import trace_remote as tr
from trace_remote.editing.harm import MOST_NEIGHBOURS

COUNTERFACT = Path(__file__).parents[2] / "shared" / "data" / "counterfact.json"
OPTIONS = {"all checks": {}, "no probes": {"probe": False}, "no checks": {"check": False}}


def edit_or_refusal(model, request, **options):
    try:
        return tr.edit(model, request, **options)
    except tr.TraceError as error:
        return error


def refusals(model, requests):
    scored, gentler = [], 0
    for number, request in enumerate(requests):
        edit = edit_or_refusal(model, request)
        if isinstance(edit, tr.TraceError):
            print(number, edit, flush=True)
            continue
        (made,) = edit.requests
        gentler += made["strength"] < tr.Editor().on(model).strength
        print(number, request.text, made["strength"], sum(probe["spread"] for probe in made["probes"]), flush=True)
        unseen = replace(request, neighbours=request.neighbours[MOST_NEIGHBOURS:])
        results = tr.evaluate(model, unseen, generate=False, edit=edit)
        scored.append(results.assign_coords(model=["unedited", "edited"]))
    print(f"{len(requests) - len(scored)} of {len(requests)} refused; {gentler} passed at a lower strength")
    results = xr.concat(scored, "prompt", data_vars="minimal", coords="minimal", compat="override", join="outer")
    print(tr.analysis.edit_scores(results)[["ES", "PS", "PS_low", "PS_high", "NS"]].to_dataframe().round(1).to_string())


def times(model, requests):
    edit_or_refusal(model, requests[-1], check=False)  # lays the weights out for the backward pass
    totals = dict.fromkeys(OPTIONS, 0.0)
    for request in requests:
        for name, options in OPTIONS.items():
            totals[name] += seconds(edit_or_refusal, model, request, **options)[0]
        print(", ".join(f"{name}: {took:.1f} s" for name, took in totals.items()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2-medium")
    parser.add_argument("-n", type=int, default=100)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--time", action="store_true")
    args = parser.parse_args()
    (times if args.time else refusals)(tr.load(args.model), tr.read_edits(COUNTERFACT)[args.first :][: args.n])
