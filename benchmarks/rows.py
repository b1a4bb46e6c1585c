"""What `run.py` times: each feature, on small and large inputs."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from unittest import mock

import baselines
import numpy as np
import scale
import xarray as xr
from common import oracle_fact, rome_method, seconds
from inputs import COUNTERFACT, NOISE
from torch.nn import Module
from variants import VARIANTS

import trace_remote as tr

NOISE_OPTIONS = ("--noise", NOISE.std, "--shared-noise")
LONG_SAMPLE = (25, 75, 125)
STRENGTHS = {"rome": 4, "memit": 1.5, "ft": 0.5, "ft-l": 2}


@dataclass
class Row:
    call: Callable | None = None
    """Through the API, given the model."""
    baseline: Callable | None = None
    """Its seconds, given the call's result."""
    command: Sequence = ()
    before: Sequence = ()
    """Commands that prepare for it, and are not timed."""
    remote: bool = False
    peer: Callable | None = None
    warm: Callable = lambda model: None
    """Prepares a model for the call, and is not timed."""
    hf: Module | None = None
    """The baseline's model, if it is not the usual one."""


@dataclass(frozen=True)
class SampledRestoration(tr.Restoration):
    """Every module and layer at a few tokens."""

    def plan(self, model, fact, encoding, prepared):
        case = super().plan(model, fact, encoding, prepared)
        # A branch with no patch costs nothing.
        branches = [(base, own if own and own[0][1] in LONG_SAMPLE else ()) for base, own in case["branches"]]
        return {**case, "branches": branches}

    def label(self, model, encoding, answer):
        record = super().label(model, encoding, answer)
        record["p_restored"][:, np.setdiff1d(range(len(encoding.prompt)), LONG_SAMPLE)] = np.nan
        return record


def size_of(count, tokens):
    return f"{count:,} fact{'s' * (count > 1)} of {tokens or '5 to 20'} tokens"


def command_for(inputs, name, facts, *options):
    return (name, inputs.name, "--facts", inputs.file(facts), "-n", len(facts), *options)


def restoration(inputs, tokens):
    (fact,) = inputs.facts(1, tokens)
    baseline = partial(baselines.restoration, inputs, fact)
    if tokens > max(LONG_SAMPLE):
        return Row(lambda model: tr.run(model, SampledRestoration(window=10, noise=NOISE), fact), baseline)
    return Row(
        partial(tr.restore, facts=fact, window=10, noise=NOISE),
        baseline,
        command_for(inputs, "restore", [fact], "--window", 10, *NOISE_OPTIONS),
        remote=tokens == 5,
        peer=partial(baselines.causal_tracer, inputs, fact),
    )


def variant(inputs, name):
    """Its baseline runs on the same weights, in the same precision."""
    (fact,), model = inputs.facts(1, 5), VARIANTS[name](inputs)
    restore = partial(tr.restore, model, fact, window=10, noise=NOISE)

    def baseline(result):
        took, cells, expected = rome_method(oracle_fact(model.root, model.tokenizer, fact, NOISE), inputs.cells)
        tolerance = 0.05 if "16" in name else 1e-4
        np.testing.assert_allclose(result.p_restored.values[0, 0][cells], expected, 0, tolerance)
        return took

    return Row(lambda _: restore(), baseline, warm=lambda _: restore(positions="subject_last"), hf=model.root)


def experiment(inputs, function, cells, command, count, tokens):
    facts, noisy = inputs.facts(count, tokens), function in (tr.sever, tr.restore_heads)
    options = {"noise": NOISE} if noisy else {"n": count} if function is tr.known else {}
    return Row(
        partial(function, facts=facts, **options),
        lambda _: baselines.forward_passes(inputs, facts, cells, noisy),
        command and command_for(inputs, command, facts, *NOISE_OPTIONS * noisy),
        remote=tokens == 5 or (not noisy and count == 100),
    )


def uncached(function, *args):
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TRACE_REMOTE_CACHE=empty):
        return function(*args)


def objects_rate(inputs, count):
    facts, corpus = tr.read_facts("builtin")[:count], tr.read_corpus("builtin")
    knockout, paragraphs = tr.knockout(inputs.model, facts), corpus.about({fact.subject for fact in facts})
    tr.analysis.similarity("warm", "encoder")
    return Row(
        lambda _: uncached(tr.analysis.objects_rate, knockout, corpus),
        lambda _: baselines.objects_rate(inputs, knockout, paragraphs),
    )


def statistics(inputs, tokens):
    corpus = COUNTERFACT.with_name("wikipedia_general.jsonl")
    editor = tr.Editor(layer=inputs.layer, strength=4, corpus=corpus, tokens=tokens)
    paragraphs = [text for _, text in editor.corpus]
    return Row(
        partial(uncached, editor.on), lambda _: baselines.statistics(inputs, paragraphs, tokens), remote=tokens < 5000
    )


def editing(inputs, method, count, first=0):
    requests, path = inputs.requests(count, first)
    editor = tr.Editor(method, layer=inputs.layer, strength=STRENGTHS[method], check=method == "rome")
    # For the statistics, and the kernels of the backward pass.
    warm = partial(tr.edit, requests=inputs.requests(1, 999)[0], method=editor)
    options = (
        "--method",
        method,
        "--layer",
        editor.layer,
        "--strength",
        editor.strength,
        *["--no-check"] * (not editor.check),
    )
    return Row(
        partial(tr.edit, requests=requests, method=editor),
        lambda _: baselines.editor(inputs, editor.on(inputs.model), requests),
        () if first else ("edit", inputs.name, "--facts", path, *options),
        remote=count == 1 and not first,
        warm=warm,
    )


def evaluation(inputs, count, generate):
    requests, path = inputs.requests(count)
    return Row(
        partial(tr.evaluate, requests=requests, generate=generate, plus=False),
        lambda _: (baselines.generation if generate else baselines.scoring)(inputs, requests),
        ("evaluate", inputs.name, "--facts", path, "-n", count, "--no-plus", *["--no-generate"] * (not generate)),
        remote=count == 1,
    )


def rows_with_a_model(inputs):
    layers, heads = inputs.model.layers, inputs.model.layout["heads"]
    for tokens in (5, 10, 20, 150):
        size = size_of(1, tokens) + f", at {len(LONG_SAMPLE)} of them" * (tokens == 150)
        yield "Restoration", size, partial(restoration, inputs, tokens)
    for name in VARIANTS:
        yield f"Paths: {name}", size_of(1, 5), partial(variant, inputs, name)
    for feature, function, cells, command, many in (
        ("Choosing facts", tr.known, 1, "", (100, 1000)),
        ("Severing", tr.sever, 5 * layers - 1, "sever", (5,)),
        ("Knockout", tr.knockout, 2 * layers + 1, "knockout", (100, 1000)),
        ("Head restoration", tr.restore_heads, layers * heads + 1, "heads", (2,)),
        ("Head knockout", tr.knockout_heads, layers * heads + 1, "", (20,)),
        ("Edges", tr.knockout_edges, 3 * layers + 1, "edges", (100,)),
    ):
        for count, tokens in ((1, 5), *((count, None) for count in many), (1, 150)):
            own = command if tokens != 150 else ""
            yield feature, size_of(count, tokens), partial(experiment, inputs, function, cells, own, count, tokens)
    for count in (1, 100):
        yield "Objects rate", f"{count} bundled fact{'s' * (count > 1)}", partial(objects_rate, inputs, count)


def editing_rows(inputs):
    for tokens in (2000, 30_000):
        yield "Statistics", f"{tokens:,} tokens", partial(statistics, inputs, tokens)
    for first in range(3):
        yield "ROME", f"request {first + 1}", partial(editing, inputs, "rome", 1, first)
    for method, count in (("memit", 1), ("memit", 20), ("ft", 1), ("ft-l", 1)):
        yield method.upper(), f"{count} request{'s' * (count > 1)}", partial(editing, inputs, method, count)
    for feature, count in (("Scoring", 1), ("Scoring", 100), ("Generation", 1), ("Generation", 8)):
        yield feature, f"{count} record{'s' * (count > 1)}", partial(evaluation, inputs, count, feature != "Scoring")


def rows_without_a_model(inputs):
    @cache
    def store(kind):
        (scale.write_store if kind == "large" else scale.write_studies)(folder := inputs.folder / kind)
        return folder

    def opening():
        folder = store("large")
        return Row(
            lambda _: tr.open_store(folder)["restoration"],
            lambda _: seconds(lambda: [xr.load_dataset(path) for path in folder.rglob("*.nc")])[0],
            ("list", "--store", folder),
        )

    def analysis():
        restoration = tr.open_store(store("large"))["restoration"]
        return Row(lambda _: tr.analysis.gini(tr.analysis.aie(restoration)))

    def report():
        folder = store("studies")
        command = ("report", "--store", folder, "--threshold", 0.71)  # another, so that no rate is in the cache
        return Row(lambda _: tr.report.write(tr.open_store(folder), folder / "page"), command=command)

    study = ("study", inputs.name, "-n", 1)
    yield "Opening the store, and `list`", "17 models of 1,000 facts", opening
    yield "AIE and Gini", "17 models of 1,000 facts", analysis
    yield "Report", "17 studies of 100 facts", report
    yield "`--help`", "", partial(Row, command=("--help",))
    yield "Study", "1 bundled fact", partial(Row, command=study)
    yield "A finished study, again", "1 bundled fact", partial(Row, command=study, before=[study])


def all_rows(inputs):
    """Each one's feature, its input, and a function that makes it."""
    yield from rows_with_a_model(inputs)
    if COUNTERFACT.exists():
        yield from editing_rows(inputs)
    else:
        print(f"Editing is left out: there is no {COUNTERFACT}.", file=sys.stderr)
    yield from rows_without_a_model(inputs)
