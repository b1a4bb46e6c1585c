"""What each command does, in terms of the library's public names. Each returns its exit status."""

from __future__ import annotations

import gc
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trace_remote as tr
from trace_remote.cli import console, views


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def _model_options(args: Namespace) -> dict[str, Any]:
    options = _given(args, "revision", "dtype", "quantize", "device_map", "remote", "bos", "trust_remote_code")
    return options | {"modules": dict(getattr(args, "modules", []))}


def _noise(args: Namespace) -> tr.Noise:
    return tr.Noise(**_given(args, "std", "samples", "seed", "shared"))


def _restoration(args: Namespace) -> tr.Restoration:
    return tr.Restoration(noise=_noise(args), **_given(args, "positions", "window", "direct"))


def _corpus(args: Namespace) -> tr.Corpus | None:
    return tr.read_corpus(args.corpus) if hasattr(args, "corpus") else None


def _run(args: Namespace, experiments: list[Any], finish: Callable[[tr.Store], None]) -> int:
    """Take each model through the experiments. One that fails does not cost the others their turn."""
    facts = tr.read_facts(args.facts)
    shard = tr.Shard.parse(getattr(args, "shard", None))
    results, status = tr.Store({}), 0
    finished = True
    for name in dict.fromkeys(args.models):
        try:
            model = tr.load(name, **_model_options(args))
            console.say(f"{model.name}: {model.layers} layers, {model.layout['dtype']}, {model.path} path")
            with console.progress_bars() as progress:
                done = tr.study(
                    model, facts, args.n, args.store, experiments=experiments, shard=shard, progress=progress
                )
            views.show_study(done)
            results |= done.results
            finished &= done.finished
        except tr.TraceError as error:
            console.fail(error)
            status = 1
        model = None  # type: ignore[assignment]
        gc.collect()
    if not finished:
        console.say("This shard is done. The last to finish completes the results.")
    elif results:
        finish(results)
    return status


def _write_report(args: Namespace, results: tr.Store, corpus: tr.Corpus | None) -> None:
    folder = Path(getattr(args, "out", None) or Path(args.store) / "report")
    console.say("Writing the report")
    page = tr.report.write(results, folder, corpus, **_given(args, "k", "threshold"))
    console.out.print(f"Report: {page}", soft_wrap=True)


def _show_files(results: tr.Store) -> None:
    for run in results.runs:
        if run.experiment != "selection":
            console.out.print(f"Results: {run.folder}", soft_wrap=True)


def study(args: Namespace) -> int:
    corpus = _corpus(args)
    experiments = [_restoration(args), tr.Severing(_noise(args)), tr.Knockout()]
    return _run(args, experiments, lambda results: _write_report(args, results, corpus))


def restore(args: Namespace) -> int:
    return _run(args, [_restoration(args)], _show_files)


def sever(args: Namespace) -> int:
    return _run(args, [tr.Severing(_noise(args), tuple(args.layers) if hasattr(args, "layers") else None)], _show_files)


def knockout(args: Namespace) -> int:
    return _run(args, [tr.Knockout(**_given(args, "span", "positions", "readout"))], _show_files)


def trace(args: Namespace) -> int:
    fact = tr.Fact(args.prompt, args.subject, getattr(args, "object", "?"))
    settings = _restoration(args)
    model = tr.load(args.model, **_model_options(args))
    if not hasattr(args, "object"):
        fact = tr.own_answer(model, args.prompt, args.subject)
    with console.err.status("Tracing"):
        results = tr.restore(model, fact, window=settings.window, noise=settings.noise)
    views.show_trace(results)
    return 0


def _open(args: Namespace) -> tr.Store:
    where: dict[str, list[str]] = {}
    for name, value in getattr(args, "where", []):
        where.setdefault(name, []).append(value)
    return tr.open_store(args.store, **where)


def report(args: Namespace) -> int:
    results = _open(args)
    if hasattr(args, "facts"):
        results = results.only([fact.id for fact in tr.read_facts(args.facts)])
    _write_report(args, results, _corpus(args))
    return 0


def list_runs(args: Namespace) -> int:
    views.show_runs(_open(args))
    return 0


def check(args: Namespace) -> int:
    options = _model_options(args)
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
    "report": report,
    "list": list_runs,
    "check": check,
}
