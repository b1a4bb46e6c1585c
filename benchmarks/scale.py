"""Time and peak memory of reading a large store, reporting on it, and searching a large corpus.

    python benchmarks/scale.py store [FACTS]                       # 17 models of 1,000 facts
    python benchmarks/scale.py report                              # 17 models of 100 facts
    python benchmarks/scale.py corpus FACTS_FILE PARAGRAPHS...     # a million paragraphs, 1,000 subjects

The store holds random numbers, for the depths of the paper's models and prompts of 5 to 20 tokens, with one of 150.
The corpus repeats the given paragraphs, so a subject matches as large a share of it as it does of them.
"""

import itertools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import trace_remote as tr
from trace_remote.engine.layout import MODULES, UPDATES
from trace_remote.store import encoding, run, schema

DIMS = tr.Restoration.dims | tr.Severing.dims | tr.Knockout.dims
DEPTHS = (12, 24, 36, 48, 28, 16, 28, 32, 24, 28, 36, 28, 48, 28, 28, 48, 32)


def apart(function, *args):
    """In a new process, so that its peak memory is its own."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=args)
    process.start()
    process.join()


def say(what, started):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{what}: {time.perf_counter() - started:.1f} s; peak so far {peak:.2f} GB", flush=True)


def random_record(chance, number, layers):
    length = 150 if number == 0 else int(chance.integers(5, 21))
    return {
        **{name: f"{name} {number}" for name in schema.FACT_COORDINATES},
        **{"n_tokens": length, "subject_start": 1, "subject_end": 4},
        "tokens": np.array([" word"] * length, dtype=object),
        **dict(zip(("p_clean", "p_corrupted"), chance.random(2, dtype=np.float32), strict=True)),
        "p_restored": chance.random((3, length, layers), dtype=np.float32),
    }


def write_store(folder, count=1000):
    chance = np.random.default_rng(0)
    for index, layers in enumerate(DEPTHS):
        own = run.Run.of(folder, "restoration", f"model {index}", {"dtype": "float32"})
        own.begin([])
        # Each model knows other facts.
        numbers = [0, *1 + chance.permutation(count * 6 // 5)[: count - 1]]
        for part in np.array_split(numbers, -(-count // run.FACTS_PER_FILE)):
            records = {f"{number:016x}": random_record(chance, number, layers) for number in sorted(part)}
            model = {"model": own.model, "n_layers": layers, "metadata": "{}"}
            encoding.write(schema.assemble(records, DIMS, model, {}, {"module": MODULES}), own.folder, "results")


def read_store(folder):
    started = time.perf_counter()
    restoration = tr.open_store(folder)["restoration"]
    say(f"Opening {dict(restoration.sizes)}", started)
    started = time.perf_counter()
    tr.analysis.aie(restoration).compute()
    say("AIE", started)


def write_studies(folder):
    """Of the bundled facts, with top tokens from the words of their paragraphs: each fact draws on 1,500 of them."""
    chance, facts = np.random.default_rng(0), tr.read_facts("builtin")[:100]
    words = np.array(
        sorted({f" {word}" for _, text in tr.read_corpus("builtin") for word in text.split()}), dtype=object
    )
    for index, layers in enumerate(DEPTHS):
        records = {"restoration": {}, "severing": {}, "knockout": {}}
        for number, fact in enumerate(facts, 1):
            shared = random_record(chance, number, layers)
            shared |= {"text": fact.prompt, **{name: getattr(fact, name) for name in schema.FACT_COORDINATES[1:]}}
            severed, top = (
                chance.random((5, layers), dtype=np.float32),
                chance.choice(chance.choice(words, 1500), (2 * layers + 1, 500)),
            )
            own = {
                "restoration": {"p_restored": shared.pop("p_restored")},
                "severing": {"p_unsevered": severed[0], "p_severed": severed[1:3], "p_severed_alone": severed[3:]},
                "knockout": {"top_tokens_clean": top[0], "top_tokens": top[1:].reshape(2, layers, -1)},
            }
            for experiment, values in own.items():
                unused = ("p_clean", "p_corrupted") if experiment == "knockout" else ()
                records[experiment][fact.id] = {name: shared[name] for name in shared.keys() - unused} | values
        for experiment, own in records.items():
            stored = run.Run.of(folder, experiment, f"model {index}", {"dtype": "float32"})
            stored.begin([])
            settings = {"window": "fifth", "span": 5, "positions": "subject_last", "readout": "subject_last"}
            model = {"model": stored.model, "n_layers": layers, "metadata": json.dumps(settings)}
            labels = {"module": MODULES if experiment == "restoration" else UPDATES}
            encoding.write(
                schema.assemble(dict(sorted(own.items())), DIMS, model, {}, labels), stored.folder, "results"
            )


def write_report(folder):
    started = time.perf_counter()
    page = tr.report.write(tr.open_store(folder), folder / "report")
    say(f"A page of {page.stat().st_size / 1e6:.1f} MB", started)


def write_corpus(folder, sources):
    paragraphs = [paragraph for source in sources for paragraph in tr.read_corpus(source)]
    table = pd.DataFrame(itertools.islice(itertools.cycle(paragraphs), 10**6), columns=["title", "text"])
    table.to_parquet(folder / "corpus.parquet", row_group_size=50_000)
    with (folder / "corpus.jsonl").open("w") as records, (folder / "corpus.txt").open("w", encoding="utf-8") as lines:
        for title, text in table.itertuples(index=False):
            print(json.dumps({"title": title, "text": text}), file=records)
            print(" ".join(text.split()), file=lines)


def search_corpus(path, facts):
    subjects = list(dict.fromkeys(fact.subject for fact in tr.read_facts(facts)))[:1000]
    started = time.perf_counter()
    covered = sum(map(bool, tr.read_corpus(path).about(subjects).values()))
    say(f"{path.name}, {path.stat().st_size / 1e6:.0f} MB, {covered} of {len(subjects)} subjects covered", started)


if __name__ == "__main__":
    kind, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRACE_REMOTE_CACHE"] = str(Path(scratch, "cache"))
        if kind == "store":
            apart(write_store, Path(scratch), int(arguments[0]) if arguments else 1000)
            apart(read_store, Path(scratch))
        elif kind == "report":
            apart(write_studies, Path(scratch))
            apart(write_report, Path(scratch))
        else:
            apart(write_corpus, Path(scratch), arguments[1:])
            for corpus in sorted(Path(scratch).glob("corpus.*")):
                apart(search_corpus, corpus, arguments[0])
