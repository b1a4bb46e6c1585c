"""`trace-remote pairs`."""

from __future__ import annotations

import functools
import gc
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import trace_remote as tr
from trace_remote.cli import console, inputs

_ONLY_WITH = {"top": "screen", "points": "screen", "part": "paths_to"}
_SWEEPING = ("parts", "heads", "neurons")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _require_one_task(args: Namespace) -> None:
    if ("pairs" in args) == ("facts" in args):
        raise tr.TraceError("Give --pairs FILE, or --facts FILE to make pairs by swapping subjects, and not both.")
    if "pairs" in args and "template" in args:
        raise tr.TraceError("--template is for facts: write each pair's two prompts in the file.")
    for name, needed in _ONLY_WITH.items():
        if name in args and needed not in args:
            raise tr.TraceError(f"{_flag(name)} goes with {_flag(needed)}: add that, or leave it out.")
    for task, others in (("paths_to", ("screen", "sites", *_SWEEPING)), ("screen", _SWEEPING)):
        if task in args and (clash := next((name for name in others if name in args), None)):
            raise tr.TraceError(f"{_flag(task)} does not go with {_flag(clash)}: run them one after the other.")


def _calls(args: Namespace) -> list[Callable[..., Any]]:
    """Each takes a model and its pairs."""
    common = inputs.given(args, "direction", "positions", "skip_bad", "store")
    if "paths_to" in args:
        to = "logits" if args.paths_to == ["logits"] else args.paths_to
        return [functools.partial(tr.patch_paths, to=to, **inputs.given(args, "part"), **common)]
    if "screen" in args:
        common |= inputs.given(args, "top", "points")
        return [functools.partial(tr.screen, sites=sites, **common) for sites in getattr(args, "sites", ["heads"])]
    implied = ["heads"] * bool(inputs.given(args, "parts", "heads")) + ["neurons"] * ("neurons" in args)
    sites = getattr(args, "sites", implied or "blocks")
    return [functools.partial(tr.patch_pairs, sites=sites, **inputs.given(args, *_SWEEPING), **common)]


def run_pairs(args: Namespace) -> tuple[tr.Store, int]:
    """The stored runs of these models on these pairs, and the exit status."""
    _require_one_task(args)
    calls, edits = _calls(args), inputs.edits(args)
    if "pairs" in args:
        read = tr.read_pairs(args.pairs, **inputs.reading_options(args))[: getattr(args, "n", None)]
    else:
        read = inputs.read(args, tr.read_facts)
    shown, status = tr.Store({}), 0
    for name in dict.fromkeys(args.models):
        try:
            shown |= _run_model(args, inputs.model(args, name, edits).load(), read, calls)
        except tr.TraceError as error:
            console.fail(error)
            status = 1
        gc.collect()
    return shown, status


def _run_model(args: Namespace, model: tr.Model, read: list[Any], calls: list[Callable[..., Any]]) -> tr.Store:
    with console.progress_bars() as progress:
        pairs = read
        if "facts" in args:
            known = tr.known(model, read, n=getattr(args, "n", 100), store=args.store, progress=progress)
            pairs = tr.pairs_from_facts(model, known, pool=read)
        for call in calls:
            call(model, pairs, progress=progress)
    return tr.open_store(args.store, model=model.name).only(pairs)
