"""What each command does, in terms of the library's public names. Each returns its exit status."""

from __future__ import annotations

import gc
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import trace_remote as tr
from trace_remote.cli import ask, console, editing, inputs, training, views
from trace_remote.cli.pairs import run_pairs
from trace_remote.writing import require_writable

KEEPING = ("keep_copies", "keep_unknown")
MOST_SEARCHED = 2000
"""Of a file's facts, for those that all models know, when no number of facts is asked for."""


def _noise(args: Namespace) -> tr.Noise:
    return tr.Noise(**inputs.given(args, "std", "samples", "seed", "shared"))


def _choices(args: Namespace, facts: list[tr.Fact]) -> dict[str, Any]:
    """The corruption, the score and the direction. Other subjects and objects come from the whole file of facts."""
    is_swap, score = getattr(args, "corruption", "noise") == "swap", getattr(args, "score", "probability")
    if is_swap and inputs.given(args, "std", "seed", "shared"):
        raise tr.TraceError("--corruption swap adds no noise: leave out --noise, --seed and --shared-noise.")
    return {
        "corruption": tr.Swap(facts, **inputs.given(args, "samples")) if is_swap else _noise(args),
        "score": tr.LogitDifference(facts) if score == "logit_difference" else score,
        **inputs.given(args, "direction"),
    }


def _restoration(args: Namespace, facts: list[tr.Fact]) -> tr.Restoration:
    return tr.Restoration(**inputs.given(args, "positions", "window", "direct"), **_choices(args, facts))


def _run(
    args: Namespace, experiments: list[Any], finish: Callable[[tr.Store], None], facts: list[tr.Fact] | None = None
) -> int:
    """Take each model through the experiments. One that fails does not cost the others their turn."""
    facts, edits = facts or inputs.read(args, tr.read_facts), inputs.edits(args)
    options = {"shard": tr.Shard.parse(getattr(args, "shard", None)), "store": args.store}
    options |= inputs.given(args, "n", "precision", "samples", *KEEPING)
    results, status = tr.Store({}), 0
    finished, names = True, list(dict.fromkeys(args.models))
    for index, name in enumerate(names):
        if "deadline" in args:  # the models that are left share the time that is left
            options["minutes"] = max(args.deadline - time.monotonic(), 1e-3) / 60 / (len(names) - index)
        try:
            model = inputs.model(args, name, edits)
            with console.progress_bars() as progress:
                done = tr.study(model, facts, experiments=experiments, progress=progress, **options)
            views.show_study(name, done)
            results |= done.results
            finished &= done.finished
        except tr.TraceError as error:
            console.fail(error)
            status = 1
        gc.collect()
    if not finished:
        console.say("This shard is done. The last to finish completes the results.")
    elif results:
        finish(results)
    return status


def _report_folder(args: Namespace) -> Path:
    """Ask for it before the work too, to learn that it can be written."""
    store = Path(args.store).expanduser()
    default = store.with_name(f"{store.stem}-report") if store.is_file() else store / "report"
    folder = Path(getattr(args, "out", default)).expanduser()
    require_writable(folder / "index.html")
    return folder


def _write_report(args: Namespace, results: tr.Store, corpus: tr.Corpus | None) -> None:
    folder = _report_folder(args)
    console.say("Writing the report")
    options = inputs.given(args, "k", "threshold")
    page = tr.report.write(inputs.compared(args, results), folder, corpus=corpus, **options)
    for sentence in page.sentences:
        console.out.print(sentence, soft_wrap=True)
    console.out.print(f"Report: {page}", soft_wrap=True)


def _show_files(results: tr.Store) -> None:
    for run in results.runs:
        if run.experiment != "selection":
            console.out.print(f"Results: {run.folder}", soft_wrap=True)


def _follow_the_paper(args: Namespace) -> None:
    """A few samples that all facts share would be one lucky draw, which no interval over facts could show."""
    has_all_samples = getattr(args, "samples", tr.Noise.samples) >= tr.Noise.samples
    for name, value in {"window": 10, "bos": False, "own_facts": True, "shared": has_all_samples}.items():
        vars(args).setdefault(name, value)


def _shared_facts(args: Namespace, facts: list[tr.Fact]) -> tr.KnownFacts | None:
    console.say("Finding the facts that all the models know")
    edits = inputs.edits(args)
    models = [inputs.model(args, name, edits) for name in dict.fromkeys(args.models)]
    if is_open_ended := "n" not in args and bool(inputs.given(args, "precision", "minutes")):
        facts = facts[:MOST_SEARCHED]
    count = len(facts) if is_open_ended else getattr(args, "n", 100)
    shared = tr.known_to_all(models, facts, count, store=args.store, **inputs.given(args, *KEEPING))
    if shared:
        args.n = len(shared)
    console.say(f"They share {len(shared)} facts." if shared else "Each model is studied on its own facts.")
    return shared


def study(args: Namespace) -> int:
    if "minutes" in args:
        args.deadline = time.monotonic() + 60 * args.minutes
    if "paper" in args:
        _follow_the_paper(args)
    corpus, facts, noise = inputs.corpus(args), inputs.read(args, tr.read_facts), _noise(args)
    _report_folder(args)
    experiments = [tr.Controls(noise), _restoration(args, facts), tr.Severing(noise), tr.Knockout()]
    experiments += tr.variations(facts, noise) if "robust" in args else []
    shared = _shared_facts(args, facts) if len(set(args.models)) > 1 and "own_facts" not in args else None

    def finish(results: tr.Store) -> None:
        _write_report(args, results | shared.stored if shared else results, corpus)

    return _run(args, experiments, finish, shared or facts)


def restore(args: Namespace) -> int:
    facts = inputs.read(args, tr.read_facts)
    return _run(args, [_restoration(args, facts)], _show_files, facts)


def sever(args: Namespace) -> int:
    facts = inputs.read(args, tr.read_facts)
    return _run(args, [tr.Severing(**inputs.given(args, "layers"), **_choices(args, facts))], _show_files, facts)


def knockout(args: Namespace) -> int:
    return _run(args, [tr.Knockout(**inputs.given(args, "span", "positions", "readout"))], _show_files)


def _look_closer(args: Namespace, *experiments: Any, facts: list[tr.Fact] | None = None) -> int:
    # A report of its own, so as not to replace the study's.
    vars(args).setdefault("out", Path(args.store) / f"{args.command}-report")
    _report_folder(args)
    return _run(args, list(experiments), lambda results: _write_report(args, results, None), facts)


def heads(args: Namespace) -> int:
    options, facts = inputs.given(args, "positions", "window"), inputs.read(args, tr.read_facts)
    restoration = tr.HeadRestoration(**options, **_choices(args, facts))
    return _look_closer(args, restoration, tr.HeadKnockout(**options), facts=facts)


def edges(args: Namespace) -> int:
    return _look_closer(args, tr.EdgeKnockout(**inputs.given(args, "window")))


def lens(args: Namespace) -> int:
    experiment = tr.Lens(**inputs.given(args, "top", "position"))
    return _look_closer(args, experiment) if experiment.name == "lens" else _run(args, [experiment], _show_files)


def pairs(args: Namespace) -> int:
    vars(args).setdefault("out", Path(args.store) / "pairs-report")
    _report_folder(args)
    results, status = run_pairs(args)
    if results:
        _write_report(args, results, None)
    return status


def trace(args: Namespace) -> int:
    fact = tr.Fact(args.prompt, args.subject, getattr(args, "object", "?"))
    settings = _restoration(args, [])
    model = inputs.model(args, args.model, inputs.edits(args)).load()
    if not hasattr(args, "object"):
        fact = tr.own_answer(model, args.prompt, args.subject)
    with console.err.status("Tracing"):
        results = tr.restore(model, fact, window=settings.window, corruption=settings.corruption)
    views.show_trace(results)
    return 0


def _facts_and_requests(args: Namespace) -> list[tr.Fact]:
    """A file may hold facts, edit requests, or rows that are both."""
    found: list[tr.Fact] = []
    problems = {}
    for kind, reader in (("facts", tr.read_facts), ("edit requests", tr.read_edits)):
        try:
            with console.hiding_warnings() if found else nullcontext():  # bad rows have been named once
                found += inputs.read(args, reader)
        except tr.TraceError as error:
            problems[str(error)] = f"Read as {kind}: {error}"
    if not found:
        raise tr.TraceError(" ".join(problems.values() if len(problems) > 1 else problems))
    return found


def report(args: Namespace) -> int:
    results = inputs.store(args)
    if hasattr(args, "facts"):
        results = results.only(_facts_and_requests(args))
    _write_report(args, results, inputs.corpus(args))
    return 0


def list_runs(args: Namespace) -> int:
    views.show_runs(inputs.store(args))
    return 0


def export(args: Namespace) -> int:
    path = inputs.store(args).export(args.file, **inputs.given(args, "experiments", "overwrite"))
    console.out.print(f"Exported: {path}", soft_wrap=True)
    return 0


def check(args: Namespace) -> int:
    options = inputs.model_options(args)
    remote = options.pop("remote", False)
    if not remote and not args.model:
        raise tr.TraceError("There is nothing to check: name a model, or add --remote to check the NDIF server.")
    if remote:
        server = tr.Server()
        views.show_server(server)
        if args.model:
            server.deployment(args.model, options.get("revision"))
    if args.model:
        views.show_check(tr.check(args.model, n=args.n, **options), remote)
    return 0


BY_NAME = {
    "study": study,
    "trace": trace,
    "restore": restore,
    "sever": sever,
    "knockout": knockout,
    "heads": heads,
    "edges": edges,
    "lens": lens,
    "pairs": pairs,
    "report": report,
    "list": list_runs,
    "export": export,
    "check": check,
    "edit": editing.edit,
    "evaluate": editing.evaluate,
    "ask": ask.ask,
    "train-editor": training.train_editor,
    "consistency": editing.consistency,
}
