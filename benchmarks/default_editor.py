"""Score and time `tr.edit` on CounterFact's records from `--first` on. Run it again to go on.

python benchmarks/default_editor.py [MODEL] [-n 200] [--first 300] [--layer L --strength S] [--key K] [--authors 3]

The editor gets a record's prompt, subject and new object, and nothing else. A refused edit is a miss in ES and PS.
Besides CounterFact's scores there are:

  NS+          NS with the edited sentence before each neighbour
  NS aside     NS with "I read an article about SUBJECT yesterday." before each neighbour
  look-alikes  how often the new object is the answer for other records' subjects that share a word with this one
  GE           fluency, on three texts of every tenth record

The authors' method (tests/edit_oracle.py) is timed on the first records, with the inverse of C ready.
"""

import argparse
import json
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import trace_remote as tr
from trace_remote.analysis.edited_text import fluency
from trace_remote.editing.evaluation import generations
from trace_remote.editing.scoring import score_requests
from trace_remote.editing.texts import prefixes
from trace_remote.ids import content_id

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import edit_oracle

COUNTERFACT = Path(__file__).parents[2] / "shared" / "data" / "counterfact.json"
FORMAT_VERSION = 1
AUTHORS_CLAMP = 3


def timed(work):
    """Its result, and the seconds that it took by the wall clock and of CPU."""
    wall, cpu = time.perf_counter(), time.process_time()
    return work(), {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def look_alikes(request, records):
    """The request's template with up to four other subjects that have its first or its last word."""
    own, (start, end) = request.subject.removeprefix("The ").split(), request.subject_span
    names = sorted({record.subject for record in records if request.subject not in record.subject})
    alike = [[name for name in names if name.split()[at] == own[at]][:2] for at in (0, -1)]
    return [request.prompt[:start] + name + request.prompt[end:] for name in dict.fromkeys(alike[0] + alike[1])]


def scores(model, request, alike, with_fluency):
    def share(nll, sign):
        return 100 * float(np.mean(sign * np.diff(nll) > 0))

    aside = f"I read an article about {request.subject} yesterday. "
    others = tuple((aside + prompt, answer) for prompt, answer in request.neighbours)
    (found,) = score_requests(model, [request], plus=True)
    (more,) = score_requests(model, [replace(request, paraphrases=tuple(alike), neighbours=others)])
    texts = generations(model, [replace(request, generation_prompts=request.generation_prompts[:3])] * with_fluency)
    return {
        "ES": share(found["nll_rewrite"], 1),
        "PS": share(found["nll_paraphrase"], 1),
        "NS": share(found["nll_neighbour"], -1),
        "NS+": share(found["nll_plus"], -1),
        "NS aside": share(more["nll_neighbour"], -1),
        "exact paraphrase": 100 * float(found["exact_paraphrase"].mean()),
        "look-alikes": 100 * float(more["exact_paraphrase"].mean()),
        "GE": 100 * float(np.mean([fluency(text) for text in texts[0]])) if texts else np.nan,
    }


def measure(model, editor, records, index):
    request = records[index]
    bare = tr.EditRequest(request.prompt, request.subject, request.object, subject_at=request.subject_span[0])

    def attempt():
        try:
            return tr.edit(model, bare, method=editor)
        except tr.RefusedEditError as refusal:
            print(refusal)

    edit, took = timed(attempt)
    asked = (model, request, look_alikes(request, records), index % 10 == 0)
    before = scores(*asked)
    with edit.applied(model) if edit else nullcontext():
        after = scores(*asked) if edit else before | {"ES": 0, "PS": 0, "exact paraphrase": 0}
    made = edit.requests[0] if edit else {}
    return {"before": before, "after": after, "refused": not edit, **took} | {
        name: made.get(name) for name in ("strength", "repairs")
    }


def time_authors(model, context, request):
    site = context.method.site
    projection = model.hf.get_submodule(context.matrix_name(site))
    inverse = context.statistics.solve(site, torch.eye(edit_oracle.matrix(projection).shape[1])).float()
    theirs = edit_oracle.Request(model.tokenizer, request, prefixes(model))
    return timed(lambda: edit_oracle.rome(model.hf, projection, theirs, inverse, AUTHORS_CLAMP, "prompt"))[1]


def report(ours, authors, strength):
    before, after = (pd.DataFrame([line[side] for line in ours.values()]) for side in ("before", "after"))
    change = after - before
    columns = {"unedited": before.mean(), "edited": after.mean(), "change": change.mean()}
    print(pd.DataFrame(columns | {"95% margin": 1.96 * change.sem(), "records": change.count()}).round(1))
    lines = pd.DataFrame(ours.values(), index=list(ours))
    print(
        f"{lines.refused.sum()} refused, {(lines.strength < strength).sum()} made more gently, "
        f"{(lines.repairs > 0).sum()} repaired. An edit takes {lines.wall.mean():.1f} s "
        f"({lines.cpu.mean():.1f} s of CPU)."
    )
    if both := [index for index in authors if index in ours]:
        theirs = pd.DataFrame([authors[index] for index in both])[["wall", "cpu"]]
        ratio = theirs.sum() / lines.loc[both, ["wall", "cpu"]].sum()
        print(
            f"On {len(both)} records the authors' method takes {theirs.wall.mean():.1f} s ({theirs.cpu.mean():.1f} s "
            f"of CPU): {ratio.wall:.1f} times as long ({ratio.cpu:.1f} times the CPU)."
        )


def main(args):
    model, records = tr.load(args.model), tr.read_edits(args.records)
    editor = tr.Editor(layer=args.layer, strength=args.strength, corpus=args.statistics, key=args.key)
    context = editor.on(model)
    work = content_id([FORMAT_VERSION, model.name, context.settings(), torch.get_num_threads()])
    file = args.store / f"{model.name.rpartition('/')[2]}-{work}.jsonl"
    args.store.mkdir(parents=True, exist_ok=True)
    print(context.settings(), file, sep="\n")
    with file.open("a+", buffering=1) as log:
        log.seek(0)
        done = {(line["part"], line["record"]): line for line in map(json.loads, log)}

        def lines(part, count, compute):
            wanted = range(len(records))[args.first :][:count]
            missing = [index for index in wanted if (part, index) not in done and not args.report]
            if missing and part == "ours":  # fills the cache, and lays out the weights for gradients
                tr.edit(model, records[0], method=replace(editor, check=False), steps=2)
            for index in missing:
                done[part, index] = {"part": part, "record": index, **compute(index)}
                print(json.dumps(done[part, index]), file=log)
                print(f"{part}: record {index} took {done[part, index]['wall']:.1f} s", flush=True)
            return {index: done[part, index] for index in wanted if (part, index) in done}

        ours = lines("ours", args.n, lambda index: measure(model, editor, records, index))
        authors = lines("authors", args.authors, lambda index: time_authors(model, context, records[index]))
    report(ours, authors, context.strength)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2-medium")
    parser.add_argument("-n", type=int, default=200)
    parser.add_argument("--first", type=int, default=300, help="the default was tuned on records below 200")
    parser.add_argument("--layer", type=int, help="with --strength, this skips the sweep")
    parser.add_argument("--strength", type=float)
    parser.add_argument("--key", help="another of ROME's variants, such as specific or prompt")
    parser.add_argument("--statistics", help="text for the key statistics")
    parser.add_argument("--authors", type=int, default=3, help="on how many records to time the authors' method")
    parser.add_argument("--records", type=Path, default=COUNTERFACT)
    parser.add_argument("--store", type=Path, default=Path("store/default-editor"))
    parser.add_argument("--report", action="store_true", help="only print what has been measured")
    main(parser.parse_args())
