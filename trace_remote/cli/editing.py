"""The commands `edit`, `evaluate` and `consistency`. Each returns its exit status."""

from __future__ import annotations

import functools
import operator
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import trace_remote as tr
from trace_remote.cli import console, inputs, views
from trace_remote.errors import RefusedEditError
from trace_remote.writing import replacing, require_writable


def _editor(args: Namespace, method: str) -> tr.Editor:
    options = inputs.given(args, "layer", "strength", "tokens", "key", "check", "probe")
    named = {"module": "edited_module", "corpus": "statistics"}
    options |= {option: getattr(args, name) for option, name in named.items() if name in args}
    return tr.Editor(method, **options).with_options(dict(getattr(args, "method_options", [])))


def _read(args: Namespace) -> list[tr.EditRequest]:
    requests = inputs.read(args, tr.read_edits)[: getattr(args, "n", None)]
    return tr.zsre_as_in_rome(requests) if getattr(args, "zsre", "") == "rome" else requests


def _requests(args: Namespace) -> list[tr.EditRequest]:
    if "facts" in args and args.prompt is None:
        return tr.without_conflicts(_read(args), skip="skip_bad" in args)
    if args.prompt is not None and "facts" not in args and "subject" in args and "new" in args:
        return [tr.EditRequest(args.prompt, args.subject, args.new, **inputs.given(args, "old"))]
    if args.prompt is None and "edits" in args and "export" in args:
        return []
    raise tr.TraceError('Say what to edit: either "PROMPT" --subject S --new OBJECT, or --facts FILE.')


def edit(args: Namespace) -> int:
    requests, editor, earlier = _requests(args), _editor(args, args.method), inputs.edits(args)
    if "watch" in args and "batch" not in args:
        raise tr.TraceError("--watch scores a run of batches: give --batch too.")
    out = getattr(args, "out", "edit.unnamed.safetensors" if requests else None)  # named by its checksum
    tr.Edit.check_destinations(out, getattr(args, "export", None))
    model = inputs.model(args, args.model, earlier).load()
    if "export" in args:
        tr.Edit.check_exportable(model)
    made = None
    if requests:
        try:
            with console.progress_bars() as progress:
                made = tr.edit(
                    model, requests, method=editor, progress=progress, **inputs.given(args, "batch", "watch")
                )
        except RefusedEditError as error:
            views.show_probes(error.probes)
            raise
        # The file holds all that its check was made with.
        whole = functools.reduce(operator.add, [*earlier, made])
        file = whole.save(getattr(args, "out", f"{whole.label}.safetensors"))
        views.show_edit(made, file)
        if "curve" in made.history[0]:
            _show_curves(whole, file.with_name(f"{file.stem}-curves.png"))
    if "export" in args:
        console.out.print(f"Checkpoint: {(made or earlier[-1]).export(model, args.export)}", soft_wrap=True)
    return int(bool(made and made.failed))


def _show_curves(whole: tr.Edit, file: Path) -> None:
    try:
        scores = tr.analysis.sequence_scores(whole)
    except tr.TraceError:  # the applied files were runs of their own
        scores = tr.analysis.sequence_scores(replace(whole, history=whole.history[-1:]))
    views.show_rows([row[1:] for row in tr.report.sequence_rows(scores)])
    with replacing(file) as scratch:
        tr.report.sequence_curves(scores).savefig(scratch, format="png")
    console.out.print(f"Curves: {file}", soft_wrap=True)


def evaluate(args: Namespace) -> int:
    requests, corpus, edits = _read(args), inputs.corpus(args), inputs.edits(args)
    editors = [_editor(args, method) for method in dict.fromkeys(getattr(args, "methods", []))]
    if not editors and ("batch" in args or _editor(args, "rome").label != "rome"):
        raise tr.TraceError("These options set up an editor: name one with --method.")
    if getattr(args, "batch", 1) > 1:
        requests = tr.without_conflicts(requests, skip="skip_bad" in args)
    runs: list[dict[str, Any]] = [{"method": editor, **inputs.given(args, "batch")} for editor in editors]
    folder = Path(getattr(args, "out", None) or Path(args.store) / "evaluation-report").expanduser()
    require_writable(folder / "index.html")
    model = inputs.model(args, args.model, edits if editors else []).load()
    datasets, options = [], inputs.given(args, "generate", "plus", "store")
    for run in runs or [{"edit": functools.reduce(operator.add, edits) if edits else None}]:
        with console.progress_bars() as progress:
            datasets.append(tr.evaluate(model, requests, progress=progress, **options, **run))
    results = tr.join_models(datasets)
    page = tr.report.write({"evaluation": results}, folder, corpus=corpus)
    views.show_rows(page.edit_scores, across=True)
    console.out.print(f"Report: {page}", soft_wrap=True)
    return 0


def consistency(args: Namespace) -> int:
    facts = inputs.read(args, tr.read_paraphrases)[: args.n]
    model = inputs.model(args, args.model, inputs.edits(args)).load()
    with console.progress_bars() as progress:
        results = tr.consistency(model, facts, store=args.store, progress=progress)
    views.show_inconsistent(tr.analysis.inconsistent_facts(results))
    views.show_rows(tr.report.consistency_rows(tr.analysis.consistency_scores(results)), across=True)
    return 0
