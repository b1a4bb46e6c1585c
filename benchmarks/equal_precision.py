"""The time to an AIE as precise as the usual protocol's (100 facts, 10 samples), beside the ROME authors' method.

python benchmarks/equal_precision.py openai-community/gpt2-medium --positions subject_last

The usual protocol takes hours, so its margin is worked out from two runs of one sample each on its facts: what they
share is the variance between facts, and the rest is the noise's, of which 10 samples leave a tenth. Its time, and that
of the authors' method, are measured on some of the facts and scaled up by the work in all of them. The study that is
timed has noise draws of its own. With --whole, the usual protocol is really run.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from common import MODULES, oracle_fact, seconds

import trace_remote as tr
from trace_remote.backends.jobs import work
from trace_remote.experiments.measurement import encode

KNOWN_1000 = Path(__file__).parents[2] / "shared" / "data" / "known_1000.json"
FACTS, SAMPLES, WINDOW = 100, 10, 10
ROLES = ["subject_first", "subject_last", "last"]


def restoration(samples, seed=1):
    return tr.Restoration(args.positions, WINDOW, tr.Noise(samples=samples, seed=seed))


def margins(results):
    """Of each cell, in points."""
    aie = tr.analysis.aie(results).sel(role=ROLES)
    return 50 * (aie.high - aie.low)


def usual_margins(model, facts):
    runs = [tr.run(model, restoration(1, seed), facts, store=args.store) for seed in (1, 2)]
    first, second = (tr.analysis.role_effects(run).sel(role=ROLES) for run in runs)
    whole, noise = (first.var("prompt") + second.var("prompt")) / 2, (first - second).var("prompt") / 2
    print(f"The noise has {float(noise.sum() / whole.sum()):.0%} of one sample's variance.")
    return (margins(runs[0]) + margins(runs[1])) / 2 * np.sqrt((1 - (1 - 1 / SAMPLES) * noise / whole).clip(min=0))


def usual_seconds(model, facts):
    experiment, some = restoration(SAMPLES), facts[:: len(facts) // args.timed]
    prepared = experiment.prepare(model, "")
    works = {fact: work(experiment.plan(model, fact, encode(model, fact), prepared), model.layers) for fact in facts}
    return seconds(tr.run, model, experiment, some)[0] * sum(works.values()) / sum(works[fact] for fact in some)


def authors_seconds(model, facts):
    """One pass for each cell, in stock PyTorch. It is timed on one random cell of each of some facts."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    chance, noise, times = np.random.default_rng(0), tr.Noise(tr.Noise().level(model)), []
    for fact in [facts[0], *facts[:: len(facts) // args.cells]]:
        truth = oracle_fact(stock, model.tokenizer, fact, noise)
        cell = chance.choice(MODULES), truth.span[1] - 1, chance.integers(model.layers)
        positions = len(truth.prompt) if args.positions == "all" else 1
        times.append(seconds(truth.restored, *cell, WINDOW)[0] * len(MODULES) * positions * model.layers)
    return np.mean(times[1:]) * len(facts)


def main():
    model, candidates = tr.load(args.model, device_map="cpu"), tr.read_facts(args.facts)
    facts = tr.known(model, candidates, FACTS, store=args.store)
    if args.whole:
        usual_time, usual = seconds(tr.run, model, restoration(SAMPLES), facts)
        usual = margins(usual)
    else:
        usual = usual_margins(model, facts)
    print(f"The usual protocol: the widest interval is ±{usual.max():.2f}, the mean ±{usual.mean():.2f}", flush=True)
    if args.prepare:
        return
    with tempfile.TemporaryDirectory() as store:
        options = {"experiments": [restoration(SAMPLES, seed=3)], "precision": float(usual.max())}
        took, done = seconds(tr.study, model, candidates, store=store, **options)
        ours = margins(done.results["restoration"])
        print(f"The study: {len(done.facts)} facts, {done.results['restoration'].samples} sample each, {took:.0f} s")
    print(f"  the widest interval is ±{ours.max():.2f}, the mean ±{ours.mean():.2f}", flush=True)
    usual_time, authors = usual_time if args.whole else usual_seconds(model, facts), authors_seconds(model, facts)
    print(f"The usual protocol: {usual_time:.0f} s; the authors' method: {authors:.0f} s")
    print(f"Like for like: {authors / usual_time:.1f}x. To equal precision: {authors / took:.1f}x")
    print(f"The study takes {took / usual_time:.2f} of the usual protocol's time, with its choice of facts")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--facts", default=KNOWN_1000)
    parser.add_argument("--positions", choices=["all", "subject_last"], default="all")
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--store", help="keeps the two runs that give the usual protocol's margin")
    parser.add_argument("--prepare", action="store_true", help="only fill that store, which needs no idle machine")
    parser.add_argument("--timed", type=int, default=5, help="how many facts the usual protocol is timed on")
    parser.add_argument("--cells", type=int, default=25, help="how many passes the authors' method is timed on")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    main()
