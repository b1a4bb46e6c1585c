"""gpt2-medium's scores beside the published rows, on the first records of the files in ../shared/data.

python benchmarks/published_scores.py {zsre,counterfact,ft-l} [-n N] [--store DIR]

`zsre` and `counterfact` score the unedited model, and `ft-l` scores FT+L with its published settings. Results are
stored as they come, so a run that is stopped goes on, and so does one with a larger -n.
"""

import argparse
import time
from pathlib import Path

import trace_remote as tr

DATA = Path(__file__).parents[2] / "shared" / "data"
FT_L = tr.Editor(tr.BoundedFineTuning(layer=0, rate=5e-4, bound=2e-3, steps=25), check=False)
# From Meng et al. (2022), and NS+ from Hoelscher-Obermaier et al. (2023).
PUBLISHED = {
    "zsre": {"accuracy": 18.8, "accuracy_paraphrase": 18.1, "accuracy_neighbour": 21.3},
    "counterfact": {"S": 33.4, "ES": 25.0, "PS": 27.4, "NS": 74.9, "NS_plus": 45.7},
    "ft-l": {"S": 68.0, "ES": 100.0, "PS": 68.5, "NS": 51.3},
}


def main(row, count, store):
    requests = tr.read_edits(DATA / ("zsre.json" if row == "zsre" else "counterfact.json"))[:count]
    requests = tr.zsre_as_in_rome(requests) if row == "zsre" else requests
    options = {"generate": False, "plus": row == "counterfact", "method": FT_L if row == "ft-l" else None}
    results = tr.evaluate(tr.load("openai-community/gpt2-medium"), requests, store=store, progress=True, **options)
    scores = tr.analysis.edit_scores(results).isel(model=-1)
    print(f"{scores.model.item()}, {int(scores.n_requests)} records, {time.process_time() / 60:.1f} core-minutes")
    for name, published in PUBLISHED[row].items():
        ours, low, high = (float(scores[f"{name}{end}"]) for end in ("", "_low", "_high"))
        print(f"{name:<20} {ours:5.1f} [{low:.1f}, {high:.1f}]   published {published:5.1f}   {ours - published:+.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("row", choices=PUBLISHED)
    parser.add_argument("-n", type=int, help="how many records (default: 1,000, and 200 for ft-l)")
    parser.add_argument("--store", default="store/published-scores")
    args = parser.parse_args()
    main(args.row, args.n or (200 if args.row == "ft-l" else 1000), args.store)
