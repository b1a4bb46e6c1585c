"""How far `check`'s estimate of a study, and a progress bar's time left, are from the time that they really take.

python benchmarks/estimates.py distilbert/distilgpt2 openai-community/gpt2 -n 10

Each ratio is the estimate over the truth. On a busy machine, use one thread and --cpu-time.
"""

import argparse
import json
import tempfile
import time

import trace_remote as tr
from trace_remote.progress import Pace

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("models", nargs="+")
parser.add_argument("-n", type=int, default=10)
parser.add_argument("--dtype")
parser.add_argument("--quantize")
parser.add_argument("--cpu-time", action="store_true", help="have every clock count this process's CPU time")
args = parser.parse_args()
if args.cpu_time:
    time.perf_counter = time.monotonic = time.process_time


def like_the_estimate(model):
    """Facts of ten tokens that open with a subject of three. Whether the model knows them costs nothing."""
    ending = " was first described in a book by"
    subjects = dict.fromkeys(fact.subject for fact in tr.read_facts("builtin"))
    length = 3 - len(model.tokens.leading)
    facts = [tr.Fact("{}" + ending, name, "John") for name in subjects if len(model.tokens.plain(name)) == length]
    assert all(len(model.tokens.encode(fact.text, len(fact.prompt)).prompt) == 10 for fact in facts)
    return facts


class Watch:
    """For each step: when it began, and at each update the time and the time left that a bar would show."""

    def __init__(self):
        self.paces, self.shown = {}, {}

    def __call__(self, name, done, total):
        pace = self.paces.setdefault(name, Pace(done))
        pace.update(done)
        self.shown.setdefault(name, []).append((pace.elapsed, pace.left(total)))

    def ratios(self):
        return {
            name: [round(left / (shown[-1][0] - at), 2) for at, left in shown if left]
            for name, shown in self.shown.items()
            if name != "selection"
        }


for name in args.models:
    options = {"dtype": args.dtype, "quantize": args.quantize}
    estimate = tr.check(name, n=args.n, **options).seconds
    model, watch = tr.load(name, **options), Watch()
    facts = like_the_estimate(model)[: args.n]
    with tempfile.TemporaryDirectory() as store:
        started = time.perf_counter()
        tr.study(model, facts, args.n, store, keep_unknown=True, progress=watch)
        took = time.perf_counter() - started
    steps = {step: round(shown[-1][0], 1) for step, shown in watch.shown.items()}
    found = {
        "model": name,
        "estimate": round(estimate, 1),
        "seconds": round(took, 1),
        "ratio": round(estimate / took, 2),
    }
    print(json.dumps(found | {"steps": steps, "time left": watch.ratios()}), flush=True)
