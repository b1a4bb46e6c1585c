"""The ROME paper's comparison of editors, on one model: a table of scores, and what the edited model writes.

python recipes/editors.py [MODEL] [N] [REQUESTS] [--methods ...] [--steps 200] [--train-on FILE]

Each request is edited in alone, with no checks or retries, as in the paper. MEND and KnowledgeEditor are trained first,
on the model's own text or on --train-on less the subjects under test. A stopped run goes on from the store.
"""

import argparse
import logging
from pathlib import Path

import trace_remote as tr
from trace_remote.ids import content_id

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="openai-community/gpt2")
parser.add_argument("count", nargs="?", type=int, default=50)
parser.add_argument("requests", nargs="?", default="counterfact")
parser.add_argument("--methods", nargs="+", default=["ft", "ft-l", "ke", "mend", "rome", "memit", "default"])
parser.add_argument("--steps", type=int, default=200, help="of training, for mend and ke")
parser.add_argument("--train-on", metavar="FILE")
parser.add_argument("--no-generate", dest="generate", action="store_false", help="leave out fluency, which is slow")
parser.add_argument("--store", type=Path, default=Path("store"))
args = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("trace_remote").setLevel(logging.INFO)
model, requests = tr.load(args.model), tr.read_edits(args.requests)[: args.count]


def trained(method):
    tested = {request.subject for request in requests}
    others = args.train_on and [request for request in tr.read_edits(args.train_on) if request.subject not in tested]
    training = content_id([args.model, args.steps, [request.id for request in others or []]], 8)
    file = args.store / f"{method}-editor-{training}.safetensors"
    if not file.exists():
        tr.train_editor(model, method, requests=others, steps=args.steps, progress=True).save(file)
    return tr.load_editor(file)


def method_of(name):
    variants = {"rome": tr.Rome(key="prompt"), "default": tr.Rome()}  # as its authors ran it, and ours
    return trained(name) if name in ("mend", "ke") else variants.get(name, name)


editors = {name: tr.Editor(method_of(name), check=False) for name in args.methods}
options = {"generate": args.generate, "store": args.store, "progress": True}
results = tr.join_models([tr.evaluate(model, requests, method=editor, **options) for editor in editors.values()])
scores = tr.analysis.edit_scores(results)
table = scores[["S", "S_low", "S_high", "ES", "EM", "PS", "PM", "NS", "NM", "GE", "exact"]].to_dataframe()
print(table.dropna(axis=1, how="all").round(1).to_string())
tr.report.edit_score_bars(scores).savefig(args.store / "editors.png")

request = requests[0]
prompts = [request.prompt, *request.generation_prompts[:1], *(prompt for prompt, _ in request.neighbours[:1])]
edits = {"unedited": None} | {name: tr.edit(model, request, method=editor) for name, editor in editors.items()}
texts = {name: tr.generate(model, prompts, edit=edit) for name, edit in edits.items()}
print(f"\nThe edit: {request.text!r}")
for index, prompt in enumerate(prompts):
    print(f"\n{prompt!r}", *(f"  {name:<10}{own[index]!r}" for name, own in texts.items()), sep="\n")
