"""Batches in sequence on CounterFact, scored at the end.

python benchmarks/many_edits.py [MODEL] [-n 1000] [--batch 100] [--method alphaedit] [--last] [--set NAME=VALUE ...]

The goals for the default run: ES 98, PS 90, NS at most 5 below the unedited model's, and ES 95 in the first batch.
Options are tuned on the file's last records (--last), so that the first 1,000 stay a fair test. The edit, the scores
and the curves are kept in --store, and a run that is stopped goes on.
"""

import argparse
import ast
import time
from pathlib import Path

import trace_remote as tr
from trace_remote.ids import content_id

COUNTERFACT = Path(__file__).parents[2] / "shared" / "data" / "counterfact.json"


def main(model, requests, editor, batch, store):
    file = store / f"{content_id([model.name, editor.label, batch, [request.id for request in requests]])}.safetensors"
    if not file.exists():
        tr.edit(model, requests, method=editor, batch=batch, progress=True).save(file)
    edit = tr.load_edit(file)
    tr.report.sequence_curves(edit).savefig(file.with_suffix(".png"))
    results = tr.evaluate(model, requests, edit=edit, generate=False, plus=False, store=store, progress=True)
    first = tr.analysis.edit_scores(results.isel(prompt=slice(batch)))
    print({name: value for name, value in edit.history[0].items() if name not in ("requests", "watched", "curve")})
    for row in [*tr.report.sequence_rows(edit), *zip(*tr.report.edit_score_rows(results), strict=True)]:
        print(*row, sep=" | ")
    print(f"ES of the first batch: {float(first.ES[-1]):.1f}. {time.process_time() / 60:.1f} core-minutes; see {file}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2-medium")
    parser.add_argument("-n", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=100)
    parser.add_argument("--method", default="alphaedit")
    parser.add_argument("--last", action="store_true", help="take the records from the end of the file")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="options, such as layer=6")
    parser.add_argument("--store", type=Path, default=Path("store/many-edits"))
    args = parser.parse_args()
    options = {name: ast.literal_eval(value) for name, value in (pair.split("=") for pair in args.set)}
    records = tr.without_conflicts(tr.read_edits(COUNTERFACT), skip=True)
    chosen = records[-args.n :] if args.last else records[: args.n]
    main(tr.load(args.model), chosen, tr.Editor(args.method).with_options(options), args.batch, args.store)
