"""Two processes run one study into one store, and are killed at random moments until it has happened often enough.

    python benchmarks/kills.py    # about 3 minutes on 2 cores

After each kill the store must open, and hold every fact that either process had reported as done. The model is tiny,
each fact is a job, and parts are merged often, so that most of the time is spent in the store.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import xarray as xr

import trace_remote as tr
from trace_remote.backends.local import model as local
from trace_remote.store import run

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import families

EXPERIMENTS = {
    "restoration": lambda *args, **options: tr.restore(*args, noise=tr.Noise(std=1, samples=2), **options),
    "knockout": lambda *args, **options: tr.knockout(*args, top=5, **options),
}


def work(model, facts, store, reported):
    for index, experiment in enumerate(EXPERIMENTS.values()):
        experiment(model, facts, store=store, progress=lambda _, done, total, at=index: reported.__setitem__(at, done))


def stored_counts(store):
    if not any(store.rglob("*.nc")):
        return [0, 0]
    results = tr.open_store(store)
    return [results[name].compute().sizes["prompt"] if name in results else 0 for name in EXPERIMENTS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--facts", type=int, default=120)
    args = parser.parse_args()
    torch.set_num_threads(1)  # a fork must not inherit a pool of threads
    local.JOB_SECONDS, run.MOST_PARTS, run.FACTS_PER_FILE = 0, 3, 10
    model = tr.load(families.build("llama"), tokenizer=families.tokenizer(), name="tiny")
    facts, chance = tr.read_facts("builtin")[: args.facts], random.Random(0)
    forks, killed = multiprocessing.get_context("fork"), 0
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder)
        for _ in range(args.kills // 2):
            reports = [forks.RawArray("i", len(EXPERIMENTS)) for _ in range(2)]
            workers = [
                forks.Process(target=work, args=(model, order, store, report))
                for order, report in zip((facts, facts[::-1]), reports, strict=True)
            ]
            for worker in workers:
                worker.start()
            for worker in workers:
                time.sleep(chance.uniform(0.1, 1.5))
                worker.kill()
                worker.join()
                assert worker.exitcode in (0, -9), "a run failed by itself"
                killed += worker.exitcode == -9
            with forks.Pool(1) as reader:
                counts = reader.apply(stored_counts, (store,))
            assert all(count >= max(done) for count, *done in zip(counts, *reports, strict=True)), "a fact was lost"
            print(f"{killed} kills: {counts} facts stored", flush=True)
        for experiment in EXPERIMENTS.values():
            xr.testing.assert_allclose(experiment(model, facts, store=store), experiment(model, facts), 1e-4, 0)
        assert not list(store.rglob("*.damaged"))
    print(f"After {killed} kills the results are equal to an unbroken run's.")


if __name__ == "__main__":
    main()
