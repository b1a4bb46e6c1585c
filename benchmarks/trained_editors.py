"""Train MEND and KnowledgeEditor, and score them on CounterFact records that they never saw.

python benchmarks/trained_editors.py [MODEL] [-n 100] [--steps 150 | --minutes 20] [--data counterfact own] [--check]

Every eighth record is for the test. The others are for training and validation, but for those that share a subject with
a test record. `--steps 0` scores the untrained editors. The store keeps the editors and the scores, so a stopped run
goes on, and a larger -n adds records.
"""

import argparse
import logging
from pathlib import Path

import trace_remote as tr

COUNTERFACT = Path(__file__).parents[2] / "shared" / "data" / "counterfact.json"
SCORES = ["ES", "ES_low", "ES_high", "PS", "NS", "S", "exact", "n_refused"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("-n", type=int, default=100)
    parser.add_argument("--methods", nargs="+", default=["mend", "ke"])
    parser.add_argument("--data", nargs="+", choices=["counterfact", "own"], default=["counterfact"])
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, nargs="+", default=[150, 0])
    length.add_argument("--minutes", type=float, nargs="+")
    parser.add_argument("--check", action="store_true", help="with repairs and refusals, and not the first try")
    parser.add_argument("--store", type=Path, default=Path("store/trained-editors"))
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trace_remote").setLevel(logging.INFO)

    records, model = tr.read_edits(COUNTERFACT), tr.load(args.model)
    tested = {record.subject for record in records[::8]}
    requests = {"counterfact": [record for record in records if record.subject not in tested], "own": None}
    unit = "minutes" if args.minutes else "steps"
    for amount in getattr(args, unit):
        for data in args.data:
            for method in args.methods:
                file = args.store / f"{args.model.replace('/', '-')}-{method}-{data}-{amount}-{unit}.safetensors"
                if not file.exists():
                    tr.train_editor(model, method, requests=requests[data], **{unit: amount}).save(file)
                editor = tr.load_editor(file)
                results = tr.evaluate(
                    model, records[::8][: args.n], generate=False, store=args.store, method=editor, check=args.check
                )
                cost = editor.training
                print(f"{method} on {data}: {cost['steps']} steps, {cost['cpu_seconds'] / 60:.1f} core-minutes")
                print(tr.analysis.edit_scores(results)[SCORES].to_dataframe().round(1).to_string(), flush=True)


if __name__ == "__main__":
    main()
